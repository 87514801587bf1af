"""Stable Diffusion 1.x, 2.x and XL, and other pipelines on a conditional UNet."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


class _TextModel(NamedTuple):
    """A stand-in for the `text_model` that CLIPTextModel had in older versions of transformers."""

    final_layer_norm: torch.nn.Module


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    """Make clip_skip work in SD 1 and 2, which look for the text encoder's last norm under `text_model`."""
    encoder = getattr(pipeline, "text_encoder", None)
    norm = None if arguments.get("clip_skip") is None else getattr(encoder, "final_layer_norm", None)
    # SDXL, which has a second encoder, does not use the norm.
    if norm is not None and norm.weight.is_meta and not hasattr(pipeline, "text_encoder_2"):
        raise InputError(
            "clip_skip needs to run the text encoder's last norm separately, which its engine cannot do. "
            "Build with text_encoder left out of --components."
        )
    with nullcontext() if norm is None else replaced(encoder, "text_model", _TextModel(norm)):
        yield arguments


def _exporting(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Make the UNet tell its upsamplers their output size, whatever the size of its input.

    It does so only when the input is not a multiple of 2**num_upsamplers, and a trace freezes that choice.
    """
    return replaced(module, "num_upsamplers", 30) if hasattr(module, "num_upsamplers") else nullcontext()


FAMILY = Family(denoisers=("UNet2DConditionModel",), calling=_calling, exporting=_exporting)
