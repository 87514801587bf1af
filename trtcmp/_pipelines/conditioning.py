"""The images among the sampling options, as a pipeline's arguments."""

import inspect
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError
from trtcmp._inputs.media import read_image
from trtcmp._inputs.sampling import Sample, Sampling, flag
from trtcmp._pipelines.family import Arguments, family_of, has_own_sampler


def file_arguments(
    pipeline: Any, accepted: Sequence[str], sampling: Sampling, batch: Sequence[Sample], arguments: Arguments
) -> Arguments:
    """`arguments` with the images that `sampling` names, all of one size but for an IP-Adapter's."""
    images = _read_images(sampling)
    if style := images.pop("ip_adapter_image", None):  # which serves the whole batch
        arguments = arguments | {"ip_adapter_image": style}
    if not images:
        return arguments
    first = next(iter(images.values()))
    size = (sampling.width or first.width, sampling.height or first.height)
    if "height" not in accepted:  # such a pipeline takes its size from the image, and rounds it down unasked
        arguments = {name: value for name, value in arguments.items() if name not in ("height", "width")}
        factor = getattr(pipeline, "vae_scale_factor", 1)
        for name in ("height", "width"):
            if (value := getattr(sampling, name) or 0) % factor:
                raise InputError(f"{flag(name)} is {value}, but must be a multiple of {factor}.")
    stock = not has_own_sampler(pipeline)  # a user's function always gets lists, at the size
    if not (stock and {"num_frames", "height"} <= {*accepted}):  # a video's pipeline scales its first frame
        images = {name: image.resize(size) for name, image in images.items()}
    given: Arguments = dict(images)
    if controls := [given.pop(name) for name in images if name.startswith("control_image")]:
        given[control_argument(pipeline, accepted)] = controls if len(controls) > 1 else controls[0]
    bare = given if stock and len(batch) == 1 else shared_pictures(pipeline)  # many pipelines take no list
    return arguments | {name: each if name in bare else [each] * len(batch) for name, each in given.items()}


def control_argument(pipeline: Any, accepted: Container[str]) -> str:
    """Text-to-image ControlNet pipelines call it `image`."""
    return "image" if "control_image" not in accepted and hasattr(pipeline, "controlnet") else "control_image"


def controlnets(pipeline: Any) -> int:
    own = getattr(pipeline, "controlnet", None)
    return 0 if own is None else len(getattr(own, "nets", [own]))


def shared_pictures(pipeline: Any) -> tuple[str, ...]:
    """The arguments that serve every output of a call. A list there is not one picture for each."""
    if controlnets(pipeline) > 1:  # one for each of them
        return (control_argument(pipeline, inspect.signature(pipeline.__call__).parameters),)
    return ("image",) if family_of(pipeline).one_picture else ()


def check_images(sampling: Sampling) -> None:
    mask = _read_images(sampling).get("mask_image")
    if mask is not None and np.asarray(mask).max() < 128:
        warn(f"The mask {sampling.mask_image} selects nothing: white or transparent is what gets repainted.")


def read_mask(path: Path) -> Image.Image:
    """White where the picture is repainted.

    A file with transparency is either white strokes on an empty layer, where the strokes are the
    mask, or a picture with a part erased, where the hole is.
    """
    shown = Image.fromarray(read_image(path)).convert("L")  # over white; this also refuses a bad file
    with Image.open(path) as file:
        if not file.has_transparency_data:
            return shown
        alpha = ImageOps.exif_transpose(file).convert("RGBA").getchannel("A")
    if np.asarray(alpha).min() == 255:
        return shown
    strokes = np.asarray(shown).min() >= 250 and np.asarray(alpha).any()
    return alpha if strokes else ImageOps.invert(alpha)


def _read_images(sampling: Sampling) -> dict[str, Image.Image]:
    return {
        name: read_mask(path) if name == "mask_image" else Image.fromarray(read_image(path))
        for name, path in sampling.files().items()
        if name != "latents"
    }
