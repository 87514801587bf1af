"""Each kind of adapter, held to its format's arithmetic or to PEFT's own merge."""

import copy
import json

import peft
import pytest
import torch

from miniatures import image_transformers as images
from miniatures import unets
from miniatures import video_transformers as videos
from tests.support import hub
from tests.support.checkpoints import assert_same_weights, loaded, original, written
from trtcmp import InputError
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import resolve
from trtcmp._core.pipelines.components import PipelineComponent

LINEAR = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"
CONV = "mid_block.resnets.0.conv1"
STRENGTH = 0.7


def kohya(layer, tensors, prefix="lora_unet_"):
    return {f"{prefix}{layer.replace('.', '_')}.{role}": torch.as_tensor(t) for role, t in tensors.items()}


def low_rank(weight, rank=4):
    """Return two random factors for `weight`, and their product."""
    up, down = torch.randn(len(weight), rank) / 4, torch.randn(rank, *weight.shape[1:]) / 4
    return up, down, (up @ down.flatten(1)).view_as(weight)


def lora(weight, rank=4, alpha=2.0):
    up, down, product = low_rank(weight, rank)
    up = up.view(*up.shape, *[1] * (weight.ndim - 2))
    return {"lora_up.weight": up, "lora_down.weight": down, "alpha": alpha}, product * alpha / rank


def loha(weight):
    (a, b, first), (c, d, second) = low_rank(weight), low_rank(weight)
    factors = {"hada_w1_a": a, "hada_w1_b": b.flatten(1), "hada_w2_a": c, "hada_w2_b": d.flatten(1)}
    return factors | {"alpha": 2.0}, first * second / 2


def lokr(weight):
    small = torch.randn(4, 8, *[1] * (weight.ndim - 2))
    a, b, large = low_rank(weight[:8, :4], rank=2)
    factors = {"lokr_w1": small.view(4, 8), "lokr_w2_a": a, "lokr_w2_b": b.flatten(1), "alpha": 1.0}
    return factors, torch.kron(small, large) / 2


def full_lokr(weight):
    """Make a LoKr with no low-rank factor, for which LyCORIS ignores the alpha."""
    small, large = torch.randn(4, 8, *[1] * (weight.ndim - 2)), torch.randn(8, 4, *weight.shape[2:])
    return {"lokr_w1": small.view(4, 8), "lokr_w2": large, "alpha": 1e10}, torch.kron(small, large)


@pytest.mark.parametrize("dora_axis", [None, 0, 1])
@pytest.mark.parametrize("kind", [lora, loha, lokr, full_lokr])
def test_lycoris(saved, tmp_path, kind, dora_axis):
    pipeline, tensors = unets.sd15(), {}
    for layer in (LINEAR, CONV):
        weight = pipeline.unet.get_submodule(layer).weight.data
        factors, change = kind(weight)
        if dora_axis is None:
            weight += STRENGTH * change
        else:
            weight += change
            others = [axis for axis in range(weight.ndim) if axis != dora_axis]
            norms = weight.square().sum(others, keepdim=True).sqrt()
            factors["dora_scale"] = 0.5 + torch.rand_like(norms)
            weight *= 1 + STRENGTH * (factors["dora_scale"] / norms - 1)
        tensors |= kohya(layer, factors)
    file = written(tmp_path / "a.safetensors", tensors)
    assert_same_weights(loaded(saved(unets.sd15), lora=(file, STRENGTH)), pipeline)


def test_each_layer_has_its_own_alpha_and_rank_in_each_component(saved, tmp_path):
    pipeline, tensors, text = unets.sdxl(), {}, "encoder.layers.0.mlp.fc1"
    for module, layer, stored, prefix, rank, alpha in [
        (pipeline.unet, LINEAR, "middle_block.1.transformer_blocks.0.attn2.to_v", "lora_unet_", 4, 1.0),
        (pipeline.unet, CONV, "middle_block.0.in_layers.2", "lora_unet_", 2, 8.0),
        (pipeline.text_encoder, text, f"text_model.{text}", "lora_te1_", 8, 1.0),
        (pipeline.text_encoder_2, f"text_model.{text}", f"text_model.{text}", "lora_te2_", 1, 3.0),
    ]:
        factors, change = lora(weight := module.get_submodule(layer).weight.data, rank, alpha)
        weight += change
        tensors |= kohya(stored, factors, prefix)
    file = written(tmp_path / "a.safetensors", tensors)
    assert_same_weights(loaded(saved(unets.sdxl), lora=file), pipeline)


@pytest.mark.parametrize(
    "make",
    [
        *(images.flux, images.flux2_klein, images.sd35, images.qwen_image, images.z_image, images.lumina2),
        *(videos.hunyuan_video, videos.ltx),
    ],
)
def test_a_lora_on_every_layer_under_its_original_name(make, saved, tmp_path):
    weights, tensors = original(make().transformer), {}
    for key, weight in weights.items():
        if weight.ndim == 2 and key.endswith(".weight"):
            factors, change = lora(weight)
            weight += change
            tensors |= kohya(key.removesuffix(".weight"), factors)
    actual = loaded(saved(make), lora=written(tmp_path / "a.safetensors", tensors))
    torch.testing.assert_close(original(actual.transformer), weights)


