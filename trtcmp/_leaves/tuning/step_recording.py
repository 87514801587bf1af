"""Records the latents and outputs of a run at every step, and measures how its scheduler answers them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._bundle.schedule import MAX_STEPS, SkipSchedule
from trtcmp._config.sampling import Sample
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.steps import copy_of
from trtcmp._runtime.runner import Runner
from trtcmp._runtime.skipping import StepSkipper
from trtcmp._runtime.steps import Hook, Step, has_usual_step, hooked
from trtcmp._util.errors import InputError, StageError

_MOST_VALUES = 1 << 16  # of each tensor, at the same positions in all
_NUDGE = 1e-4  # too small for a scheduler to clip

_StepArguments = tuple[torch.Tensor | float, dict[str, object]]  # a scheduler step's timestep and options


class CannotSkipError(InputError):
    """Raised for a pipeline whose steps cannot be skipped."""


class Recording(NamedTuple):
    """One batch, as it went through the denoising loop."""

    values: np.ndarray  # [2, step, value]: the latents, and the denoiser's output
    final: np.ndarray  # the latents after the last step
    response: np.ndarray  # [i, k]: how the latents after step i change with step k's output
    starts: np.ndarray  # the steps at which a denoiser takes over


def record_batch(runner: Runner, batch: Sequence[Sample], schedule: SkipSchedule | None = None) -> Recording:
    """Run one batch by a skip schedule, or with every step. The runner must not skip steps itself."""
    recorder = _StepRecorder(runner.pipeline)
    with hooked(runner.pipeline, *([StepSkipper(schedule)] if schedule else []), recorder):
        failures = [output.failure for output in runner.generate(batch)]
    if not schedule and (failure := next(filter(None, failures), None)):
        raise StageError(f"A run gave {failure}, so nothing can be fitted to it. See `trtcmp compare`.")
    if not (denoisers := recorder.denoisers) or not all(denoisers):
        raise _cannot("the pipeline has a sampler of its own")
    return Recording(
        torch.stack(recorder.values, 1).numpy(),
        recorder.final.numpy(),
        _response(recorder.scheduler, recorder.arguments),
        np.array([step for step, names in enumerate(denoisers) if not step or names != denoisers[step - 1]]),
    )


class _StepRecorder(Hook):
    """Keeps the values at the same random positions of each step's tensors, for one batch."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.values: list[torch.Tensor] = []
        self.arguments: list[_StepArguments] = []
        self.denoisers: list[set[str]] = []  # those that each step called

    def loop_started(self, steps: int) -> None:
        scheduler = getattr(self._pipeline, "scheduler", None)
        if not self.values and hasattr(scheduler, "step"):
            if not has_usual_step(scheduler):
                raise _cannot(f"{type(scheduler).__name__}.step takes unusual arguments")
            self.scheduler = copy_of(scheduler)

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        latents, output = step.latents, step.model_output[:, : step.latents.shape[1]]
        if output.shape != latents.shape or any(map(torch.is_tensor, step.options.values())):
            raise _cannot("the pipeline gives its scheduler more than latents and an output of their shape")
        if len(self.values) == MAX_STEPS:
            raise _cannot(f"its loop has over {MAX_STEPS} steps. Give --num-inference-steps fewer")
        if not self.values:
            generator = torch.Generator().manual_seed(0)
            self._positions = torch.randperm(latents.numel(), generator=generator)[:_MOST_VALUES]
        self.arguments.append((step.timestep, step.options))
        self.denoisers.append({call.component for call in step.calls} & {*MAIN_DENOISERS})
        self.values.append(torch.stack([self._subset(latents), self._subset(output)]))
        result = proceed()  # only now does a skip schedule replace the model output
        self.final = self._subset(_next_latents(result))
        return result

    def _subset(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten()[self._positions].float().cpu()


def _next_latents(step_result: object) -> torch.Tensor:
    return next(iter(split_result(step_result)[0].values()))


def _response(scheduler: Any, steps: Sequence[_StepArguments]) -> np.ndarray:
    """Measure how the model output of each step moves the latents of every later step.

    A scheduler treats each value of the latents apart, so one run will do: value k is nudged at step k.
    """
    module, device = sys.modules[type(scheduler).step.__module__], torch.as_tensor(steps[0][0]).device
    latents, rows = torch.zeros(1, 1, 1, len(steps), device=device), []
    learned = "learned" in str(scheduler.config.get("variance_type"))

    def silence(shape: Sequence[int], *args: object, **kwargs: object) -> torch.Tensor:
        return latents.new_zeros(shape)

    with ExitStack() as stack:
        if hasattr(module, "randn_tensor"):
            stack.enter_context(replaced(module, "randn_tensor", silence))
        for index, (timestep, options) in enumerate(steps):
            output = latents.new_zeros(1, 1 + learned, 1, len(steps))
            output[0, 0, 0, index] = _NUDGE
            if hasattr(scheduler, "scale_model_input"):  # some warn unless it is called
                scheduler.scale_model_input(latents, timestep)
            no_generator = dict.fromkeys(options.keys() & {"generator"})
            result = scheduler.step(output, timestep, latents, **options | no_generator)
            latents = _next_latents(result)
            rows.append(latents.flatten().double().cpu().numpy() / _NUDGE)
    if np.triu(rows, 1).any():
        raise _cannot(f"{type(scheduler).__name__} draws its noise in an unusual way")
    return np.array(rows)


def _cannot(reason: str) -> CannotSkipError:
    return CannotSkipError(f"Steps cannot be skipped here: {reason}.")
