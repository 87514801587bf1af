"""Checking a request's fields against what the engines serve, and the refusals that its client can get.

The server words every refusal itself. Messages from the layers below are written for its owner, with flags,
commands and paths, so they go to the log and never to a client.
"""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, JsonValue, ValidationError

from trtcmp._config.sampling import MAX_SEED, Sample, Sampling
from trtcmp._core.inputs.prompt_fields import MAX_PROMPT_CHARACTERS
from trtcmp._runtime.config import RunConfig, with_options
from trtcmp._util.errors import some
from trtcmp._util.records import Record

MAX_IMAGES = 10
MAX_STEPS = 1000
ENGINES_BROKEN = "The engines no longer work, so the server is about to exit. Its log has the cause."

_LORA_SUFFIX = ".safetensors"

# Only calling the model shows whether it can run with these fields. This is what each usually needs.
_ADVICE = {
    "prompt": "A safety checker may refuse a prompt.",
    "negative_prompt": "Some models take no negative_prompt, or take one only with guidance.",
    "size": "Width and height must be divisible by 8, and for some models by 16 or more.",
    "num_inference_steps": "A scheduler may limit the steps, and a variant that skips steps takes one count.",
    "guidance_scale": "Guidance must be on the side of 1 that the engines were built for, if they take any.",
    "strength": "Some models take no strength, and a variant that skips steps takes only one value.",
    "image": "Some models cannot edit an image.",
    "mask": "Some models take no mask, and some need one.",
}
_FIELD_OF_OPTION = {"height": "size", "width": "size", "mask_image": "mask"}  # the others keep their names

Size = tuple[int, int]  # width and height


class Refusal(Exception):
    """An HTTP error for the client. `param` is the field at fault, and `code` is one of OpenAI's."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> JsonValue:
        """Return the response's body, in the shape of OpenAI's errors."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Fields(Record):
    """A request's fields: OpenAI's, with the values that can be honoured, and then trtcmp's own.

    A null is the same as leaving the field out.
    """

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
    def read(cls, body: bytes | Mapping[str, str]) -> Self:
        """Validate JSON, whose types must be exact, or a form, whose values are all text."""
        try:
            if isinstance(body, bytes):
                return cls.model_validate_json(body, strict=True)
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
        if not problem["loc"]:
            raise Refusal(400, f"The body must be a JSON object. {problem['msg']}.")
        name = str(problem["loc"][0])[:80]
        if problem["type"] == "extra_forbidden":
            raise Refusal(400, f"Unknown field {name!r}. The fields are {', '.join(cls.model_fields)}.", name)
        raise Refusal(400, f"{name} is {problem['input']!r:.80}. {problem['msg']}.", name)


@dataclass(frozen=True)
class LoraChoice:
    """The adapter in --lora-dir that a request has named."""

    path: Path
    version: tuple[int, ...]  # its files' change times, so that a file which is replaced is read again
    scale: float


@dataclass(frozen=True)
class Settings:
    """What the images of one batch must have in common."""

    sampling: Sampling
    size: Size | None  # if the request named one
    # Some pipelines treat a missing negative prompt unlike an empty one, so a batch has all or none.
    has_negative_prompt: bool
    lora: LoraChoice | None = None


def plan_request(
    run_config: RunConfig, lora_dir: Path | None, fields: Fields, uploads: Mapping[str, str]
) -> tuple[Settings, list[Sample]]:
    """Check a request, and return its settings and the samples that `generate` would make for them.

    `uploads` has the paths of an edit's image and mask, by sampling option.
    """
    _check_combination(run_config, fields, is_edit=bool(uploads))
    size = _parse_size(run_config, fields.size)
    options = fields.model_dump(include={"num_inference_steps", "guidance_scale"}) | dict(uploads)
    if size and size != _default_size(run_config):  # even a pipeline that takes no size serves its default
        options["width"], options["height"] = size
    if fields.strength is not None:
        options["pipeline_args"] = {"strength": fields.strength}
    sampling = with_options(run_config.bundle, run_config.sampling, options)
    seed = secrets.randbelow(MAX_SEED - MAX_IMAGES) if fields.seed is None else fields.seed
    samples = [
        Sample(i, seed + i, fields.prompt or None, fields.negative_prompt) for i in range(fields.n or 1)
    ]
    lora = None if fields.lora is None else _choose_lora(lora_dir, fields.lora, fields.lora_scale)
    return Settings(sampling, size, sampling.negative_for(samples[0]) is not None, lora), samples


