"""The choice of layers, on made-up errors where the best answer is known."""

import itertools
import random

import pytest

from trtcmp._leaves.ranking.groups import LayerGroup, make_groups, ranked, share_without
from trtcmp._leaves.ranking.rank import typical_errors
from trtcmp._leaves.ranking.savings import timed_savings
from trtcmp._leaves.tuning.budget import within_budget


def ranking_of(errors, shares=None):
    shares = shares or [1 / len(errors)] * len(errors)
    groups = [
        LayerGroup(component="unet", layers=(str(at),), macs_share=share, mse=mse)
        for at, (mse, share) in enumerate(zip(errors, shares, strict=True))
    ]
    return ranked([group.with_(saving=group.macs_share) for group in groups])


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
