"""A search for skipped steps from start to finish: fit, try, confirm, and only then change the bundle."""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from pydantic import JsonValue

from trtcmp._bundle.manifest import REFERENCE, Skipping
from trtcmp._bundle.schedule import SCHEDULE, SkipSchedule
from trtcmp._bundle.update import Update
from trtcmp._core.compiler.estimate import CARDS, NoEstimate, estimate
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.stats import summarize
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._leaves.tuning import step_fitting
from trtcmp._leaves.tuning.request import Purpose, TuneRequest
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
from trtcmp._util.files import digest, versions
from trtcmp._util.store import Store


class Trials:
    """Fits and measures counts of computed steps, and lists what it measured."""

    def __init__(self, asked: TuneRequest, scratch: Store) -> None:
        self._asked, self._scratch, self._spec = asked, scratch, asked.spec(asked.source_name)
        model = fingerprint(asked.bundle, asked.model)
        machine = (hardware.find_gpu(), hardware.installed_compilers()) if self._spec.on_gpu else None
        libraries = versions("torch", "diffusers", "onnxruntime")
        files = [asked.spec(name).files() for name in (REFERENCE, asked.source_name)]
        self._setting = digest(files, self._spec.sampling, model, machine, libraries)
        pipeline = host_pipeline(self._spec, [asked.spec(REFERENCE), self._spec])
        every = [*asked.samples("ranking"), *asked.samples("confirmation")]
        first = prepare_prompts(pipeline, every, given=asked.prompts_given)[0]
        check_requests(pipeline, self._spec, first)
        self._settings = settings_for(pipeline, self._spec.sampling, first)
        self.runs = record(asked, pipeline, scratch, self._setting)
        self.done: list[SkipTrial] = []
        self.best = cache(self._best)

    def _best(self, count: int) -> SkipSchedule:
        """The fit's own choice of steps rests on a model of the denoiser, so even spacing is tried too."""
        choices = dict.fromkeys(
            tuple(each(self.runs, count)) for each in (step_fitting.evenly, step_fitting.searched)
        )
        found = [
            SkipSchedule(settings=self._settings, steps=step_fitting.fit(self.runs, each)[0])
            for each in choices
        ]
        return found[0] if len(found) == 1 else max(found, key=partial(self.score, purpose="search"))

    def control_steps(self, count: int) -> int:
        """Strength and the scheduler's order make a loop's length differ from num_inference_steps."""
        return math.ceil(int(self._settings.get(STEPS, len(self.runs))) * count / len(self.runs))

    def score(self, schedule: SkipSchedule, purpose: Purpose, attempt: int = 0) -> float:
        spec = replace(self._spec, skips=schedule)
        return self._score(spec, schedule, purpose, attempt, tuple(schedule.computed)).psnr_db.mean

    def control(self, count: int, attempt: int) -> SkipTrial:
        spec = replace(self._spec, sampling=self._spec.sampling.with_steps(self.control_steps(count)))
        return self._score(spec, spec.sampling, "confirmation", attempt, None)

    def _score(
        self, spec: RunConfig, key: object, purpose: Purpose, attempt: int, computed: tuple[int, ...] | None
    ) -> SkipTrial:
        samples = self._asked.samples(purpose, attempt)
        scores, calls = scores_by_seed(self._asked, self._scratch, self._setting, key, lambda: spec, samples)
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


