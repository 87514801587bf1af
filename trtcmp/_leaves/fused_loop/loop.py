"""Tracing one loop through diffusers' own scheduler, checking it against a dry run, and capturing it.

No engine runs. That makes it cheap, and exact: a quantized engine would blow a difference in the last bit
up to its whole error. And random predictions hide nothing, as two equal prompts would hide guidance.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.schedule import SkipSchedule
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.calls import TIMESTEP, Call, join_result, split_result
from trtcmp._core.pipelines.family import Family
from trtcmp._core.pipelines.generation import guidance
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.steps import (
    SCALES,
    Denoiser,
    Step,
    checkpoint,
    copy_of,
    intercepted_steps,
    schedule_key,
)
from trtcmp._leaves.fused_loop.tape import CannotFuse, Recorder, Tape
from trtcmp._runtime.engine import Tensors, relative_l2
from trtcmp._runtime.skipping import StepCache
from trtcmp._runtime.steps import around_loops

_CHANGES_LATENTS = "the pipeline changes the latents between steps, as when it blends in a mask"

# Between a replay and plain execution. Work that a graph left out shows as far more, and kernels that
# sum in a varying order as far less.
_REPLAY_TOLERANCE = 0.1

Outcome = tuple[dict[str, torch.Tensor], torch.Tensor]  # the last step's result; each call's largest output


class _Over(BaseException):
    """Leaves the pipeline before it decodes."""


@dataclass
class DryRun:
    scheduler: Any  # a copy, as the loop found it
    schedule: Hashable
    first: Step = field(init=False)
    rewind_noise: Callable[[], None] = field(init=False)  # to where the first step found the generators
    timesteps: list[Any] = field(default_factory=list)  # by step, as the scheduler got them
    call_timesteps: list[torch.Tensor] = field(default_factory=list)  # by call, as the denoiser got them
    noisy_inputs: list[torch.Tensor] = field(default_factory=list)  # by call
    result: dict[str, torch.Tensor] = field(default_factory=dict)  # of the last step


def random_prediction(denoiser: Denoiser, inputs: Tensors, index: int) -> torch.Tensor:
    """The prediction for the loop's call number `index`."""
    generator = torch.Generator().manual_seed(index)
    values = torch.rand(denoiser.output_shape(inputs), generator=generator, device="cpu") * 2 - 1
    return values.to(denoiser.engine.device, denoiser.dtype)


def dry_run(pipeline: Pipeline, denoiser: Denoiser, call_pipeline: Callable[[], Any]) -> DryRun:
    """Uses up the generators and the scheduler's state, as any call does."""
    seen: DryRun
    handed_back: list[weakref.ref[torch.Tensor]] = []

    def begin(steps: int) -> None:
        nonlocal seen
        seen = DryRun(copy_of(pipeline.scheduler), schedule_key(pipeline.scheduler))
        hooks.enter_context(intercepted_steps(pipeline, denoiser, on_call, on_step, scaling=True))

    def on_call(call: Call) -> Any:
        result = denoiser.answer(call, partial(random_prediction, denoiser, index=len(seen.noisy_inputs)))
        seen.noisy_inputs.append(call.tensors[denoiser.noisy].clone())
        seen.call_timesteps.append(call.tensors[TIMESTEP].to(denoiser.engine.device, copy=True))
        return result

    def on_step(step: Step, proceed: Callable[[], Any]) -> Any:
        if not seen.timesteps:
            _check_first(step)
            seen.first = step
            seen.rewind_noise = checkpoint(seen.scheduler, step.options, denoiser.engine.device)
        elif step.latents is not handed_back[0]():  # not by value: this mask may happen to change nothing
            raise CannotFuse(_CHANGES_LATENTS)
        else:
            _check_alike(seen.first, step, denoiser.noisy)
        seen.timesteps.append(step.timestep)
        result = proceed()
        tensors, _ = split_result(result)
        seen.result = {name: tensor.clone() for name, tensor in tensors.items()}
        handed_back[:] = map(weakref.ref, tensors.values())
        return result

    def end() -> None:
        hooks.close()
        if not seen.noisy_inputs:
            return  # a bar over something else
        if not seen.timesteps or len(seen.noisy_inputs) != len(seen.timesteps) * len(seen.first.calls):
            raise CannotFuse("the pipeline does not pass each prediction to its scheduler")
        if len(seen.timesteps) > 1 and handed_back[0]() is None:  # it has put something in their place
            raise CannotFuse(_CHANGES_LATENTS)
        raise _Over

    try:
        with (
            replaced(pipeline, "_progress_bar_config", {"disable": True}),
            ExitStack() as hooks,
            around_loops(pipeline, begin, end),
        ):
            call_pipeline()
    except _Over:
        return seen
    raise CannotFuse("the pipeline's loop could not be found")


