"""A quantized graph from the reference graph, and ModelOpt's answers to check it with.

Precision is added to the graph, not traced from a quantized model: ModelOpt's export drops or adds
quantizers without a word, and one trace then serves every variant.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from safetensors.torch import load_file, save_file
from torch.nn import functional

from trtcmp._builder.export import save_expected
from trtcmp._builder.quantizers import Scales, choose_scales, fake_quantize, pack, to_scale
from trtcmp._builder.recipes import Recipe
from trtcmp._errors import StageError
from trtcmp._graph.editing import operand
from trtcmp._graph.files import load_graph, save_graph
from trtcmp._graph.layers import ATTENTION, LAYER, tagged
from trtcmp._graph.qdq import STORED_AS, PackedLayer, quantize_attention, quantize_layer

Tensors = dict[str, torch.Tensor]


@torch.no_grad()
def quantize(
    root: torch.nn.Module,
    reference: Path,
    statistics_file: Path,
    recipe: Recipe,
    precision: str,
    selected: Sequence[str],
    folder: Path,
) -> dict[str, str]:
    """Write the graph and its scales into `folder`, and return the precision of each layer."""
    model, statistics = load_graph(reference), load_file(statistics_file)
    layers, attentions = tagged(model.graph, LAYER), tagged(model.graph, ATTENTION)
    scales: Tensors = {}
    expected: Tensors = {}
    quantized = {}
    for name in selected:
        if name in attentions:
            found, answers = _attention(model.graph, name, attentions[name], statistics)
        elif name in layers:
            found, answers = _layer(model.graph, name, layers[name], root, statistics, recipe, precision)
        elif f"{name}.weight" in model.graph.initializers:
            raise StageError(
                f"{name} is not a plain Conv or Linear in the graph. Add it to --ignored-layers."
            )
        else:
            continue  # it runs in PyTorch, but no output depends on it
        quantized[name] = precision
        scales |= {f"{name}.{field}": tensor.clone() for field, tensor in found.items()}
        expected |= {f"{name}/{field}": tensor for field, tensor in answers.items()}
    RemoveUnusedNodesPass()(model)
    save_graph(model, folder / reference.name)
    save_file(scales, folder / f"{reference.stem}.scales.safetensors")
    save_expected(expected, folder)
    return quantized


def _layer(
    graph: ir.Graph,
    name: str,
    runs: list[ir.Node],
    root: torch.nn.Module,
    statistics: Mapping[str, torch.Tensor],
    recipe: Recipe,
    precision: str,
) -> tuple[Tensors, Tensors]:
    module: Any = root.get_submodule(name)
    dtype = _dtype(graph.initializers[f"{name}.weight"])

    def weight() -> torch.Tensor:
        return module.weight.detach().float().cpu()

    amax, histogram = statistics[f"amax/{name}"], statistics[f"histogram/{name}"]
    scales = choose_scales(weight(), amax, histogram, recipe, precision, dtype)
    packed = ir.LazyTensor(
        lambda: TorchTensor(pack(scales.smoothed(weight()), scales.weight, precision)),
        STORED_AS[precision],
        ir.Shape(module.weight.shape),
    )
    smoothing = None if scales.smoothing is None else scales.smoothing.numpy()
    quantize_layer(
        graph, name, runs, PackedLayer(packed, scales.weight.numpy(), scales.input.numpy(), smoothing)
    )

    x = statistics[f"example/{name}"]
    bias = None if module.bias is None else module.bias.detach().to("cpu", dtype).float()
    answers = {
        "input/0": x,
        "output": _apply(module, *_rounded(x, weight(), scales), bias),
        "unquantized": _apply(module, x, weight(), bias),
    }
    found = {"input_scale": scales.input, "weight_scale": scales.weight}
    return found | ({} if scales.smoothing is None else {"smoothing": scales.smoothing}), answers


def _rounded(x: torch.Tensor, weight: torch.Tensor, scales: Scales) -> tuple[torch.Tensor, torch.Tensor]:
    x = x if scales.smoothing is None else x * scales.smoothing
    return (
        fake_quantize(x, scales.input, scales.precision),
        fake_quantize(scales.smoothed(weight), scales.weight, scales.precision),
    )


def _apply(module: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The layer's Conv or product alone, without any padding that its module does first."""
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    padding = module.padding if module.padding_mode == "zeros" else 0
    return convolve(x, weight, bias, module.stride, padding, module.dilation, module.groups)


def _attention(
    graph: ir.Graph, name: str, runs: list[ir.Node], statistics: Mapping[str, torch.Tensor]
) -> tuple[Tensors, Tensors]:
    roles = ("query", "key", "value")
    ranges = {role: statistics[f"amax/{name}/{role}"].max() for role in roles} | {
        "softmax": torch.tensor(1.0)
    }
    scales = {role: to_scale(amax, "fp8", _dtype(operand(runs[0], 1))) for role, amax in ranges.items()}
    quantize_attention(graph, name, runs, {role: scale.numpy() for role, scale in scales.items()})

    query, key, value = (statistics[f"example/{name}/{role}"] for role in roles)

    def rounded(role: str, x: torch.Tensor) -> torch.Tensor:
        return fake_quantize(x, scales[role], "fp8")

    weights = (rounded("query", query) @ rounded("key", key).T).softmax(-1)
    answers = {
        "input/0": query,
        "input/1": key.T.contiguous(),
        "input/2": value,
        "input/3": torch.zeros(1),  # the mask, where there is one
        "output": rounded("softmax", weights) @ rounded("value", value),
        "unquantized": (query @ key.T).softmax(-1) @ value,
    }
    return {f"{role}_scale": scale for role, scale in scales.items()}, answers


def _dtype(value: ir.Value) -> torch.dtype:
    assert value.dtype is not None
    return to_torch_dtype(value.dtype)
