"""Searches for how many of the ranked groups of layers to keep in 16 bits.

The ranking predicts each choice's gain in dB. Trials then only have to find the line from that prediction to
the real PSNR.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trtcmp._leaves.ranking.groups import LayerGroup, predicted_gains_db, share_without

_MARGIN_DB = 0.25  # aimed above the target, and doubled after each miss
_LEAST_SLOPE = 0.25  # real dB for each predicted one
_NARROWING_TRIALS = 4  # after this many, the search settles for any choice that passed
_NOT_WORTH_A_TRIAL = 0.01  # a possible gain, as a share of all that quantization saves
_BUDGET_STEPS = 50_000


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
