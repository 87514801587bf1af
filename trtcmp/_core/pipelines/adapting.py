"""Helpers that several model families share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import cycle
from typing import TypeVar

import torch
from torch.nn import functional

from trtcmp._core.pipelines.call_checks import no_effect
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.protocol import Pipeline

Count = TypeVar("Count", int, torch.Tensor)


def end_blocks(denoiser: torch.nn.Module, blocks: str, count: int) -> list[str]:
    """Name the first and last `count` blocks, or fewer if that would leave no block to quantize."""
    depth = len(getattr(denoiser, blocks, ()))
    count = min(count, (depth - 1) // 2)
    return [f"{blocks}.{index}" for index in range(depth) if not count <= index < depth - count]


@contextmanager
def unrounded_conditions(denoiser: torch.nn.Module, *conditions: torch.Tensor) -> Iterator[None]:
    """Replace the input of the embedder's `time_proj` with these FP32 tensors, one for each call in turn.

    The denoiser would round them to its dtype first. In BF16 a guidance of 3500 becomes 3504,
    which turns the fastest sinusoids by four radians, so runtimes that round differently disagree.
    """
    with ExitStack() as stack:
        for name, module in denoiser.named_modules():
            if name.endswith("_embed.time_proj"):
                inputs = cycle(conditions)
                hook = module.register_forward_pre_hook(lambda *_, inputs=inputs: next(inputs), prepend=True)
                stack.enter_context(hook)
        yield


def unrounded_thousandths(denoiser: torch.nn.Module, arguments: Arguments) -> AbstractContextManager[None]:
    """Apply `unrounded_conditions` to a denoiser that multiplies its timestep and its guidance by 1000."""
    conditions = [arguments[name] for name in ("timestep", "guidance") if arguments.get(name) is not None]
    return unrounded_conditions(denoiser, *(tensor.float() * 1000 for tensor in conditions))


def refusing_unread_guidance(pipeline: Pipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
    """Refuse a guidance scale that a distilled model would ignore. This serves as a family's `calling`."""
    is_embedded = pipeline.transformer.config.guidance_embeds
    if (arguments.get("guidance_scale") or 0) > 1 and not is_embedded:
        cause = "this model is distilled, and has no guidance input"
        raise no_effect("guidance_scale", cause, "Leave it out, or give 1.")
    return nullcontext(arguments)


def rounded_up(count: Count, multiple: int) -> Count:
    """Round a number, or a tensor of numbers, up to a multiple."""
    return (count + multiple - 1) // multiple * multiple


def padded(text: torch.Tensor, mask: torch.Tensor | None, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad a batch of prompts to at least `tokens`, and return it with a mask that hides the padding.

    The padding repeats the prompt, so that it adds no new values to calibration's activation ranges.
    """
    length = text.shape[1]
    mask = text.new_ones(text.shape[:2]) if mask is None else mask
    repeating = torch.arange(max(tokens, length), device=text.device) % length
    return text[:, repeating], functional.pad(mask.long(), (0, len(repeating) - length))
