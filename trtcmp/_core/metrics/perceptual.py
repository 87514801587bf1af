"""Perceptual distances, by trained networks. They run on the CPU, and leave the GPU to the engines."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache

import numpy as np
from PIL import Image
from safetensors import SafetensorError

from trtcmp._util.errors import InputError, install_command

DINOV2_MODEL = "facebook/dinov2-small"
DINOV2_VARIABLE = "TRTCMP_DINOV2"  # a folder to load it from, in place of the Hub
DINOV2_DOWNLOAD = f"hf download {DINOV2_MODEL} config.json model.safetensors"
_DINOV2_SIDE = 224
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_LPIPS_MIN_SIDE = 31  # below it, AlexNet's second pooling has nothing to pool

Distance = Callable[[np.ndarray, np.ndarray], float]  # of two HxWx3 uint8 images


@cache
def _dinov2_model() -> Callable[[np.ndarray], np.ndarray]:
    """Load DINOv2, as a function from a 1x3xHxW batch to its class token."""
    import torch
    from transformers import Dinov2Model
    from transformers.utils import logging

    source = os.environ.get(DINOV2_VARIABLE) or DINOV2_MODEL
    logging.disable_progress_bar()
    try:  # a copy that is here already spares a machine with no network the wait
        model = Dinov2Model.from_pretrained(source, use_safetensors=True, local_files_only=True)
    except OSError:
        model = Dinov2Model.from_pretrained(source, use_safetensors=True)

    def embed(batch: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return model(pixel_values=torch.from_numpy(batch)).pooler_output[0].double().numpy()

    return embed


def dinov2_embedding(image: np.ndarray) -> np.ndarray:
    """Embed a whole HxWx3 uint8 image. The model's own centre crop would hide damage at the edges."""
    resized = Image.fromarray(image).resize((_DINOV2_SIDE, _DINOV2_SIDE), Image.Resampling.BICUBIC)
    normalized = (np.array(resized, np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
    return _dinov2_model()(normalized.transpose(2, 0, 1)[None])


def cosine_distance(first: np.ndarray, second: np.ndarray) -> float:
    return max(1 - float(first @ second / np.linalg.norm(first) / np.linalg.norm(second)), 0.0)


def _dinov2() -> Distance:
    _dinov2_model()
    return lambda reference, candidate: cosine_distance(*map(dinov2_embedding, (reference, candidate)))


def _lpips() -> Distance:
    import lpips
    import torch

    with redirect_stdout(sys.stderr):  # torch announces the download on stdout, which may be JSON
        model = lpips.LPIPS(net="alex", verbose=False)

    def distance(reference: np.ndarray, candidate: np.ndarray) -> float:
        check_size("lpips", *reference.shape[:2])
        pair = torch.from_numpy(np.stack([reference, candidate])).permute(0, 3, 1, 2) / 127.5 - 1
        with torch.inference_mode():
            return float(model(pair[:1], pair[1:]))

    return distance


# name -> its loader, and what to do if that fails
NETWORKS: dict[str, tuple[Callable[[], Distance], Callable[[], str]]] = {
    "dinov2": (
        _dinov2,
        lambda: f"Run `{DINOV2_DOWNLOAD}`, or set {DINOV2_VARIABLE} to a folder that holds it.",
    ),
    "lpips": (_lpips, lambda: f"It needs {install_command('lpips')}, and one download of AlexNet's weights."),
}


@cache
def load(name: str) -> Distance:
    """Load a network by name, or raise an InputError that says how to get it."""
    loader, remedy = NETWORKS[name]
    try:
        return loader()
    # RuntimeError: torchvision for another torch. ValueError: a folder's name taken for a Hub id.
    except (ImportError, OSError, RuntimeError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"the perceptual model {name} cannot be loaded: {cause}. {remedy()}") from None


def why_unavailable(name: str) -> str | None:
    try:
        load(name)
    except InputError as error:
        return str(error)
    return None


def check_size(name: str, height: int, width: int) -> None:
    if name == "lpips" and min(height, width) < _LPIPS_MIN_SIDE:
        raise InputError(
            f"LPIPS needs at least {_LPIPS_MIN_SIDE} pixels a side, but the images are "
            f"{width}x{height}. Use dinov2, or larger images."
        )
