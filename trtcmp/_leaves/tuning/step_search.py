"""Searches for the steps to skip: fits, tries, confirms, and only then changes the bundle."""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from pydantic import JsonValue

from trtcmp._build.stages import MODEL_PACKAGES
from trtcmp._bundle.manifest import REFERENCE, Skipping
from trtcmp._bundle.schedule import SCHEDULE, SkipSchedule
from trtcmp._bundle.update import Update
from trtcmp._core.compiler.estimate import NoEstimate, estimate
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.stats import summarize
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._leaves.tuning import step_fitting
from trtcmp._leaves.tuning.request import Purpose, TuneRequest, card_for
from trtcmp._leaves.tuning.scoring import scores_by_seed
from trtcmp._leaves.tuning.step_recording import record
from trtcmp._leaves.tuning.step_report import SkipTrial, SkipTuning, write_results
from trtcmp._runtime.backends import TENSORRT
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import check_requests, host_pipeline
from trtcmp._runtime.skipping import STEPS, settings_for
from trtcmp._util import hardware
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, sha256, versions
from trtcmp._util.store import Store


class StepTrials:
    """Fits skip schedules to recorded runs, measures them, and lists the trials in `done`."""

    def __init__(self, request: TuneRequest, scratch: Store) -> None:
        self._asked, self._scratch, self._run_config = request, scratch, request.spec(request.source_name)
        model = fingerprint(request.bundle, request.config.model)
        machine = (hardware.find_gpu(), hardware.installed_compilers()) if self._run_config.on_gpu else None
        libraries = versions(*MODEL_PACKAGES, "onnxruntime")
        files = [request.spec(name).files() for name in (REFERENCE, request.source_name)]
        images = {name: sha256(path) for name, path in request.sampling.files().items()}
        # The key for all that every recorded run and every score depends on.
        self._setting = digest(files, request.sampling, images, model, machine, libraries)
        pipeline = host_pipeline(self._run_config, [request.spec(REFERENCE), self._run_config])
        samples = [*request.samples("ranking"), *request.samples("confirmation")]
        first = prepare_prompts(pipeline, samples, given=request.config.prompts is not None)[0]
        check_requests(pipeline, self._run_config, first)
        self._settings = settings_for(pipeline, self._run_config.sampling, first)
        self.runs = record(request, pipeline, scratch, self._setting)
        self.done: list[SkipTrial] = []
        self.best = cache(self._best)

    def _best(self, count: int) -> SkipSchedule:
        """Return the best skip schedule that computes this many steps.

        The fit's own choice of steps rests on a model of the denoiser, so even spacing is tried too.
        """
        choices = dict.fromkeys(
            tuple(choose(self.runs, count)) for choose in (step_fitting.evenly, step_fitting.searched)
        )
        schedules = [
            SkipSchedule(settings=self._settings, steps=step_fitting.fit(self.runs, computed)[0])
            for computed in choices
        ]
        return (
            schedules[0] if len(schedules) == 1 else max(schedules, key=partial(self.score, purpose="search"))
        )

    def equal_cost_steps(self, count: int) -> int:
        """Return the num_inference_steps at which plain sampling computes `count` steps.

        Strength and the scheduler's order make a loop's length differ from num_inference_steps.
        """
        return math.ceil(int(self._settings.get(STEPS, len(self.runs))) * count / len(self.runs))

    def score(self, schedule: SkipSchedule, purpose: Purpose, attempt: int = 0) -> float:
        """Return the mean PSNR of the tuned variant's engines under this skip schedule."""
        run_config = replace(self._run_config, skips=schedule)
        return self._score(run_config, schedule, purpose, attempt, tuple(schedule.computed)).psnr_db.mean

    def score_equal_cost(self, count: int, attempt: int) -> SkipTrial:
        """Score plain sampling with `count` steps, on the samples of an attempt at confirmation."""
        run_config = replace(
            self._run_config, sampling=self._run_config.sampling.with_steps(self.equal_cost_steps(count))
        )
        return self._score(run_config, run_config.sampling, "confirmation", attempt, None)

    def _score(
        self,
        run_config: RunConfig,
        identity: object,
        purpose: Purpose,
        attempt: int,
        computed: tuple[int, ...] | None,
    ) -> SkipTrial:
        samples = self._asked.samples(purpose, attempt)
        scores, calls = scores_by_seed(
            self._asked, self._scratch, self._setting, identity, lambda: run_config, samples
        )
        trial = SkipTrial(
            purpose=purpose if computed else "control",
            computed=computed,
            engine_calls=calls,
            psnr_db=summarize("psnr_db", scores),
            psnr_db_by_seed=scores,
        )
        if trial not in self.done:
            say(f"{trial.purpose.capitalize()}: {trial.psnr_db.mean:.2f} dB with {calls} engine calls")
            self.done.append(trial)
        return trial


