"""What a search leaves: tune.json, tune.html, the recipe, and a summary on stdout."""

from pathlib import Path
from typing import Literal

from trtcmp._core.metrics.schema import Summary
from trtcmp._leaves.report import charts, wording
from trtcmp._leaves.report.page import render
from trtcmp._leaves.tuning.groups import LayerGroup, Work
from trtcmp._util.console import table
from trtcmp._util.files import write_text
from trtcmp._util.records import Record

RECIPE, REPORT, PAGE = "recipe.json", "tune.json", "tune.html"
MARK = ".trtcmp-tune"  # in a folder that is a tuning's
_LISTED_GROUPS = 10
_PLOTTED_BEYOND_DB = 6  # the prediction climbs without end as the last layers go


class Trial(Record):
    purpose: str  # "search" or "confirmation"
    returned_layers: int
    quantized_share: float
    psnr_db: Summary
    psnr_db_by_seed: dict[int, float]


class Tuning(Record):
    format_version: int = 1
    verdict: Literal["pass", "fail"]
    bundle: str
    source_variant: str
    variant: str
    min_psnr_db: float | None
    min_quantized: float | None
    runtime: str
    judged: Literal["plan", "onnx"]
    work: Work
    bits: int = 8  # quantized shares are of the multiply-adds in this many
    result: Trial  # the new variant's confirmation
    trials: tuple[Trial, ...]  # the first is the source variant's
    ranking: tuple[LayerGroup, ...]
    returned: tuple[int, ...]  # places in the ranking
    predicted: tuple[tuple[float, float], ...]  # quantized share and PSNR, going down the ranking
    recipe_file: str
    rebuild_command: str


def write_results(tuning: Tuning, recipe_json: str, out: Path) -> None:
    write_text(out / RECIPE, f"{recipe_json}\n")
    write_text(out / REPORT, f"{tuning.model_dump_json(indent=1)}\n")
    write_text(out / PAGE, _page(tuning))


def summary(tuning: Tuning) -> str:
    lines = [_judged(tuning), "", *table(_trial_rows(tuning)).split("\n"), ""]
    last_steps = {(g.component, g.layers): g for g in (tuning.ranking[at] for at in tuning.returned)}
    for bits in sorted({group.to_bits for group in last_steps.values()}):
        returned = [group for group in last_steps.values() if group.to_bits == bits]
        lines += [
            f"Back in {bits} bits:",
            *(f"  {g.component}: {g.label}" for g in returned[:_LISTED_GROUPS]),
        ]
        lines += [f"  and {len(returned) - _LISTED_GROUPS} more"] * (len(returned) > _LISTED_GROUPS) + [""]
    lines += [
        f"Report:  {Path(tuning.recipe_file).with_name(PAGE)}",
        f"Recipe:  {tuning.recipe_file}",
        f"Rebuild: {tuning.rebuild_command}",
        f"{tuning.verdict.upper()}: {_outcome(tuning)}",
    ]
    return "\n".join(map(wording.plain, lines))


def _outcome(tuning: Tuning) -> str:
    result = tuning.result
    found = (
        f"{tuning.variant} has {result.psnr_db.mean:.2f} dB on {len(result.psnr_db_by_seed)} unseen samples, "
        f"with {result.quantized_share:.1%} of its multiply-adds in {tuning.bits} bits"
    )
    if tuning.min_psnr_db is None:
        return f"{found}."
    if tuning.verdict == "pass":
        return f"{found}. The target was {tuning.min_psnr_db:g} dB."
    return f"{tuning.min_psnr_db:g} dB was not reached. The best found is in the bundle: {found}."


def _judged(tuning: Tuning) -> str:
    emulated = " NVFP4 was emulated." * (tuning.judged == "onnx" and tuning.bits == 4)
    return f"{what_ran(tuning.judged)}{emulated} Layers were weighed by {tuning.work}."


def what_ran(judged: str) -> str:
    ran = "plans with TensorRT" if judged == "plan" else "ONNX graphs on the CPU, not the plans"
    return f"Judged the {ran}."


def psnr_cells(psnr: Summary) -> list[str]:
    interval = "{:.1f} to {:.1f}".format(*psnr.ci95) if psnr.ci95 else "-"
    return [f"{psnr.mean:.2f}", interval, f"{psnr.min:.2f}"]


def _trial_rows(tuning: Tuning) -> list[list[str]]:
    rows = [["trial", "returned", f"{tuning.bits}-bit share", "samples", "PSNR dB", "95% interval", "worst"]]
    for trial in tuning.trials:
        counts = [str(trial.returned_layers), f"{trial.quantized_share:.1%}", str(len(trial.psnr_db_by_seed))]
        rows.append([trial.purpose, *counts, *psnr_cells(trial.psnr_db)])
    return rows


def _page(tuning: Tuning) -> str:
    ceiling_db = max(trial.psnr_db.mean for trial in tuning.trials) + _PLOTTED_BEYOND_DB
    series = {"predicted": [(100 * share, db) for share, db in tuning.predicted if db <= ceiling_db]}
    for trial in sorted(tuning.trials, key=lambda trial: trial.quantized_share):
        series.setdefault(trial.purpose, []).append((100 * trial.quantized_share, trial.psnr_db.mean))
    target = None if tuning.min_psnr_db is None else (tuning.min_psnr_db, "target")
    colours = {"search": "c0", "confirmation": "c1", "predicted": "c2"}
    return render(
        PAGE,
        {"colours": colours},
        tuning=tuning,
        outcome=_outcome(tuning),
        judged=_judged(tuning),
        rows=_trial_rows(tuning),
        chart=charts.line_chart(
            "Mean PSNR, dB", f"multiply-adds in {tuning.bits} bits, %", series, target, False
        ),
        total_mse=sum(group.mse for group in tuning.ranking) or 1,
    )
