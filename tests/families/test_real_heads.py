"""FP8 plans of the newer families at their real head sizes, with enough tokens for FP8 attention.

Each takes a while, so an ordinary run takes two, and TRTCMP_ALL_ROWS=1 takes all.
"""

import os

import pytest

from harness.building import build
from miniatures import image_transformers as images
from miniatures import video_transformers as videos
from tests.support.stock import picture
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.kernels import stored_listing
from trtcmp._leaves.inspection.inspection import inspect_component

pytestmark = pytest.mark.slow

HEADS = {"num_attention_heads": 4, "attention_head_dim": 128}
IMAGE = {"height": 128, "width": 128}
# The denoiser's config, the sampling, and how many attentions one call makes.
CASES = {
    images.z_image: ({"dim": 384, "axes_dims": [32, 48, 48]}, IMAGE, 3),
    images.lumina2: (
        {"hidden_size": 384, "num_attention_heads": 4, "axes_dim_rope": (32,) * 3},
        {"height": 512, "width": 512},
        3,
    ),
    images.flux2_klein: (HEADS | {"axes_dims_rope": (32,) * 4}, IMAGE | {"pipeline_args": images.KLEIN}, 2),
    images.kontext: (
        HEADS | {"axes_dims_rope": (16, 56, 56)},
        {"height": 96, "width": 96, "pipeline_args": images.KONTEXT | {"max_area": 96 * 96}, "image": True},
        2,
    ),
    images.qwen_image_edit: (HEADS | {"axes_dims_rope": (16, 56, 56)}, IMAGE | {"image": True}, 1),
    videos.hunyuan_video: (
        HEADS | {"rope_axes_dim": (16, 56, 56)},
        {"height": 512, "width": 512, "num_frames": 1},
        3,
    ),
    videos.hunyuan_video15: (
        HEADS | {"rope_axes_dim": (16, 56, 56), "num_refiner_layers": 1},
        {"height": 64, "width": 64, "num_frames": 1},
        2,
    ),
    videos.wan_from_picture: (
        HEADS | {"added_kv_proj_dim": 512, "ffn_dim": 1024},
        {"height": 80, "width": 80, "num_frames": 5, "image": True},
        3,
    ),
    videos.ltx: (
        {"num_attention_heads": 8, "attention_head_dim": 64, "cross_attention_dim": 512},
        {"height": 288, "width": 256, "num_frames": 1},
        2,
    ),
}
ALWAYS = (images.z_image, images.qwen_image_edit)


@pytest.mark.parametrize("make", CASES)
def test_every_attention_is_fused_and_no_layer_falls_back(make, tmp_path):
    if make not in ALWAYS and not os.environ.get("TRTCMP_ALL_ROWS"):
        pytest.skip("set TRTCMP_ALL_ROWS=1")
    (config, sampling, attentions), pipeline = CASES[make], make()
    old_config = {name: value for name, value in pipeline.transformer.config.items() if name[0] != "_"}
    pipeline.transformer = type(pipeline.transformer)(**old_config | config).eval()
    if "image" in sampling:
        picture(tmp_path / "in.png")
        sampling = sampling | {"image": tmp_path / "in.png"}
    quick = {"precision": "fp8", "target": "sm89", "num_inference_steps": 2, "calibration_size": 1}
    bundle = open_bundle(build(pipeline, tmp_path / "bundle", real_plans=True, **quick | sampling))

    kernels = inspect_component(bundle, "fp8", "transformer", on_gpu=False).kernels
    listing = stored_listing(bundle, bundle.manifest.variants["fp8"].components["transformer"].current_plan)
    assert sum(kernel.fused_attention for kernel in listing.kernels) == attentions
    assert all(run.fused for run in kernels.attention.values())
    assert "fp8" in {run.precision for run in kernels.attention.values()}
    assert not kernels.fallbacks
