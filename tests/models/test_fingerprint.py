"""Engines that were judged in one model vouch for no other."""

import shutil
import subprocess
import sys

import diffusers
import pytest
import torch

import trtcmp
from harness.building import stages_in_process
from miniatures import unets
from tests.support.deploying import flip_a_byte
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._util.files import cache_dir

ONE = {"samples": 1, "gate": "none"}
CHANGED = "text_encoder weights, vae weights"


def other():
    pipeline = unets.sd15()
    torch.manual_seed(9)
    pipeline.register_modules(vae=unets.image_vae(), text_encoder=unets.clip_encoder())
    return pipeline


@pytest.fixture(scope="module")
def bundle(built):
    return built(unets.sd15, precision="int8", recipe="stock")


@pytest.fixture(scope="module")
def run(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trtcmp.compare(bundle, folder, **ONE)
    return folder


@pytest.fixture
def verify(capsys):
    def call(deployed, run):
        capsys.readouterr()
        return command("verify", deployed, "--report", run, "--graphs"), capsys.readouterr().out

    return call


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("vae/diffusion_pytorch_model.safetensors", "vae weights"),
        ("text_encoder/model.safetensors", "text_encoder weights"),
        ("tokenizer/tokenizer.json", "tokenizer"),
        ("scheduler/scheduler_config.json", "scheduler"),
        ("unet/config.json", "unet"),
        ("unet/diffusion_pytorch_model.safetensors", ""),
    ],
)
def test_all_but_an_engines_weights_count(bundle, saved, tmp_path, file, changed):
    opened, moved = open_bundle(bundle), shutil.copytree(saved(unets.sd15), tmp_path / "moved")
    assert fingerprint(opened, moved) == fingerprint(opened) == opened.manifest.source.fingerprint
    flip_a_byte(moved / file)
    assert fingerprint(opened, moved).differences(fingerprint(opened)) == changed
    assert fingerprint(opened, moved, eager=True) != fingerprint(opened, eager=True)


def test_a_packs_own_copy_is_the_same_model(bundle, run, tmp_path, verify):
    packed = trtcmp.pack(trtcmp.pack(bundle, tmp_path / "first"), tmp_path / "packed")
    opened = open_bundle(bundle)
    assert fingerprint(open_bundle(packed)) == fingerprint(opened, packed / "source") == fingerprint(opened)
    status, text = verify(packed, run)
    assert status == 0 and "the rest of the model: is the one judged" in text
    assert trtcmp.compare(packed, tmp_path / "run", baseline=run, **ONE).verdict == "pass"
    code = "import sys, trtcmp; *deployed, run = sys.argv[1:]; "
    code += "[trtcmp.verify(path, report=run, graphs=True) for path in deployed]; "
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, bundle, packed, run], check=True)


def test_a_pack_of_another_model_fails_until_it_is_judged(bundle, run, saved, tmp_path, verify, capsys):
    packed = trtcmp.pack(bundle, tmp_path / "packed", model=saved(other))
    assert CHANGED in capsys.readouterr().err
    status, text = verify(packed, run)
    assert status == 1 and CHANGED in text
    trtcmp.compare(bundle, tmp_path / "run", model=saved(other), **ONE)
    assert verify(packed, tmp_path / "run")[0] == 0
    assert verify(bundle, tmp_path / "run")[0] == 1


def test_an_object_is_held_to_runs_of_an_object(bundle, run, saved, tmp_path, verify):
    loaded = diffusers.DiffusionPipeline.from_pretrained(saved(unets.sd15))
    loaded.register_modules(text_encoder=unets.sd15().text_encoder)  # one that was never saved
    before = trtcmp.pack(bundle, tmp_path / "before", model=loaded)
    trtcmp.compare(bundle, tmp_path / "run", model=loaded, **ONE)
    after = trtcmp.pack(bundle, tmp_path / "after", model=loaded)
    assert verify(before, tmp_path / "run")[0] == verify(after, tmp_path / "run")[0] == 0
    assert verify(trtcmp.pack(bundle, tmp_path / "other", model=other()), tmp_path / "run")[0] == 1
    status, text = verify(after, run)
    assert status == 1 and "given as folder there, and as object here" in text


def test_a_run_of_another_model_is_no_baseline(bundle, run, saved, tmp_path):
    with pytest.raises(InputError, match=CHANGED):
        trtcmp.compare(bundle, tmp_path / "run", model=saved(other), baseline=run, **ONE)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_tune_measures_and_calibrates_another_model_anew(bundle, saved, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    few = {
        "min_quantized": 0.1,
        "groups": 2,
        "rank_samples": 1,
        "confirm_samples": 1,
        "out": tmp_path / "out",
    }
    with stages_in_process(real_plans=False):
        first = trtcmp.tune(copy, "int8", **few)
        calibrations = set(cache_dir("calibration").iterdir())
        second = trtcmp.tune(copy, "int8", model=saved(other), **few)
    assert first.trials[0].psnr_db.mean != second.trials[0].psnr_db.mean
    assert set(cache_dir("calibration").iterdir()) > calibrations
