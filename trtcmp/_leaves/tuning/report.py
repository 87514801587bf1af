"""Writes what a search leaves: tune.json, tune.html, a summary for stdout and, for layers, the recipe.

The first half is shared with step_report.py. The second is for a search for layers.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from trtcmp._core.metrics.schema import Summary
from trtcmp._leaves.ranking.groups import LayerGroup, Work
from trtcmp._leaves.report import charts, wording
from trtcmp._leaves.report.page import render
from trtcmp._util.console import table
from trtcmp._util.files import write_text
from trtcmp._util.records import Record

RECIPE, REPORT, PAGE = "recipe.json", "tune.json", "tune.html"
MARK = ".trtcmp-tune"  # an empty file that marks a folder as a search's
SCORE_COLUMNS = ("samples", "PSNR dB", "95% interval", "worst")
_LISTED_GROUPS = 10
_PLOTTED_BEYOND_DB = 6  # the prediction climbs without end as the last layers are kept


class ScoredTrial(Record):
    """One candidate of a search, scored against the reference."""

    purpose: str  # "search", "confirmation", or "control" for equal-cost sampling
    psnr_db: Summary
    psnr_db_by_seed: dict[int, float]

    def score_cells(self) -> list[str]:
        """Return its cells under SCORE_COLUMNS."""
        psnr = self.psnr_db
        interval = "{:.1f} to {:.1f}".format(*psnr.ci95) if psnr.ci95 else "-"
        return [str(len(self.psnr_db_by_seed)), f"{psnr.mean:.2f}", interval, f"{psnr.min:.2f}"]


class SearchReport(Record):
    """The fields of tune.json that both kinds of search have."""

    format_version: int = 1
    verdict: Literal["pass", "fail"]
    bundle: str
    source_variant: str
    variant: str
    min_psnr_db: float | None
    runtime: str
    judged: Literal["plan", "onnx"]
    rebuild_command: str

    def what_ran(self) -> str:
        ran = "plans with TensorRT" if self.judged == "plan" else "ONNX graphs on the CPU, not the plans"
        return f"Judged the {ran}."


def write_report(
    report: SearchReport,
    out: Path,
    template: str,
    x_label: str,
    points: Iterable[tuple[str, float, float]],
    **context: object,
) -> None:
    """Write tune.json, and tune.html with a chart of `points`, each a series' name, an x and a PSNR."""
    series: dict[str, list[tuple[float, float]]] = {}
    for name, x, psnr_db in points:
        series.setdefault(name, []).append((x, psnr_db))
    target = None if report.min_psnr_db is None else (report.min_psnr_db, "target")
    chart = charts.line_chart("Mean PSNR, dB", x_label, series, target, False)
    colours = {"search": "c0", "confirmation": "c1"}
    colours |= {name: "c2" for name in series if name not in colours}
    write_text(out / REPORT, f"{report.model_dump_json(indent=1)}\n")
    write_text(out / PAGE, render(template, {"colours": colours}, tuning=report, chart=chart, **context))


def summary_text(
    report: SearchReport, judged: str, rows: Sequence[Sequence[str]], details: Iterable[str], outcome: str
) -> str:
    """Lay out a summary: what was judged, the table of trials, the details, and last the verdict."""
    lines = [judged, "", *table(rows).split("\n"), "", *details, f"{report.verdict.upper()}: {outcome}"]
    return "\n".join(map(wording.plain, lines))


class Trial(ScoredTrial):
    """A choice of layers to keep in more bits."""

    returned_layers: int  # how many it keeps
    quantized_share: float


class Tuning(SearchReport):
    """The result of a search for the layers to keep in more bits."""

    min_quantized: float | None
    work: Work
    bits: int = 8  # a quantized share counts the multiply-adds in this many bits
    result: Trial  # the new variant's confirmation
    trials: tuple[Trial, ...]  # the first is the source variant's
    ranking: tuple[LayerGroup, ...]
    returned: tuple[int, ...]  # the indices in `ranking` of the groups that are kept
    predicted: tuple[tuple[float, float], ...]  # quantized share and PSNR, going down the ranking
    recipe_file: str


def write_results(tuning: Tuning, recipe_json: str, out: Path) -> None:
    write_text(out / RECIPE, f"{recipe_json}\n")
    ceiling_db = max(trial.psnr_db.mean for trial in tuning.trials) + _PLOTTED_BEYOND_DB
    points = [("predicted", 100 * share, db) for share, db in tuning.predicted if db <= ceiling_db]
    trials = sorted(tuning.trials, key=lambda trial: trial.quantized_share)
    points += [(trial.purpose, 100 * trial.quantized_share, trial.psnr_db.mean) for trial in trials]
    write_report(
        tuning,
        out,
        PAGE,
        f"multiply-adds in {tuning.bits} bits, %",
        points,
        outcome=_outcome(tuning),
        judged=_judged(tuning),
        rows=_rows(tuning),
        total_mse=sum(group.mse for group in tuning.ranking) or 1,
    )


def summary(tuning: Tuning) -> str:
    # An NVFP4 group may have moved twice, to FP8 and then to 16 bits. Its last move counts.
    moves = (tuning.ranking[index] for index in tuning.returned)
    kept = {(group.component, group.layers): group for group in moves}.values()
    lines = []
    for bits in sorted({group.to_bits for group in kept}):
        groups = [group for group in kept if group.to_bits == bits]
        lines.append(f"Kept {sum(len(group.layers) for group in groups)} layers in {bits} bits:")
        lines += [f"  {group.component}: {group.label}" for group in groups[:_LISTED_GROUPS]]
        if unlisted := sum(len(group.layers) for group in groups[_LISTED_GROUPS:]):
            lines.append(f"  and {unlisted} more")
        lines.append("")
    lines += [
        f"Report:  {Path(tuning.recipe_file).with_name(PAGE)}",
        f"Recipe:  {tuning.recipe_file}",
        f"Rebuild: {tuning.rebuild_command}",
    ]
    return summary_text(tuning, _judged(tuning), _rows(tuning), lines, _outcome(tuning))


def _outcome(tuning: Tuning) -> str:
    result = tuning.result
    quality = (
        f"{tuning.variant} has {result.psnr_db.mean:.2f} dB on {len(result.psnr_db_by_seed)} unseen samples, "
        f"with {result.quantized_share:.1%} of its multiply-adds in {tuning.bits} bits"
    )
    if tuning.min_psnr_db is None:
        return f"{quality}."
    if tuning.verdict == "pass":
        return f"{quality}. The target was {tuning.min_psnr_db:g} dB."
    return f"{tuning.min_psnr_db:g} dB was not reached. The best found is in the bundle: {quality}."


def _judged(tuning: Tuning) -> str:
    emulated = " NVFP4 was emulated." if tuning.judged == "onnx" and tuning.bits == 4 else ""
    return f"{tuning.what_ran()}{emulated} Layers were weighed by {tuning.work}."


def _rows(tuning: Tuning) -> list[list[str]]:
    return [["trial", "layers kept", f"{tuning.bits}-bit share", *SCORE_COLUMNS]] + [
        [trial.purpose, str(trial.returned_layers), f"{trial.quantized_share:.1%}", *trial.score_cells()]
        for trial in tuning.trials
    ]
