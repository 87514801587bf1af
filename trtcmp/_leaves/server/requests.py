"""Turning a request into the samples to make, and the settings to make them with."""

import secrets
from dataclasses import dataclass

from trtcmp._config.sampling import MAX_SEED, Sample, Sampling
from trtcmp._core.inputs.media import read_image
from trtcmp._leaves.server.fields import MAX_IMAGES, Fields
from trtcmp._leaves.server.loras import LoraFolder, LoraMix
from trtcmp._leaves.server.pictures import Edit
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

    def changed_fields(self, defaults: Sampling) -> list[str]:
        """Name the request's fields in which these settings differ from the server's."""
        sampling = self.sampling
        differs = {
            "negative_prompt": self.has_negative_prompt and defaults.negative_prompt is None,
            "size": self.size and (sampling.width, sampling.height) != (defaults.width, defaults.height),
            "num_inference_steps": sampling.num_inference_steps != defaults.num_inference_steps,
            "guidance_scale": sampling.guidance_scale != defaults.guidance_scale,
            "strength": sampling.pipeline_args.get("strength") != defaults.pipeline_args.get("strength"),
            "image": sampling.image != defaults.image,
            "mask": sampling.mask_image != defaults.mask_image,
        }
        return [name for name in differs if differs[name]]


@dataclass(frozen=True)
class Plan:
    """A checked request: the samples that `generate` would make for it, and what its client should know."""

    settings: Settings
    samples: list[Sample]
    notices: list[Notice]


def plan_request(
    run_config: RunConfig, sizes: ServedSizes, loras: LoraFolder, fields: Fields, edit: Edit | None
) -> Plan:
    """Check a request's fields against the model, and plan its images."""
    _check_for_model(run_config, fields, is_edit=edit is not None)
    options = fields.model_dump(include={"num_inference_steps", "guidance_scale"})
    named_size = None if fields.size in (None, "auto") else sizes.parse(fields.size)
    size, notices = named_size, list[Notice]()
    if edit:
        options |= {"image": edit.image, "mask_image": edit.mask or ""}  # never the server's own mask
        size, notices = (size, notices) if size else _size_for_edit(run_config, sizes, fields, edit)
    if size and size != _default_size(run_config):  # even a pipeline that takes no size serves its default
        options["width"], options["height"] = size
    if fields.strength is not None:
        options["pipeline_args"] = {"strength": fields.strength}
    sampling = with_options(run_config.bundle, run_config.sampling, options)
    seed = secrets.randbelow(MAX_SEED - MAX_IMAGES) if fields.seed is None else fields.seed
    samples = [Sample(i, seed + i, fields.prompt, fields.negative_prompt) for i in range(fields.n)]
    has_negative_prompt = sampling.negative_for(samples[0]) is not None
    mix = loras.choose(fields.lora, fields.lora_scale)
    return Plan(Settings(sampling, named_size, has_negative_prompt, mix), samples, notices)


def _check_for_model(run_config: RunConfig, fields: Fields, *, is_edit: bool) -> None:
    """Refuse a field that is valid in itself, but not for this model or this route."""
    prompted = run_config.bundle.manifest.prompted
    for name, is_wrong, rule in (
        ("prompt", prompted and not fields.prompt, "is required"),
        ("prompt", not prompted and fields.prompt, "must be empty, since this model takes none"),
        ("strength", fields.strength is not None and not is_edit, "is only for edits"),
    ):
        if is_wrong:
            raise Refusal(400, f"{name} {rule}.", name)


def _size_for_edit(
    run_config: RunConfig, sizes: ServedSizes, fields: Fields, edit: Edit
) -> tuple[Size | None, list[Notice]]:
    """Choose the size of an edit that names none: its picture's, as nearly as the engines allow."""
    sampling = run_config.sampling
    sized_by_image = None if sampling.width or sampling.height else sampling.image
    if sized_by_image and read_image(sized_by_image).shape[1::-1] == edit.size:
        return None, []  # as in the build. Some models, such as upscalers, do not keep their input's size
    size, default = sizes.nearest(edit.size), _default_size(run_config)
    facts = f"image is {spelt(edit.size)}, and the engines serve {sizes}"
    if size is None and fields.size == "auto":
        remedy = f"Crop the image, or have it stretched with a size such as {spelt(default)}."
        raise Refusal(400, f"size is auto, but {facts}, so it cannot keep its proportions. {remedy}", "size")
    if size == edit.size:
        return size, []
    change = f"scaled to {spelt(size)}" if size else f"stretched to {spelt(default)}"
    message = f"{facts} in steps of {sizes.step}, so it was {change}."
    return size or default, [Notice("image_resized", message, "size")]


def _default_size(run_config: RunConfig) -> Size:
    sampling, served = run_config.sampling, run_config.bundle.manifest.served
    return sampling.width or served["width"][0], sampling.height or served["height"][0]
