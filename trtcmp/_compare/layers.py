"""`compare --layers`: checking that it can be done, and having it done. Only the latter imports torch."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import claim_extras
from trtcmp._config.sampling import Sample
from trtcmp._leaves.diagnosis.matching import diffed_components
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError

if TYPE_CHECKING:
    from trtcmp._leaves.diagnosis.diagnosis import Diagnosis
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


def diagnose_layers(
    comparison: Comparison, pipelines: "Pipelines", samples: Sequence[Sample], failed: Collection[int]
) -> dict[str, "Diagnosis"]:
    """Diagnose each candidate on the first sample whose index is in `failed`, or else on the first."""
    from trtcmp._leaves.diagnosis.diagnosis import diagnose

    sample = next((sample for sample in samples if sample.index in failed), samples[0])
    diagnoses = diagnose(
        comparison.variants, pipelines, sample, comparison.run, comparison.layers_budget_bytes
    )
    files = (file for diagnosis in diagnoses.values() for file in diagnosis.layer_summary.results_files)
    claim_extras(comparison.run, files)
    return diagnoses
