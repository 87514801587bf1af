"""Tracing one loop through diffusers' own scheduler, checking it against a dry run, and capturing it.

No engine runs in the check. That makes it cheap, and exact: a quantized engine would blow a difference in
the last bit up to its whole error. Random predictions also hide nothing, whereas two equal prompts would
hide guidance.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from diffusers.utils.torch_utils import randn_tensor
from pydantic import JsonValue
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.schedule import SkipSchedule
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.calls import TIMESTEP, join_result, split_result
from trtcmp._core.pipelines.family import Family, family_of
from trtcmp._core.pipelines.generation import guidance
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.steps import SCALES, CallPipeline, Denoiser, Takeover, checkpoint, copy_of
from trtcmp._leaves.fused_loop.tape import CannotFuse, Recorder, Tape
from trtcmp._runtime.engine import Tensors, relative_l2
from trtcmp._runtime.fault_watch import WatchedCall
from trtcmp._runtime.skipping import StepSkipper
from trtcmp._runtime.steps import Step

_CHANGES_LATENTS = "the pipeline changes the latents between steps, as when it blends in a mask"

# The relative L2 allowed between a replay and plain execution. Work that a graph left out shows as far
# more, and kernels that sum in a varying order as far less.
_REPLAY_TOLERANCE = 0.1

# The last step's result, and the largest magnitude in each call's output.
Outcome = tuple[dict[str, torch.Tensor], torch.Tensor]


class _LoopOver(BaseException):
    """Leaves the pipeline before it decodes."""


class DryRun(Takeover):
    """Records the pipeline's own loop on random predictions, and refuses one whose steps are not alike."""

    def __init__(self, pipeline: Pipeline, denoiser: Denoiser) -> None:
        super().__init__(pipeline, denoiser, scales_input=True)
        self.timesteps: list[torch.Tensor | float] = []  # by step, as the scheduler got them
        self.call_timesteps: list[torch.Tensor] = []  # by call, as the denoiser got them
        self.noisy_inputs: list[torch.Tensor] = []  # by call

    def loop_started(self, steps: int) -> None:
        super().loop_started(steps)
        self.scheduler = copy_of(self.pipeline.scheduler)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        self.noisy_inputs.append(inputs[self.denoiser.noisy].clone())
        self.call_timesteps.append(inputs[TIMESTEP].to(self.denoiser.engine.device, copy=True))
        return _random_prediction(self.denoiser, inputs, len(self.noisy_inputs) - 1)

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        if self.timesteps:
            self._check_like_first(step)
        else:
            _check_first(step)
            self.first, self.first_key, self.scales_latents = step, self.step_key(step), self.scaled
            self.rewind_noise = checkpoint(self.scheduler, step.options, self.denoiser.engine.device)
        self.timesteps.append(step.timestep)
        self.scaled = False
        result = proceed()
        tensors, _ = split_result(result)
        self.last_result = {name: tensor.clone() for name, tensor in tensors.items()}
        self._next_latents = weakref.ref(next(iter(tensors.values())))
        return result

    def loop_ended(self) -> None:
        super().loop_ended()
        if not self.noisy_inputs:
            return  # the progress bar was over something else
        if not self.timesteps or len(self.noisy_inputs) != len(self.timesteps) * len(self.first.calls):
            raise CannotFuse("the pipeline does not pass each prediction to its scheduler")
        if len(self.timesteps) > 1 and self._next_latents() is None:  # it has put something in their place
            raise CannotFuse(_CHANGES_LATENTS)
        raise _LoopOver

    def _check_like_first(self, step: Step) -> None:
        if step.latents is not self._next_latents():  # not by value: this mask may happen to change nothing
            raise CannotFuse(_CHANGES_LATENTS)
        if self.step_key(step) != self.first_key:
            raise CannotFuse("the pipeline's steps are not all alike")
        first = self.denoiser.data_of(self.first)
        for name, tensor in self.denoiser.data_of(step).items():
            if name != "latents" and tensor is not first[name] and not torch.equal(tensor, first[name]):
                raise CannotFuse(f"the denoiser's {name.partition('/')[2]} changes from step to step")


def dry_run(pipeline: Pipeline, denoiser: Denoiser, call_pipeline: CallPipeline) -> DryRun:
    """Record one loop. This uses up the generators and the scheduler's state, as any call does."""
    trial = DryRun(pipeline, denoiser)
    try:
        with replaced(pipeline, "_progress_bar_config", {"disable": True}):
            trial.run(call_pipeline)
    except _LoopOver:
        return trial
    raise CannotFuse("the pipeline's loop could not be found")


