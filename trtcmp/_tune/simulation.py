"""Some of a variant's layers, as its graph has them, inside the otherwise unquantized source module."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from safetensors.torch import save_file

from trtcmp._graph.operators import load
from trtcmp._quantize.quantizers import Scales
from trtcmp._quantize.simulation import QuantizedLayer, simulated


@contextmanager
def only_quantized(
    root: torch.nn.Module,
    names: Sequence[str],
    precisions: Mapping[str, str],
    graph: ir.Graph,
    scales: Mapping[str, torch.Tensor],
) -> Iterator[None]:
    """`precisions`, `graph` and `scales` are those of the variant's component."""
    attentions = {
        name: {role: scales[f"{name}.{role}_scale"] for role in ("query", "key", "value", "softmax")}
        for name in names
        if f"{name}.query_scale" in scales
    }
    with tempfile.TemporaryDirectory() as scratch:
        layers = {}
        for name in (name for name in names if name not in attentions):
            module: Any = root.get_submodule(name)
            packed, bias_change = Path(scratch, f"{name}.safetensors"), None
            held = {"weight": f"{name}.weight_packed", "blocks": f"{name}.weight_block_scales"}
            save_file({key: stored(graph, n) for key, n in held.items() if n in graph.initializers}, packed)
            if module.bias is not None and f"{name}.bias" in graph.initializers:
                bias = stored(graph, f"{name}.bias")
                bias_change = bias.float() - module.bias.detach().cpu().to(bias.dtype).float()
            layers[name] = QuantizedLayer(Scales.stored(precisions[name], scales, name), packed, bias_change)
        with simulated(root, layers, attentions):
            yield


def stored(graph: ir.Graph, name: str) -> torch.Tensor:
    tensor = graph.initializers[name].const_value
    assert tensor is not None
    found = load(tensor, torch.device("cpu"))
    return found if tensor.dtype == ir.DataType.FLOAT4E2M1 else found.to(to_torch_dtype(tensor.dtype))
