"""Turning a request into the samples to make, and the settings to make them with."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from trtcmp._config.sampling import MAX_SEED, Sample, Sampling
from trtcmp._core.inputs.media import DEFAULT_FPS, read_image
from trtcmp._leaves.server.fields import MAX_IMAGES, Fields, ImageFields, VideoFields
from trtcmp._leaves.server.loras import LoraFolder, LoraMix
from trtcmp._leaves.server.pictures import REFERENCE, Edit
from trtcmp._leaves.server.refusals import Notice, Refusal
from trtcmp._leaves.server.sizes import ServedSizes, Size, spelt
from trtcmp._runtime.config import RunConfig, with_options


@dataclass(frozen=True)
class Settings:
    """What the images of one batch must have in common."""

    sampling: Sampling
    size: Size | None  # if the request named one
    # Some pipelines treat a missing negative prompt unlike an empty one, so a batch has all or none.
    has_negative_prompt: bool
    loras: LoraMix = ()

    def changed_fields(self, defaults: Sampling, is_video: bool = False) -> list[str]:
        """Name the request's fields in which these settings differ from the server's."""
        sampling = self.sampling
        differs = {
            "negative_prompt": self.has_negative_prompt and defaults.negative_prompt is None,
            "size": self.size and (sampling.width, sampling.height) != (defaults.width, defaults.height),
            "num_inference_steps": sampling.num_inference_steps != defaults.num_inference_steps,
            "guidance_scale": sampling.guidance_scale != defaults.guidance_scale,
            **{
                name: sampling.pipeline_args.get(name) != defaults.pipeline_args.get(name)
                for name in ("strength", "guidance_scale_2", "true_cfg_scale")
            },
            "num_frames": sampling.num_frames != defaults.num_frames,
            "fps": sampling.fps != defaults.fps,
            REFERENCE if is_video else "image": sampling.image != defaults.image,
            "mask": sampling.mask_image != defaults.mask_image,
        }
        return [name for name in differs if differs[name]]


@dataclass(frozen=True)
class Plan:
    """A checked request: the samples that `generate` would make for it, and what its client should know."""

    settings: Settings
    samples: list[Sample]
    notices: list[Notice]


def plan_images(
    run_config: RunConfig, sizes: ServedSizes, loras: LoraFolder, fields: ImageFields, edit: Edit | None
) -> Plan:
    """Check a request's fields against the model, and plan its images."""
    if fields.strength is not None and edit is None:
        raise Refusal(400, "strength is only for edits.", "strength")
    options = {} if fields.strength is None else {"pipeline_args": {"strength": fields.strength}}
    return _plan(run_config, sizes, loras, fields, edit, options, fields.n)


def plan_video(
    run_config: RunConfig, sizes: ServedSizes, loras: LoraFolder, fields: VideoFields, start: Edit | None
) -> Plan:
    """Check a request's fields against the model, and plan its video. `start` is the image to animate."""
    if start and not run_config.sampling.image:
        raise Refusal(400, f"{REFERENCE} must be left out, since this model starts from text.", REFERENCE)
    if fields.width or fields.height:
        width, height = default_size(run_config)
        fields = fields.with_(size=spelt((fields.width or width, fields.height or height)))
    scales = fields.model_dump(include={"guidance_scale_2", "true_cfg_scale"}, exclude_none=True)
    frames = _frame_count(sizes, fields, fields.fps or run_config.sampling.fps or DEFAULT_FPS)
    options = {"fps": fields.fps, "num_frames": frames, "pipeline_args": scales}
    return _plan(run_config, sizes, loras, fields, start, options, 1)


def _frame_count(sizes: ServedSizes, fields: VideoFields, fps: int) -> int | None:
    """Return the length that a request asks for. `seconds` is rounded to the nearest that the model makes."""
    lengths = sizes.lengths()
    served = f"{lengths[0]} to {lengths[-1]} frames, in steps of {sizes.frame_step}"
    served = served if lengths[1:] else f"only {lengths[0]} frames"
    if fields.seconds:
        nearest = min(lengths, key=lambda count: abs(count - (fields.seconds or 0) * fps))
        if abs(nearest - fields.seconds * fps) <= max(sizes.frame_step / 2, 1):
            return nearest
        asked = f"{fields.seconds:g}, which at {fps} fps is {fields.seconds * fps:.0f} frames"
        raise Refusal(400, f"seconds is {asked}, but the engines serve {served}.", "seconds")
    if fields.num_frames not in (None, *lengths):
        raise Refusal(
            400, f"num_frames is {fields.num_frames}, but the engines serve {served}.", "num_frames"
        )
    return fields.num_frames


def _plan(
    run_config: RunConfig,
    sizes: ServedSizes,
    loras: LoraFolder,
    fields: Fields,
    edit: Edit | None,
    own_options: Mapping[str, object],
    count: int,
) -> Plan:
    """Plan `count` samples. `own_options` are the sampling options that only this kind of request has."""
    if (prompted := run_config.bundle.manifest.prompted) != bool(fields.prompt):
        rule = "is required" if prompted else "must be empty, since this model takes none"
        raise Refusal(400, f"prompt {rule}.", "prompt")
    options = fields.model_dump(include={"num_inference_steps", "guidance_scale"}) | dict(own_options)
    named_size = None if fields.size in (None, "auto") else sizes.parse(fields.size)
    size, notices = named_size, list[Notice]()
    if edit:
        options |= {"image": edit.image, "mask_image": edit.mask or ""}  # never the server's own mask
        size, notices = (size, notices) if size else _size_for_edit(run_config, sizes, fields, edit)
    if size and size != default_size(run_config):  # even a pipeline that takes no size serves its default
        options["width"], options["height"] = size
    sampling = with_options(run_config.bundle, run_config.sampling, options)
    seed = secrets.randbelow(MAX_SEED - MAX_IMAGES) if fields.seed is None else fields.seed
    samples = [Sample(i, seed + i, fields.prompt, fields.negative_prompt) for i in range(count)]
    has_negative_prompt = sampling.negative_for(samples[0]) is not None
    mix = loras.choose(fields.lora, fields.lora_scale)
    return Plan(Settings(sampling, named_size, has_negative_prompt, mix), samples, notices)


def _size_for_edit(
    run_config: RunConfig, sizes: ServedSizes, fields: Fields, edit: Edit
) -> tuple[Size | None, list[Notice]]:
    """Choose the size of an edit that names none: its picture's, as nearly as the engines allow."""
    sampling = run_config.sampling
    sized_by_image = None if sampling.width or sampling.height else sampling.image
    if sized_by_image and read_image(sized_by_image).shape[1::-1] == edit.size:
        return None, []  # as in the build. Some models, such as upscalers, do not keep their input's size
    size, default = sizes.nearest(edit.size), default_size(run_config)
    facts = f"image is {spelt(edit.size)}, and the engines serve {sizes}"
    if size is None and fields.size == "auto":
        remedy = f"Crop the image, or have it stretched with a size such as {spelt(default)}."
        raise Refusal(400, f"size is auto, but {facts}, so it cannot keep its proportions. {remedy}", "size")
    if size == edit.size:
        return size, []
    change = f"scaled to {spelt(size)}" if size else f"stretched to {spelt(default)}"
    message = f"{facts} in steps of {sizes.step}, so it was {change}."
    return size or default, [Notice("image_resized", message, "size")]


def default_size(run_config: RunConfig) -> Size:
    sampling, served = run_config.sampling, run_config.bundle.manifest.served
    return sampling.width or served["width"][0], sampling.height or served["height"][0]
