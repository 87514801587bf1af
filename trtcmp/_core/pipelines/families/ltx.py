"""LTX-Video."""

from trtcmp._core.pipelines.family import Family

FAMILY = Family(
    denoisers=("LTXVideoTransformer3DModel",),
    skip_list=lambda denoiser: ["proj_in", "caption_projection", "proj_out"],
    dtype="bfloat16",
)
