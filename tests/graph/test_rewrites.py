"""The rewrites for the compiler's sake change no value. PyTorch's own modules give the right ones."""

import numpy as np
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D

from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.exporter.tracing import trace
from trtcmp._core.graph.editing import readers
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.layers import ATTENTION, LAYER, tagged
from trtcmp._core.graph.qdq import quantize_attention
from trtcmp._core.graph.session import open_session
from trtcmp._core.graph.tidy import expand_group_norms_before
from trtcmp._core.graph.weight_inputs import lift, weight_inputs
from trtcmp._core.pipelines.calls import Call
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.probing import Probe, counted_layers
from trtcmp._runtime.engine_weights import by_initializer


def exported(module, inputs, folder, dtype="float32", ranged=()):
    """Export a module with every axis free. Its signature gives a shape range only to `ranged` inputs."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))  # norms start as the identity
        with counted_layers(module.eval()) as (layers, shapes):
            output = module(**inputs)
    specs = [TensorSpec(name=name, dtype=dtype, shape=tuple(t.shape)) for name, t in inputs.items()]
    specs = [
        s.with_(min_shape=(1,) * len(s.shape), max_shape=s.shape) if s.name in ranged else s for s in specs
    ]
    result = TensorSpec(name="output", dtype=dtype, shape=tuple(output.shape))
    signature = Signature(inputs=tuple(specs), outputs=(result,), constants={}, result="output")
    free = {name: list(range(t.ndim)) for name, t in inputs.items()}
    model = trace(
        module,
        PipelineComponent("unet"),
        Probe(Call.of(inputs), {}, None, layers, shapes),
        signature,
        dtype,
        free,
    )
    save_graph(model, folder / "graph.onnx")
    return load_graph(folder / "graph.onnx")


def run(model, inputs, folder):
    return open_session(model, folder, optimize=True).run(None, {n: t.numpy() for n, t in inputs.items()})[0]


def error(model, module, inputs, folder, weights=None):
    actual = run(model, inputs | (weights or {}), folder)
    with torch.no_grad():
        expected = module.double()(**{name: t.double() for name, t in inputs.items()})
    return float((torch.from_numpy(actual) - expected).norm() / expected.norm())


def count(model, ending):
    return sum(str(node.name).endswith(ending) for node in model.graph)


def tokens(batch, length):
    return {
        "hidden_states": torch.randn(batch, length, 32),
        "attention_mask": torch.randn(batch, 1, length),
        "encoder_hidden_states": torch.randn(batch, 5, 24),
    }


@pytest.mark.parametrize(("batch", "bias", "rewritten"), [(2, False, 1), (2, True, 1), (1, False, 0)])
def test_tokens_come_first_in_the_attentions_of_a_batch(tmp_path, batch, bias, rewritten):
    torch.manual_seed(0)
    block = BasicTransformerBlock(32, 4, 8, cross_attention_dim=24, attention_bias=bias)
    model = exported(block, tokens(batch, 6), tmp_path)
    # One way in and one way out, whatever lies between them.
    swaps = [node for node in model.graph if node.op_type == "Transpose" and readers(node.outputs[0])]
    assert sum("/tokens_first" in node.name for node in swaps) == rewritten
    assert sum("/batch_first" in node.name for node in swaps) <= rewritten
    assert error(model, block, tokens(3, 7), tmp_path) < 1e-5


class ThreeBlocks(torch.nn.Module):
    """Three transformer blocks of two widths, which read one context."""

    def __init__(self):
        super().__init__()
        blocks = (BasicTransformerBlock(8 * heads, heads, 8, cross_attention_dim=24) for heads in (4, 2, 2))
        self.blocks = torch.nn.ModuleList(blocks)

    def forward(self, hidden_states, **others):
        for block in self.blocks:
            hidden_states = block(hidden_states[..., : block.dim], **others)
        return hidden_states


def test_the_projections_of_a_context_share_an_input_by_width(tmp_path):
    torch.manual_seed(0)
    module = ThreeBlocks()
    model = exported(module, tokens(2, 6), tmp_path)
    layers = tagged(model.graph, LAYER)
    read = [{layers[f"blocks.{i}.attn2.to_{role}"][0].inputs[0] for role in "kv"} for i in range(3)]
    assert [len(inputs) for inputs in read] == [1, 1, 1] and read[0] != read[1] == read[2]
    assert error(model, module, tokens(3, 7), tmp_path) < 1e-5


def lifted(model, module):
    """Lift the graph's weights. Return them as inputs, and the number of projections in each stack."""
    specs, state = weight_inputs(model.graph), module.state_dict()
    lift(model, specs)
    weights = {spec.name: torch.zeros(spec.shape) for spec in specs}
    for name, view in by_initializer(specs, weights).items():
        view.copy_(state[name])
    return weights, [len(spec.parts) for spec in specs if len(spec.parts) > 1]


