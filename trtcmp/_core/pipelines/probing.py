"""Learning what a pipeline passes to its components, without the cost of generating a sample.

`probe` stops the pipeline as soon as each component has been called. Under `shapes_only` even those calls
are cheap, since the heavy layers return zeros of the right shape and compute nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from pydantic import JsonValue
from torch.nn import functional
from torch.onnx import symbolic_helper

from trtcmp._bundle.manifest import Layer
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.calls import Call, batched_branches, rows_of, split_result
from trtcmp._core.pipelines.components import PipelineComponent, all_intercepted
from trtcmp._core.pipelines.generation import generate
from trtcmp._core.pipelines.patching import intercepted_attention, replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

if TYPE_CHECKING:
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

LAYER_TYPES = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

_PerAxis = int | list[int] | tuple[int, ...]  # a convolution's setting: for all axes, or for each


@dataclass(frozen=True)
class Probe:
    """The first call of one component, with its result and the layers that ran."""

    call: Call
    outputs: dict[str, torch.Tensor]
    nesting: JsonValue  # how `outputs` are nested in the result, for `join_result`
    layers: dict[str, Layer]
    # The shape of each layer's input. For an attention, it is that of the logits followed by the head size.
    shapes: dict[str, tuple[int, ...]]

    def of_one_branch(self, samples: int) -> "Probe":
        """Reduce a denoiser's probe to the first guidance branch, if its batch stacks several."""
        if batched_branches(self.call.tensors, samples) == 1:
            return self
        call = replace(self.call, tensors=rows_of(self.call.tensors, slice(samples)))
        return replace(self, call=call, outputs=rows_of(self.outputs, slice(samples)))


class Stop(BaseException):
    """Ends a pipeline's run early. It is not an `Exception`, so it passes the pipeline's own handlers."""


def probe(
    pipeline: Pipeline,
    components: Sequence[PipelineComponent],
    sampling: Sampling,
    sample: Sample,
    *,
    for_shapes: bool,
    steps_flag: str = "--num-inference-steps",
) -> dict[str, Probe]:
    """Run the pipeline until it has called each component, and return their first calls by name.

    A later call with the same shapes gets the earlier result. With `for_shapes`, the calls are made under
    `shapes_only`. `steps_flag` is the option to suggest if a component is never called.
    """
    names = [component.name for component in components]
    probes: dict[str, Probe] = {}
    results: dict[tuple[str, str], object] = {}

    def handle(name: str, call: Call, proceed: Callable[[], object]) -> object:
        if (key := (name, str(call.shapes()))) not in results:
            with (
                shapes_only() if for_shapes else nullcontext(),
                counted_layers(PipelineComponent(name).module(pipeline)) as (layers, shapes),
            ):
                results[key] = proceed()
            outputs, nesting = split_result(results[key])
            copies = {field: t.clone() for field, t in outputs.items()}  # a pipeline may write into them
            probes.setdefault(name, Probe(call, copies, nesting, layers, shapes))
            if len(probes) == len(names):
                raise Stop
        return results[key]

    with all_intercepted(pipeline, names, handle):
        try_out(pipeline, sampling, sample)
    if unused := ", ".join(name for name in names if name not in probes):
        raise InputError(f"The pipeline never calls {unused} with these options. Try more {steps_flag}.")
    return {name: probes[name] for name in names}


def try_out(pipeline: Pipeline, sampling: Sampling, sample: Sample) -> None:
    """Run the pipeline until something raises `Stop`. A failure so early is blamed on the options."""
    try:
        generate(pipeline, sampling, [sample])
    except Stop:
        pass
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise InputError(f"{type(pipeline).__name__} cannot run with these options: {error}") from error


@contextmanager
def counted_layers(root: torch.nn.Module) -> Iterator[tuple[dict[str, Layer], dict[str, tuple[int, ...]]]]:
    """Yield a `Probe`'s `layers` and `shapes`, which fill up as the layers under `root` run in the block."""
    layers: dict[str, Layer] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def add(name: str, layer: Layer) -> None:
        layers[name] = layer.with_(macs=layer.macs + layers[name].macs) if name in layers else layer

    def count_layer(
        name: str,
        module: torch.nn.Linear | torch.nn.modules.conv._ConvNd,
        inputs: tuple[torch.Tensor, ...],
        output: torch.Tensor,
    ) -> None:
        shape = tuple(module.weight.shape)
        layer = Layer(
            kind="linear" if len(shape) == 2 else "conv",
            macs=output.numel() * prod(shape[1:]),
            weight_shape=shape,
            groups=getattr(module, "groups", 1),
        )
        add(name, layer)
        shapes[name] = tuple(inputs[0].shape)

    def count_attention(
        name: str,
        original: Callable[..., torch.Tensor],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        **options: object,
    ) -> torch.Tensor:
        macs = prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        add(name, Layer(kind="attention", macs=macs, head_size=query.shape[-1]))
        shapes[name] = (*query.shape[:-1], key.shape[-2], query.shape[-1])
        return original(query, key, value, **options)

    with ExitStack() as stack:
        for name, module in root.named_modules():
            if isinstance(module, LAYER_TYPES):
                stack.enter_context(module.register_forward_hook(partial(count_layer, name)))
        stack.enter_context(intercepted_attention(root, count_attention))
        yield layers, shapes


