"""Choosing the pipeline class for the task that the options describe, as diffusers' AutoPipeline does."""

import inspect
from typing import Any

import diffusers
from diffusers.pipelines import auto_pipeline

from trtcmp._config.sampling import Sampling, flag
from trtcmp._core.pipelines.components import find_components
from trtcmp._core.pipelines.conditioning import check_images, controlnets
from trtcmp._core.pipelines.generation import parameters
from trtcmp._core.pipelines.ip_adapter import processors
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


def for_task(pipeline: Pipeline, sampling: Sampling) -> Any:
    """`pipeline`, or one with the same components that takes the images in `sampling`."""
    check_images(sampling)
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        return pipeline
    kind, accepted = type(pipeline), parameters(pipeline)
    controlled = getattr(pipeline, "controlnet", None) is not None
    if sampling.mask_image and not sampling.image:
        raise InputError("--mask-image needs --image, the picture to repaint.")
    if controlled and not sampling.control_image:
        raise InputError("A ControlNet needs --control-image.")
    if controlled and len(sampling.control_images) != controlnets(pipeline):
        found = f"--control-image is given {len(sampling.control_images)} times"
        raise InputError(
            f"{found}, for {controlnets(pipeline)} ControlNets. Give one for each, in their order."
        )
    _check_ip_adapter(pipeline, sampling)
    if sampling.mask_image and "mask_image" not in accepted:
        return _converted(diffusers.AutoPipelineForInpainting, pipeline, "--mask-image")
    # A text-to-image ControlNet pipeline has an `image`, but that is its control image.
    if sampling.image and ("image" not in accepted or (controlled and "control_image" not in accepted)):
        return _converted(diffusers.AutoPipelineForImage2Image, pipeline, "--image")
    task = _auto_class(pipeline)
    if task is diffusers.AutoPipelineForInpainting and not sampling.mask_image:
        raise InputError(f"{kind.__name__} is for inpainting, so it needs --image and --mask-image.")
    picture = inspect.signature(pipeline.__call__).parameters.get("image")
    required = picture is not None and picture.default is picture.empty and not controlled
    if (required or task is diffusers.AutoPipelineForImage2Image) and not sampling.image:
        raise InputError(f"{kind.__name__} starts from a picture, so it needs --image.")
    return pipeline


def _check_ip_adapter(pipeline: Pipeline, sampling: Sampling) -> None:
    adapted = bool(processors(find_components(pipeline)[0].module(pipeline)))
    if adapted and not sampling.ip_adapter_image:
        raise InputError("An IP-Adapter needs --ip-adapter-image.")
    for name in ("ip_adapter_image", "ip_adapter_scale"):
        if not adapted and getattr(sampling, name) is not None:
            raise InputError(f"{flag(name)} would have no effect: the model was built with no --ip-adapter.")


def with_controlnet(pipeline: Pipeline, controlnet: Any) -> Any:
    return _converted(_auto_class(pipeline), pipeline, "--controlnet", controlnet=controlnet)


def _auto_class(pipeline: Pipeline) -> Any:
    kind = type(pipeline)
    if kind in auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values():  # some are listed for every task
        return diffusers.AutoPipelineForText2Image
    if kind in auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING.values():
        return diffusers.AutoPipelineForImage2Image
    if kind in auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING.values():
        return diffusers.AutoPipelineForInpainting
    return diffusers.AutoPipelineForText2Image


def _converted(auto: Any, pipeline: Pipeline, option: str, **components: Any) -> Any:
    try:
        converted = auto.from_pipe(pipeline, **components)
    except ValueError:
        raise InputError(
            f"{option} would have no effect: diffusers has no kind of {type(pipeline).__name__} that "
            "takes it. Leave it out."
        ) from None
    if hasattr(pipeline, "watermark"):  # SDXL's choice is not in its config
        converted.watermark = pipeline.watermark
    return converted
