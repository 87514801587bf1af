"""Chooses the layers to keep in 16 bits, tries that choice on other samples, and words the commands."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trtcmp._config.commands import TuneConfig
from trtcmp._config.sampling import Sample
from trtcmp._core.compiler.kernels import LayerId
from trtcmp._core.inputs.media import to_uint8
from trtcmp._core.inputs.patterns import matching
from trtcmp._core.loaders.source import rebuild_advice
from trtcmp._core.metrics.pixels import PSNR_CAP_DB
from trtcmp._core.pipelines.generation import Generated
from trtcmp._leaves.ranking.groups import LayerGroup, Ranking, Work
from trtcmp._leaves.ranking.rank import rank_simulated
from trtcmp._leaves.ranking.simulation import Simulation, macs_per_sample
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import announced
from trtcmp._util.errors import InputError

_FIRST_SEED = 3_000_000_000  # far from compare's, calibration's and tune's
_GPU_BUDGET_MACS, _CPU_BUDGET_MACS = 1e17, 2e13  # to spend on one variant

_STANDS_OUT = 1.2  # a group's share of the error, over its share of the saving
_MOST_LOST_SAVING = 1 / 3  # unless one group makes most of the error
_LEAST_LEAD_DB = 0.5  # over what keeping any layers with the same saving would gain


class Effort(NamedTuple):
    """How thoroughly a variant is ranked."""

    groups: int
    rank_samples: int
    trial_samples: int

    @property
    def samples(self) -> int:
        """How many samples are generated in all."""
        return (self.groups + 1) * self.rank_samples + 3 * self.trial_samples


_EFFORTS = (Effort(100, 4, 32), Effort(56, 2, 16), Effort(48, 1, 8), Effort(24, 1, 4), Effort(8, 1, 2))


class Blame(NamedTuple):
    """A layer's part in a ranking. The layers of one group have equal parts."""

    error_share: float
    saving_share: float


@dataclass(frozen=True)
class Advice:
    """What the ranking says of a variant's layers."""

    blame: dict[LayerId, Blame]  # with the worst layer to quantize first
    work: Work
    kept: tuple[LayerId, ...] = ()  # empty if no layer stands out
    gain_db: float | None = None  # in mean PSNR, from keeping those
    trial_samples: int | None = None  # on which that was simulated


def effort_for(run_config: RunConfig) -> Effort:
    """Return the greatest effort that the budget allows for this model and size, or else the least."""
    budget_macs = _GPU_BUDGET_MACS if run_config.on_gpu else _CPU_BUDGET_MACS
    affordable = (
        effort for effort in _EFFORTS if effort.samples * macs_per_sample(run_config) <= budget_macs
    )
    return next(affordable, _EFFORTS[-1])


def advise(run_config: RunConfig, diagnosed: Sample, samples: Sequence[Sample]) -> Advice:
    """Rank a variant's layers on the diagnosed sample and a few more, and choose those to keep in 16 bits.

    The other samples have the prompts of `samples`, and new seeds.
    """
    if run_config.variant.recipe is None:
        raise InputError("trtcmp did not quantize it, so it cannot build it with other layers either.")
    run_config = replace(run_config, sampling=run_config.sampling.with_(latents=None))
    effort = effort_for(run_config)
    fresh = (replace(sample, seed=_FIRST_SEED + n) for n, sample in enumerate(itertools.cycle(samples)))
    ranked_on = [diagnosed, *itertools.islice(fresh, effort.rank_samples - 1)]
    tried_on = list(itertools.islice(fresh, effort.trial_samples))
    with closing(Simulation(run_config, [*ranked_on, *tried_on])) as simulation:
        ranking = rank_simulated(simulation, ranked_on, effort.groups)
        groups = whole_groups(ranking)
        blame = {
            layer: Blame(group.mse / len(group.layers), group.saving / len(group.layers))
            for group in groups
            for layer in group.ids
        }
        kept = ignorable(run_config, [layer for group in standing_out(groups) for layer in group.ids])
        if not kept:
            return Advice(blame, ranking.work)
        with announced(f"Trying {run_config.name} with {len(kept)} of its layers in 16 bits"):
            gain_db = _simulated_gain_db(simulation, blame, kept, tried_on)
    # Where errors follow savings, any choice that keeps this much of the saving keeps as much of the error.
    left_saving = sum(part.saving_share for layer, part in blame.items() if layer not in kept)
    if gain_db < _LEAST_LEAD_DB - 10 * math.log10(max(left_saving, 1e-9)):
        return Advice(blame, ranking.work)
    return Advice(blame, ranking.work, kept, gain_db, len(tried_on))


