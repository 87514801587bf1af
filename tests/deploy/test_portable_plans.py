import subprocess
import sys

import pytest

import trtcmp
from harness import building
from miniatures import unets
from tests.support.deploying import gpu_for, unet
from tests.support.fake_tensorrt import fake_tensorrt
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._core.compiler.plans import compile_bundle
from trtcmp._core.compiler.targets import choose_toolchain

# Runs compile_plan up to the build. TensorRT-RTX's real builder config stands in for classic TensorRT's.
CONFIGURE = """
import os, sys, pathlib, unittest.mock
os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
import tensorrt_rtx as trt
from polygraphy.backend import trt as loaders
from trtcmp._core.compiler.compiler import compile_plan
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._bundle.bundle import open_bundle
sys.modules["tensorrt"] = trt
bundle = open_bundle(sys.argv[1])
unet = bundle.manifest.variants["fp8"].components["unet"]
plain = Toolchain(target="sm90", compiler="tensorrt", compiler_version="11.4", optimization_level=3)
for toolchain in (plain, plain.portable(True, "same"), plain.portable(False, "ampere-plus")):
    with unittest.mock.patch.object(loaders, "engine_bytes_from_network", return_value=b"") as build, \\
            unittest.mock.patch.object(loaders, "CreateConfig", wraps=loaders.CreateConfig) as create:
        compile_plan(bundle.root / unet.onnx, pathlib.Path(sys.argv[2]), unet.signature, toolchain, None)
    level = create.call_args.kwargs["hardware_compatibility_level"]
    flag = build.call_args.args[1].get_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    print("=", flag, getattr(level, "name", None))
rtx = Toolchain(target="sm89", compiler="tensorrt_rtx", compiler_version="1.7", optimization_level=3)
portable = rtx.portable(False, "ampere-plus").for_precision("fp8")
with unittest.mock.patch("trtcmp._core.compiler.compiler._stream_plan") as build:
    compile_plan(bundle.root / unet.onnx, pathlib.Path(sys.argv[2]), unet.signature, portable, None)
config = build.call_args.args[3]
print("=", *(config.get_compute_capability(i).name for i in range(config.num_compute_capabilities)))
"""


@pytest.mark.slow
def test_the_options_reach_the_builders_config(shared, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", CONFIGURE, shared, tmp_path / "plan"], capture_output=True, text=True
    )
    assert [line for line in done.stdout.splitlines() if line.startswith("= ")] == [
        "= False None",
        "= True SAME_COMPUTE_CAPABILITY",
        "= False AMPERE_PLUS",
        "= SM89 SM120 SM121",
    ], done.stderr


def test_a_plan_serves_every_gpu_that_has_its_precision(bundle):
    assert command("compile", bundle, "--hardware-compatible", "ampere-plus") == 0
    assert [unet(bundle, name).plans[0].oldest_gpu for name in ("reference", "fp8")] == [80, 89]
    with gpu_for(bundle, capability=(12, 0)):
        assert trtcmp.load(bundle).trtcmp.runtime == "tensorrt"
    with gpu_for(bundle, capability=(8, 6)):
        assert trtcmp.load(bundle, "reference").trtcmp.runtime == "tensorrt"
        with pytest.raises(InputError, match=r"this GPU \(sm86\) has no FP8, which needs sm89 or later"):
            trtcmp.load(bundle, "fp8")
    refused = r"compiled for sm80 and later RTX targets, and this .* is sm75"
    with gpu_for(bundle, capability=(7, 5)), pytest.raises(InputError, match=refused):
        trtcmp.load(bundle, "reference")


def test_a_version_compatible_plan_loads_on_a_later_release_once_it_is_trusted(saved, tmp_path, monkeypatch):
    with fake_tensorrt({}, compiler="tensorrt", version="10.16.1.11"):
        toolchain = choose_toolchain().portable(True, None)
    bundle = building.build(saved(unets.ddpm), tmp_path / "b", precision="none")
    with building.stages_in_process(real_plans=False):
        compile_bundle(bundle, toolchain, None, [], False)
    with gpu_for(bundle, compiler="tensorrt", version="11.4.0.106") as gpu:
        with pytest.raises(InputError, match="TRTCMP_TRUST_PLANS=1"):
            trtcmp.load(bundle)
        assert not gpu.tensorrt.calls
        monkeypatch.setenv("TRTCMP_TRUST_PLANS", "1")
        assert trtcmp.load(bundle).trtcmp.runtime == "tensorrt"


def test_a_tuned_variant_is_as_portable_as_the_one_it_came_from(saved, tmp_path):
    options = {"precision": "int8", "recipe": "stock", "hardware_compatible": "ampere-plus"}
    bundle = building.build(saved(unets.ddpm), tmp_path / "b", **options)
    few = {"groups": 2, "rank_samples": 1, "search_samples": 1, "confirm_samples": 2}
    with building.stages_in_process(real_plans=False):
        tuning = trtcmp.tune(bundle, "int8", min_quantized=0.1, name="tuned", out=tmp_path / "out", **few)
    assert [plan.hardware_compatible for plan in unet(bundle, "tuned").plans] == ["ampere-plus"]
    assert [plan.oldest_gpu for plan in unet(bundle, "tuned").plans] == [80]
    assert "--hardware-compatible ampere-plus" in tuning.rebuild_command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--version-compatible"], "needs classic TensorRT"),
        (["--hardware-compatible", "same"], "would have no effect"),
        (["--hardware-compatible", "ampere"], "Did you mean 'ampere-plus'"),
        (["--hardware-compatible", "ampere-plus", "--target", "sm75"], "needs sm80 or later"),
    ],
)
@pytest.mark.parametrize("name", ["build", "compile"])
def test_impossible_plans_are_refused_before_any_work(tmp_path, capsys, name, options, message):
    out = ["--out", tmp_path / "bundle"] if name == "build" else []
    assert command(name, tmp_path / "absent", *out, *options) == 2
    assert message in capsys.readouterr().err
