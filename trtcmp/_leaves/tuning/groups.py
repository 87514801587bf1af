"""Groups layers, and searches for how many of the groups to keep in 16 bits.

Errors of separate layers are nearly independent, so their MSEs add, and the ranking predicts each
choice's gain in dB. Trials then only have to find the line from that prediction to the real PSNR.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Literal

import numpy as np

from trtcmp._bundle.manifest import Variant
from trtcmp._config.precisions import NVFP4
from trtcmp._core.compiler.kernels import macs_shares as macs_shares
from trtcmp._util.records import Record

LayerId = tuple[str, str]  # a component, and a module in it
Work = Literal["multiply-adds", "estimated time", "profiled time"]  # the measure of a group's saving

# A profile that finds less of the work than this has kernels that do not name their layers.
_LEAST_PROFILED_SHARE = 0.8
# A layer that is no faster in 8 bits is credited with this share of what its multiply-adds promise.
_LEAST_SAVING = 0.02
_ERROR_LEFT_IN_FP8 = 1 / 13  # FP8's MSE over NVFP4's, on normally distributed values

_MARGIN_DB = 0.25  # aimed above the target, and doubled after each miss
_LEAST_SLOPE = 0.25  # real dB for each predicted one
_NARROWING_TRIALS = 4  # after this many, the search settles for any choice that passed
_NOT_WORTH_A_TRIAL = 0.01  # a possible gain, as a share of all that quantization saves
_BUDGET_STEPS = 50_000


class LayerGroup(Record):
    """Layers that run one after another, and that are kept in more bits together or not at all."""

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
    """Make a group of each layer, and merge neighbours until there are at most `max_groups`.

    Groups stay even in size, break between modules where they can, and never span two components.
    """
    runs = [[layer] for layer in shares]

    def awkwardness(index: int) -> tuple[bool, int, int]:
        (component, last), (next_component, first) = runs[index][-1], runs[index + 1][0]
        depth = len(list(takewhile(bool, map(str.__eq__, last.split("."), first.split(".")))))
        return component != next_component, len(runs[index]) + len(runs[index + 1]), -depth

    while len(runs) > max(max_groups, len({component for component, _ in shares})):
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


def timed_savings(
    shares: Mapping[LayerId, float], saved_ms: Mapping[LayerId, float]
) -> dict[LayerId, float] | None:
    """Return each layer's saved time, or None if too few layers were timed.

    A layer without a time gets the one that its multiply-adds suggest.
    """
    timed = [layer for layer in shares if layer in saved_ms]
    covered, gained_ms = (
        sum(shares[layer] for layer in timed),
        sum(max(saved_ms[layer], 0) for layer in timed),
    )
    if covered < _LEAST_PROFILED_SHARE * sum(shares.values()) or not gained_ms:
        return None
    promised = {layer: share * gained_ms / covered for layer, share in shares.items()}
    return {layer: max(saved_ms.get(layer, ms), _LEAST_SAVING * ms) for layer, ms in promised.items()}


def with_savings(groups: Iterable[LayerGroup], savings: Mapping[LayerId, float]) -> list[LayerGroup]:
    return [group.with_(saving=sum(savings[layer] for layer in group.ids)) for group in groups]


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


def within_budget(ranking: Sequence[LayerGroup], most: int, min_share: float) -> list[LayerGroup]:
    """Choose the groups that remove the most error while `min_share` of the work stays quantized.

    Only the first `most` may be chosen. This is a knapsack problem, solved with the budget cut in small
    steps.
    """
    step = max(share_without(ranking, []) - min_share, 1e-12) / _BUDGET_STEPS
    sizes = [min(max(math.ceil(group.macs_share / step), 1), _BUDGET_STEPS + 1) for group in ranking[:most]]
    removed, taken = np.zeros(_BUDGET_STEPS + 1), []  # both indexed by the budget that is used
    for group, size in zip(ranking, sizes, strict=False):
        with_group = np.concatenate([np.full(size, -np.inf), removed[:-size] + group.mse])
        taken.append(with_group > removed)
        removed = np.maximum(removed, with_group)
    chosen, room = [], _BUDGET_STEPS
    for index in reversed(range(most)):
        if taken[index][room]:
            chosen.append(ranking[index])
            room -= sizes[index]
    return chosen[::-1]


def fewest_kept(
    ranking: Sequence[LayerGroup],
    most: int,
    target_db: float,
    score: Callable[[int], float],
    confirm: Callable[[int, int], float],
) -> int:
    """Find how few of the first groups must be kept in more bits to reach the target, up to `most`.

    Return the count that was confirmed last: one that met the target, or else the best that was found.
    `score(count)` gives the PSNR on the search's samples, and `confirm(count, attempt)` on fresh ones.
    """
    gains, tried = predicted_gains_db(ranking, most), {0: score(0)}

    def further(start: int, lacking_db: float, slope: float) -> int:
        """Return the first count after `start` that is predicted to make up for `lacking_db`."""
        needed_gain_db = gains[start] + lacking_db / slope
        return next((count for count in range(start + 1, most) if gains[count] >= needed_gain_db), most)

    def slope(low: int, high: int) -> float:
        return (tried[high] - tried[low]) / (gains[high] - gains[low]) if gains[high] > gains[low] else 1.0

    def cautious_slope() -> float:
        return min(max(slope(0, max(tried)), _LEAST_SLOPE), 1.0)

    # Keep more groups until a trial passes.
    low = high = 0
    while tried[high] < target_db and high < most:
        aim_db = target_db + _MARGIN_DB * 2 ** (len(tried) - 1)
        low, high = high, further(high, aim_db - tried[high], cautious_slope())
        tried[high] = score(high)
    if tried[high] < target_db:
        best = max(tried, key=tried.__getitem__)
        confirm(best, 0)
        return best

    # Look for a smaller count between the last that failed and the first that passed.
    while high - low > 1 and len(tried) <= _NARROWING_TRIALS:
        count = further(low, target_db + _MARGIN_DB - tried[low], slope(low, high))
        if sum(group.saving for group in ranking[count:high]) < _NOT_WORTH_A_TRIAL:
            break
        tried[count] = score(count)
        low, high = (low, count) if tried[count] >= target_db else (count, high)

    # Confirm it, and keep more groups for as long as fresh samples fall short.
    attempt = 0
    while (confirmed_db := confirm(high, attempt)) < target_db and high < most:
        attempt += 1
        high = further(high, target_db + _MARGIN_DB * 2**attempt - confirmed_db, cautious_slope())
    return high
