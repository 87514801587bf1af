"""The choice of trials, in made-up worlds where every point's true PSNR and time are known."""

import math
import random
from itertools import accumulate

import pytest

from trtcmp._leaves.tuning.search import Point, Score, Search

STEPS, GROUPS = 20, 40


class World:
    """Two precisions and the reference. The search's own model of them holds only roughly."""

    def __init__(self, seed, layer_slope=0.7):
        draw = random.Random(seed)
        self.levels_db = {"fp8": draw.uniform(30, 42), "int8": draw.uniform(30, 48)}
        self.times = {"reference": 1, "fp8": draw.uniform(0.55, 0.9), "int8": draw.uniform(0.6, 1.05)}
        ranked = sorted((draw.lognormvariate(0, 1.5) for _ in range(GROUPS)), reverse=True)
        self.predicted_db = self.gains_db(ranked)
        true = [error * draw.lognormvariate(0, 0.3) for error in ranked]
        self.true_db = [layer_slope * gain for gain in self.gains_db(true)]
        self.skip_db, self.power, self.trials = draw.uniform(30, 44), draw.uniform(3, 7), []

    @staticmethod
    def gains_db(errors):
        left = list(accumulate(reversed(errors)))[::-1]
        return [10 * math.log10(left[0] / error) for error in left]

    def psnr_db(self, point):
        mse = 10 ** (-self.skip_db / 10) * (8 / point.steps) ** self.power if point.steps else 1e-12
        if point.base != "reference":
            mse += 10 ** (-(self.levels_db[point.base] + self.true_db[point.kept]) / 10)
        return -10 * math.log10(mse)

    def time(self, point):
        base = self.times[point.base]
        return (base + max(1 - base, 0) * point.kept / GROUPS) * (point.steps or STEPS) / STEPS

    def trial(self, point, hidden_limit_db=0):
        self.trials.append(point)
        return Score(self.psnr_db(point), self.psnr_db(point) >= hidden_limit_db, 8)

    def grid(self):
        return [
            Point(base, kept, steps)
            for base in self.times
            for kept in range(1 if base == "reference" else GROUPS)
            for steps in (*range(1, STEPS), None)
        ]

    def search(self, points, min_psnr_db, ceiling=math.inf):
        search = Search(self.time, min_psnr_db, STEPS, ceiling)
        for point in points:
            search.add([point], None if point.base == "reference" else self.predicted_db)
        return search


def layers_alone():
    return [Point("fp8", kept) for kept in range(GROUPS)]


@pytest.mark.parametrize("is_hidden", [False, True], ids=["min-psnr", "another gate"])
def test_few_trials_come_near_the_best_time_of_the_whole_grid(is_hidden):
    for seed in range(12):
        world, target_db = World(seed), 30 + seed

        def trial(point, attempt=0, world=world, limit_db=target_db * is_hidden):
            return world.trial(point, limit_db)

        search = world.search(world.grid(), None if is_hidden else target_db, 1)
        search.tried = {Point(base): trial(Point(base)) for base in world.levels_db}
        winner = search.settle(trial, trial)
        best_time = min(world.time(point) for point in world.grid() if world.psnr_db(point) >= target_db)
        assert world.psnr_db(winner) >= target_db and world.time(winner) <= 1.08 * best_time, seed
        assert len(world.trials) <= (20 if is_hidden else 14), seed


@pytest.mark.parametrize("layer_slope", [1.0, 0.5])
@pytest.mark.parametrize("gain_db", [2, 6])
def test_few_trials_come_near_the_fewest_layers(layer_slope, gain_db):
    for seed in range(10):
        world = World(seed, layer_slope)
        target_db = world.levels_db["fp8"] + gain_db
        search = world.search(layers_alone(), target_db)
        search.tried[Point("fp8")] = world.trial(Point("fp8"))
        winner = search.settle(world.trial, lambda point, _, world=world: world.trial(point))
        fewest = next(point for point in layers_alone() if world.psnr_db(point) >= target_db)
        assert fewest.kept <= winner.kept <= fewest.kept + 3 and len(search.tried) <= 6, seed


def test_steps_alone_end_on_the_fewest():
    for seed in range(10):
        world, points = World(seed), [Point("reference", 0, steps) for steps in range(1, STEPS)]
        winner = world.search(points, 38).settle(
            world.trial, lambda point, _, world=world: world.trial(point)
        )
        assert winner == next(point for point in points if world.psnr_db(point) >= 38)
        assert len(world.trials) <= 6


@pytest.mark.parametrize("luck_db", [3, -6])
def test_confirmations_correct_for_easy_or_hard_search_samples(luck_db):
    world, attempts = World(0), []
    points = [Point("reference", 0, steps) for steps in range(1, STEPS)]

    def confirm(point, attempt):
        attempts.append(attempt)
        return Score(world.psnr_db(point), True, 64)

    winner = world.search(points, 40).settle(
        lambda point: Score(world.psnr_db(point) + luck_db, True, 8), confirm
    )
    assert winner == next(point for point in points if world.psnr_db(point) >= 40)
    assert attempts == [0, 1]


def test_a_point_whose_confirmation_fails_another_gate_gives_way_to_a_better_one():
    world, confirmed = World(0), []

    def confirm(point, attempt):
        confirmed.append(point)
        return Score(world.psnr_db(point), attempt > 0, 16)

    winner = world.search(world.grid(), 30, 1).settle(world.trial, confirm)
    assert winner == confirmed[1] and world.psnr_db(winner) > world.psnr_db(confirmed[0])


def test_an_unreachable_target_ends_on_the_closest_point_or_on_none():
    world = World(0)

    def confirm(point, attempt):
        return world.trial(point)

    assert world.search(layers_alone(), 150).settle(world.trial, confirm) == layers_alone()[-1]
    assert world.search(world.grid(), 150, 1).settle(world.trial, confirm) is None


def test_layers_are_worth_ranking_only_if_their_precision_could_win():
    world = World(0)
    world.times |= {"fp8": 0.6, "int8": 1.0}
    world.levels_db = {"fp8": 30, "int8": 30}
    search = world.search([point for point in world.grid() if not point.kept], 40, 1)
    search.explore(world.trial)
    assert search.layers_could_help("fp8") and not search.layers_could_help("int8")
