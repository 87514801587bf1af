import subprocess
import sys

import pytest

from trtcmp._bundle.manifest import Plan
from trtcmp._core.compiler.compatibility import plan_mismatch
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._util.hardware import Gpu

PLAN = Plan(
    path="p", key="k", target="sm90", compiler="tensorrt", compiler_version="10.16.1.11", optimization_level=3
)
H100 = Gpu("NVIDIA H100", "sm90", 80 << 30, "610.0")


@pytest.mark.parametrize("version", ["10.16.1.11", "10.16.1.11.post1", "10.16.1.11+local"])
def test_the_same_release_on_the_same_gpu_matches(version):
    assert plan_mismatch(PLAN, H100, {"tensorrt": version}) is None


def test_the_other_compiler_does_not_count():
    assert "TensorRT 10.16.1.11, which is not installed" in plan_mismatch(PLAN, H100, {"tensorrt_rtx": "1.7"})


def test_every_difference_is_given_down_to_the_fourth_field():
    assert plan_mismatch(PLAN.with_(target="sm89"), H100, {"tensorrt": "10.16.1.12"}) == (
        "it was compiled by TensorRT 10.16.1.11, and 10.16.1.12 is installed; "
        "it was compiled for sm89, and this NVIDIA H100 is sm90"
    )


def test_it_needs_no_torch():
    code = "import sys, trtcmp._core.compiler.compatibility; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("version", "runs"),
    [
        ("10.16.1.11", True),
        ("10.17.0.1", True),
        ("11.4.0.106", True),
        ("10.9.0.34", False),
        ("12.0.0.1", False),
    ],
)
def test_a_version_compatible_plan_runs_on_later_releases_only(version, runs):
    assert (plan_mismatch(PLAN.with_(version_compatible=True), H100, {"tensorrt": version}) is None) == runs


@pytest.mark.parametrize(
    ("compiler", "oldest_gpu", "runs"),
    [("tensorrt", 80, True), ("tensorrt", 100, False), ("tensorrt_rtx", 80, False)],
)
def test_a_hardware_compatible_plan_runs_on_the_gpus_of_its_compiler(compiler, oldest_gpu, runs):
    plan = PLAN.with_(target="sm120", compiler=compiler, oldest_gpu=oldest_gpu)
    assert (plan_mismatch(plan, H100, {compiler: PLAN.compiler_version}) is None) == runs


@pytest.mark.parametrize(
    ("compiler", "system", "machine", "difference"),
    [
        ("tensorrt", "Linux", "x86_64", None),
        ("tensorrt", "Linux", "aarch64", "it was compiled on x86_64, and this CPU is aarch64"),
        ("tensorrt", "Windows", "AMD64", "it was compiled on linux, and this is windows"),
        ("tensorrt_rtx", "Windows", "AMD64", None),  # NVIDIA: portable across operating systems
        ("tensorrt_rtx", "Linux", "aarch64", "it was compiled on x86_64, and this CPU is aarch64"),
    ],
)
def test_a_plan_is_tied_to_its_platform(monkeypatch, compiler, system, machine, difference):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    plan = PLAN.with_(compiler=compiler, system="linux", architecture="x86_64")
    assert plan_mismatch(plan, H100, {compiler: PLAN.compiler_version}) == difference
    toolchain = choose_toolchain("sm89")
    assert (toolchain.system, toolchain.architecture) == (system.lower(), machine.replace("AMD64", "x86_64"))
