import math

import numpy as np
import pytest

from harness.reports import NO_GPU, judge, noisy, on_gpu, picture, reference, save
from trtcmp._compare.gates import golden_call_gate, parse_require, thresholds, verdict
from trtcmp._compare.scoring import Scoring, check_scoring
from trtcmp._config.sampling import Sampling
from trtcmp._core.metrics.schema import GoldenCallCheck
from trtcmp._util.errors import InputError

PICTURES = [picture(seed) for seed in range(3)]
BLACK = np.zeros((32, 32, 3))
CLIP = np.stack([picture(seed) for seed in range(8)])


@pytest.fixture
def references(tmp_path):
    return save(tmp_path, "reference", PICTURES)


def gates(candidate):
    return {gate.name: gate for gate in candidate.gates}


def failed(candidate):
    return [gate.name for gate in candidate.gates if gate.status == "fail"]


@pytest.mark.parametrize(
    ("name", "limits"),
    [("recommended", (20, 12, 0.98, 0.2)), ("GOOD", (25, 6, 0.98, 0.2)), (" Strict", (30, 3, 0.995, 0.08))],
)
def test_named_gates(name, limits):
    actual = thresholds(name, min_psnr=None)
    assert (actual.min_psnr, actual.max_mae, actual.min_cosine, actual.max_relative_l2) == limits
    assert (actual.max_latency_ratio, actual.max_memory_ratio, actual.min_worst_psnr) == (1.1, 1, None)


@pytest.mark.parametrize(
    ("gate", "limits", "name"),
    [
        ("strict", {"max_mae": 99}, "custom (--max-mae 99)"),
        ("Good", {"min_psnr": 24.5, "min_cosine": 0.99}, "custom (--min-psnr 24.5)"),
        ("auto", {"max_latency_ratio": 2}, "custom (--max-latency-ratio 2)"),
        ("strict", {"max_mae": 3, "min_psnr": 40, "min_ssim": 0}, "strict"),
        ("auto", {"min_psnr": 1}, "auto"),
    ],
)
def test_only_a_gate_that_was_not_loosened_keeps_its_name(gate, limits, name):
    assert thresholds(gate, **limits).name == name


def test_a_limit_on_a_metric_that_cannot_be_had_fails(tmp_path):
    tiny = save(tmp_path, "reference", [picture(side=2)])
    assert failed(judge(tmp_path, tiny, tiny, "none", min_ssim=0.5)) == ["ssim"]


def test_mistaken_options_are_refused():
    with pytest.raises(InputError, match="Did you mean 'strict'"):
        thresholds("strikt")
    for override in ({"min_psnr": math.nan}, {"min_psnr": 101}, {"max_mae": -1}, {"min_cosine": 98}):
        with pytest.raises(InputError, match=next(iter(override))):
            thresholds("good", **override)
    with pytest.raises(InputError, match="Did you mean 'latency'"):
        parse_require("plan,latancy")
    with pytest.raises(InputError, match=r"--views 2 .* 9 frames"):
        check_scoring(Scoring(views=2), Sampling(num_frames=9))
    assert parse_require(["Plan, memory", "plan"]) == ("plan", "memory")
    assert parse_require(None) == parse_require("") == ()


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, []),
        ({"max_mae": 0}, ["mae"]),
        ({"min_psnr": 45}, ["psnr_db"]),
        ({"min_cosine": 1}, ["cosine_similarity"]),
        ({"max_relative_l2": 0.001}, ["relative_l2"]),
        ({"min_ssim": 0.99}, ["ssim"]),
        ({"min_psnr": 30, "min_worst_psnr": 30}, ["worst_psnr_db"]),
    ],
)
def test_each_override_gates_its_own_figure(tmp_path, references, limits, expected):
    outputs = save(tmp_path, "fp8", map(noisy, PICTURES, (1, 30, 1)))
    candidate = judge(tmp_path, references, outputs[::-1], "none", **limits)
    assert failed(candidate) == expected
    assert len(candidate.gates) == 1 + len(limits)
    assert candidate.metrics["psnr_db"].worst_sample == 1


