"""Traces one component to ONNX. This is the only module that calls an exporter.

The trace uses the shapes of the layers' weights and not their values, so it costs little time or memory
for a model of any size. The source module is left as it was.

The TorchScript exporter is deprecated, but its successor, torch.export (`dynamo=True`), does not yet
export every supported model. With torch 2.13 and onnxscript 0.7, these things block it:

- Cosmos calls `np.sqrt` on a symbolic size, LTX-Video's modulation fails to broadcast against a symbolic
  size, and Qwen-Image-Edit's text length is frozen into the graph.
- Qwen-Image, Z-Image, Lumina 2 and HunyuanVideo get GatherND, or Equal and scatters of booleans, which are
  not among the operators that have been checked against classic TensorRT's parser.
- A trace takes 6 to 15 times as long.

The other miniatures' denoisers match PyTorch, and TensorRT-RTX needs no more kernels, if a port does the
following. It makes attention and the marks custom ops, and writes them, Linear, GroupNorm and a `cat` of
mixed dtypes through `custom_translation_table`. It keeps `RealPairs`, and the workarounds for `squeeze`
and `masked_fill`. It traces a dynamic axis at a size of 2 or more, because a 1 is silently frozen. For the
rewrites in `tidy`, it merges consecutive Transposes, turns Split into Slice, and clears Reshape's
`allowzero`. Text encoders, VAE decoders, `Selections` and context parallelism are untried.
"""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor
from torch.nn import Module, ModuleList

from trtcmp._bundle.signature import Signature
from trtcmp._core.exporter.complex_numbers import RealPairs
from trtcmp._core.exporter.selections import Selections
from trtcmp._core.exporter.workarounds import mark, workarounds
from trtcmp._core.graph.layers import BLOCK
from trtcmp._core.graph.tidy import MARK_DOMAIN, tidy
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.components import PipelineComponent, narrowing_layers
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.probing import LAYER_TYPES, Probe, shapes_only
from trtcmp._util.console import expecting
from trtcmp._util.errors import StageError

OPSET = 20
_TRACE_S_PER_LAYER = 0.04


class _Root(Module):
    """Wraps a function as a module. It holds the component, so that nodes are named by module path."""

    def __init__(self, module: Module, forward: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.module, self.forward = module, forward

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, Tensor]:  # type: ignore[override]
        """Hide the parameters, or the exporter would copy each of them for every node that it visits."""
        return {}


def trace(
    module: Module,
    component: PipelineComponent,
    probe: Probe,
    signature: Signature,
    dtype: str,
    free_axes: dict[str, list[int]],
) -> ir.Model:
    """Export the probed call of `module`, with `free_axes` as the dynamic axes of each input.

    The weights are traced as inputs, and then become initializers that are read from `module` only when
    the graph is saved.
    """
    named_tensors = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    # RealPairs turns complex tensors into constants.
    weights = {name: tensor for name, tensor in named_tensors if not tensor.is_complex()}
    dtypes = _export_dtypes(module, weights, dtype)
    submodules = module.named_modules(remove_duplicate=False)
    layers = [name for name, submodule in submodules if isinstance(submodule, LAYER_TYPES)]
    never_read = {f"{layer}.weight" for layer in layers}
    traced_weights = {
        name: torch.empty(weight.shape, dtype=dtypes[name])  # memory that is never touched takes no room
        if name in never_read
        else weight.detach().to("cpu", dtypes[name], copy=True)
        for name, weight in weights.items()
    }
    inputs = {
        spec.name: probe.call.tensors[spec.name].to("cpu", getattr(torch, spec.dtype), copy=True)
        for spec in signature.inputs
    }

    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        call = replace(probe.call, tensors=dict(zip(inputs, tensors, strict=False)))
        weight_inputs = dict(zip(weights, tensors[len(inputs) :], strict=True))
        with _substituted_weights(module, weight_inputs), RealPairs(), Selections():
            outputs, _ = split_result(getattr(module, component.method)(**call.arguments()))
        return tuple(outputs[spec.name].to(getattr(torch, spec.dtype)) for spec in signature.outputs)

    dynamic_axes = {name: {axis: f"{name}.{axis}" for axis in axes} for name, axes in free_axes.items()}
    serialized = io.BytesIO()
    with (
        torch.no_grad(),
        warnings.catch_warnings(),
        shapes_only(),
        narrowing_layers(),
        workarounds(module),
        _marked_blocks(module),
        expecting(f"Tracing {component.name}", _TRACE_S_PER_LAYER * len(layers)),
        replaced(torch._C, "_jit_onnx_log", lambda *_: None),  # or a failure would print the entire graph
    ):
        # The tracer warns of every value that it freezes. The export check finds the ones that matter.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                _Root(module, forward).train(module.training),
                (*inputs.values(), *traced_weights.values()),
                serialized,  # type: ignore[arg-type]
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
            raise StageError(f"{component.name} cannot be exported to ONNX: {_explain(error)}") from error
    model = ir.from_proto(onnx.load_from_string(serialized.getvalue()))
    initializers = {name: _lazy_tensor(weight, dtypes[name]) for name, weight in weights.items()}
    tidy(model, signature, initializers, layers, probe.shapes)
    return model


