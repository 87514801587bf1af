"""The default gate's first question: is any sample ruined, when held against its own reference?

An image that diverged may differ anywhere, and by a lot. So a large error is not enough: a ruined sample has
something that its reference has nothing like. likeness.py adds the sample that shows something unrelated.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from trtcmp._core.metrics.damage import layout_distance, thumbnail
from trtcmp._core.metrics.schema import NOTHING_COMPARED, Gate, SampleResult

_NAMED_SAMPLES = 3
_PATCH = 4  # in pixels of a thumbnail
# benchmarks/verdict_study.py is where these limits come from. Levels are of 255.
_FADED_SHARE, _FADED_LEVELS = 0.25, 8
_DIMMED_SHARE, _SAME_CORRELATION = 0.4, 0.95
_SMEARED_SHARE, _SHARP_LEVELS = 0.2, 4
_INVERTED_LAYOUT, _KEPT_LAYOUT, _DISCOLOURED_LEVELS = 1.4, 0.3, 64
_NOISE_LEVELS, _TIMES_NEARBY = 18, 2.2
_FLAT_LEVELS, _EVEN_LEVELS, _MISSING_LEVELS = 1.5, 0.1, 20
_UNMATCHED_LEVELS, _FAR_LEVELS = 8, 40
_FOREIGN_LEVELS, _EDGE_SHARE, _TIMES_USUAL_ERROR = 12, 0.35, 10
_STRAY_LEVELS, _TIMES_STRAY = 14, 4


class _Windows(NamedTuple):
    """A frame's overlapping windows of 3x3 cells, the smallest regions that are judged, in levels."""

    colour: np.ndarray  # rows x columns x 3
    spread: np.ndarray  # the standard deviation within the window
    noise: np.ndarray  # the standard deviation of its pixel noise
    motley: np.ndarray  # its colours' spread off their best plane: an edge has none, garbage much


