"""A request's fields, checked against what the engines serve before it joins the queue."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from trtcmp._core.records import Record
from trtcmp._inputs.prompt_fields import MAX_PROMPT_CHARACTERS
from trtcmp._inputs.sampling import MAX_SEED, Sample, Sampling
from trtcmp._runner.spec import Spec, with_options
from trtcmp._serve.errors import Refusal
from trtcmp._serve.loras import Chosen, choose_lora

MAX_IMAGES = 10
MAX_STEPS = 1000

Size = tuple[int, int]  # width and height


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
    spec: Spec, lora_dir: Path | None, fields: Fields, pictures: Mapping[str, str]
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


def default_size(spec: Spec) -> Size:
    served = spec.bundle.manifest.served
    return spec.sampling.width or served["width"][0], spec.sampling.height or served["height"][0]


def served_sizes(spec: Spec) -> str:
    served = spec.bundle.manifest.served
    least, most = (f"{served['width'][end]}x{served['height'][end]}" for end in (0, 1))
    return least if least == most else f"{least} to {most}"


def _check(spec: Spec, fields: Fields, *, edit: bool) -> None:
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


def _size(spec: Spec, given: str | None) -> Size | None:
    if given in (None, "auto"):
        return None
    if found := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", given):
        width, height = map(int, found.groups())
        served = spec.bundle.manifest.served
        if all(served[name][0] <= n <= served[name][1] for name, n in (("width", width), ("height", height))):
            return width, height
    raise Refusal(400, f"size is {given!r:.80}, but the engines serve {served_sizes(spec)}.", "size")
