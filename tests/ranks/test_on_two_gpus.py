"""NCCL, and split plans."""

import json

import pytest
import torch

from harness import torchrun
from harness.building import build
from miniatures import split_models
from tests.support import on_ranks

pytestmark = [
    pytest.mark.gpu(tensorrt=True),
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
BOTH = {"CUDA_VISIBLE_DEVICES": "0,1"}


def test_every_collective_is_right():
    checks = json.loads(torchrun.run(2, "-m", "trtcmp", "doctor", "--json", **BOTH).stdout)["checks"]
    assert [check["status"] for check in checks if " all_" in check["name"]] == ["ok"] * 6


def test_split_plans_make_the_images_of_whole_ones(saved, tmp_path):
    options = {"precision": "none", "context_parallel": 2, "height": 16, "width": 48, "num_frames": 5}
    bundle = build(saved(split_models.wan), tmp_path / "bundle", real_plans=True, dtype="fp32", **options)
    weights = {"name": "weights", "context_parallel": 1, "tensor_parallel": 2}
    build(saved(split_models.wan), bundle, real_plans=True, **options | weights)
    ways = {"tokens": {"candidate": "split"}, "guidance": {"candidate": "reference", "cfg_parallel": True}}
    ways["weights"] = {"candidate": "weights"}
    wanted = {
        way: ("compare", {"bundle": bundle, "out": tmp_path / way, "samples": 2} | ways[way]) for way in ways
    }
    for report, _ in on_ranks.calls(2, tmp_path, wanted, **BOTH).values():
        (candidate,) = report["candidates"].values()
        assert report["judged"] == "plan" and candidate["metrics"]["psnr_db"]["min"] > 50
