"""One loop, traced through diffusers' own scheduler, checked against a rehearsal, and captured."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.schedule import Schedule
from trtcmp._engines import cuda
from trtcmp._engines.engine import Tensors, relative_l2
from trtcmp._pipelines.calls import TIMESTEP, join_result, split_result
from trtcmp._pipelines.family import Family
from trtcmp._pipelines.patching import replaced
from trtcmp._pipelines.running import guidance
from trtcmp._runner.fused.rehearsal import Rehearsal, random_prediction
from trtcmp._runner.fused.state import SCALES, copy_of
from trtcmp._runner.fused.steps import Denoiser, Step
from trtcmp._runner.fused.tape import CannotFuse, Recorder, Tape
from trtcmp._runner.skipping import Predictor

# Between a replay and plain execution. Work that a graph left out shows as far more, and kernels that
# sum in a varying order as far less.
_REPLAY_TOLERANCE = 0.1

Outcome = tuple[dict[str, torch.Tensor], torch.Tensor]  # the last step's result; each call's largest output


@dataclass
class FusedLoop:
    denoiser: Denoiser
    tape: Tape
    buffers: dict[str, torch.Tensor]  # the tape's inputs. A graph freezes their addresses.
    noise: list[torch.Tensor]  # those of the buffers that are drawn, in the scheduler's order
    calls: list[int]  # those of the pipeline's own that it makes, which is all unless steps are skipped
    call_timesteps: list[torch.Tensor]
    nesting: Any
    graph: cuda.Graph[Outcome] | None = None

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
    seen: Rehearsal,
    denoiser: Denoiser,
    family: Family,
    arguments: Mapping[str, Any],
    schedule: Schedule | None = None,
) -> FusedLoop:
    """Raises CannotFuse unless the result does what the pipeline's loop did."""
    with torch.inference_mode(False), torch.no_grad():  # or the buffers could not be filled outside that mode
        try:
            loop = _trace(seen, denoiser, family, Predictor(schedule) if schedule else None)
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


def _trace(seen: Rehearsal, denoiser: Denoiser, family: Family, predictor: Predictor | None) -> FusedLoop:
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


def _check_against(loop: FusedLoop, seen: Rehearsal) -> None:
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
