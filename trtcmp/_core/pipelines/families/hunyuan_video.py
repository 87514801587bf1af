"""HunyuanVideo."""

from trtcmp._core.pipelines.adapting import refusing_unread_guidance
from trtcmp._core.pipelines.family import Family

FAMILY = Family(
    denoisers=("HunyuanVideoTransformer3DModel",),
    skip_list=lambda denoiser: ["proj_out"],  # the last layer, not the single blocks' proj_out
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    calling=refusing_unread_guidance,
)
