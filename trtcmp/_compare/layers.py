"""`compare --layers`: checking that it can be done, and having it done. Only the latter imports torch."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import claim_extras
from trtcmp._config.sampling import Sample
from trtcmp._core.metrics.schema import Candidate, SampleResult
from trtcmp._leaves.diagnosis.matching import diffed_components
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError

if TYPE_CHECKING:
    from trtcmp._runtime.host_pipeline import Pipelines

_DEFAULT_BUDGET_BYTES = 2 << 30


def budget_bytes(budget_gib: float | None, layers: bool) -> int:
    """Check --layers-budget, and return it in bytes."""
    if budget_gib is None:
        return _DEFAULT_BUDGET_BYTES
    if not layers:
        raise InputError("--layers-budget would have no effect without --layers.")
    if not 0 < budget_gib < math.inf:
        raise InputError(f"--layers-budget is {budget_gib}, but must be a positive number of GiB.")
    return math.ceil(budget_gib * 2**30)


def check_diagnosable(variants: Sequence[RunConfig]) -> None:
    """Refuse a candidate whose layers cannot be compared with those of the reference, which comes first."""
    for candidate in variants[1:]:
        diffed_components(variants[0], candidate)


def check_layers_sample(index: int | None, layers: bool, samples: Sequence[Sample]) -> None:
    """Refuse a --layers-sample that has no effect, or that names none of the run's samples."""
    if index is not None and not layers:
        raise InputError("--layers-sample would have no effect without --layers.")
    if index is not None and all(sample.index != index for sample in samples):
        raise InputError(
            f"--layers-sample is {index}, but this run's samples are numbered from 0 to {len(samples) - 1}."
        )


def worst_sample(results: Sequence[SampleResult]) -> int:
    """Return the index of the first sample that failed, or else of the ruined or other one of least PSNR."""

    def soundness(result: SampleResult) -> tuple[bool, bool, float]:
        psnr_db = (result.metrics or {}).get("psnr_db")
        return not result.failure, not result.ruin, math.inf if psnr_db is None else psnr_db

    return min(results, key=soundness).index


def diagnose_layers(
    comparison: Comparison,
    pipelines: "Pipelines",
    samples: Sequence[Sample],
    candidates: Mapping[str, Candidate],
) -> tuple[dict[str, Candidate], list[str]]:
    """Return the candidates with their layers and drift, and notes for the report.

    Each is diagnosed on --layers-sample, or else on its own worst sample.
    """
    from trtcmp._leaves.diagnosis.diagnosis import diagnose, with_advice

    by_index, index = {sample.index: sample for sample in samples}, comparison.config.layers_sample
    chosen = {
        label: by_index[worst_sample(candidate.samples) if index is None else index]
        for label, candidate in candidates.items()
    }
    variants = comparison.variants
    diagnoses = diagnose(variants, pipelines, chosen, comparison.run, comparison.layers_budget_bytes)
    files = (file for diagnosis in diagnoses.values() for file in diagnosis.layer_summary.results_files)
    claim_extras(comparison.run, files)
    pipelines.release()
    diagnosed, notes = {}, list[str]()
    for variant in variants[1:]:
        diagnosis = with_advice(diagnoses[variant.label], variant, chosen[variant.label], samples)
        diagnosed[variant.label] = candidates[variant.label].with_(
            layers=diagnosis.layers, layer_summary=diagnosis.layer_summary, drift=diagnosis.drift
        )
        notes += diagnosis.notes
    return diagnosed, notes
