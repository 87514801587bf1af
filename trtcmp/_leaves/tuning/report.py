"""The records of tune.json, and the summary of them that `tune` prints."""

import shlex
from pathlib import Path
from typing import Literal

from pydantic import Field

from trtcmp._core.metrics.schema import Summary
from trtcmp._leaves.ranking.groups import LayerGroup, Work
from trtcmp._leaves.report import wording
from trtcmp._util.console import table
from trtcmp._util.records import Record

RECIPE, REPORT, PAGE = "recipe.json", "tune.json", "tune.html"
MARK = ".trtcmp-tune"  # an empty file that marks a folder as a search's
_LISTED_GROUPS = 10


class Picture(Record):
    """One sample of a trial beside the reference's. The images are data URIs."""

    caption: str
    prompt: str | None
    reference: str | None
    candidate: str | None


class Trial(Record):
    """One point of a search, scored against the reference."""

    purpose: str  # "search", "confirmation", or "control" for equal-cost sampling
    base: str  # the variant or precision that its engines start from
    point: str  # as --point takes it
    returned_layers: int  # how many layers it keeps in more bits
    quantized_share: float
    computed: tuple[int, ...] | None  # the steps that call the denoiser; None if none is skipped
    engine_calls: int  # of the denoisers, for one sample
    speedup: float  # over the reference: see `Tuning.speed_basis`
    psnr_db: Summary
    psnr_db_by_seed: dict[int, float]
    passed: bool | None  # None for equal-cost sampling, which no gate judges
    problem: str | None  # the first gate that it failed
    command: str | None  # adds it to the bundle; None if it has a ruined sample
    pictures: tuple[Picture, ...] = Field(default=(), exclude=True, repr=False)  # only the page has them

    def describe(self) -> str:
        changes = [f"{self.returned_layers} layers kept"] if self.returned_layers else []
        changes += [f"{len(self.computed)} computed steps"] if self.computed else []
        return f"{self.base} with {' and '.join(changes)}" if changes else self.base


class Tuning(Record):
    """The result of a search."""

    format_version: int = 2
    verdict: Literal["pass", "fail"]
    bundle: str
    out: str
    source_variant: str | None  # the variant or precision that the result starts from
    variant: str
    added: bool  # False if nothing beats the reference, or if equal-cost sampling is clearly better
    is_default: bool = False  # whether the commands that ship a variant now take this one
    gate: str | None  # None where there was only a budget, or a number of steps
    min_psnr_db: float | None
    min_quantized: float | None
    runtime: str
    judged: Literal["plan", "onnx"]
    speed_basis: str
    estimated_speedup: dict[str, float]  # the result's, by card
    result: Trial | None  # the new variant's confirmation; None if nothing beats the reference
    trials: tuple[Trial, ...]
    rebuild_command: str | None = None
    recipe_file: str | None = None

    bits: int  # the result's quantized share counts the multiply-adds in this many bits
    work: Work | None  # None if the result's layers were not ranked
    ranking: tuple[LayerGroup, ...]
    returned: tuple[int, ...]  # the indices in `ranking` of the groups that are kept

    steps: int | None  # of the whole loop; None if skipping was not tried
    control_steps: int | None  # the num_inference_steps of equal-cost sampling
    control: Trial | None  # equal-cost sampling, on the samples of the confirmation
    gain_db: Summary | None  # the paired difference between the result and that


def summary(tuning: Tuning) -> str:
    """Return what was judged, the table of trials, the result's details, and last the verdict."""
    lines = [*what_ran(tuning), "", *table(rows(tuning)).split("\n"), "", *_kept_layers(tuning)]
    lines += [*filter(None, [computed_steps(tuning)]), f"Report:  {Path(tuning.out, PAGE)}"]
    if tuning.recipe_file:
        lines.append(f"Recipe:  {tuning.recipe_file}")
    if tuning.added:
        lines.append(f"Rebuild: {wording.shell(tuning.rebuild_command or '')}")
    if tuning.verdict == "pass":
        words = ["trtcmp", "verify", tuning.bundle, "--variant", tuning.variant, "--report", tuning.out]
        words += ["--graphs"] if tuning.judged == "onnx" else []
        lines.append(f"Verify:  {wording.shell(shlex.join(words))}")
    return "\n".join(map(wording.plain, [*lines, f"{tuning.verdict.upper()}: {outcome(tuning)}"]))


