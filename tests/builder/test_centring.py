"""Centring lowers FP8's error where channels have a mean, and the graph computes what was simulated."""

import onnx_ir as ir
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from miniatures import toy
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import LAYER
from trtcmp._core.quantization.centring import try_centring
from trtcmp._core.quantization.corrections import Candidates, Denoiser
from trtcmp._core.quantization.quantizers import Scales, to_scale
from trtcmp._core.quantization.simulation import QuantizedLayer, simulated
from trtcmp._core.quantization.statistics import InputReservoir, kept_calls

WIDTH = 64


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def centred(folder, draw, bias=True):
    """Try centring on one Linear layer whose inputs come from `draw`."""
    root, reservoir = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias)), InputReservoir(folder / "calls", 1 << 30)
    inputs = [draw() for _ in range(8)]
    for trajectory, x in enumerate(inputs):
        reservoir.offer("unet", trajectory, {"x": x}, {"y": root(x)})
    calls = kept_calls(folder / "calls", "unet")
    denoiser = Denoiser(root, lambda call: {"y": root(call["x"])}, calls, shapes={"0": inputs[0].shape})
    x, weight = ir.val("x"), ir.val("0.weight", ir.DataType.FLOAT, const_value=ir.tensor([0.0]))
    node = ir.node("MatMul", [x, weight], metadata_props={LAYER: "0"})
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=[weight])
    amax = torch.cat(inputs).abs().amax(0)
    scales = (to_scale(largest, "fp8", torch.float32) for largest in (amax.max(), root[0].weight.abs().max()))
    layers, trials = try_centring(
        graph, {"0": Candidates(Scales("fp8", *scales, None))}, denoiser, {"amax/0": amax}
    )
    return root, layers["0"].base, trials


def test_the_error_falls_to_that_of_the_part_that_varies(tmp_path):
    mean = 10 * torch.randn(WIDTH)
    root, scales, trials = centred(tmp_path, lambda: mean + torch.randn(256, WIDTH))
    x = mean + torch.randn(256, WIDTH)
    with simulated(root, {"0": QuantizedLayer(scales)}):
        error = root(x)
    error -= root(x)
    # Three bits of mantissa leave an error of about 2.6% in each of the two operands, so 3.7% together.
    varying = (x - mean) @ root[0].weight.T
    assert trials["centring"].kept and 0.025 < error.norm() / varying.norm() < 0.05


def test_inputs_with_no_mean_stay_as_they_are(tmp_path):
    _, scales, trials = centred(tmp_path, lambda: torch.randn(256, WIDTH))
    assert not trials["centring"].kept and scales.centre is None


def test_a_huge_token_does_not_move_the_centre(tmp_path):
    def draw():
        x = 50 + torch.randn(256, WIDTH)
        x[0, 3] = 4000  # which takes the plain mean to 65
        return x

    assert centred(tmp_path, draw)[1].centre[3] == pytest.approx(50, abs=1)


def test_a_layer_with_no_bias_is_not_tried(tmp_path):
    _, scales, trials = centred(tmp_path, lambda: 10 + torch.randn(256, WIDTH), bias=False)
    assert not trials and scales.centre is None


def test_the_graph_centres_each_shared_input_once_and_no_attentions_output(built):
    options = {"precision": "fp8", "recipe": '{"corrections": ["centring"]}', "calibration_size": 4}
    bundle = open_bundle(built(toy.toy, **toy.SAMPLING | options | {"num_inference_steps": 4}))
    component = bundle.manifest.variants["fp8"].components["transformer"]
    stored = load_file(bundle.root / component.scales)
    layers = {key.removesuffix(".centre") for key in stored if key.endswith(".centre")}
    block = {layer.removeprefix("transformer_blocks.0.") for layer in layers}
    assert {"attn.to_q", "attn.to_k", "attn.to_v", "ff.net.0.proj"} <= block and "attn.to_out.0" not in block
    nodes = [node.name for node in load_graph(bundle.root / component.onnx).graph if node.op_type == "Sub"]
    assert len(layers) - 2 * 7 >= sum(name.endswith("/centre") for name in nodes) > 0  # 7 whole Q, K, V sets
