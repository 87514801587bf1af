"""Full runs of the reference and of the variant, reduced to inner products, one batch at a time."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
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
from trtcmp._leaves.tuning.step_fitting import RecordedRuns
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.steps import Hook, Step, has_usual_step, hooked
from trtcmp._util.console import progress, say
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import digest
from trtcmp._util.records import Record
from trtcmp._util.store import Stage, Store

_MOST_VALUES = 1 << 16  # of each tensor, at the same positions in all
_NUDGE = 1e-4  # too small for a scheduler to clip

_StepArguments = tuple[
    torch.Tensor | float, dict[str, object]
]  # the timestep and options of a scheduler's step


class _Recording(Record):
    products: list[list[float]]
    response: list[list[float]]
    starts: tuple[int, ...]


_RECORDING: Stage[str, _Recording] = Stage("step-recordings", _Recording)
# One batch's latents and outputs, which stay in the bundle's store until the search has ended.
_BATCH: Stage[str, str] = Stage("recorded-batch", str, max_bytes=math.inf)


def record(asked: TuneRequest, pipeline: Pipeline, scratch: Store, setting: str) -> RecordedRuns:
    """Run the reference and the variant with every step, unless the cache has such runs."""
    samples = asked.samples("ranking")

    def record_runs(folder: Path) -> _Recording:
        every = list(batches(samples, asked.sampling.batch_size))
        files = [
            _record_batches(replace(asked.spec(name), loop="pipeline"), pipeline, every, scratch, setting)
            for name in (REFERENCE, asked.source_name)
        ]
        stacked = (
            np.concatenate([np.load(f)["values"] for f in pair], dtype=np.float64)
            for pair in zip(*files, strict=True)
        )
        products = sum(values @ values.T / (values.shape[1] * len(every)) for values in stacked)
        with np.load(files[0][0]) as first:
            return _Recording(
                products=np.asarray(products).tolist(),
                response=first["response"].tolist(),
                starts=first["starts"].tolist(),
            )

    if Store().find(_RECORDING, key := digest(setting, samples)):
        say("Reusing the recorded runs")
    runs = Store().run(_RECORDING, key, record_runs).result
    dtypes = (c.dtype for name, c in asked.variant.components.items() if name in MAIN_DENOISERS)
    epsilon = max(torch.finfo(getattr(torch, dtype)).eps for dtype in dtypes)
    return RecordedRuns(np.array(runs.products), np.array(runs.response), runs.starts, epsilon)


def _record_batches(
    run_config: RunConfig, pipeline: Pipeline, every: Sequence[Sequence[Sample]], scratch: Store, setting: str
) -> list[Path]:
    """Return a file of arrays for each batch. Those that an interrupted search finished are reused."""

    def record_batch(batch: Sequence[Sample], folder: Path) -> str:
        np.savez(folder / "run.npz", **_one_run(runner, batch))
        advance(len(batch))
        return "run.npz"

    keys = {digest(setting, run_config.name, batch): batch for batch in every}
    missing = [sample for key, batch in keys.items() if not scratch.find(_BATCH, key) for sample in batch]
    with (
        open_runner(run_config, pipeline, missing) as runner,
        progress(f"Recording {run_config.name}", len(missing)) as advance,
    ):
        entries = [scratch.run(_BATCH, key, partial(record_batch, batch)) for key, batch in keys.items()]
    release_memory()
    return [entry.folder / entry.result for entry in entries]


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
