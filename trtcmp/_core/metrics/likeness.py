"""The default gate's third question: does a sample still show the same thing as its reference?

Pixels settle that for a sample that is close to its reference. Any other sample gets a DINOv2 distance,
which is read on a scale from 0, the reference's own noise floor, to 1, an unrelated sample of the same run.
"""

import math
import random
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from trtcmp._core.metrics import perceptual
from trtcmp._core.metrics.damage import layout_distance
from trtcmp._core.metrics.schema import Gate, Likeness, SampleResult

_FEWEST_SAMPLES = 4  # to measure how far apart unrelated samples are
_UNRELATED_SAMPLES = 16
# benchmarks/verdict_study.py is where these limits come from.
_SETTLED_PSNR_DB, _SETTLED_LAYOUT = 25.0, 0.1
_UNRELATED_DISTANCE, _UNRELATED_LAYOUT = 0.6, 0.6  # one sample is unrelated if it is past both
_MOST_MEAN_DISTANCE = 0.5
_USUAL_UNRELATED_DINOV2 = 0.9  # between photographs: the scale for a run that has too few samples of its own
_LEAST_UNRELATED_DINOV2 = 0.15  # references that are closer than this are not unrelated

# Embeds the frame that a sample's `likeness` names: the reference's if the second argument is True.
Embed = Callable[[SampleResult, bool], np.ndarray]


def pixel_likeness(reference: np.ndarray, candidate: np.ndarray, worst_psnr_db: float) -> Likeness:
    """Judge likeness by pixels alone. A video is only as alike as its least alike frame."""
    distances = list(map(layout_distance, reference, candidate))
    frame = int(np.argmax(distances))
    settled = worst_psnr_db >= _SETTLED_PSNR_DB and distances[frame] <= _SETTLED_LAYOUT
    return Likeness(frame=frame, layout=round(distances[frame], 4), settled=settled)


def unsettled(samples: Sequence[SampleResult]) -> list[SampleResult]:
    return [sample for sample in samples if sample.likeness and not sample.likeness.settled]


def mean_dinov2(samples: Sequence[SampleResult]) -> float:
    """Average the distances that `with_distances` found. A sample that pixels settled counts as 0."""
    return fmean([sample.likeness.dinov2 or 0 for sample in samples if sample.likeness] or [0])


def with_distances(
    samples: Sequence[SampleResult], doubtful: Sequence[SampleResult], embed: Embed, noise_floor: float = 0
) -> list[SampleResult]:
    """Add a DINOv2 distance to the doubtful samples, and mark as ruined those that prove to be unrelated."""
    compared = [sample for sample in samples if sample.likeness]
    # Picked by chance, since any regular choice can fall in step with repeating prompts.
    count = min(len(compared), _UNRELATED_SAMPLES) if len(compared) >= _FEWEST_SAMPLES else 0
    others = random.Random(0).sample(compared, count)
    references = {sample.index: embed(sample, True) for sample in others}
    judged = {}
    for sample in doubtful:
        assert sample.likeness
        reference = references[sample.index] if sample.index in references else embed(sample, True)
        distance = perceptual.cosine_distance(reference, embed(sample, False))
        apart = [
            perceptual.cosine_distance(reference, references[index])
            for index in references
            if index != sample.index
        ]
        unrelated = max(float(np.median(apart or _USUAL_UNRELATED_DINOV2)), _LEAST_UNRELATED_DINOV2)
        # A reference that is itself far off must not excuse everything.
        floor = min(noise_floor, unrelated / 2)
        relative = max(distance - floor, 0) / (unrelated - floor)
        ruin = None
        if relative > _UNRELATED_DISTANCE and sample.likeness.layout > _UNRELATED_LAYOUT:
            where = "" if sample.worst_frame is None else f" in frame {sample.likeness.frame}"
            ruin = f"is an unrelated picture{where}"
        likeness = sample.likeness.with_(dinov2=round(distance, 4), relative=round(relative, 4))
        judged[sample.index] = sample.with_(likeness=likeness, ruin=ruin)
    return [judged.get(sample.index, sample) for sample in samples]


def may_be_unrelated(sample: SampleResult) -> bool:
    """Tell whether only a perceptual distance can say if this sample is ruined."""
    return sample.likeness is not None and sample.likeness.layout > _UNRELATED_LAYOUT


def _counted_distance(likeness: Likeness) -> float:
    """Discount the distance where the layout was kept: DINOv2 overrates small changes of a vague image."""
    relative = min(likeness.relative or 0, 1)
    return min(relative, math.sqrt(relative * likeness.layout))


def likeness_gate(samples: Sequence[SampleResult], unchecked: str | None, noise_floor: float = 0) -> Gate:
    """Fail if the samples are on average more than halfway to an unrelated image.

    `unchecked` is the reason that the samples which need a perceptual distance have none, if so.
    """
    name = "same_picture"
    compared = [sample.likeness for sample in samples if sample.likeness]
    if not compared:
        return Gate(name=name, status="not measured", detail="no sound sample could be compared")
    if unchecked:
        return Gate(name=name, status="fail", limit=_MOST_MEAN_DISTANCE, detail=unchecked)
    if not (far := len(unsettled(samples))):
        close = f"{len(compared)} of {len(samples)} are at {_SETTLED_PSNR_DB:g} dB or more"
        detail = f"the same pictures: {close}, in the same layout"
        return Gate(name=name, status="pass", value=0, limit=_MOST_MEAN_DISTANCE, detail=detail)
    mean = fmean(map(_counted_distance, compared))
    same = mean <= _MOST_MEAN_DISTANCE
    detail = (
        f"{'the same' if same else 'not the same'} pictures: pixels leave {far} of {len(compared)} in doubt, "
        f"and by DINOv2 the samples are on average {mean:.0%} of the way from "
        f"{'the noise floor' if noise_floor else 'their references'} to an unrelated picture, "
        f"{'within' if same else 'past'} the limit of {_MOST_MEAN_DISTANCE:.0%}"
    )
    if len(compared) < _FEWEST_SAMPLES:
        detail += " (too few samples to measure what is unrelated here, so photographs set the scale)"
    return Gate(
        name=name, status="pass" if same else "fail", value=mean, limit=_MOST_MEAN_DISTANCE, detail=detail
    )