def _check_first(step: Step) -> None:
    if len(step.calls) not in (1, 2):
        raise CannotFuse(f"the pipeline calls its denoiser {len(step.calls)} times in a step")
    if any(call[TIMESTEP].ndim > 1 for call in step.calls):
        raise CannotFuse("each token has a timestep of its own")
    for name, value in step.options.items():
        if isinstance(value, torch.Tensor):
            raise CannotFuse(f"the pipeline gives its scheduler {name}")


def _check_alike(first: Step, step: Step, noisy: str) -> None:
    if step.key() != first.key():
        raise CannotFuse("the pipeline's steps are not all alike")
    before = first.data(noisy)
    for name, tensor in step.data(noisy).items():
        if name != "latents" and tensor is not before[name] and not torch.equal(tensor, before[name]):
            raise CannotFuse(f"the denoiser's {name.partition('/')[2]} changes from step to step")


@dataclass
class FusedLoop:
    denoiser: Denoiser
    tape: Tape
    buffers: dict[str, torch.Tensor]  # the tape's inputs. A graph freezes their addresses.
    noise: list[torch.Tensor]  # those of the buffers that are drawn, in the scheduler's order
    calls: list[int]  # those of the pipeline's own that it makes, which is all unless steps are skipped
    call_timesteps: list[torch.Tensor]
    nesting: Any
    graph: cuda.CudaGraph[Outcome] | None = None

    def fill(self, first: Step, arguments: Mapping[str, Any]) -> None:
        data = first.data(self.denoiser.noisy)
        if "scale" in self.buffers:
            self.buffers["scale"].fill_(_guidance_scale(arguments))
        for name, tensor in data.items():
            self.buffers[name].copy_(
                tensor, non_blocking=cuda.on_gpu(tensor.device) or not tensor.is_pinned()
            )
        generator = first.options.get("generator")
        source = tree_leaves(generator)[0]
        # Drawn where the generator is, as diffusers does, but uploaded without waiting.
        device = self.denoiser.engine.device if source is None else source.device
        for buffer in self.noise:
            drawn = randn_tensor(buffer.shape, generator=generator, device=device, dtype=buffer.dtype)
            buffer.copy_(drawn, non_blocking=True)

    def execute(self) -> Outcome:
        return self.tape.run(self.buffers, self.denoiser.enqueue)

    def run(self, first: Step, arguments: Mapping[str, Any]) -> tuple[Any, torch.Tensor]:
        """What the scheduler's last step returns, and the largest magnitude in each call's output."""
        self.fill(first, arguments)
        if self.graph:
            self.graph.replay()
        result, peaks = self.graph.result if self.graph else self.execute()
        return join_result({name: t.clone() for name, t in result.items()}, self.nesting), peaks.clone()


def fuse(
    seen: DryRun,
    denoiser: Denoiser,
    family: Family,
    arguments: Mapping[str, Any],
    schedule: SkipSchedule | None = None,
) -> FusedLoop:
    """Raises CannotFuse unless the result does what the pipeline's loop did."""
    with torch.inference_mode(False), torch.no_grad():  # or the buffers could not be filled outside that mode
        try:
            loop = _trace(seen, denoiser, family, StepCache(schedule) if schedule else None)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise CannotFuse(f"its steps could not be traced ({str(error).partition(chr(10))[0]})") from error

        def refill() -> None:
            seen.rewind_noise()
            loop.fill(seen.first, arguments)

        refill()
        _check_against(loop, seen)
        if cuda.on_gpu(denoiser.engine.device):
            _capture(loop, refill)
    return loop


def _guidance_scale(arguments: Mapping[str, Any]) -> float:
    # Where a pipeline takes both, guidance_scale is an input of the denoiser and comes as conditioning.
    scale = next((arguments[name] for name in SCALES if name in arguments), None)
    if not isinstance(scale, int | float):
        raise CannotFuse("the pipeline's guidance has no single scale")
    return scale


