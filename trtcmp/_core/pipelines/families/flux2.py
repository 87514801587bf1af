"""FLUX.2, klein and dev."""

from trtcmp._core.pipelines.adapting import unrounded_thousandths
from trtcmp._core.pipelines.family import Family

FAMILY = Family(
    denoisers=("Flux2Transformer2DModel",),
    # Each modulation serves every block, for one product a call.
    skip_list=lambda denoiser: ["time_guidance_embed", "*_stream_modulation*", "proj_out"],
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    one_picture=True,
    running=unrounded_thousandths,
)
