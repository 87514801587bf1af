"""How a pipeline is called. A field left as None takes the pipeline's own default."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from trtcmp._records import Record

MAX_SIDE = 16384
MAX_FRAMES = 4096
MAX_BATCH = 1024


class Sampling(Record):
    height: int | None = Field(None, ge=1, le=MAX_SIDE)
    width: int | None = Field(None, ge=1, le=MAX_SIDE)
    num_frames: int | None = Field(None, ge=1, le=MAX_FRAMES)
    fps: int | None = Field(None, ge=1, le=1000)
    num_inference_steps: int | None = Field(None, ge=1, le=10000)
    guidance_scale: float | None = Field(None, ge=0)
    negative_prompt: str | None = None
    scheduler: str | None = None
    batch_size: int = Field(1, ge=1, le=MAX_BATCH)
    image: str | None = None
    mask_image: str | None = None
    control_image: str | None = None
    latents: str | None = None
    pipeline_args: dict[str, Any] = Field(default_factory=dict)
    scheduler_args: dict[str, Any] = Field(default_factory=dict)

    def updated(self, options: dict[str, Any]) -> "Sampling":
        """This sampling with the options that are not None laid over it."""
        given = {name: value for name, value in options.items() if value is not None}
        merged = self.model_dump() | given
        merged["pipeline_args"] = self.pipeline_args | given.get("pipeline_args", {})
        if str(merged["scheduler"]).lower() == str(self.scheduler).lower():
            merged["scheduler_args"] = self.scheduler_args | given.get("scheduler_args", {})
        else:  # stored arguments belong to the stored scheduler
            merged["scheduler_args"] = given.get("scheduler_args", {})
        return Sampling.parse(merged, "Sampling")


# The fields that name a file.
FILE_FIELDS = ("image", "mask_image", "control_image", "latents")


@dataclass(frozen=True)
class Sample:
    """One image or video to make. `prompt` is None for a model that takes none."""

    index: int
    seed: int
    prompt: str | None = None
    negative_prompt: str | None = None
