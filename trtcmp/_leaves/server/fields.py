"""The fields of a request, and the values that each may have whatever the model."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, ValidationError

from trtcmp._config.options import MAX_PROMPT_CHARACTERS
from trtcmp._config.sampling import MAX_FPS, MAX_FRAMES, MAX_SEED, MAX_SIDE
from trtcmp._leaves.server.refusals import Refusal
from trtcmp._util.records import Record

MAX_IMAGES = 10
MAX_STEPS = 1000
MAX_LORAS = 8

_MAY_BE_EMPTY = ("negative_prompt", "lora")  # in any other field, empty text is the same as null


_Rule = tuple[str, object, str]  # a field, whether its value breaks the rule, and the rule in words


class Fields(Record):
    """The fields that requests for images and for videos have in common."""

    prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS)
    size: str | None = None
    model: str | None = None  # this and the next are hints, which change nothing here
    user: str | None = None
    seed: int | None = Field(default=None, ge=0, le=MAX_SEED - MAX_IMAGES)
    num_inference_steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    guidance_scale: float | None = Field(default=None, ge=0, le=100)
    negative_prompt: str | None = Field(default=None, max_length=MAX_PROMPT_CHARACTERS)
    lora: list[str] = Field(default=[], max_length=MAX_LORAS)
    lora_scale: list[Annotated[float, Field(ge=-10, le=10)]] = Field(default=[])  # one for each adapter

    @classmethod
    def read(cls, values: Mapping[str, JsonValue], *, from_form: bool = False) -> Self:
        """Validate a request's values. In JSON their types must be exact, and in a form they are all text."""
        values = {
            name: value
            for name, value in values.items()
            if value is not None and (value != "" or name in _MAY_BE_EMPTY)
        }
        try:
            fields = cls.model_validate(values | _lora_lists(values), strict=not from_form)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])[:80]
            message = f"{name} is {problem['input']!r:.80}. {problem['msg']}."
            if problem["type"] == "extra_forbidden":
                message = f"Unknown field {name!r}. The fields are {', '.join(cls.model_fields)}."
            raise Refusal(400, message, name) from None
        for name, is_wrong, rule in fields._rules():
            if is_wrong:
                raise Refusal(400, f"{name} {rule}.", name)
        return fields

    def _rules(self) -> list[_Rule]:
        """List the rules against values that cannot be honoured, or that do not go together."""
        count = len(self.lora)
        return [
            ("lora_scale", not count and set(self.lora_scale) - {1}, "needs lora"),
            (
                "lora_scale",
                count and len(self.lora_scale) != count,
                f"must be one number, or a list with one for each of the {count} in lora",
            ),
        ]


class ImageFields(Fields):
    """The fields of a request for images: OpenAI's, with the values that can be honoured."""

    n: int = Field(default=1, ge=1, le=MAX_IMAGES)
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(default=100, ge=0, le=100)
    background: Literal["auto", "opaque"] = "auto"

    # These are hints, which change nothing here. OpenAI adds values to them, so any text is accepted.
    quality: str | None = None
    style: str | None = None
    complexity: str | None = None
    input_fidelity: str | None = None
    moderation: str | None = None
    safety_identifier: str | None = None

    # These ask for features that the server lacks, unless they are at their defaults.
    stream: bool = False
    partial_images: int = 0
    store: bool = False
    frame_count: int = 9
    frame_duration_ms: int = 200

    strength: float | None = Field(default=None, gt=0, le=1)  # trtcmp's own

    def _rules(self) -> list[_Rule]:
        no_stream, no_gif = "the server does not stream", "the server makes no GIF"
        compresses_png = self.output_compression != 100 and self.output_format == "png"
        return [
            ("stream", self.stream, f"must be false, since {no_stream}"),
            ("partial_images", self.partial_images, f"must be 0, since {no_stream}"),
            ("store", self.store, "must be false, since the server stores no edits"),
            ("frame_count", self.frame_count != 9, f"must be left out, since {no_gif}"),
            ("frame_duration_ms", self.frame_duration_ms != 200, f"must be left out, since {no_gif}"),
            ("output_compression", compresses_png, "is only for jpeg and webp"),
            *super()._rules(),
        ]


class VideoFields(Fields):
    """The fields of a request for a video: OpenAI's `seconds`, and those that vLLM-Omni adds."""

    seconds: float | None = Field(default=None, gt=0, le=MAX_FRAMES, strict=False)  # OpenAI sends it as text
    width: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    height: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    num_frames: int | None = Field(default=None, ge=1, le=MAX_FRAMES)
    fps: int | None = Field(default=None, ge=1, le=MAX_FPS)
    guidance_scale_2: float | None = Field(default=None, ge=0, le=100)
    true_cfg_scale: float | None = Field(default=None, ge=0, le=100)

    def _rules(self) -> list[_Rule]:
        return [
            ("size", self.size and (self.width or self.height), "cannot be given with width or height"),
            ("seconds", self.seconds and self.num_frames, "cannot be given with num_frames"),
            *super()._rules(),
        ]


def _lora_lists(values: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Turn each way of writing `lora` and `lora_scale` into a list of names and a list of scales."""
    lora, scale = values.get("lora", []), values.get("lora_scale", 1)
    adapters: list[JsonValue] = lora if isinstance(lora, list) else [lora]
    if not any(isinstance(adapter, dict) for adapter in adapters):
        scales: JsonValue = scale if isinstance(scale, list) else [scale] * max(len(adapters), 1)
        return {"lora": adapters, "lora_scale": scales}
    if scale != 1:
        raise Refusal(400, "lora has objects, so each scale belongs in its object.", "lora_scale")
    objects = [adapter if isinstance(adapter, dict) else {"name": adapter} for adapter in adapters]
    if any(adapter.keys() - {"scale"} != {"name"} for adapter in objects):
        raise Refusal(400, "An object in lora must have a name, and may have a scale. No other key.", "lora")
    return {
        "lora": [adapter["name"] for adapter in objects],
        "lora_scale": [1 if adapter.get("scale") is None else adapter["scale"] for adapter in objects],
    }
