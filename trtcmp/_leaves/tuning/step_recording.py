"""Full runs of the reference and of the variant, reduced to inner products, one batch at a time."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS, REFERENCE
from trtcmp._bundle.schedule import MAX_STEPS
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.device.memory import release_memory
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.steps import copy_of
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.saved import recall, remember
from trtcmp._leaves.tuning.step_fitting import Runs
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.steps import Hook, Step, has_usual_step, hooked
from trtcmp._util.console import progress, say
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import atomic, digest

_MOST_VALUES = 1 << 16  # of each tensor, at the same positions in all
_NUDGE = 1e-4  # too small for a scheduler to clip

_StepArguments = tuple[
    torch.Tensor | float, dict[str, object]
]  # the timestep and options of a scheduler's step


def record(asked: TuneRequest, pipeline: Pipeline, work: Path, setting: str) -> Runs:
    samples = asked.samples("ranking")
    if (found := recall(key := digest("runs", setting, samples))) is None:
        every = list(batches(samples, asked.sampling.batch_size))
        sides = (REFERENCE, asked.source_name)
        paths = {side: [work / f"{digest(setting, side, batch)}.npz" for batch in every] for side in sides}
        for side, own in paths.items():
            due = {path: batch for path, batch in zip(own, every, strict=True) if not path.exists()}
            _record_batches(replace(asked.spec(side), loop="pipeline"), pipeline, due)
        products: Any = 0
        for pair in zip(*(paths[side] for side in sides), strict=True):
            values = np.concatenate([np.load(path)["values"] for path in pair], dtype=np.float64)
            products += values @ values.T / (values.shape[1] * len(every))
        with np.load(paths[REFERENCE][0]) as first:
            found = {"products": products.tolist(), **{n: first[n].tolist() for n in ("response", "starts")}}
        remember(key, found)
    else:
        say("Reusing the recorded runs")
    dtypes = (c.dtype for name, c in asked.variant.components.items() if name in MAIN_DENOISERS)
    epsilon = max(torch.finfo(getattr(torch, dtype)).eps for dtype in dtypes)
    return Runs(np.array(found["products"]), np.array(found["response"]), tuple(found["starts"]), epsilon)


def _record_batches(spec: RunConfig, pipeline: Pipeline, due: dict[Path, Sequence[Sample]]) -> None:
    if not due:
        return
    samples = [sample for batch in due.values() for sample in batch]
    with (
        open_runner(spec, pipeline, samples) as runner,
        progress(f"Recording {spec.name}", len(samples)) as advance,
    ):
        for path, batch in due.items():
            arrays = _one_run(runner, batch)
            with atomic(path) as unfinished:
                np.savez(unfinished, **arrays)
            advance(len(batch))
    del runner
    release_memory()


class _StepRecorder(Hook):
    """Keeps a fixed random subset of the latents and of the model output at each step of one batch."""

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
        self.values.append(
            torch.stack([t.flatten()[self._positions].float().cpu() for t in (latents, output)])
        )
        self.arguments.append((step.timestep, step.options))
        self.denoisers.append({call.component for call in step.calls} & {*MAIN_DENOISERS})
        return proceed()


def _one_run(runner: Runner, batch: Sequence[Sample]) -> dict[str, Any]:
    """Record one batch. "starts" lists the steps at which another denoiser takes over."""
    recorder = _StepRecorder(runner.pipeline)
    with hooked(runner.pipeline, recorder):
        failures = [output.failure for output in runner.generate(batch)]
    if failure := next(filter(None, failures), None):
        raise StageError(f"A run gave {failure}, so nothing can be fitted to it. See `trtcmp compare`.")
    if not (denoisers := recorder.denoisers) or not all(denoisers):
        raise _cannot("the pipeline has a sampler of its own")
    return {
        "values": torch.stack(recorder.values, 1).flatten(0, 1).numpy(),
        "response": _response(recorder.scheduler, recorder.arguments),
        "starts": [step for step, names in enumerate(denoisers) if not step or names != denoisers[step - 1]],
    }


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
        for at, (timestep, options) in enumerate(steps):
            output = latents.new_zeros(1, 1 + learned, 1, len(steps))
            output[0, 0, 0, at] = _NUDGE
            if hasattr(scheduler, "scale_model_input"):  # some warn unless it is called
                scheduler.scale_model_input(latents, timestep)
            no_generator = dict.fromkeys(options.keys() & {"generator"})
            result = scheduler.step(output, timestep, latents, **options | no_generator)
            latents = next(iter(split_result(result)[0].values()))
            rows.append(latents.flatten().double().cpu().numpy() / _NUDGE)
    if np.triu(rows, 1).any():
        raise _cannot(f"{type(scheduler).__name__} draws noise in a way of its own")
    return np.array(rows)


def _cannot(reason: str) -> InputError:
    return InputError(f"Steps cannot be skipped here: {reason}.")
