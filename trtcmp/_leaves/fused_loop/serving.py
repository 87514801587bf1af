"""Answering a call of a pipeline with a fused loop, for those who ask for one."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

import torch

from trtcmp._bundle.schedule import SkipSchedule
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.loop import FusedLoop, dry_run, fuse
from trtcmp._leaves.fused_loop.steps import CallPipeline, Denoiser, Takeover, checkpoint, request_key
from trtcmp._leaves.fused_loop.tape import CannotFuse
from trtcmp._runtime.engine import Engines, Tensors
from trtcmp._runtime.fault_watch import FaultWatch
from trtcmp._runtime.patch_forward import dtype_of
from trtcmp._runtime.steps import Step, attached_hooks, has_usual_step
from trtcmp._util.errors import InputError

MAX_LOOPS = 4
_MAX_REFUSALS = 64

_Key = tuple[Hashable, Hashable, Hashable]  # of the request, the scheduler's state and the first step


class _CacheMiss(Exception):
    """The call's first step matches no loop in the cache."""


class FusedLoops:
    """The cache of fused loops for one variant's open engines. Calls must not overlap."""

    def __init__(self, mode: str = "pipeline", schedule: SkipSchedule | None = None) -> None:
        self.mode = mode  # "fused" or "pipeline"
        self.schedule = schedule  # of skipped steps
        self._ready: dict[_Key, FusedLoop] = {}  # the least recently used first
        self._refused: dict[Hashable, str] = {}  # the reason, by request

    def call(
        self,
        pipeline: Pipeline,
        engines: Engines,
        arguments: Mapping[str, object],
        call_pipeline: CallPipeline,
        every_step: bool = False,
    ) -> object:
        """Return the result of `call_pipeline`, whose `arguments` must include the call's defaults.

        With `every_step`, the skip schedule is not followed.
        """
        if self.mode == "pipeline":
            return call_pipeline([])
        try:
            denoiser = _lone_denoiser(pipeline, engines, arguments)
            return self._fused(
                pipeline, denoiser, arguments, call_pipeline, None if every_step else self.schedule
            )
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
        arguments: Mapping[str, object],
        call_pipeline: CallPipeline,
        schedule: SkipSchedule | None,
    ) -> object:
        """Replay a cached loop, or else make one from a dry run and replay that."""
        request = request_key(pipeline, arguments), schedule is None
        if request in self._refused:
            raise CannotFuse(self._refused[request])
        rewind = checkpoint(pipeline.scheduler, arguments, denoiser.engine.device)

        def run_loop(replay: Takeover, first: Step) -> object:
            if (key := (request, replay.scheduler_key, replay.step_key(first))) not in self._ready:
                raise _CacheMiss
            loop = self._ready[key] = self._ready.pop(key)
            result, peaks = loop.run(first, arguments)
            for hook in attached_hooks(pipeline):
                if isinstance(hook, FaultWatch):
                    hook.add(list(loop.calls.values()), peaks)
            return result

        try:
            if any(key[0] == request for key in self._ready):
                with suppress(_CacheMiss):
                    return _Replay(pipeline, denoiser, run_loop).run(call_pipeline)
                rewind()
            trial = dry_run(pipeline, denoiser, call_pipeline)
            self._keep(MAX_LOOPS - 1)
            self._ready[request, trial.scheduler_key, trial.first_key] = fuse(trial, arguments, schedule)
            del trial  # it holds the input of every call
            rewind()
            with suppress(_CacheMiss):
                return _Replay(pipeline, denoiser, run_loop).run(call_pipeline)
            raise CannotFuse("the scheduler's state differs between two identical calls")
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


def _lone_denoiser(pipeline: Pipeline, engines: Engines, arguments: Mapping[str, object]) -> Denoiser:
    """Return the pipeline's only denoiser, after making the refusals that need no dry run."""
    names = [name for name in DENOISERS if getattr(pipeline, name, None) is not None]
    if "num_frames" in arguments:
        raise CannotFuse("video keeps one graph for each engine call")
    if len(names) != 1 or names[0] not in engines:
        raise CannotFuse(f"the pipeline's steps call {' and '.join(names) or 'no known denoiser'}")
    if not hasattr(getattr(pipeline, "scheduler", None), "config") or not hasattr(pipeline, "progress_bar"):
        raise CannotFuse("the pipeline has a sampler of its own")
    if not has_usual_step(pipeline.scheduler):
        raise CannotFuse(f"{type(pipeline.scheduler).__name__}.step takes unusual arguments")
    callbacks = [name for name, value in arguments.items() if callable(value)]
    callbacks += [type(hook).__name__ for hook in attached_hooks(pipeline) if not hook.capturable]
    if callbacks:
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


class _Replay(Takeover):
    """Does the whole loop in the pipeline's first step, and makes its other steps do nothing."""

    does_whole_loop = True

    def __init__(
        self, pipeline: Pipeline, denoiser: Denoiser, run_loop: Callable[[Takeover, Step], object]
    ) -> None:
        super().__init__(pipeline, denoiser, scales_input=False)
        self._run_loop = run_loop
        self._result: object = None

    def loop_started(self, steps: int) -> None:
        if self._result is None:  # a second loop is left to the pipeline
            super().loop_started(steps)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        if self._result is None:
            self._blank = self.denoiser.blank(inputs)
        return self._blank

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        if not self.in_loop:
            return proceed()
        if self._result is None:
            self._result = self._run_loop(self, step)
            self.patches.enter_context(replaced(self.pipeline, "_interrupt", True))
        return self._result
