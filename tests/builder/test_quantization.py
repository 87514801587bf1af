"""What recipes put into graphs, held to ModelOpt and to PyTorch."""

import copy
import shutil
from importlib import resources

import modelopt.torch.quantization as mtq
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from modelopt.recipe import load_config
from safetensors.torch import load_file

from harness.building import build
from miniatures import unets
from trtcmp import StageError
from trtcmp._build import checks
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.calls import golden_calls
from trtcmp._config.sampling import CALIBRATION_SEED
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import LAYER, tagged
from trtcmp._core.quantization.quantize import _off_ties
from trtcmp._core.quantization.quantizers import choose_scales, fake_quantize, to_scale
from trtcmp._core.quantization.recipes import load_recipe
from trtcmp._core.quantization.statistics import Statistics
from trtcmp._runtime.backends import open_engine
from trtcmp._runtime.engine import relative_l2

CONV, LINEAR = "mid_block.resnets.0.conv1", "mid_block.attentions.0.to_q"


def unet(bundle, variant):
    return open_bundle(bundle).manifest.variants[variant].components["unet"]


def error_against_pytorch(folder, variant):
    bundle = open_bundle(folder)
    engine = open_engine(bundle, unet(folder, variant), "onnxruntime")
    return max(relative_l2(engine.run(call.inputs), call.outputs) for call in golden_calls(bundle, "unet"))


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("fp8", 448)])
def test_stock_has_the_scales_of_modelopts_diffusers_preset(built, precision, largest):
    bundle = built(unets.ddpm, recipe="stock")
    pipeline = unets.ddpm()

    def calibrate(_):
        for index in range(2):
            pipeline(generator=torch.Generator().manual_seed(CALIBRATION_SEED + index), num_inference_steps=3)

    preset = resources.files("modelopt_recipes") / f"configs/ptq/presets/diffusers/{precision}.yaml"
    mtq.quantize(pipeline.unet, copy.deepcopy(dict(load_config(preset))), calibrate)
    component = unet(bundle, precision)
    scales = load_file(bundle / component.scales)
    assert len(component.quantized) == 22
    for name in component.quantized:
        module = pipeline.unet.get_submodule(name)
        for role, quantizer in (("input", module.input_quantizer), ("weight", module.weight_quantizer)):
            torch.testing.assert_close(
                scales[f"{name}.{role}_scale"], quantizer.amax.squeeze() / largest, rtol=1e-3, atol=0
            )


@pytest.mark.parametrize(("precision", "stored"), [("int8", "INT8"), ("fp8", "FLOAT8E4M3FN")])
def test_graphs_are_standard_onnx_with_packed_weights(built, precision, stored):
    bundle = built(unets.ddpm, recipe="stock")
    path = bundle / unet(bundle, precision).onnx
    onnx.checker.check_model(path, full_check=True)
    graph = load_graph(path).graph
    assert {node.domain for node in graph} == {""}
    assert graph.initializers[f"{CONV}.weight_packed"].dtype.name == stored
    assert f"{CONV}.weight" not in graph.initializers
    inputs = [(value.name, value.dtype.name, list(value.shape)) for value in graph.inputs]
    assert inputs == [("sample", "FLOAT16", [1, 3, 8, 8]), ("timestep", "FLOAT", [1])]
    assert error_against_pytorch(bundle, "reference") < 0.003 < error_against_pytorch(bundle, precision) < 0.2


@pytest.mark.slow
def test_the_same_command_gives_the_same_bytes(built, saved, tmp_path):
    again = build(saved(unets.ddpm), tmp_path / "bundle", precision="int8", force=True)
    first, second = (
        open_bundle(folder).manifest.files for folder in (built(unets.ddpm, precision="int8"), again)
    )
    graphs = [name for name in first if not name.endswith(".plan")]
    assert [first[name] for name in graphs] == [second[name] for name in graphs]


