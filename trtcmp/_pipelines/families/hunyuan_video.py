"""HunyuanVideo."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trtcmp._pipelines.adapting import refuse_unread_negative
from trtcmp._pipelines.family import Arguments, Family


def _calling(pipeline: Any, arguments: Arguments) -> AbstractContextManager[Arguments]:
    refuse_unread_negative(pipeline, arguments)
    return nullcontext(arguments)


FAMILY = Family(
    denoisers=("HunyuanVideoTransformer3DModel",),
    skip_list=lambda denoiser: ["proj_out"],  # not those of the single blocks
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    calling=_calling,
)
