"""Kernel listings: from the real compiler's log and from the inspector, and the estimate made of them."""

import json
import shutil

import pytest

import trtcmp
from harness import building
from miniatures import unets
from tests.support.fake_tensorrt import FakePlan, fake_tensorrt
from tests.support.stock import command
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import Layer
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.compiler import compiler
from trtcmp._core.compiler import estimate as estimates
from trtcmp._core.compiler.estimate import (
    BEST,
    WORST,
    card_for,
    estimate,
    find_card,
    module_times_ms,
    sample_ms,
    saved_ms,
)
from trtcmp._core.compiler.kernels import Kernel, Listing, stored_listing
from trtcmp._core.compiler.plans import compile_bundle
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._core.compiler.tensorrt_layers import read_log

pytestmark = pytest.mark.slow


def wide_kernel():
    """The compiler has no FP8 convolution of 7 by 7."""
    return unets.sd15(conv_in_kernel=7)


@pytest.fixture(scope="module")
def original(built):
    recipe = json.dumps({"base": "stock", "skip_list": []})
    return built(wide_kernel, real_plans=True, precision="fp8", recipe=recipe, target="sm89")


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def inspected(capsys, *words):
    capsys.readouterr()
    assert command("inspect", *words) == 0
    shown = capsys.readouterr().out
    return json.loads(shown)["variants"] if "--json" in words else shown


def compiled(bundle, toolchain, *names):
    with building.stages_in_process():
        return compile_bundle(bundle, toolchain, None, names, True)


def test_the_log_gives_each_kernels_bytes():
    def tensor(sizes, dtype):
        return (
            f"{{ Name: x, Dimensions: {sizes}, Strides: [1], Datatype: {dtype}, Format: (Linear) Row major }}"
        )

    def line(name, inputs, constants, output):
        sides = f"Inputs: [ {inputs}], Constants: [ {constants}], Outputs: [ {output}]"
        rest = "TacticName: , StreamId: 0, Metadata: [ONNX Layer: /a, b]"
        return f"Name: {name}, LayerType: gemm, {sides}, {rest}"

    narrow, half = tensor("[10,20]", "FP8"), tensor("[10,30]", "Half")
    lines = [
        line("a", f"{narrow}, {tensor('[3]', 'Int64')}", tensor("[20,30]", "FP4E2M1"), half),
        line("__myl_CastMulFc_myl0_2", narrow, "", half),
        line("c", tensor("[-1,20]", "Half"), "", half),
    ]
    result = read_log(["Max Scratch Memory: 512 bytes", "Layers:\n" + "\n".join(lines)])
    assert [(k.precision, k.activation_bytes, k.weight_bytes) for k in result.layers] == [
        ("fp8", 200 + 24 + 600, 300),
        ("fp16", 200 + 600, 0),
        ("fp16", None, 0),
    ]
    assert (result.scratch_bytes, result.layers[0].onnx_nodes) == (512, ("/a, b",))


def test_inspect_shows_what_the_compiler_made(original, capsys):
    reference, fp8 = (
        variant["components"]["unet"] for variant in inspected(capsys, original, "--json").values()
    )
    kernels, by_module = fp8["kernels"], fp8["kernels_by_module"]
    assert "conv_in" in kernels["fallbacks"] and by_module["conv_in"]["precision"] in ("fp16", "fp32")
    macs = {layer["name"]: layer["macs"] for layer in fp8["layers"]}
    narrow = {layer["name"] for layer in fp8["layers"] if layer["precision"] == "fp8"} - set(
        kernels["fallbacks"]
    )
    assert narrow and kernels["quantized_share"] == pytest.approx(
        sum(map(macs.get, narrow)) / sum(macs.values())
    )
    assert list(kernels["attention"].values()) == [{"fused": True, "precision": "fp16"}] * 8
    total = sum(module["activation_bytes"] for module in by_module.values())
    assert total == pytest.approx(kernels["activation_bytes"], rel=1e-3) and kernels["scratch_bytes"] > 0
    assert (reference["kernels"]["quantized_share"], reference["kernels"]["fallbacks"]) == (0, [])
    assert "left quantized layers in 16 or 32 bits" in inspected(capsys, original)


