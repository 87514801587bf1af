"""The speed benchmark runs and reports truthfully. Nothing here judges a time."""

import pytest
import torch

from benchmarks import speed
from benchmarks.full_size_sdxl import make_pipeline
from harness.building import build
from miniatures import unets
from tests.support.fusing import runners
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._util.hardware import find_gpu

QUICK = ["--compile-mode", "none", "--warmup-runs", "1", "--measure-runs", "2"]


def table(text):
    return {row[0]: row[1:] for line in text.splitlines() if (row := line.strip("| ").split(" | "))[1:]}


def test_the_random_sdxl_has_the_real_ones_parameters():
    with torch.device("meta"):
        pipeline = make_pipeline()
    models = [pipeline.unet, pipeline.vae, pipeline.text_encoder, pipeline.text_encoder_2]
    assert [model.num_parameters() for model in models] == [
        2_567_463_684,
        83_653_863,
        123_060_480,
        694_659_840,
    ]
    assert {model.dtype for model in models} == {torch.float16}
    assert torch.get_default_dtype() == pipeline.scheduler.sigmas.dtype == torch.float32


def test_without_a_gpu_it_names_the_rows_that_did_not_run(built, capsys, monkeypatch):
    bundle = built(unets.sd21, precision="fp8", recipe="stock", target="sm89")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    speed.main([str(bundle), *QUICK])
    text = capsys.readouterr().out
    rows = table(text)
    assert rows["PyTorch, fused loop"][3] == "100.0"
    assert rows["fp8, ONNX Runtime, fused loop"][3] == rows["fp8, ONNX Runtime, pipeline loop"][3] != "100.0"
    assert "on a CPU" in text and (text.count("(needs an NVIDIA GPU)"), text.count("| not measured |")) == (
        7,
        6,
    )


def test_the_pytorch_rows_need_no_bundle(saved, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    speed.main([str(saved(unets.sd21)), "--pytorch-only", "--num-inference-steps", "3", *QUICK])
    rows = table(capsys.readouterr().out.partition("| Target")[0])
    assert float(rows["PyTorch, fused loop"][3]) > 50 and not list(tmp_path.iterdir())
    if find_gpu():
        assert rows["PyTorch, fused loop"][4::2] == ["1", "0"] and rows["PyTorch, per-call graph"][4] == "3"


def test_the_profile_holds_the_loop_and_nothing_else():
    fused, _ = runners(unets.sd21(), Sampling(num_inference_steps=3))
    batch = [Sample(0, 0, "a")]
    fused.generate(batch)
    names = speed.profile_loop(fused.pipeline, lambda: fused.generate(batch))
    assert names.count("aten::amax") == 3 and not {"aten::embedding", "aten::conv2d"} & set(names)


def test_launches_and_waits_are_counted():
    names = [
        "cudaStreamSynchronize",
        "aten::add",
        "cudaGraphLaunch",
        "cudaDeviceSynchronize",
        "cuGraphLaunch",
    ]
    assert speed.count_calls(names) == (2, 2, 1)
    assert speed.count_calls(names[:2]) == (0, 1, None)


@pytest.mark.gpu(tensorrt=True)
def test_on_a_gpu_the_profiler_sees_one_launch_and_no_wait_after_it(saved, tmp_path, capsys):
    bundle = build(saved(unets.sd21), tmp_path / "bundle", real_plans=True, precision="int8")
    speed.main([str(bundle), *QUICK])
    rows = table(capsys.readouterr().out.partition("| Target")[0])
    assert rows["int8, fused loop"][4::2] == ["1", "0"]
    assert rows["int8, per-call graph"][4] == "3" and rows["int8, TrtRunner"][4] == "0"
