"""Reading a request's body within limits: JSON, or a form whose pictures become files."""

import asyncio
import shutil
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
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

_PICTURES = {"image": "image", "mask": "mask_image"}  # a form's part -> the sampling option
_FORMATS = ("PNG", "JPEG", "WEBP")


async def read_json(request: Request) -> Fields:
    return Fields.read(b"".join([chunk async for chunk in _chunks(request, MAX_JSON_BYTES)]))


async def read_form(request: Request, folder: Path) -> tuple[Fields, dict[str, str]]:
    """An edit's fields, and the paths of its pictures by sampling option."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(400, "An edit must be sent as multipart/form-data, with its image as a file.", "image")
    try:
        form = await MultiPartParser(request.headers, _chunks(request, MAX_FORM_BYTES), max_files=16).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, f"The form cannot be read: {error}") from None
    texts: dict[str, str] = {}
    pictures = {"mask_image": ""}  # without a mask of its own, an edit does not take the bundle's
    try:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")[:80]
            if name in texts or pictures.get(_PICTURES.get(name, "")):
                raise Refusal(400, f"{name} is given more than once. Give one.", name)
            if isinstance(value, str) == (name in _PICTURES):
                raise Refusal(400, f"image and mask must be files, and no other field. Check {name}.", name)
            if isinstance(value, str):
                texts[name] = value
            else:
                pictures[_PICTURES[name]] = await asyncio.to_thread(_saved, value.file, folder / name)
    finally:
        await form.close()
    if "image" not in pictures:
        raise Refusal(400, "image is required.", "image")
    return Fields.read(texts), pictures


async def _chunks(request: Request, most: int) -> AsyncGenerator[bytes, None]:
    too_large = Refusal(413, f"The body is over the limit of {most >> 20} MiB.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    total, stream, deadline = 0, request.stream(), asyncio.get_running_loop().time() + UPLOAD_S
    with suppress(StopAsyncIteration):
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(stream)
            except TimeoutError:
                raise Refusal(408, f"The body did not arrive within {UPLOAD_S} s.") from None
            if (total := total + len(chunk)) > most:
                raise too_large
            yield chunk


def _saved(upload: BinaryIO, path: Path) -> str:
    with path.open("wb") as file:
        shutil.copyfileobj(upload, file)
    with _as_refusal(path), Image.open(path, formats=_FORMATS) as picture:
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        read_image(path)
        if path.name == "mask" and picture.has_transparency_data:
            alpha = ImageOps.exif_transpose(picture).convert("RGBA").getchannel("A")
            if alpha.getextrema() != (255, 255):  # to OpenAI the hole is repainted, whatever is around it
                ImageOps.invert(alpha).save(path, "PNG", compress_level=1)
    return str(path)


@contextmanager
def _as_refusal(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise Refusal(413, f"{path.name} is over the limit of {MAX_PIXELS:,} pixels.", path.name) from None
    except (InputError, OSError, ValueError, SyntaxError):
        wanted = ", ".join(_FORMATS)
        raise Refusal(
            400, f"{path.name} must be one whole picture, in any of: {wanted}.", path.name
        ) from None
