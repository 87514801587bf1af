"""Calls on disk: safetensors files whose names are paths, as in "0/input/sample" and "0/output/output"."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from trtcmp._bundle.bundle import Bundle

Tensors = dict[str, torch.Tensor]

# PyTorch's answers, which a stage leaves beside its graph for the check that follows. Not shipped.
EXPECTED = "expected.safetensors"
STOCK = "stock"  # the group that holds a whole sample, beside the first component's controls


def storable(groups: Mapping[str, Mapping[str, torch.Tensor]], *, wide: bool = False) -> Tensors:
    """Copies on the host, named "GROUP/NAME". With `wide`, every floating type becomes FP32."""
    return {
        f"{group}/{name}": t.to(
            "cpu", torch.float32 if wide and t.is_floating_point() else t.dtype, copy=True
        ).contiguous()
        for group, tensors in groups.items()
        for name, t in tensors.items()
    }


def save_groups(path: Path, groups: Mapping[str, Mapping[str, torch.Tensor]]) -> Path:
    save_file(storable(groups, wide=True), path)
    return path


def load_group(path: Path, group: str) -> Tensors:
    with safe_open(path, "pt") as stored:
        names = filter(lambda name: name.startswith(f"{group}/"), stored.keys())
        return {name.removeprefix(f"{group}/"): stored.get_tensor(name) for name in names}


@dataclass(frozen=True)
class GoldenCall:
    """One that a bundle stores, with PyTorch's outputs."""

    index: int  # among the component's calls in one sample
    inputs: Tensors
    outputs: Tensors


def stock_frames(bundle: Bundle) -> np.ndarray:
    """The key frames of the manifest's stock sample."""
    controls = next(iter(bundle.manifest.recorded.values())).controls
    return load_group(bundle.file(controls), STOCK)["frames"].numpy()


def control_calls(bundle: Bundle, component: str) -> list[GoldenCall]:
    """A pack may have none."""
    if bundle.manifest.packed.withheld_calls:
        return []
    recorded = bundle.manifest.recorded[component]
    path, calls = bundle.file(recorded.controls), enumerate(recorded.control_calls)
    return [
        GoldenCall(at, load_group(path, f"{i}/input"), load_group(path, f"{i}/output")) for i, at in calls
    ]
