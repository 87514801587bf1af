"""One rank's share of a weight. A build stores it, and a swapped LoRA sends it."""

from collections.abc import Mapping

import torch

from trtcmp._bundle.manifest import WeightSlice
from trtcmp._core.graph.weight_inputs import FACTORS, PACKED, ROW_SUMS


def is_partial_sum(name: str, slices: Mapping[str, WeightSlice]) -> bool:
    """Tell whether an initializer holds sums over a layer's inputs, of which this rank has only some."""
    layer, _, ending = name.rpartition(".")
    packed = slices.get(f"{layer}.{PACKED}")
    return ending == ROW_SUMS and packed is not None and packed.axis == -1


def share_of(name: str, whole: Mapping[str, torch.Tensor], slices: Mapping[str, WeightSlice]) -> torch.Tensor:
    """Return what a rank holds in place of one of the unsplit graph's initializers."""
    weight, layer = whole[name], name.rpartition(".")[0]
    if is_partial_sum(name, slices):
        sums = share_of(f"{layer}.{PACKED}", whole, slices).float().sum(1)
        for key in filter(whole.__contains__, (f"{layer}.weight_scale", f"{layer}.{FACTORS}")):
            sums *= whole[key].float().flatten()
        return sums.to(weight.dtype).reshape(weight.shape)
    if (kept := slices.get(name)) is None:
        return weight
    return torch.cat([weight.narrow(kept.axis, start, end - start) for start, end in kept.ranges], kept.axis)
