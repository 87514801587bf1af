"""Reading a request's body within limits: JSON, or a form with files."""

import asyncio
import base64
import io
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from pydantic import JsonValue
from pydantic_core import from_json
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from trtcmp._leaves.server.fields import ImageFields, VideoFields
from trtcmp._leaves.server.pictures import REFERENCE, Edit, save_edit, save_reference
from trtcmp._leaves.server.refusals import Refusal

MAX_JSON_BYTES = 2**20
MAX_EDIT_BYTES = 32 * 2**20
UPLOAD_S = 60  # a body that stalls holds a place in the queue, and would hold up a shutdown

_REFERENCE_URL = "image_reference"  # vLLM-Omni's name for a video's first frame as a URL
_LIST_FIELDS = ("lora", "lora_scale")
# OpenAI's clients put a list in a form as repeats of NAME[], and an object's keys in brackets.
_FORM_KEYS = {
    "lora[name]": "lora",
    "lora[scale]": "lora_scale",
    "lora[][name]": "lora[]",
    "lora[][scale]": "lora_scale[]",
    f"{REFERENCE}[image_url]": _REFERENCE_URL,
}

_Values = dict[str, JsonValue]
_Files = dict[str, BinaryIO]


async def read_generation(request: Request) -> ImageFields:
    """Read and validate the fields of a generation."""
    return ImageFields.read(await _read_json(request, MAX_JSON_BYTES))


async def read_edit(request: Request, folder: Path) -> tuple[ImageFields, Edit]:
    """Read and validate the fields of an edit, and save its pictures in `folder`."""
    async with _read_body(request, ("image", "mask")) as (values, files):
        if not _is_form(request):
            values, files = _split_json(values)
        fields = ImageFields.read(values, from_form=_is_form(request))
        return fields, await asyncio.to_thread(save_edit, files, folder)


async def read_video(request: Request, folder: Path) -> tuple[VideoFields, Edit | None]:
    """Read and validate the fields of a video. If it is to start from an image, save that in `folder`."""
    async with _read_body(request, (REFERENCE,)) as (values, files):
        images = list(files.values())
        for name in (REFERENCE, _REFERENCE_URL):
            if (url := values.pop(name, None)) is not None:
                url = _list_or_text(url) if isinstance(url, str) else url
                images.append(_decoded({"image_url": url} if isinstance(url, str) else url, name))
        if len(images) > 1:
            raise Refusal(400, f"Give only one of {REFERENCE} and {_REFERENCE_URL}.", REFERENCE)
        fields = VideoFields.read(values, from_form=_is_form(request))
        return fields, await asyncio.to_thread(save_reference, images[0], folder) if images else None


def _is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def _read_body(request: Request, file_fields: Sequence[str]) -> AsyncIterator[tuple[_Values, _Files]]:
    """Yield the values of a body that may hold pictures. A form's files are open for the block."""
    if not _is_form(request):
        yield await _read_json(request, MAX_EDIT_BYTES), {}
        return
    try:
        chunks = _chunks(request, MAX_EDIT_BYTES)
        form = await MultiPartParser(
            request.headers, chunks, max_files=17, max_part_size=MAX_EDIT_BYTES
        ).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, f"The form cannot be read: {error}") from None
    try:
        yield _split_form(form, file_fields)
    finally:
        await form.close()


async def _read_json(request: Request, max_bytes: int) -> _Values:
    try:
        values = from_json(b"".join([chunk async for chunk in _chunks(request, max_bytes)]))
    except ValueError as error:
        raise Refusal(400, f"The body must be a JSON object: {error}.") from None
    if not isinstance(values, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return values


def _split_form(form: FormData, file_fields: Sequence[str]) -> tuple[_Values, _Files]:
    """Separate a form's text from its files."""
    values: _Values = {}
    files: _Files = {}
    for form_key, value in form.multi_items():
        key = _FORM_KEYS.get(form_key, form_key)
        name = key.removesuffix("[]")[:80]
        if value == "" and name != "negative_prompt":  # a form has no other way to write null
            continue
        if isinstance(value, str) == (name in file_fields):
            rule = f"{' and '.join(file_fields)} must be {'files' if file_fields[1:] else 'a file'}"
            raise Refusal(400, f"{rule}, and no other field. Check {name}.", name)
        if name in (*values, *files) and name not in _LIST_FIELDS:
            raise Refusal(400, f"{name} is given more than once. Give one.", name)
        if not isinstance(value, str):
            files[name] = value.file
        elif name in _LIST_FIELDS and (name in values or key != name):
            earlier = values.get(name, [])
            values[name] = [*(earlier if isinstance(earlier, list) else [earlier]), value]
        else:
            values[name] = _list_or_text(value) if name in _LIST_FIELDS else value
    return values, files


def _list_or_text(text: str) -> JsonValue:
    """Read a form's value as JSON if it is a list or an object, which is how curl's users send those."""
    try:
        return from_json(text) if text.startswith(("[", "{")) else text
    except ValueError:
        return text


def _split_json(values: _Values) -> tuple[_Values, _Files]:
    """Separate the fields of an edit in JSON from its `images` and its `mask`."""
    images, mask = values.pop("images", None), values.pop("mask", None)
    if images is None:
        raise Refusal(400, "image is required, as a file in a form, or in JSON as one of images.", "image")
    if not isinstance(images, list) or len(images) != 1:
        raise Refusal(400, "images must be a list of one image.", "images")
    masks = {} if mask is None else {"mask": _decoded(mask, "mask")}
    return values, {"image": _decoded(images[0], "images")} | masks


def _decoded(reference: JsonValue, field: str) -> BinaryIO:
    """Decode an image that is given as a data URL. Any other URL is refused, and never fetched."""
    url = reference.get("image_url") if isinstance(reference, dict) else None
    if isinstance(url, str) and (start := re.match(r"data:[^,]*;base64,", url)):
        with suppress(ValueError):
            return io.BytesIO(base64.b64decode(url[start.end() :]))
    rule = "must have an image_url that is a data URL in base64: the server fetches and stores no files"
    raise Refusal(400, f"{field} {rule}.", field)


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