def explain_rejection(settings: Settings, defaults: Sampling, option: str | None) -> Refusal:
    """Word the refusal of a request that the pipeline or an engine has rejected.

    `option` is the one at fault, if the error says. Otherwise the suspects are the fields in which the
    request differs from the server's `defaults`, since those worked when it warmed up.
    """
    sampling = settings.sampling
    differs = {
        "negative_prompt": settings.has_negative_prompt and defaults.negative_prompt is None,
        "size": settings.size and (sampling.width, sampling.height) != (defaults.width, defaults.height),
        "num_inference_steps": sampling.num_inference_steps != defaults.num_inference_steps,
        "guidance_scale": sampling.guidance_scale != defaults.guidance_scale,
        "strength": sampling.pipeline_args != defaults.pipeline_args,
        "image": sampling.image != defaults.image,
        "mask": sampling.mask_image != defaults.mask_image,
    }
    named = _FIELD_OF_OPTION.get(option or "", option)
    suspects = [named] if named in _ADVICE else [name for name in differs if differs[name]] or ["prompt"]
    advice = " ".join(_ADVICE[name] for name in suspects)
    message = f"The model cannot run with this {' or '.join(suspects)}. {advice} The server's log has more."
    return Refusal(400, message, suspects[0] if len(suspects) == 1 else None)


def available_loras(folder: Path | None) -> dict[str, Path]:
    """List the adapters in --lora-dir by name: safetensors files, and folders from PEFT or diffusers.

    The folder is listed anew each time, so that adapters can be added while the server runs.
    """
    return {
        path.name.removesuffix(_LORA_SUFFIX): path
        for path in (sorted(folder.glob("[!.]*")) if folder else [])
        if path.name.isprintable() and (path.suffix == _LORA_SUFFIX or path.is_dir())
    }


def served_sizes(run_config: RunConfig) -> str:
    """Describe the engines' shape range, as in "512x512 to 1024x1024"."""
    served = run_config.bundle.manifest.served
    least, most = (f"{served['width'][end]}x{served['height'][end]}" for end in (0, 1))
    return least if least == most else f"{least} to {most}"


def _check_combination(run_config: RunConfig, fields: Fields, *, is_edit: bool) -> None:
    """Refuse a field that is valid in itself, but not for this model, this route or the other fields."""
    prompted = run_config.bundle.manifest.prompted
    compresses = fields.output_compression not in (None, 100)
    for name, is_wrong, rule in (
        (
            "model",
            fields.model not in (None, run_config.name),
            f"must be {run_config.name!r}, or be left out",
        ),
        ("prompt", prompted and not fields.prompt, "is required"),
        ("prompt", not prompted and fields.prompt, "must be empty, since this model takes none"),
        ("lora_scale", fields.lora_scale is not None and fields.lora is None, "needs lora"),
        ("stream", fields.stream, "must be false"),
        ("strength", fields.strength is not None and not is_edit, "is only for edits"),
        (
            "output_compression",
            compresses and fields.output_format in (None, "png"),
            "is only for jpeg and webp",
        ),
    ):
        if is_wrong:
            raise Refusal(400, f"{name} {rule}.", name)


def _parse_size(run_config: RunConfig, text: str | None) -> Size | None:
    """Read WIDTHxHEIGHT, and refuse a size outside the engines' shape range."""
    if text in (None, "auto"):
        return None
    if match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", text):
        width, height = map(int, match.groups())
        served = run_config.bundle.manifest.served
        if all(served[name][0] <= n <= served[name][1] for name, n in (("width", width), ("height", height))):
            return width, height
    raise Refusal(400, f"size is {text!r:.80}, but the engines serve {served_sizes(run_config)}.", "size")


def _default_size(run_config: RunConfig) -> Size:
    sampling, served = run_config.sampling, run_config.bundle.manifest.served
    return sampling.width or served["width"][0], sampling.height or served["height"][0]


def _choose_lora(folder: Path | None, name: str, scale: float | None) -> LoraChoice:
    """Look a name up among the folder's adapters. It is never used as a path."""
    available = available_loras(folder)
    if path := available.get(name) or available.get(name.removesuffix(_LORA_SUFFIX)):
        with suppress(OSError):  # it was removed just now
            version = tuple(file.stat().st_ctime_ns for file in (path, *sorted(path.rglob("*"))))
            return LoraChoice(path, version, 1.0 if scale is None else scale)
    allowed = f"must be one of: {some(list(available), 20)}" if available else "this server has no adapters"
    raise Refusal(400, f"lora is {name!r:.80}, but {allowed}.", "lora")