def what_ran(tuning: Tuning) -> list[str]:
    ran = "plans with TensorRT" if tuning.judged == "plan" else "ONNX graphs on the CPU, not the plans"
    emulated = " NVFP4 was emulated." if tuning.judged == "onnx" and tuning.bits == 4 else ""
    weighed = [f"Layers were weighed by {tuning.work}."] if tuning.work else []
    return [f"Judged the {ran}.{emulated}", tuning.speed_basis, *weighed]


def rows(tuning: Tuning) -> list[list[str]]:
    titles = [
        "trial",
        "engines",
        "layers kept",
        "quantized",
        "calls",
        "speed-up",
        "PSNR dB",
        "worst",
        "gates",
    ]
    return [titles] + [
        [
            f"{number} {'fewer steps' if trial.purpose == 'control' else trial.purpose}",
            trial.base,
            str(trial.returned_layers),
            f"{trial.quantized_share:.1%}",
            str(trial.engine_calls),
            f"{trial.speedup:.2f}x",
            f"{trial.psnr_db.mean:.2f}",
            f"{trial.psnr_db.min:.2f}",
            "-" if trial.passed is None else "pass" if trial.passed else "fail",
        ]
        for number, trial in enumerate(tuning.trials, 1)
    ]


def computed_steps(tuning: Tuning) -> str | None:
    if not (computed := tuning.result and tuning.result.computed):
        return None
    return f"It computes {len(computed)} of {tuning.steps} steps: {', '.join(map(str, computed))}."


def _kept_layers(tuning: Tuning) -> list[str]:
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
    return lines


def outcome(tuning: Tuning) -> str:
    """Say in a few sentences what the search found, and what it did with that."""
    result = tuning.result
    if result is None:
        return (
            f"Nothing beats the reference: no faster point passed {_target(tuning)}, so no variant was "
            "added. Ship the reference with --variant reference, or take one of the points in the report."
        )
    quality = _quality(tuning, result)
    if not tuning.added:
        return f"Skipping gains nothing here, so no variant was added. It has {quality}."
    if tuning.verdict == "fail":
        missed_db = result.psnr_db.mean < (tuning.min_psnr_db or 0)
        missed = (
            f"{tuning.min_psnr_db:g} dB was not reached" if missed_db else f"A gate failed: {result.problem}"
        )
        return (
            f"{missed}. The closest point is in the bundle as {tuning.variant}, and runs only if it is "
            f"named. It has {quality}."
        )
    sentences = [f"{tuning.variant} has {quality}."]
    if tuning.gate:
        sentences.append(f"It passed {_target(tuning)}.")
    if tuning.is_default:
        sentences.append("It is now the bundle's default variant.")
    return " ".join(sentences)


def _target(tuning: Tuning) -> str:
    parts = [] if tuning.gate == "none" else [f"the gate {tuning.gate}"]
    parts += [f"the target of {tuning.min_psnr_db:g} dB"] if tuning.min_psnr_db else []
    return " and ".join(parts) or "its limits"


def _quality(tuning: Tuning, result: Trial) -> str:
    interval = " (95% interval {:.1f} to {:.1f})".format(*result.psnr_db.ci95) if result.psnr_db.ci95 else ""
    text = f"{result.psnr_db.mean:.2f} dB{interval} on {len(result.psnr_db_by_seed)} unseen samples"
    if result.quantized_share:
        text += f", with {result.quantized_share:.1%} of its multiply-adds in {tuning.bits} bits"
    if tuning.control and tuning.gain_db:
        text += (
            f", in {result.engine_calls} engine calls, where plain sampling with {tuning.control_steps} "
            f"steps has {tuning.control.psnr_db.mean:.2f} dB"
        )
        if tuning.added and (tuning.gain_db.ci95 or [tuning.gain_db.mean])[0] <= 0:
            text += ", so it does NOT clearly beat plain sampling"
    return text
