"""The second question: is there damage that the samples share?"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, stdtr

from trtcmp._judge.schema import NOTHING_COMPARED, Gate, SampleResult

INVISIBLE_RMSE = 2.0  # in levels of 255
_FEWEST_SAMPLES = 4
_ALPHA = 0.005  # one-sided, for each trait
_NEGLIGIBLE = 0.25  # of the visible change: the test must show that the true change is more than this
_MINORITY_SHARE, _MINORITY_ALPHA = 0.1, 0.001
_MOST_WEIGHT = 3  # no sample counts for more than this many times the visible change


class Trait(NamedTuple):
    """The least mean change of a trait that counts as seen, and what a fall and a rise of it are called."""

    visible: float
    unit: str
    fall: str | None  # None where a change in that direction is no damage
    rise: str | None


# benchmarks/verdict_study.py is where these limits come from.
TRAITS = {
    "fine_detail": Trait(2.0, "dB", "less fine detail (blur)", "more fine detail (grain or sharpening)"),
    "medium_detail": Trait(1.5, "dB", "less medium detail (blur)", "more medium detail (mottling or halos)"),
    "coarse_detail": Trait(1.5, "dB", "less coarse detail", "more coarse detail"),
    # The eye does not miss fine colour detail, which JPEG and video drop even at high quality.
    "fine_colour_detail": Trait(2.0, "dB", None, "more colour noise"),
    "coarse_colour_detail": Trait(2.0, "dB", "less colour detail", None),
    "fine_grain": Trait(1.5, "dB", "less texture", "more grain"),
    "medium_grain": Trait(1.5, "dB", None, "more coarse grain"),
    "coarse_grain": Trait(1.5, "dB", None, "more blotches"),
    "pattern": Trait(1.0, "levels", None, "a grid or stripes"),
    "blocks": Trait(1.0, "dB", None, "a grid of block edges"),
    "shades": Trait(0.8, "bits", "fewer shades (banding)", None),
    "brightness": Trait(4.0, "levels", "less brightness", "more brightness"),
    "contrast": Trait(0.7, "dB", "less contrast", "more contrast"),
    "saturation": Trait(1.0, "dB", "less colour saturation", "more colour saturation"),
    "red": Trait(2.0, "levels", "a colour cast towards green", "a colour cast towards red"),
    "blue": Trait(2.0, "levels", "a colour cast towards yellow", "a colour cast towards blue"),
    "hue": Trait(6.0, "degrees", "a turn of the colours' hue", "a turn of the colours' hue"),
    "flicker": Trait(2.0, "dB", None, "more flicker"),
    "motion": Trait(2.0, "dB", "less motion", "more change between frames (flicker or jitter)"),
}


class _Change(NamedTuple):
    strength: float  # 1 is just visible
    significant: bool
    words: str


def damage_gate(samples: Sequence[SampleResult]) -> Gate:
    """Fails if some trait's mean change is both visible and, by a paired t test, beyond chance."""
    errors = [sample.metrics["mse"] or 0 for sample in samples if sample.metrics]
    if not errors:
        return Gate(name="damage", status="not measured", detail=NOTHING_COMPARED)
    if (rmse := math.sqrt(fmean(errors))) < INVISIBLE_RMSE:
        detail = f"no shared damage: the error is {rmse:.2f} levels RMS, too little to see"
        return Gate(name="damage", status="pass", detail=detail)
    changes = sorted(filter(None, (_change(name, samples) for name in TRAITS)), reverse=True)
    count = f"{len(errors)} sample{'s' * (len(errors) != 1)}"
    if shared := [change.words for change in changes if change.significant]:
        return Gate(
            name="damage", status="fail", detail=f"damage that {count} share: {'; '.join(shared[:4])}"
        )
    too_few = f"too few samples ({len(errors)}) to tell"
    if changes:
        detail = f"{too_few} whether this is damage or chance: {changes[0].words}"
        return Gate(name="damage", status="not measured", detail=detail)
    if len(errors) < _FEWEST_SAMPLES:
        detail = f"{too_few} shared damage, which takes {_FEWEST_SAMPLES}"
        return Gate(name="damage", status="not measured", detail=detail)
    detail = f"no shared damage in {count}: no visible change of detail, grain, patterns, contrast or colour"
    return Gate(name="damage", status="pass", detail=detail)


def _change(name: str, samples: Sequence[SampleResult]) -> _Change | None:
    """The trait's mean change, if it is of a kind and a size that a person would see as damage."""
    trait = TRAITS[name]
    # A sample whose error is invisible has no changes, and counts as unchanged.
    values = np.array([sample.changes.get(name, 0) for sample in samples if sample.metrics], float)
    if name in ("flicker", "motion"):  # the images of a folder say nothing about its videos
        values = values[[sample.worst_frame is not None for sample in samples if sample.metrics]]
    if not values.size:
        return None
    bounded = np.clip(values / trait.visible, -_MOST_WEIGHT, _MOST_WEIGHT)
    strength, words = abs(bounded.mean()), trait.rise if bounded.mean() > 0 else trait.fall
    if words is None:
        return None
    if strength < 1:
        return _minority_change(values * np.sign(bounded.mean()), trait, words)
    significant = False
    if len(values) >= _FEWEST_SAMPLES:
        standard_error = bounded.std(ddof=1) / math.sqrt(len(values))
        significant = stdtr(len(values) - 1, (_NEGLIGIBLE - strength) / max(standard_error, 1e-9)) < _ALPHA
    mean = abs(values.mean())
    return _Change(mean / trait.visible, significant, f"{words}, by {mean:.1f} {trait.unit}")


def _minority_change(values: np.ndarray, trait: Trait, words: str) -> _Change | None:
    """Heavy damage in some of the samples, which a mean dilutes. Chance errs the other way as often."""
    harmed, opposite = (sign * values > _MOST_WEIGHT * trait.visible for sign in (1, -1))
    count, others = int(harmed.sum()), int(opposite.sum())
    if (
        count - others < _MINORITY_SHARE * len(values)
        or bdtrc(count - 1, count + others, 0.5) > _MINORITY_ALPHA
    ):
        return None
    mean = values[harmed].mean()
    return _Change(mean / trait.visible, True, f"{words} in {count} of them, by {mean:.1f} {trait.unit}")
