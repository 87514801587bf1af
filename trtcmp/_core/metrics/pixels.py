"""Pixel metrics of one pair of images or videos. Inputs are FxHxWx3 uint8, and the arithmetic is float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from skimage.metrics import structural_similarity

PSNR_CAP_DB = 100.0
PIXEL_METRICS = {  # each with its least and greatest value
    "psnr_db": (0, PSNR_CAP_DB),
    "ssim": (-1, 1),
    "mae": (0, 255),
    "mse": (0, 255**2),
    "rmse": (0, 255),
    "max_abs": (0, 255),
    "l2": (0, math.inf),
    "relative_l2": (0, math.inf),
    "cosine_similarity": (0, 1),
}
_BOUNDS = PIXEL_METRICS | {"temporal_mae": (0, 510), "dinov2": (0, 2), "lpips": (0, math.inf)}
_SSIM_WINDOW = 7
_STRIP_PIXELS = 2**17  # SSIM takes about 190 bytes for each pixel that it holds at once

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class _Sums:
    """Sums over one frame. Any set of frames is scored from these, so a video is never held in float64."""

    count: int
    abs_error: float
    squared_error: float
    max_abs: float
    reference_squared: float
    candidate_squared: float
    ssim: float | None


def higher_is_better(name: str) -> bool:
    return name.rpartition(".")[2] in ("psnr_db", "gain_db", "ssim", "cosine_similarity")


def metric_range(name: str) -> tuple[float, float]:
    """Return a metric's least and greatest value. Any other name, such as a difference's, has no bounds."""
    return _BOUNDS.get(name.rpartition(".")[2], (-math.inf, math.inf))


def measure(reference: np.ndarray, candidate: np.ndarray, views: int = 1) -> tuple[Metrics, int | None]:
    """Return the metrics, and a video's worst frame. A video's views follow one another in time."""
    frames = [_sum_frame(*pair) for pair in zip(reference, candidate, strict=True)]
    metrics = _pool(frames)
    if len(frames) == 1:
        return metrics, None
    length = len(frames) // views
    worst = max(range(len(frames)), key=lambda index: frames[index].squared_error)
    subsets = {
        "first_frame": _pool(frames[::length]),
        "middle_frame": _pool(frames[length // 2 :: length]),
        "worst_frame": _pool([frames[worst]]),
    }
    spans = [slice(start, start + length) for start in range(0, len(frames), length)]
    changes = [_temporal_mae(reference[span], candidate[span]) for span in spans]
    metrics["temporal_mae"] = _mean(changes)
    if views > 1:
        for view, span in enumerate(spans):
            subsets[f"view_{view}"] = _pool(frames[span]) | {"temporal_mae": changes[view]}
    for subset, values in subsets.items():
        metrics |= {f"{subset}.{name}": value for name, value in values.items()}
    return metrics, worst


def _sum_frame(reference: np.ndarray, candidate: np.ndarray) -> _Sums:
    rows = max(_STRIP_PIXELS // reference.shape[1], 32)
    totals, max_abs = np.zeros(4), 0.0
    for top in range(0, len(reference), rows):
        expected, actual = (frame[top : top + rows].astype(np.float64) for frame in (reference, candidate))
        error = np.abs(expected - actual)
        totals += error.sum(), np.square(error).sum(), np.square(expected).sum(), np.square(actual).sum()
        max_abs = max(max_abs, float(error.max()))
    abs_error, squared_error, reference_squared, candidate_squared = totals.tolist()
    return _Sums(
        count=reference.size,
        abs_error=abs_error,
        squared_error=squared_error,
        max_abs=max_abs,
        reference_squared=reference_squared,
        candidate_squared=candidate_squared,
        ssim=_ssim(reference, candidate, rows),
    )


def _ssim(reference: np.ndarray, candidate: np.ndarray, rows: int) -> float | None:
    """Average SSIM over all windows, from strips that overlap so that each window is in just one."""
    widest = min(_SSIM_WINDOW, *reference.shape[:2])
    window = widest if widest % 2 else widest - 1
    if window < 3:
        return None
    means, weights = [], []
    for top in range(0, len(reference) - window + 1, rows):
        expected, actual = (frame[top : top + rows + window - 1] for frame in (reference, candidate))
        means.append(
            structural_similarity(expected, actual, win_size=window, data_range=255, channel_axis=-1)
        )
        weights.append(len(expected) - window + 1)
    return min(fmean(means, weights), 1.0)


def _pool(frames: Sequence[_Sums]) -> Metrics:
    """Compute the metrics of a set of frames as if they were one image."""
    count = sum(frame.count for frame in frames)
    squared_error = sum(frame.squared_error for frame in frames)
    reference_squared = sum(frame.reference_squared for frame in frames)
    candidate_squared = sum(frame.candidate_squared for frame in frames)
    dot = (
        reference_squared + candidate_squared - squared_error
    ) / 2  # exact: all are whole numbers below 2**53
    mse = squared_error / count
    return {
        "psnr_db": min(10 * math.log10(255**2 / mse), PSNR_CAP_DB) if mse else PSNR_CAP_DB,
        "ssim": _mean([frame.ssim for frame in frames]),
        "mae": sum(frame.abs_error for frame in frames) / count,
        "mse": mse,
        "rmse": math.sqrt(mse),
        "max_abs": max(frame.max_abs for frame in frames),
        "l2": math.sqrt(squared_error),
        "relative_l2": math.sqrt(squared_error / reference_squared) if reference_squared else None,
        "cosine_similarity": min(dot / math.sqrt(reference_squared * candidate_squared), 1.0)
        if reference_squared and candidate_squared
        else None,
    }


def _temporal_mae(reference: np.ndarray, candidate: np.ndarray) -> float | None:
    """Return the error in the change between frames. Flicker shows in it, and a steady offset does not."""
    changes: list[float | None] = []
    for index in range(1, len(reference)):
        before, after = (candidate[at].astype(np.int16) - reference[at] for at in (index - 1, index))
        changes.append(float(np.abs(after - before).mean()))
    return _mean(changes)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
