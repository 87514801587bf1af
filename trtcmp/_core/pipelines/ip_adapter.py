"""An IP-Adapter's scales as an input of the denoiser. diffusers keeps them as numbers in its processors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from trtcmp._core.pipelines.patching import replaced

SCALES = "ip_adapter_scales"  # a row for each attention, and a column for each adapter


@dataclass(frozen=True, eq=False)
class _Scale:
    """A processor skips its work if its scale equals 0, and a trace would freeze that answer."""

    value: torch.Tensor

    def __mul__(self, other: torch.Tensor) -> torch.Tensor:
        return self.value.to(other.dtype) * other


def processors(denoiser: torch.nn.Module) -> list[Any]:
    if getattr(denoiser, "encoder_hid_proj", None) is None:
        return []
    return [each for each in denoiser.modules() if hasattr(each, "to_k_ip") and isinstance(each.scale, list)]


def scale_argument(own: list[Any]) -> dict[str, torch.Tensor]:
    """As `set_ip_adapter_scale` left them."""
    return {SCALES: torch.tensor([each.scale for each in own], dtype=torch.float32)} if own else {}


@contextmanager
def scaled_by(denoiser: torch.nn.Module, scales: torch.Tensor | None) -> Iterator[None]:
    with ExitStack() as stack:
        for row, each in enumerate(processors(denoiser)) if scales is not None else ():
            assert scales is not None
            own = [_Scale(scales[row, column]) for column in range(len(each.scale))]
            stack.enter_context(replaced(each, "scale", own))
        yield
