"""The default gate's second question: is there damage that the samples share?

A trait, such as contrast or fine detail, describes a whole image and not where things are in it. So an image
that only moved or diverged keeps its traits, while damage changes them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import fft, ndimage
from scipy.special import bdtrc, stdtr

from trtcmp._core.metrics.schema import NOTHING_COMPARED, Gate, SampleResult

_THUMBNAIL_SIDE = 32
_BANDS = ("fine", "medium", "coarse")  # an octave each, from the pixel up
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_LAYOUT_SIDE, _LAYOUT_WEIGHTS = 8, (1, 2.5, 2.5)  # colour varies less than brightness, and tells more
_TILE = 512  # large images are measured a tile at a time, to bound memory
_SPECTRUM_SIDE = 128
_LONGEST_PERIOD = 32
_PEAK = 8  # a spectral peak has this many times the power around it
# Energies, in levels squared, added to both sides of a ratio so that the invisible counts for little.
_DETAIL_FLOOR, _GRAIN_FLOOR, _TONE_FLOOR, _FLICKER_FLOOR, _LAYOUT_FLOOR = 1.0, 2.0, 16.0, 1.0, 4.0

INVISIBLE_RMSE = 2.0  # in levels of 255
_FEWEST_SAMPLES = 4
_ALPHA = 0.005  # one-sided, for each trait
_NEGLIGIBLE = 0.25  # of the visible change: the test must show that the true change is more than this
_MINORITY_SHARE, _MINORITY_ALPHA = 0.1, 0.001
_MOST_WEIGHT = 3  # no sample counts for more than this many times the visible change


def trait_changes(reference: np.ndarray, candidate: np.ndarray, views: int = 1) -> dict[str, float]:
    """Return the candidate's traits minus the reference's, for two FxHxWx3 uint8 arrays, in TRAITS' units."""
    # An image that moved has other content at its borders, so a thin margin is left out.
    top, left = (length // 16 for length in reference.shape[1:3])
    inner = np.s_[:, top : reference.shape[1] - top, left : reference.shape[2] - left]
    reference, candidate = reference[inner], candidate[inner]
    by_frame = [_frame_changes(*frames) for frames in zip(reference, candidate, strict=True)]
    changes = {name: fmean(frame[name] for frame in by_frame) for name in by_frame[0]}
    if len(reference) > views:
        before, after = _motion(reference, views), _motion(candidate, views)
        changes |= {name: after[name] - before[name] for name in before}
    return {name: round(change, 3) for name, change in changes.items()}


def thumbnail(frame: np.ndarray, max_length: int = _THUMBNAIL_SIDE) -> np.ndarray:
    """Average a frame down to at most `max_length` pixels each way, as float32."""
    size = min(max_length, frame.shape[1]), min(max_length, frame.shape[0])
    return np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX), np.float32)