@pytest.mark.parametrize(
    ("name", "into", "components"),
    [
        ("a", "@transformer,transformer_2", ["transformer", "transformer_2"]),
        ("a_high_noise", "", ["transformer"]),
        ("a_low_noise", "", ["transformer_2"]),
        ("a_high_noise", "@transformer_2", ["transformer_2"]),
    ],
)
def test_differences_go_into_either_denoiser_of_wan_2_2(saved, tmp_path, name, into, components):
    pipeline, tensors = videos.wan22(), {}
    for stored, key in {
        "blocks.0.norm3.diff": "blocks.0.norm2.weight",
        "blocks.0.ffn.0.diff_b": "blocks.0.ffn.net.0.proj.bias",
        "blocks.0.diff_m": "blocks.0.scale_shift_table",
        "head.diff_m": "scale_shift_table",
    }.items():
        tensors[f"diffusion_model.{stored}"] = change = torch.randn_like(
            pipeline.transformer.get_parameter(key)
        )
        for component in components:
            getattr(pipeline, component).get_parameter(key).data += STRENGTH * change
    file = written(tmp_path / f"{name}.safetensors", tensors)
    assert_same_weights(loaded(saved(videos.wan22), lora=f"{file}:{STRENGTH}{into}"), pipeline)
    if name == "a":
        with pytest.raises(InputError, match="does not say which of this model's two denoisers"):
            loaded(saved(videos.wan22), lora=file)


TARGETS = {"target_modules": ["to_q", "to_v", "conv1"], "r": 4}
RANDOM = TARGETS | {"lora_alpha": 16, "init_lora_weights": False}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**RANDOM, rank_pattern={"to_v": 2}, alpha_pattern={"attn2.to_q": 1}),
        peft.LoraConfig(**RANDOM, use_rslora=True, modules_to_save=["conv_out"]),
        peft.LoraConfig(**RANDOM, use_dora=True),
        peft.LoHaConfig(**TARGETS, alpha=2, init_weights=False),
        peft.LoKrConfig(**TARGETS, alpha=2, init_weights=False),
    ],
    ids=["patterns", "rslora", "dora", "loha", "lokr"],
)
def test_a_peft_folder_is_fused_as_peft_merges_it(saved, tmp_path, config):
    pipeline = unets.sd15()
    adapted = peft.get_peft_model(copy.deepcopy(pipeline.unet), config)
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(tmp_path)
    pipeline.unet.load_state_dict(adapted.merge_and_unload().state_dict())
    assert_same_weights(loaded(saved(unets.sd15), lora=tmp_path), pipeline)


def test_diffusers_own_file_on_the_hub_has_its_alpha_in_its_header(saved, tmp_path, monkeypatch):
    pipeline = unets.sd15()
    up, down, product = low_rank(weight := pipeline.unet.get_submodule(LINEAR).weight.data)
    weight += STRENGTH * 3 * product
    layers = {f"{LINEAR}.lora_B.weight": up, f"{LINEAR}.lora_A.weight": down}
    pipeline.save_lora_weights(
        tmp_path / "repo", layers, unet_lora_adapter_metadata={"r": 4, "lora_alpha": 12}
    )
    with hub.serving(monkeypatch, tmp_path / "hub") as server:
        server.repos["acme/style"] = {"main": tmp_path / "repo"}
        for name in ("acme/style", "acme/style/pytorch_lora_weights.safetensors"):
            assert_same_weights(loaded(saved(unets.sd15), lora=f"{name}:{STRENGTH}"), pipeline)


@pytest.mark.parametrize(
    ("name", "added", "config", "message"),
    [
        ("a.safetensors", {"oft_blocks": torch.ones(2)}, None, "kind OFT"),
        ("a.safetensors", {"gain": 2.0}, None, "gain, of unknown meaning"),
        ("a.safetensors", {"diff_b": torch.ones(32)}, None, "changes the bias of .* which has none"),
        ("a.safetensors@transformer_2", {}, None, "has no transformer_2"),
        ("adapter_model.safetensors", {}, None, "needs PEFT's adapter_config.json"),
        ("adapter_model.safetensors", {}, {"init_lora_weights": "pissa"}, "began with pissa"),
        ("adapter_model.safetensors", {}, {"peft_type": "LORA", "r": 4}, "gives no lora_alpha"),
    ],
)
def test_what_cannot_be_fused_rightly_is_refused(saved, tmp_path, name, added, config, message):
    written(tmp_path / name.partition("@")[0], kohya(LINEAR, lora(torch.ones(32, 32))[0] | added))
    if config:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        loaded(saved(unets.sd15), lora=f"{tmp_path}/{name}")


def test_a_bundle_opens_though_its_adapter_would_no_longer_build(saved, tmp_path):
    pipeline, layer = unets.sd15(), "encoder.layers.0.mlp.fc1"
    factors, change = lora(weight := pipeline.text_encoder.get_submodule(layer).weight.data)
    weight += change
    odd = kohya(LINEAR, lora(torch.ones(32, 32))[0] | {"gain": 2.0, "diff_b": torch.ones(32)})
    file = written(tmp_path / "a.safetensors", odd | kohya(f"text_model.{layer}", factors, "lora_te_"))
    actual = load_pipeline(
        resolve(saved(unets.sd15), lora=[file]), torch.float32, [PipelineComponent("unet")]
    )
    torch.testing.assert_close(actual.text_encoder.state_dict(), pipeline.text_encoder.state_dict())


def test_names_that_only_diffusers_knows(saved, tmp_path):
    """These are the names of XLabs' LoRAs for FLUX."""
    pipeline, name = images.flux(), "double_blocks.0.processor.proj_lora1"
    up, down, product = low_rank(weight := pipeline.transformer.transformer_blocks[0].attn.to_out[0].weight)
    weight.data += product
    file = written(tmp_path / "a.safetensors", {f"{name}.up.weight": up, f"{name}.down.weight": down})
    assert_same_weights(loaded(saved(images.flux), lora=file), pipeline)
