"""A failure at any stage of a call leaves a 16-bit pipeline as it was, as it would be on a GPU."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import trtcmp
from harness.building import build
from harness.calling import image
from miniatures import image_transformers, unets
from miniatures.adapters import random_lora
from tests.support.deploying import gpu_for
from tests.support.stock import PROMPT, saved_image, stock_image
from trtcmp._compare import timing
from trtcmp._config.commands import ServeConfig
from trtcmp._config.sampling import Sample
from trtcmp._leaves.deployment.choices import serving_config
from trtcmp._leaves.lora_swap import EngineWeights
from trtcmp._leaves.server.queue import SampleRequest
from trtcmp._leaves.server.requests import Settings
from trtcmp._leaves.server.worker import BatchWorker
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._runtime.runner import open_runner

pytestmark = pytest.mark.slow

STAGES = {
    "encoding": lambda pipeline: (pipeline.text_encoder_2, "forward"),
    "denoising": lambda pipeline: (OnnxEngine, "run"),
    "stepping": lambda pipeline: (type(pipeline.scheduler), "step"),
    "widening the VAE": lambda pipeline: (pipeline.vae.decoder, "_apply"),  # its encoder is FP32 by then
    "decoding": lambda pipeline: (pipeline.vae.decoder, "forward"),
}


def failing(owner, method, *, at=(1,)):
    """The calls of these numbers run out of memory."""
    original, calls = getattr(owner, method), []

    def call(*args, **kwargs):
        calls.append(None)
        if len(calls) in at:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*args, **kwargs)

    return mock.patch.object(owner, method, call)


@pytest.fixture(scope="module")
def sdxl(built):
    return built(unets.sdxl, precision="fp8", recipe="stock", target="sm89")


@pytest.mark.parametrize("stage", STAGES)
def test_a_loaded_pipeline(sdxl, stage):
    pipeline = trtcmp.load(sdxl, model=unets.sdxl().to(torch.float16))
    before = image(pipeline, PROMPT)
    with failing(*STAGES[stage](pipeline)), pytest.raises(torch.OutOfMemoryError):
        image(pipeline, PROMPT)
    assert {weight.dtype for weight in pipeline.vae.parameters()} == {torch.float16}
    assert np.array_equal(image(pipeline, PROMPT), before)


@pytest.mark.parametrize("stage", STAGES)
def test_a_server(sdxl, stage):
    pipeline = unets.sdxl().to(torch.float16)
    spec = serving_config(ServeConfig.read(bundle=sdxl, model=pipeline))
    prompts = (PROMPT, "one whose embedding is not cached", PROMPT)
    requests = [SampleRequest(Settings(spec.sampling, None, False), Sample(0, 0, text)) for text in prompts]
    with open_runner(spec, pipeline) as runner:
        worker = BatchWorker(runner, spec, Sample(0, 0, PROMPT))
        worker.answer(requests[:1])
        with failing(*STAGES[stage](pipeline), at=(1, 2)):  # the worker's own check runs out too
            worker.answer(requests[1:2])
        worker.answer(requests[2:])
    before, failed, after = (request.pixels for request in requests)
    assert failed.exception().status == 500 and not worker.broken
    assert np.array_equal(after.result(), before.result())


def test_compares_second_try_at_timing(sdxl, tmp_path, capsys):
    time_stages, failures = timing.time_stages, [1]

    def failing_once(pipeline, make_batch):
        assert pipeline.vae.dtype == torch.float16
        with failing(pipeline.vae.decoder, "forward", at=[failures.pop()] if failures else []):
            return time_stages(pipeline, make_batch)

    with gpu_for(sdxl), mock.patch.object(timing, "time_stages", failing_once):
        report = trtcmp.compare(sdxl, tmp_path, samples=1, warmup_runs=1, measure_runs=1, gate="none")
    assert "Timing one variant at a time" in capsys.readouterr().err
    assert report.candidates["fp8"].performance.latency


@pytest.mark.parametrize(
    ("make", "dtype", "size"),
    [(unets.sdxl, torch.float16, {}), (image_transformers.flux, torch.bfloat16, image_transformers.SIZE)],
)
def test_a_16_bit_pipeline_is_built_judged_and_run(make, dtype, size, tmp_path):
    pipeline = make().to(dtype)
    bundle = build(pipeline, tmp_path / "bundle", precision="fp8", **size)
    assert trtcmp.compare(bundle, tmp_path / "run", model=pipeline, prompt=PROMPT).verdict == "pass"
    trtcmp.generate(bundle, tmp_path / "out", model=pipeline, prompt=PROMPT)
    assert np.array_equal(saved_image(tmp_path, side="out"), saved_image(tmp_path / "run", side="fp8"))
    assert np.abs(saved_image(tmp_path / "run") - stock_image(pipeline, **size)).mean() < 2
    assert {weight.dtype for weight in pipeline.vae.parameters()} == {dtype}


@pytest.fixture(scope="module")
def swappable(built):
    return built(unets.sd15, swap_lora=True, scheduler="pndm", precision="fp8,int8", recipe="dynamic")


@pytest.fixture(scope="module")
def lora():
    return random_lora(unets.sd15(), ["text_encoder", "unet"])


def test_a_rebuild_changes_nothing_in_a_running_process(swappable, lora, saved, tmp_path):
    bundle = shutil.copytree(swappable, tmp_path / "bundle")
    running, untouched = trtcmp.load(bundle), trtcmp.load(swappable)
    before = image(running, PROMPT)
    build(saved(unets.sd15), bundle, precision="fp8", recipe="stock", dtype="bf16", calibration_seed=5000)
    for pipeline in (running, untouched):
        pipeline.load_lora_weights(dict(lora))
    assert np.array_equal(image(running, PROMPT), image(untouched, PROMPT))
    running.unload_lora_weights()
    assert np.array_equal(image(running, PROMPT), before)


@pytest.mark.parametrize("undoing_fails", [False, True])
def test_a_swap_that_stops_halfway_reaches_no_image(swappable, lora, undoing_fails):
    pipeline = trtcmp.load(swappable)
    before = image(pipeline, PROMPT)
    with (
        failing(EngineWeights, "write", at=[5]),
        failing(EngineWeights, "restore", at=[1] * undoing_fails),
        pytest.raises(torch.OutOfMemoryError),
    ):
        pipeline.load_lora_weights(dict(lora))
    assert pipeline.get_active_adapters() == []
    assert np.array_equal(image(pipeline, PROMPT), before)
