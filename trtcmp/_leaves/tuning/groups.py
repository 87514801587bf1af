"""Groups of layers, and the search for how many of them to keep in 16 bits.

Errors of separate layers are nearly independent, so their MSEs add, and the ranking predicts each
choice's gain in dB. Trials then only have to find the line from that prediction to the real PSNR.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Literal

import numpy as np

from trtcmp._bundle.manifest import Manifest, Variant
from trtcmp._config.precisions import NVFP4
from trtcmp._util.records import Record

LayerId = tuple[str, str]  # a component, and a module in it
Work = Literal["multiply-adds", "estimated time", "profiled time"]  # what a group's saving is of

# A profile that finds less of the work than this has kernels that do not name their layers.
_LEAST_PROFILED_SHARE = 0.8
# Of what its multiply-adds promise: all that a layer which 8 bits make no faster is said to save.
_LEAST_SAVING = 0.02
_ERROR_LEFT_IN_FP8 = 1 / 13  # of NVFP4's, on normally distributed values


_MARGIN_DB = 0.25  # aimed above the target, and doubled after each miss
_LEAST_SLOPE = 0.25  # real dB for each predicted one
_NARROWING_TRIALS = 4  # after this many, the search settles for any choice that passed
_NOT_WORTH_A_TRIAL = 0.01  # of all that quantization saves
_BUDGET_STEPS = 50_000


class LayerGroup(Record):
    """Layers that run one after another, and go back to more bits together."""

    component: str
    layers: tuple[str, ...]
    macs_share: float  # that leaves the variant's narrowest format
    to_bits: Literal[8, 16] = 16
    saving: float = 0.0  # its part of all that the variant's quantization saves
    mse: float = 0.0  # of a typical sample's output, when only this group is quantized

    @property
    def ids(self) -> list[LayerId]:
        return [(self.component, name) for name in self.layers]

    @property
    def label(self) -> str:
        return self.layers[0] if len(self.layers) == 1 else f"{self.layers[0]} to {self.layers[-1]}"


def macs_shares(manifest: Manifest, variant: Variant) -> dict[LayerId, float]:
    """Each quantized layer's share of a sample's multiply-adds, in the order in which they run.

    The whole is every Conv and Linear of the quantized components, and the attentions that are quantized.
    """
    macs = {
        (part, name): layer.macs * manifest.recorded[part].calls_per_sample
        for part, component in variant.components.items()
        for name, layer in manifest.recorded[part].layers.items()
        if component.precision and (layer.kind != "attention" or name in component.quantized)
    }
    total = sum(macs.values())
    return {
        (part, name): count / total
        for (part, name), count in macs.items()
        if name in variant.components[part].quantized
    }


def in_nvfp4(variant: Variant) -> set[LayerId]:
    components = variant.components.items()
    return {(part, name) for part, c in components for name, own in c.quantized.items() if own == NVFP4.name}


def share_without(groups: Iterable[LayerGroup], returned: Iterable[LayerGroup]) -> float:
    return round(sum(g.macs_share for g in groups) - sum(g.macs_share for g in returned), 9)


def make_groups(shares: Mapping[LayerId, float], most: int) -> list[LayerGroup]:
    """One for each layer or, beyond `most`, groups of even size that break between modules if they can."""
    runs = [[layer] for layer in shares]

    def awkwardness(at: int) -> tuple[bool, int, int]:
        (part, last), (next_part, first) = runs[at][-1], runs[at + 1][0]
        depth = len(list(takewhile(bool, map(str.__eq__, last.split("."), first.split(".")))))
        return part != next_part, len(runs[at]) + len(runs[at + 1]), -depth

    while len(runs) > max(most, len({part for part, _ in shares})):
        at = min(range(len(runs) - 1), key=awkwardness)
        runs[at : at + 2] = [runs[at] + runs[at + 1]]
    return [
        LayerGroup(
            component=run[0][0],
            layers=tuple(name for _, name in run),
            macs_share=sum(shares[layer] for layer in run),
        )
        for run in runs
    ]


def timed_savings(
    shares: Mapping[LayerId, float], saved_ms: Mapping[LayerId, float]
) -> dict[LayerId, float] | None:
    """Each layer's saved time, filled in by multiply-adds where there is none. None if too few have one."""
    timed = [layer for layer in shares if layer in saved_ms]
    covered, gained_ms = sum(shares[layer] for layer in timed), sum(max(saved_ms[t], 0) for t in timed)
    if covered < _LEAST_PROFILED_SHARE * sum(shares.values()) or not gained_ms:
        return None
    promised = {layer: share * gained_ms / covered for layer, share in shares.items()}
    return {layer: max(saved_ms.get(layer, ms), _LEAST_SAVING * ms) for layer, ms in promised.items()}


