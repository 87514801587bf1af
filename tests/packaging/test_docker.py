"""What can be shown of docker/ without an engine. .ci/lint-docker lints it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

import trtcmp
from miniatures import unets
from tests.support.stock import command
from trtcmp._util.errors import install_command

DOCKER = Path(__file__).parents[2] / "docker"
NVIDIAS_TORCH = "2.13.0a0+9186a08b2c.nv26.7.59513937"  # below 2.13, as pip sorts versions


def described(name, version):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def pretend_installed(image, name, version):
    folder = image.site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(described(name, version))
    return folder


def empty_wheel(folder, name, version):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as empty:
        empty.writestr(f"{name}-{version}.dist-info/METADATA", described(name, version))
        empty.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        empty.writestr(f"{name}-{version}.dist-info/RECORD", "")
    return str(folder)


@pytest.fixture
def context(snapshot, tmp_path):
    """What .dockerignore lets through."""
    root = tmp_path / "context"
    for pattern in re.findall(r"^!(.*?)/?$", (snapshot / ".dockerignore").read_text(), re.MULTILINE):
        for path in snapshot.glob(pattern):
            target = root / path.relative_to(snapshot)
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, target)
    return root


def install_step(dockerfile, context):
    text = (DOCKER / dockerfile).read_text()
    line = re.search(r"python /opt/checkout/.*", text)[0]
    extras = re.search(r"ARG EXTRAS=(.*)", text)[1]
    return shlex.split(line.replace("/opt/checkout", shlex.quote(str(context))).replace("${EXTRAS}", extras))


@pytest.mark.slow
def test_the_gpu_image_keeps_its_torch_and_tensorrt_and_upgrades_debians_packages(
    environment, context, tmp_path
):
    image = environment(without=("torch-", "tensorrt-", "tensorrt_cu", "pyyaml-", "PyYAML-"))
    step = install_step("Dockerfile", context)
    torch = pretend_installed(image, "torch", "2.12.0a0+5aff3928d8.nv26.5")
    assert "has no tensorrt" in image.run(*step, status=1)
    tensorrt = pretend_installed(image, "tensorrt", "11.1.0.1")
    assert "has torch 2.12.0a0" in image.run(*step, status=1)
    shutil.rmtree(torch)
    torch = pretend_installed(image, "torch", NVIDIAS_TORCH)
    # As on Ubuntu: it has no RECORD, and comes after pip's own folder on the path.
    debians = pretend_installed(image, "PyYAML", "6.0.1")
    debians.rename(image.root / "borrowed" / debians.name)
    pinned = re.search("pyyaml==(.*)", (context / "constraints.txt").read_text())[1]
    (tmp_path / "nvidia.txt").write_text("nvidia-modelopt==0.1.0\n")
    wheels = empty_wheel(tmp_path / "wheels", "pyyaml", pinned)
    output = image.run(*step, PIP_CONSTRAINT=str(tmp_path / "nvidia.txt"), PIP_FIND_LINKS=wheels)
    assert f"torch {NVIDIAS_TORCH}" in output and torch.is_dir() and tensorrt.is_dir()
    assert f"Version: {pinned}" in image.pip("show", "pyyaml")
    assert image.run("trtcmp", "--version") == f"trtcmp {trtcmp.__version__}\n"


@pytest.mark.slow
def test_the_cpu_image_installs_the_pinned_torch_first(environment, context, tmp_path):
    image = environment(without=("torch-",))
    version = metadata.version("torch").partition("+")[0] + "+cpu"
    wheels = empty_wheel(tmp_path / "wheels", "torch", version)
    output = image.run(*install_step("Dockerfile.cpu", context), PIP_FIND_LINKS=wheels)
    assert f"torch {version}" in output and (image.root / "bin/trtcmp").exists()


def test_the_entrypoint_runs_nvidias_script_and_keeps_its_banner_off_stdout(tmp_path):
    scripts = {
        "nvidia_entrypoint.sh": 'echo "== PyTorch =="; export COMPAT=set; exec "$@"',
        "trtcmp": 'printf "%s|" "$COMPAT" "$@"; exit 7',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    words = json.loads(re.search(r"^ENTRYPOINT (.*)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)[1])
    words = [word.replace("/opt/nvidia", str(tmp_path)) for word in words]
    arguments = ["generate", "--prompt", "a 'red' $HOME; boat", ""]
    done = subprocess.run([*words, *arguments], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (7, "== PyTorch ==\n")
    assert done.stdout.split("|")[:-1] == ["set", *arguments]


def test_advice_on_installing_names_packages_and_needs_no_checkout():
    words = shlex.split(install_command("video").strip("`"))
    assert words == [sys.executable, "-m", "pip", "install", "imageio-ffmpeg>=0.6", "imageio>=2.35"]


def test_with_the_images_defaults_a_lost_gpu_fails_the_job(built, tmp_path, monkeypatch, capsys):
    defaults = dict(re.findall(r"(TRTCMP_(?:RUNTIME|REQUIRE))=(\S+)", (DOCKER / "Dockerfile").read_text()))
    assert defaults == {"TRTCMP_RUNTIME": "tensorrt", "TRTCMP_REQUIRE": "plan,latency,memory"}
    bundle = built(unets.ddpm, precision="none")
    for name, value in (defaults | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    compare = ("compare", bundle, "--out", tmp_path / "run", "--candidate", "reference", "--samples", 1)
    assert command(*compare) == command("generate", bundle, "--out", tmp_path / "out") == 2
    assert command("build", tmp_path / "no model", "--out", tmp_path / "bundle") == 2
    assert capsys.readouterr().err.count("needs an NVIDIA GPU") == 3
    assert command(*compare, "--runtime", "onnxruntime") == 2
    assert command(*compare, "--runtime", "onnxruntime", "--require", "") == 0


@pytest.mark.slow
@pytest.mark.trained
def test_the_images_judge_moved_pictures_with_no_network(tmp_path):
    texts = [(DOCKER / name).read_text() for name in ("Dockerfile", "Dockerfile.cpu")]
    (download,) = {re.search(r"^ENV TRTCMP_DINOV2=.*\nRUN (.*\n.*)", text, re.MULTILINE)[1] for text in texts}
    environment = os.environ | {"TRTCMP_DINOV2": str(tmp_path / "model"), "HF_HOME": str(tmp_path / "cache")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    subprocess.run(download, shell=True, env=environment, check=True)
    for name, start in (("a.png", 0), ("b.png", 4)):
        Image.fromarray(data.astronaut()[start : start + 256, start : start + 256]).save(tmp_path / name)
    score = [sys.executable, "-m", "trtcmp", "score", tmp_path / "a.png", tmp_path / "b.png"]
    done = subprocess.run(score, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "DINOv2" in done.stdout
