"""The files among the sampling options, as a pipeline's arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file

from trtcmp._errors import InputError
from trtcmp._media import read_image
from trtcmp._models.family import Arguments
from trtcmp._models.parts import find_parts
from trtcmp._sampling import Sample, Sampling


def file_arguments(
    pipeline: Any, accepted: Sequence[str], sampling: Sampling, batch: Sequence[Sample], arguments: Arguments
) -> Arguments:
    """`arguments` with the images and starting latents that `sampling` names."""
    arguments, files = dict(arguments), sampling.files()
    if path := files.pop("latents", None):
        rows = _read_latents(path)
        denoiser = find_parts(pipeline)[0].module(pipeline)
        latents = torch.stack([rows[sample.index % len(rows)] for sample in batch])
        arguments["latents"] = latents.to(pipeline._execution_device, denoiser.dtype)
    for name, path in files.items():
        image = Image.fromarray(read_image(path))
        image = image.resize((sampling.width or image.width, sampling.height or image.height))
        if name == "control_image" and name not in accepted and hasattr(pipeline, "controlnet"):
            name = "image"  # what text-to-image ControlNet pipelines call it
        arguments[name] = [image] * len(batch)
    if files and "height" not in accepted:  # such a pipeline takes its size from the image
        arguments = {name: value for name, value in arguments.items() if name not in ("height", "width")}
    return arguments


def _read_latents(path: Path) -> torch.Tensor:
    """One row for each sample."""
    try:
        if path.suffix.lower() == ".npy":
            tensors = [torch.from_numpy(np.load(path, allow_pickle=False))]
        else:
            tensors = list(load_file(path).values())
    except (ValueError, EOFError, TypeError, SafetensorError) as error:
        raise InputError(
            f"--latents: {path} is not a .npy or .safetensors file of numbers: {error}"
        ) from None
    if len(tensors) != 1 or tensors[0].ndim < 3 or not len(tensors[0]) or not tensors[0].isfinite().all():
        raise InputError(f"--latents: {path} must hold one finite tensor with a row for each sample.")
    return tensors[0]
