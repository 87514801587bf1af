"""Putting a pipeline on its device."""

from typing import Any

import torch

from trtcmp._errors import InputError


def place(pipeline: Any, device: torch.device, *, offload: bool = False) -> None:
    """With `offload`, each component is on the GPU only while it runs."""
    if not offload:
        pipeline.to(device)
    elif device.type == "cpu":
        raise InputError(
            "--offload would have no effect: the pipeline is not running on a GPU. Leave it out."
        )
    else:
        pipeline.enable_model_cpu_offload(device=device)
