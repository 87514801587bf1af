import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from harness import building
from miniatures import unets
from tests.support.stock import (
    PROMPT,
    QUICK_FLAGS,
    build_reference,
    command,
    picture,
    real_plan,
    reference_image,
    same,
    saved_image,
    stock_image,
)
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle

HOLE = np.zeros((16, 16), np.uint8)
HOLE[4:12, 8:] = 255


def nine_channels():
    return diffusers.AutoPipelineForInpainting.from_pipe(unets.sd15(in_channels=9))


def controlnet():
    net = diffusers.ControlNetModel.from_unet(unets.sd15().unet, conditioning_embedding_out_channels=(16, 16))
    for layer in (
        *net.controlnet_down_blocks,
        net.controlnet_mid_block,
        net.controlnet_cond_embedding.conv_out,
    ):
        torch.nn.init.normal_(layer.weight, std=0.2)  # a new one starts at zero, and would change nothing
    return net.eval()


@pytest.fixture
def files(tmp_path):
    picture(tmp_path / "image.png")
    Image.fromarray(HOLE).save(tmp_path / "mask.png")
    return {"image": tmp_path / "image.png", "mask_image": tmp_path / "mask.png"}


def opened(files):
    return {name: Image.open(path) for name, path in files.items()}


@pytest.fixture
def plain(built):
    return built(unets.sd15, precision="int8", recipe="stock")


@pytest.mark.slow
def test_an_image_makes_a_text_to_image_checkpoint_image_to_image(saved, tmp_path):
    image = picture(tmp_path / "wide.png", size=(24, 16))
    flags = ("--image", tmp_path / "wide.png", "--pipeline-arg", "strength=0.7", *QUICK_FLAGS)
    assert command("build", saved(unets.sdxl), "--out", tmp_path / "b", *flags) == 0
    stock = diffusers.AutoPipelineForImage2Image.from_pipe(unets.sdxl())
    assert same(
        reference_image(tmp_path / "b", tmp_path / "run"), stock_image(stock, image=image, strength=0.7)
    )

    large = picture(tmp_path / "large.png", seed=1, size=(48, 32)).resize((24, 16))
    actual = reference_image(tmp_path / "b", tmp_path / "run", image=tmp_path / "large.png")
    assert same(actual, stock_image(stock, image=large, strength=0.7))
    assert not same(actual, stock_image(stock, image=image, strength=0.7))

    assert command("build", saved(unets.sdxl), "--out", tmp_path / "b", "--height", 17, *flags) == 2


def test_text_to_image_engines_also_inpaint(plain, files, tmp_path):
    stock = diffusers.AutoPipelineForInpainting.from_pipe(unets.sd15())
    assert same(reference_image(plain, tmp_path / "run", **files), stock_image(stock, **opened(files)))


def test_a_nine_channel_unet_inpaints(saved, files, tmp_path):
    bundle = build_reference(saved(nine_channels), tmp_path / "b", **files)
    unet = open_bundle(bundle).manifest.variants["reference"].components["unet"]
    assert unet.signature.inputs[0].shape == (2, 9, 8, 8)
    assert same(reference_image(bundle, tmp_path / "run"), stock_image(nine_channels(), **opened(files)))
    with pytest.raises(InputError, match="needs --image and --mask-image"):
        reference_image(bundle, tmp_path / "run", mask_image="")


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (unets.sd15, ["mask_image"], "--mask-image needs --image"),
        (unets.sd15, ["control_image"], "--control-image would have no effect"),
        (unets.ddpm, ["image"], "--image would have no effect"),
    ],
)
def test_a_picture_that_cannot_be_used_is_refused(files, tmp_path, make, options, message):
    with pytest.raises(InputError, match=message):
        build_reference(make(), tmp_path / "b", **dict.fromkeys(options, files["image"]))


@pytest.mark.slow
def test_a_controlnet_gets_an_engine_and_keeps_its_strength_free(saved, files, tmp_path):
    edges, bundle, run = picture(tmp_path / "edges.png", seed=2), tmp_path / "b", tmp_path / "run"
    options = {"controlnet": saved(controlnet), "precision": "int8", "recipe": "stock"}
    with pytest.raises(InputError, match="--controlnet needs --control-image"):
        building.build(saved(unets.sd15), bundle, **options)
    building.build(saved(unets.sd15), bundle, control_image=tmp_path / "edges.png", **options)
    components = open_bundle(bundle).manifest.variants["int8"].components
    assert components["controlnet"].quantized and components["unet"].quantized

    stock = diffusers.AutoPipelineForText2Image.from_pipe(unets.sd15(), controlnet=controlnet())
    assert command("compare", bundle, "--out", run, "--prompt", PROMPT) == 0
    full = saved_image(run)
    assert same(full, stock_image(stock, image=edges)) and not same(full, stock_image(unets.sd15()))
    weaker = {"controlnet_conditioning_scale": 0.4, "control_guidance_end": 0.6}
    actual = reference_image(bundle, run, pipeline_args=weaker)
    assert same(actual, stock_image(stock, image=edges, **weaker)) and not same(actual, full)
    inpainting = diffusers.AutoPipelineForInpainting.from_pipe(stock)
    wanted = stock_image(inpainting, control_image=edges, **opened(files))
    assert same(reference_image(bundle, run, **files), wanted)

    assert real_plan(bundle, components["controlnet"], tmp_path / "plan").stat().st_size > 50_000


def test_a_controlnet_must_be_one(saved, tmp_path):
    with pytest.raises(InputError, match="holds a UNet2DConditionModel, which is not a ControlNet"):
        build_reference(saved(unets.sd15), tmp_path / "b", controlnet=saved(unets.sd15) / "unet")


def test_several_images_for_each_prompt_have_seeds_of_their_own(plain, tmp_path):
    several = {"num_images_per_prompt": 2}
    report = trtcmp.compare(
        plain, tmp_path, prompt=["a cat", PROMPT], candidate="reference", pipeline_args=several
    )
    (samples,) = (candidate.samples for candidate in report.candidates.values())
    assert [(s.prompt, s.seed) for s in samples] == [("a cat", 0), ("a cat", 1), (PROMPT, 2), (PROMPT, 3)]
    assert same(saved_image(tmp_path, 3), stock_image(unets.sd15(), seed=3))
