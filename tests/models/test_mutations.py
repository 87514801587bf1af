"""Whatever is done to a file's tensors, the result is the right image or exit status 2."""

import functools
import random

import pytest
import torch

from miniatures import image_transformers as images
from miniatures import unets
from tests.support.checkpoints import loaded, original, tuned, written
from tests.support.stock import QUICK_FLAGS, command, stock_image
from trtcmp import InputError
from trtcmp._core.loaders.loading import check_files
from trtcmp._core.loaders.source import resolve

SEEDS = range(12)
LAYER = "transformer_blocks.0.attn.{}"


def renamed(key, choose):
    words = key.split(".")
    at = choose(range(len(words)))
    words[at : at + 1] = choose([[], [words[at] + "x"], [words[at], "7"], ["module", words[at]]])
    return ".".join(words)


def reshaped(tensor, choose):
    flat = tensor.flatten()
    shapes = [flat, tensor[None], tensor[..., None, None], tensor.reshape(tensor.shape[::-1])]
    return choose([*shapes, torch.cat([flat, flat]), flat[1:]])


def mutated(tensors, seed):
    choose, tensors = random.Random(seed).choice, dict(tensors)
    key = choose(sorted(tensors))
    match seed % 4:
        case 0:
            tensors[renamed(key, choose)] = tensors.pop(key)
        case 1:
            del tensors[key]
        case 2:
            tensors[choose([renamed(key, choose), "model_ema.decay"])] = tensors[key]
        case 3:
            tensors[key] = reshaped(tensors[key], choose)
    return tensors


def image_or_refusal(tmp_path, model, *, config=None, lora=None):
    try:
        return stock_image(loaded(model, config=config, lora=lora), num_inference_steps=1)
    except InputError:
        flags = ["--pipeline-config", config] if config else ["--lora", lora] if lora else []
        assert command("build", model, "--out", tmp_path / "b", *flags, *QUICK_FLAGS) == 2
        return None


@functools.cache
def fine_tuned(make):
    pipeline = make()
    denoiser = tuned(getattr(pipeline, "unet", None) or pipeline.transformer)
    tensors = original(denoiser, "model.diffusion_model.") | original(
        tuned(pipeline.vae), "first_stage_model."
    )
    return tensors, stock_image(pipeline, num_inference_steps=1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [unets.sd15, images.sd3])
def test_a_checkpoint(make, saved, tmp_path, seed):
    tensors, expected = fine_tuned(make)
    file = written(tmp_path / "a.safetensors", mutated(tensors, seed))
    actual = image_or_refusal(tmp_path, file, config=saved(make))
    assert actual is None or abs(actual - expected).max() <= 1


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_an_adapter(saved, tmp_path, seed):
    """An adapter with no alpha is valid too, and what is not fused must be listed."""
    pipeline, tensors = images.sd3(), {}
    layers = {f"transformer.{LAYER.format(name)}": LAYER.format(name) for name in ("to_v", "to_out.0")}
    for name in layers:
        factors = {"lora_up.weight": torch.randn(32, 4), "lora_down.weight": torch.randn(4, 32)}
        tensors |= {
            f"{name}.{role}": tensor for role, tensor in (factors | {"alpha": torch.tensor(2.0)}).items()
        }
    stored = mutated(tensors, seed)
    file = written(tmp_path / "a.safetensors", stored)
    if (actual := image_or_refusal(tmp_path, saved(images.sd3), lora=file)) is None:
        return
    for name, layer in layers.items():
        scale = float(stored[f"{name}.alpha"]) / 4 if f"{name}.alpha" in stored else 1
        change = tensors[f"{name}.lora_up.weight"] @ tensors[f"{name}.lora_down.weight"]
        pipeline.transformer.get_submodule(layer).weight.data += scale * change
    assert abs(actual - stock_image(pipeline, num_inference_steps=1)).max() <= 1
    (match,) = check_files(resolve(saved(images.sd3), lora=[file]))
    lost = tensors.keys() - stored.keys()
    for key in stored.keys() - tensors.keys():
        assert key.startswith(match.left_out) or any("lora_" in name for name in lost)  # another spelling
