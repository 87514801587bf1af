"""FLUX.2: klein and dev."""

from contextlib import AbstractContextManager, nullcontext

from trtcmp._core.pipelines.adapting import refusing_unread_guidance, unrounded_thousandths
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.protocol import Pipeline


def _calling(pipeline: Pipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
    """Refuse a guidance scale that would be ignored. klein's base models run classifier-free guidance."""
    is_base = not pipeline.config.get("is_distilled", True)
    return nullcontext(arguments) if is_base else refusing_unread_guidance(pipeline, arguments)


FAMILY = Family(
    denoisers=("Flux2Transformer2DModel",),
    # A modulation layer affects every block and runs only once a call, so quantizing it gains nothing.
    skip_list=lambda denoiser: ["time_guidance_embed", "*_stream_modulation*", "proj_out"],
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    shared_image=True,
    calling=_calling,
    running=unrounded_thousandths,
)