def _export_dtypes(module: Module, weights: Mapping[str, Tensor], dtype: str) -> dict[str, torch.dtype]:
    """Give each weight the dtype that it gets when diffusers or transformers loads the model in `dtype`."""
    attribute = "_keep_in_fp32_modules"
    if dtype == "bfloat16" and hasattr(module, f"{attribute}_strict"):
        attribute = f"{attribute}_strict"  # in transformers, the plain list applies only to FP16
    fp32_modules = set(getattr(module, attribute, None) or ())
    # A buffer that is not in the checkpoint is not converted either.
    converted = {name for name in module.state_dict() if fp32_modules.isdisjoint(name.split("."))}
    return {
        name: getattr(torch, dtype if name in converted else "float32")
        if weight.is_floating_point()
        else weight.dtype
        for name, weight in weights.items()
    }


def _lazy_tensor(tensor: Tensor, dtype: torch.dtype) -> ir.LazyTensor:
    """Wrap `tensor` so that it is moved to the CPU and converted only when it is read."""
    return ir.LazyTensor(
        lambda: TorchTensor(tensor.detach().to("cpu", dtype).contiguous()),
        from_torch_dtype(dtype),
        ir.Shape(tensor.shape),
    )


@contextmanager
def _substituted_weights(root: Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put `tensors` in place of the parameters and buffers of the same names.

    torch.func.functional_call does this too, but refuses to run under the TorchScript tracer.
    """
    with ExitStack() as stack:
        for name, tensor in tensors.items():
            owner, _, field = name.rpartition(".")
            module = root.get_submodule(owner)
            table: dict[str, Any] = module._parameters if field in module._parameters else module._buffers
            stack.callback(table.__setitem__, field, table[field])
            table[field] = tensor
        yield


@contextmanager
def _marked_blocks(root: Module) -> Iterator[None]:
    """Mark the outputs of each block, which is an item of a ModuleList that has more than one layer."""

    def mark_outputs(name: str, module: Module, inputs: object, output: object) -> object:
        if type(output) is tuple:
            return tuple(mark_outputs(name, module, inputs, item) for item in output)
        return (
            mark(output, BLOCK, name) if isinstance(output, Tensor) and output.is_floating_point() else output
        )

    with ExitStack() as stack:
        for path, parent in root.named_modules():
            for index, block in enumerate(parent if isinstance(parent, ModuleList) else ()):
                if block is not None and sum(isinstance(child, LAYER_TYPES) for child in block.modules()) > 1:
                    stack.enter_context(block.register_forward_hook(partial(mark_outputs, f"{path}.{index}")))
        yield


def _explain(error: BaseException) -> str:
    """Return the first sentence of the exporter's error, and name the module that it was converting."""
    message = re.split(r"(?<=\.)\s|\n", str(error).strip())[0]
    # The error does not say which node failed, but the exporter's frames hold it in a local variable.
    nodes = (frame.f_locals.get("node") for frame, _ in walk_tb(error.__traceback__))
    scopes = [node.scopeName() for node in nodes if isinstance(node, torch._C.Node)]
    # A scope reads "Root::/package.Class::name/package.Class::name".
    levels = [level.rpartition("::") for level in scopes[-1].split("/")[1:]] if scopes else []
    if not levels:
        return message
    # An item of a container is named "container.0", and follows "container" if that is called too.
    names = [name for *_, name in levels]
    path = [name for name, inner in pairwise([*names, ""]) if inner.rpartition(".")[0] != name]
    class_name = levels[-1][0].rpartition(".")[2]
    return f"{message.rstrip('.')}. It is in the module {'.'.join(path)} ({class_name})."
