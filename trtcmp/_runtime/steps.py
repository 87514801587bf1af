"""The steps of a pipeline's denoising loop, and the hooks that they are handed to.

This is the only place that decides where a loop and a step begin and end. Diffusers puts each loop in a
progress bar, and ends each step with `scheduler.step`. A user's own sampler has neither, so there a step
begins whenever the denoiser is given another timestep.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from types import TracebackType
from typing import Any, Self

import torch

from trtcmp._core.pipelines.calls import TIMESTEP, Call
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import STEP_ARGUMENTS
from trtcmp._runtime.engine import Engine, Tensors

_LOOP_ATTRIBUTE = "_trtcmp_loop"


@dataclass(frozen=True)
class EngineCall:
    """One call that the pipeline makes of a component that runs on an engine."""

    component: str
    engine: Engine
    inputs: Tensors
    dtype: torch.dtype  # in which the pipeline expects the outputs
    run: Callable[[Tensors], Tensors]  # computes the outputs: the engine's `run`, unless a hook replaced it
    arguments: Call | None = None  # as the pipeline passed them, with those that are not tensors

    @property
    def is_denoiser(self) -> bool:
        return self.component in DENOISERS

    @property
    def timestep(self) -> torch.Tensor | None:
        """The timestep as the denoiser gets it, which some pipelines scale or repeat for each token."""
        return self.inputs.get(TIMESTEP)

    def for_pipeline(self, outputs: Tensors) -> Tensors:
        """Copy outputs to the pipeline's device and dtype, since an engine's next call overwrites its own."""
        device = next(iter(self.inputs.values())).device
        return {
            name: tensor.to(device, self.dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            for name, tensor in outputs.items()
        }


@dataclass(eq=False, repr=False)
class Step:
    """One denoising step: the calls of the denoisers, and then the scheduler's step."""

    # How many steps came before. With a user's own sampler it is counted on the timesteps' device, so a
    # hook that must not make the host wait keeps this, and converts it to an int later.
    count: int | torch.Tensor = 0
    # The denoisers' calls so far, skipped or not: one for each guidance branch, or one for a batch of all
    # branches. With a user's own sampler it holds only the current call.
    calls: list[EngineCall] = field(default_factory=list)
    # The arguments of `scheduler.step`, which are set only by the time of `Hook.around_step`.
    model_output: torch.Tensor = field(init=False)
    timestep: torch.Tensor | float = field(init=False)
    latents: torch.Tensor = field(init=False)
    options: dict[str, object] = field(init=False)  # such as eta, generator and return_dict

    @property
    def index(self) -> int:
        """The step's number within its batch, from 0."""
        return int(self.count)


Proceed = Callable[[EngineCall], Tensors]  # hands a call on to the next hook, and at last to its engine


class Hook:
    """Watches or changes the loop. Override the methods you need, and attach it with `hooked`."""

    # Whether it may be attached under `--loop fused`. A fused loop runs no Python between its steps, so it
    # calls only `loop_started` and `loop_ended`. It refuses to run with a hook that needs more.
    capturable = False
    does_whole_loop = False  # whether it does every step within the first, so that the pipeline counts none

    def loop_started(self, steps: int) -> None:
        """Run before the first of `steps` steps. It is not called for a user's own sampler."""

    def loop_ended(self) -> None:
        """Run after the last step, unless the loop raised an error."""

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        """Return the outputs of a call of any engine, including the text encoders' and the VAE's."""
        return proceed(call)

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        """Return the result of the scheduler's step, which takes `step` as this method leaves it.

        It is not called for a user's own sampler, or for a scheduler that fails `has_usual_step`.
        """
        return proceed()


def has_usual_step(scheduler: object) -> bool:
    """Tell whether the scheduler has a `step` that begins with the model output, timestep and latents."""
    step = getattr(scheduler, "step", None)
    return callable(step) and list(inspect.signature(step).parameters)[:3] == STEP_ARGUMENTS


def attached_hooks(pipeline: Pipeline) -> Sequence[Hook]:
    loop = getattr(pipeline, _LOOP_ATTRIBUTE, None)
    return loop.hooks if loop else ()


@contextmanager
def hooked(pipeline: Pipeline, *hooks: Hook) -> Iterator["Loop"]:
    """Attach hooks to the pipeline for one block, in addition to those that it has.

    A hook wraps those that were attached before it. The runner attaches its own last, so a hook that is
    attached around `Runner.generate` sees only the calls that reach an engine, with their real outputs.
    """
    loop = Loop(pipeline, hooks)
    with (
        loop.scheduler_patch,
        replaced(pipeline, _LOOP_ATTRIBUTE, loop),
        replaced(pipeline, "progress_bar", partial(_Bar, loop)) if loop.make_bar else nullcontext(),
    ):
        yield loop


