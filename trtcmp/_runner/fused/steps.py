"""A way into the steps of a pipeline's loop, and what a step is made of."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from trtcmp._engines.engine import Engine, Tensors
from trtcmp._pipelines.calls import TIMESTEP, Call, join_result, noisy_input
from trtcmp._pipelines.parts import Part, intercepted
from trtcmp._pipelines.patching import replaced
from trtcmp._pipelines.schedulers import STEP_ARGUMENTS
from trtcmp._runner.fused.state import hashable
from trtcmp._runner.fused.tape import CannotFuse
from trtcmp._runner.swap import check_call, prediction_shape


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
    pipeline: Any,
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
        stack.enter_context(intercepted(pipeline, Part(denoiser.name), denoise))
        stack.enter_context(replaced(scheduler, "step", step))
        if own_scale:
            stack.enter_context(replaced(scheduler, "scale_model_input", scale))
        yield
