"""A candidate's outputs against the reference's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtcmp._core.console import progress
from trtcmp._inputs.media import read_frames
from trtcmp._judge.gates import Thresholds, cost_gates
from trtcmp._judge.quality import judge_quality
from trtcmp._judge.samples import Scoring, judge_sample
from trtcmp._judge.schema import Candidate, Output, SampleResult, Side
from trtcmp._judge.stats import ratios


def judge_candidate(
    run: Path,
    reference: Side,
    reference_outputs: Sequence[Output],
    side: Side,
    outputs: Sequence[Output],
    limits: Thresholds,
    scoring: Scoring,
    noise_floor: float = 0,
) -> Candidate:
    """Outputs are paired by index, and one pair is in memory at a time.

    `noise_floor` is the reference's own mean DINOv2 distance from PyTorch, where that was measured.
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
    with progress(f"Judging {side.variant}", len(expected)) as advance:
        for index in sorted(expected):
            samples.append(judge_sample(run, references.get(index), expected[index], scoring))
            advance(1)
    extra_blanks = sum(one.blanked for one in outputs) - sum(one.blanked for one in reference_outputs)
    quality = judge_quality(samples, limits, reread, extra_blanks, noise_floor)
    cost = ratios(reference.performance, side.performance)
    return Candidate(
        **{name: getattr(side, name) for name in Side.model_fields},
        metrics=quality.metrics,
        metrics_reason=quality.metrics_reason,
        samples=quality.samples,
        gates=(*quality.gates, *cost_gates(reference.performance, side.performance, cost, limits)),
        ratios=cost,
    )
