"""Whole commands on real CUDA, with PyTorch computing in place of TensorRT's plans."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trtcmp
from harness.building import build, stages_in_process
from miniatures import unets
from miniatures.families import MINIATURES
from miniatures.video_transformers import stand_in_guardrail
from tests.support.pytorch_plans import pytorch_plans
from tests.support.stock import PROMPT, reference_image, same, stock_image
from trtcmp._bundle.bundle import open_bundle

pytestmark = pytest.mark.gpu

QUICK = {"samples": 2, "warmup_runs": 1, "measure_runs": 2, "gate": "none"}


@pytest.mark.parametrize("family", MINIATURES)
def test_a_family_is_calibrated_on_the_gpu_and_judged_from_its_onnx(family, saved, tmp_path):
    make, sampling = MINIATURES[family]
    with stand_in_guardrail(), pytorch_plans(saved(make)):
        bundle = build(saved(make), tmp_path / "bundle", **sampling)
        report = trtcmp.compare(bundle, tmp_path / "run", samples=1, runtime="onnxruntime", noise_floor=True)
    assert report.reference.noise_floor["psnr_db"].min > 45
    for name, candidate in report.candidates.items():
        variant = open_bundle(bundle).manifest.variants[name]
        assert variant.calibration.device == torch.cuda.get_device_name()
        assert all(part.corrections for part in variant.components.values())
        assert 25 < candidate.metrics["psnr_db"].mean < 100
    assert list(report.candidates) == ["fp8", "int8"]


@pytest.mark.parametrize("family", ["DDPM", "SDXL", "SD3", "FLUX.1", "PixArt", "Wan 2.2 A14B"])
def test_a_comparison_captures_times_and_measures_memory(family, saved, tmp_path):
    (make, sampling), loop = MINIATURES[family], "pipeline" if family in ("SD3", "Wan 2.2 A14B") else "fused"
    with pytorch_plans(saved(make)):
        bundle = build(saved(make), tmp_path / "bundle", precision="int8", recipe="stock", **sampling)
        report = trtcmp.compare(bundle, tmp_path / "run", noise_floor=True, loop=loop, **QUICK)
    assert report.reference.loop == loop
    assert report.reference.noise_floor["psnr_db"].min > 45
    int8 = report.candidates["int8"]
    assert int8.metrics["psnr_db"].min > 60 and int8.ratios.speedup_ci95
    performance = int8.performance
    assert performance.alternated and performance.peak_device_bytes > performance.engine_memory_bytes > 0
    parts = sum(performance.stages[name].mean_ms for name in ("text_encoding", "loop", "decoding"))
    assert parts == pytest.approx(performance.stages["total"].mean_ms, rel=0.01)


@pytest.mark.parametrize("recipe", ["max", "mse", "percentile", "smoothquant"])
def test_the_gpu_finds_the_scales_that_the_host_does(recipe, saved, tmp_path):
    options, scales = {"precision": "int8", "recipe": recipe}, []
    with pytorch_plans(saved(unets.sd21)):
        for model in (saved(unets.sd21), unets.sd21()):  # an object stays where it is
            bundle = build(model, tmp_path / str(len(scales)), **options)
            scales.append(load_file(bundle / "int8/unet.scales.safetensors"))
    on_gpu, on_host = scales
    assert on_gpu.keys() == on_host.keys()
    assert (
        np.median([float((on_gpu[key] / on_host[key] - 1).abs().max()) for key in on_host if "input" in key])
        < 0.02
    )


def test_offload_changes_no_picture(saved, tmp_path):
    with pytorch_plans(saved(unets.sdxl)):
        bundle = build(saved(unets.sdxl), tmp_path / "bundle", precision="int8", offload=True)
        offloaded = reference_image(bundle, tmp_path / "offloaded", offload=True)
        assert same(offloaded, reference_image(bundle, tmp_path / "run"))
    assert same(offloaded, stock_image(unets.sdxl()))


def test_a_loaded_pipeline_replays_its_loop_for_each_seed(saved, tmp_path):
    with pytorch_plans(saved(unets.sd15)):
        pipeline = trtcmp.load(build(saved(unets.sd15), tmp_path / "bundle", precision="int8"), loop="fused")
        for seed in range(3):
            actual = stock_image(pipeline, seed, prompt=f"{PROMPT} {seed}")
            assert same(actual, stock_image(unets.sd15(), seed, prompt=f"{PROMPT} {seed}"))
            assert pipeline.trtcmp.loop_reason is None
        pipeline.trtcmp.close()


def test_layers_are_ranked_on_the_gpu(saved, tmp_path, monkeypatch):
    from tests.tune.test_tune import PLANTED, RECIPE, planted

    monkeypatch.setattr("trtcmp._leaves.ranking.savings._profiled_ms", lambda *_: {})
    with pytorch_plans(saved(planted)), stages_in_process(real_plans=False):
        bundle = build(saved(planted), tmp_path / "bundle", precision="int8", recipe=RECIPE, scheduler="ddim")
        tuning = trtcmp.tune(bundle, "int8", min_quantized=0.25, confirm_samples=2, out=tmp_path / "out")
    assert {name for group in tuning.ranking[:2] for name in group.layers} == PLANTED
