"""How many of the ranked groups to return to 16 bits, in few trials.

Errors of separate layers are nearly independent, so their MSEs add, and the ranking predicts each
choice's gain in dB. Trials then only have to find the line from that prediction to the real PSNR.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trtcmp._tune.groups import Group, share_without

_MARGIN_DB = 0.25  # aimed above the target, and doubled after each miss
_LEAST_SLOPE = 0.25  # real dB for each predicted one
_NARROWING_TRIALS = 4  # after this many, the search settles for any choice that passed
_NOT_WORTH_A_TRIAL = 0.01  # of all that quantization saves
_BUDGET_STEPS = 50_000


def predicted_gains_db(ranking: Sequence[Group], most: int) -> list[float]:
    """For returning the first 0, 1, ... `most` groups."""
    left = [max(sum(group.mse for group in ranking[count:]), 1e-20) for count in range(most + 1)]
    return [10 * math.log10(left[0] / mse) for mse in left]


def within_budget(ranking: Sequence[Group], most: int, min_share: float) -> list[Group]:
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
    ranking: Sequence[Group],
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