def with_savings(groups: Iterable[LayerGroup], savings: Mapping[LayerId, float]) -> list[LayerGroup]:
    return [group.with_(saving=sum(savings[layer] for layer in group.ids)) for group in groups]


def by_way_of_fp8(group: LayerGroup) -> list[LayerGroup]:
    """An NVFP4 group's two steps back. A product takes half the time at each halving of its bits."""
    left = group.mse * _ERROR_LEFT_IN_FP8
    first = group.with_(to_bits=8, mse=group.mse - left, saving=group.saving / 2)
    return [first, group.with_(macs_share=0.0, mse=left)]


def ranked(groups: Sequence[LayerGroup]) -> tuple[list[LayerGroup], int]:
    """The groups, with the most error for the least saving first, and how many of them may be returned.

    The best group of each component comes last and stays, or there would be no quantized graph left.
    """
    total = sum(group.saving for group in groups)
    weighed = [group.with_(saving=group.saving / total) for group in groups]
    weighed.sort(key=lambda group: -group.mse / max(group.saving, 1e-15))
    staying = list({group.component: group for group in weighed}.values())
    free = [group for group in weighed if group not in staying]
    return free + staying, len(free)


def predicted_gains_db(ranking: Sequence[LayerGroup], most: int) -> list[float]:
    """For returning the first 0, 1, ... `most` groups."""
    left = [max(sum(group.mse for group in ranking[count:]), 1e-20) for count in range(most + 1)]
    return [10 * math.log10(left[0] / mse) for mse in left]


def within_budget(ranking: Sequence[LayerGroup], most: int, min_share: float) -> list[LayerGroup]:
    """The groups that remove most error while `min_share` stays quantized: a knapsack, solved in steps."""
    step = max(share_without(ranking, []) - min_share, 1e-12) / _BUDGET_STEPS
    sizes = [min(max(math.ceil(group.macs_share / step), 1), _BUDGET_STEPS + 1) for group in ranking[:most]]
    removed, taken = np.zeros(_BUDGET_STEPS + 1), []  # both by the room that is used
    for group, size in zip(ranking, sizes, strict=False):
        with_group = np.concatenate([np.full(size, -np.inf), removed[:-size] + group.mse])
        taken.append(with_group > removed)
        removed = np.maximum(removed, with_group)
    chosen, room = [], _BUDGET_STEPS
    for at in reversed(range(most)):
        if taken[at][room]:
            chosen.append(ranking[at])
            room -= sizes[at]
    return chosen[::-1]


def fewest_returned(
    ranking: Sequence[LayerGroup],
    most: int,
    target_db: float,
    score: Callable[[int], float],
    confirm: Callable[[int, int], float],
) -> int:
    """The count that was confirmed last: one that met the target, or else the best that was found.

    `score(count)` is the PSNR on the search's samples; `confirm(count, attempt)` is on fresh ones.
    """
    gains, tried = predicted_gains_db(ranking, most), {0: score(0)}

    def further(start: int, lacking_db: float, slope: float) -> int:
        wanted = gains[start] + lacking_db / slope
        return next((count for count in range(start + 1, most) if gains[count] >= wanted), most)

    def slope(low: int, high: int) -> float:
        return (tried[high] - tried[low]) / (gains[high] - gains[low]) if gains[high] > gains[low] else 1.0

    def cautious_slope() -> float:
        return min(max(slope(0, max(tried)), _LEAST_SLOPE), 1.0)

    low = high = 0
    while tried[high] < target_db and high < most:
        aim_db = target_db + _MARGIN_DB * 2 ** (len(tried) - 1)
        low, high = high, further(high, aim_db - tried[high], cautious_slope())
        tried[high] = score(high)
    if tried[high] < target_db:
        best = max(tried, key=tried.__getitem__)
        confirm(best, 0)
        return best

    while high - low > 1 and len(tried) <= _NARROWING_TRIALS:
        count = further(low, target_db + _MARGIN_DB - tried[low], slope(low, high))
        if sum(group.saving for group in ranking[count:high]) < _NOT_WORTH_A_TRIAL:
            break
        tried[count] = score(count)
        low, high = (low, count) if tried[count] >= target_db else (count, high)

    attempt = 0
    while (found_db := confirm(high, attempt)) < target_db and high < most:
        attempt += 1
        high = further(high, target_db + _MARGIN_DB * 2**attempt - found_db, cautious_slope())
    return high