def run_skipping(asked: TuneRequest) -> SkipTuning:
    with asked.updating() as update:
        trials, target_db, attempt = Trials(asked, update.store), asked.min_psnr_db, 0
        counts = range(len(trials.runs.starts), steps := len(trials.runs))
        count = _first_count(asked, trials, counts)
        while trials.score(trials.best(count), "confirmation", attempt) < (target_db or 0):
            if asked.computed_steps or count + 1 not in counts:
                break
            count, attempt = count + 1, attempt + 1
        schedule, result, control = trials.best(count), trials.done[-1], trials.control(count, attempt)
        own, plain = result.psnr_db_by_seed, control.psnr_db_by_seed
        gain = summarize("gain_db", {seed: own[seed] - plain.get(seed, 0) for seed in own})
        if added := (gain.ci95 or [gain.mean])[-1] > 0:
            skipping = Skipping(
                path=f"{asked.name}/{SCHEDULE}",
                steps=steps,
                computed_steps=count,
                control_steps=trials.control_steps(count),
                fitted_with=asked.sampling.loop_options(),
                tuned_with=_tuned_with(asked),
            )
            _commit(asked, update, skipping, schedule)
    again = asked.config.flat() | {
        "name": asked.name,
        "computed_steps": count,
        "skip_steps": False,
        "min_psnr": None,
    }
    tuning = SkipTuning(
        verdict="pass" if added and result.psnr_db.mean >= (target_db or 0) else "fail",
        bundle=str(asked.bundle.root),
        source_variant=asked.source_name,
        variant=asked.name,
        added=added,
        min_psnr_db=target_db,
        runtime=asked.runtime,
        judged="plan" if asked.runtime == TENSORRT else "onnx",
        steps=steps,
        control_steps=trials.control_steps(count),
        result=result,
        control=control,
        gain_db=gain,
        trials=tuple(trials.done),
        estimated_speedup=_estimated(asked, steps / count),
        out=str(asked.out),
        rebuild_command=asked.config.command_line(asked.bundle.root, values=again),
    )
    write_results(tuning, asked.out)
    return tuning


def _first_count(asked: TuneRequest, trials: Trials, counts: range) -> int:
    """The one that was asked for, or the fewest that meet the target in the search, or else the best."""
    if not counts or (asked.computed_steps and asked.computed_steps not in counts):
        allowed = (
            f"--computed-steps must be from {counts[0]} to {counts[-1]}" if counts else "none can be skipped"
        )
        raise InputError(
            f"The loop has {counts.stop} steps, and each denoiser's first is computed: {allowed}."
        )
    if asked.computed_steps:
        return asked.computed_steps
    assert asked.min_psnr_db is not None
    tried: dict[int, float] = {}

    def score(count: int) -> float:
        return tried.setdefault(count, trials.score(trials.best(count), "search"))

    place = bisect_left(counts, asked.min_psnr_db, key=score)
    return counts[place] if place < len(counts) else max(tried, key=tried.__getitem__)


def _tuned_with(request: TuneRequest) -> dict[str, JsonValue]:
    """Return the options that a later fit needs, besides the sampling."""
    goal = {"computed_steps", "skip_steps", "min_psnr", "fit_samples", "search_samples", "confirm_samples"}
    options = request.config.model_dump(include=goal, exclude_defaults=True)
    if request.config.prompts is not None:
        options["prompts"] = str(Path(request.config.prompts).expanduser().resolve())
    return options


def _commit(request: TuneRequest, update: Update, skipping: Skipping, schedule: SkipSchedule) -> None:
    """Add a variant that runs the tuned variant's engines by this schedule."""
    update.write(skipping.path, schedule.model_dump_json(indent=1).encode())
    parent, manifest = request.variant, request.bundle.manifest
    variant = parent.with_(
        parent=request.source_name, parent_key=parent.key, derivation=None, skipping=skipping
    )
    update.commit(manifest.with_(variants=manifest.variants | {request.name: variant}))


def _estimated(asked: TuneRequest, by_calls: float) -> dict[str, float]:
    """On the first card of the plan's target whose peaks are known."""
    plan = next(iter(asked.variant.components.values())).current_plan
    card = next((card for card in CARDS if plan and f"sm{card.capability}" == plan.target), None)
    try:
        speedup = card and estimate(asked.bundle, asked.source_name, card).speedup
    except NoEstimate:
        return {}
    return {card.name: speedup * by_calls} if card and speedup else {}
