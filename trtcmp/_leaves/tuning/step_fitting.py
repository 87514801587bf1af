"""Chooses the computed steps and fits every step's weights, without running an engine.

A step gives the scheduler a weighted sum of latents and outputs, so least squares needs only their inner
products. Each tensor is therefore replaced by a short vector with the same products. The run with skipped
steps is simulated step by step. Each step's weights bring its next latents nearest to the reference's, so a
computed step also makes up for the errors before it.

The simulation takes the denoiser's outputs from a recorded trial run. The first fit has only the reference's
run for that. A later one has a run that followed the fit before it, and so knows the real errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from trtcmp._bundle.schedule import Kind, ScheduledStep, Term

_HISTORY = 3  # how many earlier computed steps a step draws on. Eight are no better.
_LEAST_RIDGE = 1e-7
_FARTHEST_MOVE = 2
_MOST_TRIED_STEPS = 200_000  # in all of one search's fits

_KINDS: tuple[Kind, ...] = ("output", "latents")

Key = tuple[Kind, int]  # the latents or the output of one step


@dataclass(frozen=True)
class RecordedRuns:
    """What a full run of the reference and a trial run of the same samples have shown."""

    # The inner products of the reference's latents and outputs at each step, and then the trial run's.
    products: np.ndarray
    response: np.ndarray  # [i, k]: how the latents after step i change with step k's output
    starts: tuple[int, ...]  # the steps at which a denoiser takes over
    epsilon: float  # the machine epsilon of the deployed outputs' dtype

    def __len__(self) -> int:
        return len(self.response)

    @cached_property
    def vectors(self) -> np.ndarray:
        """Short vectors with the recorded tensors' inner products, indexed by run, kind and step."""
        values, axes = np.linalg.eigh(self.products)
        return (axes * np.sqrt(values.clip(0))).reshape(2, 2, len(self), -1)


def fit(runs: RecordedRuns, computed: Sequence[int]) -> tuple[tuple[ScheduledStep, ...], float]:
    """Fit every step's weights for these computed steps, and return the steps with the fit's cost."""
    weights, cost = _simulate(runs, computed)
    steps = (
        ScheduledStep(
            computed=index in computed,
            terms=tuple(Term(kind=kind, step=step, weight=weight) for (kind, step), weight in terms.items()),
        )
        for index, terms in enumerate(weights)
    )
    return tuple(steps), cost


def spaced(runs: RecordedRuns, count: int, power: float = 1) -> list[int]:
    """Space this many computed steps: evenly, or with a `power` above 1 more densely at the start.

    Each denoiser's first step is among them.
    """
    spans = list(pairwise([*runs.starts, len(runs)]))
    counts = [1] * len(spans)
    while sum(counts) < count:
        gaps = [(end - start) / n for (start, end), n in zip(spans, counts, strict=True)]
        counts[gaps.index(max(gaps))] += 1
    return [
        start + max(int((end - start) * (index / n) ** power + 0.5), index)
        for (start, end), n in zip(spans, counts, strict=True)
        for index in range(n)
    ]


def searched(runs: RecordedRuns, count: int) -> list[int]:
    """Start from even spacing, and move one computed step at a time for as long as that lowers the cost."""
    best, tries = spaced(runs, count), _MOST_TRIED_STEPS // len(runs)
    least_cost, moved = _simulate(runs, best)[1], True
    while moved and tries > 0:
        moved = False
        for index, move in product(range(count), range(-_FARTHEST_MOVE, _FARTHEST_MOVE + 1)):
            step = best[index] + move
            if best[index] in runs.starts or step in best or not 0 < step < len(runs):
                continue
            tried, tries = sorted([*best[:index], step, *best[index + 1 :]]), tries - 1
            if (cost := _simulate(runs, tried)[1]) < least_cost:
                best, least_cost, moved = tried, cost, True
    return best


def _simulate(runs: RecordedRuns, computed: Sequence[int]) -> tuple[list[dict[Key, float]], float]:
    """Simulate a run that computes only these steps, and return each step's weights and the cost.

    The cost is the squared error of the latents at each computed step, and of the final latents.
    """
    (latents, outputs), (trial_latents, trial_outputs) = runs.vectors
    ridge = max(_LEAST_RIDGE, runs.epsilon**2 / 16)  # so that no weight lifts 16-bit rounding into view
    vectors: dict[Key, np.ndarray] = {}
    changes, drift = np.zeros_like(outputs), np.zeros_like(outputs[0])  # both against the reference
    weights, history, cost = [], list[int](), 0.0
    for step, response in enumerate(runs.response):
        history = [] if step in runs.starts else history[-_HISTORY:]
        vectors["latents", step] = latents[step] + drift
        keys: list[Key] = [("latents", step), *product(_KINDS, history)]
        if step in computed:
            # The denoiser is taken to answer a change in its latents by their overall slope.
            slope = outputs[step] @ latents[step] / max(latents[step] @ latents[step], 1e-30)
            vectors["output", step] = trial_outputs[step] + slope * (
                vectors["latents", step] - trial_latents[step]
            )
            keys.append(("output", step))
            history.append(step)
            cost += drift @ drift
        carried = response[:step] @ changes[:step]
        target = outputs[step] - (carried / response[step] if response[step] else 0)
        terms = np.array([vectors[key] for key in keys])
        # The ridge pulls towards reusing the last output, where the data says no more.
        solution = np.array([float(key == ("output", history[-1])) for key in keys])
        normal = terms @ terms.T
        normal += np.diag(ridge * normal.diagonal() + 1e-30)
        solution += np.linalg.solve(normal, terms @ (target - solution @ terms))
        changes[step] = solution @ terms - outputs[step]
        drift = carried + response[step] * changes[step]
        weights.append(dict(zip(keys, solution.tolist(), strict=True)))
    return weights, float(cost + drift @ drift)
