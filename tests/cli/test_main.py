import subprocess
import sys

import pytest
from typer.testing import CliRunner

from trtcmp import InputError, __version__, build
from trtcmp._cli import main
from trtcmp._cli.flags import _json_pairs


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trtcmp", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "compare" in done.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic", "onnx", "diffusers"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare nowhere", "is not a bundle"),
        ("compile nowhere", "is not a bundle"),
        ("build .", "not a diffusers pipeline"),
        ("build . --precision fp9", "Did you mean 'fp8'"),
        ("build . --pipeline-arg eta", "KEY=JSON"),
        ("build . --pipeline-arg eta=1e999", "out of range"),
        ("build . --calibration-budget inf", "--calibration-budget is inf"),
        ("build . --pipeline-arg mode=a\udcff", "--pipeline-arg is ['mode=a\\udcff']"),
        ("compare . --negative-prompt \udcff", "not valid Unicode"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTCMP_DEBUG", "")
    monkeypatch.setattr(sys, "argv", ["trtcmp", *line.split()])
    with pytest.raises(SystemExit) as exit_:
        main.main()
    printed = capsys.readouterr()
    assert (exit_.value.code, printed.out) == (2, "")
    assert message in printed.err and "Traceback" not in printed.err


def test_the_version_needs_no_command():
    result = CliRunner().invoke(main.app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"trtcmp {__version__}\n")


def test_an_unexpected_error_is_not_taken_for_a_failed_gate(monkeypatch):
    monkeypatch.setattr(main, "app", lambda: 1 / 0)
    with pytest.raises(SystemExit, match="3"):
        main.main()


def test_key_value_options():
    assignments = ["eta=0.5", "spacing=trailing", "clip=False", "size=[1, 2]", 'word="1"']
    expected = {"eta": 0.5, "spacing": "trailing", "clip": False, "size": [1, 2], "word": "1"}
    assert _json_pairs("--pipeline-arg", assignments) == expected


def test_a_bundle_is_never_built_with_infinity(tmp_path):
    with pytest.raises(InputError, match="inf or nan"):
        build(tmp_path, scheduler_args={"lambda_min_clipped": float("-inf")})
