import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants

from miniatures import unets
from tests.support import hub
from tests.support.checkpoints import assert_same_weights, loaded
from tests.support.stock import QUICK_FLAGS, command, reference_image, same, stock_image
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import resolve


@pytest.fixture
def server(tmp_path, monkeypatch):
    with hub.serving(monkeypatch, tmp_path / "hub") as started:
        yield started


@pytest.mark.slow
def test_a_revision_and_variant_are_pinned_and_work_offline(server, saved, tmp_path, monkeypatch, capsys):
    unets.sd21().to(torch.float16).save_pretrained(tmp_path / "v2", variant="fp16")
    server.repos["acme/tiny"] = {"main": saved(unets.sd15), "v2": tmp_path / "v2"}
    flags = ("build", "acme/tiny", "--out", tmp_path / "b", "--revision", "v2", *QUICK_FLAGS)
    assert command(*flags) == 2 and "--weight-variant" in capsys.readouterr().err
    assert command(*flags, "--weight-variant", "fp16") == 0
    assert open_bundle(tmp_path / "b").manifest.source.revision == hub.commit_of(tmp_path / "v2")

    server.repos["acme/tiny"] = {"main": tmp_path / "v2", "v2": saved(unets.sd15)}  # the tag moves on
    expected = stock_image(unets.sd21())
    assert same(reference_image(tmp_path / "b", tmp_path / "run"), expected)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert same(reference_image(tmp_path / "b", tmp_path / "run"), expected)

    token = os.environ["HF_TOKEN"]
    written = [file for name in ("b", "run") for file in (tmp_path / name).rglob("*") if file.is_file()]
    assert f"Bearer {token}" in server.tokens and token not in "".join(capsys.readouterr())
    assert not any(token.encode() in file.read_bytes() for file in written)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["acme/missing"], "no diffusers model of that name"),
        (["acme/gated"], "is gated"),
        (["acme/empty"], "no diffusers model of that name"),
        (["acme/tiny", "--revision", "v9"], "no such revision"),
        (["acme/tiny", "--weight-variant", "fp4"], "--weight-variant"),
        (["acme/tiny", "--pipeline-config", "acme/tiny"], "--pipeline-config would have no effect"),
        (["./missing"], "does not exist"),
        (["missing.safetensors"], "does not exist"),
        (["a/b/c"], "is not a Hub id"),
        (["empty"], "it has no model_index.json"),
        (["empty", "--revision", "v1"], "--revision is for a Hub id"),
        (["notes.txt"], "is not a checkpoint"),
        (["http://me:hf_secret@127.0.0.1/acme/tiny"], "Addresses are not fetched"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused(server, saved, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").touch()
    server.repos |= {"acme/tiny": {"main": saved(unets.ddpm)}, "acme/gated": "gated"}
    server.repos["acme/empty"] = {"main": tmp_path / "empty"}
    assert command("build", *words, *QUICK_FLAGS) == 2
    said = capsys.readouterr().err
    assert message in said and "Traceback" not in said and "hf_secret" not in said


def test_offline_an_unseen_model_is_refused(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        resolve("acme/tiny")


def test_a_malformed_token_is_not_quoted(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\x0bvalue")
    with pytest.raises(InputError) as refused:
        resolve("acme/tiny")
    assert "secret" not in str(refused.value)


def test_pickled_weights_need_their_flag(server, tmp_path):
    unets.ddpm().save_pretrained(tmp_path / "old", safe_serialization=False)
    server.repos["acme/old"] = {"main": tmp_path / "old"}
    for model in (tmp_path / "old", "acme/old"):
        with pytest.raises(InputError, match="--allow-pickle"):
            load_pipeline(resolve(model), torch.float32)
        loaded = load_pipeline(resolve(model, allow_pickle=True), torch.float32)
        torch.testing.assert_close(loaded.unet.state_dict(), unets.ddpm().unet.state_dict())


@pytest.mark.parametrize(
    ("key", "base", "file"),
    [("_class_name", "DDPMPipeline", "own_pipeline.py"), ("unet", "UNet2DModel", "unet/own_unet.py")],
)
def test_remote_code_runs_only_with_its_flag(saved, tmp_path, monkeypatch, capsys, key, base, file):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    model, ran = shutil.copytree(saved(unets.ddpm), tmp_path / "model"), tmp_path / "ran"
    (model / file).write_text(
        f"import diffusers\nopen({str(ran)!r}, 'w').close()\nclass Own(diffusers.{base}): pass\n"
    )
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {key: [(model / file).stem, "Own"]}))
    flags = ("build", model, "--out", tmp_path / "b", *QUICK_FLAGS)
    assert command(*flags) == 2 and not ran.exists()
    assert "--trust-remote-code" in capsys.readouterr().err
    try:
        assert command(*flags, "--trust-remote-code") == 0 and ran.exists()
        actual = reference_image(tmp_path / "b", tmp_path / "run", prompt=None, samples=1)
    finally:
        for name in [name for name in sys.modules if name.startswith("diffusers_modules")]:
            del sys.modules[name]
    assert same(actual, stock_image(unets.ddpm(), prompt=None))


@pytest.mark.parametrize(
    "damaged", ["model_index.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"]
)
def test_a_damaged_folder_is_refused(saved, tmp_path, damaged):
    model = shutil.copytree(saved(unets.ddpm), tmp_path / "model")
    (model / damaged).write_bytes((model / damaged).read_bytes()[:-20])
    assert command("build", model, "--out", tmp_path / "b", *QUICK_FLAGS) == 2


def test_resolving_imports_no_torch(saved, tmp_path):
    (tmp_path / "net").mkdir()
    (tmp_path / "net/config.json").write_text('{"_class_name": "ControlNetModel"}')
    (tmp_path / "a.safetensors").touch()
    script = (
        "import sys; from trtcmp._core.loaders.source import resolve;"
        "resolve('a.safetensors', config=sys.argv[1], lora=['a.safetensors:2'], controlnet=['net']);"
        "print(sorted({'torch', 'diffusers', 'transformers'} & sys.modules.keys()))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, saved(unets.sd15)], cwd=tmp_path, capture_output=True
    )
    assert done.stdout.strip() == b"[]", done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(saved, tmp_path, encoding):
    model = shutil.copytree(saved(unets.sd15), tmp_path / "model")
    for name in ("model_index.json", "scheduler/scheduler_config.json", "unet/config.json"):
        (model / name).write_text((model / name).read_text(), encoding=encoding)
    assert_same_weights(loaded(model), unets.sd15())
