"""Users' own calls of a pipeline: which are fused, which fall back, and that neither changes the result."""

from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from miniatures import image_transformers as transformers
from miniatures import unets, video_transformers
from tests.support.fusing import frames, runners
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.generation import generate
from trtcmp._leaves.fused_loop import serving
from trtcmp._util.errors import InputError

CAT, DOG = Sample(0, 0, "a cat"), Sample(1, 1, "a dog")
STEPS = Sampling(num_inference_steps=4)


def picture(seed, low=0):
    return Image.fromarray(np.random.default_rng(seed).integers(low, 256, (16, 16, 3), dtype=np.uint8))


def saved(folder, name, image):
    image.save(folder / name)
    return str(folder / name)


def recast(kind, pipeline, **more):
    return kind(**pipeline.components, **more, requires_safety_checker=False)


def call(runner, seed=0, **arguments):
    """The images, and the next number that the generator gives."""
    generator = torch.Generator().manual_seed(seed)
    runner.pipeline.set_progress_bar_config(disable=True)
    with runner.serving():
        options = {"num_inference_steps": 4, "generator": generator, "output_type": "np"}
        images = runner.pipeline("a cat", **options | arguments).images
    return images.tolist(), torch.rand(1, generator=generator).item()


@pytest.mark.parametrize(
    "make", [unets.sdxl, transformers.flux, transformers.pixart, transformers.qwen_image]
)
def test_on_the_torch_engine_it_is_the_stock_pipeline(make):
    pipeline, sampling = make(), Sampling(num_inference_steps=2, batch_size=2, height=16, width=16)
    fused, _ = runners(pipeline, sampling, toy=False)
    kind = type(pipeline)
    replayed = frames(fused, CAT, DOG)
    assert type(pipeline) is kind and not {"step", "scale_model_input"} & vars(pipeline.scheduler).keys()
    assert np.array_equal(
        replayed, [generated.frames for generated in generate(pipeline, sampling, [CAT, DOG])]
    )


def test_the_generator_is_left_as_the_stock_loop_leaves_it():
    pipeline = unets.sd15()
    pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipeline.scheduler.config)
    fused, stock = runners(pipeline, STEPS)
    for seed in (0, 1):
        assert call(fused, seed) == call(stock, seed)
    results = []
    for runner in (fused, stock):  # and with none, the global one
        torch.manual_seed(5)
        results.append((call(runner, generator=None, num_inference_steps=3)[0], torch.rand(1).item()))
    assert results[0] == results[1]
    assert not pipeline.interrupt


def test_the_check_calls_no_engine_and_a_loop_outlives_inference_mode():
    fused, stock = runners(unets.sd21(), STEPS)
    with torch.inference_mode():
        call(fused)
    assert fused.engines["unet"].calls == 4
    assert call(fused, 1) == call(stock, 1)


def test_all_that_a_loop_freezes_is_in_its_key():
    pipeline = unets.sd21()
    fused, stock = runners(pipeline, STEPS)
    seen = []

    def check(**arguments):
        replayed = call(fused, **arguments)
        assert replayed == call(stock, **arguments)
        assert replayed not in seen
        seen.append(replayed)

    check()
    check(eta=1.0)
    check(num_inference_steps=3)
    pipeline.scheduler.alphas_cumprod = pipeline.scheduler.alphas_cumprod**0.5  # not in its config
    check()
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    check(num_inference_steps=None, sigmas=[9.0, 2.0, 0.0])
    check(num_inference_steps=None, sigmas=[9.0, 1.0, 0.0])


@pytest.mark.parametrize(("make", "channels", "prompt"), [(unets.ddpm, 3, None), (unets.sd21, 4, "a")])
def test_latents_from_a_file_survive_the_dry_run(make, channels, prompt, tmp_path):
    np.save(tmp_path / "start.npy", np.random.default_rng(0).normal(size=(1, channels, 8, 8)).astype("f4"))
    fused, stock = runners(make(), STEPS.with_(latents=str(tmp_path / "start.npy")), prompt=prompt)
    assert np.array_equal(frames(fused, Sample(0, 0, prompt)), frames(stock, Sample(0, 0, prompt)))