def find_ruin(
    reference: np.ndarray, candidate: np.ndarray, inpainted: bool = False
) -> tuple[str, int] | None:
    """Return what ruins a sample and in which frame, or None. Both arrays are FxHxWx3 uint8.

    In an `inpainted` sample the rest always matches, which then says nothing about the region that differs.
    """
    shorter_edge = min(reference.shape[1:3])
    cell = min(int(np.clip(shorter_edge // 24, 2, 16)), shorter_edge)
    frames = list(zip(reference, candidate, strict=True))
    errors = np.array([_cell_errors(*pair, cell) for pair in frames])
    if not (suspects := np.flatnonzero(errors.max((1, 2)) >= _FADED_LEVELS)).size:
        return None
    # Empty backgrounds always match, so the usual error is that of the cells which show something.
    shown = np.array([np.minimum(*(_cell_spreads(frame, cell) for frame in pair)) for pair in frames])
    usual_error = np.quantile(errors, 0.5, weights=shown + 1e-3, method="inverted_cdf")
    if inpainted:
        usual_error = errors.max()
    for index in suspects.tolist():
        fault = _broken_frame(*frames[index])
        if not fault and shorter_edge >= 3 * cell:
            fault = _broken_region(*frames[index], cell, float(usual_error))
        if fault:
            return (f"{fault} in frame {index}" if len(frames) > 1 else fault), index
    return _stray_frame(reference, candidate) if len(frames) > 2 else None


def ruin_gate(samples: Sequence[SampleResult], unchecked: str | None = None) -> Gate:
    """Fail if any sample is ruined. A pass says what share of ruined samples it rules out.

    `unchecked` is the reason that some samples could not be checked for showing an unrelated image, if so.
    """
    count = sum(sample.metrics is not None for sample in samples)
    if ruined := [sample for sample in samples if sample.ruin]:
        named = [f"{sample.title} {sample.ruin}" for sample in ruined[:_NAMED_SAMPLES]]
        more = "; ..." if len(ruined) > len(named) else ""
        detail = f"{len(ruined)} of {count} samples ruined: {'; '.join(named)}{more}"
        return Gate(name="ruin", status="fail", value=len(ruined), limit=0, detail=detail)
    if unchecked:
        return Gate(name="ruin", status="fail", limit=0, detail=unchecked)
    if not count:
        return Gate(name="ruin", status="not measured", limit=0, detail=NOTHING_COMPARED)
    if any(sample.failure for sample in samples):  # those fail the run, and would belie any bound
        detail = f"no ruined sample among the {count} that could be compared"
        return Gate(name="ruin", status="pass", value=0, limit=0, detail=detail)
    # The largest share of ruined samples at which a run of this size would still show none 1 time in 20.
    bound = 100 * (1 - 0.05 ** (1 / count))
    shown = f"{np.ceil(bound):.0f}" if bound > 2 else f"{np.ceil(bound * 100) / 100:g}"
    caveat = ", so too few samples to speak for others" if bound > 50 else ""
    detail = f"no ruined sample in {count}: under {shown}% at 95% confidence{caveat}"
    return Gate(name="ruin", status="pass", value=0, limit=0, detail=detail)


def _cell_means(plane: np.ndarray, cell: int) -> np.ndarray:
    """Average a plane over square cells. Those at the bottom and right take in any leftover pixels."""
    starts = [np.arange(0, length - cell + 1, cell) for length in plane.shape]
    sums = np.add.reduceat(np.add.reduceat(plane, starts[1], 1, np.float32), starts[0], 0, np.float64)
    return sums / np.outer(
        *(np.diff(edges, append=length) for edges, length in zip(starts, plane.shape, strict=True))
    )


def _cell_errors(reference: np.ndarray, candidate: np.ndarray, cell: int) -> np.ndarray:
    """Return the RMS error of each cell."""
    errors = (reference[..., channel].astype(np.float32) - candidate[..., channel] for channel in range(3))
    return np.sqrt(sum(_cell_means(np.square(error, out=error), cell) for error in errors) / 3)


def _cell_spreads(frame: np.ndarray, cell: int) -> np.ndarray:
    """Return the standard deviation of each cell's brightness."""
    plane = frame.sum(-1, np.float32) / 3
    return np.sqrt((_cell_means(np.square(plane), cell) - _cell_means(plane, cell) ** 2).clip(0))


def _stray_frame(reference: np.ndarray, candidate: np.ndarray) -> tuple[str, int] | None:
    """Find a frame that lies far outside what its neighbours span. Motion and cuts stay within that."""

    def strays(video: np.ndarray) -> np.ndarray:
        small = np.array([thumbnail(frame, _PATCH) for frame in video])
        middle = ndimage.median_filter(small, (3, 1, 1, 1), mode="mirror")
        return np.sqrt(np.square(small - middle).mean((1, 2, 3)))

    before, after = strays(reference), strays(candidate)
    usual = np.maximum(before, before[1:-1].max())  # the ends have one neighbour, so motion shows there
    excess = after - np.maximum(_STRAY_LEVELS, _TIMES_STRAY * usual)
    if excess[frame := int(excess.argmax())] > 0:
        return f"flickers in frame {frame}, which is {after[frame]:.0f} levels from its neighbours", frame
    return None


def _broken_frame(reference: np.ndarray, candidate: np.ndarray) -> str | None:
    """Say what is wrong with a frame as a whole, if anything."""
    before, after = thumbnail(reference), thumbnail(candidate)
    spread_before, spread_after = (np.sqrt(small.var((0, 1)).mean()) for small in (before, after))
    if after.mean() < _FADED_SHARE * before.mean() and before.mean() > 3 * _FADED_LEVELS:
        return "is nearly black"
    if spread_after < _FADED_SHARE * spread_before and spread_before > _FADED_LEVELS:
        return "is noise" if candidate[::4, ::4].std((0, 1)).mean() > _NOISE_LEVELS else "is nearly blank"
    if spread_before > _FADED_LEVELS and spread_after < _DIMMED_SHARE * spread_before:
        covariance = ((before - before.mean((0, 1))) * (after - after.mean((0, 1)))).mean()
        if covariance > _SAME_CORRELATION * spread_before * spread_after:  # not just another, flatter image
            return "has lost most of its contrast"
    layout = layout_distance(reference, candidate)
    if layout > _INVERTED_LAYOUT:
        return "is inverted"
    if layout < _KEPT_LAYOUT and np.abs((after - before).mean((0, 1))).max() > _DISCOLOURED_LEVELS:
        return "is grossly discoloured"
    if layout < _KEPT_LAYOUT and (sharpness := _sharpness(reference)) > _SHARP_LEVELS:
        return "is badly blurred" if _sharpness(candidate) < _SMEARED_SHARE * sharpness else None
    return None


def _sharpness(frame: np.ndarray) -> float:
    """Return the RMS step, in levels, between neighbouring pixels of the green channel."""
    green = frame[..., 1].astype(np.int16)
    steps = [np.diff(green, axis=axis) for axis in (0, 1) if green.shape[axis] > 1]
    return float(np.sqrt(np.mean([np.square(step, dtype=np.float32).mean() for step in steps] or [0])))


def _windows(frame: np.ndarray, cell: int) -> _Windows:
    def window_means(plane: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(_cell_means(plane, cell), 3)[1:-1, 1:-1]

    planes = np.moveaxis(frame, -1, 0)
    colour = np.stack(list(map(window_means, planes)), -1)
    covariance = -colour[..., None] * colour[..., None, :]
    for a, b in combinations_with_replacement(range(3), 2):
        covariance[..., b, a] += window_means(np.multiply(planes[a], planes[b], dtype=np.uint16))
    variances = np.linalg.eigvalsh(covariance, "L").clip(0)
    # Immerkaer's estimate: second differences both ways cancel gradients and straight edges.
    padded = (np.pad(plane.astype(np.int16), 1, "edge") for plane in planes)
    residual = sum(window_means(np.abs(np.diff(np.diff(plane, 2, 0), 2, 1))) for plane in padded) / 3
    noise = residual * np.sqrt(np.pi / 2) / 6
    return _Windows(colour, np.sqrt(variances.mean(-1)), noise, np.sqrt(variances[..., 0]))


def _broken_region(reference: np.ndarray, candidate: np.ndarray, cell: int, usual_error: float) -> str | None:
    """Say what is wrong with a region of a frame, if anything."""
    before, after = _windows(reference, cell), _windows(candidate, cell)
    nearby = 2 * max(min(before.noise.shape) // 5, 2) + 1  # in windows: the square that a thing may move in
    for in_candidate, in_reference in ((after.noise, before.noise), (after.motley, before.motley)):
        most_nearby = ndimage.maximum_filter(in_reference, nearby, mode="wrap")
        if (noisy := in_candidate > np.maximum(_NOISE_LEVELS, _TIMES_NEARBY * most_nearby)).any():
            return "is noise" if noisy.mean() > 0.5 else f"has a region of noise {_place(noisy)}"
    if (dead := _dead_windows(before, after, nearby, usual_error)).any():
        return f"has a blank region {_place(dead)}"
    if (foreign := _foreign_patches(reference, candidate, usual_error)).any():
        return "is broken" if foreign.mean() > 0.5 else f"has a broken region {_place(foreign)}"
    return None


def _dead_windows(before: _Windows, after: _Windows, nearby: int, usual_error: float) -> np.ndarray:
    """Mark the windows of one flat colour, where the reference has nothing like it, there or nearby."""

    def mismatch(colour: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(before.colour - colour).mean(-1) + before.spread**2)

    flat = (after.spread < _FLAT_LEVELS) & (mismatch(after.colour) > _MISSING_LEVELS)
    # A model that diverged may put a smooth area anywhere, but a perfectly even one only where it clips.
    even = after.spread < _EVEN_LEVELS
    clipped = ((after.colour < 1) | (after.colour > 254)).all(-1)
    clipped_limit = np.clip(4 * usual_error, _UNMATCHED_LEVELS, _FAR_LEVELS)
    limit = np.where(clipped, clipped_limit, _UNMATCHED_LEVELS)
    shades = np.rint(after.colour / 4) * 4
    colours, counts = np.unique(shades[flat], axis=0, return_counts=True)
    dead = np.zeros_like(flat)
    for colour in colours[np.argsort(-counts)[:64]]:  # the commonest: a smooth sky has hundreds
        is_new = np.sqrt(np.square(before.colour - colour).mean(-1).min()) > _FAR_LEVELS
        unmatched = ndimage.minimum_filter(mismatch(colour), nearby, mode="wrap") > limit
        dead |= flat & (shades == colour).all(-1) & (is_new | (even & unmatched))
    return dead


def _foreign_patches(reference: np.ndarray, candidate: np.ndarray, usual_error: float) -> np.ndarray:
    """Mark the patches of the candidate's thumbnail that are like none in the reference's.

    An edge that moved gives such a patch too, so they must be far off for the image's edges and its error.
    """
    before, after = (
        sliding_window_view(thumbnail(frame), (_PATCH, _PATCH), (0, 1)) for frame in (reference, candidate)
    )
    strongest_edge = np.sqrt(before.var((3, 4)).mean(-1).max())
    limit = max(_FOREIGN_LEVELS, _EDGE_SHARE * strongest_edge) + _TIMES_USUAL_ERROR * usual_error
    foreign = np.square(before - after).mean((2, 3, 4)) > limit**2  # only these need a search
    known, new = before.reshape(-1, 3 * _PATCH**2), after[foreign].reshape(-1, 3 * _PATCH**2)
    nearest = (np.square(known).sum(1) - 2 * new @ known.T).min(1) + np.square(new).sum(1)
    foreign[foreign.nonzero()] = nearest / known.shape[1] > limit**2
    return foreign


def _place(region: np.ndarray) -> str:
    """Say where a marked region is, such as "at the top left"."""
    row, column = ((np.argwhere(region).mean(0) + 0.5) / region.shape * 3).astype(int)
    words = ("top", "", "bottom")[row], ("left", "", "right")[column]
    return f"at the {' '.join(filter(None, words)) or 'centre'}"
