"""HunyuanVideo."""

from contextlib import AbstractContextManager, nullcontext

from trtcmp._core.pipelines.adapting import refuse_unread_negative
from trtcmp._core.pipelines.family import Arguments, Family
from trtcmp._core.pipelines.protocol import Pipeline


def _calling(pipeline: Pipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
    refuse_unread_negative(pipeline, arguments)
    return nullcontext(arguments)


FAMILY = Family(
    denoisers=("HunyuanVideoTransformer3DModel",),
    skip_list=lambda denoiser: ["proj_out"],  # the last layer, not the single blocks' proj_out
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    calling=_calling,
)
