"""The manual's commands as a user types them, on the trained model, with real plans."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
from PIL import Image

from harness import modelopt_alone
from harness.serving import serving

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/walkthrough.md"
NUMBER = re.compile(r"(?<![\w.-])-?\d+(\.\d+)?")


def steps(page=PAGE):
    """Each command of the page, with the output that it shows."""
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    session = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    return [step.split("\n", 1) for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]


def shape(output):
    """Figures differ between CPUs, and with them the widths of columns and where lines wrap."""
    return " ".join(NUMBER.sub("#", output).replace("─", "").split())


def fits(shown, output):
    parts = re.split(r"^\.\.\.$", shown, flags=re.MULTILINE)
    return re.fullmatch(".*".join(re.escape(shape(part)) for part in parts), shape(output)) is not None


def test_shown_output_fits_other_figures_but_not_other_words():
    shown = "int8  40.79 dB\n...\nPASS\n"
    assert fits(shown, "int8 -9.1 dB\nmore\nPASS\n")
    for output in ("fp8 9 dB PASS", "int4 9 dB PASS", "int8 nan dB PASS", "int8 9 dB PASS and more"):
        assert not fits(shown, output)


@pytest.fixture
def run(tmp_path):
    def run(line):
        command = [sys.executable, "-m", *shlex.split(line)]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRTCMP_RUNTIME": "", "TRTCMP_REQUIRE": ""}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        print(f"$ {line}\n{done.stdout}")
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.trained
def test_the_guide_to_other_tools(run, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained("google/ddpm-cifar10-32")
    modelopt_alone.export(pipeline, tmp_path / "onnx/model.onnx", steps=10, samples=2)
    commands = steps(PAGE.parent / "guides/other-tools.md")
    assert [line for line, shown in commands if not fits(shown, run(line).stdout)] == []
    candidates = json.loads((tmp_path / "runs/both/report.json").read_text())["candidates"]
    assert all(30 < candidates[name]["metrics"]["psnr_db"]["mean"] < 55 for name in ("fp8", "theirs"))


@pytest.mark.trained
def test_the_walkthrough(run, tmp_path):
    assert [line for line, shown in steps() if not fits(shown, run(line).stdout)] == []

    again = run(steps()[0][0])
    assert "74 of 113 layers" in again.stdout
    assert "..." not in again.stderr  # no stage runs twice
    sizes = [
        (tmp_path / "engines/tour" / name / "unet.plan").stat().st_size for name in ("int8", "reference")
    ]
    assert sizes[0] <= 0.75 * sizes[1]
    run("trtcmp compare engines/tour --candidate int8 --samples 2 --noise-floor --out runs/first")
    report = json.loads((tmp_path / "runs/first/report.json").read_text())
    assert report["reference"]["noise_floor"]["psnr_db"]["mean"] >= 45
    assert report["candidates"]["int8"]["metrics"]["psnr_db"]["mean"] >= 25

    page = PAGE.read_text(encoding="utf-8")
    bundle, run_folder = re.search(r"trtcmp serve (\S+) --report (\S+)", page).groups()
    with serving(tmp_path / bundle, tmp_path / "log", "--report", tmp_path / run_folder) as server:
        (served,) = server.images(**json.loads(re.search(r"--json '(.*?)'", page)[1]))
    assert np.array_equal(served, Image.open(tmp_path / run_folder / "best/0000.png"))
