"""The choice of layers, on made-up errors where the best answer is known."""

import itertools
import math
import random
from unittest.mock import Mock

import pytest

from trtcmp._leaves.ranking.groups import LayerGroup, make_groups, ranked, share_without
from trtcmp._leaves.ranking.rank import typical_errors
from trtcmp._leaves.ranking.savings import timed_savings
from trtcmp._leaves.tuning.groups import fewest_kept, within_budget


def ranking_of(errors, shares=None):
    shares = shares or [1 / len(errors)] * len(errors)
    groups = [
        LayerGroup(component="unet", layers=(str(at),), macs_share=share, mse=mse)
        for at, (mse, share) in enumerate(zip(errors, shares, strict=True))
    ]
    return ranked([group.with_(saving=group.macs_share) for group in groups])


def world(seed, slope=1.0):
    """A ranking, and a true PSNR that its own errors predict only roughly."""
    draw = random.Random(seed)
    groups, most = ranking_of([draw.lognormvariate(-12, 1.5) for _ in range(74)])
    true = [group.mse * draw.lognormvariate(0, 0.3) for group in groups]
    return groups, most, lambda count: 35 + slope * 10 * math.log10(sum(true) / sum(true[count:]))


@pytest.mark.parametrize("slope", [1.0, 0.5])
@pytest.mark.parametrize("target_db", [37, 40, 44])
def test_few_trials_come_near_the_fewest_layers(slope, target_db):
    for seed in range(20):
        groups, most, psnr_db = world(seed, slope)
        score, confirm = Mock(side_effect=psnr_db), Mock(return_value=target_db)
        count = fewest_kept(groups, most, target_db, score, confirm)
        tried = score.call_args_list
        fewest = next(n for n in range(most + 1) if psnr_db(n) >= target_db)
        assert fewest <= count <= fewest + 4
        assert len(tried) == len({call.args for call in tried}) <= 5


def test_a_failed_confirmation_goes_further_on_fresh_samples():
    groups, most, psnr_db = world(0)
    confirmed = []

    def confirm(count, attempt):
        confirmed.append((count, attempt))
        return psnr_db(count) - 2

    count = fewest_kept(groups, most, 40, psnr_db, confirm)
    assert [attempt for _, attempt in confirmed] == [0, 1]
    assert confirmed[0][0] < confirmed[1][0] == count
    assert psnr_db(count) - 2 >= 40


def test_a_target_that_is_met_already_returns_nothing():
    groups, most, psnr_db = world(0)
    assert fewest_kept(groups, most, 30, psnr_db, lambda count, _: psnr_db(count)) == 0


def test_an_unreachable_target_ends_on_the_best_that_was_tried():
    groups, most, psnr_db = world(0)
    scores = {}

    def score(count):  # levels off, and then falls
        return scores.setdefault(count, min(psnr_db(count), 38) - count / 100)

    count = fewest_kept(groups, most, 39, score, lambda count, _: score(count))
    assert most in scores
    assert count == max(scores, key=scores.get) != most


def test_layers_without_any_error_end_the_search():
    groups, most = ranking_of([0.0] * 5)
    assert fewest_kept(groups, most, 50, lambda _: 40, lambda *_: 40) == 0


def test_error_is_ranked_against_the_work_saved():
    groups, most = ranking_of([3.0, 1.0, 2.0], [0.6, 0.1, 0.3])
    assert [group.layers[0] for group in groups] == ["1", "2", "0"]
    assert most == 2


def test_each_component_keeps_its_best_group():
    errors = {("unet", "a"): 2.0, ("unet", "b"): 1.0, ("controlnet", "a"): 9.0, ("controlnet", "b"): 8.0}
    shares = dict.fromkeys(errors, 0.25)
    groups, most = ranked(
        [g.with_(mse=errors[g.ids[0]], saving=g.macs_share) for g in make_groups(shares, 100)]
    )
    assert [group.ids[0] for group in groups[:most]] == [("controlnet", "a"), ("unet", "a")]


def test_a_budget_is_kept_and_spent_as_well_as_it_can_be():
    for seed in range(30):
        draw = random.Random(seed)
        sizes = [draw.uniform(0.1, 3) for _ in range(10)]
        groups, most = ranking_of([draw.random() for _ in sizes], [size / sum(sizes) for size in sizes])
        subsets = (s for n in range(most + 1) for s in itertools.combinations(groups[:most], n))
        best = max(sum(g.mse for g in s) for s in subsets if share_without(groups, s) >= 0.7)
        chosen = within_budget(groups, most, 0.7)
        assert share_without(groups, chosen) >= 0.7
        assert sum(group.mse for group in chosen) == pytest.approx(best)


def test_many_layers_are_grouped_with_their_kind_in_neighbouring_blocks():
    names = [f"blocks.{block}.{layer}" for block in range(48) for layer in ("q", "k", "ff.0.in", "ff.2")]
    layers = [(component, name) for component in ("transformer", "transformer_2") for name in names]
    groups = make_groups(dict.fromkeys(layers, 1 / 384), 96)
    assert sorted(layer for group in groups for layer in group.ids) == sorted(layers)
    assert {group.layers for group in groups} == {
        tuple(names[start + kind : start + 16 : 4]) for start in range(0, 192, 16) for kind in range(4)
    }
    assert all(group.macs_share == pytest.approx(1 / 96) for group in groups)
    assert [group.component for group in make_groups(dict.fromkeys(layers, 1), 1)] == [
        "transformer",
        "transformer_2",
    ]


def test_profiled_time_replaces_multiply_adds_when_it_covers_the_layers():
    fast, slow, hidden = (("unet", name) for name in ("fast", "slow", "hidden"))
    shares = {fast: 0.45, slow: 0.45, hidden: 0.1}
    savings = timed_savings(shares, {fast: 9.0, slow: -1.0})
    assert savings == pytest.approx({fast: 9.0, slow: 0.09, hidden: 1.0})
    assert timed_savings(shares, {fast: 9.0}) is None
    assert timed_savings(shares, {fast: -1.0, slow: -1.0}) is None


def test_a_seed_that_magnifies_every_error_has_no_more_say():
    first, second = typical_errors([[1, 1, 3000], [3, 3, 1000]])
    assert second / first == pytest.approx(7 / 5)
    assert first + second == pytest.approx(40)  # the geometric mean of 4, 4 and 4000


def test_a_blanked_sample_counts_only_for_the_groups_that_have_it():
    first, second = typical_errors([[1, None, None], [3, 8, None]])
    assert (first, second) == pytest.approx((2, 5))
