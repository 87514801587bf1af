"""Cosmos. Its pipelines need the cosmos_guardrail package, and their licence forbids running without it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline


class _Transforms:
    """A stand-in for the little that Cosmos uses of torchvision.transforms."""

    class InterpolationMode:
        NEAREST = "nearest"

    class functional:
        @staticmethod
        def resize(mask: torch.Tensor, size: Sequence[int], interpolation: str) -> torch.Tensor:
            return torch.nn.functional.interpolate(mask, size, mode=interpolation)


def _without_torchvision() -> AbstractContextManager[None]:
    """Let the denoiser run where torchvision is not installed. It needs that package for only one resize."""
    from diffusers.models.transformers import transformer_cosmos

    return replaced(transformer_cosmos, "transforms", _Transforms)


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    with _without_torchvision():
        yield arguments


def _inverse_haar(bands: torch.Tensor, rescale: bool) -> torch.Tensor:
    """Invert one level of the Haar wavelet transform with sums and differences.

    The VAE uses transposed convolutions for this, with kernels that it computes as it runs.
    """
    for axis in (4, 3, 2):  # the channels hold eight bands, and neighbouring bands differ along the width
        low, high = bands.unflatten(1, (2 ** (axis - 2), 2, -1)).unbind(2)
        low, high = low.flatten(1, 2), high.flatten(1, 2)
        bands = torch.stack([low + high, low - high], dim=axis + 1).flatten(axis, axis + 1)
    return bands if rescale else bands / 8**0.5


def _exporting(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Give the VAE's decoder an inverse wavelet transform that can be exported."""
    unpatcher = getattr(getattr(module, "decoder", None), "unpatch_embed", None)
    return nullcontext() if unpatcher is None else replaced(unpatcher, "_idwt", _inverse_haar)


FAMILY = Family(
    denoisers=("CosmosTransformer3DModel",),
    skip_list=lambda denoiser: ["patch_embed", "crossattn_proj", "img_context_proj", "proj_out"],
    dtype="bfloat16",
    calling=_calling,
    running=lambda denoiser, arguments: _without_torchvision(),
    exporting=_exporting,
)
