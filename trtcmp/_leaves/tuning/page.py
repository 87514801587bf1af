"""Writes tune.json, and tune.html with its chart of quality against speed."""

from pathlib import Path

from trtcmp._leaves.report import charts
from trtcmp._leaves.report.page import render
from trtcmp._leaves.tuning import report
from trtcmp._leaves.tuning.report import PAGE, REPORT, Trial, Tuning
from trtcmp._util.files import write_text

_SERIES = {"search": "search", "confirmation": "confirmation", "control": "fewer steps"}  # by purpose


def write_results(tuning: Tuning, out: Path) -> None:
    series: dict[str, list[tuple[int, Trial]]] = {}
    for number, trial in enumerate(tuning.trials, 1):
        series.setdefault(_SERIES[trial.purpose], []).append((number, trial))
    points = {name: [(t.speedup, t.psnr_db.mean) for _, t in trials] for name, trials in series.items()}
    target = None if tuning.min_psnr_db is None else (tuning.min_psnr_db, "target")
    write_text(out / REPORT, f"{tuning.model_dump_json(indent=1)}\n")
    page = render(
        PAGE,
        {"colours": {name: f"c{place}" for place, name in enumerate(_SERIES.values())}},
        tuning=tuning,
        chart=charts.line_chart("Mean PSNR, dB", "speed-up over the reference", points, target, False),
        series=series,
        outcome=report.outcome(tuning),
        judged=" ".join(report.what_ran(tuning)),
        rows=report.rows(tuning),
        computed_steps=report.computed_steps(tuning),
        total_mse=sum(group.mse for group in tuning.ranking) or 1,
    )
    write_text(out / PAGE, page)
