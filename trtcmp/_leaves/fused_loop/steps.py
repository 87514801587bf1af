"""Intercepting the steps of a pipeline's loop, and saving the state that they depend on."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from trtcmp._core.pipelines.calls import TIMESTEP, Call, join_result, noisy_input
from trtcmp._core.pipelines.components import PipelineComponent, intercepted
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import STEP_ARGUMENTS
from trtcmp._leaves.fused_loop.tape import CannotFuse
from trtcmp._runtime.engine import Engine, Tensors
from trtcmp._runtime.patch_forward import check_call, prediction_shape

SCALES = ("true_cfg_scale", "guidance_scale")
_NOT_OF_THE_LOOP = ("generator", "latents", "output_type", "return_dict")


def request_key(pipeline: Pipeline, arguments: Mapping[str, Any]) -> Hashable:
    """What is known before the call. Any option might steer a later step, so all count but the known data."""
    options = {
        name: isinstance(value, int | float) and value > 1 if name in SCALES else value
        for name, value in arguments.items()
        if "prompt" not in name and name not in _NOT_OF_THE_LOOP
    }
    config = {name: value for name, value in pipeline.scheduler.config.items() if not name.startswith("_")}
    return hashable(pipeline.scheduler), hashable(config), hashable(options)


def schedule_key(scheduler: Any) -> Hashable:
    """Every attribute, tables included. The host waits for those that are on the device."""
    return hashable(
        {name: value for name, value in _attributes(scheduler).items() if name != "_internal_dict"}, True
    )


def hashable(value: Any, tables: bool = False) -> Hashable:
    """Plain data by value, and anything else by type. With `tables`, arrays count as plain data."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    if isinstance(value, Mapping):
        return frozenset((name, hashable(item, tables)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(hashable(item, tables) for item in value)
    if tables and isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.detach().cpu().double().numpy().tobytes()
    if tables and isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value.__class__


def copy_of(scheduler: Any) -> Any:
    """Shares the tables, which a step only reads."""
    copy = object.__new__(type(scheduler))
    vars(copy).update(_attributes(scheduler))
    return copy


def checkpoint(scheduler: Any, arguments: Mapping[str, Any], device: torch.device) -> Callable[[], None]:
    """A function that puts the scheduler and every random generator back as they are now."""
    generators = [one for one in tree_leaves(dict(arguments)) if isinstance(one, torch.Generator)]
    undo = [partial(one.set_state, one.get_state()) for one in (*generators, torch.default_generator)]
    if device.type != "cpu":
        module = torch.get_device_module(device)
        undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))
    saved = copy_of(scheduler)

    def restore() -> None:
        for step in undo:
            step()
        for name in _attributes(scheduler):
            delattr(scheduler, name)
        vars(scheduler).update(_attributes(saved))

    return restore


def _attributes(scheduler: Any) -> dict[str, Any]:
    """Without the methods that are being intercepted. Multistep solvers shift their lists in place."""
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in vars(scheduler).items()
        if name not in ("step", "scale_model_input")
    }


@dataclass(frozen=True)
class Denoiser:
    name: str
    engine: Engine
    dtype: torch.dtype  # in which the pipeline expects its output

    @property
    def noisy(self) -> str:
        """The input that takes the latents."""
        return noisy_input([spec.name for spec in self.engine.signature.inputs])

    def output_shape(self, inputs: Tensors) -> list[int]:
        return prediction_shape(self.engine.signature, self.engine.signature.outputs[0], inputs)

    def blank(self, inputs: Tensors) -> torch.Tensor:
        return torch.zeros(self.output_shape(inputs), dtype=self.dtype, device=self.engine.device)

    def answer(self, call: Call, predict: Callable[[Tensors], torch.Tensor]) -> Any:
        """What the pipeline expects back, with a prediction that the engine did not make."""
        signature = self.engine.signature
        check_call(self.name, call, signature)
        return join_result({signature.outputs[0].name: predict(call.tensors)}, signature.result)

    def enqueue(self, inputs: Tensors) -> torch.Tensor:
        (output,) = self.engine.enqueue(inputs).values()
        return output.to(self.dtype, copy=True)  # or a second call would overwrite it


@dataclass(frozen=True)
class Step:
    """The denoiser's calls, and the call of `scheduler.step` that followed them."""

    calls: list[Tensors]
    scaled: bool  # whether scale_model_input came first
    prediction: torch.Tensor
    timestep: Any
    latents: torch.Tensor
    options: dict[str, Any]  # eta, generator, return_dict

    def key(self) -> Hashable:
        tensors = [*self.calls, {"prediction": self.prediction, "latents": self.latents}]
        kinds = tuple(tuple((name, t.shape, t.dtype) for name, t in each.items()) for each in tensors)
        return kinds, self.scaled, hashable(self.options | {"generator": None})

    def data(self, noisy: str) -> dict[str, torch.Tensor]:
        """What may differ from one image to the next: the latents and each call's conditioning."""
        found = {"latents": self.latents}
        for index, call in enumerate(self.calls):
            for name, tensor in call.items():
                if name == noisy and tensor.shape[1] > self.latents.shape[1]:
                    # Joined on, as an inpainting UNet's mask is.
                    found[f"{index}/{name}"] = tensor[:, self.latents.shape[1] :]
                elif name not in (noisy, TIMESTEP):
                    found[f"{index}/{name}"] = tensor
        return found


@contextmanager
def intercepted_steps(
    pipeline: Pipeline,
    denoiser: Denoiser,
    on_call: Callable[[Call], Any],
    on_step: Callable[[Step, Callable[[], Any]], Any],
    *,
    scaling: bool,
) -> Iterator[None]:
    """Answer the denoiser with `on_call`, and the scheduler with `on_step(step, proceed)`.

    Without `scaling`, scale_model_input does nothing: some schedulers read from the device in it.
    """
    scheduler = pipeline.scheduler
    own_step, own_scale = scheduler.step, getattr(scheduler, "scale_model_input", None)
    names = list(inspect.signature(own_step).parameters)
    if names[:3] != STEP_ARGUMENTS:
        raise CannotFuse(f"{type(scheduler).__name__}.step takes unusual arguments")
    calls: list[Tensors] = []
    scaled = False

    def denoise(call: Call, proceed: Any) -> Any:
        calls.append(call.tensors)
        return on_call(call)

    def scale(sample: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal scaled
        scaled = True
        return own_scale(sample, *args, **kwargs) if scaling and own_scale else sample

    @wraps(own_step)  # pipelines look in its signature for eta and generator
    def step(*args: Any, **kwargs: Any) -> Any:
        options = dict(zip(names, args, strict=False)) | kwargs
        prediction, timestep, latents = (options.pop(name) for name in names[:3])
        taken = Step(list(calls), scaled, prediction, timestep, latents, options)
        calls.clear()
        return on_step(taken, lambda: own_step(*args, **kwargs))

    with ExitStack() as stack:
        stack.enter_context(intercepted(pipeline, PipelineComponent(denoiser.name), denoise))
        stack.enter_context(replaced(scheduler, "step", step))
        if own_scale:
            stack.enter_context(replaced(scheduler, "scale_model_input", scale))
        yield
