"""Unconditional UNets, such as google/ddpm-cifar10-32."""

from collections.abc import Iterator
from contextlib import contextmanager

from trtcmp._core.pipelines.call_checks import check_multiple
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.protocol import Pipeline


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    """Apply the height and width through the UNet's config, since these pipelines take no size.

    Only pipelines that denoise pixels are resized, and not those with a VQ-VAE.
    """
    if hasattr(pipeline, "vqvae") or not {"height", "width"} & arguments.keys():
        yield arguments
        return
    factor = 2 ** (len(pipeline.unet.config.block_out_channels) - 1)  # or its skip connections mismatch
    for name in ("height", "width"):
        check_multiple(name, arguments.get(name, 0), factor)
    default = pipeline.unet.config.sample_size
    height, width = (default, default) if isinstance(default, int) else default
    pipeline.unet.register_to_config(
        sample_size=(arguments.pop("height", height), arguments.pop("width", width))
    )
    try:
        yield arguments
    finally:
        pipeline.unet.register_to_config(sample_size=default)


FAMILY = Family(denoisers=("UNet2DModel",), calling=_calling)
