"""The class `trtcmp.Model`. This module imports nothing heavy, since `import trtcmp` must be instant."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Model:
    """Your own denoiser and the function that drives it, for `build` and `compare`.

    `sample(denoiser, generators, **options)` makes one output for each of the CPU `generators`, and
    draws that output's noise from it. It returns values from 0 to 1, as [B, C, H, W] for images or
    [B, F, C, H, W] for video. The keyword parameters that it declares are the options that it takes:
    `prompt`, `height`, `num_inference_steps` and the like by name, and any others in `pipeline_args`.

    Every call of the denoiser must have the same shapes, and whatever changes between calls must be a
    tensor. An argument named `timestep` stays in FP32.
    """

    denoiser: "torch.nn.Module"
    sample: "Callable[..., torch.Tensor]"
