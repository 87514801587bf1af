"""What a search for skipped steps leaves: tune.json, tune.html, and a summary on stdout."""

from pathlib import Path
from typing import Literal

from trtcmp._core.metrics.schema import Summary
from trtcmp._leaves.report import charts, wording
from trtcmp._leaves.report.page import render
from trtcmp._leaves.tuning.report import PAGE, RECIPE, REPORT, psnr_cells, what_ran
from trtcmp._util.console import table
from trtcmp._util.files import write_text
from trtcmp._util.records import Record


class SkipTrial(Record):
    purpose: str  # "search", "confirmation" or "control"
    computed: tuple[int, ...] | None  # the steps; None for plain sampling
    engine_calls: int
    psnr_db: Summary
    psnr_db_by_seed: dict[int, float]


class SkipTuning(Record):
    format_version: int = 1
    verdict: Literal["pass", "fail"]
    bundle: str
    source_variant: str
    variant: str
    added: bool  # not if plain sampling is better, beyond the interval
    min_psnr_db: float | None
    runtime: str
    judged: Literal["plan", "onnx"]
    steps: int
    control_steps: int
    result: SkipTrial  # the new variant's confirmation
    control: SkipTrial  # plain sampling, on the same samples
    gain_db: Summary  # over it, paired
    trials: tuple[SkipTrial, ...]
    estimated_speedup: dict[str, float]  # of the loop over the reference's, by card
    out: str
    rebuild_command: str


def write_results(tuning: SkipTuning, out: Path) -> None:
    series: dict[str, list[tuple[float, float]]] = {}
    for trial in sorted(tuning.trials, key=lambda trial: (trial.engine_calls, trial.psnr_db.mean)):
        series.setdefault(trial.purpose, []).append((trial.engine_calls, trial.psnr_db.mean))
    target = None if tuning.min_psnr_db is None else (tuning.min_psnr_db, "target")
    page = render(
        "skipping.html",
        {"colours": {"search": "c0", "confirmation": "c1", "control": "c2"}},
        tuning=tuning,
        outcome=_outcome(tuning),
        judged=what_ran(tuning.judged),
        saving=_saving(tuning),
        rows=_rows(tuning),
        chart=charts.line_chart("Mean PSNR, dB", "engine calls for a sample", series, target, False),
    )
    (out / RECIPE).unlink(missing_ok=True)  # an earlier search's, of layers
    write_text(out / REPORT, f"{tuning.model_dump_json(indent=1)}\n")
    write_text(out / PAGE, page)


def summary(tuning: SkipTuning) -> str:
    lines = [what_ran(tuning.judged), "", *table(_rows(tuning)).split("\n"), "", _saving(tuning)]
    lines += [f"Report:  {Path(tuning.out, PAGE)}", f"Refit:   {tuning.rebuild_command}"]
    return "\n".join(map(wording.plain, [*lines, f"{tuning.verdict.upper()}: {_outcome(tuning)}"]))


def _rows(tuning: SkipTuning) -> list[list[str]]:
    rows = [["trial", "engine calls", "samples", "PSNR dB", "95% interval", "worst"]]
    for trial in tuning.trials:
        counts = [str(trial.engine_calls), str(len(trial.psnr_db_by_seed))]
        rows.append([trial.purpose, *counts, *psnr_cells(trial.psnr_db)])
    return rows


def _saving(tuning: SkipTuning) -> str:
    computed = tuning.result.computed or ()
    estimates = "".join(
        f" Its loop is estimated at {speedup:.2f}x the reference's speed on one {card}, not measured."
        for card, speedup in tuning.estimated_speedup.items()
    )
    return f"It computes {len(computed)} of {tuning.steps} steps: {', '.join(map(str, computed))}.{estimates}"


def _outcome(tuning: SkipTuning) -> str:
    result, control = tuning.result, tuning.control
    found = (
        f"{result.psnr_db.mean:.2f} dB on {len(result.psnr_db_by_seed)} unseen samples with "
        f"{result.engine_calls} engine calls, where plain sampling with {tuning.control_steps} steps has "
        f"{control.psnr_db.mean:.2f} dB"
    )
    if not tuning.added:
        return f"Skipping gains nothing here, so no variant was added. It has {found}."
    if (tuning.gain_db.ci95 or [tuning.gain_db.mean])[0] <= 0:
        found += ", so it does NOT clearly beat that control"
    if tuning.verdict == "fail":
        return f"{tuning.min_psnr_db:g} dB was not reached. The best found, {tuning.variant}, has {found}."
    target = "" if tuning.min_psnr_db is None else f" The target was {tuning.min_psnr_db:g} dB."
    return f"{tuning.variant} has {found}.{target}"
