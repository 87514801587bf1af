"""Stable Diffusion 1.x, 2.x and XL, and other pipelines on a conditional UNet."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


class _TextModel(NamedTuple):
    final_layer_norm: torch.nn.Module | None


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    # For clip_skip, SD 1 and 2 look for the last norm under text_model, which CLIPTextModel no longer has.
    norm = getattr(encoder := getattr(pipeline, "text_encoder", None), "final_layer_norm", None)
    skips = norm is not None and arguments.get("clip_skip") is not None
    # SDXL, which has a second encoder, does not use the norm.
    if skips and norm is not None and norm.weight.is_meta and not hasattr(pipeline, "text_encoder_2"):
        raise InputError(
            "clip_skip needs the text encoder's last norm apart from the rest, which its engine cannot give. "
            "Build with text_encoder left out of --components."
        )
    with replaced(encoder, "text_model", _TextModel(norm)) if skips else nullcontext():
        yield arguments


def _exporting(module: torch.nn.Module) -> AbstractContextManager[Any]:
    # The UNet tells its upsamplers their output size only when the input is no multiple of
    # 2**num_upsamplers, and a trace freezes that choice. This makes it tell them at every size.
    return replaced(module, "num_upsamplers", 30) if hasattr(module, "num_upsamplers") else nullcontext()


FAMILY = Family(denoisers=("UNet2DConditionModel",), calling=_calling, exporting=_exporting)