class Loop:
    """Follows a pipeline through its steps, and calls the hooks.

    It takes over the hooks of an enclosing `hooked` block, so that the pipeline is only ever patched once.
    """

    def __init__(self, pipeline: Pipeline, hooks: Sequence[Hook]) -> None:
        enclosing = getattr(pipeline, _LOOP_ATTRIBUTE, None)
        self.pipeline, self.hooks = pipeline, (*attached_hooks(pipeline), *hooks)
        self.make_bar: Any = enclosing.make_bar if enclosing else getattr(pipeline, "progress_bar", None)
        self.scheduler_patch = ExitStack()
        self._step, self._scheduler_ends_steps = Step(), False
        self._last_timestep: torch.Tensor | None = None

    def call(self, call: EngineCall) -> Tensors:
        """Pass a call through the hooks to its engine."""
        if call.is_denoiser:
            if not self._scheduler_ends_steps:
                self._advance_by_timestep(call)
            self._step.calls.append(call)
        proceed: Proceed = run_on_engine
        for hook in self.hooks:
            proceed = partial(hook.around_call, self._step, proceed=proceed)
        return proceed(call)

    def start(self, steps: int) -> None:
        """Patch the scheduler only now, since a pipeline may replace or copy it before its loop."""
        self.scheduler_patch.close()
        scheduler: Any = getattr(self.pipeline, "scheduler", None)
        self._scheduler_ends_steps = has_usual_step(scheduler)
        if self._scheduler_ends_steps:
            self.scheduler_patch.enter_context(replaced(scheduler, "step", self._intercepted(scheduler.step)))
        for hook in self.hooks:
            hook.loop_started(steps)

    def end(self) -> None:
        self.scheduler_patch.close()
        for hook in self.hooks:
            hook.loop_ended()

    def _advance_by_timestep(self, call: EngineCall) -> None:
        """Count a new step if the timestep has changed. If the denoiser takes none, every call is a step."""
        previous = self._last_timestep
        current = self._last_timestep = None if call.timestep is None else call.timestep.amax()
        if self._step.calls:
            self._step = Step(self._step.count + (previous is None or current is None or current != previous))

    def _intercepted(self, scheduler_step: Callable[..., object]) -> Callable[..., object]:
        names = list(inspect.signature(scheduler_step).parameters)

        @wraps(scheduler_step)  # pipelines look in its signature for eta and generator
        def intercepted(*args: Any, **kwargs: Any) -> object:
            step, self._step = self._step, Step(self._step.count + 1)
            arguments = dict(zip(names, args, strict=False)) | kwargs
            step.model_output, step.timestep, step.latents = map(arguments.pop, STEP_ARGUMENTS)
            step.options = arguments

            def proceed() -> object:
                return scheduler_step(step.model_output, step.timestep, step.latents, **step.options)

            for hook in self.hooks:
                proceed = partial(hook.around_step, step, proceed)
            return proceed()

        return intercepted


def run_on_engine(call: EngineCall) -> Tensors:
    return call.for_pipeline(call.run(call.inputs))


class _Bar:
    """A progress bar that tells the loop when it starts and ends. Pipelines enter it, or iterate over it."""

    def __init__(self, loop: Loop, *args: object, **kwargs: object) -> None:
        self._loop, self._bar = loop, loop.make_bar(*args, **kwargs)
        self._whole_loop = any(hook.does_whole_loop for hook in loop.hooks)

    def __getattr__(self, name: str) -> object:
        return getattr(self._bar, name)

    def __enter__(self) -> Self:
        self._bar.__enter__()
        self._start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self._count_the_rest()
        self._bar.__exit__(kind, error, trace)
        if kind is None:
            self._loop.end()

    def __iter__(self) -> Iterator[object]:
        self._start()
        # A tqdm that is iterated over keeps its own count, and closes itself if the loop is left early.
        for item in getattr(self._bar, "iterable", self._bar) if self._whole_loop else self._bar:
            yield item
            # The fused loop sets this once it has done every step, and not all pipelines look at it.
            if getattr(self._loop.pipeline, "_interrupt", False):
                break
        self.close()

    def close(self) -> None:
        self._count_the_rest()
        self._bar.close()
        self._loop.end()

    def _count_the_rest(self) -> None:
        if self._whole_loop and (total := getattr(self._bar, "total", None)):
            self._bar.update(total - self._bar.n)

    def _start(self) -> None:
        self._loop.start(getattr(self._bar, "total", None) or 0)
