"""Means with their intervals, timings, and ratios to the reference."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from trtcmp._core.metrics.pixels import PIXEL_METRICS, higher_is_better, metric_range
from trtcmp._core.metrics.schema import NOTHING_COMPARED, Performance, Ratios, SampleResult, Summary, Timing
from trtcmp._util.errors import StageError


def summarize(name: str, by_sample: Mapping[int, float]) -> Summary:
    """Summarize a metric. The interval is Student's t for the mean, cut off at the metric's bounds."""
    values = np.array(list(by_sample.values()))
    low, high = float(values.min()), float(values.max())
    mean = min(max(float(values.mean()), low), high)  # rounding can put it outside equal values
    interval = None
    if len(values) > 1:
        half = _t95(len(values) - 1) * float(values.std(ddof=1)) / math.sqrt(len(values))
        least, most = metric_range(name)
        interval = (max(mean - half, least), min(mean + half, most))
    return Summary(
        mean=mean,
        min=low,
        max=high,
        ci95=interval,
        ci95_reason=None if interval else "an interval needs at least 2 samples",
        worst_sample=list(by_sample)[values.argmin() if higher_is_better(name) else values.argmax()],
    )


def summarize_samples(samples: Iterable[SampleResult]) -> tuple[dict[str, Summary | None], str | None]:
    """Summarize every metric over the samples that have it, and say why if some metric has no figure."""
    columns: dict[str, dict[int, float]] = {name: {} for name in PIXEL_METRICS}
    for sample in samples:
        for name, value in (sample.metrics or {}).items():
            column = columns.setdefault(name, {})
            if value is not None:
                column[sample.index] = value
    metrics = {name: summarize(name, column) if column else None for name, column in columns.items()}
    if not columns["psnr_db"]:
        return metrics, NOTHING_COMPARED
    missing = dict.fromkeys(name.rpartition(".")[2] for name, column in columns.items() if not column)
    causes = {"ssim": "needs 3x3 pixels", "temporal_mae": "needs 2 frames in a view"}
    reasons = [f"{name} {causes.get(name, 'is undefined on a black frame')}" for name in missing]
    return metrics, "; ".join(reasons) or None


def timing(runs_ms: Iterable[float]) -> Timing:
    runs = tuple(map(float, runs_ms))
    if not runs or not all(0 <= run < math.inf for run in runs):
        raise StageError(f"The timer gave {runs}; expected one or more finite times.")
    return Timing(
        runs_ms=runs,
        mean_ms=float(np.mean(runs)),
        median_ms=float(np.median(runs)),
        p95_ms=float(np.percentile(runs, 95)),
    )


def ratios(reference: Performance, candidate: Performance) -> Ratios:
    """Divide a candidate's costs by the reference's. Times and memory count only from one kind of GPU."""
    result = Ratios(plan_size=_ratio(candidate.plan_bytes, reference.plan_bytes))
    if candidate.gpu is None or candidate.gpu != reference.gpu:
        return result
    # A plan that streams its weights takes whatever is free, so its figure would be the GPU's size.
    if not (reference.streamed_bytes or candidate.streamed_bytes):
        result = result.with_(
            engine_memory=_ratio(candidate.engine_memory_bytes, reference.engine_memory_bytes),
            peak_device=_ratio(candidate.peak_device_bytes, reference.peak_device_bytes),
        )
    if "total" in reference.stages and "total" in candidate.stages:
        totals = (side.stages["total"].mean_ms for side in (reference, candidate))
        result = result.with_(request_speedup=_ratio(*totals))
    before, after = reference.latency, candidate.latency
    if before is None or after is None:
        return result
    paired = reference.alternated and candidate.alternated and len(before.runs_ms) == len(after.runs_ms)
    return result.with_(
        latency=_ratio(after.mean_ms, before.mean_ms),
        latency_median=_ratio(after.median_ms, before.median_ms),
        latency_p95=_ratio(after.p95_ms, before.p95_ms),
        speedup=_ratio(before.mean_ms, after.mean_ms),
        speedup_ci95=speedup_interval(before.runs_ms, after.runs_ms, paired),
    )


def speedup_interval(
    reference_ms: Sequence[float], candidate_ms: Sequence[float], paired: bool
) -> tuple[float, float] | None:
    """Return the 95% interval of the ratio of mean times, by the delta method on its logarithm.

    Runs that took turns are `paired`, which cancels the drift that they share.
    """
    before, after = np.array(reference_ms), np.array(candidate_ms)
    if min(len(before), len(after)) < 2 or not (before.any() and after.any()):
        return None
    speedup = float(before.mean() / after.mean())
    before, after = before / before.mean(), after / after.mean()
    series = [before - after] if paired else [before, after]
    terms = [(float(runs.var(ddof=1)) / len(runs), len(runs) - 1) for runs in series]
    variance = sum(term for term, _ in terms)
    if not variance:
        return speedup, speedup
    freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)  # Welch's
    half = _t95(freedom) * math.sqrt(variance)
    return speedup * math.exp(-half), speedup * math.exp(half)


def _t95(degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, 0.975))


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value and base else None
