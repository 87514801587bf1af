"""Stores calls in safetensors files, under names such as "0/input/sample" and "0/output/output"."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import ComponentInfo

Tensors = dict[str, torch.Tensor]

# PyTorch's outputs, which a stage leaves beside its graph for the check. The bundle does not keep them.
EXPECTED = "expected.safetensors"
STOCK = "stock"  # the group that holds eager PyTorch's sample, in the first component's golden calls


def storable(groups: Mapping[str, Mapping[str, torch.Tensor]], *, fp32: bool = False) -> Tensors:
    """Copy groups of tensors to the host, and name each "GROUP/NAME". With `fp32`, floats become FP32."""
    return {
        f"{group}/{name}": tensor.to(
            "cpu", torch.float32 if fp32 and tensor.is_floating_point() else tensor.dtype, copy=True
        ).contiguous()
        for group, tensors in groups.items()
        for name, tensor in tensors.items()
    }


def save_groups(path: Path, groups: Mapping[str, Mapping[str, torch.Tensor]]) -> Path:
    """Write groups of tensors in one file, with floats in FP32, and return its path."""
    save_file(storable(groups, fp32=True), path)
    return path


def load_group(path: Path, group: str) -> Tensors:
    """Read one group's tensors, without the group's name in theirs."""
    with safe_open(path, "pt") as stored:
        names = filter(lambda name: name.startswith(f"{group}/"), stored.keys())
        return {name.removeprefix(f"{group}/"): stored.get_tensor(name) for name in names}


@dataclass(frozen=True)
class GoldenCall:
    """A component's call that a bundle stores, with PyTorch's outputs."""

    index: int  # among the component's calls in one sample
    inputs: Tensors
    outputs: Tensors


def eager_frames(bundle: Bundle) -> np.ndarray:
    """Return the key frames of the sample that eager PyTorch made during the build."""
    path = next(iter(bundle.manifest.recorded.values())).controls
    return load_group(bundle.file(path), STOCK)["frames"].numpy()


def golden_calls(bundle: Bundle, component: str) -> list[GoldenCall]:
    """Return a component's golden calls. A pack that withholds them has none."""
    if bundle.manifest.packed.withheld_calls:
        return []
    recorded = bundle.manifest.recorded[component]
    return read_golden_calls(bundle.file(recorded.controls), recorded)


def read_golden_calls(path: Path, recorded: ComponentInfo) -> list[GoldenCall]:
    return [
        GoldenCall(index, load_group(path, f"{number}/input"), load_group(path, f"{number}/output"))
        for number, index in enumerate(recorded.control_calls)
    ]
