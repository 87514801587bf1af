"""Which candidate is recommended. Every score and time here is made up."""

import math
import re
from statistics import mean, stdev

import pytest

from harness.reports import NO_GPU, make_report, on_gpu, reference, report_of, with_advice
from trtcmp._core.compiler.estimate import Estimate
from trtcmp._core.metrics.schema import Gate
from trtcmp._core.metrics.stats import ratios, summarize_samples
from trtcmp._leaves.report.files import summary_markdown
from trtcmp._leaves.report.terminal import print_summary

LOW, HIGH, LIKE_HIGH = [20, 30, 40, 50], [22, 33, 42, 53], [24, 30, 44, 51]
TIMED = on_gpu([1000, 1001, 999])
T_95_OF_4 = 3.1824  # Student's t for 4 samples


@pytest.fixture(scope="module")
def candidate(tmp_path_factory):
    passing = make_report(tmp_path_factory.mktemp("run"), count=4).candidates["fp8"]

    def make(psnrs_db, runs_ms=None, estimated=None, fails=False):
        samples = [
            sample.with_(metrics=psnr_db and {"psnr_db": psnr_db})
            for sample, psnr_db in zip(passing.samples, psnrs_db, strict=True)
        ]
        performance = on_gpu(runs_ms) if runs_ms else NO_GPU
        return passing.with_(
            samples=samples,
            metrics=summarize_samples(samples)[0],
            gates=(Gate(name="ruin", status="fail" if fails else "pass", detail="made up"),),
            performance=performance,
            ratios=ratios(TIMED, performance),
            estimate=estimated
            and Estimate(gpu="L40S", call_ms=2, low_ms=1, high_ms=4, speedup=estimated, basis="Made up."),
        )

    return make


def advice(require=(), **candidates):
    return with_advice(report_of(candidates), require).recommendation


def test_pairing_shows_a_lead_that_the_two_means_hide(candidate):
    report = with_advice(report_of({"low": candidate(LOW), "high": candidate(HIGH)}))
    (difference,) = report.differences
    gains = [high - low for high, low in zip(HIGH, LOW, strict=True)]
    half = T_95_OF_4 * stdev(gains) / math.sqrt(4)
    assert (difference.first, difference.second, difference.wins, difference.samples) == ("high", "low", 4, 4)
    assert difference.psnr_db.ci95 == pytest.approx((mean(gains) - half, mean(gains) + half), abs=1e-3)
    assert report.candidates["high"].metrics["psnr_db"].ci95[0] < mean(LOW)
    assert (report.recommendation.variant, report.recommendation.basis) == ("high", "quality")
    assert (
        f"high leads low by 2.50 dB of PSNR (95% interval {2.5 - half:.2f} to" in report.recommendation.reason
    )


def test_only_samples_that_both_have_are_paired(candidate):
    scores = {"a": [20, 30, None, None], "b": [None, 34, 90, None], "c": [None, None, None, 10]}
    (difference,) = with_advice(report_of({name: candidate(db) for name, db in scores.items()})).differences
    assert (difference.first, difference.samples, difference.psnr_db.mean) == ("b", 1, 4)
    assert not difference.is_clear


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        ({"runs_ms": [500, 501, 499]}, {"runs_ms": [800, 801, 799]}, ("low", "measured speed")),
        ({"runs_ms": [300, 700, 500]}, {"runs_ms": [350, 750, 550]}, ("high", "quality")),  # within noise
        ({"runs_ms": [500, 500, 500]}, {"runs_ms": [502, 502, 502]}, ("high", "quality")),  # too small a lead
        ({"runs_ms": [500]}, {"runs_ms": [800]}, ("high", "quality")),  # no interval
        ({"estimated": 1.6}, {"estimated": 1.2}, ("low", "estimated speed")),
        ({"estimated": 1.25}, {"estimated": 1.2}, ("high", "quality")),
        ({"estimated": 1.6}, {}, ("high", "quality")),
        (
            {"runs_ms": [800, 801], "estimated": 9},
            {"runs_ms": [500, 501], "estimated": 1},
            ("high", "measured speed"),
        ),
        ({}, {"estimated": 9, "fails": True}, ("low", "only pass")),
        ({"fails": True}, {"fails": True}, (None, "no pass")),
    ],
)
def test_speed_decides_and_then_quality(candidate, low, high, expected):
    recommendation = advice(low=candidate(LOW, **low), high=candidate(HIGH, **high))
    assert (recommendation.variant, recommendation.basis, recommendation.ties) == (*expected, ())


def test_a_tie_is_called_one_and_leaves_out_the_slow_and_the_worse(candidate):
    recommendation = advice(
        a=candidate(LIKE_HIGH, estimated=1.5),
        b=candidate(HIGH, estimated=1.5),
        worse=candidate(LOW, estimated=1.52),
        slow=candidate([60] * 4, estimated=1),
    )
    assert (recommendation.variant, recommendation.ties, recommendation.basis) == ("b", ("a",), "tie")
    assert "cannot tell b and a apart" in recommendation.reason


def test_the_reason_gives_the_cost_in_quality_and_warns_of_no_gain(candidate):
    reason = advice(low=candidate(LOW, estimated=0.9), high=candidate(HIGH, estimated=0.6)).reason
    for words in ("estimated, not measured", "high leads low by 2.50 dB", "little or no gain"):
        assert words in reason


def test_nothing_is_recommended_on_a_wrong_reference_or_an_estimate_of_what_is_required(candidate):
    fast = candidate(HIGH, estimated=2)
    assert advice(fast=fast).variant == "fast" and advice(("latency",), fast=fast).variant is None
    recommendation = with_advice(report_of({"fast": fast}, reference=reference(error=1))).recommendation
    assert recommendation.variant is None and "does not match PyTorch" in recommendation.reason


def test_the_terminal_and_the_markdown_give_it_with_a_labelled_estimate(candidate, capsys):
    report = with_advice(report_of({"a": candidate(LOW, estimated=1.6), "b": candidate(HIGH, estimated=1.2)}))
    print_summary(report)
    for text in (capsys.readouterr().out, re.sub(r"[*|\\]", "", summary_markdown(report))):
        text = " ".join(text.split())
        assert f"Use a. {report.recommendation.reason}" in text and "b over a +2.50" in text
        assert "estimated call estimated speed-up" in text and "a 1.00 to 4.00 ms 1.60x" in text
