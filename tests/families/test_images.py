"""What each image family adds to the defaults, held to diffusers' own pipeline where there is an answer."""

import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from harness.building import build
from miniatures import image_transformers as images
from miniatures import video_transformers as videos
from trtcmp._bundle.bundle import open_bundle
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.components import find_components
from trtcmp._core.pipelines.family import family_of, run_module
from trtcmp._core.pipelines.generation import check_options, generate
from trtcmp._core.pipelines.probing import probe
from trtcmp._util.errors import InputError

SMALL = Sampling(num_inference_steps=2, **images.SIZE)
SAMPLE = Sample(0, 0, "a fox")
PLAIN = {"precision": "none", "calibration_size": 1}


def stock(pipeline, prompt, seed, **options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(prompt, generator=torch.Generator().manual_seed(seed), output_type="np", **options)[0][0]


def first_call(pipeline, sampling=SMALL):
    return probe(pipeline, find_components(pipeline), sampling, SAMPLE, for_shapes=True)["transformer"]


@pytest.mark.parametrize("tokens", [512, 1024])
def test_qwen_image_serves_any_prompt_and_size_with_true_guidance(tokens, saved, tmp_path):
    options = {"pipeline_args": {"max_sequence_length": tokens}, "height_range": "8:24", "dtype": "fp32"}
    folder = build(saved(images.qwen_image), tmp_path / "bundle", **PLAIN | images.SIZE | options)
    prompts = ["a fox", "a very long tail " * 60]
    asked = {"height": 20, "guidance_scale": 6, "num_inference_steps": 2}
    report = trtcmp.compare(folder, tmp_path / "run", prompt=prompts, candidate="reference", **asked)

    pipeline = images.qwen_image()
    call = {"height": 20, "width": 16, "num_inference_steps": 2, "max_sequence_length": tokens}
    for sample in report.candidates.popitem()[1].samples:
        ours = np.asarray(Image.open(tmp_path / "run" / sample.reference_file), dtype=float)
        guided = stock(pipeline, sample.prompt, sample.seed, true_cfg_scale=6, negative_prompt=" ", **call)
        assert np.abs(ours - guided * 255).max() < 0.51


def test_qwen_image_is_guided_by_default_and_by_the_guidance_scale():
    pipeline = images.qwen_image()
    call = {"num_inference_steps": 2, **images.SIZE}
    unguided, guided = (
        stock(pipeline, "a fox", 0, **call | extra) for extra in ({}, {"negative_prompt": " "})
    )
    assert np.abs(guided - unguided).max() > 1e-4
    for scale, expected in ((None, guided), (1, unguided)):
        ours = generate(pipeline, SMALL.with_(guidance_scale=scale), [SAMPLE])[0].frames
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    with pytest.raises(InputError, match="only one of the two"):
        generate(pipeline, SMALL.with_(guidance_scale=2, pipeline_args={"true_cfg_scale": 3}), [SAMPLE])


def test_flux_in_bf16_embeds_the_exact_timestep_and_guidance():
    pipeline = images.flux().to(torch.bfloat16)
    call, denoiser = first_call(pipeline).call, pipeline.transformer
    arguments = call.arguments() | {"timestep": torch.tensor([0.7771]), "guidance": torch.tensor([3.7])}
    seen = []
    denoiser.time_text_embed.time_proj.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].item())
    )
    run_module(denoiser, denoiser, **arguments)
    denoiser(**arguments)
    assert seen == pytest.approx([777.1, 3700, 776, 3696])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (images.flux, {"negative_prompt": "blur"}, "true_cfg_scale=4"),
        (images.flux_schnell, {"guidance_scale": 3.5}, "no guidance input"),
    ],
)
def test_flux_refuses_options_that_it_would_ignore(make, options, message):
    with pytest.raises(InputError, match=message):
        check_options(make(), SMALL.with_(**options))


def test_flux_schnell_takes_true_guidance_and_other_sizes(saved, tmp_path):
    options = {"guidance_scale": 0, "negative_prompt": "blur", "pipeline_args": {"true_cfg_scale": 3}}
    folder = build(
        saved(images.flux_schnell), tmp_path / "b", width_range="8:32", **PLAIN | images.SIZE | options
    )
    report = trtcmp.compare(
        folder, tmp_path / "run", samples=1, width=24, candidate="reference", noise_floor=True
    )
    assert report.reference.noise_floor["psnr_db"].min > 45


def test_pixart_keeps_its_resolution_bins_but_for_the_small_call():
    pipeline = images.pixart(sample_size=32)
    assert first_call(pipeline).call.shapes()["hidden_states"][2:] == (128, 128)  # the bin of 256 px
    small = SMALL.with_(pipeline_args=family_of(pipeline).small_call)
    assert first_call(pipeline, small).call.shapes()["hidden_states"][2:] == (8, 8)


@pytest.mark.parametrize("make", [images.pixart, images.pixart_alpha, images.sd35])
def test_position_tables_follow_the_size(make, saved, tmp_path):
    options = {"pipeline_args": {"use_resolution_binning": False}} if make is images.pixart_alpha else {}
    folder = build(saved(make), tmp_path / "bundle", height_range="8:32", **PLAIN | images.SIZE | options)
    checks = open_bundle(folder).manifest.variants["reference"].components["transformer"].checks
    assert checks["relative_l2"].keys() == {"least", "most"}
    assert max(checks["relative_l2"].values()) < 2e-3


@pytest.mark.parametrize(
    ("depth", "qwen", "wan"),
    [(1, [], []), (3, [0, 2], [0, 2]), (8, [0, 1, 6, 7], [0, 1, 2, 5, 6, 7])],
)
def test_end_blocks_are_skipped_but_never_all(depth, qwen, wan):
    pipeline = images.qwen_image(depth)
    skipped = family_of(pipeline).skip_list(pipeline.transformer)
    assert {"img_in", "txt_in", "proj_out"} < set(skipped)
    assert [name for name in skipped if "blocks" in name] == [f"transformer_blocks.{i}" for i in qwen]
    skipped = family_of(videos.wan()).skip_list(videos.wan_denoiser(depth))
    assert skipped == ["patch_embedding", "condition_embedder", "proj_out", *(f"blocks.{i}" for i in wan)]


@pytest.mark.parametrize(("stored", "expected"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_the_reference_keeps_the_stored_dtype(stored, expected, tmp_path):
    make = images.pixart if expected == "bf16" else images.flux  # against the family's own default
    make().to(stored).save_pretrained(tmp_path / "model")
    options = {"precision": "int8", "recipe": "stock", "calibration_size": 1, **images.SIZE}
    variants = open_bundle(build(tmp_path / "model", tmp_path / "bundle", **options)).manifest.variants
    assert variants["reference"].precision == expected
    quantized = variants["int8"].components["transformer"].quantized
    assert "proj_out" not in quantized
    assert ("single_transformer_blocks.0.proj_out" in quantized) == (make is images.flux)
