import json
from contextlib import contextmanager
from unittest import mock

import pynvml
import pytest
from typer.testing import CliRunner

from tests.support.fake_driver import Card, fake_driver
from tests.support.fake_graph import FakeGraph
from trtcmp._cli.main import app
from trtcmp._core.device import cuda

pytestmark = pytest.mark.usefixtures("own_cache")

RUNS = [
    f"{p} {c}" for p in ("fp16", "int8", "fp8") for c in ("plan against ONNX", "replay against a plain call")
]


def doctor():
    result = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    problems = {name: check for name, check in checks.items() if check["status"] == "problem"}
    assert result.exit_code == (2 if problems else 0) and all(one["remedy"] for one in problems.values())
    return checks, problems


@contextmanager
def failing(code):
    with fake_driver(), mock.patch.object(pynvml, "nvmlInit", side_effect=pynvml.NVMLError(code)):
        yield


def test_without_a_gpu_it_compiles_and_says_what_was_not_checked():
    with failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND):
        result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert result.exit_code == 0
    for part in ("--gpus all", "ok           fp8 compile", "not checked  plan against ONNX: needs a GPU"):
        assert part in result.stdout


def test_a_working_gpu_passes_every_check(stand_in):
    with stand_in(really_compile=True) as gpu:
        checks, _ = doctor()
    assert {check["status"] for check in checks.values()} == {"ok"} and checks.keys() >= set(RUNS)
    assert (len(set(gpu.compiled)), gpu.captures) == (3, 3)


@pytest.mark.gpu(tensorrt=True)
def test_on_a_gpu():
    checks, _ = doctor()
    assert {check["status"] for check in checks.values()} == {"ok"} and RUNS[1] in checks


def test_an_older_gpu_is_not_asked_for_fp8(stand_in):
    with stand_in(capability=(8, 6)):
        checks, problems = doctor()
    assert not problems and "fp8 compile" not in checks
    assert checks["precisions"]["detail"].startswith("fp16, bf16, int8 on sm86; fp8 needs sm89")


def test_a_plan_that_computes_wrongly_is_found(stand_in):
    def alter(onnx, function):
        return lambda inputs: {"output": function(inputs)["output"] * (1.1 if onnx.stem == "int8" else 1)}

    with stand_in(alter=alter):
        assert list(doctor()[1]) == ["int8 plan against ONNX"]


def test_a_graph_that_replays_nothing_or_cannot_be_captured_is_found(stand_in):
    with stand_in(), mock.patch.object(FakeGraph, "replay"):
        assert list(doctor()[1]) == RUNS[1::2]
    with stand_in() as gpu:
        gpu.tensorrt.breaks_capture = True
        assert "no CUDA graph" in doctor()[1][RUNS[1]]["detail"]


def test_a_plan_that_does_not_load_is_found(stand_in):
    with stand_in() as gpu:
        gpu.tensorrt.refused.add("deserialize_cuda_engine")
        assert "could not load the plan" in doctor()[1][RUNS[0]]["detail"]


def test_an_h100_is_told_to_install_classic_tensorrt(stand_in):
    with stand_in(capability=(9, 0)):
        checks, problems = doctor()
    assert "classic TensorRT" in problems["compilers"]["remedy"]
    assert checks["miniature"]["status"] == "not checked"


def test_a_broken_installation_is_explained(stand_in):
    with stand_in():
        with mock.patch.object(cuda, "available", return_value=False):
            checks, problems = doctor()
            assert list(problems) == ["PyTorch"] and checks["plan against ONNX"]["status"] == "not checked"
        with mock.patch.object(pynvml, "nvmlSystemGetDriverVersion", return_value="470.1"):
            assert "too old" in doctor()[1]["driver"]["detail"]
        with failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH):
            assert "Reboot" in doctor()[1]["driver and GPU"]["remedy"]


def test_a_mig_instance_passes_with_its_own_memory(stand_in):
    instance = Card("A100 MIG 1g.10gb", (8, 0), 10 << 30, parent=Card("A100", (8, 0), 80 << 30))
    with stand_in(), fake_driver(instance):
        checks, problems = doctor()
    assert not problems and checks["GPU"]["detail"] == "A100 MIG 1g.10gb, sm80, 10 GiB"


def test_half_a_driver_is_explained(stand_in):
    with stand_in(), mock.patch.object(cuda, "available", return_value=False):
        with fake_driver(Card("L4"), cuda=False):
            assert "CUDA cannot open it" in doctor()[1]["GPU"]["detail"]
        with fake_driver(Card("L4"), nvml=False):
            assert "NVML does not answer" in doctor()[1]["driver"]["detail"]