def whole_groups(ranking: Ranking) -> list[LayerGroup]:
    """Return the groups as they move all the way to 16 bits, worst first, with `mse` as a share of the sum.

    The ranking lists an NVFP4 group twice, once for each step.
    """
    total_mse = sum(group.mse for group in ranking.groups) or 1
    groups: dict[LayerId, LayerGroup] = {}
    for step in ranking.groups:
        group = groups.get(step.ids[0], step.with_(mse=0.0, saving=0.0))
        groups[step.ids[0]] = group.with_(
            mse=group.mse + step.mse / total_mse, saving=group.saving + step.saving
        )
    return sorted(groups.values(), key=lambda group: -group.mse / max(group.saving, 1e-15))


def standing_out(groups: Sequence[LayerGroup]) -> list[LayerGroup]:
    """Choose, from `whole_groups`, those that cost the picture clearly more than they save.

    A group with under half the mean error is not worth naming, however little it saves.
    """
    chosen, lost_saving = [], 0.0
    for group in groups:
        affordable = lost_saving + group.saving <= _MOST_LOST_SAVING or group.mse > 0.5
        if affordable and group.mse >= max(_STANDS_OUT * group.saving, 0.5 / len(groups)):
            chosen.append(group)
            lost_saving += group.saving
    return chosen


def ignorable(run_config: RunConfig, layers: Iterable[LayerId]) -> tuple[LayerId, ...]:
    """Return the quantized layers that --ignored-layers keeps in 16 bits when it is given these names.

    A name also takes the layers inside an attention, and its namesakes in other components. One that would
    leave a component with nothing quantized is passed over.
    """
    graphs = run_config.variant.components
    quantized = [(component, name) for component, graph in graphs.items() for name in graph.quantized]
    components = {component for component, _ in quantized}
    kept: dict[LayerId, None] = {}
    for layer in layers:
        names = matching(layer[1], [name for _, name in quantized], "The layer")
        widened = kept | dict.fromkeys([layer, *(other for other in quantized if other[1] in names)])
        if {other[0] for other in quantized if other not in widened} == components:
            kept = widened
    return tuple(kept)


def _simulated_gain_db(
    simulation: Simulation,
    quantized: Collection[LayerId],
    kept: Collection[LayerId],
    samples: Sequence[Sample],
) -> float:
    """Return how much the mean PSNR rises when `kept` are not quantized."""
    expected = simulation.generate((), samples, every_step=True)
    before = simulation.generate(quantized, samples)
    after = simulation.generate([layer for layer in quantized if layer not in kept], samples)
    gains_db = [
        _psnr_db(reference, new) - _psnr_db(reference, old)
        for reference, old, new in zip(expected, before, after, strict=True)
        if reference.finite and not (reference.blanked or old.blanked or new.blanked)
    ]
    return fmean(gains_db or [0])


def _psnr_db(expected: Generated, actual: Generated) -> float:
    """Return the PSNR of the pictures as they would be saved. NaN counts as the largest error."""
    if not actual.finite:
        return 0.0
    mse = np.square(to_uint8(actual.frames).astype(np.float32) - to_uint8(expected.frames)).mean(dtype=float)
    return min(10 * math.log10(255**2 / mse), PSNR_CAP_DB) if mse else PSNR_CAP_DB


def commands_for(run_config: RunConfig, ignored_layers: str) -> tuple[str, ...]:
    """Return the commands that add a copy of the variant, with these layers in 16 bits.

    There are none if no command could do it: for a pack, or a model that is an object in Python.
    """
    bundle, variant = run_config.bundle, run_config.variant
    parent = str(variant.parent) if variant.skipping else run_config.name
    names = (f"{parent[:48]}-mixed{number if number > 1 else ''}" for number in itertools.count(1))
    name = next(name for name in names if name not in bundle.manifest.variants)
    build = rebuild_advice(bundle, run_config.model, parent=parent, name=name, ignored_layers=ignored_layers)
    if variant.recipe is None or not build.startswith("trtcmp "):
        return ()
    if not variant.skipping:
        return (build,)
    steps = variant.skipping.computed_steps
    options = variant.refit_options(f"{name}-{steps}calls") | {"variant": name, "model": run_config.model}
    options |= {"computed_steps": steps, "min_psnr": None, "gate": None}
    return build, TuneConfig.command_line(bundle.root, values=options)