def layout_distance(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Measure how differently two frames place light and colour: 0 alike, about 1 unrelated, 2 inverted."""

    def steps(frame: np.ndarray) -> np.ndarray:
        small = thumbnail(frame, _LAYOUT_SIDE) @ _TO_YCBCR.T * _LAYOUT_WEIGHTS
        return np.concatenate([np.diff(small, axis=axis).ravel() for axis in (0, 1)])

    before, after = steps(reference), steps(candidate)
    energy = before @ before + after @ after + _LAYOUT_FLOOR * max(len(before), 1)
    return float(np.square(before - after).sum() / energy)


def _decibels(energy: float, floor: float) -> float:
    return 10 * math.log10(energy + floor)


def _frame_changes(reference: np.ndarray, candidate: np.ndarray) -> dict[str, float]:
    before, after = _traits(reference), _traits(candidate)
    changes = {name: after[name] - before[name] for name in before}
    return changes | {"hue": _hue_turn(reference, candidate), "pattern": _new_pattern(reference, candidate)}


def _tiles(frame: np.ndarray) -> list[np.ndarray]:
    strips = np.array_split(frame, math.ceil(frame.shape[0] / _TILE))
    return [tile for strip in strips for tile in np.array_split(strip, math.ceil(frame.shape[1] / _TILE), 1)]


def _traits(frame: np.ndarray) -> dict[str, float]:
    """Measure the traits that belong to a single frame."""
    by_tile = defaultdict(list)
    for tile in _tiles(frame):
        for name, value in _tile_means(tile).items():
            by_tile[name].append(value)
    means = {name: fmean(values) for name, values in by_tile.items()}
    traits = {name: means[name] for name in means if name in ("brightness", "blue", "red", "blocks")}
    traits["contrast"] = _decibels(means["luma_energy"] - means["brightness"] ** 2, _TONE_FLOOR)
    traits["saturation"] = _decibels(means["chroma_energy"], _TONE_FLOOR)
    traits |= {name: means[name] for name in means if name.endswith("_grain")}
    traits |= {name: _decibels(means[name], _DETAIL_FLOOR) for name in means if name.endswith("_detail")}
    return traits | {"shades": _shades(frame)}


def _tile_means(tile: np.ndarray) -> dict[str, float]:
    """Measure a tile's tone, colour, and energy in each band, as means that can be averaged over tiles."""
    planes = np.tensordot(_TO_YCBCR, tile.astype(np.float32), (1, 2))  # 3xHxW
    means = dict(zip(("brightness", "blue", "red"), planes.mean((1, 2), np.float64), strict=True))
    luma_energy, *chroma_energies = np.square(planes).mean((1, 2), np.float64)
    means |= {"luma_energy": luma_energy, "chroma_energy": sum(chroma_energies)}
    means["blocks"] = (_blockiness(planes[0]) + _blockiness(planes[0].T)) / 2
    for band in _BANDS:
        if min(planes.shape[1:]) < 6:
            break
        rows = (planes[:, :-2] + 2 * planes[:, 1:-1] + planes[:, 2:]) / 4
        smooth = (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 4
        energy = np.square(planes[:, 1:-1, 1:-1] - smooth)
        means[f"{band}_detail"] = energy[0].mean()
        # Edges rule the mean energy. The mean of its logarithm follows the quiet parts, where grain shows.
        local = ndimage.uniform_filter(energy.sum(0), 3).clip(0)
        means[f"{band}_grain"] = 10 * np.log10(local + _GRAIN_FLOOR).mean()
        if band != "medium":
            means[f"{band}_colour_detail"] = 2 * energy[1:].mean()
        planes = smooth[:, ::2, ::2].astype(np.float32)
    return {name: float(value) for name, value in means.items()}


def _blockiness(luma: np.ndarray) -> float:
    """Measure, in dB, how much stronger the steps between columns are at one place in a period."""
    if luma.shape[1] < 9:
        return 0.0
    steps = 20 * np.log10(np.abs(np.diff(luma)) + 2).mean(0)
    excess = steps[1:-1] - (steps[:-2] + steps[2:]) / 2
    # Fold the columns by every period at once: each (period, place in it) has a bin of its own.
    periods = np.arange(2, min(_LONGEST_PERIOD, len(excess) // 3) + 1)[:, None]
    bins = (np.cumsum(periods)[:, None] - periods + np.arange(len(excess)) % periods).ravel()
    values = np.tile(excess, len(periods))
    repeats = np.bincount(bins)
    means, energies = np.bincount(bins, values) / repeats, np.bincount(bins, values**2) / repeats
    # What a place has in every repeat, and not by luck in one.
    steady = means - 2 * np.sqrt((energies - means**2).clip(0) / (repeats - 1))
    return max(steady.max(), 0.0)


def _shades(frame: np.ndarray) -> float:
    """Measure, in bits, what a channel's histogram lacks for gaps between the levels that it uses."""
    counts = np.reshape(Image.fromarray(frame).histogram(), (3, 256))[:, 1:-1] + 1e-9  # clipping is no gap
    shares = counts / counts.sum(1, keepdims=True)
    filled = ndimage.gaussian_filter1d(shares, 3)
    return float(np.mean((shares * np.log2(filled / shares)).sum(1)))


def _hue_turn(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Measure the angle, in degrees, by which the colours have turned about grey."""
    to_chroma = _TO_YCBCR[1] + 1j * _TO_YCBCR[2]
    before, after = thumbnail(reference) @ to_chroma, thumbnail(candidate) @ to_chroma
    return float(np.angle(np.mean(after * before.conj()) + 4 * _TONE_FLOOR, deg=True))


def _new_pattern(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Measure the RMS, in levels, that the candidate gained at spectral peaks which the two do not share."""
    if min(reference.shape[:2]) < 8:
        return 0.0
    waves = _waves(reference), _waves(candidate)
    before, after, error = (
        np.square(np.abs(wave)).mean((0, 1)) + 1e-9 for wave in (*waves, waves[1] - waves[0])
    )

    def around(power: np.ndarray) -> np.ndarray:
        return np.exp(ndimage.uniform_filter(np.log(power), 7, mode="wrap"))

    def only_in(power: np.ndarray, other: np.ndarray) -> np.ndarray:
        return power > _PEAK * np.maximum(ndimage.maximum_filter(other, 3, mode="wrap"), around(power))

    # A pattern stands out best in the error, unless the image has diverged too.
    peaks = (error > _PEAK * around(error)) | only_in(after, before) | only_in(before, after)
    repeats = np.hypot(
        *np.meshgrid(*(np.fft.fftfreq(length, 1 / length) for length in error.shape), indexing="ij")
    )
    # A texture that only moved makes peaks in the error too, but keeps its power.
    changed = np.maximum(before, after) > 2 * np.minimum(before, after)
    gained = float(np.clip(after - before, -2 * error, 2 * error)[peaks & changed & (repeats >= 4)].sum())
    return math.copysign(math.sqrt(abs(gained)), gained)


def _waves(frame: np.ndarray) -> np.ndarray:
    """Fourier-transform up to 4x4 patches, scaled so that a patch's powers add up to its variance."""
    height, width = (min(length, _SPECTRUM_SIDE) for length in frame.shape[:2])
    window = np.outer(np.hanning(height + 2)[1:-1], np.hanning(width + 2)[1:-1]).astype(np.float32)
    window /= math.sqrt(window.size * np.square(window).sum())
    tops, lefts = (
        np.linspace(0, length - patch, min(4, round(length / patch))).astype(int)
        for length, patch in zip(frame.shape[:2], (height, width), strict=True)
    )
    patches = np.array([frame[y : y + height, x : x + width] for y in tops for x in lefts], np.float32)
    patches = np.moveaxis(patches, -1, 1)
    return fft.fft2((patches - patches.mean((2, 3), keepdims=True)) * window)


def _motion(video: np.ndarray, views: int) -> dict[str, float]:
    """Measure, in dB, how much the frames change, and how unsteadily. A cut between views does not count."""
    energies = defaultdict(list)
    for view in np.split(video, views):
        for earlier, later in pairwise(view):
            energies["motion"].append(np.square(later.astype(np.int16) - earlier, dtype=np.float32).mean())
        if len(view) > 2:  # steady motion changes a region's colour evenly, and flicker does not
            regions = np.array([thumbnail(frame, 2) for frame in view])
            energies["flicker"].append(np.square(np.diff(regions, 2, axis=0)).mean() / 6)
    return {name: _decibels(fmean(values), _FLICKER_FLOOR) for name, values in energies.items()}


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
    """A trait's change over a run, and the words for it in the gate's message."""

    strength: float  # 1 is just visible
    significant: bool
    words: str


def damage_gate(samples: Sequence[SampleResult]) -> Gate:
    """Fail if some trait's mean change is both visible and, by a paired t test, beyond chance."""
    errors = [sample.metrics["mse"] or 0 for sample in samples if sample.metrics]
    if not errors:
        return Gate(name="damage", status="not measured", detail=NOTHING_COMPARED)
    if (rmse := math.sqrt(fmean(errors))) < INVISIBLE_RMSE:
        detail = f"no shared damage: the error is {rmse:.2f} levels RMS, too little to see"
        return Gate(name="damage", status="pass", detail=detail)
    changes = sorted(filter(None, (_change(name, samples) for name in TRAITS)), reverse=True)
    count = "1 sample" if len(errors) == 1 else f"{len(errors)} samples"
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
    """Return a trait's mean change, if it is of a kind and a size that a person would see as damage."""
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
    """Find heavy damage in some of the samples, which a mean dilutes. Chance errs the other way as often."""
    harmed, opposite = (sign * values > _MOST_WEIGHT * trait.visible for sign in (1, -1))
    count, others = int(harmed.sum()), int(opposite.sum())
    if (
        count - others < _MINORITY_SHARE * len(values)
        or bdtrc(count - 1, count + others, 0.5) > _MINORITY_ALPHA
    ):
        return None
    mean = values[harmed].mean()
    return _Change(mean / trait.visible, True, f"{words} in {count} of them, by {mean:.1f} {trait.unit}")
