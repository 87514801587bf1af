"""Spends a --min-quantized budget on the groups of layers that remove the most error."""

import math
from collections.abc import Sequence

import numpy as np

from trtcmp._leaves.ranking.groups import LayerGroup, share_without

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
