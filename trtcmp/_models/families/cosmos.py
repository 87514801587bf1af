"""Cosmos. Its pipelines need the cosmos_guardrail package, and their licence forbids running without it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from trtcmp._models.family import Arguments, Family
from trtcmp._models.patching import replaced


def _resize(mask: torch.Tensor, size: Sequence[int], interpolation: str) -> torch.Tensor:
    return functional.interpolate(mask, size, mode=interpolation)


def _without_torchvision() -> AbstractContextManager[None]:
    """The denoiser uses torchvision for one resize, and fails at its first call if that is not installed."""
    from diffusers.models.transformers import transformer_cosmos

    modes = SimpleNamespace(NEAREST="nearest")
    transforms = SimpleNamespace(functional=SimpleNamespace(resize=_resize), InterpolationMode=modes)
    return replaced(transformer_cosmos, "transforms", transforms)


@contextmanager
def _calling(pipeline: Any, arguments: Arguments) -> Iterator[Arguments]:
    with _without_torchvision():
        yield arguments


FAMILY = Family(
    denoisers=("CosmosTransformer3DModel",),
    skip_list=lambda denoiser: ["patch_embed", "crossattn_proj", "img_context_proj", "proj_out"],
    dtype="bfloat16",
    calling=_calling,
    exporting=lambda module: _without_torchvision(),
)