def _random_prediction(denoiser: Denoiser, inputs: Tensors, call_index: int) -> torch.Tensor:
    """Return values from -1 to 1, which are the same whenever that call of the loop is made."""
    generator = torch.Generator().manual_seed(call_index)
    values = torch.rand(denoiser.output_shape(inputs), generator=generator, device="cpu") * 2 - 1
    return values.to(denoiser.engine.device, denoiser.dtype)


def _check_first(step: Step) -> None:
    if len(step.calls) not in (1, 2):
        raise CannotFuse(f"the pipeline calls its denoiser {len(step.calls)} times in a step")
    if any(call.inputs[TIMESTEP].ndim > 1 for call in step.calls):
        raise CannotFuse("each token has a timestep of its own")
    for name, value in step.options.items():
        if isinstance(value, torch.Tensor):
            raise CannotFuse(f"the pipeline gives its scheduler {name}")


@dataclass
class FusedLoop:
    """All steps of one loop as a tape of torch calls, and on a GPU as one CUDA graph."""

    denoiser: Denoiser
    tape: Tape[Outcome]
    buffers: dict[str, torch.Tensor]  # the tape's inputs, whose addresses a graph freezes
    noise: list[
        torch.Tensor
    ]  # those of the buffers that hold noise, in the order that the scheduler draws it
    calls: dict[int, WatchedCall]  # by their index in the pipeline's own loop; skipped ones are left out
    nesting: JsonValue  # of the scheduler's result, for `join_result`
    graph: cuda.CudaGraph[Outcome] | None = None

    def fill(self, first: Step, arguments: Mapping[str, object]) -> None:
        """Copy a request's latents, conditioning and guidance scale into the buffers, and draw its noise."""
        if "scale" in self.buffers:
            self.buffers["scale"].fill_(_guidance_scale(arguments))
        for name, tensor in self.denoiser.data_of(first).items():
            self.buffers[name].copy_(
                tensor, non_blocking=cuda.on_gpu(tensor.device) or not tensor.is_pinned()
            )
        generator = first.options.get("generator")
        source = tree_leaves(generator)[0]
        # Noise is drawn where the generator is, as diffusers does, but uploaded without waiting.
        device = self.denoiser.engine.device if source is None else source.device
        for buffer in self.noise:
            drawn = randn_tensor(buffer.shape, generator=generator, device=device, dtype=buffer.dtype)
            buffer.copy_(drawn, non_blocking=True)

    def execute(self) -> Outcome:
        return self.tape.run(self.buffers, self.denoiser.enqueue)

    def run(self, first: Step, arguments: Mapping[str, object]) -> tuple[object, torch.Tensor]:
        """Return what the scheduler's last step would, and the largest magnitude in each call's output."""
        self.fill(first, arguments)
        if self.graph:
            self.graph.replay()
        result, peaks = self.graph.result if self.graph else self.execute()
        return join_result({name: t.clone() for name, t in result.items()}, self.nesting), peaks.clone()


def fuse(trial: DryRun, arguments: Mapping[str, object], schedule: SkipSchedule | None) -> FusedLoop:
    """Build the fused loop, and raise CannotFuse unless it does what the pipeline's did in the dry run."""
    with torch.inference_mode(False), torch.no_grad():  # or the buffers could not be filled outside that mode
        try:
            loop = _trace(trial, StepSkipper(schedule) if schedule else None)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise CannotFuse(f"its steps could not be traced ({str(error).partition(chr(10))[0]})") from error

        def refill() -> None:
            trial.rewind_noise()
            loop.fill(trial.first, arguments)

        refill()
        _check_against(loop, trial)
        if cuda.on_gpu(trial.denoiser.engine.device):
            _capture(loop, refill)
    return loop


def _guidance_scale(arguments: Mapping[str, object]) -> float:
    # Where a pipeline takes both, guidance_scale is an input of the denoiser and comes as conditioning.
    scale = next((arguments[name] for name in SCALES if name in arguments), None)
    if not isinstance(scale, int | float):
        raise CannotFuse("the pipeline's guidance has no single scale")
    return scale


