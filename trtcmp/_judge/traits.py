"""How a candidate's look differs from its reference's: detail, grain, patterns, colour and flicker.

A trait describes a whole picture and not where things are in it, so a picture that only moved or
diverged keeps its traits, while damage changes them.
"""

import math
from collections import defaultdict
from itertools import pairwise
from statistics import fmean

import numpy as np
from PIL import Image
from scipy import fft, ndimage

_THUMBNAIL_SIDE = 32
_BANDS = ("fine", "medium", "coarse")  # an octave each, from the pixel up
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_LAYOUT_SIDE, _LAYOUT_WEIGHTS = 8, (1, 2.5, 2.5)  # colour varies less than brightness, and tells more
_TILE = 512  # large pictures are measured a tile at a time, to bound memory
_SPECTRUM_SIDE = 128
_LONGEST_PERIOD = 32
_PEAK = 8  # a spectral peak has this many times the power around it
# Energies, in levels squared, added to both sides of a ratio so that the invisible counts for little.
_DETAIL_FLOOR, _GRAIN_FLOOR, _TONE_FLOOR, _FLICKER_FLOOR, _LAYOUT_FLOOR = 1.0, 2.0, 16.0, 1.0, 4.0


def trait_changes(reference: np.ndarray, candidate: np.ndarray, views: int = 1) -> dict[str, float]:
    """The candidate's traits less the reference's, for two FxHxWx3 uint8 arrays. damage.py has the units."""
    # A picture that moved has other content at its borders, so a thin margin is left out.
    top, left = (side // 16 for side in reference.shape[1:3])
    inner = np.s_[:, top : reference.shape[1] - top, left : reference.shape[2] - left]
    reference, candidate = reference[inner], candidate[inner]
    by_frame = [_frame_changes(*frames) for frames in zip(reference, candidate, strict=True)]
    changes = {name: fmean(frame[name] for frame in by_frame) for name in by_frame[0]}
    if len(reference) > views:
        before, after = _motion(reference, views), _motion(candidate, views)
        changes |= {name: after[name] - before[name] for name in before}
    return {name: round(change, 3) for name, change in changes.items()}


def thumbnail(frame: np.ndarray, side: int = _THUMBNAIL_SIDE) -> np.ndarray:
    """The frame as float32, averaged down to at most `side` pixels each way."""
    size = min(side, frame.shape[1]), min(side, frame.shape[0])
    return np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX), np.float32)


def layout_distance(reference: np.ndarray, candidate: np.ndarray) -> float:
    """How differently two frames place light and colour: 0 if alike, about 1 if unrelated, 2 if inverted."""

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
    """How much stronger, in dB, the steps between columns are at one place in a period than elsewhere."""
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
    """How much of its histogram, in bits, a channel lacks for gaps between the levels that it uses."""
    counts = np.reshape(Image.fromarray(frame).histogram(), (3, 256))[:, 1:-1] + 1e-9  # clipping is no gap
    shares = counts / counts.sum(1, keepdims=True)
    filled = ndimage.gaussian_filter1d(shares, 3)
    return float(np.mean((shares * np.log2(filled / shares)).sum(1)))


def _hue_turn(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The angle, in degrees, by which the colours have turned about grey."""
    to_chroma = _TO_YCBCR[1] + 1j * _TO_YCBCR[2]
    before, after = thumbnail(reference) @ to_chroma, thumbnail(candidate) @ to_chroma
    return float(np.angle(np.mean(after * before.conj()) + 4 * _TONE_FLOOR, deg=True))


def _new_pattern(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The RMS, in levels, that the candidate has gained at spectral peaks which the two do not share."""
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

    # A pattern stands out best in the error, unless the picture has diverged too.
    peaks = (error > _PEAK * around(error)) | only_in(after, before) | only_in(before, after)
    repeats = np.hypot(*np.meshgrid(*(np.fft.fftfreq(side, 1 / side) for side in error.shape), indexing="ij"))
    # A texture that only moved makes peaks in the error too, but keeps its power.
    changed = np.maximum(before, after) > 2 * np.minimum(before, after)
    gained = float(np.clip(after - before, -2 * error, 2 * error)[peaks & changed & (repeats >= 4)].sum())
    return math.copysign(math.sqrt(abs(gained)), gained)


def _waves(frame: np.ndarray) -> np.ndarray:
    """The Fourier transforms of up to 4x4 patches, scaled so that a patch's powers add up to its variance."""
    height, width = (min(side, _SPECTRUM_SIDE) for side in frame.shape[:2])
    window = np.outer(np.hanning(height + 2)[1:-1], np.hanning(width + 2)[1:-1]).astype(np.float32)
    window /= math.sqrt(window.size * np.square(window).sum())
    tops, lefts = (
        np.linspace(0, side - patch, min(4, round(side / patch))).astype(int)
        for side, patch in zip(frame.shape[:2], (height, width), strict=True)
    )
    patches = np.array([frame[y : y + height, x : x + width] for y in tops for x in lefts], np.float32)
    patches = np.moveaxis(patches, -1, 1)
    return fft.fft2((patches - patches.mean((2, 3), keepdims=True)) * window)


def _motion(video: np.ndarray, views: int) -> dict[str, float]:
    """In dB, how much the frames change, and how unsteadily. A cut between views counts for nothing."""
    energies = defaultdict(list)
    for view in np.split(video, views):
        for earlier, later in pairwise(view):
            energies["motion"].append(np.square(later.astype(np.int16) - earlier, dtype=np.float32).mean())
        if len(view) > 2:  # steady motion changes a region's colour evenly, and flicker does not
            regions = np.array([thumbnail(frame, 2) for frame in view])
            energies["flicker"].append(np.square(np.diff(regions, 2, axis=0)).mean() / 6)
    return {name: _decibels(fmean(values), _FLICKER_FLOOR) for name, values in energies.items()}
