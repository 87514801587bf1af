"""FLUX.1: dev, schnell and Kontext."""

from trtcmp._core.pipelines.adapting import refusing_unread_guidance, unrounded_thousandths
from trtcmp._core.pipelines.family import Family

FAMILY = Family(
    denoisers=("FluxTransformer2DModel", "FluxControlNetModel", "FluxMultiControlNetModel"),
    skip_list=lambda denoiser: ["proj_out"],  # the last layer, not the single blocks' proj_out
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    small_call={"max_area": 128 * 128, "_auto_resize": False},  # or Kontext scales up to a megapixel
    calling=refusing_unread_guidance,
    running=unrounded_thousandths,
)