def _trace(trial: DryRun, skipper: StepSkipper | None) -> FusedLoop:
    """Record the loop on zeros, so that any value which the tape froze by mistake fails the check."""
    first, denoiser, family = trial.first, trial.denoiser, family_of(trial.pipeline)
    scheduler, recorder, noisy = copy_of(trial.scheduler), Recorder(), denoiser.noisy
    copies = len(first.calls[0].inputs[noisy]) // len(first.latents)
    if (branches := copies * len(first.calls)) not in (1, 2):
        raise CannotFuse(f"its guidance has {branches} terms")
    buffers: dict[str, torch.Tensor] = {}
    noise: list[torch.Tensor] = []

    def add_buffer(name: str, like: torch.Tensor) -> torch.Tensor:
        # It keeps the strides: an encoded image is channels-last, and the decoder's rounding depends on that.
        buffers[name] = recorder.input(name, torch.zeros_like(like, device=denoiser.engine.device))
        return buffers[name]

    def draw_noise(
        shape: Sequence[int],
        generator: object = None,
        device: object = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        noise.append(add_buffer(f"noise {len(noise)}", torch.empty(shape, dtype=dtype)))
        return noise[-1]

    for name, tensor in denoiser.data_of(first).items():
        add_buffer(name, tensor)
    if branches == 2:
        add_buffer("scale", torch.empty((), dtype=torch.float32))
    module = sys.modules[type(scheduler).step.__module__]
    latents, calls, peaks = buffers["latents"], {}, []
    with (
        replaced(module, "randn_tensor", draw_noise) if hasattr(module, "randn_tensor") else nullcontext(),
        recorder,
    ):
        for step, timestep in enumerate(trial.timesteps):
            scaled = torch.cat([latents] * copies) if copies > 1 else latents
            scaled = scheduler.scale_model_input(scaled, timestep) if trial.scales_latents else scaled
            outputs = []
            for branch, call in enumerate([] if skipper and skipper.skips(step) else first.calls):
                index = step * len(first.calls) + branch
                inputs = {
                    name: buffers[key] for name in call.inputs if (key := f"{branch}/{name}") in buffers
                }
                inputs[noisy] = torch.cat([scaled, inputs[noisy]], dim=1) if noisy in inputs else scaled
                inputs[TIMESTEP] = trial.call_timesteps[index]
                calls[index] = WatchedCall(denoiser.name, step, inputs[TIMESTEP])
                outputs.append(recorder.denoise(inputs, denoiser.blank(inputs)))
                peaks.append(outputs[-1].abs().amax())
            if outputs:
                guided = _guided(outputs, buffers.get("scale"), family)
                guided = guided[:, : first.model_output.shape[1]]  # the pipeline may drop a learned variance
            prediction = skipper.predict(step, guided, latents) if skipper else guided
            result, nesting = split_result(scheduler.step(prediction, timestep, latents, **first.options))
            latents = next(iter(result.values()))
        outcome = result, torch.stack(peaks).float()
    return FusedLoop(denoiser, recorder.tape(outcome), buffers, noise, calls, nesting)


def _guided(outputs: list[torch.Tensor], scale: torch.Tensor | None, family: Family) -> torch.Tensor:
    if scale is None:
        return outputs[0]
    # A batch has the unconditional half first. Of two calls, the conditional one comes first.
    predictions = outputs[0].chunk(2) if len(outputs) == 1 else outputs[::-1]
    return family.after_guidance(guidance(predictions, scale), predictions[1])


def _check_against(loop: FusedLoop, trial: DryRun) -> None:
    """Run the tape on the dry run's predictions, and require the same latents at each call and the end."""
    indices = iter(loop.calls)

    def compare(actual: torch.Tensor, expected: torch.Tensor, step: int) -> None:
        alike = actual.shape == expected.shape and actual.dtype == expected.dtype
        if not alike or not relative_l2({"": actual}, {"": expected}) <= torch.finfo(expected.dtype).eps:
            raise CannotFuse(
                f"it differs from the pipeline's own loop after step {step}: the pipeline does more than "
                "plain guidance and a scheduler step, as with guidance_rescale"
            )

    def denoise(inputs: Tensors) -> torch.Tensor:
        index = next(indices)
        compare(inputs[loop.denoiser.noisy], trial.noisy_inputs[index], index // len(trial.first.calls))
        return _random_prediction(loop.denoiser, inputs, index)

    result, _ = loop.tape.run(loop.buffers, denoise)
    for name, expected in trial.last_result.items():
        compare(result[name], expected, len(trial.timesteps))


def _capture(loop: FusedLoop, refill: Callable[[], None]) -> None:
    """Capture the loop as a CUDA graph, and check its first replay against the warm-up before the capture."""
    warm_ups: list[Outcome] = []

    def execute() -> Outcome:
        outcome = loop.execute()
        if not cuda.capturing():
            warm_ups.append(outcome)
        return outcome

    refill()
    try:
        loop.graph = cuda.capture(execute)
    except cuda.CaptureError as error:
        raise CannotFuse(str(error)) from error
    refill()
    loop.graph.replay()
    expected = warm_ups[0][0]
    # An engine that gives NaN is reported as that, by the run that follows.
    finite = all(tensor.isfinite().all() for tensor in expected.values())
    if finite and not (gap := relative_l2(loop.graph.result[0], expected)) <= _REPLAY_TOLERANCE:
        raise CannotFuse(f"its graph's replay differs from plain execution, by a relative L2 of {gap:.2g}")