@contextmanager
def shapes_only() -> Iterator[None]:
    """Make linear layers, convolutions and attention return zeros of the right shape, without computing.

    Under the ONNX exporter, linear layers and convolutions still put their real nodes in the graph.
    Attention does not, so an export must replace it again inside this block.
    """
    with (
        replaced(functional, "linear", _linear),
        replaced(functional, "conv1d", _conv),
        replaced(functional, "conv2d", _conv),
        replaced(functional, "conv3d", _conv),
        replaced(functional, "scaled_dot_product_attention", _attention),
    ):
        yield


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return _Linear.apply(input, weight, bias)


def _conv(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis | str = 0,
    dilation: _PerAxis = 1,
    groups: int = 1,
) -> torch.Tensor:
    """Stand in for torch's convolutions, translating their arguments into the attributes of ONNX's Conv."""
    kernel = [int(size) for size in weight.shape[2:]]

    def per_axis(setting: _PerAxis | str) -> list[int]:
        values = [int(value) for value in setting] if isinstance(setting, list | tuple) else [int(setting)]
        return values * (len(kernel) // len(values))

    if padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(per_axis(dilation), kernel, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(0 if padding == "valid" else padding) * 2
    attributes = {
        "kernel_shape_i": kernel,
        "strides_i": per_axis(stride),
        "dilations_i": per_axis(dilation),
        "pads_i": pads,
        "group_i": int(groups),
    }
    return _Conv.apply(input, weight, bias, attributes)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: object, **kwargs: object
) -> torch.Tensor:
    return query.new_zeros((*query.shape[:-1], value.shape[-1]))


class _Linear(torch.autograd.Function):
    """A linear layer that returns zeros when it runs, and is exported as the real MatMul and Add."""

    @staticmethod
    def forward(
        context: object, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        _check_input(x, weight, int(x.shape[-1]), int(weight.shape[1]))
        return x.new_zeros((*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def symbolic(
        g: "GraphContext", x: torch.Value, weight: torch.Value, bias: torch.Value | None
    ) -> torch.Value:
        product = g.op("MatMul", x, g.op("Transpose", weight, perm_i=[1, 0]))
        return g.op("Add", product, bias) if is_present(bias) else product


class _Conv(torch.autograd.Function):
    """A convolution that returns zeros when it runs, and is exported as the real Conv."""

    @staticmethod
    def forward(
        context: object,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        attributes: dict[str, Any],
    ) -> torch.Tensor:
        _check_input(x, weight, int(x.shape[1]), int(weight.shape[1]) * attributes["group_i"])
        spatial_ndim, pads = x.ndim - 2, attributes["pads_i"]
        axes = zip(
            x.shape[2:],
            attributes["kernel_shape_i"],
            attributes["strides_i"],
            attributes["dilations_i"],
            strict=True,
        )
        sizes = [
            (int(size) + pads[axis] + pads[axis + spatial_ndim] - dilation * (kernel - 1) - 1) // stride + 1
            for axis, (size, kernel, stride, dilation) in enumerate(axes)
        ]
        return x.new_zeros((int(x.shape[0]), int(weight.shape[0]), *sizes))

    @staticmethod
    def symbolic(
        g: "GraphContext",
        x: torch.Value,
        weight: torch.Value,
        bias: torch.Value | None,
        attributes: dict[str, Any],
    ) -> torch.Value:
        return g.op("Conv", x, weight, *([bias] if is_present(bias) else []), **attributes)


def is_present(value: torch.Value | None) -> TypeGuard[torch.Value]:
    """Return whether an optional argument of an ONNX symbolic function is present."""
    return value is not None and not symbolic_helper._is_none(value)


def _check_input(x: torch.Tensor, weight: torch.Tensor, channels: int, expected_channels: int) -> None:
    """Fail where the real layer would, so that a probe does not accept options that cannot run."""
    if channels != expected_channels or x.dtype != weight.dtype:
        raise RuntimeError(
            f"A layer takes {expected_channels} channels of {weight.dtype}, and got {channels} of {x.dtype}."
        )
