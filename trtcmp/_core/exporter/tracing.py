"""Tracing one component to ONNX. The choice of exporter lives here and nowhere else.

The TorchScript exporter is deprecated, but the dynamo one emits an Attention op that TensorRT-RTX
refuses at several shapes. The trace sees the weights' shapes and not their values, so
it costs little time or memory at any size, and the source module is left as it was.
"""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype

from trtcmp._bundle.manifest import Signature
from trtcmp._core.exporter.complex_numbers import RealPairs
from trtcmp._core.exporter.selections import Selections
from trtcmp._core.exporter.workarounds import OPSET, mark, workarounds
from trtcmp._core.graph.layers import BLOCK
from trtcmp._core.graph.tidy import MARK_DOMAIN, tidy
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.components import PipelineComponent, narrowing_layers
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.probing import LAYER_TYPES, Probe, shapes_only
from trtcmp._util.errors import StageError


class _Traced(torch.nn.Module):
    """The exporter takes a module, and names nodes by the path to their own."""

    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.forward = module, forward

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        return {}  # the exporter would copy each parameter for every node that it visits


def trace(
    module: torch.nn.Module,
    part: PipelineComponent,
    own: Probe,
    signature: Signature,
    dtype: str,
    free_axes: dict[str, list[int]],
) -> ir.Model:
    """The graph of the probed call. Its weights are read from `module` when it is saved."""
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    tensors = {name: t for name, t in tensors.items() if not t.is_complex()}  # those become constants
    stored = module.state_dict().keys()
    dtypes = {name: _export_dtype(module, name, t, dtype, name in stored) for name, t in tensors.items()}
    modules = module.named_modules(remove_duplicate=False)
    layers = [name for name, each in modules if isinstance(each, LAYER_TYPES)]
    unread = {f"{layer}.weight" for layer in layers}
    weights = {
        # Untouched memory takes no room.
        name: torch.empty(t.shape, dtype=dtypes[name])
        if name in unread
        else t.detach().to("cpu", dtypes[name], copy=True)
        for name, t in tensors.items()
    }
    types = {spec.name: getattr(torch, spec.dtype) for spec in signature.inputs}
    inputs = {name: own.call.tensors[name].to("cpu", kind, copy=True) for name, kind in types.items()}

    def forward(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        traced = replace(own.call, tensors=dict(zip(inputs, given, strict=False)))
        own_weights = dict(zip(weights, given[len(inputs) :], strict=True))
        with _swapped(module, own_weights), RealPairs(), Selections():
            outputs, _ = split_result(getattr(module, part.method)(**traced.arguments()))
        return tuple(outputs[spec.name].to(getattr(torch, spec.dtype)) for spec in signature.outputs)

    dynamic_axes = {name: {axis: f"{name}.{axis}" for axis in axes} for name, axes in free_axes.items()}
    written = io.BytesIO()
    with (
        torch.no_grad(),
        warnings.catch_warnings(),
        shapes_only(),
        narrowing_layers(),
        workarounds(module),
        _marked_blocks(module),
        replaced(torch._C, "_jit_onnx_log", lambda *_: None),  # on a failure it prints the whole graph
    ):
        warnings.simplefilter("ignore")  # the export check finds the traced constants that matter
        try:
            torch.onnx.export(
                _Traced(module, forward).train(module.training),
                (*inputs.values(), *weights.values()),
                written,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                custom_opsets={MARK_DOMAIN: 1},
                do_constant_folding=False,
                autograd_inlining=False,
                input_names=[*inputs, *weights],
                output_names=[spec.name for spec in signature.outputs],
                dynamic_axes=dynamic_axes,
            )
        except RuntimeError as error:
            raise StageError(f"{part.name} cannot be exported to ONNX: {_explain(error)}") from error
    model = ir.from_proto(onnx.load_from_string(written.getvalue()))
    tidy(model, signature, {name: _lazy(t, dtypes[name]) for name, t in tensors.items()}, layers, own.shapes)
    return model


def _export_dtype(
    module: torch.nn.Module, name: str, tensor: torch.Tensor, dtype: str, stored: bool
) -> torch.dtype:
    """The type that the library's own loader would give this tensor."""
    if not tensor.is_floating_point():
        return tensor.dtype
    listed = "_keep_in_fp32_modules"
    if dtype == "bfloat16" and hasattr(module, f"{listed}_strict"):  # transformers' plain list is for FP16
        listed = f"{listed}_strict"
    kept_wide = set(getattr(module, listed, None) or ()) & set(name.split("."))
    return torch.float32 if kept_wide or not stored else getattr(torch, dtype)


def _lazy(tensor: torch.Tensor, dtype: torch.dtype) -> ir.LazyTensor:
    def read() -> TorchTensor:
        return TorchTensor(tensor.detach().to("cpu", dtype).contiguous())

    return ir.LazyTensor(read, from_torch_dtype(dtype), ir.Shape(tensor.shape))


@contextmanager
def _swapped(root: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, tensor in tensors.items():
            owner, _, field = name.rpartition(".")
            module = root.get_submodule(owner)
            table: Any = module._parameters if field in module._parameters else module._buffers
            stack.callback(table.__setitem__, field, table[field])
            table[field] = tensor
        yield


@contextmanager
def _marked_blocks(root: torch.nn.Module) -> Iterator[None]:
    """A block is an item of a ModuleList with several layers of its own."""

    def marked(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) is tuple:
            return tuple(marked(name, module, inputs, item) for item in output)
        floating = isinstance(output, torch.Tensor) and output.is_floating_point()
        return mark(output, BLOCK, name) if floating else output

    with ExitStack() as stack:
        for parent, modules in root.named_modules():
            for index, block in enumerate(modules if isinstance(modules, torch.nn.ModuleList) else ()):
                if block is not None and sum(isinstance(each, LAYER_TYPES) for each in block.modules()) > 1:
                    stack.enter_context(block.register_forward_hook(partial(marked, f"{parent}.{index}")))
        yield


def _explain(error: BaseException) -> str:
    """The exporter's first sentence, and the module of the node that it was working on."""
    message = re.split(r"(?<=\.)\s|\n", str(error).strip())[0]
    trail, scope = error.__traceback__, ""
    while trail is not None:
        if isinstance(node := trail.tb_frame.f_locals.get("node"), torch._C.Node):
            scope = node.scopeName()
        trail = trail.tb_next
    levels = [level.rpartition("::") for level in scope.split("/")[1:]]
    if not levels:
        return message
    # An item of a container is scoped as "container.0", within "container" if that is called too.
    names = [name for *_, name in levels]
    path = [name for name, inner in pairwise([*names, ""]) if inner.rpartition(".")[0] != name]
    kind = levels[-1][0].rpartition(".")[2]
    return f"{message.rstrip('.')}. It is in the module {'.'.join(path)} ({kind})."
