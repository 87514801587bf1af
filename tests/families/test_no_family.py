"""A diffusers pipeline that no family file knows."""

import diffusers
import pytest
import torch

import trtcmp
from harness.building import build
from miniatures import image_transformers as images
from miniatures import video_transformers as videos
from miniatures.unets import TEXT_WIDTH, image_vae
from trtcmp._core.pipelines.family import Family, family_of
from trtcmp._util.errors import StageError

QUICK = {"precision": "int8", "recipe": "stock", "calibration_size": 1, **images.SIZE}


def aura_flow():
    torch.manual_seed(12)
    transformer = diffusers.AuraFlowTransformer2DModel(
        sample_size=8,
        num_mmdit_layers=1,
        num_single_dit_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        joint_attention_dim=TEXT_WIDTH,
        caption_projection_dim=32,
        pos_embed_max_size=16,
    )
    return diffusers.AuraFlowPipeline(
        transformer=transformer.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(),
        text_encoder=images.t5_encoder(),
        tokenizer=images.t5_tokenizer(),
    )


def test_it_builds_with_the_defaults(saved, tmp_path):
    assert family_of(aura_flow()) == Family()
    folder = build(saved(aura_flow), tmp_path / "bundle", **QUICK)
    report = trtcmp.compare(folder, tmp_path / "run", samples=1, noise_floor=True)
    assert report.verdict == "pass"
    assert report.reference.noise_floor["psnr_db"].min > 45


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_a_timestep_in_fp32_reaches_an_embedder_that_takes_its_type(dtype, tmp_path):
    """In a 16-bit pipeline, as on a GPU, the corrections make the recorded calls again."""
    pipeline = videos.hunyuan_video15().to(dtype)
    options = {"precision": "int8", "calibration_size": 4, "num_inference_steps": 2, **videos.SIZE}
    folder = build(pipeline, tmp_path / "bundle", **options)
    report = trtcmp.compare(folder, tmp_path / "run", samples=1, model=pipeline, gate="none")
    assert report.candidates["int8"].metrics["psnr_db"].mean > 25


class Spectral(torch.nn.Module):
    def forward(self, x):
        return torch.fft.fft(x.float()).real.to(x.dtype)


def test_a_failed_export_names_the_operator_and_the_module(tmp_path, capfd):
    pipeline = aura_flow()
    block = pipeline.transformer.single_transformer_blocks[0]
    block.norm2 = torch.nn.Sequential(block.norm2, Spectral())
    with pytest.raises(
        StageError, match=r"aten::fft_fft.*module single_transformer_blocks.0.norm2.1 \(Spectral\)"
    ):
        build(pipeline, tmp_path / "bundle", **QUICK)
    assert "prim::" not in "".join(capfd.readouterr())  # the exporter's dump of its graph
    assert not (tmp_path / "bundle" / "manifest.json").exists()
