"""Skipped steps. They attach at the scheduler, after guidance, whatever form that takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from inspect import signature
from typing import Any

import torch

from trtcmp._bundle.schedule import Kind, Schedule
from trtcmp._core.errors import InputError
from trtcmp._pipelines.patching import replaced
from trtcmp._pipelines.schedulers import STEP_ARGUMENTS


class Predictor:
    """One run through a schedule. It reads no value on the host, so a CUDA graph can hold it."""

    def __init__(self, schedule: Schedule) -> None:
        self._steps = schedule.steps
        self._last_use = {(t.kind, t.step): at for at, step in enumerate(self._steps) for t in step.terms}
        self.restart()

    def restart(self) -> None:
        self._at = 0
        self._held: dict[tuple[Kind, int], torch.Tensor] = {}

    def skips(self) -> bool:
        """Whether the step to come has no use for the denoiser's output."""
        return self._at < len(self._steps) and not self._steps[self._at].computed

    def __call__(self, model_output: torch.Tensor, sample: torch.Tensor, **_: Any) -> torch.Tensor:
        """What the scheduler is to take. A learned variance stays that of the last computed step."""
        at, held, output, channels = self._at, self._held, model_output, sample.shape[1]
        if at == len(self._steps):
            raise InputError(f"The pipeline takes more than the {at} steps that the variant was fitted to.")
        held["latents", at] = sample.to(torch.float32, copy=True)
        if not self.skips():
            held["output", at] = output[:, :channels].to(torch.float32, copy=True)
            self._variance = output[:, channels:]
        first, *others = self._steps[at].terms
        total = held[first.kind, first.step] * first.weight
        for term in others:
            total = total.add(held[term.kind, term.step], alpha=term.weight)
        self._at, self._held = at + 1, {key: t for key, t in held.items() if self._last_use.get(key, 0) > at}
        total = total.to(output.dtype)
        return torch.cat([total, self._variance], 1) if self._variance.shape[1] else total


def before_steps(scheduler: Any, handle: Callable[..., torch.Tensor]) -> AbstractContextManager[None]:
    """Each step takes `handle(model_output, timestep, sample, **options)` as the model's output."""
    own = scheduler.step
    names = list(signature(own).parameters)

    @wraps(own)  # pipelines look in its signature for eta and generator
    def step(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        return own(**given | {STEP_ARGUMENTS[0]: handle(**given)})

    return replaced(scheduler, "step", step)
