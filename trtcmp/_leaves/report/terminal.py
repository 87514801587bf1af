"""The summary on stdout, in 80 columns."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtcmp._core.metrics.schema import Report
from trtcmp._leaves.report import wording
from trtcmp._leaves.score import Score

_TOP_LAYERS = 8
_FAILED_SAMPLES = 10
_STYLES = {"pass": "green", "fail": "bold red", "not measured": "yellow"}


def _stdout() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _line(text: str, style: str | None = None) -> None:
    _stdout().print(wording.plain(text), style=style, overflow="fold")


def _table(rows: wording.Rows) -> Table:
    """Only names give way, so a long one folds and no figure is cut."""
    header, *body = rows
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    result.add_column(header[0], overflow="fold")
    for title in header[1:]:
        widest = max(len(row[len(result.columns)]) for row in rows)
        result.add_column(title, justify="right", no_wrap=widest <= 24, overflow="fold")
    for row in body:
        result.add_row(*(Text(wording.plain(cell), _STYLES.get(cell, "")) for cell in row))
    return result


def print_summary(report: Report) -> None:
    console = _stdout()
    _line(wording.what_was_judged(report))
    for rows in filter(
        None, (wording.quality_rows(report), wording.cost_rows(report), wording.call_rows(report))
    ):
        console.print()
        console.print(_table(rows))
    for name, candidate in report.candidates.items():
        if candidate.layers or candidate.layer_summary:
            console.print()
            _line(f"{name}: the layers that add most error of their own", "bold")
            console.print(_table(wording.layer_rows(candidate.layers[:_TOP_LAYERS])))
            for finding in wording.layer_findings(candidate):
                _line(finding)
            if suggestion := wording.suggestion(candidate):
                _line("To keep the worst in 16 bits, build again with:")
                console.print(f"  {wording.plain(suggestion)}", soft_wrap=True)  # unbroken, for pasting
    console.print()
    for remark in wording.remarks(report):
        _line(remark)
    for name, gate in wording.all_gates(report):
        if gate.status == "fail" and gate.detail not in report.reason:
            _line(f"{name}: {gate.detail}", "red")
    _line(f"{report.verdict.upper()}: {report.reason}", _STYLES[report.verdict])
    if report.verdict == "fail" and report.folder:
        console.print(f"Report: {wording.plain(str(Path(report.folder, 'report.html')))}", soft_wrap=True)
    if step := report.next_step:
        _line(f"{step.purpose}:")
        console.print(f"  {wording.lines(step.command)}", soft_wrap=True)  # unbroken, for pasting


def print_score(score: Score) -> None:
    names = {sample.index: sample.name for sample in score.samples}
    rows = [["metric", "mean", "95% interval", "min", "max", "worst"]]
    for name, found in score.metrics.items():
        if "." in name and not name.endswith(".psnr_db"):  # of frames and views, --json has the rest
            continue
        if found is None:
            rows.append([name, *[wording.MISSING] * 5])
            continue
        interval = wording.interval(found)
        figures = [wording.number(value, ".5g") for value in (found.mean, found.min, found.max)]
        rows.append([name, figures[0], interval, *figures[1:], names[found.worst_sample]])
    if len(score.samples) == 1:
        rows = [["metric", "value"], *(row[:2] for row in rows[1:])]
    if any(score.metrics.values()):
        _stdout().print(_table(rows), "")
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
