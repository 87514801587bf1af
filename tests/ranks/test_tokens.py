"""Context parallelism on real processes, against the unsplit reference."""

import math

import pytest

from harness.building import build
from miniatures import split_models
from tests.support import on_ranks
from trtcmp._bundle.bundle import open_bundle

pytestmark = pytest.mark.slow

GUIDED = {"guidance_scale": 3.0, "negative_prompt": "blur"}
TEXT = "max_sequence_length"
# Image tokens + text tokens. Qwen-Image's text is as long as its prompt: see PROMPTS.
CASES = {
    "flux-16+8": (split_models.flux, {"height": 16, "width": 16, "pipeline_args": {TEXT: 8}}),
    "flux-15+5": (split_models.flux, {"height": 12, "width": 20, "pipeline_args": {TEXT: 5}}),
    "qwen-16": (split_models.qwen_image, {"height": 16, "width": 16, "pipeline_args": {TEXT: 8}}),
    "qwen-15": (split_models.qwen_image, {"height": 12, "width": 20, "batch_size": 2} | GUIDED),
    "wan-12": (split_models.wan, {"height": 32, "width": 32, "num_frames": 5}),
    "wan-9": (split_models.wan, {"height": 16, "width": 48, "num_frames": 5}),
}
PROMPTS = ["a fox", "a cart", "a ferry", "a kettle"]  # a letter is a token, so every remainder of 4
IN_FP8 = ("flux-15+5", "qwen-15", "wan-9")


@pytest.fixture(scope="module", params=[2, 4])
def judged(request, built, saved, tmp_path_factory):
    ranks, folder, wanted = request.param, tmp_path_factory.mktemp("ranks"), {}
    for name, (make, sampling) in CASES.items():
        bundle, options = folder / name, {"dtype": "fp32", "calibration_size": 2} | sampling
        build(saved(make), bundle, precision="none", context_parallel=ranks, **options)
        if name in IN_FP8:
            build(saved(make), bundle, precision="fp8", name="whole", **options)
            build(saved(make), bundle, precision="fp8", context_parallel=ranks, **options)
        wanted[name] = "compare", {"bundle": bundle, "out": folder / f"{name}.run", "prompt": PROMPTS}
    planted = {"out": folder / "planted", "candidate": "split", "plant": ["swapped_blocks"]}
    wanted["planted"] = "compare", wanted["flux-15+5"][1] | planted
    layers = {"out": folder / "layers", "candidate": "whole,fp8", "samples": 1, "layers": True}
    wanted["layers"] = "compare", wanted["flux-15+5"][1] | layers
    wanted["again"] = wanted["wan-12"]
    if ranks == 4:  # two teams of two
        options = {"dtype": "fp32", "precision": "none", "context_parallel": 2} | CASES["wan-9"][1]
        bundle = build(saved(split_models.wan), folder / "both", **options)
        wanted["both"] = (
            "compare",
            {"bundle": bundle, "out": folder / "both.run", "samples": 2, "cfg_parallel": True},
        )
        wanted["too many"] = "compare", wanted["both"][1] | {"cfg_parallel": False}
    else:
        bundle, out = folder / "wan-9", folder / "skip"
        counts = {"fit_samples": 2, "search_samples": 2, "confirm_samples": 2, "num_inference_steps": 8}
        wanted["tune"] = (
            "tune",
            {"bundle": bundle, "variant": "split", "computed_steps": 5, "out": out} | counts,
        )
        options = {"candidate": "split-5calls", "samples": 2, "num_inference_steps": 8}
        wanted["skipping"] = "compare", {"bundle": bundle, "out": folder / "skip.run"} | options
    return ranks, folder, on_ranks.calls(ranks, folder, wanted)


def psnr(judged, case, variant):
    return judged[2][case][0]["candidates"][variant]["metrics"]["psnr_db"]


@pytest.mark.parametrize("case", CASES)
def test_the_split_reference_is_the_whole_one(judged, case):
    assert psnr(judged, case, "split")["min"] >= 60


def test_a_wrong_exchange_is_seen(judged):
    assert psnr(judged, "planted", "split")["max"] < 50


@pytest.mark.parametrize("case", IN_FP8)
def test_split_fp8_is_as_close_as_whole_fp8(judged, case):
    low, high = psnr(judged, case, "whole")["ci95"]
    assert low <= psnr(judged, case, "fp8")["mean"] <= high < 100


def test_a_split_variants_layers_have_the_errors_of_the_unsharded_one(judged):
    report = judged[2]["layers"][0]
    unsharded, split = (report["candidates"][name] for name in ("whole", "fp8"))
    expected, actual = ({row["name"]: row for row in variant["layers"]} for variant in (unsharded, split))
    linear = [name for name, row in expected.items() if row["precision"] == "fp8" and ".to_" in name]
    assert linear and all(
        actual[name]["own_relative_l2"] == pytest.approx(expected[name]["own_relative_l2"], rel=0.25)
        for name in linear
    )
    assert [row["step"] for row in split["drift"]] == [1, 2, 3] and split["drift"][-1]["latent_drift"] > 0
    assert any(note.startswith("fp8: a rank holds only its share") for note in report["notes"])


def test_every_rank_gets_the_report(judged):
    first, *others = judged[2]["wan-12"]
    assert first["verdict"] == "pass" and others == [first] * (judged[0] - 1)
    assert first["commands"][0].startswith(f"torchrun --nproc-per-node {judged[0]} -m trtcmp compare ")


@pytest.mark.parametrize("case", ["wan-12", "again"])
def test_the_report_counts_ranks_bytes_and_memory(judged, case):
    ranks, folder, outcomes = judged
    report = outcomes[case][0]
    split = report["candidates"]["split"]["ranks"]
    config = split_models.wan().transformer.config
    # Each self-attention exchanges four tensors, of which a rank keeps one block. The output is gathered.
    tokens, width, patch = 12, 4 * config.attention_head_dim, config.out_channels * 8 * 8
    values = (4 * config.num_layers * tokens * width // ranks + tokens * patch) * (ranks - 1)
    inputs = (
        open_bundle(folder / "wan-12")
        .manifest.variants["reference"]
        .components["transformer"]
        .signature.inputs
    )
    values += sum(math.prod(spec.shape) for spec in inputs) * (ranks - 1)
    assert (split["count"], split["context_parallel"], split["cfg_parallel"]) == (ranks, ranks, False)
    assert split["exchanged_bytes_per_step"] == 2 * 4 * values  # two calls, in FP32
    assert len(split["memory"]) == ranks
    assert all(
        of_rank["peak_host_bytes"] > 2**26 and of_rank["peak_device_bytes"] is None
        for of_rank in split["memory"]
    )
    assert report["reference"]["ranks"] is None


def test_it_composes_with_guidance_and_with_skipped_steps(judged):
    ranks, _, outcomes = judged
    if ranks == 4:
        split = outcomes["both"][0]["candidates"]["split"]
        assert split["metrics"]["psnr_db"]["min"] >= 60
        assert (split["ranks"]["count"], split["ranks"]["context_parallel"], split["engine_calls"]) == (
            4,
            2,
            6,
        )
        assert all(
            "split runs on 2 ranks, and torchrun started 4" in of_rank for of_rank in outcomes["too many"]
        )
    else:
        split = outcomes["skipping"][0]["candidates"]["split-5calls"]
        assert (split["engine_calls"], split["ranks"]["count"]) == (10, 2)
        assert split["control"]["beaten"]
