import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.flags import config_of
from trtcmp import InputError
from trtcmp._cli.main import app
from trtcmp._cli.project_file import read_project

PROJECT = """\
model = "model"
bundle = "engines/tiny"
precision = ["fp8", "int8"]

[sampling]
num_inference_steps = 4
negative_prompt = "flou, 模糊"
scheduler = "euler"
scheduler_args = { shift = 3.0 }
pipeline_args = { eta = 0.5, mode = "a b" }

[recipe]
ranges = "mse"

[gates]
gate = "good"
min_psnr = 22
require = ["plan", "latency"]

[build]
num_inference_steps = 2
batch_range = [1, 4]

[compare]
prompts = "prompts.csv"
offload = true
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my projéct/model").mkdir(parents=True)
    path = Path("my projéct/trtcmp.toml")
    path.write_text(PROJECT, encoding="utf-8")
    return path


@pytest.fixture
def options(project):
    """options("build", *flags) has the value of each option that the command is run with."""
    return lambda command, *flags: config_of(command, "--config", project, *flags).flat()


def read(path, text):
    path.write_text(text, encoding="utf-8")
    return read_project(path)


def test_build_takes_the_model_sampling_and_recipe(options):
    got = options("build")
    assert (got["model"], got["out"]) == ("./my projéct/model", "./my projéct/engines/tiny")
    assert (got["precision"], got["batch_range"], got["num_inference_steps"]) == (("fp8", "int8"), (1, 4), 2)
    assert json.loads(got["recipe"]) == {"ranges": "mse"}
    assert got["pipeline_args"] == {"eta": 0.5, "mode": "a b"}
    assert got["offload"] is False


def test_compare_takes_the_bundle_sampling_and_gates(options):
    got = options("compare")
    assert (got["bundle"], got["prompts"]) == ("./my projéct/engines/tiny", "./my projéct/prompts.csv")
    assert (got["gate"], got["min_psnr"], got["require"]) == ("good", 22, ("plan", "latency"))
    assert (got["num_inference_steps"], got["scheduler_args"], got["offload"]) == (4, {"shift": 3}, True)
    assert got["model"] is got["out"] is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["other", "--min-psnr", "0"], {"bundle": "other", "min_psnr": 0, "gate": "good"}),
        (["--gate", "recommended"], {"gate": "recommended", "min_psnr": None}),  # though it is the default
        (["--gate", "none"], {"gate": "none", "min_psnr": None}),
        (["--gate", "GOOD"], {"min_psnr": 22}),
        (["--prompt", "a cat"], {"prompt": ("a cat",), "prompts": None}),
        (["--prompts", "p.txt"], {"prompts": "p.txt"}),
        (["--pipeline-arg", "eta=1"], {"pipeline_args": {"eta": 1, "mode": "a b"}}),
        (["--scheduler", "ddim"], {"scheduler": "ddim", "scheduler_args": None}),
        (["--require", "memory"], {"require": ("memory",)}),
        (["--no-offload"], {"offload": False}),
    ],
)
def test_flags_override_the_file(options, flags, expected):
    got = options("compare", *flags)
    assert {name: got.get(name) for name in expected} == expected


def test_the_file_overrides_the_environment(options, monkeypatch):
    monkeypatch.setenv("TRTCMP_REQUIRE", "memory")
    monkeypatch.setenv("TRTCMP_RUNTIME", "tensorrt")
    got = options("compare")
    assert (got["require"], got["runtime"]) == (("plan", "latency"), "tensorrt")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('model = "acme/tiny"', "acme/tiny"),
        ('model = "./missing"', "./my projéct/missing"),
        ('model = "/models/a"', "/models/a"),
        ('image = "~/a.png"', "~/a.png"),
        ('modelopt_checkpoint = "unet.pt"', "./my projéct/unet.pt"),
        ('recipe = "mse"', "mse"),
        ('recipe = "mine.json"', "./my projéct/mine.json"),
        ('lora = "style.safetensors:0.8"', ["./my projéct/style.safetensors:0.8"]),
        ('candidate = ["fp8", "../old:int8"]', ["fp8", "./my projéct/../old:int8"]),
    ],
)
def test_paths_are_relative_to_the_file_and_names_are_left_alone(project, line, expected):
    values = read(project, line)
    assert (values["build"] | values["compare"])[line.split()[0]] == expected


@pytest.mark.parametrize(
    "saved",
    [
        PROJECT.encode("utf-8-sig"),
        PROJECT.encode("utf-16"),
        PROJECT.replace("= 22", "= '22'").replace("= 4", "= '4'").encode(),
        PROJECT.replace("\n", "\r\n\r\n").encode(),
        PROJECT.replace("[gates]", "[Gates]").replace("min_psnr", "Min-PSNR").encode(),
    ],
)
def test_files_as_people_save_them(project, saved):
    clean = read(project, PROJECT)
    project.write_bytes(saved)
    assert read_project(project) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[gates]\nmin_psrn = 20", "unknown key 'gates.min_psrn'. Did you mean 'min_psnr'"),
        ("[samplng]\nheight = 8", "Did you mean 'sampling'"),
        ("[sampling]\nmodel = 'a'", r"does not belong under \[sampling\]"),
        ("seed = 1\nheight = ", "not valid TOML.*(line 2|end of document)"),
        ("seed = 1\nmodel = tiny\n", "line 2"),
        ("height =\xa08", "no-break spaces"),
        ("height = 8.5", "height is 8.5, but must be a whole number"),
        ("height = true", "must be a whole number"),
        ("min_psnr = nan", "must be a finite number"),
        ("offload = 'no'", "true or false"),
        ("pipeline_args = { a = 2024-01-01 }", "holds a date"),
        ("height = 8\n[sampling]\nHeight = 16", "height and sampling.Height set the same thing"),
        ("out = 'a'", "ambiguous"),
        ("trust_remote_code = true", "needs the flag --trust-remote-code"),
        ("[build]\nallow_pickle = true", "needs the flag --allow-pickle"),
        ("build = 1", "must be a table"),
        ("# nothing", "sets nothing"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(project, text, message):
    with pytest.raises(InputError, match=f"trtcmp.toml.*{message}"):
        read(project, text)


def test_the_argument_must_come_from_somewhere(project):
    project.write_text("seed = 1")
    with pytest.raises(InputError, match="Give MODEL, or a --config file that sets model"):
        CliRunner().invoke(app, ["build", "--config", str(project)], catch_exceptions=False)


def test_the_documented_project_file_is_valid(project):
    page = (Path(__file__).parents[2] / "docs/guides/ci.md").read_text(encoding="utf-8")
    values = read(project, page.split("```toml\n")[1].split("```")[0])
    assert values["build"]["out"] == values["compare"]["bundle"]


def test_one_file_drives_a_build_and_a_compare(project, saved):
    from harness.building import stages_in_process
    from miniatures import unets

    project.write_text(
        f"model = '{saved(unets.ddpm)}'\nbundle = 'b'\nprecision = 'INT8'\nrecipe = 'max'\n"
        "calibration_size = 1\nnum_inference_steps = 1\n"
        "[gates]\nmin_psnr = 99\n[compare]\nsamples = 2\nout = 'r'"
    )
    with stages_in_process(real_plans=False):
        for words, status in ((["build"], 0), (["compare"], 1), (["compare", "--gate", "none"], 0)):
            result = CliRunner().invoke(app, [*words, "--config", str(project)], catch_exceptions=False)
            assert result.exit_code == status
    report = json.loads((project.parent / "r/report.json").read_text())
    assert (len(report["candidates"]["int8"]["samples"]), report["sampling"]["num_inference_steps"]) == (2, 1)