def test_a_fallback_is_warned_of_and_is_in_the_report(bundle, tmp_path, capsys):
    compiled(bundle, choose_toolchain("sm89"), "fp8")
    assert "quantized layers of fp8/unet.onnx in 16 or 32 bits" in " ".join(capsys.readouterr().err.split())
    report = trtcmp.compare(bundle, tmp_path / "run", samples=1, gate="none")
    assert "conv_in" in report.candidates["fp8"].kernels["unet"].fallbacks
    assert "left quantized layers of the unet in 16 or 32 bits" in (tmp_path / "run/report.html").read_text()


def test_a_plan_without_a_listing_says_so_until_it_is_compiled_again(bundle, capsys):
    manifest = json.loads((bundle / "manifest.json").read_text())
    for variant in manifest["variants"].values():
        (plan,) = variant["components"]["unet"]["plans"]
        (bundle / plan["listing"]).unlink()
        del manifest["files"][plan.pop("listing")]
        plan["key"] = "the first release's"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    result = inspected(capsys, bundle, "--json", "--gpu", "L40S")["fp8"]
    assert result["estimate"] is None and result["components"]["unet"]["kernels"] is None
    assert "trtcmp compile" in result["components"]["unet"]["kernels_reason"]
    with building.stages_in_process():
        compile_bundle(bundle, choose_toolchain("sm89"), None, ["reference"], False)
    assert inspected(capsys, bundle, "--json")["reference"]["components"]["unet"]["kernels"]["count"] > 0


@pytest.mark.parametrize(
    ("options", "portable"),
    [
        ({"weight_streaming": True}, None),
        ({"optimization_level": 0, "target": "sm120"}, None),
        ({"optimization_level": 5, "weight_streaming": True}, "ampere-plus"),
    ],
)
def test_every_option_compiles_for_real(bundle, options, portable):
    toolchain = choose_toolchain(**{"target": "sm89", "compiler": "tensorrt-rtx"} | options).portable(
        False, portable
    )
    done = compiled(bundle, toolchain, "reference")
    plan = done.manifest.variants["reference"].components["unet"].current_plan
    assert plan.weight_streaming == toolchain.weight_streaming
    assert done.file(plan.path).stat().st_size > 100_000 and done.file(plan.listing)


def test_a_slim_bundle_keeps_its_listings(original, tmp_path, capsys):
    assert command("pack", original, "--out", tmp_path / "slim", "--slim") == 0
    result = [
        inspected(capsys, folder, "--json")["fp8"]["components"]["unet"]
        for folder in (original, tmp_path / "slim")
    ]
    assert result[0]["kernels"] == result[1]["kernels"] is not None


@pytest.mark.parametrize("streaming", [False, True])
def test_classic_tensorrts_listing_is_the_inspectors(streaming, tmp_path):
    spec = TensorSpec(name="x", dtype="float16", shape=(2, 8), min_shape=(1, 8), max_shape=(4, 8))
    signature = Signature(inputs=(spec,), outputs=(), constants={}, result=None)
    tensor = {"Dimensions": [2, 8], "Format/Datatype": "Row major linear FP16 format"}
    conv = {"Name": "a", "Inputs": [tensor], "Outputs": [tensor], "Weights": {"Type": "Int8", "Count": 64}}
    plan = FakePlan(None, signature, layers=(conv,), weight_streaming=streaming)
    with fake_tensorrt({b"plan": plan}, compiler="tensorrt", version="11.4.0.106"):
        import tensorrt

        logger = type("Logger", (tensorrt.ILogger,), {"log": lambda *_: None})()

        def inspected(contents):
            (path := tmp_path / "unet.plan").write_bytes(contents)
            return compiler._inspected(tensorrt, logger, path, streaming, signature)

        result, unopened = inspected(b"plan"), inspected(b"other")
    assert [(k.activation_bytes, k.weight_bytes) for k in result.layers] == [(64, 64)]
    assert result.scratch_bytes >= plan.scratch_bytes and not unopened.layers


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    def kernel(precision, moved_bytes, *names):
        sizes = {"activation_bytes": moved_bytes, "weight_bytes": moved_bytes}
        return Kernel(
            name="", precision=precision, multiplies=names, modules=names, fused_attention=False, **sizes
        )

    macs = {"q": 330e9, "k": 165e9, "thin": 1}
    layers = {name: Layer(kind="linear", macs=int(count)) for name, count in macs.items()}

    def times_ms(precision, case):
        kernels = (kernel(precision, 1, "q", "k"), kernel(precision, 504_000_000, "thin"))
        return module_times_ms(Listing(kernels=kernels, scratch_bytes=0), layers, find_card("RTX 4090"), case)

    # At its peaks, that card takes 3 ms for those products in FP16, and 1 ms for that traffic.
    wanted = {"q": 3.751 * 2 / 3, "k": 3.751 / 3, "thin": 1 / 0.9 + 0.001}
    assert times_ms("fp16", BEST) == pytest.approx(wanted)
    by_precision = {
        name: sum(times_ms(name, WORST)[n] for n in "qk") - 0.004 for name in ("fp16", "fp8", "int8")
    }
    assert by_precision == pytest.approx({"fp16": 6 / 0.4, "fp8": 3 / 0.4, "int8": 1.5 / 0.4})