def test_each_size_in_an_engines_range_gets_a_loop_of_its_own():
    fused, stock = runners(unets.sd21(), STEPS, toy=False)
    signature = fused.engines["unet"].signature
    sample, *others = signature.inputs
    ranged = sample.with_(min_shape=(2, 4, 4, 4), max_shape=(2, 4, 8, 8))
    fused.engines["unet"].signature = signature.with_(inputs=(ranged, *others))
    # One block around several calls.
    with fused.serving(), mock.patch.object(serving, "dry_run", wraps=serving.dry_run) as dry_run:
        for rows in (4, 8, 4):  # only the latents tell these calls apart
            start = torch.linspace(-1, 1, rows * 32).reshape(1, 4, rows, 8)
            options = {"latents": start, "num_inference_steps": 2, "output_type": "np"}
            assert fused.pipeline("a cat", **options).images.tolist() == call(stock, **options)[0]
    assert dry_run.call_count == 2


def test_image_to_image_fuses_at_each_strength(tmp_path):
    pipeline = recast(diffusers.StableDiffusionImg2ImgPipeline, unets.sd15())
    fused, stock = runners(pipeline, STEPS.with_(image=saved(tmp_path, "a.png", picture(0))))
    for seed, strength in enumerate((0.5, 0.5, 0.75)):
        options = {"image": picture(seed), "strength": strength}
        assert call(fused, **options) == call(stock, **options)


def inpainting(tmp_path, channels):
    pipeline = recast(diffusers.StableDiffusionInpaintPipeline, unets.sd15(in_channels=channels))
    path = saved(tmp_path, "a.png", picture(0))
    return runners(pipeline, STEPS.with_(image=path, mask_image=path))


def test_inpainting_fuses_where_the_mask_is_an_input(tmp_path):
    fused, stock = inpainting(tmp_path, 9)
    for seed in (1, 2):
        options = {"image": picture(seed), "mask_image": picture(-seed % 9)}
        assert call(fused, **options) == call(stock, **options)


def refused(reason):
    return pytest.raises(InputError, match=f"--loop fused cannot be had: .*{reason}")


def test_a_blended_mask_is_refused_even_if_the_first_one_changes_nothing(tmp_path):
    fused, _ = inpainting(tmp_path, 4)
    for mask in (picture(0, low=255), picture(3)):
        with refused("blends in a mask"):
            call(fused, image=picture(1), mask_image=mask)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        # With the negative prompt the same, the real predictions would not show the rescaling.
        ({"guidance_rescale": 0.7, "negative_prompt": "a cat"}, "differs from the pipeline's own loop"),
        ({"callback_on_step_end": lambda *args: {}}, "callback_on_step_end needs Python"),
    ],
)
def test_a_call_that_cannot_be_fused_is_refused_and_harms_no_other(arguments, reason):
    fused, stock = runners(unets.sd15(), STEPS)
    for seed in (0, 1):
        with refused(reason):
            call(fused, seed, **arguments)
    assert call(fused) == call(stock)


def test_controlnet_is_refused(tmp_path):
    plain = unets.sd15()
    controlnet = diffusers.ControlNetModel.from_unet(plain.unet, conditioning_embedding_out_channels=(8, 8))
    pipeline = recast(diffusers.StableDiffusionControlNetPipeline, plain, controlnet=controlnet)
    sampling = Sampling(num_inference_steps=2, control_image=saved(tmp_path, "a.png", picture(0)))
    with refused("the pipeline's steps call unet and controlnet"):
        frames(runners(pipeline, sampling, toy=False)[0], CAT)


def test_video_is_refused():
    sampling = Sampling(num_inference_steps=2, height=16, width=16, num_frames=5)
    with refused("video"):
        frames(runners(video_transformers.wan(), sampling)[0], CAT)


def test_an_engine_that_cannot_be_captured_gives_its_reason():
    fused, _ = runners(unets.sd15(), STEPS)
    fused.engines["unet"].uncapturable = "it streams its weights"
    with refused("the unet engine cannot be captured: it streams its weights"):
        frames(fused, CAT)


@pytest.mark.parametrize(("value", "word"), [(float("nan"), "NaN"), (float("inf"), "infinity")])
def test_a_fault_is_reported_with_its_step(value, word):
    fused, stock = runners(unets.sd21(), STEPS)
    fused.engines["unet"].tamper = lambda inputs, x: x.masked_fill(inputs["timestep"] == 251, value)
    fault = f"{word} in unet's output at step 3 (timestep 251)"
    assert fused.generate([CAT])[0].fault == stock.generate([CAT])[0].fault == fault
