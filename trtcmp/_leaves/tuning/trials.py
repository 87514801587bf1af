"""Makes a point's variant and scores it, with the comparison that `compare` runs."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from trtcmp._build.stages import MODEL_PACKAGES
from trtcmp._bundle.manifest import Skipping
from trtcmp._bundle.schedule import SCHEDULE
from trtcmp._bundle.update import Update
from trtcmp._compare.start import compare_variants
from trtcmp._config.commands import CompareConfig
from trtcmp._core.device.memory import release_memory
from trtcmp._core.inputs.media import read_frames
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.pixels import measure
from trtcmp._core.metrics.schema import Candidate, Report, SampleResult
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.report import pictures
from trtcmp._leaves.tuning.bases import Base
from trtcmp._leaves.tuning.rebuilding import TrialBuilder, plan_to_follow
from trtcmp._leaves.tuning.report import Picture, Trial
from trtcmp._leaves.tuning.request import GATE_OPTIONS, Purpose, TuneRequest
from trtcmp._leaves.tuning.search import Point, Score
from trtcmp._leaves.tuning.speed import Speed
from trtcmp._leaves.tuning.step_search import ScheduleFitter
from trtcmp._runtime.config import RunConfig
from trtcmp._util import hardware
from trtcmp._util.console import say
from trtcmp._util.errors import StageError
from trtcmp._util.files import digest, sha256, versions
from trtcmp._util.records import Record
from trtcmp._util.store import Stage, Store

_TRIAL_FOLDER, _PROMPTS = ".trial", "confirmation-prompts.jsonl"
_TRIAL_TIMING = {"warmup_runs": 1, "measure_runs": 3}
_PSNR_GATES, _COST_GATES = ("psnr_db", "worst_view_psnr_db"), ("latency", "memory")
_REFIT_OPTIONS = {*GATE_OPTIONS, "sizes", "views", "fit_samples", "search_samples", "confirm_samples"}


class _Judged(Record):
    """What is kept of a comparison."""

    psnr_db_by_seed: dict[int, float]
    lowest_psnr_db: float  # the lowest mean that --min-psnr applies to
    failed_gates: dict[str, str]  # the reason for each, by name, except for those on the mean PSNR
    engine_calls: int
    computed: tuple[int, ...] | None
    time: float | None  # as measured, over the reference's
    pictures: tuple[Picture, ...]


_TRIAL: Stage[str, _Judged] = Stage("tuning-trials", _Judged)


def setting_of(request: TuneRequest) -> str:
    """Return a key for all that a run depends on, besides the engines and the samples."""
    reference = request.reference
    return digest(
        sorted(reference.files().values()),
        reference.sampling,
        {name: sha256(path) for name, path in reference.sampling.files().items()},
        fingerprint(request.bundle, request.config.model),
        (hardware.find_gpu(), hardware.installed_compilers()) if reference.on_gpu else None,
        versions(*MODEL_PACKAGES, "onnxruntime"),
    )


class Trials:
    """Tries points, and lists the results in `done`. A trial that was scored is not built again."""

    def __init__(
        self,
        request: TuneRequest,
        update: Update,
        builder: TrialBuilder,
        bases: Sequence[Base],
        fitter: ScheduleFitter | None,
    ) -> None:
        self._request, self._update, self._builder, self._fitter = request, update, builder, fitter
        self.bases = {base.label: base for base in bases}
        self.speed = Speed(request, bases, fitter.steps if fitter else 1)
        self.done: list[Trial] = []
        # The report's folder holds the last confirmation.
        self.last_confirmed: tuple[Point, int] | None = None
        rows = [
            (scenario.size, [lora.model_dump(exclude={"path"}) for lora in scenario.loras])
            for scenario in request.scenarios
        ]
        config, limits = request.config, request.limits.with_(min_psnr=None)
        self._setting = digest(
            setting_of(request),
            rows,
            limits,
            request.has_target,
            config.views,
            request.samples("fitting", config.fit_samples),
        )

    def score(self, point: Point, purpose: Purpose = "search") -> Score:
        """Score a point on the samples that all trials share, or on those of the first confirmation."""
        request, base = self._request, self.bases[point.base]
        count = request.config.search_samples if purpose == "search" else request.config.confirm_samples
        samples, run = request.samples(purpose, count), request.out / _TRIAL_FOLDER

        def judge(folder: Path) -> _Judged:
            candidate = self.variant_for(point, final=False)
            config = request.comparison(candidate.name, samples, run / "run", run / "prompts.jsonl")
            # The search applies the PSNR's limit itself, so that a trial can be reused for another target.
            least_db = None if request.min_psnr_db is None else 0
            return self._judge(candidate, config.with_(min_psnr=least_db, **_TRIAL_TIMING), trial=True)[1]

        key = digest(self._setting, base.key(point.kept), point.steps, samples, request.min_psnr_db is None)
        score = self._note(point, purpose, Store().run(_TRIAL, key, judge).result)
        if self.done[-1].passed and point.kept:
            self._builder.keep_latest("the last trial that passed")
        return score

    def confirm(self, point: Point, attempt: int) -> Score:
        """Compare the very files that would be shipped, on fresh samples, into the report's folder."""
        request = self._request
        samples = request.samples("confirmation", request.config.confirm_samples, attempt)
        self.candidate = self.variant_for(point, final=True)
        config = request.comparison(request.name, samples, request.out, request.out / _PROMPTS)
        self.report, judged = self._judge(self.candidate, config, trial=False)
        self.last_confirmed = point, attempt
        return self._note(point, "confirmation", judged)

    def equal_cost_trial(self) -> Trial | None:
        """Return the equal-cost sampling of the last confirmation, which the comparison has run too."""
        (candidate,), run = self.report.candidates.values(), self._request.out
        if not (
            candidate.control
            and (equal_cost := replace(self.candidate, label=candidate.variant).equal_cost_run)
        ):
            return None

        def psnr_db(sample: SampleResult) -> float:
            path = run / equal_cost.label / Path(str(sample.file)).name
            frames = (
                (read_frames(run / str(sample.reference_file)), read_frames(path)) if path.exists() else None
            )
            return (frames and measure(*frames)[0]["psnr_db"]) or 0

        if not (scores := {sample.seed: psnr_db(sample) for sample in candidate.samples if sample.metrics}):
            return None
        return self.done[-1].with_(
            purpose="control",
            computed=None,
            engine_calls=candidate.control.engine_calls or 0,
            psnr_db=summarize("psnr_db", scores),
            psnr_db_by_seed=scores,
            passed=None,
            problem=None,
            command=None,
            pictures=(),
        )

    def remove_scratch(self) -> None:
        shutil.rmtree(self._request.out / _TRIAL_FOLDER, ignore_errors=True)

    def variant_for(self, point: Point, *, final: bool) -> RunConfig:
        """Make a point's variant, under the new name. Only a `final` one has plans that no trial needs."""
        request, builder, base = self._request, self._builder, self.bases[point.base]
        if not (point.kept or point.steps or final):
            return base.run_config
        if point.kept or base.config or not point.steps:
            with_plan = final or request.reference.on_gpu
            variant = builder.build(
                base.child_config(point.kept), plan_to_follow(base.run_config), with_plan=with_plan
            )
        elif base.run_config.name == request.name:  # its steps are fitted again
            variant = base.variant
        else:
            variant = base.variant.with_(
                parent=base.run_config.name, parent_key=base.variant.key, derivation=None
            )
        variant = variant.with_(skipping=None)
        if point.steps:
            engines = replace(request.reference, bundle=builder.preview(variant), name=request.name)
            variant = variant.with_(skipping=self._skipping(engines, point))
        return replace(request.reference, bundle=builder.preview(variant), name=request.name, skips=True)

    def _skipping(self, engines: RunConfig, point: Point) -> Skipping:
        """Fit a skip schedule for these engines, and stage its file."""
        assert self._fitter is not None and point.steps
        path, count = f"{self._request.name}/{SCHEDULE}", point.steps
        schedule = self._fitter.schedule(engines, count, self.bases[point.base].key(point.kept))
        self._update.write(path, schedule.model_dump_json(indent=1).encode())
        return Skipping(
            path=path,
            steps=self._fitter.steps,
            computed_steps=count,
            control_steps=self._fitter.equal_cost_steps(count),
            fitted_with=engines.sampling.loop_options(),
            tuned_with=self._refit_options(count),
            engines_key=engines.variant.key,
        )

    def _refit_options(self, count: int) -> dict[str, JsonValue]:
        """Return the options with which a build has the schedule fitted again, besides the sampling."""
        request, config = self._request, self._request.config
        options = config.model_dump(mode="json", include=_REFIT_OPTIONS, exclude_defaults=True)
        is_free = request.start and not request.computed_steps
        options |= {"skip_steps": True} if is_free else {"computed_steps": count}
        if request.has_target:
            options["gate"] = request.gate
        for name in ("prompts", "lora_dir"):
            if path := getattr(config, name):
                options[name] = str(Path(path).expanduser().resolve())
        return options

    def _judge(self, candidate: RunConfig, config: CompareConfig, *, trial: bool) -> tuple[Report, _Judged]:
        reference = replace(self._request.reference, bundle=candidate.bundle, skips=True)
        if candidate.variant.skipping and not candidate.schedule:  # a base that is tried with every step
            variants = candidate.bundle.manifest.variants | {
                candidate.name: candidate.variant.with_(skipping=None)
            }
            reference = replace(
                reference,
                bundle=replace(candidate.bundle, manifest=candidate.bundle.manifest.with_(variants=variants)),
            )
        report = compare_variants(config, reference, trial=trial, always_ruin=self._request.has_target)
        release_memory()  # a build's child process and an engine each need the device to themselves
        if failed := [gate.detail for gate in report.reference.gates if gate.status == "fail"]:
            raise StageError(f"The reference cannot vouch for anything: {failed[0]}. See `trtcmp compare`.")
        (result,) = report.candidates.values()
        computed = tuple(candidate.schedule.computed) if candidate.schedule else None
        return report, _summed_up(result, Path(str(config.out)), computed)

    def _note(self, point: Point, purpose: Purpose, judged: _Judged) -> Score:
        """List a result, and return what the search needs of it."""
        request, base = self._request, self.bases[point.base]
        problems, target_db = dict(judged.failed_gates), request.min_psnr_db
        if judged.time is not None:
            self.speed.measured[point] = judged.time
        speedup = 1 / self.speed.time(point)
        if purpose == "search":  # a cost says nothing of the quality of other points
            passed_other_gates = problems.keys() <= {*_COST_GATES}
            if "memory" in problems:
                self.speed.measured[point] = math.inf
        else:
            passed_other_gates = not problems
        if judged.lowest_psnr_db < (target_db or 0):
            missed = f"mean PSNR is {judged.lowest_psnr_db:.2f}, but must be at least {target_db:g}"
            problems = {"psnr_db": missed} | problems
        trial = Trial(
            purpose=purpose,
            base=point.base,
            point=str(point),
            returned_layers=len({layer for group in base.kept_groups(point.kept) for layer in group.ids}),
            quantized_share=base.quantized_share(point.kept),
            computed=judged.computed,
            engine_calls=judged.engine_calls,
            speedup=speedup,
            psnr_db=summarize("psnr_db", judged.psnr_db_by_seed),
            psnr_db_by_seed=judged.psnr_db_by_seed,
            passed=not problems,
            problem=next(iter(problems.values()), None),
            command=None
            if problems.keys() & {"ruin", "outputs"}
            else self._command(point, passed=not problems),
            pictures=judged.pictures,
        )
        if trial not in self.done:
            figures = f"{trial.psnr_db.mean:.2f} dB at {speedup:.2f}x"
            verdict = "fails" if problems else "passes"
            say(f"{purpose.capitalize()}: {trial.describe()} has {figures}, and {verdict}")
        self.done = [*(other for other in self.done if other != trial), trial]
        return Score(judged.lowest_psnr_db, passed_other_gates, len(judged.psnr_db_by_seed))

    def _command(self, point: Point, *, passed: bool) -> str:
        """Return the command that adds a point. It sets no limit on a figure, since the user has seen it."""
        request = self._request
        options = request.config.flat() | dict.fromkeys([*GATE_OPTIONS, "name", "out", "computed_steps"])
        if request.has_target:
            passes_auto = passed and request.limits.is_auto
            options |= {"gate": "auto" if passes_auto else "none", "min_quantized": None}
        options |= {"point": str(point), "skip_steps": not request.tunes_layers}
        return request.command(options)


