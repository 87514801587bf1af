"""Taking over the steps of a pipeline's loop, and saving the state that they depend on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.signature import noisy_input
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._runtime.engine import Engine, Tensors
from trtcmp._runtime.patch_forward import prediction_shape
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step

SCALES = ("true_cfg_scale", "guidance_scale")
_NOT_OF_THE_LOOP = ("generator", "latents", "output_type", "return_dict")

CallPipeline = Callable[[Sequence[Hook]], object]  # calls the pipeline on its engines, with these hooks added
_Scheduler = TypeVar("_Scheduler")


def request_key(pipeline: Pipeline, arguments: Mapping[str, object]) -> Hashable:
    """Identify a call by what is known before it runs.

    Any option might steer a later step, so all of them count, except those known to be only data. Of a
    guidance scale, all that counts is whether it turns guidance on.
    """
    options = {
        name: isinstance(value, int | float) and value > 1 if name in SCALES else value
        for name, value in arguments.items()
        if "prompt" not in name and name not in _NOT_OF_THE_LOOP
    }
    config = {name: value for name, value in pipeline.scheduler.config.items() if not name.startswith("_")}
    return _hashable(pipeline.scheduler), _hashable(config), _hashable(options)


def scheduler_key(scheduler: object) -> Hashable:
    """Identify a scheduler's state by every attribute. The host waits for tables that are on the device."""
    state = {name: value for name, value in _attributes(scheduler).items() if name != "_internal_dict"}
    return _hashable(state, tables=True)


def _hashable(value: object, tables: bool = False) -> Hashable:
    """Represent plain data by value, and anything else by type. With `tables`, arrays are plain data."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(item, tables)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_hashable(item, tables) for item in value)
    if tables and isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.detach().cpu().double().numpy().tobytes()
    if tables and isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    kind: type = value.__class__
    return kind


def copy_of(scheduler: _Scheduler) -> _Scheduler:
    """Copy a scheduler's state. The copy shares the tables, which a step only reads."""
    copy = object.__new__(type(scheduler))
    vars(copy).update(_attributes(scheduler))
    return copy


def checkpoint(
    scheduler: object, arguments: Mapping[str, object], device: torch.device
) -> Callable[[], None]:
    """Return a function that puts the scheduler and every random generator back as they are now."""
    generators = [leaf for leaf in tree_leaves(dict(arguments)) if isinstance(leaf, torch.Generator)]
    resets = [partial(rng.set_state, rng.get_state()) for rng in (*generators, torch.default_generator)]
    if device.type != "cpu":
        module = torch.get_device_module(device)
        resets.append(partial(module.set_rng_state, module.get_rng_state(device), device))
    saved = copy_of(scheduler)

    def restore() -> None:
        for reset in resets:
            reset()
        for name in _attributes(scheduler):
            delattr(scheduler, name)
        vars(scheduler).update(_attributes(saved))

    return restore


def _attributes(scheduler: object) -> dict[str, object]:
    """Leave out the patched methods, and copy lists, since multistep solvers shift theirs in place."""
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in vars(scheduler).items()
        if name not in ("step", "scale_model_input")
    }


@dataclass(frozen=True)
class Denoiser:
    """The one engine that a fused loop calls. It has a single output."""

    name: str
    engine: Engine
    dtype: torch.dtype  # in which the pipeline expects its output

    @property
    def noisy(self) -> str:
        """The name of the input that takes the latents."""
        return noisy_input([spec.name for spec in self.engine.signature.inputs])

    def output_shape(self, inputs: Tensors) -> list[int]:
        return prediction_shape(self.engine.signature, self.engine.signature.outputs[0], inputs)

    def blank(self, inputs: Tensors) -> torch.Tensor:
        return torch.zeros(self.output_shape(inputs), dtype=self.dtype, device=self.engine.device)

    def enqueue(self, inputs: Tensors) -> torch.Tensor:
        (output,) = self.engine.enqueue(inputs).values()
        return output.to(self.dtype, copy=True)  # or a second call would overwrite it

    def data_of(self, step: Step) -> dict[str, torch.Tensor]:
        """Return what may differ from one image to the next: the latents, and each call's conditioning."""
        data, channels, noisy = {"latents": step.latents}, step.latents.shape[1], self.noisy
        for index, call in enumerate(step.calls):
            for name, tensor in call.inputs.items():
                if name == noisy and tensor.shape[1] > channels:
                    # These channels are joined on to the latents, as an inpainting UNet's mask is.
                    data[f"{index}/{name}"] = tensor[:, channels:]
                elif name not in (noisy, TIMESTEP):
                    data[f"{index}/{name}"] = tensor
        return data


class Takeover(Hook, ABC):
    """The base of the fused loop's two hooks, which answer the denoiser's calls in place of its engine."""

    def __init__(self, pipeline: Pipeline, denoiser: Denoiser, *, scales_input: bool) -> None:
        """Unless `scales_input`, scale_model_input does nothing: some schedulers read the device in it."""
        self.pipeline, self.denoiser, self._scales_input = pipeline, denoiser, scales_input
        self.in_loop = False
        self.scaled = False  # whether the pipeline has called scale_model_input in the current step
        self.patches = ExitStack()

    def run(self, call_pipeline: CallPipeline) -> object:
        with self.patches:
            return call_pipeline([self])

    @abstractmethod
    def predict(self, inputs: Tensors) -> torch.Tensor:
        """Return what the pipeline is to take for the denoiser's output."""

    def loop_started(self, steps: int) -> None:
        self.in_loop, self.scheduler_key = True, scheduler_key(self.pipeline.scheduler)
        if hasattr(self.pipeline.scheduler, "scale_model_input"):
            self.patches.enter_context(wrapped(self.pipeline.scheduler, "scale_model_input", self._scale))

    def loop_ended(self) -> None:
        self.in_loop = False
        self.patches.close()

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        if not (self.in_loop and call.is_denoiser):
            return proceed(call)
        return {call.engine.signature.outputs[0].name: self.predict(call.inputs)}

    def step_key(self, step: Step) -> Hashable:
        """Identify the current step by its shapes, dtypes and options, but not by its values."""
        groups = [
            *(call.inputs for call in step.calls),
            {"output": step.model_output, "latents": step.latents},
        ]
        kinds = tuple(tuple((name, t.shape, t.dtype) for name, t in group.items()) for group in groups)
        return kinds, self.scaled, _hashable(step.options | {"generator": None})

    def _scale(
        self, original: Callable[..., torch.Tensor], sample: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        self.scaled = True
        return original(sample, *args, **kwargs) if self._scales_input else sample
