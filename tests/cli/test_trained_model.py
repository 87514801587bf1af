"""The two commands as a user types them, on the trained model, with real plans."""

import json
import subprocess
import sys

import pytest


def trtcmp(line, folder):
    command = [sys.executable, "-m", "trtcmp", *line.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.trained
def test_build_and_compare(tmp_path):
    build = "build google/ddpm-cifar10-32 --precision int8 --recipe stock --scheduler ddim"
    build += " --num-inference-steps 5 --calibration-size 2 --out engines/cifar"
    done = trtcmp(build, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "74 of 113 layers" in done.stdout
    sizes = [
        (tmp_path / "engines/cifar" / name / "unet.plan").stat().st_size for name in ("int8", "reference")
    ]
    assert sizes[0] <= 0.75 * sizes[1]
    assert "..." not in trtcmp(build, tmp_path).stderr

    done = trtcmp("compare engines/cifar --samples 2 --noise-floor --min-psnr 99 --out runs/cifar", tmp_path)
    assert (done.returncode, "FAIL" in done.stdout) == (1, True), done.stderr
    report = json.loads((tmp_path / "runs/cifar/report.json").read_text())
    assert report["reference"]["noise_floor"]["psnr_db"]["mean"] >= 45
    assert report["candidates"]["int8"]["metrics"]["psnr_db"]["mean"] >= 25
