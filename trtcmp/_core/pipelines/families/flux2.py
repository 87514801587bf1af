"""FLUX.2: klein and dev."""

from trtcmp._core.pipelines.adapting import unrounded_thousandths
from trtcmp._core.pipelines.family import Family

FAMILY = Family(
    denoisers=("Flux2Transformer2DModel",),
    # A modulation layer affects every block and runs only once a call, so quantizing it gains nothing.
    skip_list=lambda denoiser: ["time_guidance_embed", "*_stream_modulation*", "proj_out"],
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    shared_image=True,
    running=unrounded_thousandths,
)
