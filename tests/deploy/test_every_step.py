"""What a variant that skips steps does with a call that its schedule was not fitted to."""

import shutil

import numpy as np
import pytest
from PIL import Image

import trtcmp
from harness.building import stages_in_process
from harness.calling import image
from miniatures import unets
from tests.support.stock import PROMPT, saved_image
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle

NAME = "fast"
SAMPLING = {"scheduler": "ddim", "num_inference_steps": 6, "height": 8, "width": 8}


@pytest.fixture(scope="module")
def skipping(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skipping")
    bundle = shutil.copytree(built(unets.sd15, precision="none", **SAMPLING), folder / "bundle")
    few = {"fit_samples": 2, "search_samples": 1, "confirm_samples": 1}
    with stages_in_process(real_plans=False):
        trtcmp.tune(bundle, "reference", computed_steps=3, name=NAME, out=folder / "out", **few)
    return bundle


@pytest.fixture
def as_default(skipping, tmp_path):
    bundle = shutil.copytree(skipping, tmp_path / "bundle")
    manifest = open_bundle(bundle).manifest.with_(default_variant=NAME)
    (bundle / "manifest.json").write_text(manifest.model_dump_json())
    return bundle


@pytest.mark.parametrize("loop", ["pipeline", "fused"])
def test_the_default_variant_runs_every_step_and_says_so(as_default, loop, capsys):
    fast, parent = (trtcmp.load(as_default, name, loop=loop) for name in (NAME, "reference"))
    skipped = image(fast, PROMPT)
    assert fast.trtcmp.unskipped_reason is None and not np.array_equal(skipped, image(parent, PROMPT))
    for _ in range(2):
        assert np.array_equal(*(image(caller, PROMPT, num_inference_steps=5) for caller in (fast, parent)))
    assert "num_inference_steps 6, not 5" in fast.trtcmp.unskipped_reason
    assert capsys.readouterr().err.count("Every step was computed") == 1
    assert np.array_equal(image(fast, PROMPT), skipped) and fast.trtcmp.unskipped_reason is None


def test_generate_falls_back_but_compare_never_does(as_default, tmp_path):
    for name in (NAME, "reference"):
        trtcmp.generate(as_default, tmp_path / name, variant=name, prompt=PROMPT, num_inference_steps=5)
    assert np.array_equal(saved_image(tmp_path, side=NAME), saved_image(tmp_path))
    with pytest.raises(InputError, match="num_inference_steps 6, not 5") as refusal:
        trtcmp.compare(as_default, tmp_path / "run", candidate=NAME, samples=1, num_inference_steps=5)
    assert refusal.value.option == "num_inference_steps"


def test_another_variant_refuses_an_edit_as_an_edit(skipping, tmp_path):
    Image.new("RGB", (8, 8), "red").save(photo := tmp_path / "photo.png")
    with pytest.raises(InputError, match=r"The variant reference computes every step.*--image") as refusal:
        trtcmp.generate(skipping, tmp_path / "out", variant=NAME, prompt=PROMPT, image=photo)
    assert refusal.value.option == "image"
    assert refusal.value.reason.endswith("fitted to: text-to-image, not editing an image.")
