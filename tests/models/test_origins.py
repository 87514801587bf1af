"""What commands say of the files behind a bundle: where they are, that they changed, and that they run."""

import json
import os
import re
import shutil
import sys
from unittest import mock

import pytest

import trtcmp
from miniatures import unets
from tests.support.checkpoints import original, tuned, written
from tests.support.stock import QUICK_FLAGS, build_reference, command
from trtcmp._compare import reference_checks

ONE = ("--samples", 1)
TUNE = ("tune", "--variant", "int8", "--min-psnr", 30)
READERS = (["generate", *ONE], ["compare", *ONE, "--candidate", "reference"], ["pack"])


def test_each_component_s_file_is_named_and_so_is_a_change(saved, tmp_path, capsys):
    base, pipeline = shutil.copytree(saved(unets.sd15), tmp_path / "base"), unets.sd15()
    file = written(tmp_path / "tuned.safetensors", original(tuned(pipeline.unet)))
    bundle = build_reference(file, tmp_path / "b", pipeline_config=base)
    capsys.readouterr()
    assert command("inspect", bundle, "--json") == 0
    assert json.loads(capsys.readouterr().out)["origins"] == {
        "unet": [str(file)],
        "vae": [str(base / "vae/diffusion_pytorch_model.safetensors")],
        "text_encoder": [str(encoder := base / "text_encoder/model.safetensors")],
    }
    (base / "unet/diffusion_pytorch_model.safetensors").unlink()  # which was never read
    assert command("generate", bundle, "--out", tmp_path / "before", *ONE) == 0
    assert "changed" not in capsys.readouterr().err

    tuned(pipeline.text_encoder).save_pretrained(base / "text_encoder")
    for words in READERS:
        assert command(*words, bundle, "--out", tmp_path / words[0]) == 2
        assert f"was built, in: {encoder}. " in capsys.readouterr().err


def test_a_model_in_the_sources_place_may_differ_except_in_an_engines_weights(built, saved, tmp_path):
    bundle, pipeline = built(unets.sd15, precision="int8", recipe="stock"), unets.sd15()
    moved = shutil.copytree(saved(unets.sd15), tmp_path / "moved")
    tuned(pipeline.text_encoder).save_pretrained(moved / "text_encoder")
    report = trtcmp.compare(bundle, tmp_path / "run", model=moved, samples=1, candidate="reference")
    assert any("text_encoder weights" in note for note in report.notes)
    assert report.reference.end_to_end.psnr_db is None
    tuned(pipeline.unet).save_pretrained(moved / "unet")
    with pytest.raises(trtcmp.InputError, match="in the weights of: unet"):
        trtcmp.pack(bundle, tmp_path / "pack", model=moved)


def test_the_reference_is_held_to_a_whole_sample_of_its_pipeline(built, tmp_path, monkeypatch):
    def compared(name):
        monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / f"{name}-cache"))
        return trtcmp.compare(bundle, tmp_path / name, samples=1, candidate="reference")

    bundle = built(unets.ddpm, precision="int8")
    psnr_db = compared("right").reference.end_to_end.psnr_db
    assert (
        psnr_db > 45 and f"{psnr_db:.1f} dB from the pipeline" in (tmp_path / "right/report.html").read_text()
    )
    stock = reference_checks.eager_frames
    monkeypatch.setattr(reference_checks, "eager_frames", lambda bundle: 255 - stock(bundle))
    wrong = compared("wrong")
    assert wrong.verdict == "fail" and "whole sample" in wrong.reference.gates[0].detail


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """Forgets the code that diffusers has imported, each time that it is called."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("diffusers_modules")]:
            del sys.modules[name]

    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield forget
    forget()


def test_code_and_pickles_are_named_and_can_be_refused(tmp_path, own_modules, capsys):
    model, ran, bundle = tmp_path / "model", tmp_path / "ran", tmp_path / "b"
    unets.sd15().save_pretrained(model, safe_serialization=False)
    (model / "own.py").write_text(
        f"import diffusers\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(diffusers.StableDiffusionPipeline): pass\n"
    )
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"_class_name": ["own", "Own"]}))
    build_reference(model, bundle, trust_remote_code=True, allow_pickle=True)
    ran.unlink()
    own_modules()
    for words in (["inspect"], ["verify"], ["compile", "--target", "sm120"]):
        assert command(*words, bundle) == 0
    command("export-triton", bundle, "--out", tmp_path / "triton")

    files = {"trust-remote-code": "own.py", "allow-pickle": "vae/diffusion_pytorch_model.bin"}
    for words in (*READERS, TUNE):
        for flag, file in files.items():
            capsys.readouterr()
            assert command(*words, bundle, "--out", tmp_path / "out", f"--no-{flag}") == 2
            assert re.search(f"error: .*{file}.*--no-{flag} forbids", capsys.readouterr().err)
    assert not ran.exists()
    assert command("generate", bundle, "--out", tmp_path / "out", *ONE) == 0 and ran.exists()
    said = capsys.readouterr().err
    for file in files.values():
        assert re.search(f"About to .*{file}.*You allowed these very files", said)

    def refusal(*flags, subject=bundle):
        ran.unlink(missing_ok=True)
        own_modules()
        assert command("generate", subject, "--out", tmp_path / "refused", *flags) == 2 and not ran.exists()
        return capsys.readouterr().err

    with mock.patch("os.getuid", return_value=os.getuid() + 1):  # another user of the same cache
        assert "own.py, and you have not allowed" in refusal()
    with mock.patch.dict(os.environ, TRTCMP_CACHE=str(tmp_path / "another machine")):
        received = shutil.copytree(bundle, tmp_path / "received")
        manifest = json.loads((received / "manifest.json").read_text())
        manifest["source"] |= {"trust_remote_code": True, "allow_pickle": True}  # as releases stored them
        (received / "manifest.json").write_text(json.dumps(manifest))
        assert "own.py, and you have not allowed" in refusal(subject=received)
        assert "Pass --allow-pickle" in refusal("--trust-remote-code", subject=received)
        both = ("--trust-remote-code", "--allow-pickle")
        assert command("generate", received, "--out", tmp_path / "trusted", *ONE, *both) == 0

    moved = shutil.copytree(model, tmp_path / "moved")
    assert command("generate", bundle, "--out", tmp_path / "same bytes", *ONE, "--model", moved) == 0
    tuned(unets.sd15().vae).save_pretrained(moved / "vae", safe_serialization=False)
    assert "Pass --allow-pickle" in refusal("--model", moved)
    with (model / "own.py").open("a") as code:
        code.write("# changed since the build\n")
    assert "own.py, and you have not allowed" in refusal()


@pytest.mark.parametrize(
    "words",
    [
        ["build", *QUICK_FLAGS, "--out"],
        ["build", *QUICK_FLAGS, "--timing-cache"],
        ["build", *QUICK_FLAGS, "TRTCMP_CACHE"],
        *([name, "--out"] for name in ("generate", "compare", "pack")),
        [*TUNE, "--out"],
    ],
    ids=lambda words: f"{words[0]} {words[-1]}",
)
def test_a_folder_that_cannot_be_written_is_named_with_what_chose_it(
    saved, built, tmp_path, monkeypatch, capsys, words
):
    subject = saved(unets.ddpm) if words[0] == "build" else built(unets.ddpm, precision="int8")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    *words, chooser = words
    if chooser.isupper():
        monkeypatch.setenv(chooser, "file/inside")
    assert command(*words, subject, *([] if chooser.isupper() else [chooser, "file/inside"])) == 2
    assert re.search(f"error: Cannot write in file.* {chooser}", capsys.readouterr().err)
