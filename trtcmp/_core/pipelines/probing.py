"""Learning what a pipeline passes to its components, without paying for a whole sample.

Under the ONNX exporter each layer still leaves its real node in the graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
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

LAYER_TYPES = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def given(value: Any) -> bool:
    """Whether an optional argument of a symbolic is there."""
    return value is not None and not symbolic_helper._is_none(value)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any) -> torch.Tensor:
        _check_fit(x, weight, int(x.shape[-1]), int(weight.shape[1]))
        return x.new_zeros((*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def symbolic(g: Any, x: Any, weight: Any, bias: Any) -> Any:
        product = g.op("MatMul", x, g.op("Transpose", weight, perm_i=[1, 0]))
        return g.op("Add", product, bias) if given(bias) else product


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any, geometry: dict[str, Any]) -> torch.Tensor:
        _check_fit(x, weight, int(x.shape[1]), int(weight.shape[1]) * geometry["group_i"])
        rank, pads = x.ndim - 2, geometry["pads_i"]
        axes = zip(
            x.shape[2:],
            geometry["kernel_shape_i"],
            geometry["strides_i"],
            geometry["dilations_i"],
            strict=True,
        )
        sizes = [
            (int(size) + pads[axis] + pads[axis + rank] - dilation * (kernel - 1) - 1) // stride + 1
            for axis, (size, kernel, stride, dilation) in enumerate(axes)
        ]
        return x.new_zeros((int(x.shape[0]), int(weight.shape[0]), *sizes))

    @staticmethod
    def symbolic(g: Any, x: Any, weight: Any, bias: Any, geometry: dict[str, Any]) -> Any:
        return g.op("Conv", x, weight, *([bias] if given(bias) else []), **geometry)


def _check_fit(x: torch.Tensor, weight: torch.Tensor, channels: int, expected: int) -> None:
    if channels != expected or x.dtype != weight.dtype:
        raise RuntimeError(
            f"A layer takes {expected} channels of {weight.dtype}, and got {channels} of {x.dtype}."
        )


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    return _Linear.apply(input, weight, bias)


def _conv(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    kernel = [int(size) for size in weight.shape[2:]]

    def per_axis(value: Any) -> list[int]:
        values = [int(each) for each in value] if isinstance(value, list | tuple) else [int(value)]
        return values * (len(kernel) // len(values))

    if padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(per_axis(dilation), kernel, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(0 if padding == "valid" else padding) * 2
    geometry = {"kernel_shape_i": kernel, "strides_i": per_axis(stride), "dilations_i": per_axis(dilation)}
    return _Conv.apply(input, weight, bias, geometry | {"pads_i": pads, "group_i": int(groups)})


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    return query.new_zeros((*query.shape[:-1], value.shape[-1]))


@contextmanager
def shapes_only() -> Iterator[None]:
    """An export must replace attention again, inside this block, for it to reach the graph."""
    stand_ins = {"linear": _linear, "scaled_dot_product_attention": _attention}
    with ExitStack() as stack:
        for name, stand_in in (stand_ins | dict.fromkeys(("conv1d", "conv2d", "conv3d"), _conv)).items():
            stack.enter_context(replaced(functional, name, stand_in))
        yield


@dataclass(frozen=True)
class Probe:
    """The first call of one component."""

    call: Call
    outputs: dict[str, torch.Tensor]
    nesting: Any
    layers: dict[str, Layer]
    shapes: dict[str, tuple[int, ...]]  # of each layer's input; an attention's logits', and its head size

    def of_one_branch(self, samples: int) -> "Probe":
        """Of a denoiser, whose guidance may be batched."""
        if batched_branches(self.call.tensors, samples) == 1:
            return self
        call = replace(self.call, tensors=rows_of(self.call.tensors, slice(samples)))
        return replace(self, call=call, outputs=rows_of(self.outputs, slice(samples)))


class Stop(BaseException):
    """Ends a pipeline's run early, through any error handling of its own."""


def probe(
    pipeline: Pipeline,
    parts: Sequence[PipelineComponent],
    sampling: Sampling,
    sample: Sample,
    *,
    for_shapes: bool,
    steps_flag: str = "--num-inference-steps",
) -> dict[str, Probe]:
    """Run until each part has been called. Later calls of the same shapes get the first one's answer."""
    probes: dict[str, Probe] = {}
    results: dict[tuple[str, str], Any] = {}

    def handle(name: str, call: Call, proceed: Callable[[], Any]) -> Any:
        if (key := (name, str(call.shapes()))) not in results:
            with (
                shapes_only() if for_shapes else nullcontext(),
                counted_layers(PipelineComponent(name).module(pipeline)) as (layers, shapes),
            ):
                results[key] = proceed()
            outputs, nesting = split_result(results[key])
            copies = {each: t.clone() for each, t in outputs.items()}  # a pipeline may write into them
            probes.setdefault(name, Probe(call, copies, nesting, layers, shapes))
            if len(probes) == len(parts):
                raise Stop
        return results[key]

    with all_intercepted(pipeline, [part.name for part in parts], handle):
        try_out(pipeline, sampling, sample)
    if unused := ", ".join(part.name for part in parts if part.name not in probes):
        raise InputError(f"The pipeline never calls {unused} with these options. Try more {steps_flag}.")
    return {part.name: probes[part.name] for part in parts}


def try_out(pipeline: Pipeline, sampling: Sampling, sample: Sample) -> None:
    """Run until something raises Stop. What goes wrong so early is the options' fault."""
    try:
        generate(pipeline, sampling, [sample])
    except Stop:
        pass
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise InputError(f"{type(pipeline).__name__} cannot run with these options: {error}") from error


@contextmanager
def counted_layers(root: torch.nn.Module) -> Iterator[tuple[dict[str, Layer], dict[str, tuple[int, ...]]]]:
    layers: dict[str, Layer] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def add(name: str, layer: Layer) -> None:
        layers[name] = layer.with_(macs=layer.macs + layers[name].macs) if name in layers else layer

    def count(name: str, module: Any, inputs: Any, output: torch.Tensor) -> None:
        shape = tuple(module.weight.shape)
        kind: Any = "linear" if len(shape) == 2 else "conv"
        macs = output.numel() * prod(shape[1:])
        add(name, Layer(kind=kind, macs=macs, weight_shape=shape, groups=getattr(module, "groups", 1)))
        shapes[name] = tuple(inputs[0].shape)

    def attention(name: str, original: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
        macs = prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        add(name, Layer(kind="attention", macs=macs, head_size=query.shape[-1]))
        shapes[name] = (*query.shape[:-1], key.shape[-2], query.shape[-1])
        return original(query, key, value, **options)

    with ExitStack() as stack:
        for name, module in root.named_modules():
            if isinstance(module, LAYER_TYPES):
                stack.enter_context(module.register_forward_hook(partial(count, name)))
        stack.enter_context(intercepted_attention(root, attention))
        yield layers, shapes
