"""What was given to `build` reaches neither whoever gets a pack nor a server's clients."""

import io

import diffusers
import numpy as np
import openai
import pytest
from PIL import Image

import trtcmp
from harness.building import build
from harness.calling import image
from harness.serving import serving
from miniatures import unets
from miniatures.adapters import random_lora
from tests.support.deploying import files_in
from tests.support.stock import PROMPT, command, picture, saved_image
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle

EDIT = {"precision": "int8", "recipe": "stock", "num_inference_steps": 4, "pipeline_args": {"strength": 0.5}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The builder's folder. Its name, its prompts and its photo's EXIF all say SECRET."""
    home = tmp_path_factory.mktemp("SECRET")
    unets.sd15().save_pretrained(home / "model")
    (home / "SECRET.txt").write_text("a portrait of SECRET\na logo for SECRET\n")
    (exif := Image.Exif())[315] = "SECRET"
    picture(home / "photo.png").save(home / "photo.jpg", exif=exif)
    lora = random_lora(unets.sd15(), ["text_encoder"], home / "SECRET.safetensors")
    inputs = {"calibration_prompts": home / "SECRET.txt", "image": home / "photo.jpg", "lora": lora}
    build(home / "model", home / "bundle", **inputs, **EDIT)
    return home


def holding_the_secret(folder):
    return [name for name in files_in(folder) if b"SECRET" in (folder / name).read_bytes()]


def test_a_pack_holds_no_prompt_picture_or_path_and_takes_its_users_picture(home, tmp_path):
    pack = trtcmp.pack(home / "bundle", tmp_path / "pack")
    assert not holding_the_secret(pack)
    assert not [name for name in files_in(pack) if name.startswith(("controls/", "source/inputs/"))]
    with pytest.raises(InputError, match="Give your own as --image"):
        trtcmp.generate(pack, tmp_path / "none", prompt=PROMPT)
    theirs = picture(tmp_path / "theirs.png", seed=1)
    for name, bundle in (("packed", pack), ("built", home / "bundle")):
        trtcmp.generate(bundle, tmp_path / name, prompt=PROMPT, image=tmp_path / "theirs.png")
    assert np.array_equal(saved_image(tmp_path, side="packed"), saved_image(tmp_path, side="built"))
    loaded = trtcmp.load(pack)
    assert isinstance(loaded, diffusers.StableDiffusionImg2ImgPipeline)
    assert np.array_equal(image(loaded, PROMPT, image=theirs), saved_image(tmp_path, side="built"))

    report = trtcmp.compare(pack, tmp_path / "run", samples=1, image=tmp_path / "theirs.png")
    assert "Not measured: reference_vs_pytorch" in report.reason
    assert command("verify", pack, "--report", tmp_path / "run", "--graphs") == command("inspect", pack) == 0
    with pytest.raises(InputError, match="Use the bundle that it was packed from"):
        trtcmp.compare(pack, tmp_path / "run", samples=1, image=tmp_path / "theirs.png", noise_floor=True)


def test_they_are_packed_if_asked_for_and_packing_again_takes_them_out(home, tmp_path):
    whole = trtcmp.pack(home / "bundle", tmp_path / "whole", with_build_inputs=True)
    assert (whole / "source/inputs/image.jpg").read_bytes() == (home / "photo.jpg").read_bytes()
    assert (
        open_bundle(whole).manifest.variants["int8"].calibration.samples[0].prompt == "a portrait of SECRET"
    )
    assert trtcmp.compare(whole, tmp_path / "run", samples=1).reference.end_to_end.psnr_db > 45
    again = trtcmp.pack(whole, tmp_path / "again")
    assert holding_the_secret(whole) and not holding_the_secret(again)


def test_a_pack_that_is_not_self_contained_keeps_only_where_its_source_is(home, tmp_path):
    manifest = open_bundle(trtcmp.pack(home / "bundle", tmp_path / "pack", self_contained=False)).manifest
    assert manifest.source.model == str(home / "model")
    assert "SECRET" not in manifest.model_dump_json(exclude={"source"})


@pytest.mark.slow
def test_a_server_does_not_edit_the_builders_photo(home, tmp_path):
    picture(tmp_path / "theirs.png", seed=1).save(upload := io.BytesIO(), "PNG")
    trtcmp.generate(home / "bundle", tmp_path / "out", prompt=PROMPT, image=tmp_path / "theirs.png")
    with serving(trtcmp.pack(home / "bundle", tmp_path / "pack"), tmp_path / "log") as server:
        with pytest.raises(openai.BadRequestError, match="Send one to /v1/images/edits"):
            server.images(PROMPT)
        (edited,) = server.images(PROMPT, image=("theirs.png", upload.getvalue()), seed=0)
        assert "SECRET" not in server.http.get("/v1/models").text
    assert np.array_equal(edited, saved_image(tmp_path, side="out"))
