"""The interface of an engine. Loops, metrics and reports do not know which runtime is behind it."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch

from trtcmp._bundle.signature import Signature, TensorSpec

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
    weights: Tensors  # with --swap-lora, its weight buffers by initializer name, to be written in place

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """Run one call in the fastest way that the engine has, in order with torch's current stream."""

    def enqueue(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """Run one call on torch's current stream with no CUDA graph, so that the caller's can hold it."""

    def close(self) -> None:
        """Give the device's memory back."""


class Peers(Protocol):
    """The ranks that run a split graph together."""

    def exchange(self, operation: str, array: np.ndarray) -> np.ndarray:
        """Take part in one collective, and return what this rank receives."""

    def communicator(self) -> object:
        """Return the NCCL communicator, with which a plan runs its collectives itself."""


Engines = Mapping[str, Engine]  # one variant's, by component


def unserved(spec: TensorSpec, shape: tuple[int, ...]) -> str | None:
    """Return None if an input takes this shape, and otherwise a description of those that it takes."""
    least, most = spec.min_shape or spec.shape, spec.max_shape or spec.shape
    if len(shape) == len(least) and all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True)):
        return None
    return str(least) if least == most else f"{least} to {most}"


def relative_l2(actual: Tensors, expected: Tensors) -> float:
    """Return the largest error among the expected tensors, each over its norm, or NaN if any holds one."""
    pairs = [(actual[name].cpu().double(), tensor.cpu().double()) for name, tensor in expected.items()]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-15) for a, b in pairs]).max().item()
