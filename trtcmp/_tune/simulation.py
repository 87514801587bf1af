"""Some of a variant's layers, as its graph has them, inside the otherwise unquantized source module."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from safetensors.torch import save_file

from trtcmp._builder.quantizers import Scales, pack, unpack
from trtcmp._builder.simulation import QuantizedLayer, simulated
from trtcmp._models.patching import intercepted_attention

Tensors = Mapping[str, torch.Tensor]


@contextmanager
def only_quantized(
    root: torch.nn.Module,
    names: Sequence[str],
    precisions: Mapping[str, str],
    graph: ir.Graph,
    scales: Tensors,
) -> Iterator[None]:
    """`precisions`, `graph` and `scales` are those of the variant's component."""
    attentions = [name for name in names if f"{name}.query_scale" in scales]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        layers = {}
        for name in (name for name in names if name not in attentions):
            module: Any = root.get_submodule(name)
            packed, bias_change = scratch / f"{name}.safetensors", None
            save_file({"weight": stored(graph, f"{name}.weight_packed")}, packed)
            if module.bias is not None and f"{name}.bias" in graph.initializers:
                bias = stored(graph, f"{name}.bias")
                bias_change = bias.float() - module.bias.detach().cpu().to(bias.dtype).float()
            own = Scales(
                precisions[name],
                scales[f"{name}.input_scale"],
                scales[f"{name}.weight_scale"],
                scales.get(f"{name}.smoothing"),
            )
            layers[name] = QuantizedLayer(own, packed, bias_change)
        stack.enter_context(simulated(root, layers))
        if attentions:
            stack.enter_context(intercepted_attention(root, partial(_attention, attentions, scales)))
        yield


def stored(graph: ir.Graph, name: str) -> torch.Tensor:
    tensor = graph.initializers[name].const_value
    assert tensor is not None
    content = bytearray(tensor.tobytes())
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # or every layer's weights would stay mapped
    return torch.frombuffer(content, dtype=to_torch_dtype(tensor.dtype)).reshape(tensor.shape.numpy())


def _attention(
    chosen: Sequence[str],
    scales: Tensors,
    name: str,
    original: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    """Rounds the query, key and value. PyTorch's fused kernel has no way in to round the softmax."""
    if name not in chosen:
        return original(query, key, value, **options)

    def rounded(role: str, x: torch.Tensor, factor: float) -> torch.Tensor:
        scale = scales[f"{name}.{role}_scale"] / factor
        return unpack(pack(x.float(), scale, "fp8"), scale).to(x.dtype)

    root = options["scale"] ** 0.5  # the graph scales both sides by this before it rounds them
    return original(
        rounded("query", query, root), rounded("key", key, root), rounded("value", value, 1), **options
    )
