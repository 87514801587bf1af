"""Learning what a pipeline passes to its components, without running all of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trtcmp._bundle.manifest import Layer
from trtcmp._errors import InputError
from trtcmp._models.calls import Call, split_result
from trtcmp._models.parts import Part, intercepted
from trtcmp._models.patching import intercepted_attention
from trtcmp._models.running import generate
from trtcmp._sampling import Sample, Sampling

LAYER_TYPES = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

_aten = torch.ops.aten


class Hollow(TorchDispatchMode):
    """Answers convolutions and matrix products with zeros, so that a call of any size is cheap."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (_aten.mm.default, _aten.addmm.default, _aten.bmm.default):
            left, right = args[-2:]
            return left.new_zeros((*left.shape[:-1], right.shape[-1]))
        if func is _aten._scaled_dot_product_flash_attention_for_cpu.default:
            query = args[0]
            return torch.zeros_like(query), query.new_zeros(query.shape[:-1], dtype=torch.float32)
        if func is _aten.convolution.default:
            shape = func(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args), **kwargs).shape
            return args[0].new_zeros(shape)
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Probe:
    """The first call of one component."""

    call: Call
    outputs: dict[str, torch.Tensor]
    nesting: Any
    layers: dict[str, Layer]


class _SeenAll(BaseException):  # passes through a pipeline's own error handling
    pass


def probe(
    pipeline: Any, parts: Sequence[Part], sampling: Sampling, sample: Sample, *, hollow: bool
) -> dict[str, Probe]:
    """Run until each part has been called. Only first calls compute; later ones get the same answer."""
    probes: dict[str, Probe] = {}
    results: dict[str, Any] = {}

    def handle(part: Part, call: Call, proceed: Callable[[], Any]) -> Any:
        if part.name not in probes:
            with _counted_layers(part.module(pipeline)) as layers, Hollow() if hollow else nullcontext():
                results[part.name] = proceed()
            probes[part.name] = Probe(call, *split_result(results[part.name]), layers)
            if len(probes) == len(parts):
                raise _SeenAll
        return results[part.name]

    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(intercepted(pipeline, part, partial(handle, part)))
        try:
            generate(pipeline, sampling, [sample])
        except _SeenAll:
            return {part.name: probes[part.name] for part in parts}
        except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
            raise InputError(f"{type(pipeline).__name__} cannot run with these options: {error}") from error
    unused = ", ".join(part.name for part in parts if part.name not in probes)
    raise InputError(f"The pipeline never calls {unused} with these options. Try more --num-inference-steps.")


@contextmanager
def _counted_layers(root: torch.nn.Module) -> Iterator[dict[str, Layer]]:
    layers: dict[str, Layer] = {}

    def add(name: str, layer: Layer) -> None:
        layers[name] = layer.with_(macs=layer.macs + layers[name].macs) if name in layers else layer

    def count(name: str, module: Any, inputs: Any, output: torch.Tensor) -> None:
        shape = tuple(module.weight.shape)
        kind = "linear" if len(shape) == 2 else "conv"
        macs = output.numel() * prod(shape[1:])
        add(name, Layer(kind=kind, macs=macs, weight_shape=shape, groups=getattr(module, "groups", 1)))

    def attention(name: str, original: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
        macs = prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        add(name, Layer(kind="attention", macs=macs, head_size=query.shape[-1]))
        return original(query, key, value, **options)

    with ExitStack() as stack:
        for name, module in root.named_modules():
            if isinstance(module, LAYER_TYPES):
                stack.enter_context(module.register_forward_hook(partial(count, name)))
        stack.enter_context(intercepted_attention(root, attention))
        yield layers
