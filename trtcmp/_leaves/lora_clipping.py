"""Refusing swapped LoRAs whose activations outgrow the ranges that an engine was calibrated for.

An engine clips such values and shows no sign of it. So after a swap, a call of the engine is repeated in
PyTorch, with and without that clipping. Each weight is read from the disk as it is used, which takes the
memory of one layer.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.components import PipelineComponent, run_call
from trtcmp._core.pipelines.patching import intercepted_attention
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.lora_swap import Adapters, EngineWeights
from trtcmp._runtime.engine import Tensors, relative_l2
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step
from trtcmp._util.errors import InputError

# The adapters' clipping may cause this share of the engine's whole error, at which it has cost 4.4 dB.
_ERROR_SHARE = 0.8
_LEAST_LIMIT, _MOST_LIMIT = 0.01, 0.04  # bounds on that limit, as relative L2 errors
_GROWTH = 2  # engines clip a little without adapters, so these must also have multiplied that error by this
_REMEMBERED = 1024  # checks that have passed

_ReadWeight = Callable[[str], torch.Tensor]


class ClippingCheck(Hook):
    """Checks each engine's first call with a set of adapters, and the first in the loop's second half."""

    def __init__(self, pipeline: Pipeline, adapters: Adapters, *, first_call_only: bool) -> None:
        """Set `first_call_only` for a fused loop, which makes no later call with real latents."""
        self._pipeline, self._adapters, self._first_call_only = pipeline, adapters, first_call_only
        self._passed: dict[object, None] = {}  # the oldest first
        self._middle_step = 0

    def loop_started(self, steps: int) -> None:
        self._middle_step = 0 if self._first_call_only else steps // 2

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        if self._adapters.changes(call.component):
            key = self._adapters.key, call.component, 0 < self._middle_step <= step.index
            if key not in self._passed:
                self._check(call)
                self._passed = dict.fromkeys([*self._passed, key][-_REMEMBERED:])
        return proceed(call)

    def _check(self, call: EngineCall) -> None:
        weights = self._adapters.engine_weights(call.component)
        if not weights.component.quantized:
            return
        adapted = self._adapters.adapted_weights(call.component)
        replay = _Replay(self._pipeline, call, weights)
        clipped, overshoots = replay.run(adapted, clip=True)
        layer = max(overshoots, key=overshoots.__getitem__, default=None)
        if layer is None or overshoots[layer] <= 1:
            return
        exact, _ = replay.run(adapted, clip=False)
        error = relative_l2(clipped, exact)
        whole_error = relative_l2(call.engine.run(call.inputs), exact)
        limit = min(max(_ERROR_SHARE * whole_error, _LEAST_LIMIT), _MOST_LIMIT)
        if error <= limit:
            return
        base_error = relative_l2(*(replay.run(weights.base, clip=clip)[0] for clip in (True, False)))
        if error > max(_GROWTH * base_error, math.hypot(limit, base_error)):
            precision = weights.component.quantized[layer].upper()
            raise InputError(
                f"The LoRA is too strong for these engines: in {call.component}'s {layer}, activations reach "
                f"{overshoots[layer]:.1f} times their calibrated {precision} range, and would be clipped. "
                "Lower the adapter's scale, or fuse it with `trtcmp build --lora`, which calibrates with it.",
                option="lora",
                reason=f"It is too strong for the engines' {precision} ranges. Lower its scale.",
            )


class _Replay:
    """Repeats one call of an engine on its PyTorch module, which need not have any weights."""

    def __init__(self, pipeline: Pipeline, call: EngineCall, weights: EngineWeights) -> None:
        self._pipeline, self._call, self._weights = pipeline, call, weights
        self._component = PipelineComponent(call.component)
        self._module = self._component.module(pipeline)
        self._constants = _lost_constants(self._module)
        self._overshoots: dict[str, torch.Tensor] = {}

    def run(self, read_weight: _ReadWeight, *, clip: bool) -> tuple[Tensors, dict[str, float]]:
        """Return the outputs. With `clip`, also return each layer's largest activation over its limit."""
        module, device, self._overshoots = self._module, self._pipeline._execution_device, {}

        def load(name: str, like: torch.Tensor) -> torch.Tensor:
            if not self._weights.reads(name):  # then none of the engine's outputs depends on it
                return torch.zeros(like.shape, dtype=like.dtype, device=device)
            return read_weight(name).to(device, like.dtype)

        # A tied weight has several names. The one that the graph stores it under must come last.
        named = sorted(
            module.named_parameters(remove_duplicate=False), key=lambda p: self._weights.reads(p[0])
        )
        loaders = {id(tensor): partial(load, name, tensor) for name, tensor in named}
        loaders |= {key: partial(tensor.to, device) for key, tensor in self._constants.items()}
        assert self._call.arguments
        with ExitStack() as stack:
            if clip:
                stack.enter_context(self._clipping())
            stack.enter_context(_Substituting(loaders))
            forward = partial(type(module).forward, module)
            outputs, _ = split_result(
                run_call(self._pipeline, self._component, self._call.arguments, forward)
            )
        names = [spec.name for spec in self._call.engine.signature.outputs]
        return {name: outputs[name] for name in names}, {n: float(t) for n, t in self._overshoots.items()}

    @contextmanager
    def _clipping(self) -> Iterator[None]:
        """Clip activations wherever the engine quantizes them with a constant scale."""
        scales = self._weights.scales

        def before(name: str, layer: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return self._clipped(name, "input", inputs[0], scales.get(f"{name}.smoothing", 1)), *inputs[1:]

        def after(name: str, layer: Any, inputs: object, output: torch.Tensor) -> torch.Tensor:
            bias = 0 if layer.bias is None else layer.bias  # it is added after the product is quantized
            return self._clipped(name, "output", output - bias, 1) + bias

        def attention(
            name: str, original: Callable[..., Any], *operands: torch.Tensor, **options: Any
        ) -> Any:
            if f"{name}.query_scale" in scales:
                factors = {"query": options["scale"] ** 0.5, "key": options["scale"] ** 0.5, "value": 1}
                operands = tuple(map(partial(self._clipped, name), factors, operands, factors.values()))
            return original(*operands, **options)

        with ExitStack() as stack:
            for name, layer in self._module.named_modules():
                if f"{name}.input_scale" in scales:
                    stack.enter_context(layer.register_forward_pre_hook(partial(before, name)))
                if f"{name}.output_scale" in scales:
                    stack.enter_context(layer.register_forward_hook(partial(after, name)))
            stack.enter_context(intercepted_attention(self._module, attention))
            yield

    def _clipped(self, name: str, role: str, x: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
        """Clip an activation that the engine multiplies by `factor` before it quantizes it."""
        largest = PRECISIONS[self._weights.component.quantized[name]].largest
        limit = (self._weights.scales[f"{name}.{role}_scale"] * largest / factor).to(x.device, x.dtype)
        overshoot = (x.abs() / limit).amax()
        self._overshoots[name] = overshoot.maximum(self._overshoots.get(name, overshoot))
        return x.clamp(-limit, limit)


class _Substituting(TorchFunctionMode):
    """Gives each torch function a loaded tensor in place of any tensor whose id is among `loaders`."""

    def __init__(self, loaders: Mapping[int, Callable[[], torch.Tensor]]) -> None:
        super().__init__()
        self._loaders = loaders

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) not in (torch.Tensor.dtype, torch.Tensor.shape):
            args, kwargs = tree_map_only(torch.Tensor, self._loaded, (args, kwargs))
        return func(*args, **kwargs or {})

    def _loaded(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._loaders[id(tensor)]() if id(tensor) in self._loaders else tensor


def _lost_constants(module: Any) -> dict[int, torch.Tensor]:
    """Compute the tables that a weightless module has lost, such as its position embeddings, by their ids."""

    def constants(root: torch.nn.Module) -> dict[tuple[str, str], torch.Tensor]:
        return {
            (path, name): value
            for path, part in root.named_modules()
            for name, value in (vars(part) | part._buffers).items()
            if isinstance(value, torch.Tensor)
        }

    if not (lost := {key: tensor for key, tensor in constants(module).items() if tensor.is_meta}):
        return {}
    model_class: Any = type(module).__base__  # the one that `drop_weights` made a subclass of
    with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        fresh = constants(getattr(model_class, "from_config", model_class)(module.config))
    return {id(tensor): fresh[key].to(tensor.dtype) for key, tensor in lost.items() if key in fresh}
