"""PixArt-alpha and PixArt-Sigma."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline

_BINNED_SIZES = (32, 64, 128, 256)


def _calling(pipeline: Pipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
    # The pipelines move a size to the nearest trained one, and refuse a model with no table of those.
    if pipeline.transformer.config.sample_size in _BINNED_SIZES:
        return nullcontext(arguments)
    return nullcontext({"use_resolution_binning": False} | arguments)


def _exporting(module: torch.nn.Module) -> AbstractContextManager[Any]:
    # At the model's own size it reads a stored table of positions, which would bind the graph to that size.
    return replaced(module.pos_embed, "height", 0) if hasattr(module, "pos_embed") else nullcontext()


FAMILY = Family(
    denoisers=("PixArtTransformer2DModel",),
    skip_list=lambda denoiser: ["adaln_single", "caption_projection", "proj_out"],
    small_call={"use_resolution_binning": False},
    calling=_calling,
    exporting=_exporting,
)