@pytest.mark.parametrize(
    ("recipe", "precision", "marker"),
    [
        ("smoothquant", "int8", f"{LINEAR}.smoothing"),
        ("fp8-attention", "fp8", "mid_block.attentions.0.softmax_scale"),
    ],
)
@pytest.mark.slow
def test_methods_that_change_the_graph_compile_and_stay_close(saved, tmp_path, recipe, precision, marker):
    bundle = build(saved(unets.ddpm), tmp_path / "b", recipe=recipe, precision=precision, real_plans=True)
    assert marker in load_graph(bundle / unet(bundle, precision).onnx).graph.initializers
    assert error_against_pytorch(bundle, precision) < 0.2


def test_percentile_and_mse_ranges_leave_an_outlier_out():
    layer = torch.nn.Sequential(torch.nn.Linear(64, 8))
    statistics = Statistics("unet")
    with statistics.watching(layer), torch.no_grad():
        for seed in range(60):
            x = torch.rand(256, 64, generator=torch.Generator().manual_seed(seed))
            x[0, 0] = 3.0 if seed == 0 else 0.0
            layer(x)
    tensors = statistics.tensors()

    def input_range(**fields):
        weight = layer[0].weight.detach()
        scales = choose_scales(
            weight, tensors["amax/0"], tensors["histogram/0"], load_recipe(fields), "int8", torch.float32
        )
        return float(scales.input) * 127

    assert input_range(ranges="max") == pytest.approx(3)
    assert input_range(ranges="percentile", percentile=90) == pytest.approx(0.9, abs=0.01)
    assert 1 < input_range(ranges="mse") < 2


def test_layers_with_one_input_get_one_histogram():
    layers = torch.nn.ModuleList(torch.nn.Linear(64, 8) for _ in range(2))
    statistics = Statistics("unet")
    with statistics.watching(layers), torch.no_grad():
        for x in torch.randn(3, 1024, 64):
            for layer in layers:
                layer(x)
    tensors = statistics.tensors()
    assert 0 < tensors["histogram/0"].sum() < 3 * 1024 * 64
    assert torch.equal(tensors["histogram/0"], tensors["histogram/1"])


def test_scales_are_valid_for_dead_and_tiny_ranges():
    amax = torch.tensor([0.0, 1e-30, 1e-7, 1e-5, 1.0, 3e4])
    scale = to_scale(amax, "fp8", torch.float16)
    assert (scale.half() > 0).all() and scale.isfinite().all()
    assert (scale * 448 >= amax * 0.995).all()


def with_changed_layer(change):
    pipeline = unets.ddpm()
    with torch.no_grad():
        change(pipeline.unet.get_submodule(CONV))
    return pipeline


def test_a_dead_layer_builds_and_the_users_pipeline_is_left_as_it_was(tmp_path):
    pipeline = with_changed_layer(lambda conv: (conv.weight.zero_(), conv.bias.zero_()))
    before = copy.deepcopy(pipeline.unet.state_dict())
    bundle = build(pipeline, tmp_path / "bundle", precision="int8", scheduler="ddim")
    assert error_against_pytorch(bundle, "int8") < 0.1
    torch.testing.assert_close(pipeline.unet.state_dict(), before, rtol=0, atol=0)
    assert type(pipeline.scheduler).__name__ == "DDPMScheduler"
    assert not any(
        m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in pipeline.unet.modules()
    )


def test_nan_weights_fail_with_the_layers_name(tmp_path):
    with pytest.raises(StageError, match=f"NaN or infinity in unet's {CONV}"):
        build(with_changed_layer(lambda conv: conv.weight[0].fill_(torch.nan)), tmp_path / "bundle")


@pytest.mark.slow
def test_an_overflow_is_kept_wider_or_fails_by_name(tmp_path, capsys):
    pipeline = with_changed_layer(lambda conv: conv.weight.mul_(1e5))
    with pytest.raises(StageError, match=f"FP16 overflow: unet's {CONV} reaches"):
        build(pipeline, tmp_path / "bundle", dtype="fp16")
    bundle = build(pipeline, tmp_path / "bundle", precision="int8", recipe="stock", real_plans=True)
    assert f"FP16 overflow: unet's {CONV}" in capsys.readouterr().err
    assert unet(bundle, "reference").dtype == unet(bundle, "int8").dtype == "bfloat16"


