"""Choosing the pipeline class for the task that the options describe, as diffusers' AutoPipeline does."""

import diffusers
import torch
from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting, AutoPipelineForText2Image
from diffusers.pipelines import auto_pipeline

from trtcmp._config.sampling import Sampling, flag
from trtcmp._core.pipelines.call_checks import no_effect
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.components import main_denoiser
from trtcmp._core.pipelines.conditioning import check_images, controlnets
from trtcmp._core.pipelines.ip_adapter import processors
from trtcmp._core.pipelines.protocol import Pipeline, parameters
from trtcmp._util.errors import InputError

# Text-to-image comes first, because diffusers lists some pipeline classes under every task.
_CLASSES_BY_TASK = {
    AutoPipelineForText2Image: auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
    AutoPipelineForImage2Image: auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
    AutoPipelineForInpainting: auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING,
}


def for_task(pipeline: Pipeline, sampling: Sampling) -> Pipeline:
    """Return a pipeline that takes the images in `sampling`: this one, or another with its components."""
    check_images(sampling)
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        return pipeline
    class_name, accepted = type(pipeline).__name__, parameters(pipeline)
    if sampling.mask_image and not sampling.image:
        raise InputError(
            "--mask-image needs --image, the image to repaint. Give one, or give --mask-image ''.",
            option="image",
            reason="A mask needs an image to repaint.",
        )
    controlnet_count = controlnets(pipeline)
    if controlnet_count and not sampling.control_image:
        raise InputError("A ControlNet needs --control-image.", option="control_image")
    if controlnet_count and len(sampling.control_images) != controlnet_count:
        raise InputError(
            f"--control-image is given {len(sampling.control_images)} times, for {controlnet_count} "
            "ControlNets. Give one image for each, in the order of the ControlNets.",
            option="control_image",
        )
    _check_ip_adapter(pipeline, sampling)
    if sampling.mask_image and "mask_image" not in accepted:
        return _converted(AutoPipelineForInpainting, pipeline, "mask_image")
    # A text-to-image ControlNet pipeline has an `image`, but that is its control image.
    if sampling.image and ("image" not in accepted or (controlnet_count and "control_image" not in accepted)):
        return _converted(AutoPipelineForImage2Image, pipeline, "image")
    task = _task_of(pipeline)
    if task is AutoPipelineForInpainting and not sampling.mask_image:
        raise InputError(
            f"{class_name} is for inpainting, so it needs --image and --mask-image.",
            option="mask_image",
            reason="This model only inpaints, so it needs an image and a mask.",
        )
    image_required = "image" in accepted and "image" not in with_defaults(pipeline.__call__, {})
    if not sampling.image and (
        task is AutoPipelineForImage2Image or (image_required and not controlnet_count)
    ):
        raise InputError(
            f"{class_name} starts from an image, so it needs --image.",
            option="image",
            reason="This model starts from an image, so it needs one.",
        )
    return pipeline


def with_controlnet(pipeline: Pipeline, controlnet: torch.nn.Module | list[torch.nn.Module]) -> Pipeline:
    """Return the ControlNet pipeline for the same task, with this pipeline's components."""
    return _converted(_task_of(pipeline), pipeline, "controlnet", controlnet=controlnet)


def _check_ip_adapter(pipeline: Pipeline, sampling: Sampling) -> None:
    """Refuse an IP-Adapter with no image, and an IP-Adapter's options with no adapter."""
    has_adapter = bool(processors(main_denoiser(pipeline)))
    if has_adapter and not sampling.ip_adapter_image:
        raise InputError("An IP-Adapter needs --ip-adapter-image.", option="ip_adapter_image")
    for name in ("ip_adapter_image", "ip_adapter_scale"):
        if not has_adapter and getattr(sampling, name) is not None:
            raise no_effect(name, "the model has no IP-Adapter", "Leave it out, or build with --ip-adapter.")


def _task_of(pipeline: Pipeline) -> type[diffusers.ConfigMixin]:
    """Return the AutoPipeline class of the pipeline's task. An unlisted pipeline counts as text-to-image."""
    tasks = (task for task, classes in _CLASSES_BY_TASK.items() if type(pipeline) in classes.values())
    return next(tasks, AutoPipelineForText2Image)


def _converted(
    task: type[diffusers.ConfigMixin], pipeline: Pipeline, option: str, **components: object
) -> Pipeline:
    """Convert the pipeline with an AutoPipeline class. `option` is the one to blame if that fails."""
    try:
        converted = task.from_pipe(pipeline, **components)
    except ValueError as error:
        if "can't find a pipeline" not in str(error):
            raise InputError(
                f"{flag(option)} cannot be used with this model: {error}", option=option
            ) from None
        cause = f"diffusers has no kind of {type(pipeline).__name__} that takes it."
        raise InputError(
            f"{flag(option)} would have no effect: {cause} Leave it out.",
            option=option,
            reason=f"It would have no effect: {cause}",
        ) from None
    if hasattr(pipeline, "watermark"):  # SDXL's watermark setting is not in its config, so from_pipe loses it
        converted.watermark = pipeline.watermark
    return converted
