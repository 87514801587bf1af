"""Prints the results of `compare` and `score` on stdout, in 80 columns."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtcmp._core.metrics.schema import Report
from trtcmp._leaves.report import tables, wording
from trtcmp._leaves.score import Score

_TOP_LAYERS = 8
_FAILED_SAMPLES = 10
_WIDEST_FIGURE = 24  # in characters. A wider column holds names.
_STYLES = {"pass": "green", "fail": "bold red", "not measured": "yellow"}


def _stdout() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _line(text: str, style: str | None = None) -> None:
    _stdout().print(wording.plain(text), style=style, overflow="fold")


def _print_table(rows: tables.Rows) -> None:
    """Print a table in which only names give way, so that a long name folds and no figure is cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, column in enumerate(zip(*rows, strict=True)):
        is_figure = position > 0 and max(map(len, column)) <= _WIDEST_FIGURE
        table.add_column(
            column[0], justify="right" if position else "left", no_wrap=is_figure, overflow="fold"
        )
    for row in rows[1:]:
        table.add_row(*(Text(wording.plain(cell), _STYLES.get(cell, "")) for cell in row))
    _stdout().print(table)


def print_summary(report: Report) -> None:
    """Print a comparison. What to do comes last, where the eye rests once the output has scrolled by."""
    console = _stdout()
    _line(wording.what_was_judged(report))
    for rows, notes in tables.summary_tables(report):
        console.print()
        if rows:
            _print_table(rows)
        for note in notes:
            _line(note)
    for name, candidate in report.candidates.items():
        if candidate.layers or candidate.layer_summary:
            console.print()
            _line(f"{name}: the worst layers", "bold")
            _print_table(tables.layer_rows(candidate.layers[:_TOP_LAYERS]))
            for finding in wording.layer_findings(candidate):
                _line(finding)
            for sentence, command in wording.layer_advice(candidate):
                _line(sentence)
                if command:
                    console.print(f"  {wording.shell(command)}", soft_wrap=True)  # unbroken, for pasting
    console.print()
    for remark in wording.remarks(report):
        _line(remark)
    if recommendation := report.recommendation:
        console.print()
        _line(f"{wording.advice(recommendation)}.", "bold")
        _line(recommendation.reason)
        console.print()
    for failure in wording.further_failures(report):
        _line(failure, "red")
    _line(f"{report.verdict.upper()}: {report.reason}", _STYLES[report.verdict])
    if report.verdict == "fail" and report.folder:
        console.print(f"Report: {wording.plain(str(Path(report.folder, 'report.html')))}", soft_wrap=True)
    if step := report.next_step:
        _line(f"{step.purpose}:")
        print(f"  {wording.shell(step.command)}")  # rich would wrap it, and turn its tabs into spaces


def print_score(score: Score) -> None:
    names = {sample.index: sample.name for sample in score.samples}
    rows = [["metric", "mean", "95% interval", "min", "max", "worst"]]
    for name, summary in score.metrics.items():
        if "." in name and not name.endswith(".psnr_db"):  # of frames and views, --json has the rest
            continue
        if summary is None:
            rows.append([name, *[wording.MISSING] * 5])
            continue
        interval = wording.interval(summary)
        figures = [wording.number(value, ".5g") for value in (summary.mean, summary.min, summary.max)]
        rows.append([name, figures[0], interval, *figures[1:], names[summary.worst_sample]])
    if len(score.samples) == 1:
        rows = [["metric", "value"], *(row[:2] for row in rows[1:])]
    if any(score.metrics.values()):
        _print_table(rows)
        _stdout().print()
    if score.metrics_reason:
        _line(f"Not measured: {score.metrics_reason}.")
    for note in score.notes:
        _line(note)
    faulty = [sample for sample in score.samples if sample.failure]
    for sample in faulty[:_FAILED_SAMPLES]:
        _line(f"sample {sample.index}, {sample.name}: {sample.failure}")
    if len(faulty) > _FAILED_SAMPLES:
        _line(f"{len(faulty) - _FAILED_SAMPLES} more samples failed. --json lists them all.")
    _line(f"Gate {score.gate}:")
    for gate in score.gates:
        _line(f"{gate.status}: {gate.detail}", _STYLES[gate.status])
    _line(f"{score.verdict.upper()}: {score.reason}", _STYLES[score.verdict])
