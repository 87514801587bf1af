"""Adding an IP-Adapter, and the encoder of its picture, to a pipeline."""

from math import prod
from typing import Any

import torch
import transformers

from trtcmp._bundle.manifest import Source
from trtcmp._core.errors import InputError
from trtcmp._pipelines.parts import find_parts
from trtcmp._sources.model_files import present, read_header

_LOADERS = {"IPAdapterMixin", "FluxIPAdapterMixin"}


def add_ip_adapter(pipeline: Any, source: Source, dtype: torch.dtype) -> None:
    """A weightless denoiser gets the adapter's modules too, since its pipeline reads them."""
    assert source.ip_adapter is not None
    path, denoiser = present(source.ip_adapter, "--ip-adapter"), find_parts(pipeline)[0].module(pipeline)
    if _LOADERS.isdisjoint(kind.__name__ for kind in type(pipeline).__mro__):
        raise InputError(f"--ip-adapter is for UNets and FLUX.1, and not for a {type(pipeline).__name__}.")
    if source.image_encoder:
        encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(
            present(source.image_encoder, "--image-encoder"), dtype=dtype, use_safetensors=True
        )
        side = encoder.config.image_size  # a safety checker's processor, if there is one, stays
        processor = pipeline.feature_extractor or transformers.CLIPImageProcessorPil(
            size=side, crop_size=side
        )
        pipeline.register_modules(image_encoder=encoder, feature_extractor=processor)
    weightless, before = next(denoiser.parameters()).is_meta, _values(denoiser)
    header, misfit = read_header(path), f"{path} is not an IP-Adapter for this model"
    if any("lora" in key for key in header):
        raise InputError(f"{path} is a FaceID adapter, which needs a face's embedding and not a picture.")
    try:
        pipeline.load_ip_adapter(str(path.parent), subfolder="", weight_name=path.name)
    except Exception as error:  # each kind's converter fails in its own way
        raise InputError(f"{misfit}: {type(error).__name__}: {error!s:.200}") from None
    stored, added = sum(prod(entry["shape"]) for entry in header.values()), _values(denoiser) - before
    if stored != added:
        raise InputError(f"{misfit}: it has {stored:,} values, and the model takes {added:,}.")
    denoiser.eval()
    if weightless:
        torch.nn.Module.to(denoiser, "meta")


def _values(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
