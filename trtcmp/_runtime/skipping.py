"""Skipped steps: predicting the denoiser's output, and refusing calls that the schedule was not fitted to."""

import json
from collections.abc import Callable, Hashable, Sequence
from inspect import signature
from typing import Any

import torch

from trtcmp._bundle.schedule import Kind, SkipSchedule
from trtcmp._config.commands import TuneConfig
from trtcmp._config.sampling import LOOP_ARGUMENTS, Sample, Sampling
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.patching import intercepted_calls
from trtcmp._core.pipelines.probing import Stop, try_out
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import digest

Settings = dict[str, str]  # everything that a skip schedule depends on, with each value as JSON

STEPS, _STRENGTH, _SCHEDULER, _CONFIG = "num_inference_steps", "strength", "scheduler", "scheduler."


class StepSkipper(Hook):
    """Follows a skip schedule through one batch."""

    capturable = True  # `predict` reads no value on the host, so the fused loop traces it into its graph

    def __init__(self, schedule: SkipSchedule) -> None:
        self._steps = schedule.steps
        self._last_use = {
            (term.kind, term.step): index for index, step in enumerate(self._steps) for term in step.terms
        }
        self._history: dict[tuple[Kind, int], torch.Tensor] = {}
        self._last_outputs: dict[Hashable, Tensors] = {}

    def skips(self, index: int) -> bool:
        return index < len(self._steps) and not self._steps[index].computed

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        """Answer a skipped call with the last outputs of that shape, which `around_step` then discards."""
        if not call.is_denoiser:
            return proceed(call)
        key = call.component, *((name, tensor.shape) for name, tensor in call.inputs.items())
        if not (self.skips(step.index) and key in self._last_outputs):
            self._last_outputs[key] = proceed(call)
        return self._last_outputs[key]

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        step.model_output = self.predict(step.index, step.model_output, step.latents)
        return proceed()

    def predict(self, index: int, model_output: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        """Return the model output for the scheduler: a weighted sum of the latents and outputs so far.

        A learned variance stays that of the last computed step.
        """
        history, channels = self._history, latents.shape[1]
        if index >= len(self._steps):
            raise InputError(
                f"The pipeline takes more than the {len(self._steps)} steps that the variant was fitted to."
            )
        history["latents", index] = latents.to(torch.float32, copy=True)
        if not self.skips(index):
            history["output", index] = model_output[:, :channels].to(torch.float32, copy=True)
            self._variance = model_output[:, channels:]
        first, *others = self._steps[index].terms
        total = history[first.kind, first.step] * first.weight
        for term in others:
            total = total.add(history[term.kind, term.step], alpha=term.weight)
        self._history = {key: t for key, t in history.items() if self._last_use.get(key, 0) > index}
        total = total.to(model_output.dtype)
        return torch.cat([total, self._variance], 1) if self._variance.shape[1] else total


def settings_of(pipeline: Pipeline, arguments: Arguments) -> Settings:
    """Collect the settings of one call of the pipeline. `arguments` must include the call's defaults."""
    scheduler = getattr(pipeline, "scheduler", None)
    values = {name: arguments[name] for name in (STEPS, *LOOP_ARGUMENTS) if arguments.get(name) is not None}
    kind: Any = type(scheduler)
    values[_SCHEDULER] = kind.__name__
    accepted = signature(kind.__init__).parameters  # a config keeps earlier schedulers' keys too
    config = getattr(scheduler, "config", {})
    values |= {f"{_CONFIG}{name}": value for name, value in config.items() if name in accepted}
    return {name: json.dumps(value, default=lambda array: array.tolist()) for name, value in values.items()}


def settings_for(pipeline: Pipeline, sampling: Sampling, sample: Sample) -> Settings:
    """Collect the settings that a sample would be generated with, without generating it."""
    settings: Settings = {}

    def collect(arguments: Arguments, proceed: Callable[..., object]) -> None:
        settings.update(settings_of(pipeline, with_defaults(proceed, arguments)))
        raise Stop

    with intercepted_calls(pipeline, collect):
        try_out(pipeline, sampling, sample)
    return settings


def validate_schedule(run_config: RunConfig, settings: Settings) -> str | None:
    """Refuse settings that the skip schedule was not fitted to. Return None if it was.

    A variant that may run every step instead is not refused. For that one, return a sentence that says why
    it must, and that holds no path or flag.
    """
    if not (run_config.variant.skipping and (schedule := run_config.schedule)):
        return None
    fitted, actual = _parsed(schedule.settings), _parsed(settings)
    # Another release of diffusers may have other keys in a config, so only the shared ones are compared.
    shared = fitted.keys() & actual.keys()
    names = [name for name in fitted | actual if name in shared or not name.startswith(_CONFIG)]
    if not (changed := [name for name in names if fitted.get(name) != actual.get(name)]):
        return None
    # Only the pipelines that start from an image have a strength, whether or not the user sets it.
    if (_STRENGTH in fitted) != (_STRENGTH in actual):
        tasks = ("text-to-image", "editing an image")
        option, difference = "image", f"{tasks[_STRENGTH in fitted]}, not {tasks[_STRENGTH in actual]}"
    else:
        option = changed[0].partition(".")[0]
        difference = some([_difference(name, fitted.get(name), actual.get(name)) for name in changed])
    cause = f"skipped steps hold only for what they were fitted to: {difference}."
    if run_config.may_run_every_step:
        return f"Every step was computed, because the variant's {cause}"
    parent = run_config.variant.parent
    remedy = f"The variant {parent} computes every step, and has no such limit."
    if parent not in run_config.bundle.manifest.variants:
        remedy = "A variant that computes every step has no such limit."
    if option != "image" or bool(run_config.sampling.image) == (_STRENGTH in actual):
        remedy += (
            f" To fit a schedule to this call: {_fitting_command(run_config, schedule, settings, changed)}"
        )
    raise InputError(f"{run_config.name}'s {cause} {remedy}", option=option, reason=f"The variant's {cause}")


def _parsed(settings: Settings) -> dict[str, Any]:
    return {name: json.loads(text) for name, text in settings.items()}


def _difference(name: str, fitted: object, actual: object) -> str:
    if fitted is None:
        return f"the default {name}, not {actual!s:.60}"
    return f"{name} {fitted!s:.60}, not {'the default' if actual is None else actual!s:.60}"


def _fitting_command(
    run_config: RunConfig, schedule: SkipSchedule, settings: Settings, changed: Sequence[str]
) -> str:
    """Return the command that fits a new variant to these settings, with the same share of computed steps."""
    actual, sampling, parent = _parsed(settings), run_config.sampling, run_config.variant.parent
    steps = actual.get(STEPS, 1)
    count = max(1, round(len(schedule.computed) * steps / _parsed(schedule.settings).get(STEPS, steps)))
    config = {name.removeprefix(_CONFIG): actual[name] for name in changed if name.startswith(_CONFIG)}
    images = {
        name: getattr(sampling, name)
        for name in ("image", "mask_image")
        if getattr(sampling, name) != getattr(run_config.bundle.sampling, name)
    }
    options = {
        "variant": parent,
        "computed_steps": count,
        STEPS: actual.get(STEPS),
        "scheduler": actual[_SCHEDULER],
        "scheduler_args": sampling.scheduler_args | config,
        "pipeline_args": {name: actual[name] for name in LOOP_ARGUMENTS if name in actual},
        **images,
        "name": f"{str(parent)[:48]}-{count}calls-{digest(settings)[:4]}",
    }
    return TuneConfig.command_line(run_config.bundle.root, values=options)


class EveryStepFallback:
    """Remembers why the last call ran every step of a skip schedule, and warns when that reason is new."""

    def __init__(self) -> None:
        self.reason: str | None = None  # None if the last call followed the schedule
        self._warned: str | None = None

    def record(self, reason: str | None) -> None:
        self.reason = reason
        if reason and reason != self._warned:
            warn(reason)
            self._warned = reason
