"""Writes what a search for skipped steps leaves: tune.json, tune.html, and a summary for stdout."""

from pathlib import Path

from trtcmp._core.metrics.schema import Summary
from trtcmp._leaves.tuning.report import (
    PAGE,
    RECIPE,
    SCORE_COLUMNS,
    ScoredTrial,
    SearchReport,
    summary_text,
    write_report,
)


class SkipTrial(ScoredTrial):
    """A skip schedule, or equal-cost sampling."""

    computed: tuple[int, ...] | None  # the steps that call the denoiser; None for equal-cost sampling
    engine_calls: int


class SkipTuning(SearchReport):
    """The result of a search for the steps to skip."""

    added: bool  # False if equal-cost sampling is better, beyond the 95% interval
    steps: int
    control_steps: int  # the num_inference_steps of equal-cost sampling
    result: SkipTrial  # the new variant's confirmation
    control: SkipTrial  # equal-cost sampling, on the same samples
    gain_db: Summary  # the paired difference between those two
    trials: tuple[SkipTrial, ...]
    estimated_speedup: dict[str, float]  # the loop's speed over the reference's, by card
    out: str


def write_results(tuning: SkipTuning, out: Path) -> None:
    (out / RECIPE).unlink(missing_ok=True)  # an earlier search for layers may have left one
    trials = sorted(tuning.trials, key=lambda trial: (trial.engine_calls, trial.psnr_db.mean))
    write_report(
        tuning,
        out,
        "skipping.html",
        "engine calls for a sample",
        [(trial.purpose, trial.engine_calls, trial.psnr_db.mean) for trial in trials],
        outcome=_outcome(tuning),
        judged=tuning.what_ran(),
        saving=_saving(tuning),
        rows=_rows(tuning),
    )


def summary(tuning: SkipTuning) -> str:
    details = [_saving(tuning), f"Report:  {Path(tuning.out, PAGE)}", f"Refit:   {tuning.rebuild_command}"]
    return summary_text(tuning, tuning.what_ran(), _rows(tuning), details, _outcome(tuning))


def _rows(tuning: SkipTuning) -> list[list[str]]:
    return [["trial", "engine calls", *SCORE_COLUMNS]] + [
        [trial.purpose, str(trial.engine_calls), *trial.score_cells()] for trial in tuning.trials
    ]


def _saving(tuning: SkipTuning) -> str:
    computed = tuning.result.computed or ()
    estimates = "".join(
        f" Its loop is estimated at {speedup:.2f}x the reference's speed on one {card}, not measured."
        for card, speedup in tuning.estimated_speedup.items()
    )
    return f"It computes {len(computed)} of {tuning.steps} steps: {', '.join(map(str, computed))}.{estimates}"


def _outcome(tuning: SkipTuning) -> str:
    result, control = tuning.result, tuning.control
    quality = (
        f"{result.psnr_db.mean:.2f} dB on {len(result.psnr_db_by_seed)} unseen samples with "
        f"{result.engine_calls} engine calls, where plain sampling with {tuning.control_steps} steps has "
        f"{control.psnr_db.mean:.2f} dB"
    )
    if not tuning.added:
        return f"Skipping gains nothing here, so no variant was added. It has {quality}."
    if (tuning.gain_db.ci95 or [tuning.gain_db.mean])[0] <= 0:
        quality += ", so it does NOT clearly beat plain sampling"
    if tuning.verdict == "fail":
        return f"{tuning.min_psnr_db:g} dB was not reached. The best found, {tuning.variant}, has {quality}."
    target = "" if tuning.min_psnr_db is None else f" The target was {tuning.min_psnr_db:g} dB."
    return f"{tuning.variant} has {quality}.{target}"
