"""Skipped steps: predicting the denoiser's output, and refusing calls that it was not fitted to."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import wraps
from inspect import signature
from typing import Any

import torch

from trtcmp._bundle.schedule import Kind, SkipSchedule
from trtcmp._config.commands import TuneConfig
from trtcmp._config.sampling import LOOP_ARGUMENTS, Sample, Sampling
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.patching import intercepted_calls, replaced
from trtcmp._core.pipelines.probing import Stop, try_out
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import STEP_ARGUMENTS
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import digest

Settings = dict[str, str]

STEPS, _SCHEDULER, _CONFIG = "num_inference_steps", "scheduler", "scheduler."


class StepCache:
    """One run through a schedule. It reads no value on the host, so a CUDA graph can hold it."""

    def __init__(self, schedule: SkipSchedule) -> None:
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


def settings_of(pipeline: Pipeline, arguments: Arguments) -> Settings:
    """`arguments` include the call's defaults."""
    scheduler = getattr(pipeline, "scheduler", None)
    found = {name: arguments[name] for name in (STEPS, *LOOP_ARGUMENTS) if arguments.get(name) is not None}
    kind: Any = type(scheduler)
    found[_SCHEDULER] = kind.__name__
    taken = signature(kind.__init__).parameters  # a config keeps the keys of earlier schedulers
    found |= {f"{_CONFIG}{k}": value for k, value in getattr(scheduler, "config", {}).items() if k in taken}
    return {name: json.dumps(value, default=lambda array: array.tolist()) for name, value in found.items()}


def settings_for(pipeline: Pipeline, sampling: Sampling, sample: Sample) -> Settings:
    """Those that a sample would have. Nothing runs."""
    found: Settings = {}

    def note(arguments: Arguments, proceed: Callable[..., Any]) -> None:
        found.update(settings_of(pipeline, with_defaults(proceed, arguments)))
        raise Stop

    with intercepted_calls(pipeline, note):
        try_out(pipeline, sampling, sample)
    return found


def validate_schedule(spec: RunConfig, settings: Settings) -> None:
    skipping, schedule = spec.variant.skipping, spec.schedule
    if not (skipping and schedule):
        return
    then, now = (
        {name: json.loads(text) for name, text in each.items()} for each in (schedule.settings, settings)
    )
    # Another release of diffusers may have other keys in a config.
    names = [name for name in then | now if not name.startswith(_CONFIG) or (name in then and name in now)]
    if not (changed := [name for name in names if then.get(name) != now.get(name)]):
        return
    changes = [f"{name} {then.get(name)!s:.60}, not {now.get(name)!s:.60}" for name in changed]
    count = max(1, round(len(schedule.computed) * now.get(STEPS, 1) / then.get(STEPS, now.get(STEPS, 1))))
    options = {
        "variant": spec.variant.parent,
        "computed_steps": count,
        **_options(now, spec.sampling, changed),
    }
    options["name"] = f"{str(spec.variant.parent)[:48]}-{count}calls-{digest(settings)[:4]}"
    command = TuneConfig.command_line(spec.bundle.root, values=options)
    raise InputError(
        f"{spec.name}'s skipped steps hold only for what they were fitted to: {some(changes)}. "
        f"Ask for that, or fit these: {command}"
    )


def _options(now: Mapping[str, Any], sampling: Sampling, changed: list[str]) -> dict[str, Any]:
    config = {name.removeprefix(_CONFIG): now[name] for name in changed if name.startswith(_CONFIG)}
    return {
        STEPS: now.get(STEPS),
        "scheduler": now[_SCHEDULER],
        "scheduler_args": sampling.scheduler_args | config,
        "pipeline_args": {name: now[name] for name in LOOP_ARGUMENTS if name in now},
    }
