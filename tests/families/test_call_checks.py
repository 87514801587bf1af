"""An option that a pipeline would ignore is refused by name, and one that it reads is let through."""

import diffusers
import numpy as np
import pytest
import torch

from miniatures import image_transformers as images
from miniatures import unets
from miniatures import video_transformers as videos
from tests.support.stock import picture
from trtcmp import InputError, Model
from trtcmp._config.commands import GenerateConfig
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.call_checks import check_output_size
from trtcmp._core.pipelines.generation import check_options, generate
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.tasks import for_task

SMALL = Sampling(num_inference_steps=2, **images.SIZE)
TIMESTEPS = Sampling(scheduler="dpm++", pipeline_args={"timesteps": [999, 700, 300, 40]})


def made(pipeline, sampling=SMALL, prompt="a fox", **options):
    sampling = sampling.updated(options)
    check_options(pipeline := for_task(pipeline, sampling), sampling)
    return generate(pipeline, sampling, [Sample(0, 0, prompt)])[0].frames


def distilled_klein():
    pipeline = images.flux2_klein()
    pipeline.register_to_config(is_distilled=True)
    return pipeline


@pytest.mark.parametrize(
    ("make", "options", "option"),
    [
        (unets.sd15, {"negative_prompt": "blur", "guidance_scale": 1}, "negative_prompt"),
        (lambda: unets.sd15(time_cond_proj_dim=8), {"negative_prompt": "blur"}, "negative_prompt"),
        (images.pixart, {"negative_prompt": "blur", "guidance_scale": 0}, "negative_prompt"),
        (images.qwen_image, {"negative_prompt": "blur", "guidance_scale": 1}, "negative_prompt"),
        (images.z_image, {"negative_prompt": "blur", "guidance_scale": 0}, "negative_prompt"),
        (unets.sd15, {"guidance_scale": 1, "pipeline_args": {"guidance_rescale": 0.7}}, "guidance_rescale"),
        (distilled_klein, {"guidance_scale": 4}, "guidance_scale"),
        (unets.sd15, {"scheduler": "euler", "pipeline_args": {"eta": 0.5}}, "eta"),
        (unets.sd15, {"pipeline_args": {"strength": 0.5}}, "strength"),
        (unets.sd15, {"num_frames": 5}, "num_frames"),
        (images.flux, {"scheduler_args": {"shift": 5, "use_dynamic_shifting": True}}, "scheduler_args"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(make, options, option):
    with pytest.raises(InputError, match="would have no effect") as refusal:
        made(make(), **options)
    assert refusal.value.option == option and "--" not in (refusal.value.reason or "")


def test_a_negative_prompt_is_taken_where_it_is_read_or_blank():
    pipeline = images.z_image()  # its guidance is on at any scale above 0
    one, other = (made(pipeline, guidance_scale=0.5, negative_prompt=text) for text in ("blur", "fog"))
    assert not np.array_equal(one, other)
    assert np.array_equal(made(images.flux(), negative_prompt=""), made(images.flux()))
    klein = {"pipeline_args": images.KLEIN}  # it takes no negative prompt at all
    assert made(images.flux2_klein(), negative_prompt="", **klein).shape == (16, 16, 3)


def test_a_bundles_negative_prompt_gives_way_to_guidance_off_but_a_samples_does_not():
    pipeline, stored = unets.sd15(), SMALL.with_(negative_prompt="blur")
    unguided = stored.with_(guidance_scale=1)
    check_options(pipeline, unguided, stored)
    (output,) = generate(pipeline, unguided, [Sample(0, 0, "a fox")])
    assert np.array_equal(output.frames, made(pipeline, guidance_scale=1))
    with pytest.raises(InputError, match="--negative-prompt would have no effect"):
        generate(pipeline, unguided, [Sample(0, 0, "a fox", "fog")])


def test_a_strength_is_refused_only_where_it_leaves_no_step(tmp_path):
    picture(tmp_path / "photo.png")
    options = {"image": tmp_path / "photo.png", "num_inference_steps": 1, "pipeline_args": {"strength": 0.8}}
    with pytest.raises(InputError, match=r"strength of 0\.8 leaves none"):
        made(unets.sd15(), scheduler="euler-a", **options)
    assert np.isfinite(made(images.flux(), **options)).all()  # FLUX rounds the steps up
    assert SMALL.updated(options).updated({"image": ""}).pipeline_args == {}


def test_a_later_step_count_replaces_stored_timesteps():
    stock = unets.sd15()
    stock.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(stock.scheduler.config)
    generator = torch.Generator().manual_seed(0)
    expected = stock("a fox", num_inference_steps=3, generator=generator, output_type="np").images[0]
    assert np.array_equal(made(unets.sd15(), TIMESTEPS, num_inference_steps=3), expected)
    assert TIMESTEPS.updated({"num_inference_steps": 4}).pipeline_args == TIMESTEPS.pipeline_args
    sigmas = {"sigmas": [9.0, 2.0, 0.0]}
    assert TIMESTEPS.updated({"pipeline_args": sigmas, "num_inference_steps": 2}).pipeline_args == sigmas
    assert SMALL.updated({"pipeline_args": sigmas}).num_inference_steps is None
    with pytest.raises(InputError, match="is 12, but the timesteps make another number"):
        GenerateConfig.read(
            bundle="b", out="o", num_inference_steps=12, pipeline_args=TIMESTEPS.pipeline_args
        )


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (images.flux, {"width": 18}, "--width is 18, but this model changes that to 16"),
        (videos.wan, videos.SIZE | {"num_frames": 6}, "--num-frames is 6, but this model changes"),
    ],
)
def test_a_size_that_the_pipeline_rounds_is_refused(make, options, message):
    pipeline, sampling = make(), SMALL.updated(options)
    with pytest.raises(InputError, match=message):
        check_output_size(pipeline, sampling, made(pipeline, sampling).shape)


@pytest.mark.parametrize("option", ["prompt", "negative_prompt"])
def test_a_prompt_has_the_limit_of_those_in_a_file(option):
    GenerateConfig.read(bundle="b", out="o", **{option: "x" * 20_000})
    with pytest.raises(InputError, match="20,001 characters, and the limit is 20,000"):
        GenerateConfig.read(bundle="b", out="o", **{option: "x" * 20_001})


def test_a_samplers_images_must_be_from_0_to_1():
    def spanning(least, most):
        def sample(denoiser, generators):
            return torch.linspace(least, most, 192).reshape(1, 3, 8, 8)

        return made(as_pipeline(Model(torch.nn.Linear(1, 1), sample)), Sampling(), prompt=None)

    assert spanning(-0.03, 1.03).shape == (8, 8, 3)
    for limits in ((-1, 1), (-0.2, 0.2), (0, 255)):
        with pytest.raises(InputError, match="range 0 to 1"):
            spanning(*limits)
