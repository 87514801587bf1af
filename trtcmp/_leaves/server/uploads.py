"""Reading a request's body within limits: JSON, or a form whose images become files."""

import asyncio
import shutil
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from PIL import Image, ImageOps
from starlette.formparsers import MultiPartException, MultiPartParser

from trtcmp._core.inputs.media import read_image
from trtcmp._leaves.server.requests import Fields, Refusal
from trtcmp._util.errors import InputError

MAX_JSON_BYTES = 2**20
MAX_FORM_BYTES = 32 * 2**20
MAX_PIXELS = 4096 * 4096
UPLOAD_S = 60  # a body that stalls holds a place in the queue, and would hold up a shutdown

_FILE_OPTIONS = {"image": "image", "mask": "mask_image"}  # the sampling option of each file in a form
_FORMATS = ("PNG", "JPEG", "WEBP")


async def read_json(request: Request) -> Fields:
    """Read and validate the fields of a generation."""
    return Fields.read(b"".join([chunk async for chunk in _chunks(request, MAX_JSON_BYTES)]))


async def read_form(request: Request, folder: Path) -> tuple[Fields, dict[str, str]]:
    """Save an edit's images in `folder`. Return its fields, and the images' paths by sampling option."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(400, "An edit must be sent as multipart/form-data, with its image as a file.", "image")
    try:
        form = await MultiPartParser(request.headers, _chunks(request, MAX_FORM_BYTES), max_files=16).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, f"The form cannot be read: {error}") from None
    texts: dict[str, str] = {}
    paths = {"mask_image": ""}  # without a mask of its own, an edit does not take the bundle's
    try:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")[:80]
            if name in texts or paths.get(_FILE_OPTIONS.get(name, "")):
                raise Refusal(400, f"{name} is given more than once. Give one.", name)
            if isinstance(value, str) == (name in _FILE_OPTIONS):
                raise Refusal(400, f"image and mask must be files, and no other field. Check {name}.", name)
            if isinstance(value, str):
                texts[name] = value
            else:
                paths[_FILE_OPTIONS[name]] = await asyncio.to_thread(_save_image, value.file, folder, name)
    finally:
        await form.close()
    if "image" not in paths:
        raise Refusal(400, "image is required.", "image")
    return Fields.read(texts), paths


async def _chunks(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """Yield the body as it arrives, and refuse it once it is too large or too slow."""
    too_large = Refusal(
        413, f"The body is over the limit of {max_bytes >> 20} MiB.", code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    total_bytes, stream, deadline = 0, request.stream(), asyncio.get_running_loop().time() + UPLOAD_S
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(stream)
        except StopAsyncIteration:
            return
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {UPLOAD_S} s.") from None
        if (total_bytes := total_bytes + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


def _save_image(upload: BinaryIO, folder: Path, field: str) -> str:
    """Save an uploaded image, check that it can be read, and return its path."""
    with (path := folder / field).open("wb") as file:
        shutil.copyfileobj(upload, file)
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            read_image(path)
            if field == "mask" and image.has_transparency_data:
                alpha = ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")
                if alpha.getextrema() != (255, 255):  # OpenAI repaints the transparent area, and nothing else
                    ImageOps.invert(alpha).save(path, "PNG", compress_level=1)
    except Image.DecompressionBombError:
        raise Refusal(413, f"{field} is over the limit of {MAX_PIXELS:,} pixels.", field) from None
    except (InputError, OSError, ValueError, SyntaxError):
        raise Refusal(
            400, f"{field} must be one complete image, in any of: {', '.join(_FORMATS)}.", field
        ) from None
    return str(path)