def test_attention_logits_that_pytorch_never_stores_count_as_overflow(tmp_path):
    pipeline = unets.ddpm()
    attention = pipeline.unet.mid_block.attentions[0]
    with torch.no_grad():
        attention.to_q.weight.mul_(500)
        attention.to_k.weight.mul_(500)
    with pytest.raises(StageError, match=r"overflow: unet's mid_block\.attentions\.0 reaches"):
        build(pipeline, tmp_path / "bundle", dtype="fp16")


@pytest.fixture(scope="module")
def unchecked(saved, tmp_path_factory):
    """Each stage's folder as its check finds it, and the check's other arguments."""
    folder, staged = tmp_path_factory.mktemp("unchecked"), {}

    def keep(name):
        def check(path, *arguments):
            staged[name] = shutil.copytree(path.parent, folder / name), arguments
            return {}

        return check

    with pytest.MonkeyPatch.context() as patch:
        for name in ("check_reference", "check_quantized"):
            patch.setattr(checks, name, keep(name))
        build(saved(unets.ddpm), folder / "bundle", precision="int8", recipe="stock")
    return staged


def scaled(name, factor):
    def plant(graph):
        value = graph.initializers[name]
        value.const_value = ir.Tensor(np.asarray(value.const_value.numpy() * np.float16(factor)))

    return plant


def without_input_qdq(graph):
    node = tagged(graph, LAYER)[CONV][0]
    node.replace_input_with(0, node.inputs[0].producer().inputs[0].producer().inputs[0])


@pytest.mark.parametrize(
    ("check", "plant", "message"),
    [
        ("check_reference", scaled("conv_in.weight", 1.2), "differs from PyTorch"),
        ("check_quantized", scaled(f"{CONV}.input_scale", 1.1), f"{CONV} differs from ModelOpt's"),
        ("check_quantized", scaled(f"{LINEAR}.weight_scale", 1.01), f"{LINEAR} differs from ModelOpt's"),
        ("check_quantized", scaled(f"{CONV}.weight_scale", 0), "not positive and finite"),
        ("check_quantized", without_input_qdq, f"{CONV} is mixed in the graph"),
    ],
)
def test_the_checks_find_a_planted_fault(unchecked, tmp_path, check, plant, message):
    folder, arguments = unchecked[check]
    path = shutil.copytree(folder, tmp_path / "stage") / "unet.onnx"
    getattr(checks, check)(path, *arguments)
    model = load_graph(path)
    plant(model.graph)
    ir.save(model, path)
    with pytest.raises(StageError, match=message):
        getattr(checks, check)(path, *arguments)


def test_a_checks_example_is_rounded_alike_by_the_graph_and_by_modelopt():
    """Even where it holds 16-bit values that lie exactly halfway between two codes of FP8."""
    scale, halfway = torch.tensor(7 / 1024), torch.arange(136.0, 256, 16)
    example = halfway * scale
    assert torch.equal(example.bfloat16().float(), example)

    def widest_gap(x):
        by_the_graph = (x / scale).to(torch.float8_e4m3fn).float()
        return (fake_quantize(x, scale, "fp8") / scale - by_the_graph).abs().max()

    assert widest_gap(example) == pytest.approx(16, abs=0.01)
    assert widest_gap(_off_ties(example)) < 0.01


def test_the_check_holds_the_graph_to_the_recipes_layers(unchecked):
    folder, (precisions, *rest) = unchecked["check_quantized"]
    fewer = {name: precision for name, precision in precisions.items() if name != CONV}
    with pytest.raises(StageError, match=f"{CONV} is int8 in the graph, but unquantized in the recipe"):
        checks.check_quantized(folder / "unet.onnx", fewer, *rest)
    with pytest.raises(StageError, match="Nothing in the exported unet is quantized"):
        checks.check_quantized(unchecked["check_reference"][0] / "unet.onnx", {}, *rest)
