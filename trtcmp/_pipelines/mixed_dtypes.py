"""Running a pipeline whose components differ in dtype. Stock pipelines pass tensors on as they are."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from trtcmp._formats.precisions import FLOAT_DTYPES
from trtcmp._pipelines.calls import TIMESTEP
from trtcmp._pipelines.family import Arguments, family_of
from trtcmp._pipelines.patching import wrapped


def widen_components(pipeline: Any, built: Sequence[str], precisions: Mapping[str, str]) -> None:
    """Give the components of a 16-bit pipeline the dtypes to calibrate in.

    A VAE decoder runs once a sample, so it gets FP32: there an overflow of FP16 can be measured.
    """
    for name in built:
        if name == "vae_decoder":
            _widen_vae(pipeline.vae)
        elif dtype := FLOAT_DTYPES.get(precisions.get(name, "")):
            torch.nn.Module.to(getattr(pipeline, name), getattr(torch, dtype))


def _widen_vae(vae: Any) -> None:
    encode = vae.float().encode
    vae.encode = lambda x, *args, **kwargs: encode(x.float(), *args, **kwargs)


def narrowing_layers() -> AbstractContextManager[None]:
    """For a recorded call. Its timestep is in FP32, and some denoisers give that type to its embedding."""

    def linear(original: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        wider = input.dtype == torch.float32 and weight.dtype in (torch.float16, torch.bfloat16)
        return original(input.to(weight.dtype) if wider else input, weight, bias)

    return wrapped(functional, "linear", linear)


def in_own_dtype(pipeline: Any, module: Any, arguments: Arguments) -> Arguments:
    """In a pipeline of several dtypes, cast a call's tensors as the component's engine would."""
    dtypes = {getattr(each, "dtype", None) for each in pipeline.components.values()} - {None}
    if len(dtypes) < 2:
        return arguments
    dtype, kept = module.dtype, (TIMESTEP, *family_of(pipeline).fp32_inputs)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return {
        name: value if name in kept else tree_map_only(torch.Tensor, cast, value)
        for name, value in arguments.items()
    }