def run_skipping(request: TuneRequest) -> SkipTuning:
    """Run the search and write the report. The variant is added unless equal-cost sampling is better."""
    with request.updating() as update:
        trials, target_db, attempt = StepTrials(request, update.store), request.config.min_psnr, 0
        counts = range(len(trials.runs.starts), steps := len(trials.runs))
        count = _first_count(request, trials, counts)
        while trials.score(trials.best(count), "confirmation", attempt) < (target_db or 0):
            if request.config.computed_steps or count + 1 not in counts:
                break
            count, attempt = count + 1, attempt + 1
        schedule, result, equal_cost = (
            trials.best(count),
            trials.done[-1],
            trials.score_equal_cost(count, attempt),
        )
        skipped, plain = result.psnr_db_by_seed, equal_cost.psnr_db_by_seed
        gain = summarize("gain_db", {seed: skipped[seed] - plain.get(seed, 0) for seed in skipped})
        if added := (gain.ci95 or [gain.mean])[-1] > 0:
            failure = request.missed_target() if result.psnr_db.mean < (target_db or 0) else None
            skipping = Skipping(
                path=f"{request.name}/{SCHEDULE}",
                steps=steps,
                computed_steps=count,
                control_steps=trials.equal_cost_steps(count),
                fitted_with=request.sampling.loop_options(),
                tuned_with=_tuned_with(request),
            )
            _commit(request, update, skipping, schedule, failure)
    refit_options = request.config.flat() | {
        "name": request.name,
        "computed_steps": count,
        "skip_steps": False,
        "min_psnr": None,
    }
    tuning = SkipTuning(
        verdict="pass" if added and result.psnr_db.mean >= (target_db or 0) else "fail",
        bundle=str(request.bundle.root),
        source_variant=request.source_name,
        variant=request.name,
        added=added,
        min_psnr_db=target_db,
        runtime=request.runtime,
        judged="plan" if request.runtime == TENSORRT else "onnx",
        steps=steps,
        control_steps=trials.equal_cost_steps(count),
        result=result,
        control=equal_cost,
        gain_db=gain,
        trials=tuple(trials.done),
        estimated_speedup=_estimated_speedup(request, steps / count),
        out=str(request.out),
        rebuild_command=request.config.command_line(request.bundle.root, values=refit_options),
    )
    write_results(tuning, request.out)
    return tuning


def _first_count(request: TuneRequest, trials: StepTrials, counts: range) -> int:
    """Return the number of computed steps to confirm first.

    That is --computed-steps, or the fewest that meet the target in the search, or else the best.
    """
    if not counts or (request.config.computed_steps and request.config.computed_steps not in counts):
        allowed = (
            f"--computed-steps must be from {counts[0]} to {counts[-1]}" if counts else "none can be skipped"
        )
        raise InputError(
            f"The loop has {counts.stop} steps, and each denoiser's first is computed: {allowed}."
        )
    if request.config.computed_steps:
        return request.config.computed_steps
    assert request.config.min_psnr is not None
    tried: dict[int, float] = {}

    def score(count: int) -> float:
        return tried.setdefault(count, trials.score(trials.best(count), "search"))

    index = bisect_left(counts, request.config.min_psnr, key=score)
    return counts[index] if index < len(counts) else max(tried, key=tried.__getitem__)


def _tuned_with(request: TuneRequest) -> dict[str, JsonValue]:
    """Return the options that a later fit needs, besides the sampling."""
    goal = {"computed_steps", "skip_steps", "min_psnr", "fit_samples", "search_samples", "confirm_samples"}
    options = request.config.model_dump(include=goal, exclude_defaults=True)
    if request.config.prompts is not None:
        options["prompts"] = str(Path(request.config.prompts).expanduser().resolve())
    return options


def _commit(
    request: TuneRequest, update: Update, skipping: Skipping, schedule: SkipSchedule, failure: str | None
) -> None:
    """Add a variant that runs the tuned variant's engines by this schedule."""
    update.write(skipping.path, schedule.model_dump_json(indent=1).encode())
    parent, manifest = request.variant, request.bundle.manifest
    variant = parent.with_(
        parent=request.source_name, parent_key=parent.key, derivation=None, skipping=skipping
    )
    update.commit(
        manifest.with_(variants=manifest.variants | {request.name: variant}).with_outcome(
            request.name, failure
        )
    )


def _estimated_speedup(request: TuneRequest, from_skipping: float) -> dict[str, float]:
    """Estimate the loop's speed over the reference's, on a card of the plan's target if one is known."""
    try:
        card = card_for(next(iter(request.variant.components.values())))
        speedup = estimate(request.bundle, request.source_name, card).speedup
    except NoEstimate:
        return {}
    return {card.name: speedup * from_skipping} if speedup else {}
