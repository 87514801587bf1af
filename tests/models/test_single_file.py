"""Checkpoints in one file, whose other components come from --pipeline-config or from the Hub."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from miniatures import unets
from tests.support import hub
from tests.support.stock import QUICK_FLAGS, build_reference, command, reference_image, same, stock_image
from trtcmp import InputError
from trtcmp._core.loaders.loading import load_pipeline, natural_dtype
from trtcmp._core.loaders.source import resolve

# From diffusers' names to the original ones, for a UNet of two levels with one layer in each.
_UNET_NAMES = {
    r"^time_embedding.linear_1": "time_embed.0",
    r"^time_embedding.linear_2": "time_embed.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).conv1": r"\1.in_layers.2",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"(resnets.\d).conv2": r"\1.out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"^down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"^down_blocks.(\d).(\w+).0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'attentions')}",
    r"^mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"^mid_block.attentions.0": "middle_block.1",
    r"^up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"^up_blocks.(\d).(\w+).(\d)": lambda m: (
        f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'attentions')}"
    ),
}


def fine_tuned():
    """Return unets.sd15 with the same VAE, and another UNet and text encoder."""
    pipeline = unets.sd15()
    pipeline.unet, pipeline.text_encoder = unets.conditional_unet(), unets.clip_encoder()
    return pipeline


def original_layout(pipeline):
    text = pipeline.text_encoder.state_dict()
    tensors = {f"cond_stage_model.transformer.text_model.{name}": tensor for name, tensor in text.items()}
    for name, tensor in pipeline.unet.state_dict().items():
        for pattern, replacement in _UNET_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[f"model.diffusion_model.{name}"] = tensor
    return tensors


@pytest.fixture
def checkpoint(tmp_path):
    save_file(original_layout(fine_tuned()), tmp_path / "tuned.safetensors")
    return tmp_path / "tuned.safetensors"


def test_the_file_gives_what_it_holds_and_the_config_the_rest(saved, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(saved(unets.sd15), tmp_path / "config")
    for component in ("unet", "text_encoder"):
        next((config / component).glob("*.safetensors")).unlink()
    assert command("build", checkpoint.name, "--pipeline-config", "config", *QUICK_FLAGS) == 0
    assert same(reference_image(tmp_path / "engines/tuned", tmp_path / "run"), stock_image(fine_tuned()))

    moved = checkpoint.rename(tmp_path / "moved.safetensors")
    with pytest.raises(InputError, match=r"is gone. Give its new place with --model"):
        reference_image(tmp_path / "engines/tuned", tmp_path / "run")
    assert same(
        reference_image(tmp_path / "engines/tuned", tmp_path / "run", model=moved), stock_image(fine_tuned())
    )


def test_a_denoiser_alone_keeps_its_stored_type(saved, tmp_path):
    weights = fine_tuned().unet.bfloat16().state_dict()
    save_file(weights, tmp_path / "unet.safetensors")
    source = resolve(tmp_path / "unet.safetensors", config=saved(unets.sd15))
    assert natural_dtype(source) == "bfloat16"
    torch.testing.assert_close(load_pipeline(source, torch.bfloat16).unet.state_dict(), weights)


def test_a_known_layout_needs_no_config_and_fetches_only_what_it_lacks(saved, tmp_path, monkeypatch):
    repo, pipeline = "stable-diffusion-v1-5/stable-diffusion-v1-5", fine_tuned()
    tensors = original_layout(pipeline)
    save_file(
        tensors | {"model.diffusion_model.output_blocks.11.0.skip_connection.weight": torch.ones(1)},
        tmp_path / "v1.safetensors",
    )
    save_file(tensors, tmp_path / "tuned.safetensors")
    with hub.serving(monkeypatch, tmp_path / "hub") as server:
        server.repos[repo] = {"main": saved(unets.sd15)}
        assert resolve(tmp_path / "v1.safetensors").config.model == repo
        with pytest.raises(InputError, match="Give --pipeline-config"):
            resolve(tmp_path / "tuned.safetensors")
        loaded = load_pipeline(resolve(tmp_path / "tuned.safetensors", config=repo), torch.float32)
    assert same(stock_image(loaded), stock_image(pipeline))
    assert [name for name in server.fetched if name.endswith(".safetensors")] == [
        f"{repo}/vae/diffusion_pytorch_model.safetensors"
    ]


def test_a_safety_checker_is_never_dropped(saved, checkpoint, tmp_path):
    config = shutil.copytree(saved(unets.sd15), tmp_path / "config")
    index = json.loads((config / "model_index.json").read_text())
    index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    (config / "model_index.json").write_text(json.dumps(index))
    (config / "safety_checker").mkdir()
    (config / "safety_checker/config.json").write_text('{"model_type": "clip"}')
    with pytest.raises(InputError, match=r"safety_checker.*put those weights there"):
        load_pipeline(resolve(checkpoint, config=config), torch.float32)


def test_a_file_that_does_not_match_is_refused(saved, checkpoint, tmp_path):
    with pytest.raises(InputError, match=r"does not hold the .* describes.*Check --pipeline-config"):
        build_reference(checkpoint, tmp_path / "b", pipeline_config=saved(unets.sdxl))
    tensors = original_layout(fine_tuned())
    del tensors["model.diffusion_model.out.2.weight"]
    save_file(tensors, checkpoint)
    with pytest.raises(InputError, match="does not hold the unet"):
        build_reference(checkpoint, tmp_path / "b", pipeline_config=saved(unets.sd15))
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(InputError, match="is damaged"):
        build_reference(checkpoint, tmp_path / "b", pipeline_config=saved(unets.sd15))


def test_a_pickled_file_needs_its_flag(saved, tmp_path):
    torch.save({"state_dict": original_layout(fine_tuned())}, tmp_path / "tuned.ckpt")
    with pytest.raises(InputError, match="--allow-pickle"):
        resolve(tmp_path / "tuned.ckpt", config=saved(unets.sd15))
    source = resolve(tmp_path / "tuned.ckpt", config=saved(unets.sd15), allow_pickle=True)
    assert same(stock_image(load_pipeline(source, torch.float32)), stock_image(fine_tuned()))
