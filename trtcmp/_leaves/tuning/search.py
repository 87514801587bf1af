"""Decides which point to try next, so that few trials find the fastest one that meets the target.

The error of quantization and that of skipped steps are nearly independent, so their MSEs add. A small model
of the two is fitted to the trials so far, and the next trial is the fastest point that it predicts to pass.
This module runs nothing itself.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

_MOST_TRIALS = 30
_MOST_CONFIRMATIONS = 5
_LEAST_GAIN = 0.01  # the share of the time that a point must save to be worth a trial
_LEAST_GAMBLE = 0.04  # the same, for a point that is predicted to miss narrowly
_NARROW_MISS_DB = 1.0
_HOPELESS_DB = 8.0  # a point that is predicted to miss by this much is tried only if one has to be added
_MARGIN_DB = 0.25  # aimed above the target, and doubled after each miss
_STRIDE_DB = 6.0  # how far to move while nothing tells at what PSNR the other gates begin to fail

# What the model assumes before any trial, each with a standard deviation. Trials soon overrule it.
_USUAL_DB, _USUAL_STEPS = 40.0, 8  # the PSNR of a quantized variant, and of computing this many steps
_LEVEL_SPREAD_DB = 15.0
_LAYER_SLOPE = (0.8, 0.3)  # real dB for each one that the ranking predicts
_STEP_POWER = (5.0, 1.5)  # the MSE falls with this power of the computed steps
_TRIAL_SPREAD_DB = 0.7


class Point(NamedTuple):
    """One choice of engines, layers and steps."""

    base: str  # the variant or precision that the engines start from
    kept: int = 0  # how many groups of layers, from the top of its ranking, are kept in more bits
    steps: int | None = None  # how many steps are computed; None for all

    def __str__(self) -> str:
        return f"{self.base}:{self.kept}:{self.steps or 'all'}"


class Score(NamedTuple):
    """What a comparison found."""

    psnr_db: float  # the lowest mean among the sizes and adapters
    passed_other_gates: bool
    samples: int


class Search:
    """The points that may be chosen, and what is known about them.

    `cost` gives a point's time, and only a point that costs less than `ceiling` can win. Without a ceiling,
    the search ends on some point even if none meets the target. `steps` is the length of the loop.
    """

    def __init__(
        self, cost: Callable[[Point], float], min_psnr_db: float | None, steps: int, ceiling: float = math.inf
    ) -> None:
        self._cost, self._min_psnr_db, self._steps, self._ceiling = cost, min_psnr_db, steps, ceiling
        self._points: dict[Point, None] = {}  # a set that keeps its order
        self._gains_db: dict[str, Sequence[float]] = {}  # of the quantized bases, by the groups that are kept
        self.tried: dict[Point, Score] = {}
        self.confirmed: dict[Point, Score] = {}

    def add(self, points: Iterable[Point], gains_db: Sequence[float] | None) -> None:
        """Offer points of one base. `gains_db` is the ranking's prediction; None if it is not quantized."""
        for point in points:
            self._points[point] = None
            if gains_db is not None:
                self._gains_db[point.base] = gains_db

    def explore(self, trial: Callable[[Point], Score]) -> None:
        """Run trials for as long as a faster point may pass."""
        misses = 0
        while len(self._points) > 1 and len(self.tried) < _MOST_TRIALS and (point := self._next(misses)):
            self.tried[point] = trial(point)
            misses = 0 if self._passes(point) else misses + 1

    def settle(self, trial: Callable[[Point], Score], confirm: Callable[[Point, int], Score]) -> Point | None:
        """Explore, and confirm the best point on fresh samples, until no confirmation changes the choice.

        Return the fastest point that passed its confirmation. If none did, return the closest one, or with a
        ceiling None. `confirm` also gets the number of earlier confirmations.
        """
        while len(self.confirmed) < _MOST_CONFIRMATIONS:
            self.explore(trial)
            point = self.best() or self._closest()
            if point is None or point in self.confirmed:
                break
            self.confirmed[point] = confirm(point, len(self.confirmed))
        if passed := [point for point, score in self.confirmed.items() if self.meets_target(score)]:
            return min(passed, key=self._cost)
        closest = max(self.confirmed, key=lambda point: self.confirmed[point].psnr_db, default=None)
        return closest if self._ceiling == math.inf else None

    def best(self) -> Point | None:
        """Return the fastest point that has passed so far."""
        passed = (
            point for point in self._points if self._passes(point) and self._cost(point) < self._ceiling
        )
        return min(passed, key=self._cost, default=None)

    def meets_target(self, score: Score) -> bool:
        return score.passed_other_gates and score.psnr_db >= (self._min_psnr_db or 0)

    def layers_could_help(self, base: str) -> bool:
        """Tell whether this base would win if it had no error, which is the most that keeping layers does."""
        predict, least_db = self._model(), self._threshold_db() - _NARROW_MISS_DB
        return any(
            self._cost(point) < self._cost_to_beat() * (1 - _LEAST_GAMBLE)
            and predict(point._replace(base="")) >= least_db
            and not self._is_ruled_out(point._replace(base=""))
            for point in self._points
            if point.base == base
        )

    def _next(self, misses: int) -> Point | None:
        """Choose the next trial. `misses` is how many have failed since the last one passed."""
        best, cost_to_beat, threshold_db = self.best(), self._cost_to_beat(), self._threshold_db()
        predict = self._model()
        predicted = {
            point: predict(point)
            for point in self._points
            if point not in self.tried
            and self._cost(point) < cost_to_beat * (1 - _LEAST_GAIN)
            and not self._is_ruled_out(point)
        }
        aim_db = threshold_db + _MARGIN_DB * 2 ** min(misses, 4)
        if likely := [point for point, psnr_db in predicted.items() if psnr_db >= aim_db]:
            return min(likely, key=self._cost)
        if best is None:
            least_db = -math.inf if self._ceiling == math.inf else threshold_db - _HOPELESS_DB
            gambles = [point for point, psnr_db in predicted.items() if psnr_db >= least_db]
        else:
            one_step_fewer = best._replace(steps=(best.steps or self._steps) - 1)
            gambles = [
                point
                for point, psnr_db in predicted.items()
                if point == one_step_fewer
                or (
                    psnr_db >= threshold_db - _NARROW_MISS_DB
                    and self._cost(point) < cost_to_beat * (1 - _LEAST_GAMBLE)
                )
            ]
        return max(gambles, key=predicted.__getitem__, default=None)

    def _cost_to_beat(self) -> float:
        return self._cost(best) if (best := self.best()) else self._ceiling

    def _closest(self) -> Point | None:
        """Return the point to add though none has passed, if one has to be added."""
        if self._ceiling < math.inf:
            return None
        return max(self._points, key=lambda point: self.tried[point].psnr_db if point in self.tried else -1)

    def _passes(self, point: Point) -> bool:
        if point in self.confirmed:
            return self.meets_target(self.confirmed[point])
        score = self.tried.get(point)
        if score is None or not score.passed_other_gates or score.psnr_db < self._target_db():
            return False
        rejected = (other for other in self.confirmed if not self._passes(other))
        return not any(self._is_no_better(point, other) for other in rejected)

    def _is_ruled_out(self, point: Point) -> bool:
        failed = (other for other in self.tried if not self._passes(other))
        return any(self._is_no_better(point, other) for other in failed)

    def _is_no_better(self, point: Point, other: Point) -> bool:
        """Tell whether `point` has all the error of `other`: no more steps, and no more layers kept."""
        as_quantized = other.base not in self._gains_db or (
            point.base == other.base and point.kept <= other.kept
        )
        return as_quantized and (point.steps or self._steps) <= (other.steps or self._steps)

    def _target_db(self) -> float:
        """Return the PSNR that a trial needs for its point to reach the target on fresh samples.

        All trials share their samples, which may be easy or hard ones. Confirmations show by how much.
        """
        if self._min_psnr_db is None:
            return -math.inf
        pairs = [(self.tried[point], score) for point, score in self.confirmed.items() if point in self.tried]
        if not pairs:
            return self._min_psnr_db
        samples = pairs[0][0].samples + sum(fresh.samples for _, fresh in pairs)
        luck_db = sum((trial.psnr_db - fresh.psnr_db) * fresh.samples for trial, fresh in pairs) / samples
        misses = sum(fresh.psnr_db < self._min_psnr_db for _, fresh in pairs)
        return self._min_psnr_db + luck_db + _MARGIN_DB * 2**misses

    def _threshold_db(self) -> float:
        """Return the PSNR at which a trial is expected to pass. For the other gates, it is bisected."""
        outcomes = [
            (score.psnr_db, self.confirmed.get(point, score).passed_other_gates and score.passed_other_gates)
            for point, score in self.tried.items()
        ]
        high_db = min((psnr_db for psnr_db, passed in outcomes if passed), default=math.inf)
        failures = [psnr_db for psnr_db, passed in outcomes if not passed and psnr_db < high_db]
        if not failures:
            return min(high_db, _USUAL_DB) - _STRIDE_DB if self._min_psnr_db is None else self._target_db()
        low_db = max(failures)
        middle_db = low_db + _STRIDE_DB if high_db == math.inf else (low_db + high_db) / 2
        return max(high_db if high_db - low_db < _NARROW_MISS_DB else middle_db, self._target_db())

    def _model(self) -> Callable[[Point], float]:
        """Fit the model to the trials, and return the function that predicts a point's PSNR."""
        bases = list(self._gains_db)
        level = (max(_USUAL_DB, self._threshold_db() + _STRIDE_DB), _LEVEL_SPREAD_DB)
        means, spreads = np.transpose(
            [_LAYER_SLOPE, _STEP_POWER, (_USUAL_DB, _LEVEL_SPREAD_DB), *[level] * len(bases)]
        )

        def predict(parameters: np.ndarray, point: Point) -> float:
            layer_slope, step_power, step_level_db, *levels_db = parameters.tolist()
            mse = 1e-20
            if point.base in bases:
                gain_db = max(layer_slope, 0.1) * self._gains_db[point.base][point.kept]
                mse += 10 ** (-(levels_db[bases.index(point.base)] + gain_db) / 10)
            if point.steps:
                skipped = 1 - point.steps / self._steps
                mse += (
                    skipped
                    * 10 ** (-step_level_db / 10)
                    * (_USUAL_STEPS / point.steps) ** max(step_power, 0.5)
                )
            return -10 * math.log10(mse)

        def misfit(parameters: np.ndarray) -> list[float]:
            errors_db = (predict(parameters, point) - score.psnr_db for point, score in self.tried.items())
            return [*((parameters - means) / spreads), *(error / _TRIAL_SPREAD_DB for error in errors_db)]

        fitted = least_squares(misfit, means, x_scale=spreads, bounds=(-100, 300)).x
        return lambda point: predict(fitted, point)