def unmasked(batch, length):
    return {name: t for name, t in tokens(batch, length).items() if name != "attention_mask"}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("make", "ranged", "stacks"),
    [
        (unmasked, (), [3, 2, 3, 4, 3]),
        (unmasked, ["hidden_states"], [2, 4]),
        (unmasked, ["encoder_hidden_states"], [3]),  # which the later blocks' tokens follow from
        (tokens, (), [2, 4]),
    ],
)
def test_weights_that_are_inputs_are_stacked_for_an_attention(tmp_path, batch, make, ranged, stacks):
    torch.manual_seed(0)
    module = ThreeBlocks()
    model = exported(module, make(batch, 6), tmp_path, ranged=ranged)
    weights, actual = lifted(model, module)
    assert actual == stacks
    assert error(model, module, make(3, 7), tmp_path, weights) < 1e-5


def test_an_fp8_attention_rounds_stacked_projections_as_it_does_its_own(tmp_path):
    torch.manual_seed(0)
    module, inputs = ThreeBlocks(), unmasked(2, 6)
    plain = exported(module, inputs, tmp_path)
    models = [load_graph(tmp_path / "graph.onnx") for _ in range(2)]
    steps = {"query": 0.02, "key": 0.03, "value": 0.05, "softmax": 1 / 448}
    for model in models:
        for name, runs in tagged(model.graph, ATTENTION).items():
            quantize_attention(
                model.graph, name, runs, {role: np.array(step) for role, step in steps.items()}
            )
    weights, stacks = lifted(models[1], module)
    expected, actual = run(models[0], inputs, tmp_path), run(models[1], inputs | weights, tmp_path)
    assert stacks == [3, 2, 3, 4, 3]
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(run(plain, inputs, tmp_path) - expected).max()


@pytest.mark.parametrize("mean", [0, 30])
@pytest.mark.parametrize(("batch", "left"), [(2, 1), (1, 2)])
def test_a_time_embedding_moves_into_the_group_norm_of_a_batch(tmp_path, batch, left, mean):
    torch.manual_seed(0)
    block = ResnetBlock2D(in_channels=12, temb_channels=8, groups=3)
    model = exported(
        block, {"input_tensor": torch.randn(batch, 12, 4, 4), "temb": torch.randn(batch, 8)}, tmp_path
    )
    assert count(model, "InstanceNormalization") == left
    other = {"input_tensor": torch.randn(3, 12, 5, 7) + mean, "temb": torch.randn(3, 8) + mean}
    assert error(model, block, other, tmp_path) < 1e-4


class NormThenLinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.GroupNorm(3, 12), torch.nn.Linear(12, 4)

    def forward(self, x):
        return self.linear(self.norm(x).permute(0, 2, 3, 1))


@pytest.mark.parametrize("x", ["noise", "flat", "far from zero"])
def test_a_group_norm_before_a_quantized_product_is_written_out(tmp_path, x):
    torch.manual_seed(0)
    module = NormThenLinear()
    model = exported(module, {"x": torch.randn(1, 12, 4, 4)}, tmp_path)
    expand_group_norms_before(model.graph, [])
    assert not any(node.op_type == "Sqrt" for node in model.graph)
    expand_group_norms_before(model.graph, tagged(model.graph, LAYER)["linear"])
    assert any(node.op_type == "Sqrt" for node in model.graph)
    noise = torch.randn(2, 12, 5, 7)
    values = {"noise": noise, "flat": noise * 0 + 2, "far from zero": noise + 30}[x]
    assert error(model, module, {"x": values}, tmp_path) < 1e-3


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.RMSNorm(8, 1e-6)

    def forward(self, x):
        return self.norm(self.linear(x))


def test_an_rms_norm_squares_a_copy_of_its_own(tmp_path):
    torch.manual_seed(0)
    module = Normed()
    model = exported(module, {"x": torch.randn(2, 8)}, tmp_path, "float16")
    assert [node.op_type for node in model.graph].count("Abs") == 1
    assert error(model, module, {"x": torch.randn(5, 8)}, tmp_path) < 2e-3  # of FP16 weights
