"""How a pipeline is called. A field left as None takes the pipeline's own default."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from trtcmp._config.options import Text, flag, option
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.records import Record

MAX_SIDE = 16384
MAX_FRAMES = 4096
MAX_BATCH = 1024
MAX_SEED = 2**32 - 1  # torch's CPU generator ignores the bits above
CALIBRATION_SEED = 1_000_000_000  # the first; far from any that evaluation takes by default

FILE_FIELDS = ("image", "mask_image", "control_image", "ip_adapter_image", "latents")
# With the scheduler and the number of steps, these of a pipeline's arguments decide what each step does.
LOOP_ARGUMENTS = ("strength", "timesteps", "sigmas", "denoising_start", "denoising_end", "eta")
PER_PROMPT = ("num_images_per_prompt", "num_videos_per_prompt")

_File = Annotated[str, Text.PATH]
_Arguments = Annotated[dict[str, Any], Text.JSON_PAIR]


class Sampling(Record):
    height: int | None = option("In pixels.", least=1, most=MAX_SIDE)
    width: int | None = option("In pixels.", least=1, most=MAX_SIDE)
    num_frames: int | None = option("For video.", least=1, most=MAX_FRAMES)
    fps: int | None = option("For video.", least=1, most=1000)
    num_inference_steps: int | None = option("Denoising steps.", least=1, most=10000)
    guidance_scale: float | None = option("Goes to whichever argument guides this model.", least=0)
    negative_prompt: str | None = option("For the prompts that have none of their own.")
    scheduler: str | None = option(
        "ddim, ddpm, euler, euler-a, dpm++, unipc, pndm, lcm, flow-euler, or a class."
    )
    batch_size: int = option("Samples for each call of the pipeline.", 1, least=1, most=MAX_BATCH)
    image: _File | None = option("For image-to-image and inpainting.")
    mask_image: _File | None = option("For inpainting. White or transparent is repainted.")
    control_image: _File | tuple[_File, ...] | None = option(
        "For a ControlNet: one for each, in their order."
    )
    ip_adapter_image: _File | None = option("For an IP-Adapter.")
    ip_adapter_scale: float | None = option("How strongly that picture counts.")
    latents: _File | None = option("Starting latents, a row for each sample: .npy or .safetensors.")
    vae_tiling: bool = option("Encode and decode in overlapping tiles, to save memory.", False)
    vae_slicing: bool = option("Encode and decode a batch one sample at a time, to save memory.", False)
    pipeline_args: _Arguments = option("For the pipeline's call.", {})
    scheduler_args: _Arguments = option("For the scheduler's config.", {})

    def updated(self, options: Mapping[str, Any]) -> "Sampling":
        """This sampling with the options that are not None laid over it."""
        given = {name: value for name, value in options.items() if value is not None}
        for name in FILE_FIELDS:
            if name in given:  # an empty one drops the stored file
                several = name == "control_image" and isinstance(given[name], list | tuple)
                given[name] = _paths(name, given[name] if several else [given[name]])
        merged = self.model_dump() | given
        merged["pipeline_args"] = self.pipeline_args | given.get("pipeline_args", {})
        if str(merged["scheduler"]).lower() == str(self.scheduler).lower():
            merged["scheduler_args"] = self.scheduler_args | given.get("scheduler_args", {})
        else:  # stored arguments belong to the stored scheduler
            merged["scheduler_args"] = given.get("scheduler_args", {})
        return Sampling.parse(merged, "Sampling")

    def loop_options(self) -> dict[str, Any]:
        """Those that were given of the ones that decide its steps."""
        own = self.model_dump(
            include={"num_inference_steps", "scheduler", "scheduler_args"}, exclude_defaults=True
        )
        return own | {name: value for name, value in self.pipeline_args.items() if name in LOOP_ARGUMENTS}

    def with_steps(self, count: int) -> "Sampling":
        """Spaced as the scheduler spaces them."""
        rest = {name: v for name, v in self.pipeline_args.items() if name not in ("timesteps", "sigmas")}
        return self.with_(num_inference_steps=count, pipeline_args=rest)

    def negative_for(self, sample: "Sample") -> str | None:
        return self.negative_prompt if sample.negative_prompt is None else sample.negative_prompt

    @property
    def control_images(self) -> tuple[str, ...]:
        return (self.control_image,) if isinstance(self.control_image, str) else self.control_image or ()

    def files(self) -> dict[str, Path]:
        """By option. A second control image is control_image_2."""
        found = {}
        for name in FILE_FIELDS:
            own = self.control_images if name == "control_image" else filter(None, [getattr(self, name)])
            for number, path in enumerate(map(Path, own), 1):
                if not path.is_file():
                    raise InputError(f"{flag(name)}: there is no file {path}.")
                found[name + f"_{number}" * (number > 1)] = path
        return found

    def with_files(self, files: Mapping[str, Path]) -> "Sampling":
        """The way back from `files`."""
        controls = [path for name, path in files.items() if name.startswith("control_image")]
        own: dict[str, Any] = {name: path for name, path in files.items() if name in FILE_FIELDS}
        return self.updated(own | {"control_image": controls or None})

    @property
    def samples_per_prompt(self) -> int:
        """Each of a prompt's images is a sample with a seed of its own, so no pipeline is told of it."""
        count = next((self.pipeline_args[name] for name in PER_PROMPT if name in self.pipeline_args), 1)
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{PER_PROMPT[0]} is {count!r}, but must be a whole number of 1 or more.")
        return count


def _paths(name: str, given: Sequence[Any]) -> str | tuple[str, ...] | None:
    for each in (each for each in given if not isinstance(each, str | Path)):
        raise InputError(f"{name} is a {type(each).__name__}, but must be a file's path.")
    paths = tuple(str(Path(each).expanduser().absolute()) for each in given if each)
    return paths if len(paths) > 1 else next(iter(paths), None)


@dataclass(frozen=True)
class Sample:
    """One image or video to make. `prompt` is None for a model that takes none."""

    index: int
    seed: int
    prompt: str | None = None
    negative_prompt: str | None = None


def warn_of_large_seeds(samples: Sequence[Sample]) -> None:
    if large := [sample.seed for sample in samples if sample.seed > MAX_SEED]:
        more = f" {len(large) - 1} more are as large." * (len(large) > 1)
        warn(f"The seed {large[0]} gives the same noise as {large[0] & MAX_SEED}: only 32 bits count.{more}")


def batches(samples: Sequence[Sample], size: int) -> Iterator[Sequence[Sample]]:
    for start in range(0, len(samples), size):
        yield samples[start : start + size]
