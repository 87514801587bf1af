import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from miniatures import image_transformers, unets
from tests.support.stock import (
    PROMPT,
    STEPS,
    build_reference,
    command,
    picture,
    same,
    saved_image,
    stock_image,
)
from trtcmp import InputError
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.generation import generate
from trtcmp._core.pipelines.tasks import for_task


def noise(*shape, seed=7):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def first_image(pipeline, path, prompt=PROMPT, **options):
    sampling = Sampling(num_inference_steps=STEPS).updated({"latents": path, **options})
    return np.rint(255 * generate(for_task(pipeline, sampling), sampling, [Sample(0, 0, prompt)])[0].frames)


def test_sample_i_starts_from_row_i(built, tmp_path):
    rows = noise(2, 4, 8, 8)
    save_file({"any name": rows}, tmp_path / "rows.safetensors")
    flags = ("--prompt", PROMPT, "--samples", 3, "--candidate", "reference", "--out", tmp_path / "run")
    bundle = built(unets.sd15, precision="int8", recipe="stock")
    assert command("compare", bundle, "--latents", tmp_path / "rows.safetensors", *flags) == 0
    actual = [saved_image(tmp_path / "run", index) for index in range(3)]
    assert same(actual[1], stock_image(unets.sd15(), latents=rows[1:]))
    assert same(actual[2], actual[0]) and not same(actual[1], actual[0])


def test_a_pipeline_with_no_latents_argument_takes_them_as_its_first_noise(tmp_path):
    np.save(tmp_path / "rows.npy", noise(1, 3, 8, 8).double().numpy())
    actual = first_image(unets.ddpm(), tmp_path / "rows.npy", prompt=None, scheduler="ddim")
    ddpm = unets.ddpm()
    ddim = diffusers.DDIMPipeline(ddpm.unet, ddpm.scheduler)
    assert same(actual, stock_image(ddim, seed=7, prompt=None))
    assert not same(actual, stock_image(ddim, seed=0, prompt=None))


def test_packed_latents_are_asked_for_as_the_pipeline_takes_them(tmp_path):
    np.save(tmp_path / "rows.npy", noise(1, 4, 8, 8).numpy())
    with pytest.raises(InputError, match=r"takes \(samples, 16, 16\)"):
        first_image(image_transformers.flux(), tmp_path / "rows.npy", height=16, width=16)


@pytest.mark.parametrize("make", [unets.sd15, unets.ddpm])
def test_build_refuses_the_wrong_shape_before_calibrating(tmp_path, capsys, make):
    np.save(tmp_path / "rows.npy", noise(1, 4, 12, 12).numpy())
    with pytest.raises(InputError, match=r"shape \(1, 4, 12, 12\), but .* takes \(samples, [34], 8, 8\)"):
        build_reference(make(), tmp_path / "b", latents=tmp_path / "rows.npy")
    assert "Calibrating" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.zeros((4, 8, 8)), r"takes \(samples, 4, 8, 8\)"),
        (np.zeros((0, 4, 8, 8)), "a row for each sample"),
        (np.full((1, 4, 8, 8), np.nan), "finite"),
        (np.zeros((1, 4, 8, 8), int), "floating-point"),
        (np.array([{}]), "not a .npy or .safetensors file of numbers"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, rows, message):
    np.save(tmp_path / "rows.npy", rows)
    with pytest.raises(InputError, match=message):
        first_image(unets.sd15(), tmp_path / "rows.npy")


@pytest.mark.parametrize("make", [unets.sd15, unets.sdxl])
def test_image_to_image_has_no_use_for_them(tmp_path, make):
    np.save(tmp_path / "rows.npy", noise(1, 4, 8, 8).numpy())
    picture(tmp_path / "image.png")
    with pytest.raises(InputError, match="--latents would have no effect"):
        first_image(make(), tmp_path / "rows.npy", image=tmp_path / "image.png")
