"""The summary on stdout, in 80 columns."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtcmp._judge.schema import Report
from trtcmp._report import wording

_TOP_LAYERS = 8
STYLES = {"pass": "green", "fail": "bold red", "not measured": "yellow"}


def stdout() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def table(rows: wording.Rows) -> Table:
    """Only the first column gives way, so a long name folds and no figure is cut."""
    header, *body = rows
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    result.add_column(header[0], overflow="fold")
    for title in header[1:]:
        widest = max(len(row[len(result.columns)]) for row in rows)
        result.add_column(title, justify="right", no_wrap=widest <= 20, overflow="fold")
    for row in body:
        result.add_row(*(Text(wording.plain(cell), STYLES.get(cell, "")) for cell in row))
    return result


def print_summary(report: Report) -> None:
    console = stdout()

    def line(text: str, style: str | None = None) -> None:
        console.print(wording.plain(text), style=style, overflow="fold")

    line(wording.what_was_judged(report))
    for rows in (wording.quality_rows(report), wording.cost_rows(report)):
        console.print()
        console.print(table(rows))
    for name, candidate in report.candidates.items():
        if candidate.layers or candidate.layer_summary:
            console.print()
            line(f"{name}: the layers that add most error of their own", "bold")
            console.print(table(wording.layer_rows(candidate.layers[:_TOP_LAYERS])))
            for finding in wording.layer_findings(candidate):
                line(finding)
            if suggestion := wording.suggestion(candidate):
                line("To keep the worst in 16 bits, build again with:")
                console.print(f"  {wording.plain(suggestion)}", soft_wrap=True)  # unbroken, for pasting
    console.print()
    for remark in wording.remarks(report):
        line(remark)
    for name, gate in wording.all_gates(report):
        if gate.status == "fail" and gate.detail not in report.reason:
            line(f"{name}: {gate.detail}", "red")
    line(f"{report.verdict.upper()}: {report.reason}", STYLES[report.verdict])
