"""Groups of layers, their order, and the gain that is predicted from keeping them in more bits.

Errors of separate layers are nearly independent, so their MSEs add. This module imports no torch.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from trtcmp._bundle.manifest import Variant
from trtcmp._config.precisions import NVFP4
from trtcmp._core.compiler.kernels import LayerId
from trtcmp._util.records import Record

Work = Literal["multiply-adds", "estimated time", "profiled time"]  # the measure of a group's saving

_BLOCK_NUMBER = re.compile(r"\.\d+(?=\.|$)")  # without these, a layer's name tells its kind
_ERROR_LEFT_IN_FP8 = 1 / 13  # FP8's MSE over NVFP4's, on normally distributed values


class LayerGroup(Record):
    """Similar layers that are measured together, and are kept in more bits together or not at all."""

    component: str
    layers: tuple[str, ...]
    macs_share: float  # the share of multiply-adds that leaves the narrowest format if it is kept
    to_bits: Literal[8, 16] = 16
    saving: float = 0.0  # its share of all that the variant's quantization saves
    mse: float = 0.0  # the error in a typical sample's output when only this group is quantized

    @property
    def ids(self) -> list[LayerId]:
        return [(self.component, name) for name in self.layers]

    @property
    def label(self) -> str:
        return self.layers[0] if len(self.layers) == 1 else f"{self.layers[0]} to {self.layers[-1]}"


@dataclass(frozen=True)
class Ranking:
    """The groups of a variant's quantized layers, with the worst to quantize first."""

    groups: list[LayerGroup]  # in the order in which they are kept in more bits
    keepable: int  # how many of the first may be kept
    work: Work
    slower: int  # how many of the first are estimated to be slower in 8 bits


def in_nvfp4(variant: Variant) -> set[LayerId]:
    """Return the variant's layers that are in NVFP4."""
    return {
        (name, layer)
        for name, component in variant.components.items()
        for layer, precision in component.quantized.items()
        if precision == NVFP4.name
    }


def share_without(groups: Iterable[LayerGroup], kept: Iterable[LayerGroup]) -> float:
    """Return the share of multiply-adds that stays quantized when `kept` are in more bits."""
    return round(sum(group.macs_share for group in groups) - sum(group.macs_share for group in kept), 9)


def make_groups(shares: Mapping[LayerId, float], max_groups: int) -> list[LayerGroup]:
    """Make a group of each layer, and merge groups until there are at most `max_groups`.

    Layers of one kind in neighbouring blocks merge first, since they tend to lose and to save alike. Groups
    stay even in size, and never span two components.
    """
    kinds = {layer: (layer[0], *_BLOCK_NUMBER.sub("", layer[1]).split(".")) for layer in shares}
    components, kind_order = [component for component, _ in shares], list(dict.fromkeys(kinds.values()))
    layers = sorted(shares, key=lambda layer: (components.index(layer[0]), kind_order.index(kinds[layer])))
    runs = [[layer] for layer in layers]

    def awkwardness(index: int) -> tuple[bool, bool, int, int]:
        last, first = kinds[runs[index][-1]], kinds[runs[index + 1][0]]
        depth = len(list(takewhile(bool, map(str.__eq__, last, first))))
        return last[0] != first[0], last != first, len(runs[index]) + len(runs[index + 1]), -depth

    while len(runs) > max(max_groups, len(set(components))):
        index = min(range(len(runs) - 1), key=awkwardness)
        runs[index : index + 2] = [runs[index] + runs[index + 1]]
    return [
        LayerGroup(
            component=run[0][0],
            layers=tuple(name for _, name in run),
            macs_share=sum(shares[layer] for layer in run),
        )
        for run in runs
    ]


def by_way_of_fp8(group: LayerGroup) -> list[LayerGroup]:
    """Split an NVFP4 group into its two moves: to FP8, and from there to 16 bits.

    A matrix product is taken to need half the time at each halving of its bits.
    """
    fp8_mse = group.mse * _ERROR_LEFT_IN_FP8
    first = group.with_(to_bits=8, mse=group.mse - fp8_mse, saving=group.saving / 2)
    return [first, group.with_(macs_share=0.0, mse=fp8_mse)]


def ranked(groups: Sequence[LayerGroup]) -> tuple[list[LayerGroup], int]:
    """Order the groups by their error for each unit of saving, and count how many may be kept in more bits.

    The best group of each component comes last and stays quantized, or there would be no quantized graph
    left.
    """
    total = sum(group.saving for group in groups)
    weighed = [group.with_(saving=group.saving / total) for group in groups]
    weighed.sort(key=lambda group: -group.mse / max(group.saving, 1e-15))
    staying = list({group.component: group for group in weighed}.values())
    keepable = [group for group in weighed if group not in staying]
    return keepable + staying, len(keepable)


def predicted_gains_db(ranking: Sequence[LayerGroup], most: int) -> list[float]:
    """Predict the gain in PSNR from keeping the first 0, 1, ... `most` groups in more bits."""
    remaining = [max(sum(group.mse for group in ranking[count:]), 1e-20) for count in range(most + 1)]
    return [10 * math.log10(remaining[0] / mse) for mse in remaining]