def test_a_figure_at_its_limit_passes(tmp_path, references):
    assert not failed(judge(tmp_path, references, references, min_psnr=100, max_mae=0, min_cosine=1))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan", "NaN at step 3"),
        ("absent", "the output is missing"),
        ("no file", "the output is missing"),
        ("deleted", "does not exist"),
        ("blank", "the output is blank"),
        ("both blank", "both outputs are blank"),
        ("size", "is 32x16, but the reference is 32x32"),
        ("seed", "another seed"),
        ("reference nan", "the reference failed: NaN"),
        ("reference absent", "the reference's output is missing"),
    ],
)
def test_faults_fail_with_thresholds_off(tmp_path, references, fault, cause):
    first = {"blank": BLACK + np.array([1, 0.5, 0]), "both blank": BLACK, "size": PICTURES[0][:16]}
    outputs = save(tmp_path, "fp8", [first.get(fault, PICTURES[0]), *PICTURES[1:]])
    changes = {"nan": {"failure": "NaN at step 3"}, "no file": {"file": None}, "seed": {"seed": 9}}
    outputs[0] = outputs[0].with_(**changes.get(fault, {}))
    match fault:
        case "absent":
            del outputs[0]
        case "deleted":
            (tmp_path / outputs[0].file).unlink()
        case "both blank":
            save(tmp_path, "reference", [BLACK])
        case "reference nan":
            references[0] = references[0].with_(failure="NaN", file=None)
        case "reference absent":
            del references[0]
    candidate = judge(tmp_path, references, outputs, "none")
    assert [sample.metrics is None for sample in candidate.samples] == [True, False, False]
    outcome, reason = verdict(reference(), {"fp8": candidate}, "onnx", ())
    assert outcome == "fail" and cause in reason


def test_blanked_outputs_are_named_and_left_out(tmp_path, references):
    outputs = save(tmp_path, "fp8", [BLACK, *PICTURES[1:]])
    outputs[0], references[2] = outputs[0].with_(blanked=True), references[2].with_(blanked=True, file=None)
    candidate = judge(tmp_path, references, outputs)
    assert not failed(candidate) and candidate.metrics["mae"].max == 0
    assert "2 not comparable, blanked by the safety checker (samples 0, 2)" in candidate.gates[0].detail

    outputs[1] = outputs[1].with_(blanked=True)
    nothing = judge(tmp_path, references, outputs)
    assert failed(nothing) == ["outputs"] and gates(nothing)["psnr_db"].status == "not measured"
    assert nothing.metrics["psnr_db"] is None and nothing.metrics_reason


def test_a_lost_frame_fails_but_a_shared_fade_does_not(tmp_path):
    faded = np.concatenate([CLIP[:7], BLACK[None]])
    intact, fade = save(tmp_path, "a", [CLIP]), save(tmp_path, "b", [faded])
    assert judge(tmp_path, intact, fade, "none").samples[0].failure == "frame 7 of the output is blank"
    assert not failed(judge(tmp_path, fade, fade))


def test_one_broken_view_fails_though_the_mean_passes(tmp_path):
    references = save(tmp_path, "reference", [CLIP])
    outputs = save(tmp_path, "fp8", [np.concatenate([CLIP[:6], noisy(CLIP[6:], 8)])])  # 30 dB; 36 in all
    assert not failed(judge(tmp_path, references, outputs, min_psnr=33))
    candidate = judge(tmp_path, references, outputs, views=4, min_psnr=33)
    assert failed(candidate) == ["worst_view_psnr_db"]
    assert "view 3" in gates(candidate)["worst_view_psnr_db"].detail


