"""Searches for the layers to keep in more bits: ranks, tries, confirms, and only then changes the bundle."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from trtcmp._build.request import VariantConfig
from trtcmp._bundle.update import Update
from trtcmp._config.commands import BuildConfig
from trtcmp._core.device.memory import release_memory
from trtcmp._core.loaders.source import as_arguments
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.ranking.groups import LayerGroup, predicted_gains_db, share_without
from trtcmp._leaves.ranking.rank import rank_layers
from trtcmp._leaves.tuning.groups import fewest_kept, within_budget
from trtcmp._leaves.tuning.rebuilding import TrialBuilder, calibration_options, child_config, variant_plan
from trtcmp._leaves.tuning.report import RECIPE, Trial, Tuning, write_results
from trtcmp._leaves.tuning.request import Purpose, TuneRequest
from trtcmp._leaves.tuning.scoring import scores_by_seed
from trtcmp._runtime.backends import TENSORRT
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import say
from trtcmp._util.errors import some


class LayerTrials:
    """Ranks the layers, measures choices of groups to keep in more bits, and lists the trials in `done`."""

    def __init__(self, request: TuneRequest, update: Update) -> None:
        self._request, self._scratch = request, update.store
        self.builder = TrialBuilder(request, update)
        self.ranking = rank_layers(
            request.spec(request.source_name),
            request.samples("ranking"),
            request.config.groups,
            prompts_given=request.config.prompts is not None,
        )
        release_memory()
        self.done: list[Trial] = []
        # These are kept in 16 bits whatever the quality, as far as --min-quantized allows.
        groups = self.ranking.groups
        self.slower = groups[: _most_within_budget(request, groups, self.ranking.slower)]
        if names := [name for group in self.slower for name in group.layers]:
            say(f"Keeping in 16 bits, as estimated to be slower in 8: {some(names)}")

    def measure(self, kept: Sequence[LayerGroup], purpose: Purpose, attempt: int = 0) -> float:
        """Return the mean PSNR with these groups kept. A trial that was scored is not built again."""
        if not kept:
            return self._score_files(kept, purpose, attempt, self._request.spec(self._request.source_name))
        config = child_config(self._request, kept)
        return self._score(kept, purpose, attempt, config.recipe, partial(self._built, config))

    def confirm(self, kept: Sequence[LayerGroup], attempt: int) -> float:
        """Return the mean PSNR of the very files that would be shipped. The last confirmed choice wins."""
        self.kept, self.winner = kept, self._built(child_config(self._request, kept))
        return self._score_files(kept, "confirmation", attempt, self.winner)

    def _built(self, config: VariantConfig) -> RunConfig:
        return replace(self._request.spec(self._request.name), bundle=self.builder.build(config))

    def _score_files(
        self, kept: Sequence[LayerGroup], purpose: Purpose, attempt: int, run_config: RunConfig
    ) -> float:
        """Score a variant that exists, under the hashes of its files."""
        return self._score(kept, purpose, attempt, list(run_config.files().values()), lambda: run_config)

    def _score(
        self,
        kept: Sequence[LayerGroup],
        purpose: Purpose,
        attempt: int,
        identity: object,
        get_run_config: Callable[[], RunConfig],
    ) -> float:
        request, setting = self._request, self.builder.setting
        samples = request.samples(purpose, attempt)
        scores, _ = scores_by_seed(request, self._scratch, setting, identity, get_run_config, samples)
        trial = Trial(
            purpose=purpose,
            returned_layers=len({layer for group in kept for layer in group.ids}),
            quantized_share=share_without(self.ranking.groups, kept),
            psnr_db=summarize("psnr_db", scores),
            psnr_db_by_seed=scores,
        )
        say(
            f"{purpose.capitalize()}: {trial.psnr_db.mean:.2f} dB with {trial.returned_layers} layers kept "
            f"in {'16' if request.bits == 8 else '8 or 16'} bits and {trial.quantized_share:.1%} of the "
            f"multiply-adds in {request.bits}"
        )
        self.done.append(trial)
        return trial.psnr_db.mean


def run_tuning(request: TuneRequest) -> Tuning:
    """Run the search, add the new variant to the bundle, and write the report."""
    with request.updating() as update:
        trials = LayerTrials(request, update)
        if request.config.min_psnr is None:
            _spend_budget(request, trials)
        else:
            _reach_target(request, trials, request.config.min_psnr)
        failure, winner = None, trials.winner.bundle
        if trials.done[-1].psnr_db.mean < (request.config.min_psnr or 0):
            failure = request.missed_target()
            winner = trials.builder.build(child_config(request, trials.kept))  # under its new name
        trials.builder.commit(winner, failure)
    ranking, kept, result = trials.ranking, trials.kept, trials.done[-1]
    gains_db = predicted_gains_db(ranking.groups, ranking.keepable)
    tuning = Tuning(
        verdict="fail" if result.psnr_db.mean < (request.config.min_psnr or 0) else "pass",
        bundle=str(request.bundle.root),
        source_variant=request.source_name,
        variant=request.name,
        min_psnr_db=request.config.min_psnr,
        min_quantized=request.config.min_quantized,
        runtime=request.runtime,
        judged="plan" if request.runtime == TENSORRT else "onnx",
        work=ranking.work,
        bits=request.bits,
        result=result,
        trials=tuple(trials.done),
        ranking=tuple(ranking.groups),
        returned=tuple(index for index, group in enumerate(ranking.groups) if group in kept),
        predicted=tuple(
            (share_without(ranking.groups, ranking.groups[:count]), trials.done[0].psnr_db.mean + gain_db)
            for count, gain_db in enumerate(gains_db)
        ),
        recipe_file=str(request.out / RECIPE),
        rebuild_command=_rebuild_command(request),
    )
    write_results(tuning, child_config(request, kept).recipe.model_dump_json(indent=2), request.out)
    return tuning


def _spend_budget(request: TuneRequest, trials: LayerTrials) -> None:
    """Confirm the choice that removes the most error within --min-quantized."""
    assert request.config.min_quantized is not None
    first, ranking = len(trials.slower), trials.ranking
    others = within_budget(ranking.groups[first:], ranking.keepable - first, request.config.min_quantized)
    if request.bits == 4:  # a budget of NVFP4 says nothing of how much FP8 may go
        others = [group for group in others if group.to_bits == 8]
    trials.measure([], "confirmation")  # what the budget is to improve on
    trials.confirm([*trials.slower, *others], 0)


def _reach_target(request: TuneRequest, trials: LayerTrials, target_db: float) -> None:
    """Confirm the choice that keeps the fewest layers and reaches the target."""
    first = len(trials.slower)
    groups = trials.ranking.groups[first:]
    if first:
        trials.measure([], "search")  # what the report starts from

    def kept(count: int) -> list[LayerGroup]:
        return trials.ranking.groups[: first + count]

    def score(count: int) -> float:
        if (psnr_db := trials.measure(kept(count), "search")) >= target_db:
            trials.builder.keep_latest()
        return psnr_db

    most = _most_within_budget(request, groups, trials.ranking.keepable - first)
    fewest_kept(groups, most, target_db, score, lambda count, attempt: trials.confirm(kept(count), attempt))


def _most_within_budget(request: TuneRequest, groups: Sequence[LayerGroup], most: int) -> int:
    """Return how many of the first groups, up to `most`, --min-quantized allows to be kept in more bits."""
    min_share = request.config.min_quantized or 0
    return max((n for n in range(most + 1) if share_without(groups, groups[:n]) >= min_share), default=0)


def _rebuild_command(request: TuneRequest) -> str:
    """Return the command that builds the new variant again from its recipe.

    It builds into the same bundle, which remembers its sampling and components. The plan's fields have the
    names of the compiler's options.
    """
    plan, source = variant_plan(request), request.bundle.manifest.source
    if isinstance(request.config.model, str | Path):
        source = source.with_(model=str(request.config.model))
    options = {
        "out": request.bundle.root,
        "precision": request.variant.precision,
        "name": request.name,
        "recipe": request.out / RECIPE,
        **calibration_options(request, request.out),
    }
    return BuildConfig.command_line(*as_arguments(source), values=plan.model_dump() | options)
