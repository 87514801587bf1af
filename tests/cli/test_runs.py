"""Options that only a real build or run shows the effect of."""

import json
import re

import pytest

import trtcmp
from miniatures import unets
from tests.support.stock import command, saved_image
from trtcmp import InputError
from trtcmp._leaves.report.wording import size
from trtcmp._util import hardware

FEW = {"samples": 1, "gate": "none"}


@pytest.fixture
def bundle(built, monkeypatch):
    monkeypatch.setattr(hardware, "find_gpu", lambda: None)
    return built(unets.sd15, precision="int8", recipe="max", calibration_size=1, num_inference_steps=1)


def test_a_build_makes_each_precision_and_gives_sizes_as_compare_does(saved, tmp_path, capsys):
    quick = ["--calibration-size", 1, "--num-inference-steps", 1, "--recipe", "max", "--target", "sm89"]
    precisions = ["--precision", "fp8", "--precision", "int8"]
    assert command("build", saved(unets.ddpm), "--out", tmp_path / "b", *precisions, *quick) == 0
    manifest = json.loads((tmp_path / "b/manifest.json").read_text())
    assert set(manifest["variants"]) == {"reference", "fp8", "int8"}
    plan = manifest["files"][manifest["variants"]["fp8"]["components"]["unet"]["plan"]]
    assert re.search(rf"fp8 .* {size(plan['bytes'])}", capsys.readouterr().out)
    assert command("pack", tmp_path / "b", "--out", tmp_path / "p") == 0
    assert re.search(r"files, [\d.]+ [KM]iB\)", capsys.readouterr().out)


@pytest.mark.parametrize(
    "call",
    [
        lambda bundle, out: trtcmp.compare(bundle, out, **FEW),
        lambda bundle, out: trtcmp.tune(bundle, "int8", out=out, min_psnr=1, groups=2, confirm_samples=1),
        lambda bundle, out: trtcmp.generate(bundle, out),
        lambda bundle, out: trtcmp.load(bundle),
    ],
    ids=["compare", "tune", "generate", "load"],
)
def test_python_needs_the_gpu_that_the_environment_asks_for(bundle, tmp_path, monkeypatch, call):
    monkeypatch.setenv("TRTCMP_RUNTIME", "tensorrt")
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        call(bundle, tmp_path / "out")


def test_python_requires_what_the_environment_does_unless_an_argument_says_otherwise(
    bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRTCMP_RUNTIME", "tensorrt")
    monkeypatch.setenv("TRTCMP_REQUIRE", "plan,latency,memory")
    with pytest.raises(trtcmp.InputError, match="--require plan,latency,memory needs the plans"):
        trtcmp.compare(bundle, tmp_path, runtime="auto", **FEW)
    report = trtcmp.compare(bundle, tmp_path, runtime="auto", require=[], **FEW)
    assert report.verdict == "pass"
    assert "--runtime auto" in report.commands[0] and "--require ''" in report.commands[0]


def test_a_seed_that_stands_for_a_smaller_one_works_and_is_named(bundle, tmp_path, capsys):
    prompts = tmp_path / "prompts.csv"
    prompts.write_text(f"prompt,seed\na cat,5\na cat,{2**32 + 5}\n")
    trtcmp.generate(bundle, tmp_path / "out", prompts=prompts)
    assert (saved_image(tmp_path, 0, "out") == saved_image(tmp_path, 1, "out")).all()
    assert f"The seed {2**32 + 5} gives the same noise as 5" in capsys.readouterr().err


@pytest.mark.parametrize(("samples", "warned"), [(1, False), (2, True)])
def test_a_repeated_prompts_seed_may_count_past_the_largest(bundle, tmp_path, capsys, samples, warned):
    prompts = tmp_path / "prompts.csv"
    prompts.write_text(f"prompt,seed\na cat,{2**32 - 1}\n")
    trtcmp.generate(bundle, tmp_path / "out", prompts=prompts, samples=samples)
    assert ("same noise as 0" in capsys.readouterr().err) == warned


def test_such_a_seed_does_not_hide_that_it_was_calibrated_on(bundle, tmp_path, capsys):
    prompts = tmp_path / "prompts.csv"
    prompts.write_text(f"prompt,seed\na cat,{2**32 + 1_000_000_000}\n")
    trtcmp.compare(bundle, tmp_path / "run", prompts=prompts, gate="none")
    assert "int8 was calibrated on some of these seeds" in capsys.readouterr().err


def test_such_a_seed_is_named_in_a_calibration_file(saved, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(hardware, "find_gpu", lambda: None)
    prompts = tmp_path / "prompts.csv"
    prompts.write_text(f"prompt,seed\na cat,{2**32 + 5}\n")
    options = ["--calibration-prompts", prompts, "--ignored-layers", "absent"]  # refused before calibrating
    assert command("build", saved(unets.sd15), "--out", tmp_path / "b", *options) == 2
    assert "same noise as 5" in capsys.readouterr().err


def test_such_a_seed_is_refused_in_a_flag(bundle, saved, tmp_path, capsys):
    for words in (
        ["compare", bundle, "--seed"],
        ["generate", bundle, "--seed"],
        ["build", saved(unets.sd15), "--calibration-seed"],
    ):
        assert command(*words, 2**32 + 5, "--out", tmp_path / "out") == 2
        assert f"seed is {2**32 + 5}, but must be from 0 to 42949672" in capsys.readouterr().err
