"""Finds the skip schedule for a number of computed steps, by fitting and running it in turn."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._bundle.schedule import SkipSchedule
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.device.memory import release_memory
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._leaves.tuning import step_fitting
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.step_fitting import RecordedRuns
from trtcmp._leaves.tuning.step_recording import Recording, record_batch
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import check_requests, host_pipeline
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.skipping import STEPS, settings_for
from trtcmp._util.console import progress
from trtcmp._util.files import digest
from trtcmp._util.store import DAY_S, Stage, Store

_EARLY_POWERS = (1.15, 1.3)  # for spacings that are denser at the start
_KEPT_BY_ROUND = (3, 2, 2)  # how many choices of steps are fitted again, in each round
_DIVERGED = 100  # times the latents' own energy. A run with more error than this is no basis for a fit.

_REFERENCE_RUN: Stage[str, str] = Stage("reference-steps", str, in_use_s=DAY_S)  # a batch's Recording
_SCHEDULE: Stage[str, SkipSchedule] = Stage("skip-schedules", SkipSchedule, revision=2)


class _Result(NamedTuple):
    """A schedule's run on the fitting samples."""

    error_db: float  # of the final latents; infinite if the run diverged
    schedule: SkipSchedule
    runs: RecordedRuns


_error_db = attrgetter("error_db")


class ScheduleFitter:
    """Records the reference once, and then fits skip schedules for any engines to those runs.

    `setting` is a key for all that a run depends on, besides the engines and the samples.
    """

    def __init__(self, request: TuneRequest, setting: str) -> None:
        self._reference, self._store = request.reference, Store()
        self._samples = request.samples("fitting", request.config.fit_samples)
        self._setting = digest(setting, self._samples)
        self._batches = list(batches(self._samples, self._reference.sampling.batch_size))
        self._record_reference(prompts_given=request.config.prompts is not None)
        first = _load(self._files[0])
        self._response, self._starts = first.response, tuple(first.starts.tolist())
        components = self._reference.variant.components
        dtypes = (component.dtype for name, component in components.items() if name in MAIN_DENOISERS)
        self._epsilon = max(torch.finfo(getattr(torch, dtype)).eps for dtype in dtypes)
        self._full_runs = self._runs(reduce(np.add, (_products(run, run) for run in map(_load, self._files))))
        self.steps = len(self._response)
        self.counts = range(len(self._starts), self.steps)  # how many steps a schedule may compute

    def equal_cost_steps(self, count: int) -> int:
        """Return the num_inference_steps at which plain sampling computes `count` steps.

        Strength and the scheduler's order make a loop's length differ from num_inference_steps.
        """
        return math.ceil(int(self._settings.get(STEPS, self.steps)) * count / self.steps)

    def schedule(self, engines: RunConfig, count: int, engines_key: str) -> SkipSchedule:
        """Return the best skip schedule that was found for these engines and this many computed steps."""
        key = digest(self._setting, engines_key, count)
        return self._store.run(_SCHEDULE, key, lambda folder: self._search(engines, count)).result

    def _search(self, engines: RunConfig, count: int) -> SkipSchedule:
        """Run each choice of steps, and fit it again to its own run. The most promising ones go on longest.

        The fit rests on a rough model of the denoiser, which does not know that an early error grows. So only
        real runs decide which schedule is kept. A worse refit can still lead to a better one.
        """
        spaced = (step_fitting.spaced(self._full_runs, count, power) for power in _EARLY_POWERS)
        choices = dict.fromkeys(map(tuple, (step_fitting.searched(self._full_runs, count), *spaced)))
        most_runs = len(choices) + sum(min(kept, len(choices)) for kept in _KEPT_BY_ROUND)
        with self._opened(engines, f"Fitting {count} computed steps", most_runs) as run:
            latest = [run(self._fitted(self._full_runs, computed)) for computed in choices]
            best = min(latest, key=_error_db)
            for kept in _KEPT_BY_ROUND:
                sound = sorted((result for result in latest if math.isfinite(result.error_db)), key=_error_db)
                latest = [run(self._fitted(result.runs, result.schedule.computed)) for result in sound[:kept]]
                best = min([best, *latest], key=_error_db)
        return best.schedule

    def _fitted(self, runs: RecordedRuns, computed: Sequence[int]) -> SkipSchedule:
        return SkipSchedule(settings=self._settings, steps=step_fitting.fit(runs, computed)[0])

    @contextmanager
    def _opened(
        self, engines: RunConfig, title: str, most_runs: int
    ) -> Iterator[Callable[[SkipSchedule], _Result]]:
        """Yield a function that runs a schedule on the engines.

        Mean PSNR gives each sample the same say, so each batch is weighted by the inverse of its error.
        Otherwise one sample that drifts into another picture would decide the whole fit.
        """

        def run(schedule: SkipSchedule) -> _Result:
            products, errors = np.zeros_like(self._full_runs.products), []
            for batch, reference in zip(self._batches, map(_load, self._files), strict=True):
                trial = record_batch(runner, batch, schedule)
                errors.append(float(np.square(trial.final - reference.final, dtype=float).mean()) + 1e-30)
                if not errors[-1] < _DIVERGED * np.square(reference.final, dtype=float).mean():
                    return _Result(math.inf, schedule, self._full_runs)
                products += _products(reference, trial) / errors[-1]
                advance(len(batch))
            return _Result(10 * float(np.log10(errors).mean()), schedule, self._runs(products * min(errors)))

        with (
            open_runner(engines, host_pipeline(self._reference), self._samples) as runner,
            progress(title, most_runs * len(self._samples)) as advance,
        ):
            yield run
        release_memory()  # a build's child process and an engine each need the device to themselves

    def _runs(self, products: np.ndarray) -> RecordedRuns:
        return RecordedRuns(products, self._response, self._starts, self._epsilon)

    def _record_reference(self, *, prompts_given: bool) -> None:
        """Record each batch that the cache lacks, and note the settings that the pipeline ran with."""

        def save(runner: Runner, batch: Sequence[Sample], folder: Path) -> str:
            np.savez(folder / "run.npz", **record_batch(runner, batch)._asdict())
            advance(len(batch))
            return "run.npz"

        reference = self._reference
        pipeline = host_pipeline(reference, [reference])
        first = prepare_prompts(pipeline, self._samples, reference.sampling, from_user=prompts_given)[0]
        check_requests(pipeline, reference, first)
        self._settings = settings_for(pipeline, reference.sampling, first)
        keys = {digest(self._setting, batch): batch for batch in self._batches}
        missing = {key: batch for key, batch in keys.items() if not self._store.find(_REFERENCE_RUN, key)}
        if due := [sample for batch in missing.values() for sample in batch]:
            with (
                open_runner(reference, pipeline, due) as runner,
                progress("Recording the reference", len(due)) as advance,
            ):
                for key, batch in missing.items():
                    self._store.add(_REFERENCE_RUN, key, partial(save, runner, batch))
        entries = (self._store.find(_REFERENCE_RUN, key) for key in keys)
        self._files = [entry.folder / entry.result for entry in entries if entry]


def _load(path: Path) -> Recording:
    with np.load(path) as arrays:
        return Recording(**arrays)


def _products(reference: Recording, trial: Recording) -> np.ndarray:
    """Return the inner products of one batch, in the order that RecordedRuns has them."""
    values = np.concatenate([*reference.values, *trial.values], dtype=np.float64)
    return values @ values.T / values.shape[1]
