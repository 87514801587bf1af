"""How a pipeline is called. A field left as None takes the pipeline's own default."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import JsonValue

from trtcmp._config.options import PromptText, Text, flag, option
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.records import Record

MAX_SIDE = 16384
MAX_FRAMES = 4096
MAX_FPS = 1000
MAX_BATCH = 1024
MAX_SEED = 2**32 - 1  # torch's CPU generator ignores the bits above
CALIBRATION_SEED = 1_000_000_000  # the first; far from any that evaluation takes by default

FILE_FIELDS = ("image", "mask_image", "control_image", "ip_adapter_image", "latents")
# With the scheduler and the number of steps, these of a pipeline's arguments decide what each step does.
LOOP_ARGUMENTS = ("strength", "timesteps", "sigmas", "denoising_start", "denoising_end", "eta")
# Each of these arguments sets the number of steps. diffusers lets the last two overrule the first.
STEP_COUNT_ARGUMENTS = ("num_inference_steps", "timesteps", "sigmas")
PER_PROMPT = ("num_images_per_prompt", "num_videos_per_prompt")

_File = Annotated[str, Text.PATH]
_Arguments = Annotated[dict[str, Any], Text.JSON_PAIR]


class Sampling(Record):
    """The sampling options, which every command that runs a pipeline shares."""

    height: int | None = option("The output's height, in pixels.", least=1, most=MAX_SIDE)
    width: int | None = option("The output's width, in pixels.", least=1, most=MAX_SIDE)
    num_frames: int | None = option("The number of frames in a video.", least=1, most=MAX_FRAMES)
    fps: int | None = option("A video's frames per second.", least=1, most=MAX_FPS)
    num_inference_steps: int | None = option("The number of denoising steps.", least=1, most=10000)
    guidance_scale: float | None = option(
        "The strength of guidance, whatever the pipeline calls that argument.", least=0
    )
    negative_prompt: PromptText | None = option(
        "The negative prompt, for prompts that have none of their own."
    )
    scheduler: str | None = option(
        "The sampler: ddim, ddpm, euler, euler-a, dpm++, unipc, pndm, lcm, flow-euler, or a diffusers class."
    )
    batch_size: int = option("How many samples each call of the pipeline makes.", 1, least=1, most=MAX_BATCH)
    image: _File | None = option("The input image, for image-to-image and inpainting.")
    mask_image: _File | None = option("The inpainting mask. White or transparent areas are repainted.")
    control_image: _File | tuple[_File, ...] | None = option(
        "A ControlNet's input image. Give one for each ControlNet, in their order."
    )
    ip_adapter_image: _File | None = option("The image prompt for an IP-Adapter.")
    ip_adapter_scale: float | None = option("How strongly the IP-Adapter's image counts.")
    latents: _File | None = option("A .npy or .safetensors file of starting latents, a row for each sample.")
    vae_tiling: bool = option("Encode and decode in overlapping tiles, to save memory.", False)
    vae_slicing: bool = option("Encode and decode a batch one sample at a time, to save memory.", False)
    pipeline_args: _Arguments = option("Another argument for the pipeline's call, such as eta=0.5.", {})
    scheduler_args: _Arguments = option("A setting for the scheduler's config, such as shift=3.0.", {})

    def updated(self, options: Mapping[str, Any]) -> "Sampling":
        """Return a copy with `options` laid over it. An option that is None changes nothing."""
        changes = {name: value for name, value in options.items() if value is not None}
        for name in FILE_FIELDS:
            if name in changes:  # an empty one drops the stored file
                several = name == "control_image" and isinstance(changes[name], list | tuple)
                changes[name] = _paths(name, changes[name] if several else [changes[name]])
        new_args = changes.get("pipeline_args", {})
        dropped = overridden_steps(dict(self) | self.pipeline_args, changes | new_args)
        if self.image and not changes.get("image", self.image):  # a strength belongs to the stored image
            dropped.add("strength")
        merged = self.model_dump(exclude=dropped) | changes
        kept_args = {name: value for name, value in self.pipeline_args.items() if name not in dropped}
        merged["pipeline_args"] = kept_args | new_args
        if str(merged["scheduler"]).lower() == str(self.scheduler).lower():
            merged["scheduler_args"] = self.scheduler_args | changes.get("scheduler_args", {})
        else:  # stored arguments belong to the stored scheduler
            merged["scheduler_args"] = changes.get("scheduler_args", {})
        return Sampling.parse(merged, "Sampling")

    def loop_options(self) -> dict[str, JsonValue]:
        """Return the options that were set and that decide what each denoising step does."""
        options = self.model_dump(
            include={"num_inference_steps", "scheduler", "scheduler_args"}, exclude_defaults=True
        )
        return options | {name: value for name, value in self.pipeline_args.items() if name in LOOP_ARGUMENTS}

    def with_steps(self, count: int) -> "Sampling":
        """Return a copy with `count` steps, spaced by the scheduler and not by explicit timesteps."""
        rest = {name: value for name, value in self.pipeline_args.items() if name not in STEP_COUNT_ARGUMENTS}
        return self.with_(num_inference_steps=count, pipeline_args=rest)

    def negative_for(self, sample: "Sample") -> str | None:
        return self.negative_prompt if sample.negative_prompt is None else sample.negative_prompt

    @property
    def control_images(self) -> tuple[str, ...]:
        return (self.control_image,) if isinstance(self.control_image, str) else self.control_image or ()

    def files(self) -> dict[str, Path]:
        """Return the input files by option name. A second control image is control_image_2."""
        files = {}
        for name in FILE_FIELDS:
            paths = self.control_images if name == "control_image" else filter(None, [getattr(self, name)])
            for number, path in enumerate(map(Path, paths), 1):
                if not path.is_file():
                    raise InputError(f"{flag(name)}: there is no file {path}. Check the path.", option=name)
                files[f"{name}_{number}" if number > 1 else name] = path
        return files

    def with_files(self, files: Mapping[str, Path]) -> "Sampling":
        """Return a copy that uses these input files, named as `files` names them."""
        controls = [path for name, path in files.items() if name.startswith("control_image")]
        paths = {name: path for name, path in files.items() if name in FILE_FIELDS}
        return self.updated({**paths, "control_image": controls or None})

    @property
    def samples_per_prompt(self) -> int:
        """How many samples each prompt gets. Each has its own seed, so the pipeline is never told."""
        count = next((self.pipeline_args[name] for name in PER_PROMPT if name in self.pipeline_args), 1)
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{PER_PROMPT[0]} is {count!r}, but must be a whole number of 1 or more.")
        return count


def overridden_steps(stored: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    """Name those of the `STEP_COUNT_ARGUMENTS` in `stored` that must be dropped for `new` to have its effect.

    Both hold a pipeline's arguments. A number of steps that contradicts the timesteps in `new` is refused.
    """
    count, *lists = STEP_COUNT_ARGUMENTS

    def contradicts(name: str, values: object) -> bool:
        if new.get(count) is None or not isinstance(values, Sized):
            return False
        ends_at_zero = name == "sigmas" and isinstance(values, Sequence) and 0 in values[-1:]
        return new[count] not in (len(values), len(values) - ends_at_zero)

    if not (explicit := [name for name in lists if new.get(name) is not None]):
        return {name for name in lists if contradicts(name, stored.get(name))}
    if contradicts(name := explicit[0], new[name]):
        cause = f"is {new[count]}, but the {name} make another number of steps. Give only one of the two."
        raise InputError(f"{flag(count)} {cause}", option=count, reason=f"{count} {cause}")
    return set(STEP_COUNT_ARGUMENTS)


def _paths(name: str, values: Sequence[object]) -> str | tuple[str, ...] | None:
    """Return the absolute path of one file, a tuple for several, or None if all the names are empty."""
    paths = []
    for value in values:
        if not isinstance(value, str | Path):
            raise InputError(f"{name} is a {type(value).__name__}, but must be a file's path.")
        if value:
            paths.append(str(Path(value).expanduser().absolute()))
    return tuple(paths) if len(paths) > 1 else next(iter(paths), None)


@dataclass(frozen=True)
class Sample:
    """One image or video to make. `prompt` is None for a model that takes none."""

    index: int
    seed: int
    prompt: str | None = None
    negative_prompt: str | None = None


def warn_of_large_seeds(samples: Sequence[Sample]) -> None:
    if large := [sample.seed for sample in samples if sample.seed > MAX_SEED]:
        more = f" {len(large) - 1} more are as large." if len(large) > 1 else ""
        warn(f"The seed {large[0]} gives the same noise as {large[0] & MAX_SEED}: only 32 bits count.{more}")


def batches(samples: Sequence[Sample], size: int) -> Iterator[Sequence[Sample]]:
    for start in range(0, len(samples), size):
        yield samples[start : start + size]