def test_latency_and_memory_are_gated_as_ratios(tmp_path, references):
    slow = judge(
        tmp_path, references, references, before=on_gpu([100, 100], 1000), after=on_gpu([111, 111], 500)
    )
    assert failed(slow) == ["latency"]
    assert (slow.ratios.latency, slow.ratios.speedup, slow.ratios.plan_size) == (1.11, 100 / 111, 0.5)
    large = judge(
        tmp_path, references, references, before=on_gpu([100], 100_000), after=on_gpu([109], 100_001)
    )
    assert failed(large) == ["memory"] and large.ratios.speedup_ci95 is None
    assert "1.00001, but must be at most 1" in gates(large)["memory"].detail


def test_taking_turns_cancels_drift(tmp_path, references):
    def width(alternated):
        before, after = (on_gpu(runs, alternated=alternated) for runs in ([100, 151, 200], [50, 75, 101]))
        low, high = judge(tmp_path, references, references, before=before, after=after).ratios.speedup_ci95
        return high - low

    assert width(True) < 0.2 < 2 < width(False)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (NO_GPU, NO_GPU, "no GPU was found"),
        (on_gpu([9], gpu=None), on_gpu([1], gpu=None), "did not run on a GPU"),
        (on_gpu([9], gpu="A"), on_gpu([1], gpu="B"), "ran on A and the candidate on B"),
    ],
)
def test_what_no_gpu_measured_never_passes(tmp_path, references, before, after, cause):
    candidate = judge(tmp_path, references, references, before=before, after=after)
    for name in ("latency", "memory"):
        assert gates(candidate)[name].status == "not measured" and cause in gates(candidate)[name].detail
    outcome, reason = verdict(reference(before), {"fp8": candidate}, "onnx", ())
    assert outcome == "pass" and "Not measured: latency, memory" in reason
    ungated = {"fp8": judge(tmp_path, references, references, "none", before=before, after=after)}
    for item in ("plan", "latency", "memory"):
        outcome, reason = verdict(reference(before), ungated, "onnx", (item,))
        assert outcome == "fail" and item in reason


def test_requirements_that_were_measured_pass(tmp_path, references):
    candidates = {"fp8": judge(tmp_path, references, references, before=on_gpu([2]), after=on_gpu([1]))}
    assert verdict(reference(on_gpu([2])), candidates, "plan", ("plan", "latency", "memory"))[0] == "pass"


def test_a_streamed_plan_passes_though_memory_is_required_and_says_so(tmp_path, references):
    before = on_gpu([2], streamed_bytes=1)
    candidate = judge(tmp_path, references, references, before=before, after=on_gpu([1]))
    outcome, reason = verdict(reference(before), {"fp8": candidate}, "plan", ("plan", "latency", "memory"))
    assert outcome == "pass" and reason.endswith("Not measured: memory.")
    assert gates(candidate)["memory"].detail.startswith("memory was not compared")


def test_a_variant_that_was_not_scored_fails_the_run(tmp_path, references):
    outcome, reason = verdict(
        reference(), {"int8": judge(tmp_path, references, references)}, "onnx", (), ["fp8"]
    )
    assert outcome == "fail" and reason.startswith("fp8 was not scored")


def test_a_wrong_reference_cannot_vouch_for_a_candidate(tmp_path, references):
    candidates = {"fp8": judge(tmp_path, references, references)}
    for wrong in (reference(error=0.5), reference(error=None), reference(error=0.5).with_(gates=())):
        outcome, reason = verdict(wrong, candidates, "onnx", ())
        assert outcome == "fail" and reason.startswith("reference: unet")
    assert verdict(reference(), {}, "onnx", ())[0] == "fail"


def test_each_control_has_its_own_tolerance_and_none_is_no_pass():
    loose = GoldenCallCheck(component="unet", call=0, relative_l2=0.02, tolerance=0.05)
    tight = GoldenCallCheck(component="vae_decoder", call=1, relative_l2=0.001, tolerance=0.0001)
    assert [golden_call_gate(calls).status for calls in ([loose], [loose, tight], [])] == [
        "pass",
        "fail",
        "not measured",
    ]
