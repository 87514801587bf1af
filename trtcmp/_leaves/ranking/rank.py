"""Ranks groups of layers by the error that each adds to the final picture, for the time that it saves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

import numpy as np

from trtcmp._config.sampling import Sample
from trtcmp._core.compiler.estimate import Card
from trtcmp._core.compiler.kernels import LayerId, macs_shares
from trtcmp._leaves.ranking.groups import LayerGroup, Ranking, by_way_of_fp8, in_nvfp4, make_groups, ranked
from trtcmp._leaves.ranking.savings import Savings, layer_savings
from trtcmp._leaves.ranking.simulation import Simulation
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import progress, say


def rank_layers(
    run_config: RunConfig,
    samples: Sequence[Sample],
    max_groups: int,
    *,
    card: Card | None = None,
    prompts_given: bool = False,
) -> Ranking:
    """Rank a variant's quantized layers, as it runs with this sampling, these LoRAs and its skipped steps.

    Each group costs one run of `samples` in eager PyTorch, and is remembered in the user's cache. Without a
    GPU, time is estimated for `card`, or for one of the bundle's target.
    """
    with closing(Simulation(run_config, samples, prompts_given=prompts_given)) as simulation:
        return rank_simulated(simulation, samples, max_groups, card)


def rank_simulated(
    simulation: Simulation, samples: Sequence[Sample], max_groups: int, card: Card | None = None
) -> Ranking:
    """Do the work of `rank_layers` in a simulation that the caller goes on using."""
    run_config = simulation.run_config
    shares = macs_shares(run_config.bundle.manifest, run_config.variant)
    if nvfp4_layers := in_nvfp4(run_config.variant):  # no plan tells how long these would take in FP8
        savings, is_apart = Savings(shares, "multiply-adds"), nvfp4_layers.__contains__
    else:
        savings = layer_savings(run_config, shares, card)
        is_apart = {layer for layer in shares if not savings.by_layer[layer]}.__contains__
    groups = [
        group.with_(saving=sum(savings.by_layer[layer] for layer in group.ids))
        for group in _with_errors(simulation, samples, _grouped_apart(shares, is_apart, max_groups))
    ]
    if nvfp4_layers:
        moves = [
            move
            for group in groups
            for move in (by_way_of_fp8(group) if is_apart(group.ids[0]) else [group.with_(macs_share=0.0)])
        ]
        return Ranking(*ranked(moves), savings.work, 0)
    slower = sorted((group for group in groups if not group.saving), key=lambda group: -group.mse)
    faster, keepable = ranked([group for group in groups if group.saving])
    return Ranking([*slower, *faster], len(slower) + keepable, savings.work, len(slower))


def _grouped_apart(
    shares: Mapping[LayerId, float], is_apart: Callable[[LayerId], bool], max_groups: int
) -> list[LayerGroup]:
    """Group the layers so that those which are apart share no group with the others."""
    groups = []
    for apart in (True, False):
        selected = {layer: share for layer, share in shares.items() if is_apart(layer) == apart}
        groups += make_groups(selected, max_groups * len(selected) // len(shares))
    return groups


def _with_errors(
    simulation: Simulation, samples: Sequence[Sample], groups: Sequence[LayerGroup]
) -> list[LayerGroup]:
    """Measure each group's error, with only that group quantized."""
    missing = [group for group in groups if not simulation.knows_errors(group.ids, samples)]
    if len(missing) < len(groups):
        say(f"Reusing the ranking of {len(groups) - len(missing)} of {len(groups)} groups of layers")
    if missing:
        simulation.load()
    measured = []
    with progress("Ranking layers", len(missing)) as advance:
        for group in groups:
            measured.append(simulation.errors(group.ids, samples))
            if group in missing:
                advance(1)
    typical = typical_errors([errors.mses for errors in measured])
    # In 16 bits, any change at all reshuffles the rounding of all that follows. That is no one layer's error.
    floor = min(typical) if measured[0].in_16_bits else 0
    return [group.with_(mse=error - floor) for group, error in zip(groups, typical, strict=True)]


def typical_errors(errors: Sequence[Sequence[float | None]]) -> list[float]:
    """Return each group's typical error, from its MSE on each sample. A blanked sample's is None.

    Some seeds magnify every error a hundredfold, and would decide a plain mean by themselves. Mean PSNR gives
    each seed the same say, so each sample's errors are first scaled to the same total.
    """
    table = np.ma.masked_invalid(np.array(errors, dtype=float))
    totals = np.ma.maximum(table.mean(axis=0), 1e-30)
    return ((table / totals).mean(axis=1) * np.exp(np.ma.log(totals).mean())).tolist()
