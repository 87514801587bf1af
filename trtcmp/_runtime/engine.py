"""The one seam for execution. Loops, metrics and reports do not know what is underneath."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch

from trtcmp._bundle.manifest import Signature, TensorSpec

Tensors = Mapping[str, torch.Tensor]


class Engine(Protocol):
    """One component of one variant, ready to run.

    Inputs have the names and shapes of the signature; the engine casts them to its own
    dtypes. Outputs may be the engine's buffers, which its next call overwrites.
    """

    signature: Signature
    device: torch.device
    memory_bytes: int | None  # weights, scratch and I/O on the GPU; None where that is not known
    streamed_bytes: int  # weights that did not fit on the GPU, and are read from the host in each call
    uncapturable: str | None  # why `enqueue` cannot be part of a CUDA graph on this GPU, if it cannot
    weights: (
        Tensors  # those that it reads from buffers, by their names in its graph. They are written in place.
    )

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """One call, by the fastest way that the engine has, ordered with torch's current stream."""

    def enqueue(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """One call on torch's current stream with no graph of its own, for a caller's graph to hold."""

    def close(self) -> None:
        """Give the device's memory back."""


class Peers(Protocol):
    """The ranks that run a split graph together."""

    def exchange(self, operation: str, given: Any) -> Any:
        """One collective, on NumPy's arrays."""

    def communicator(self) -> Any:
        """NCCL's, for a plan to do its own."""


Engines = Mapping[str, Engine]  # one variant's, by component


def unserved(spec: TensorSpec, shape: tuple[int, ...]) -> str | None:
    """The shapes that an input does take, if it does not take this one."""
    least, most = spec.min_shape or spec.shape, spec.max_shape or spec.shape
    if len(shape) == len(least) and all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True)):
        return None
    return str(least) if least == most else f"{least} to {most}"


def relative_l2(found: Tensors, wanted: Tensors) -> float:
    """The error of the worst output, over that output's norm; NaN if either side has one."""
    pairs = [(found[name].cpu().double(), tensor.cpu().double()) for name, tensor in wanted.items()]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-15) for a, b in pairs]).max().item()
