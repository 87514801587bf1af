"""Pieces that several families share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from trtcmp._models.patching import replaced


def end_blocks(denoiser: Any, blocks: str, count: int) -> list[str]:
    """The first and last `count` blocks; fewer in a model so shallow that none would be left."""
    depth = len(getattr(denoiser, blocks, ()))
    count = min(count, (depth - 1) // 2)
    return [f"{blocks}.{index}" for index in range(depth) if not count <= index < depth - count]


def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of the method to `wrapper(original, ...)`."""
    return replaced(owner, method, partial(wrapper, getattr(owner, method)))


@contextmanager
def unrounded_conditions(denoiser: Any, scales: dict[str, float]) -> Iterator[None]:
    """Give `time_text_embed` the named arguments, times their scales, in FP32.

    The denoiser would round them to its own dtype first. In BF16 a guidance of 3500 becomes 3504,
    which turns the fastest sinusoids by four radians, so runtimes that round differently disagree.
    """
    exact: list[torch.Tensor] = []

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = [name for name in scales if kwargs.get(name) is not None]
        exact[:] = [kwargs[name].float() * scales[name] for name in given]
        return original(*args, **kwargs)

    def embed(original: Any, *args: Any) -> Any:
        return original(*exact, *args[len(exact) :])

    with wrapped(denoiser, "forward", forward), wrapped(denoiser.time_text_embed, "forward", embed):
        yield


def rotate_pairs(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """A rotary embedding of neighbouring pairs, in FP32. x is batch x tokens x heads x size."""
    real, imaginary = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    return turned.flatten(3).to(x.dtype)
