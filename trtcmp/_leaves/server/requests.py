"""Checking a request's fields against what the engines serve, and the refusals that its client can get."""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from trtcmp._config.sampling import MAX_SEED, Sample, Sampling
from trtcmp._core.inputs.prompt_fields import MAX_PROMPT_CHARACTERS
from trtcmp._runtime.config import RunConfig, with_options
from trtcmp._util.errors import some
from trtcmp._util.records import Record

BROKEN = "The engines no longer work, so the server is about to exit. Its log has the cause."

_SUFFIX = ".safetensors"

MAX_IMAGES = 10
MAX_STEPS = 1000

Size = tuple[int, int]  # width and height


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        """In the shape of OpenAI's errors."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Chosen:
    path: Path
    version: tuple[int, ...]  # so that a file which is replaced is read again
    scale: float


def offered(folder: Path | None) -> dict[str, Path]:
    """Its safetensors files, and its folders as PEFT and diffusers save them. Listed anew each time."""
    paths = sorted(folder.glob("[!.]*")) if folder else []
    named = [path for path in paths if path.name.isprintable()]
    return {
        path.name.removesuffix(_SUFFIX): path for path in named if path.suffix == _SUFFIX or path.is_dir()
    }


def choose_lora(folder: Path | None, name: str, scale: float | None) -> Chosen:
    known = offered(folder)
    if path := known.get(name) or known.get(name.removesuffix(_SUFFIX)):
        with suppress(OSError):  # it was removed just now
            files = (path, *sorted(path.rglob("*")))
            version = tuple(file.stat().st_ctime_ns for file in files)
            return Chosen(path, version, 1.0 if scale is None else scale)
    allowed = f"must be one of: {some(list(known), 20)}" if known else "this server has no adapters"
    raise Refusal(400, f"lora is {name!r:.80}, but {allowed}.", "lora")


class Fields(Record):
    """OpenAI's, with the values that can be honoured, and then ours. Null is the same as leaving one out."""

    prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS)
    model: str | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_IMAGES)
    size: str | None = None
    response_format: Literal["b64_json"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: int | None = Field(default=None, ge=0, le=100)
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    moderation: Literal["auto"] | None = None
    stream: bool | None = None
    user: str | None = None

    seed: int | None = Field(default=None, ge=0, le=MAX_SEED - MAX_IMAGES)
    num_inference_steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    guidance_scale: float | None = Field(default=None, ge=0, le=100)
    negative_prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS)
    strength: float | None = Field(default=None, gt=0, le=1)
    lora: str | None = None
    lora_scale: float | None = Field(default=None, ge=-10, le=10)

    @classmethod
    def read(cls, given: bytes | Mapping[str, str]) -> Self:
        """From JSON, whose types count, or from a form, which has only text."""
        try:
            if isinstance(given, bytes):
                return cls.model_validate_json(given, strict=True)
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
        if not problem["loc"]:
            raise Refusal(400, f"The body must be a JSON object. {problem['msg']}.")
        name = str(problem["loc"][0])[:80]
        if problem["type"] == "extra_forbidden":
            raise Refusal(400, f"Unknown field {name!r}. The fields are {', '.join(cls.model_fields)}.", name)
        raise Refusal(400, f"{name} is {problem['input']!r:.80}. {problem['msg']}.", name)


@dataclass(frozen=True)
class Settings:
    """What the images of one batch have in common."""

    sampling: Sampling
    size: Size | None  # if the request named one
    negative: bool  # to some pipelines no negative prompt is not an empty one, and a batch has all or none
    lora: Chosen | None = None


def read_order(
    spec: RunConfig, lora_dir: Path | None, fields: Fields, pictures: Mapping[str, str]
) -> tuple[Settings, list[Sample]]:
    """The samples are those of `generate`. `pictures` has the paths of an edit's, by sampling option."""
    _check(spec, fields, edit=bool(pictures))
    size = _size(spec, fields.size)
    options = fields.model_dump(include={"num_inference_steps", "guidance_scale"}) | dict(pictures)
    if size and size != default_size(spec):  # which a pipeline that takes no size serves too
        options["width"], options["height"] = size
    if fields.strength is not None:
        options["pipeline_args"] = {"strength": fields.strength}
    sampling = with_options(spec.bundle, spec.sampling, options)
    seed = secrets.randbelow(MAX_SEED - MAX_IMAGES) if fields.seed is None else fields.seed
    samples = [
        Sample(i, seed + i, fields.prompt or None, fields.negative_prompt) for i in range(fields.n or 1)
    ]
    lora = None if fields.lora is None else choose_lora(lora_dir, fields.lora, fields.lora_scale)
    return Settings(sampling, size, sampling.negative_for(samples[0]) is not None, lora), samples


def default_size(spec: RunConfig) -> Size:
    served = spec.bundle.manifest.served
    return spec.sampling.width or served["width"][0], spec.sampling.height or served["height"][0]


def served_sizes(spec: RunConfig) -> str:
    served = spec.bundle.manifest.served
    least, most = (f"{served['width'][end]}x{served['height'][end]}" for end in (0, 1))
    return least if least == most else f"{least} to {most}"


def _check(spec: RunConfig, fields: Fields, *, edit: bool) -> None:
    prompted = spec.bundle.manifest.prompted
    faults = {
        "model": fields.model not in (None, spec.name) and f"must be {spec.name!r}, or be left out",
        "prompt": bool(fields.prompt) != prompted
        and ("is required" if prompted else "must be empty, since this model takes none"),
        "lora_scale": fields.lora_scale is not None and fields.lora is None and "needs lora",
        "stream": fields.stream and "must be false",
        "strength": fields.strength is not None and not edit and "is only for edits",
        "output_compression": fields.output_compression not in (None, 100)
        and fields.output_format in (None, "png")
        and "is only for jpeg and webp",
    }
    for name, fault in faults.items():
        if fault:
            raise Refusal(400, f"{name} {fault}.", name)


def _size(spec: RunConfig, given: str | None) -> Size | None:
    if given in (None, "auto"):
        return None
    if found := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", given):
        width, height = map(int, found.groups())
        served = spec.bundle.manifest.served
        if all(served[name][0] <= n <= served[name][1] for name, n in (("width", width), ("height", height))):
            return width, height
    raise Refusal(400, f"size is {given!r:.80}, but the engines serve {served_sizes(spec)}.", "size")
