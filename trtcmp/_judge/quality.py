"""Every quality gate of a set of scored samples, for `compare` and `score` alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trtcmp._judge import likeness, perceptual
from trtcmp._judge.damage import damage_gate
from trtcmp._judge.gates import Thresholds, outputs_gate, threshold_gates
from trtcmp._judge.ruin import ruin_gate
from trtcmp._judge.schema import Gate, SampleResult, Summary
from trtcmp._judge.stats import summarize_samples

# A sample's frames, read again from its file, on the reference's side if True.
Reread = Callable[[SampleResult, bool], np.ndarray]


class Quality(NamedTuple):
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
    """`noise_floor` is the reference's own mean DINOv2 distance from PyTorch, where that was measured."""

    def embed(sample: SampleResult, of_reference: bool) -> np.ndarray:
        assert sample.likeness
        return perceptual.dinov2_embedding(reread(sample, of_reference)[sample.likeness.frame])

    suspects = [sample for sample in samples if likeness.may_be_unrelated(sample)] * limits.checks_ruin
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
