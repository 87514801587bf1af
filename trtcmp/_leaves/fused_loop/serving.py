"""Answering a call of a pipeline with a fused loop, for those who ask for one."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from trtcmp._bundle.schedule import SkipSchedule
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.calls import TIMESTEP, Call
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.family import family_of
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.loop import FusedLoop, dry_run, fuse
from trtcmp._leaves.fused_loop.steps import (
    Denoiser,
    Step,
    checkpoint,
    intercepted_steps,
    request_key,
    schedule_key,
)
from trtcmp._leaves.fused_loop.tape import CannotFuse
from trtcmp._runtime.engine import Engines
from trtcmp._runtime.patch_forward import FaultWatch, dtype_of
from trtcmp._runtime.steps import around_loops
from trtcmp._util.errors import InputError

MAX_LOOPS = 4
_MAX_REFUSALS = 64

Key = tuple[Hashable, Hashable, Hashable]  # of the request, the schedule and the first step


class _Unknown(Exception):
    """The call's first step matches no loop in the cache."""


class FusedLoops:
    """The fused loops of one variant's open engines. Calls must not overlap."""

    def __init__(self, mode: str = "pipeline", schedule: SkipSchedule | None = None) -> None:
        self.schedule = schedule  # of skipped steps
        self.mode = mode  # fused or pipeline
        self._ready: dict[Key, FusedLoop] = {}  # the least recently used first
        self._refused: dict[Hashable, str] = {}  # by request

    def call(
        self,
        pipeline: Pipeline,
        engines: Engines,
        arguments: Mapping[str, Any],
        call_pipeline: Callable[[], Any],
        watch: FaultWatch | None = None,
    ) -> Any:
        """`call_pipeline()` calls it on the engines with `arguments`, which include the defaults."""
        if self.mode == "pipeline":
            return call_pipeline()
        try:
            denoiser = _lone_denoiser(pipeline, engines, arguments)
            return self._fused(pipeline, denoiser, arguments, call_pipeline, watch)
        except CannotFuse as refusal:
            raise InputError(f"--loop fused cannot be had: {refusal}. Use --loop pipeline.") from None

    @property
    def reason(self) -> str | None:
        """Why calls are not fused, or None if they are."""
        return None if self.mode == "fused" else "a fused loop was not asked for"

    def clear(self) -> None:
        """Drop the graphs. Do so before closing the engines that they call."""
        self._keep(0)

    def _fused(
        self,
        pipeline: Pipeline,
        denoiser: Denoiser,
        arguments: Mapping[str, Any],
        call_pipeline: Callable[[], Any],
        watch: FaultWatch | None,
    ) -> Any:
        request = request_key(pipeline, arguments)
        if request in self._refused:
            raise CannotFuse(self._refused[request])
        rewind = checkpoint(pipeline.scheduler, arguments, denoiser.engine.device)

        def run(schedule: Hashable, first: Step) -> Any:
            if (key := (request, schedule, first.key())) not in self._ready:
                raise _Unknown
            loop = self._ready[key] = self._ready.pop(key)
            result, peaks = loop.run(first, arguments)
            if watch:
                watch.add(denoiser.name, loop.call_timesteps, peaks)
            return result

        try:
            if any(key[0] == request for key in self._ready):
                with suppress(_Unknown):
                    return _in_first_step(pipeline, denoiser, call_pipeline, run)
                rewind()
            seen = dry_run(pipeline, denoiser, call_pipeline)
            self._keep(MAX_LOOPS - 1)
            loop = fuse(seen, denoiser, family_of(pipeline), arguments, self.schedule)
            self._ready[request, seen.schedule, seen.first.key()] = loop
            del seen
            rewind()
            with suppress(_Unknown):
                return _in_first_step(pipeline, denoiser, call_pipeline, run)
            raise CannotFuse("the schedule differs between two identical calls")
        except CannotFuse as refusal:
            rewind()
            self._refused = dict(list(self._refused.items())[1 - _MAX_REFUSALS :]) | {request: str(refusal)}
            raise

    def _keep(self, count: int) -> None:
        while len(self._ready) > count:
            oldest = next(iter(self._ready))
            if self._ready[oldest].graph:
                cuda.synchronize()  # its last replay may be in flight
            del self._ready[oldest]


def _lone_denoiser(pipeline: Pipeline, engines: Engines, arguments: Mapping[str, Any]) -> Denoiser:
    """The refusals that need no rehearsal."""
    names = [name for name in DENOISERS if getattr(pipeline, name, None) is not None]
    if "num_frames" in arguments:
        raise CannotFuse("video keeps one graph for each engine call")
    if len(names) != 1 or names[0] not in engines:
        raise CannotFuse(f"the pipeline's steps call {' and '.join(names) or 'no known denoiser'}")
    if not hasattr(getattr(pipeline, "scheduler", None), "config") or not hasattr(pipeline, "progress_bar"):
        raise CannotFuse("the pipeline has a sampler of its own")
    if callbacks := [name for name, value in arguments.items() if callable(value)]:
        raise CannotFuse(f"{callbacks[0]} needs Python between steps")
    (name,) = names
    engine, signature = engines[name], engines[name].signature
    if len(signature.outputs) != 1 or all(spec.name != TIMESTEP for spec in signature.inputs):
        raise CannotFuse(f"{name} does not turn latents and a timestep into one prediction")
    if cuda.on_gpu(getattr(pipeline, "_execution_device", engine.device)) != cuda.on_gpu(engine.device):
        raise CannotFuse(f"the pipeline is not on the {name} engine's device")
    if engine.uncapturable:
        raise CannotFuse(f"the {name} engine cannot be captured: {engine.uncapturable}")
    return Denoiser(name, engine, dtype_of(pipeline, name))


def _in_first_step(
    pipeline: Pipeline,
    denoiser: Denoiser,
    call_pipeline: Callable[[], Any],
    run: Callable[[Hashable, Step], Any],
) -> Any:
    """Call the pipeline, with `run` doing the whole loop in its first step. Its other steps do nothing."""
    schedule = answer = result = None
    finished = False

    def begin(steps: int) -> None:
        nonlocal schedule
        if result is None:  # a second loop is the pipeline's own
            schedule = schedule_key(pipeline.scheduler)
            hooks.enter_context(intercepted_steps(pipeline, denoiser, on_call, on_step, scaling=False))

    def on_call(call: Call) -> Any:
        nonlocal answer
        if not finished:
            answer = denoiser.answer(call, denoiser.blank)
        return answer

    def on_step(step: Step, proceed: Any) -> Any:
        nonlocal result, finished
        if not finished:
            result, finished = run(schedule, step), True
            hooks.enter_context(replaced(pipeline, "_interrupt", True))
        return result

    def end() -> None:
        nonlocal finished
        finished = False
        hooks.close()

    with ExitStack() as hooks, around_loops(pipeline, begin, end, lambda: finished):
        return call_pipeline()
