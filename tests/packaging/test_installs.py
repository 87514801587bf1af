"""Each way of installing runs a real build and a comparison, in processes that cannot see the checkout."""

import json
import zipfile

import pytest

import trtcmp
from miniatures import unets
from trtcmp._core.inputs.prompts import builtin_prompts

pytestmark = pytest.mark.slow

QUICK = ("--precision", "int8", "--recipe", "stock", "--num-inference-steps", 2, "--calibration-size", 1)


def build_and_compare(installed, model, *options):
    assert installed.run("python", "-c", "import trtcmp; print(trtcmp.__file__)").startswith(
        str(installed.site)
    )
    installed.run("trtcmp", "build", model, "--out", "bundle", *QUICK, *options)
    installed.run("trtcmp", "compare", "bundle", "--out", "run", "--samples", 1)
    work = installed.root / "work"
    assert (work / "bundle/int8/unet.plan").stat().st_size > 100_000
    assert "<style" in (work / "run/report.html").read_text()
    return json.loads((work / "run/report.json").read_text())["candidates"]["int8"]


def test_the_wheel(environment, snapshot, saved, tmp_path):
    installed = environment()
    installed.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, snapshot)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names} == {"trtcmp", f"trtcmp-{trtcmp.__version__}.dist-info"}
    shipped = [
        path for top in ("trtcmp", "calibration") for path in (snapshot / top).rglob("*") if path.is_file()
    ]
    relative = {path.relative_to(snapshot).as_posix() for path in shipped}
    assert {"trtcmp/_" + name if name.startswith("calibration/") else name for name in relative} <= names
    assert "trtcmp/py.typed" in names

    installed.pip("install", "--no-deps", wheel)
    assert installed.run("trtcmp", "--version") == f"trtcmp {trtcmp.__version__}\n"
    for words, completed in (("trtcmp exp", "export-triton"), ("trtcmp build --precis", "--precision")):
        typed = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        assert installed.run("trtcmp", _TRTCMP_COMPLETE="complete_bash", **typed).split() == [completed]
    candidate = build_and_compare(installed, saved(unets.sd15), "--optimization-level", 0)
    assert candidate["samples"][0]["prompt"] == builtin_prompts("evaluation")[0].text


def test_pip_install_from_git(environment, snapshot, saved):
    installed = environment()
    installed.pip("install", "--no-deps", f"git+{snapshot.as_uri()}")
    # This is also where TensorRT-RTX really compiles for several GPUs at once.
    candidate = build_and_compare(installed, saved(unets.ddpm), "--hardware-compatible", "ampere-plus")
    assert candidate["metrics"]["psnr_db"]["mean"] > 20
