"""The pictures that a request brings, checked and saved as the files that `generate` would take."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageOps

from trtcmp._core.inputs.media import read_image
from trtcmp._leaves.server.refusals import Refusal
from trtcmp._leaves.server.sizes import Size, same_proportions, spelt
from trtcmp._util.errors import InputError

MAX_PIXELS = 4096 * 4096

REFERENCE = "input_reference"  # the field of the image that a video starts from
_FORMATS = ("PNG", "JPEG", "WEBP")


@dataclass(frozen=True)
class Edit:
    """The paths of an edit's files, and the size of its image when that is upright."""

    image: str
    mask: str | None
    size: Size
    mask_is_hole: bool = False  # the request had no mask, and the image's transparent part stands in for one


def save_edit(uploads: Mapping[str, BinaryIO], folder: Path) -> Edit:
    """Save the `image` and the `mask` of a request in `folder`.

    OpenAI repaints a mask's transparent part, or without a mask the image's. A mask that has no such part is
    read as `generate` reads it.
    """
    if "image" not in uploads:
        raise Refusal(400, "image is required.", "image")
    image, mask = folder / "image", folder / "mask"
    size, hole = _save(uploads["image"], image)
    if "mask" in uploads:
        mask_size, hole = _save(uploads["mask"], mask)
        if not same_proportions(mask_size, size):
            raise Refusal(400, f"mask is {spelt(mask_size)}, but must fit the {spelt(size)} image.", "mask")
    if hole:
        hole.save(mask, "PNG", compress_level=1)
    return Edit(str(image), str(mask) if mask.exists() else None, size, bool(hole) and "mask" not in uploads)


def save_reference(upload: BinaryIO, folder: Path) -> Edit:
    """Save the image that a video starts from in `folder`."""
    size, _ = _save(upload, folder / REFERENCE)
    return Edit(str(folder / REFERENCE), None, size)


def _save(upload: BinaryIO, path: Path) -> tuple[Size, Image.Image | None]:
    """Save an upload under its field's name. Return its size, and its transparent part in white, if any."""
    field = path.name
    with path.open("wb") as file:
        shutil.copyfileobj(upload, file)
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            height, width, _ = read_image(path).shape
            return (width, height), _transparent_part(image)
    except Image.DecompressionBombError:
        raise Refusal(413, f"{field} is over the limit of {MAX_PIXELS:,} pixels.", field) from None
    except (InputError, OSError, ValueError, SyntaxError):
        raise Refusal(
            400, f"{field} must be one complete image, in any of: {', '.join(_FORMATS)}.", field
        ) from None


def _transparent_part(image: Image.Image) -> Image.Image | None:
    """Return the image's transparency, unless no pixel is transparent enough for a pipeline to repaint it."""
    if not image.has_transparency_data:
        return None
    transparency = ImageOps.invert(ImageOps.exif_transpose(image).convert("RGBA").getchannel("A"))
    return transparency if any(transparency.histogram()[128:]) else None
