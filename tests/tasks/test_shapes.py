import shlex
from unittest import mock

import pytest

import trtcmp
from harness import building
from miniatures import unets
from tests.support.stock import (
    PROMPT,
    QUICK_FLAGS,
    build_reference,
    command,
    real_plan,
    reference_image,
    same,
    saved_image,
    stock_image,
)
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle

RANGES = {"batch_range": (1, 2), "height_range": "8:32", "width_range": "16:24", "height": 16, "width": 16}


def deep():
    """Its down factor is 8, so latents of 4 or 12 are no multiple of it."""
    return unets.sd15(
        block_out_channels=[16] * 4,
        down_block_types=["DownBlock2D"] * 4,
        up_block_types=["UpBlock2D"] * 4,
    )


@pytest.fixture(scope="module")
def ranged(saved, tmp_path_factory):
    options = {"precision": "fp8", "recipe": "stock", "calibration_size": 1}
    return building.build(saved(deep), tmp_path_factory.mktemp("ranged") / "b", **options, **RANGES)


def test_both_ends_are_checked_at_build(ranged):
    unet = open_bundle(ranged).manifest.variants["reference"].components["unet"]
    sample = unet.signature.inputs[0]
    assert (sample.min_shape, sample.shape, sample.max_shape) == ((2, 4, 4, 8), (2, 4, 8, 8), (4, 4, 16, 12))
    assert unet.checks["relative_l2"].keys() == {"least", "most"}


@pytest.mark.parametrize(("batch_size", "height", "width"), [(1, 8, 16), (1, 24, 24), (2, 32, 24)])
def test_every_size_in_range_matches_pytorch(ranged, tmp_path, batch_size, height, width):
    size = {"height": height, "width": width}
    report = trtcmp.compare(
        ranged, tmp_path, prompt=PROMPT, samples=batch_size, batch_size=batch_size, **size
    )
    last = batch_size - 1
    assert same(saved_image(tmp_path, last), stock_image(deep(), seed=last, **size))
    assert 20 < report.candidates["fp8"].metrics["psnr_db"].min < 100


@pytest.mark.slow
def test_a_real_plan_is_compiled_with_the_range_as_its_profile(ranged, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")  # read when Polygraphy is first imported
    from polygraphy.backend.trt import Profile

    unet = open_bundle(ranged).manifest.variants["fp8"].components["unet"]
    # Opening a plan takes a GPU, so the profile is read on its way to the compiler.
    with mock.patch.object(Profile, "add", autospec=True, side_effect=Profile.add) as add:
        assert real_plan(ranged, unet, tmp_path / "plan").stat().st_size > 50_000
    assert add.call_args_list[0].args[1:] == ("sample", (2, 4, 4, 8), (2, 4, 8, 8), (4, 4, 16, 12))


@pytest.mark.parametrize(
    ("flag", "value", "served", "remedy"),
    [
        ("--height", 40, "8 to 32", "--height-range 8:40"),
        ("--width", 8, "16 to 24", "--width-range 8:24"),
        ("--batch-size", 3, "1 to 2", "--batch-range 1:3"),
    ],
)
def test_a_request_outside_is_refused_with_its_remedy(
    ranged, saved, tmp_path, capsys, flag, value, served, remedy
):
    assert command("compare", ranged, "--out", tmp_path / "run", flag, value) == 2
    assert capsys.readouterr().err == (
        f"error: {flag} is {value}, but the engines in {ranged} serve {served}. "
        f"To serve it: trtcmp build {saved(deep)} --out {ranged} {remedy}\n"
    )
    assert not (tmp_path / "run").exists()


def test_the_remedy_works(saved, tmp_path):
    bundle = build_reference(saved(unets.ddpm), tmp_path / "my bundle")
    with pytest.raises(InputError, match="serve only 8") as refused:
        reference_image(bundle, tmp_path / "run", prompt=None, samples=1, height=12)
    _, *words = shlex.split(str(refused.value).partition("To serve it: ")[2])
    assert command(*words, *QUICK_FLAGS) == 0
    assert reference_image(bundle, tmp_path / "run", prompt=None, samples=1, height=12).shape == (12, 8, 3)


def test_a_size_in_range_that_the_model_cannot_take_is_refused(saved, tmp_path):
    bundle = build_reference(saved(unets.ddpm), tmp_path / "b", height=8, height_range="8:12")
    with pytest.raises(InputError, match="--height is 9, but must be a multiple of 2"):
        reference_image(bundle, tmp_path / "run", prompt=None, height=9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height_range": "32:16", "height": 16}, "must be LEAST:MOST"),
        ({"height_range": "16:32", "height": 64}, "give --height a value within it"),
        ({"height_range": "16:20", "height": 16, "width": 16}, "divisible by 8"),
    ],
)
def test_a_bad_range_is_refused_before_calibrating(tmp_path, capsys, options, message):
    with pytest.raises(InputError, match=message):
        build_reference(unets.sd15(), tmp_path / "b", **options)
    assert "Calibrating" not in capsys.readouterr().err
