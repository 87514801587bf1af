"""Scores a candidate's outputs against the reference's, and applies every gate."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtcmp._compare.gates import Thresholds, cost_gates, outputs_gate, threshold_gates
from trtcmp._compare.scoring import Scoring, judge_sample
from trtcmp._core.inputs.media import read_frames
from trtcmp._core.metrics import likeness, perceptual
from trtcmp._core.metrics.damage import damage_gate
from trtcmp._core.metrics.ruin import ruin_gate
from trtcmp._core.metrics.schema import Candidate, Gate, Output, SampleResult, Summary, VariantRun
from trtcmp._core.metrics.stats import ratios, summarize_samples
from trtcmp._util.console import progress

# Reads a sample's frames again: the reference's if the second argument is True, or else the candidate's.
Reread = Callable[[SampleResult, bool], np.ndarray]


class Quality(NamedTuple):
    """Scored samples, their summaries, and the quality gates that they passed or failed."""

    samples: tuple[SampleResult, ...]
    metrics: dict[str, Summary | None]
    metrics_reason: str | None
    gates: tuple[Gate, ...]


def judge_quality(
    samples: Sequence[SampleResult],
    limits: Thresholds,
    reread: Reread,
    extra_blanks: int = 0,
    noise_floor: float = 0,
) -> Quality:
    """Apply the quality gates to scored samples. DINOv2 is loaded only if pixels leave some in doubt.

    `noise_floor` is the reference's own mean DINOv2 distance from PyTorch, where that was measured.
    """

    def embed(sample: SampleResult, of_reference: bool) -> np.ndarray:
        assert sample.likeness
        return perceptual.dinov2_embedding(reread(sample, of_reference)[sample.likeness.frame])

    suspects = [sample for sample in samples if limits.checks_ruin and likeness.may_be_unrelated(sample)]
    doubtful = likeness.unsettled(samples) if limits.is_auto else suspects
    unchecked = None
    if doubtful and (cause := perceptual.why_unavailable("dinov2")):
        unchecked = (
            f"pixels cannot tell whether {len(doubtful)} of {len(samples)} samples are the same picture, "
            f"and {cause}"
        )
    elif doubtful:
        samples = likeness.with_distances(samples, doubtful, embed, noise_floor)
    metrics, metrics_reason = summarize_samples(samples)
    gates = [outputs_gate(samples, extra_blanks)]
    if limits.checks_ruin:
        gates.append(ruin_gate(samples, unchecked if suspects else None))
    if limits.is_auto:
        gates += [damage_gate(samples), likeness.likeness_gate(samples, unchecked, noise_floor)]
    return Quality(tuple(samples), metrics, metrics_reason, (*gates, *threshold_gates(metrics, limits)))


def judge_outputs(
    run: Path,
    title: str,
    reference_outputs: Sequence[Output],
    outputs: Sequence[Output],
    limits: Thresholds,
    scoring: Scoring,
    noise_floor: float = 0,
) -> Quality:
    """Score and gate the outputs in a run. They are paired by index, and one pair is in memory at a time.

    `title` names them in the progress bar, and `noise_floor` is as in `judge_quality`.
    """

    def reread(sample: SampleResult, of_reference: bool) -> np.ndarray:
        return read_frames(run / str(sample.reference_file if of_reference else sample.file))

    references = {output.index: output for output in reference_outputs}
    absent = {
        index: output.with_(file=None, blanked=False, failure="the output is missing")
        for index, output in references.items()
    }
    expected = absent | {output.index: output for output in outputs}
    samples = []
    with progress(f"Judging {title}", len(expected)) as advance:
        for index in sorted(expected):
            samples.append(judge_sample(run, references.get(index), expected[index], scoring))
            advance(1)
    extra_blanks = sum(output.blanked for output in outputs) - sum(
        output.blanked for output in reference_outputs
    )
    return judge_quality(samples, limits, reread, extra_blanks, noise_floor)


def judge_candidate(
    run: Path,
    reference: VariantRun,
    reference_outputs: Sequence[Output],
    variant: VariantRun,
    outputs: Sequence[Output],
    limits: Thresholds,
    scoring: Scoring,
    noise_floor: float = 0,
) -> Candidate:
    """Judge a variant's outputs as `judge_outputs` does, and its speed and memory too."""
    quality = judge_outputs(run, variant.variant, reference_outputs, outputs, limits, scoring, noise_floor)
    cost = ratios(reference.performance, variant.performance)
    return Candidate(
        **{name: getattr(variant, name) for name in VariantRun.model_fields},
        metrics=quality.metrics,
        metrics_reason=quality.metrics_reason,
        samples=quality.samples,
        gates=(*quality.gates, *cost_gates(reference.performance, variant.performance, cost, limits)),
        ratios=cost,
    )