def _trace(seen: DryRun, denoiser: Denoiser, family: Family, predictor: StepCache | None) -> FusedLoop:
    """On zeros, so that any value which the tape froze by mistake fails the check."""
    first, noisy, device = seen.first, denoiser.noisy, denoiser.engine.device
    scheduler, recorder = copy_of(seen.scheduler), Recorder()
    copies = len(first.calls[0][noisy]) // len(first.latents)
    if copies * len(first.calls) not in (1, 2):
        raise CannotFuse(f"its guidance has {copies * len(first.calls)} terms")
    buffers: dict[str, torch.Tensor] = {}
    noise: list[torch.Tensor] = []

    def buffer(name: str, like: torch.Tensor) -> torch.Tensor:
        # With its strides: an encoded image is channels-last, and the decoder's rounding depends on that.
        buffers[name] = recorder.input(name, torch.zeros_like(like, device=device))
        return buffers[name]

    def draw(shape: Any, generator: Any = None, device: Any = None, dtype: Any = None) -> torch.Tensor:
        noise.append(buffer(f"noise {len(noise)}", torch.empty(shape, dtype=dtype)))
        return noise[-1]

    for name, tensor in first.data(noisy).items():
        buffer(name, tensor)
    if copies * len(first.calls) == 2:
        buffer("scale", torch.empty((), dtype=torch.float32))
    module = sys.modules[type(scheduler).step.__module__]
    latents, calls, peaks = buffers["latents"], [], []
    with (
        replaced(module, "randn_tensor", draw) if hasattr(module, "randn_tensor") else nullcontext(),
        recorder,
    ):
        for step, timestep in enumerate(seen.timesteps):
            scaled = torch.cat([latents] * copies) if copies > 1 else latents
            scaled = scheduler.scale_model_input(scaled, timestep) if first.scaled else scaled
            outputs = []
            for index, call in enumerate([] if predictor and predictor.skips() else first.calls):
                calls.append(step * len(first.calls) + index)
                inputs = {name: buffers[f"{index}/{name}"] for name in call if f"{index}/{name}" in buffers}
                inputs[noisy] = torch.cat([scaled, inputs[noisy]], dim=1) if noisy in inputs else scaled
                inputs[TIMESTEP] = seen.call_timesteps[calls[-1]]
                outputs.append(recorder.denoise(inputs, denoiser.blank(inputs)))
                peaks.append(outputs[-1].abs().amax())
            if outputs:
                guided = _guided(outputs, buffers.get("scale"), family)
                guided = guided[:, : first.prediction.shape[1]]  # without a learned variance, say
            prediction = predictor(guided, latents) if predictor else guided
            result, nesting = split_result(scheduler.step(prediction, timestep, latents, **first.options))
            latents = next(iter(result.values()))
        outcome = result, torch.stack(peaks).float()
    call_timesteps = [seen.call_timesteps[index] for index in calls]
    return FusedLoop(denoiser, recorder.tape(outcome), buffers, noise, calls, call_timesteps, nesting)


def _guided(outputs: list[torch.Tensor], scale: torch.Tensor | None, family: Family) -> torch.Tensor:
    if scale is None:
        return outputs[0]
    # A batch has the unconditional half first. Of two calls, the conditional one comes first.
    predictions = outputs[0].chunk(2) if len(outputs) == 1 else outputs[::-1]
    return family.after_guidance(guidance(predictions, scale), predictions[1])


def _check_against(loop: FusedLoop, seen: DryRun) -> None:
    calls = ((index, seen.noisy_inputs[index]) for index in loop.calls)

    def compare(found: torch.Tensor, wanted: torch.Tensor, step: int) -> None:
        alike = found.shape == wanted.shape and found.dtype == wanted.dtype
        if not alike or not relative_l2({"": found}, {"": wanted}) <= torch.finfo(wanted.dtype).eps:
            raise CannotFuse(
                f"it differs from the pipeline's own loop after step {step}: the pipeline does more than "
                "plain guidance and a scheduler step, as with guidance_rescale"
            )

    def denoise(inputs: Tensors) -> torch.Tensor:
        index, wanted = next(calls)
        compare(inputs[loop.denoiser.noisy], wanted, index // len(seen.first.calls))
        return random_prediction(loop.denoiser, inputs, index)

    result, _ = loop.tape.run(loop.buffers, denoise)
    for name, wanted in seen.result.items():
        compare(result[name], wanted, len(seen.timesteps))


def _capture(loop: FusedLoop, refill: Callable[[], None]) -> None:
    plain: list[Outcome] = []

    def execute() -> Outcome:
        outcome = loop.execute()
        if not cuda.capturing():
            plain.append(outcome)
        return outcome

    refill()
    try:
        loop.graph = cuda.capture(execute)
    except cuda.CaptureError as error:
        raise CannotFuse(str(error)) from error
    refill()
    loop.graph.replay()
    wanted = plain[0][0]
    # An engine that gives NaN is reported as that, by the run that follows.
    finite = all(tensor.isfinite().all() for tensor in wanted.values())
    if finite and not (gap := relative_l2(loop.graph.result[0], wanted)) <= _REPLAY_TOLERANCE:
        raise CannotFuse(f"its graph's replay differs from plain execution, by a relative L2 of {gap:.2g}")
