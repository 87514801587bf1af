"""FLUX.1, dev and schnell."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from trtcmp._errors import InputError
from trtcmp._models.adapting import unrounded_conditions
from trtcmp._models.family import Arguments, Family


def _unrounded(module: torch.nn.Module | None) -> AbstractContextManager[Any]:
    if not hasattr(module, "time_text_embed"):
        return nullcontext()
    return unrounded_conditions(module, {"timestep": 1000, "guidance": 1000})


@contextmanager
def _calling(pipeline: Any, arguments: Arguments) -> Iterator[Arguments]:
    if "negative_prompt" in arguments and arguments.get("true_cfg_scale", 1) <= 1:
        raise InputError(
            "A negative prompt would have no effect: FLUX reads one only under true guidance. "
            "Leave it out, or add --pipeline-arg true_cfg_scale=4."
        )
    if arguments.get("guidance_scale", 0) > 1 and not pipeline.transformer.config.guidance_embeds:
        raise InputError(
            f"--guidance-scale {arguments['guidance_scale']:g} would have no effect: this FLUX, "
            "like schnell, has no guidance input. Leave it out."
        )
    with ExitStack() as stack:  # so that PyTorch in BF16 is a fair baseline for the graphs
        for name in ("transformer", "controlnet"):
            stack.enter_context(_unrounded(getattr(pipeline, name, None)))
        yield arguments


FAMILY = Family(
    denoisers=("FluxTransformer2DModel",),
    skip_list=lambda denoiser: ["proj_out"],  # not those of the single blocks
    dtype="bfloat16",
    fp32_inputs=("guidance",),
    calling=_calling,
    exporting=_unrounded,
)
