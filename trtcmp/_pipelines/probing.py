"""Learning what a pipeline passes to its components, without running all of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch

from trtcmp._bundle.manifest import Layer
from trtcmp._core.errors import InputError
from trtcmp._inputs.sampling import Sample, Sampling
from trtcmp._pipelines.calls import Call, batched_branches, rows_of, split_result
from trtcmp._pipelines.parts import Part, all_intercepted
from trtcmp._pipelines.patching import intercepted_attention
from trtcmp._pipelines.running import generate
from trtcmp._pipelines.shapes_only import shapes_only

LAYER_TYPES = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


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
    pipeline: Any,
    parts: Sequence[Part],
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
                counted_layers(Part(name).module(pipeline)) as (layers, shapes),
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


def try_out(pipeline: Any, sampling: Sampling, sample: Sample) -> None:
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
