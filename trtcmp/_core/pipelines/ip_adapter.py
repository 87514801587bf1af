"""Making an IP-Adapter's scales an input of the denoiser, so that they can change without a rebuild.

diffusers keeps them as Python numbers in its attention processors, where a trace would freeze them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from trtcmp._core.pipelines.patching import replaced

if TYPE_CHECKING:
    from diffusers.models.attention_processor import AttentionProcessor

# The name of the input, which has a row for each attention and a column for each adapter.
SCALES = "ip_adapter_scales"


@dataclass(frozen=True, eq=False)
class _Scale:
    """A scale that never equals 0. At 0 a processor skips its work, and a trace would freeze that choice."""

    value: torch.Tensor

    def __mul__(self, other: torch.Tensor) -> torch.Tensor:
        return self.value.to(other.dtype) * other


def processors(denoiser: torch.nn.Module) -> "list[AttentionProcessor]":
    """Return the denoiser's IP-Adapter attention processors. Each has a list of scales, one per adapter."""
    if getattr(denoiser, "encoder_hid_proj", None) is None:
        return []
    return [
        module
        for module in denoiser.modules()
        if hasattr(module, "to_k_ip") and isinstance(module.scale, list)
    ]


def scale_argument(ip_processors: Sequence[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Return the denoiser's extra argument, with the scales that `set_ip_adapter_scale` last set."""
    scales = [processor.scale for processor in ip_processors]
    return {SCALES: torch.tensor(scales, dtype=torch.float32)} if scales else {}


@contextmanager
def scaled_by(denoiser: torch.nn.Module, scales: torch.Tensor | None) -> Iterator[None]:
    """Make the processors read their scales from this tensor for the block. None changes nothing."""
    with ExitStack() as stack:
        if scales is not None:
            for row, processor in enumerate(processors(denoiser)):
                traceable = [_Scale(scales[row, column]) for column in range(len(processor.scale))]
                stack.enter_context(replaced(processor, "scale", traceable))
        yield
