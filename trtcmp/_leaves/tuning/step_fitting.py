"""Choosing the computed steps and fitting every step's weights, with no engine and no tensor of a run.

All that a step can take is a sum of recorded latents and outputs, so their inner products are all that
counts, and each is a short vector here. The skipped run is followed step by step. Each step's weights bring
its next latents nearest to the reference's, so a computed step also makes up for the errors before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from trtcmp._bundle.schedule import Kind, ScheduledStep, Term

_HISTORY = 3  # computed steps. Eight gain nothing.
_LEAST_RIDGE = 1e-7
_FARTHEST_MOVE = 2
_MOST_TRIED_STEPS = 200_000  # in all of one search's fits

Key = tuple[Kind, int]


@dataclass(frozen=True)
class Runs:
    """What the recorded runs of the reference and of the variant have shown."""

    # Over the reference's latents and outputs at each step, and then the variant's.
    products: np.ndarray
    response: np.ndarray  # [i, k]: of the latents after step i, to a change in step k's output
    starts: tuple[int, ...]  # the steps at which a denoiser takes over
    epsilon: float  # of the type that the outputs have when deployed

    def __len__(self) -> int:
        return len(self.response)

    @cached_property
    def vectors(self) -> np.ndarray:
        """[run, kind, step], with the inner products of what they stand for."""
        values, axes = np.linalg.eigh(self.products)
        return (axes * np.sqrt(values.clip(0))).reshape(2, 2, len(self), -1)


def fit(runs: Runs, computed: Sequence[int]) -> tuple[tuple[ScheduledStep, ...], float]:
    """Also its cost: the squared errors of the latents that the denoiser sees, and of the last."""
    weights, cost = _follow(runs, computed)
    terms = ([Term(kind=kind, step=at, weight=w) for (kind, at), w in each.items()] for each in weights)
    return tuple(
        ScheduledStep(computed=at in computed, terms=tuple(own)) for at, own in enumerate(terms)
    ), cost


def evenly(runs: Runs, count: int) -> list[int]:
    """Each denoiser's first step is among them."""
    spans = list(pairwise([*runs.starts, len(runs)]))
    counts = [1] * len(spans)
    while sum(counts) < count:
        counts[
            int(np.argmax([(end - start) / n for (start, end), n in zip(spans, counts, strict=True)]))
        ] += 1
    spaced = (np.linspace(*span, n, endpoint=False) for span, n in zip(spans, counts, strict=True))
    return [int(at + 0.5) for each in spaced for at in each]


def searched(runs: Runs, count: int) -> list[int]:
    """From even spacing, one step moves at a time for as long as that lowers the cost."""
    best, tries = evenly(runs, count), _MOST_TRIED_STEPS // len(runs)
    least, moved = _follow(runs, best)[1], True
    while moved and tries > 0:
        moved = False
        for place, move in product(range(count), range(-_FARTHEST_MOVE, _FARTHEST_MOVE + 1)):
            to = best[place] + move
            if best[place] in runs.starts or to in best or not 0 < to < len(runs):
                continue
            tried, tries = sorted([*best[:place], to, *best[place + 1 :]]), tries - 1
            if (cost := _follow(runs, tried)[1]) < least:
                best, least, moved = tried, cost, True
    return best


def _follow(runs: Runs, computed: Sequence[int]) -> tuple[list[dict[Key, float]], float]:
    (latents, outputs), (own_latents, own_outputs) = runs.vectors
    ridge = max(_LEAST_RIDGE, runs.epsilon**2 / 16)  # so that no weight lifts 16-bit rounding into view
    held: dict[Key, np.ndarray] = {}
    changes, drift = np.zeros_like(outputs), np.zeros_like(outputs[0])  # from the reference's
    weights, history, cost = [], list[int](), 0.0
    for at, response in enumerate(runs.response):
        history = [] if at in runs.starts else history[-_HISTORY:]
        held["latents", at] = latents[at] + drift
        keys: list[Key] = [("latents", at), *product(("output", "latents"), history)]  # type: ignore[list-item]
        if at in computed:
            # The denoiser is taken to answer a change in its latents by their overall slope.
            slope = outputs[at] @ latents[at] / max(latents[at] @ latents[at], 1e-30)
            held["output", at] = own_outputs[at] + slope * (held["latents", at] - own_latents[at])
            keys.append(("output", at))
            history.append(at)
            cost += drift @ drift
        carried = response[:at] @ changes[:at]
        wanted = outputs[at] - (carried / response[at] if response[at] else 0)
        terms = np.array([held[key] for key in keys])
        found = np.array(
            [float(key == ("output", history[-1])) for key in keys]
        )  # reuse, where data says no more
        normal = terms @ terms.T
        normal += np.diag(ridge * normal.diagonal() + 1e-30)
        found += np.linalg.solve(normal, terms @ (wanted - found @ terms))
        changes[at] = found @ terms - outputs[at]
        drift = carried + response[at] * changes[at]
        weights.append(dict(zip(keys, found.tolist(), strict=True)))
    return weights, float(cost + drift @ drift)
