"""FLUX.1: dev, schnell and Kontext."""

from contextlib import AbstractContextManager, nullcontext

from trtcmp._core.pipelines.adapting import refuse_unread_negative, unrounded_thousandths
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


def _calling(pipeline: Pipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
    """Refuse a negative prompt or a guidance scale that the model would ignore."""
    refuse_unread_negative(pipeline, arguments)
    if arguments.get("guidance_scale", 0) > 1 and not pipeline.transformer.config.guidance_embeds:
        raise InputError(
            f"--guidance-scale {arguments['guidance_scale']:g} would have no effect: this FLUX, "
            "like schnell, has no guidance input. Leave it out."
        )
    return nullcontext(arguments)


FAMILY = Family(
    denoisers=("FluxTransformer2DModel", "FluxControlNetModel", "FluxMultiControlNetModel"),
    skip_list=lambda denoiser: ["proj_out"],  # the last layer, not the single blocks' proj_out
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    small_call={"max_area": 128 * 128, "_auto_resize": False},  # or Kontext scales up to a megapixel
    calling=_calling,
    running=unrounded_thousandths,
)