def test_the_estimate_is_a_labelled_range(original, capsys):
    reference, fp8 = (
        v["estimate"] for v in inspected(capsys, original, "--json", "--gpu", "geforce-rtx-4090").values()
    )
    assert fp8["gpu"] == "RTX 4090" and fp8["low_ms"] < fp8["call_ms"] < fp8["high_ms"]
    assert fp8["speedup"] == pytest.approx(reference["call_ms"] / fp8["call_ms"])
    shown = inspected(capsys, original, "--gpu", "A100")
    assert "not a measurement" in shown and "fp8 has no estimate: the A100 has no FP8" in shown
    assert command("inspect", original, "--gpu", "A1000") == 2 and "RTX 5090" in capsys.readouterr().err


@pytest.fixture(scope="module")
def ranged(built):
    sizes = {
        "height": 32,
        "width": 32,
        "height_range": (16, 64),
        "width_range": (16, 64),
        "batch_range": (1, 2),
    }
    return open_bundle(built(unets.sd15, real_plans=True, precision="none", target="sm89", **sizes))


def test_a_ranged_plan_has_the_sizes_of_a_fixed_one(ranged, built):
    fixed = open_bundle(
        built(unets.sd15, real_plans=True, precision="none", target="sm89", height=32, width=32)
    )
    listings = [
        stored_listing(bundle, bundle.manifest.variants["reference"].components["unet"].current_plan).kernels
        for bundle in (ranged, fixed)
    ]
    actual, expected = (
        {k.multiplies: k.activation_bytes for k in kernels if k.multiplies} for kernels in listings
    )
    shared = actual.keys() & expected.keys()  # the two plans do not fuse alike everywhere
    assert sum(actual[names] == expected[names] for names in shared) > 0.8 * len(shared) > 40
    actual, expected = (sum(kernel.activation_bytes for kernel in kernels) for kernels in listings)
    assert actual == pytest.approx(expected, rel=0.25)
    assert estimate(ranged, "reference", card_for(ranged)).gpu == "L40S"


def test_a_batch_is_priced_by_its_kept_layers_steps_and_size(original, monkeypatch):
    bundle, card = open_bundle(original), find_card("NVIDIA L4")
    info, quantized = (
        bundle.manifest.recorded["unet"],
        bundle.manifest.variants["fp8"].components["unet"].quantized,
    )
    layer = next(iter(quantized))

    def listing(bundle, plan):
        """One kernel, which at 300 GB/s takes 2 s in the reference and 1 s in FP8."""
        size = 600e9 if plan.path.startswith("reference") else 300e9
        sizes = {"activation_bytes": int(size), "weight_bytes": 0, "fused_attention": False}
        kernel = Kernel(name="", precision="fp16", multiplies=(layer,), modules=(layer,), **sizes)
        return Listing(kernels=(kernel,), scratch_bytes=0)

    monkeypatch.setattr(estimates, "stored_listing", listing)
    unit_ms = 1000 * info.calls_per_sample / (BEST.memory * WORST.memory) ** 0.5
    assert saved_ms(bundle, "fp8", card) == pytest.approx({("unet", layer): unit_ms}, rel=1e-4)
    prices = [
        sample_ms(bundle, "fp8", card),
        sample_ms(bundle, "fp8", card, kept=[("unet", layer)]),
        sample_ms(bundle, "fp8", card, step_share=0.25),
        sample_ms(bundle, "reference", card, sampling=bundle.sampling.with_(batch_size=3)),
    ]
    assert prices == pytest.approx([unit_ms, 2 * unit_ms, unit_ms / 4, 6 * unit_ms], rel=1e-4)
