"""The calls that a bundle stores with PyTorch's outputs."""

from dataclasses import dataclass

import torch
from safetensors.torch import load_file

from trtcmp._bundle.store import Bundle


@dataclass(frozen=True)
class ControlCall:
    index: int  # among the component's calls in one sample
    inputs: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]


def control_calls(bundle: Bundle, component: str) -> list[ControlCall]:
    recorded = bundle.manifest.recorded[component]
    stored = load_file(bundle.file(recorded.controls))

    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)
        }

    calls = enumerate(recorded.control_calls)
    return [ControlCall(index, under(f"{i}/input/"), under(f"{i}/output/")) for i, index in calls]
