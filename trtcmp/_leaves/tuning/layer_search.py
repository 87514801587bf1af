"""A search from start to finish: rank, try, confirm, and only then change the bundle."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.update import Update
from trtcmp._config.commands import BuildConfig
from trtcmp._core.device.memory import release_memory
from trtcmp._core.loaders.source import as_arguments
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.tuning.groups import (
    LayerGroup,
    fewest_returned,
    predicted_gains_db,
    share_without,
    within_budget,
)
from trtcmp._leaves.tuning.ranking import rank
from trtcmp._leaves.tuning.rebuilding import TrialBuilder, calibration_options, child_config, variant_plan
from trtcmp._leaves.tuning.report import RECIPE, Trial, Tuning, write_results
from trtcmp._leaves.tuning.request import Purpose, TuneRequest
from trtcmp._leaves.tuning.scoring import scores_by_seed
from trtcmp._runtime.backends import TENSORRT, files_to_run
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import say
from trtcmp._util.errors import some

Find = Callable[[], tuple[Bundle, str]]


class Trials:
    """Measures choices of layers, and lists what it measured."""

    def __init__(self, asked: TuneRequest, update: Update) -> None:
        self._asked, self._scratch = asked, update.store
        self.rebuilder = TrialBuilder(asked, update)
        self.ranking = rank(asked, self.rebuilder.setting)
        release_memory()
        self.done: list[Trial] = []
        # Returned whatever the quality, as far as --min-quantized allows.
        groups, counts = self.ranking.groups, range(self.ranking.slower + 1)
        fitting = (n for n in counts if share_without(groups, groups[:n]) >= (asked.min_quantized or 0))
        self.slower = groups[: max(fitting, default=0)]
        if names := [name for group in self.slower for name in group.layers]:
            say(f"Returning to 16 bits, as estimated to be slower in 8: {some(names)}")

    def measure(self, returned: Sequence[LayerGroup], purpose: Purpose, attempt: int = 0) -> float:
        """With nothing returned, this is the variant itself. A trial that was scored is not built again."""
        asked, config = self._asked, child_config(self._asked, returned)
        if not returned:
            return self._score(returned, purpose, attempt, *self._files(asked.bundle, asked.source_name))
        return self._score(
            returned, purpose, attempt, config.recipe, lambda: (self.rebuilder.build(config), asked.name)
        )

    def confirm(self, returned: Sequence[LayerGroup], attempt: int) -> float:
        """On the very files that would be shipped. The choice that is confirmed last wins."""
        self.returned, self.winner = returned, self.rebuilder.build(child_config(self._asked, returned))
        files = self._files(self.winner, self._asked.name)
        return self._score(returned, "confirmation", attempt, *files)

    def _files(self, bundle: Bundle, name: str) -> tuple[list[str], Find]:
        return list(files_to_run(bundle, name, self._asked.runtime).values()), lambda: (bundle, name)

    def _score(
        self, returned: Sequence[LayerGroup], purpose: Purpose, attempt: int, key: object, find: Find
    ) -> float:
        samples = self._asked.samples(purpose, attempt)

        def spec() -> RunConfig:
            bundle, name = find()
            return replace(self._asked.spec(name), bundle=bundle)

        scores, _ = scores_by_seed(self._asked, self._scratch, self.rebuilder.setting, key, spec, samples)
        trial = Trial(
            purpose=purpose,
            returned_layers=len({layer for group in returned for layer in group.ids}),
            quantized_share=share_without(self.ranking.groups, returned),
            psnr_db=summarize("psnr_db", scores),
            psnr_db_by_seed=scores,
        )
        bits = self._asked.bits
        say(
            f"{purpose.capitalize()}: {trial.psnr_db.mean:.2f} dB with {trial.returned_layers} layers back "
            f"in {'16' if bits == 8 else '8 or 16'} bits and {trial.quantized_share:.1%} in {bits}"
        )
        self.done.append(trial)
        return trial.psnr_db.mean


def run_tuning(asked: TuneRequest) -> Tuning:
    with asked.updating() as update:
        trials = Trials(asked, update)
        if asked.min_psnr_db is None:
            _spend_budget(asked, trials)
        else:
            _reach_target(asked, trials, asked.min_psnr_db)
        trials.rebuilder.commit(trials.winner)
    ranking, returned, result = trials.ranking, trials.returned, trials.done[-1]
    gains_db = predicted_gains_db(ranking.groups, ranking.returnable)
    tuning = Tuning(
        verdict="fail" if result.psnr_db.mean < (asked.min_psnr_db or 0) else "pass",
        bundle=str(asked.bundle.root),
        source_variant=asked.source_name,
        variant=asked.name,
        min_psnr_db=asked.min_psnr_db,
        min_quantized=asked.min_quantized,
        runtime=asked.runtime,
        judged="plan" if asked.runtime == TENSORRT else "onnx",
        work=ranking.work,
        bits=asked.bits,
        result=result,
        trials=tuple(trials.done),
        ranking=tuple(ranking.groups),
        returned=tuple(at for at, group in enumerate(ranking.groups) if group in returned),
        predicted=tuple(
            (share_without(ranking.groups, ranking.groups[:count]), trials.done[0].psnr_db.mean + gain_db)
            for count, gain_db in enumerate(gains_db)
        ),
        recipe_file=str(asked.out / RECIPE),
        rebuild_command=_rebuild_command(asked),
    )
    write_results(tuning, child_config(asked, returned).recipe.model_dump_json(indent=2), asked.out)
    return tuning


def _spend_budget(asked: TuneRequest, trials: Trials) -> None:
    assert asked.min_quantized is not None
    first, ranking = len(trials.slower), trials.ranking
    others = within_budget(ranking.groups[first:], ranking.returnable - first, asked.min_quantized)
    if asked.bits == 4:  # a budget of NVFP4 says nothing of how much FP8 may go
        others = [group for group in others if group.to_bits == 8]
    trials.measure([], "confirmation")  # what the budget is to improve on
    trials.confirm([*trials.slower, *others], 0)


def _reach_target(asked: TuneRequest, trials: Trials, target_db: float) -> None:
    first = len(trials.slower)
    groups = trials.ranking.groups[first:]
    if first:
        trials.measure([], "search")  # what the report starts from

    def returned(count: int) -> list[LayerGroup]:
        return trials.ranking.groups[: first + count]

    def score(count: int) -> float:
        if (psnr_db := trials.measure(returned(count), "search")) >= target_db:
            trials.rebuilder.keep_latest()
        return psnr_db

    counts = range(trials.ranking.returnable - first + 1)
    most = max(n for n in counts if share_without(groups, groups[:n]) >= (asked.min_quantized or 0))
    fewest_returned(groups, most, target_db, score, lambda n, attempt: trials.confirm(returned(n), attempt))


def _rebuild_command(asked: TuneRequest) -> str:
    """Into the same bundle, which remembers its sampling and components. A plan's fields are options."""
    plan, source = variant_plan(asked), asked.bundle.manifest.source
    if isinstance(asked.model, str | Path):
        source = source.with_(model=str(asked.model))
    options = {
        "out": asked.bundle.root,
        "precision": asked.variant.precision,
        "name": asked.name,
        "recipe": asked.out / RECIPE,
        **calibration_options(asked, asked.out),
    }
    return BuildConfig.command_line(*as_arguments(source), values=plan.model_dump() | options)
