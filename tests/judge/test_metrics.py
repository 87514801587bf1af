import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from trtcmp._core.metrics.pixels import measure
from trtcmp._core.metrics.stats import speedup_interval, summarize, timing
from trtcmp._util.errors import StageError

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
pairs = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)).flatmap(
    lambda shape: st.tuples(*[arrays(np.uint8, (*shape, 3))] * 2)
)


def video(frames):
    return np.random.default_rng(0).integers(50, 150, (frames, 12, 16, 3), dtype=np.uint8)


def shifted(frames, levels):
    return frames + np.array(levels, np.uint8)[:, None, None, None]


@seeded
@given(pairs)
def test_metrics_follow_their_definitions(pair):
    a, b = (frames.astype(float).ravel() for frames in pair)
    mse, norm = np.mean((a - b) ** 2), np.linalg.norm
    expected = {
        "psnr_db": min(20 * math.log10(255 / mse**0.5), 100) if mse else 100,
        "mae": np.mean(abs(a - b)),
        "mse": mse,
        "rmse": mse**0.5,
        "max_abs": max(abs(a - b)),
        "l2": norm(a - b),
        "relative_l2": norm(a - b) / norm(a) if a.any() else None,
        "cosine_similarity": a @ b / norm(a) / norm(b) if a.any() and b.any() else None,
    }
    metrics, _ = measure(*pair)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert all(value is None or math.isfinite(value) for value in metrics.values())


@seeded
@given(pairs)
def test_only_relative_l2_depends_on_which_side_is_the_reference(pair):
    forward, backward = (
        {name: value for name, value in measure(*sides)[0].items() if "relative_l2" not in name}
        for sides in (pair, pair[::-1])
    )
    assert forward == pytest.approx(backward)


def test_psnr_is_capped_for_equal_and_nearly_equal_images():
    a = np.full((1, 400, 400, 3), 9, np.uint8)
    b = a.copy()
    b[0, 0, 0, 0] += 1  # 105 dB
    assert measure(a, a)[0]["psnr_db"] == measure(a, b)[0]["psnr_db"] == 100
    assert measure(a, a)[0]["cosine_similarity"] == measure(a, a)[0]["ssim"] == 1


def test_ssim_is_the_mean_over_windows_of_seven():
    a, b = video(1), video(1) // 2 + video(2)[1:] // 2
    x, y = (sliding_window_view(frames[0] / 1, (7, 7), (0, 1)).reshape(-1, 49) for frames in (a, b))
    mx, my, c1, c2 = x.mean(1), y.mean(1), 2.55**2, 7.65**2
    covariance = ((x * y).mean(1) - mx * my) * 49 / 48
    structure = (2 * covariance + c2) / (x.var(1, ddof=1) + y.var(1, ddof=1) + c2)
    assert measure(a, b)[0]["ssim"] == pytest.approx(
        np.mean((2 * mx * my + c1) / (mx**2 + my**2 + c1) * structure)
    )


def test_a_video_has_first_middle_worst_and_all_frames():
    metrics, worst = measure(video(5), shifted(video(5), [1, 2, 3, 9, 5]))
    assert [metrics[f"{part}_frame.mae"] for part in ("first", "middle", "worst")] == [1, 3, 9]
    assert (worst, metrics["mae"], metrics["temporal_mae"]) == (3, 4, (1 + 1 + 6 + 4) / 4)


def test_flicker_shows_where_a_steady_offset_does_not():
    steady, _ = measure(video(4), shifted(video(4), [4] * 4))
    flicker, _ = measure(shifted(video(4), [4] * 4), shifted(video(4), [0, 8, 0, 8]))
    assert steady["psnr_db"] == flicker["psnr_db"]
    assert (steady["temporal_mae"], flicker["temporal_mae"]) == (0, 8)


def test_views_are_scored_apart_and_the_cut_between_them_is_no_change():
    metrics, _ = measure(video(6), shifted(video(6), [2, 2, 2, 10, 12, 14]), views=2)
    assert (metrics["view_0.mae"], metrics["view_1.mae"]) == (2, 12)
    assert (metrics["view_0.temporal_mae"], metrics["view_1.temporal_mae"], metrics["temporal_mae"]) == (
        0,
        2,
        1,
    )
    assert (metrics["first_frame.mae"], metrics["middle_frame.mae"]) == (6, 7)


def test_a_summary_has_students_interval_and_the_worst_samples_own_index():
    values = {4: 30.0, 7: 21.0, 9: 35.0}
    summary = summarize("psnr_db", values)
    assert summary.ci95 == pytest.approx(stats.ttest_1samp(list(values.values()), 0).confidence_interval())
    assert (summary.min, summary.max, summary.worst_sample) == (21, 35, 7)
    assert [summarize(name, values).worst_sample for name in ("mae", "view_1.ssim", "lpips")] == [9, 7, 9]
    alone = summarize("mae", {0: 1.0})
    assert alone.ci95 is None and "2 samples" in alone.ci95_reason


@seeded
@given(st.lists(st.floats(0, 1), min_size=2, max_size=5))
def test_an_interval_stays_within_its_metrics_range(shares):
    for name, most in (("ssim", 1), ("view_1.mae", 255), ("worst_frame.psnr_db", 100), ("dinov2", 2)):
        low, high = summarize(name, {at: share * most for at, share in enumerate(shares)}).ci95
        assert (-1 if name == "ssim" else 0) <= low <= high <= most


def test_a_large_picture_is_measured_in_strips_to_the_same_figures(monkeypatch):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 1, 101, 20, 3), np.uint8)
    b = a // 2 + b // 2
    monkeypatch.setattr("trtcmp._core.metrics.pixels._STRIP_PIXELS", 1)
    metrics, _ = measure(a, b)
    assert metrics["ssim"] == pytest.approx(structural_similarity(a[0], b[0], channel_axis=-1))
    assert metrics["psnr_db"] == pytest.approx(peak_signal_noise_ratio(a, b))


def test_timing():
    actual = timing([*range(1, 21), 105])
    assert (actual.mean_ms, actual.median_ms, actual.p95_ms) == (15, 11, 20)
    for runs in ([], [math.nan], [-1]):
        with pytest.raises(StageError):
            timing(runs)


@pytest.mark.parametrize("paired", [False, True])
def test_the_speedups_interval_holds_the_truth_95_times_in_100(paired):
    rng, held = np.random.default_rng(0), 0
    for _ in range(2000):
        drift = rng.normal(1, 0.1, 8) if paired else 1
        low, high = speedup_interval(drift * rng.normal(30, 1, 8), drift * rng.normal(20, 1, 8), paired)
        held += low <= 1.5 <= high
    assert held / 2000 == pytest.approx(0.95, abs=0.015)
