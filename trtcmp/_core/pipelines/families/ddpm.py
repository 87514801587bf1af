"""Unconditional UNets, such as google/ddpm-cifar10-32."""

from collections.abc import Iterator
from contextlib import contextmanager

from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


@contextmanager
def _calling(pipeline: Pipeline, arguments: Arguments) -> Iterator[Arguments]:
    # These pipelines take no size. Those that denoise pixels read it from the UNet's config.
    if hasattr(pipeline, "vqvae") or not {"height", "width"} & arguments.keys():
        yield arguments
        return
    factor = 2 ** (len(pipeline.unet.config.block_out_channels) - 1)  # or its skip connections do not fit
    for name in ("height", "width"):
        if arguments.get(name, 0) % factor:
            raise InputError(f"--{name} is {arguments[name]}, but must be a multiple of {factor}.")
    own = pipeline.unet.config.sample_size
    height, width = (own, own) if isinstance(own, int) else own
    pipeline.unet.register_to_config(
        sample_size=(arguments.pop("height", height), arguments.pop("width", width))
    )
    try:
        yield arguments
    finally:
        pipeline.unet.register_to_config(sample_size=own)


FAMILY = Family(denoisers=("UNet2DModel",), calling=_calling)
