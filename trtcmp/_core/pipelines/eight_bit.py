"""Rounding pictures to 8 bits where they were decoded, so that a quarter as many bytes leave the GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from PIL import Image

from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.protocol import Pipeline

_NOT_FINITE = "trtcmp_not_finite"  # in the `info` of a picture that held NaN or infinity


def picture_processors(pipeline: Pipeline) -> list[object]:
    """Return the objects with which a pipeline of diffusers makes PIL images of what it has decoded."""
    from diffusers.image_processor import VaeImageProcessor

    processors = (getattr(pipeline, name, None) for name in ("image_processor", "video_processor"))
    return [p for p in processors if getattr(type(p), "postprocess", None) is VaeImageProcessor.postprocess]


@contextmanager
def rounding_on_device(pipeline: Pipeline) -> Iterator[None]:
    """Have the pipeline's PIL images made from 8-bit tensors. Their bytes are those that diffusers gives."""
    with ExitStack() as stack:
        for processor in picture_processors(pipeline):
            stack.enter_context(wrapped(processor, "postprocess", _postprocess))
        yield


def _postprocess(
    original: Callable[..., torch.Tensor],
    image: torch.Tensor,
    output_type: str = "pil",
    *args: object,
    **kwargs: object,
) -> object:
    if output_type != "pil":
        return original(image, output_type, *args, **kwargs)
    values = original(image, "pt", *args, **kwargs).permute(0, 2, 3, 1)
    # One picture at a time, since a whole video in FP32 would take much of the GPU's memory.
    levels = torch.stack([(one.float().clamp(0, 1) * 255).round().to(torch.uint8) for one in values])
    finite = values.isfinite().all(dim=(1, 2, 3)).tolist()
    pictures = [Image.fromarray(pixels) for pixels in levels.squeeze(3).contiguous().cpu().numpy()]
    for picture, is_finite in zip(pictures, finite, strict=True):
        if not is_finite:
            picture.info[_NOT_FINITE] = True
    return pictures


def frames_of(output: Image.Image | list[Image.Image]) -> np.ndarray:
    """Return a PIL image as HxWxC, or a list of them as FxHxWxC. It is all NaN if one was not finite."""
    pictures = output if isinstance(output, list) else [output]
    frames = np.stack([np.atleast_3d(np.asarray(picture)) for picture in pictures])
    if any(_NOT_FINITE in picture.info for picture in pictures):
        frames = np.broadcast_to(np.float32("nan"), frames.shape)
    return frames if isinstance(output, list) else frames[0]
