"""--cfg-parallel on two real processes."""

import shutil

import numpy as np
import pytest
from PIL import Image

import trtcmp
from harness import torchrun
from harness.building import build
from harness.serving import serving
from miniatures import image_transformers as images
from miniatures import unets
from miniatures import video_transformers as videos
from miniatures.adapters import random_lora
from tests.support import on_ranks
from tests.support.stock import picture
from tests.tasks.test_images import controlnet

pytestmark = pytest.mark.slow

PLAIN = {"precision": "none", "dtype": "fp32", "calibration_size": 1}
TRUE_CFG = {"negative_prompt": "blur", "pipeline_args": {"true_cfg_scale": 4}}
CASES = {
    "batched": (unets.sdxl, {"cfg_parallel": True, "batch_size": 2}),
    "in a range": (unets.sd15, {"batch_size": 2, "batch_range": (1, 2)}),
    "two calls": (images.flux, images.SIZE | TRUE_CFG),
    "two lengths": (images.qwen_image, images.SIZE | {"guidance_scale": 3.0, "negative_prompt": "blur"}),
    "two denoisers": (videos.wan22, {"height": 16, "width": 16, "num_frames": 5}),
}


@pytest.fixture(scope="module")
def on_two_ranks(saved, tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("guidance"), {}

    def compare(label, bundle, **options):
        compared = {
            "out": folder / f"{label}.run",
            "candidate": "reference",
            "samples": 2,
            "cfg_parallel": True,
        }
        wanted[label] = "compare", {"bundle": bundle} | compared | options

    for name, (make, options) in CASES.items():
        compare(name, build(saved(make), folder / name, **PLAIN | options))
    with on_ranks.guardrail():  # Cosmos computes with its first prediction before it asks for the second
        compare(
            "between calls",
            build(saved(videos.cosmos), folder / "cosmos", **PLAIN | videos.SIZE),
            plant=["guardrail"],
        )
    controlnet().save_pretrained(folder / "net")
    picture(folder / "edges.png")
    options = {"cfg_parallel": True, "controlnet": folder / "net", "control_image": folder / "edges.png"}
    compare("controlnet", build(saved(unets.sd15), folder / "controlled", **PLAIN | options))
    compare("whole batch", build(saved(unets.sd15), folder / "whole", **PLAIN))
    compare("distilled", build(saved(images.flux), folder / "flux", **PLAIN | images.SIZE))
    compare("unguided", folder / "batched", guidance_scale=1.0)
    compare("layers", folder / "batched", layers=True)
    compare("layers of two calls", folder / "two calls", layers=True)
    compare("fused", folder / "batched", loop="fused")
    shutil.copytree(folder / "batched", folder / "copy0")
    shutil.copytree(folder / "in a range", folder / "copy1")
    compare("other bundle", folder / "copy{rank}")
    for rank in (0, 1):
        shutil.copytree(folder / "batched", folder / f"same{rank}")
    compare("own copies", folder / "same{rank}")
    options = {"swap_lora": True, "cfg_parallel": True, "precision": "fp8"}
    swapping = build(saved(unets.sd15), folder / "swap", **PLAIN | options)
    lora = random_lora(unets.sd15(), ["unet"], folder / "lora.safetensors")
    wanted["lora"] = (
        "generate",
        {"bundle": swapping, "out": folder / "lora{rank}", "lora": lora, "cfg_parallel": True},
    )
    return folder, on_ranks.calls(2, folder, wanted)


@pytest.mark.parametrize("case", [*CASES, "between calls", "controlnet", "own copies"])
def test_two_ranks_make_the_images_of_one(on_two_ranks, case):
    report = on_two_ranks[1][case][0]
    (compared,) = report["candidates"].values()
    assert compared["metrics"]["psnr_db"]["min"] >= 60
    assert compared["engine_calls"] == report["reference"]["engine_calls"]
    assert (
        compared["ranks"]["count"],
        compared["ranks"]["cfg_parallel"],
        len(compared["ranks"]["memory"]),
    ) == (2, True, 2)


@pytest.mark.parametrize("case", ["layers", "layers of two calls"])
def test_layers_are_diagnosed_with_a_branch_on_each_rank(on_two_ranks, case):
    (candidate,) = on_two_ranks[1][case][0]["candidates"].values()
    assert candidate["layers"] and [row["step"] for row in candidate["drift"]] == [1, 2, 3]
    assert all(row["latent_drift"] < 1e-3 and row["denoiser_error"] < 1e-3 for row in candidate["drift"])


def test_one_branch_is_sent_and_one_prediction_comes_back(on_two_ranks):
    (compared,) = on_two_ranks[1]["in a range"][0]["candidates"].values()
    latents, text = 2 * 4 * 8 * 8, 2 * 77 * unets.TEXT_WIDTH
    assert compared["ranks"]["exchanged_bytes_per_step"] == 4 * (latents + 1 + text + latents)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("whole batch", "--cfg-parallel gives each rank half"),
        ("distilled", "needs two guidance branches"),
        ("unguided", "needs two guidance branches"),
        ("fused", "--loop fused cannot be had on several ranks"),
        ("other bundle", "Rank 1's bundle is "),
    ],
)
def test_refusals_reach_every_rank_before_any_sample(on_two_ranks, case, message):
    assert all(message in entry for entry in on_two_ranks[1][case])
    assert not (on_two_ranks[0] / f"{case}.run").exists()


def pixels(path):
    return np.asarray(Image.open(path), dtype=float)


def test_a_swapped_lora_reaches_the_other_rank_which_writes_nothing(on_two_ranks, tmp_path):
    folder = on_two_ranks[0]
    trtcmp.generate(folder / "swap", tmp_path / "with", lora=folder / "lora.safetensors", loop="pipeline")
    trtcmp.generate(folder / "swap", tmp_path / "without")
    split, whole, plain = (
        pixels(entry / "0000.png") for entry in (folder / "lora0", tmp_path / "with", tmp_path / "without")
    )
    assert np.abs(split - whole).mean() < np.abs(plain - whole).mean() / 10
    assert not (folder / "lora1").exists()


def test_one_process_is_refused_with_the_command(on_two_ranks, tmp_path):
    with pytest.raises(
        trtcmp.InputError, match=r"on 2 ranks, and this is a single process\. Run torchrun --nproc"
    ):
        trtcmp.generate(on_two_ranks[0] / "batched", tmp_path / "out", cfg_parallel=True)


def test_only_rank_0_prints(on_two_ranks, tmp_path):
    done = torchrun.run(
        2, "-m", "trtcmp", "generate", on_two_ranks[0] / "batched", "--out", tmp_path, "--cfg-parallel"
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("0000.png"), done.stderr.count("No GPU was found")) == (1, 1)


def test_serve_outlives_a_refusal_and_stops_cleanly(on_two_ranks, tmp_path):
    bundle = on_two_ranks[0] / "two calls"
    trtcmp.generate(bundle, tmp_path / "alone", prompt="a fox", seed=5)
    with serving(bundle, tmp_path / "log", "--cfg-parallel", ranks=2) as server:
        refused = server.http.post("/v1/images/generations", json={"prompt": "a fox", "size": "32x32"})
        assert refused.status_code == 400
        assert np.abs(server.images("a fox", seed=5)[0] - pixels(tmp_path / "alone/0000.png")).max() <= 1
        server.process.terminate()
        server.process.wait(25)  # before torchrun would kill its ranks
    log = server.log.read_text()
    assert log.count("Listening on") == 1 and "error:" not in log
