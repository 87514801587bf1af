"""Reading --baseline, and refusing one that this run cannot be held to."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtcmp._compare.provenance import report_inputs
from trtcmp._compare.regression import DEFAULT_TOLERANCE_DB, Baseline, psnr_by_sample
from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import read_report
from trtcmp._config.sampling import FILE_FIELDS, Sampling, flag
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.schema import Report
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError

_FREE = ("batch_size",)  # a sample has its own seed in any batch
_REMEDY = "Give both runs the same, or make a new baseline."


def read_baseline(
    comparison: Comparison, run: str | Path | None, tolerance_db: float | None
) -> Baseline | None:
    if run is None:
        if tolerance_db is not None:
            raise InputError("--tolerance would have no effect without --baseline.")
        if "baseline" in comparison.require:
            raise InputError("--require baseline needs an earlier run. Give it as --baseline RUN.")
        return None
    if tolerance_db is not None and not 0 <= tolerance_db < math.inf:
        raise InputError(f"--tolerance is {tolerance_db}, but must be 0 dB or more.")
    if Path(run).expanduser().resolve() in (
        comparison.run.resolve(),
        comparison.run.resolve() / "report.json",
    ):
        raise InputError(f"This run would replace its baseline, {run}. Give --out another folder.")
    report = read_report(run)
    scored = {
        side.label: report.candidates[side.label]
        for side in comparison.sides[1:]
        if side.label in report.candidates and psnr_by_sample(report.candidates[side.label].samples)
    }
    refused = f"{run} cannot be this run's baseline"
    if not scored:
        raise InputError(
            f"{refused}: it has no scores of {' or '.join(side.label for side in comparison.sides[1:])}. "
            f"Its candidates are {', '.join(report.candidates)}."
        )
    for what, then, now in _conditions(comparison, report, next(iter(scored))):
        if then != now:
            raise InputError(
                f"{refused}: {what} was {_shown(then)} there, and is {_shown(now)} here. {_REMEDY}"
            )
    for side in comparison.sides:
        if then := report.reference if side is comparison.sides[0] else report.candidates.get(side.label):
            now = fingerprint(side.bundle, side.model)
            if changed := now.differences(then.fingerprint):
                raise InputError(
                    f"{refused}: {side.label} ran in a model that differs in: {changed}. {_REMEDY}"
                )
            if changed is None and side is comparison.sides[0]:
                warn(f"The model of {run} was not checked: {now.why_unchecked(then.fingerprint)}.")
    return Baseline(scored, DEFAULT_TOLERANCE_DB if tolerance_db is None else tolerance_db)


def _conditions(comparison: Comparison, report: Report, candidate: str) -> Iterator[tuple[str, Any, Any]]:
    """What must be equal, with its value then and now. Plans, recipes, GPUs and versions may change."""
    reference = comparison.sides[0]
    yield "the runtime", report.runtime, comparison.runtime
    yield "the reference", report.reference.variant, reference.name
    inputs = report_inputs(comparison)
    for name in {**report.inputs, **inputs}:
        what = "the model" if name == "model" else flag(name)
        yield f"the hash of {what}", report.inputs.get(name), inputs.get(name)
    then, now = Sampling().model_dump() | report.sampling, comparison.sampling.model_dump(mode="json")
    for name in Sampling.model_fields:
        if name == "scheduler":
            yield flag(name), then[name] and str(then[name]).lower(), now[name] and now[name].lower()
        elif name not in (*FILE_FIELDS, *_FREE):
            yield flag(name.replace("_args", "_arg")), then[name], now[name]
    earlier = report.candidates[candidate].samples
    yield "the number of samples", len(earlier), len(comparison.samples)
    for old, new in zip(earlier, comparison.samples, strict=True):
        yield f"sample {new.index}'s seed", old.seed, new.seed
        if reference.bundle.manifest.prompted:
            yield f"sample {new.index}'s prompt", old.prompt, new.prompt
            negative = comparison.sampling.negative_for(new)
            yield f"sample {new.index}'s negative prompt", old.negative_prompt, negative


def _shown(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.100}"
