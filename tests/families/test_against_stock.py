"""Pipelines whose calls depend on the prompt or on a picture, held to diffusers' own."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from miniatures import image_transformers as images
from miniatures import video_transformers as videos
from tests.support.operators import unchecked_operators
from tests.support.stock import build_reference, picture, reference_image
from trtcmp import InputError

PROMPTS = ["a fox", "a fox, and then a very long tail " * 7]  # Qwen-Image-Edit pads the second further
VIDEO = {"height": 32, "width": 32, "num_frames": 5}
# The sampling, the further arguments, and whether it takes a picture.
CASES = {
    images.z_image: ({"height": 20, "width": 28}, {}, False),  # 35 tokens, which the model fills up to 64
    images.lumina2: (images.SIZE, images.LUMINA2, False),
    images.flux2_klein: (images.SIZE, images.KLEIN, False),
    images.kontext: (images.SIZE, images.KONTEXT | {"max_sequence_length": 64}, True),
    images.qwen_image_edit: (images.SIZE | {"negative_prompt": " "}, {}, True),
    images.ideogram4: (images.SIZE, images.IDEOGRAM4, False),
    videos.hunyuan_video: (VIDEO, {}, False),
    videos.hunyuan_video15: (videos.SIZE, {}, False),
    videos.wan_vace: (videos.SIZE, {}, False),
    videos.wan_from_picture: (videos.SIZE, {}, True),
    videos.ltx: (VIDEO | {"num_frames": 9}, {}, False),
}


def made(pipeline, prompt, seed=0, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    noise = torch.Generator().manual_seed(seed)
    return pipeline(prompt=prompt, generator=noise, num_inference_steps=3, output_type="np", **arguments)[0][
        0
    ]


def saved_frames(folder, index):
    paths = sorted((folder / f"{index:04}").glob("*.png")) or [folder / f"{index:04}.png"]
    return np.squeeze([np.asarray(Image.open(path)) for path in paths]) / 255


def levels(actual, wanted):
    return np.abs(actual - wanted).max() * 255


@pytest.mark.parametrize("make", CASES)
@pytest.mark.slow
def test_the_reference_matches_diffusers_on_a_short_and_a_long_prompt(make, saved, tmp_path):
    sampling, further, pictured = CASES[make]
    picture_option = {"image": picture(tmp_path / "in.png")} if pictured else {}
    options = (
        sampling
        | {"pipeline_args": further, "dtype": "fp32"}
        | dict.fromkeys(picture_option, tmp_path / "in.png")
    )
    bundle = build_reference(saved(make), tmp_path / "bundle", **options)
    assert not unchecked_operators(bundle)
    trtcmp.compare(bundle, tmp_path / "run", prompt=PROMPTS, candidate="reference")

    stock, arguments = make(), sampling | further | picture_option
    for seed, prompt in enumerate(PROMPTS):
        wanted = made(stock, prompt, seed, **arguments)
        assert levels(saved_frames(tmp_path / "run" / "reference", seed), wanted) < 0.55
    assert levels(made(stock, PROMPTS[0], 1, **arguments), wanted) > 2  # so the prompt does show
    if pictured:
        other = {"image": picture(tmp_path / "other.png", seed=1)}
        assert levels(made(stock, PROMPTS[1], 1, **arguments | other), wanted) > 2


def test_a_second_denoiser_that_gets_no_engine_is_named(tmp_path, capsys):
    build_reference(images.ideogram4(), tmp_path / "b", **images.SIZE, pipeline_args=images.IDEOGRAM4)
    assert "unconditional_transformer looks like another denoiser" in capsys.readouterr().err


def test_a_pipeline_that_refuses_lists_is_loaded_and_called_with_one(saved, tmp_path):
    bundle = build_reference(saved(videos.wan_vace), tmp_path / "bundle", **videos.SIZE, dtype="fp32")
    noise = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
    actual = trtcmp.load(bundle, "reference")(prompt=PROMPTS, generator=noise, output_type="np").frames
    assert levels(actual[1], made(videos.wan_vace(), PROMPTS[1], 1, **videos.SIZE)) < 0.05


def test_a_denoiser_with_a_cache_between_steps_is_refused_at_build(tmp_path):
    pipeline = diffusers.Flux2KleinKVPipeline(**images.flux2_klein().components)
    picture(image := tmp_path / "in.png", size=(64, 64))
    with pytest.raises(InputError, match=r"calls its transformer in two ways.*kv_cache"):
        build_reference(
            pipeline, tmp_path / "b", image=image, height=64, width=64, pipeline_args=images.KLEIN
        )


@pytest.mark.slow
def test_z_image_serves_a_batch_of_two_lengths_at_any_size(saved, tmp_path):
    ranges = {"batch_range": "1:2", "height_range": "8:32", "dtype": "fp32"}
    bundle = build_reference(saved(images.z_image), tmp_path / "bundle", **images.SIZE | ranges)
    noise = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
    prompts = list(PROMPTS)
    actual = trtcmp.load(bundle, "reference")(prompts, height=28, generator=noise, output_type="np").images
    assert prompts == PROMPTS  # the stock pipeline writes its template into them
    for seed, prompt in enumerate(PROMPTS):
        assert levels(actual[seed], made(images.z_image(), prompt, seed, height=28, width=16)) < 0.05


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (diffusers.ZImageImg2ImgPipeline, ["image"]),
        (diffusers.ZImageInpaintPipeline, ["image", "mask_image"]),
    ],
)
@pytest.mark.slow
def test_z_image_edits_on_the_engines_that_were_built_for_text(kind, names, saved, tmp_path):
    bundle = build_reference(saved(images.z_image), tmp_path / "bundle", **images.SIZE, dtype="fp32")
    files = {name: tmp_path / f"{name}.png" for name in names}
    pictures = {name: picture(path, seed) for seed, (name, path) in enumerate(files.items())}
    actual = reference_image(bundle, tmp_path / "run", prompt="a fox", **files) / 255
    assert levels(actual, made(kind(**images.z_image().components), "a fox", **images.SIZE | pictures)) < 0.55


@pytest.mark.parametrize("make", [images.flux2_klein, videos.wan_from_picture])
@pytest.mark.slow
def test_one_picture_serves_a_whole_batch(make, saved, tmp_path):
    """To FLUX.2 a list is several references for each output, and Wan refuses one."""
    (sampling, further, _), image = CASES[make], picture(tmp_path / "in.png", size=(64, 64))
    if make is images.flux2_klein:
        sampling = {"height": 64, "width": 64}  # the least picture that it takes
    options = {"pipeline_args": further, "dtype": "fp32", "batch_size": 2, "image": tmp_path / "in.png"}
    bundle = build_reference(saved(make), tmp_path / "bundle", **sampling | options)
    noise = [torch.Generator().manual_seed(seed) for seed in range(3)]
    pipeline = trtcmp.load(bundle, "reference")
    actual = pipeline(prompt=["a fox"] * 3, image=image, generator=noise, output_type="np")[0]
    assert levels(actual[2], made(make(), "a fox", 2, image=image, **sampling | further)) < 0.05


@pytest.mark.slow
def test_kontext_takes_another_picture_of_a_size_that_is_not_its_output_s(saved, tmp_path):
    further = CASES[images.kontext][1]
    _, other = (picture(tmp_path / f"{seed}.png", seed, size=(24, 8)) for seed in (0, 1))
    options = {"pipeline_args": further, "dtype": "fp32", "image": tmp_path / "0.png"}
    bundle = build_reference(saved(images.kontext), tmp_path / "bundle", **options)
    actual = reference_image(bundle, tmp_path / "run", prompt="a fox", image=tmp_path / "1.png") / 255
    assert levels(actual, made(images.kontext(), "a fox", image=other, **further)) < 0.55


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (videos.wan_from_picture, {}, "starts from an image, so it needs --image"),
        (videos.hunyuan_video, {"negative_prompt": "blur"}, "true_cfg_scale=4"),
    ],
)
def test_options_that_cannot_work_are_refused(make, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build_reference(make(), tmp_path / "bundle", **VIDEO | options)
