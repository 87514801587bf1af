"""Reading --baseline, and refusing one that this run cannot be held to."""

from collections.abc import Iterator
from pathlib import Path

from trtcmp._compare.provenance import report_inputs
from trtcmp._compare.regression import DEFAULT_TOLERANCE_DB, Baseline, psnr_by_sample
from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import read_report
from trtcmp._config.sampling import FILE_FIELDS, Sampling, flag
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.schema import Report
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError

_MAY_DIFFER = ("batch_size",)  # a sample has its own seed in any batch
_REMEDY = "Give both runs the same, or make a new baseline."


def read_baseline(
    comparison: Comparison, run: str | Path | None, tolerance_db: float | None
) -> Baseline | None:
    """Return the scores of the earlier `run`, after checking that it made the same samples of this model."""
    if run is None:
        if tolerance_db is not None:
            raise InputError("--tolerance would have no effect without --baseline.")
        if "baseline" in comparison.require:
            raise InputError("--require baseline needs an earlier run. Give it as --baseline RUN.")
        return None
    if Path(run).expanduser().resolve() in (
        comparison.run.resolve(),
        comparison.run.resolve() / "report.json",
    ):
        raise InputError(f"This run would replace its baseline, {run}. Give --out another folder.")
    report = read_report(run)
    scored = {
        variant.label: report.candidates[variant.label]
        for variant in comparison.variants[1:]
        if variant.label in report.candidates and psnr_by_sample(report.candidates[variant.label].samples)
    }
    refused = f"{run} cannot be this run's baseline"
    if not scored:
        labels = " or ".join(variant.label for variant in comparison.variants[1:])
        raise InputError(
            f"{refused}: it has no scores of {labels}. Its candidates are {', '.join(report.candidates)}."
        )
    for what, old, new in _conditions(comparison, report, next(iter(scored))):
        if old != new:
            raise InputError(
                f"{refused}: {what} was {_describe(old)} there, and is {_describe(new)} here. {_REMEDY}"
            )
    for variant in comparison.variants:
        if (
            earlier := report.reference
            if variant is comparison.variants[0]
            else report.candidates.get(variant.label)
        ):
            current = fingerprint(variant.bundle, variant.model)
            if changed := current.differences(earlier.fingerprint):
                raise InputError(
                    f"{refused}: {variant.label} ran in a model that differs in: {changed}. {_REMEDY}"
                )
            if changed is None and variant is comparison.variants[0]:
                warn(f"The model of {run} was not checked: {current.why_unchecked(earlier.fingerprint)}.")
    return Baseline(scored, DEFAULT_TOLERANCE_DB if tolerance_db is None else tolerance_db)


def _conditions(
    comparison: Comparison, report: Report, candidate: str
) -> Iterator[tuple[str, object, object]]:
    """Yield (description, earlier value, current value) for all that must be equal in the two runs.

    Plans, recipes, GPUs and versions may change.
    """
    reference = comparison.variants[0]
    yield "the runtime", report.runtime, comparison.runtime
    yield "the reference", report.reference.variant, reference.name
    inputs = report_inputs(comparison)
    for name in {**report.inputs, **inputs}:
        what = "the model" if name == "model" else flag(name)
        yield f"the hash of {what}", report.inputs.get(name), inputs.get(name)
    earlier, current = Sampling().model_dump() | report.sampling, comparison.sampling.model_dump(mode="json")
    for name in Sampling.model_fields:
        if name == "scheduler":
            yield (
                flag(name),
                earlier[name] and str(earlier[name]).lower(),
                current[name] and current[name].lower(),
            )
        elif name not in (*FILE_FIELDS, *_MAY_DIFFER):
            yield flag(name.replace("_args", "_arg")), earlier[name], current[name]
    earlier_samples = report.candidates[candidate].samples
    yield "the number of samples", len(earlier_samples), len(comparison.samples)
    for old, new in zip(earlier_samples, comparison.samples, strict=True):
        yield f"sample {new.index}'s seed", old.seed, new.seed
        if reference.bundle.manifest.prompted:
            yield f"sample {new.index}'s prompt", old.prompt, new.prompt
            negative = comparison.sampling.negative_for(new)
            yield f"sample {new.index}'s negative prompt", old.negative_prompt, negative


def _describe(value: object) -> str:
    return "not set" if value is None else f"{value!r:.100}"
