"""Times the stages of a pipeline: with CUDA events on a GPU, and otherwise with the host's clock."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch

from trtcmp._compare.request import Comparison
from trtcmp._config.sampling import Sample
from trtcmp._core.device import cuda
from trtcmp._core.metrics.schema import Performance
from trtcmp._core.metrics.stats import timing
from trtcmp._core.pipelines.generation import generate
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import Pipelines
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.steps import Hook, hooked
from trtcmp._util.console import progress, warn
from trtcmp._util.errors import StageError

_HEADROOM = 1.1

Stages = dict[str, float]  # milliseconds
Result = TypeVar("Result")


class _LoopTimer(Hook):
    """Marks the time at which each loop starts and ends."""

    capturable = True

    def __init__(self, mark: Callable[[], object]) -> None:
        self._mark = mark
        self.marks: list[object] = []
        self.steps = 0

    def loop_started(self, steps: int) -> None:
        self.marks.append(self._mark())
        self.steps += steps

    def loop_ended(self) -> None:
        self.marks.append(self._mark())


def time_stages(
    pipeline: Pipeline, make_batch: Callable[[], Result], on_gpu: bool = True
) -> tuple[Result, Stages]:
    """Time one batch, and make the host wait only once it is done. A user's own sampler has only a total."""
    mark = cuda.mark if on_gpu else time.perf_counter
    elapsed_ms: Callable[..., float] = cuda.elapsed_ms if on_gpu else lambda start, end: (end - start) * 1000
    timer = _LoopTimer(mark)
    if on_gpu:
        cuda.synchronize()
    start = mark()
    with hooked(pipeline, timer):
        result = make_batch()
    end, marks = mark(), timer.marks
    total = {"total": elapsed_ms(start, end)}
    if not marks:
        return result, total
    loop_ms = elapsed_ms(marks[0], marks[-1])
    return result, {
        "text_encoding": elapsed_ms(start, marks[0]),
        "loop": loop_ms,
        "step": loop_ms / max(timer.steps, 1),
        "decoding": elapsed_ms(marks[-1], end),
    } | total


def time_in_turns(
    timers: Mapping[str, Callable[[], Stages]], warmup_runs: int, measure_runs: int
) -> dict[str, Performance]:
    """Run the timers in turns, so that a GPU that heats up slows all alike, and return their times by label.

    There is always at least one run to warm up, since the first run captures CUDA graphs.
    """
    warmup_runs = max(warmup_runs, 1)
    runs: dict[str, list[Stages]] = {label: [] for label in timers}
    with progress(f"Timing {', '.join(timers)}", warmup_runs + measure_runs) as advance:
        for turn in range(warmup_runs + measure_runs):
            for label in list(timers)[:: -1 if turn % 2 else 1]:  # none always follows the same one
                runs[label].append(timers[label]())
            advance(1)
    performances = {}
    for label, all_runs in runs.items():
        stages = {name: timing(run[name] for run in all_runs[warmup_runs:]) for name in all_runs[-1]}
        performances[label] = Performance(
            latency=stages.get("loop", stages["total"]),
            stages=stages,
            warmup_ms=sum(run["total"] for run in all_runs[:warmup_runs]),
            alternated=len(timers) > 1,
        )
    return performances


def fit_together(alone: Sequence[Performance], idle_bytes: int | None) -> bool:
    """Tell whether the variants can all be open at once, from the memory that each took alone.

    `idle_bytes` is what the device held before any of them was opened.
    """
    engines = [variant.engine_memory_bytes for variant in alone if variant.engine_memory_bytes]
    peaks = [variant.peak_device_bytes for variant in alone if variant.peak_device_bytes]
    if any(variant.streamed_bytes for variant in alone):
        return False
    if idle_bytes is None or not len(engines) == len(peaks) == len(alone):
        return False
    # Only one variant at a time needs the memory beyond its engines, such as that for decoding.
    working_bytes = max(0, *(peak - idle_bytes - size for peak, size in zip(peaks, engines, strict=True)))
    cuda.release()
    return (sum(engines) + working_bytes) * _HEADROOM <= cuda.free_bytes()


def time_variants(
    comparison: Comparison, pipelines: Pipelines, batch: Sequence[Sample], *, together: bool
) -> dict[str, Performance]:
    """Time each variant on one batch, and return by label a Performance in which only the times are set."""

    def timed(runner: Runner) -> Stages:
        with runner.serving():  # not `generate`, whose watch for NaN would be timed too
            return time_stages(
                runner.pipeline, lambda: generate(runner.pipeline, runner.sampling, batch, eight_bit=True)
            )[1]

    def time_group(variants: Sequence[RunConfig]) -> dict[str, Performance]:
        with ExitStack() as stack:
            runners = {
                variant.label: stack.enter_context(open_runner(variant, pipelines.of(variant)))
                for variant in variants
            }
            if len(variants) > 1 and any(runner.streamed_bytes for runner in runners.values()):
                raise StageError("one would stream its weights to make room for another.")
            timers = {label: partial(timed, runner) for label, runner in runners.items()}
            return time_in_turns(timers, comparison.config.warmup_runs, comparison.config.measure_runs)

    if together:
        try:
            return time_group(comparison.variants)
        except (torch.OutOfMemoryError, StageError) as error:  # any other cause will show again
            warn(f"Timing one variant at a time, as they did not run side by side: {error}")
        cuda.release()
    return {variant.label: time_group([variant])[variant.label] for variant in comparison.variants}
