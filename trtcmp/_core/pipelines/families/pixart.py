"""PixArt-alpha and PixArt-Sigma."""

from contextlib import AbstractContextManager, nullcontext

import torch

from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline

_BINNED_SIZES = (32, 64, 128, 256)  # the sample sizes for which diffusers has a table of trained resolutions


def _calling(pipeline: Pipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
    """Turn resolution binning off for a model that has no table of resolutions, which it would refuse.

    Binning moves the requested size to the nearest one that the model was trained on.
    """
    if pipeline.transformer.config.sample_size in _BINNED_SIZES:
        return nullcontext(arguments)
    return nullcontext({"use_resolution_binning": False} | arguments)


def _exporting(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Make the denoiser compute its position embeddings at every size.

    At its native size it would read a stored table, which would bind the graph to that size.
    """
    return replaced(module.pos_embed, "height", 0) if hasattr(module, "pos_embed") else nullcontext()


FAMILY = Family(
    denoisers=("PixArtTransformer2DModel",),
    skip_list=lambda denoiser: ["adaln_single", "caption_projection", "proj_out"],
    small_call={"use_resolution_binning": False},
    calling=_calling,
    exporting=_exporting,
)
