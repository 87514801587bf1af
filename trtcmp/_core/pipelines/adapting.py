"""Pieces that several families share."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch.nn import functional

from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


def end_blocks(denoiser: Any, blocks: str, count: int) -> list[str]:
    """The first and last `count` blocks; fewer in a model so shallow that none would be left."""
    depth = len(getattr(denoiser, blocks, ()))
    count = min(count, (depth - 1) // 2)
    return [f"{blocks}.{index}" for index in range(depth) if not count <= index < depth - count]


@contextmanager
def unrounded_conditions(denoiser: Any, *conditions: torch.Tensor) -> Iterator[None]:
    """Give the embedder's `time_proj` these FP32 tensors in turn.

    The denoiser would round them to its own dtype first. In BF16 a guidance of 3500 becomes 3504,
    which turns the fastest sinusoids by four radians, so runtimes that round differently disagree.
    """

    def exact(waiting: Iterator[torch.Tensor], *_: Any) -> torch.Tensor:
        return next(waiting)

    with ExitStack() as stack:
        for name, module in denoiser.named_modules():
            if name.endswith("_embed.time_proj"):
                hook = partial(exact, cycle(conditions))
                stack.enter_context(module.register_forward_pre_hook(hook, prepend=True))
        yield


def unrounded_thousandths(denoiser: Any, arguments: Arguments) -> Any:
    """For a denoiser that multiplies its timestep and its guidance by 1000."""
    given = [arguments[name] for name in ("timestep", "guidance") if arguments.get(name) is not None]
    return unrounded_conditions(denoiser, *(tensor.float() * 1000 for tensor in given))


def refuse_unread_negative(pipeline: Pipeline, arguments: Arguments) -> None:
    """For a model whose guidance is distilled into it."""
    option = inspect.signature(pipeline.__call__).parameters.get("true_cfg_scale")
    if option and "negative_prompt" in arguments and arguments.get("true_cfg_scale", option.default) <= 1:
        raise InputError(
            f"A negative prompt would have no effect: {type(pipeline).__name__} reads one only under true "
            "guidance. Leave it out, or add --pipeline-arg true_cfg_scale=4."
        )


def rounded_up(count: Any, multiple: int) -> Any:
    """Of a number, or of a tensor of them."""
    return (count + multiple - 1) // multiple * multiple


def padded(text: torch.Tensor, mask: torch.Tensor | None, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The padding is masked out. It repeats the prompt, so that calibration sees no ranges of its making."""
    length = text.shape[1]
    mask = text.new_ones(text.shape[:2]) if mask is None else mask
    repeating = torch.arange(max(tokens, length), device=text.device) % length
    return text[:, repeating], functional.pad(mask.long(), (0, len(repeating) - length))