def _summed_up(candidate: Candidate, run: Path, computed: tuple[int, ...] | None) -> _Judged:
    """Reduce a candidate's results. A sample that failed scores 0 dB, and a blanked one is left out."""
    compared = [sample for sample in candidate.samples if sample.metrics or sample.failure]
    if not compared:
        raise StageError("The safety checker blanked every sample. Give other --prompts.")
    scores = {sample.seed: (sample.metrics or {}).get("psnr_db") or 0.0 for sample in compared}
    gates = [("", gate) for gate in candidate.main_gates]
    gates += [(f"{row.name}, ", gate) for row in candidate.rows for gate in row.gates]
    means_db = [gate.value or 0 for _, gate in gates if gate.name in _PSNR_GATES]
    shown = {"The first sample": compared[0], "Its worst sample": pictures.worst_first(compared)[0]}
    return _Judged(
        psnr_db_by_seed=scores,
        lowest_psnr_db=min(means_db, default=summarize("psnr_db", scores).mean),
        failed_gates={
            gate.name: row + gate.detail
            for row, gate in reversed(gates)
            if gate.status == "fail" and gate.name not in _PSNR_GATES
        },
        engine_calls=candidate.engine_calls or 0,
        computed=computed,
        time=candidate.ratios.latency,
        pictures=tuple(map(partial(_picture, run), shown.keys(), shown.values())),
    )


def _picture(run: Path, title: str, sample: SampleResult) -> Picture:
    reference, candidate = (
        pictures.data_uri(pictures.load(run, file, sample.worst_frame))
        for file in (sample.reference_file, sample.file)
    )
    caption = f"{title}, seed {sample.seed}: {pictures.outcome(sample)}"
    return Picture(caption=caption, prompt=sample.prompt, reference=reference, candidate=candidate)
