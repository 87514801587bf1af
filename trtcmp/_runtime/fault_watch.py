"""Finding the first NaN or infinity that an engine returns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step


class WatchedCall(NamedTuple):
    component: str
    steps_before: int | torch.Tensor
    timestep: torch.Tensor | None


class FaultWatch(Hook):
    """Keeps the largest magnitude of each call's outputs on the device. Only `fault` makes the host wait."""

    capturable = True  # a fused loop computes the peaks in its graph, and passes them to `add`

    def __init__(self) -> None:
        self._calls: list[WatchedCall] = []
        self._peaks: list[torch.Tensor] = []

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        outputs = proceed(call)
        self.add([WatchedCall(call.component, step.count, call.timestep)], _peak(outputs))
        return outputs

    def add_outputs(self, component: str, outputs: Tensors) -> None:
        """Record a call of a component that runs in PyTorch, outside the steps."""
        peak = _peak(outputs)
        self.add([WatchedCall(component, 0, None)], peak.to(self._peaks[0].device) if self._peaks else peak)

    def add(self, calls: Sequence[WatchedCall], peaks: torch.Tensor) -> None:
        """Record calls, with the largest magnitude in the outputs of each."""
        self._calls += calls
        self._peaks.append(peaks)

    @property
    def denoiser_calls(self) -> int:
        return sum(call.component in DENOISERS for call in self._calls)

    def fault(self) -> str | None:
        """Describe the first output that was not finite, if there was one."""
        if not self._calls or (peaks := torch.cat(self._peaks)).isfinite().all():
            return None
        call, peak = next(pair for pair in zip(self._calls, peaks, strict=True) if not pair[1].isfinite())
        fault = f"{'NaN' if peak.isnan() else 'infinity'} in {call.component}'s output"
        if call.timestep is None:
            return fault
        return f"{fault} at step {int(call.steps_before) + 1} (timestep {float(call.timestep.amax()):g})"


def _peak(outputs: Tensors) -> torch.Tensor:
    """Return the largest magnitude in the outputs, which is NaN or infinite if any value is."""
    peaks = [tensor.abs().amax().float() for tensor in outputs.values() if tensor.is_floating_point()]
    return torch.stack(peaks).amax().reshape(1)
