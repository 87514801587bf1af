"""LoRAs that are fused at build time: what they change, what identifies them, and which are refused."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from miniatures import image_transformers, unets
from tests.support.stock import QUICK_FLAGS, build_reference, command, reference_image, same, stock_image
from trtcmp import InputError
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import as_arguments, resolve
from trtcmp._core.pipelines.components import PipelineComponent

UNET_LAYER = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v"
TEXT_LAYER = "text_encoder.encoder.layers.0.self_attn.out_proj"


def layer(pipeline, name):
    component, _, inside = name.partition(".")
    return getattr(pipeline, component).get_submodule(inside)


def write_lora(path, pipeline, names, seed=0, kohya_alpha=None):
    """Save a LoRA whose LoRA rank is 2, and return what it adds to each layer's weight."""
    random, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name in names:
        rows, columns = layer(pipeline, name).weight.shape
        up, down = torch.randn(rows, 2, generator=random) / 2, torch.randn(2, columns, generator=random) / 2
        changes[name] = up @ down * (kohya_alpha or 2) / 2
        key = name.replace("text_encoder.", "text_encoder.text_model.")
        if kohya_alpha:
            key = "lora_" + key.replace("text_encoder", "te").replace(".", "_")
            alpha = torch.tensor(kohya_alpha)
            tensors |= {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down, f"{key}.alpha": alpha}
        else:
            tensors |= {f"{key}.lora_B.weight": up, f"{key}.lora_A.weight": down}
    save_file(tensors, path)
    return changes


def add(pipeline, changes, scale):
    for name, change in changes.items():
        layer(pipeline, name).weight.data += scale * change
    return pipeline


def test_loras_reach_the_engine_and_the_text_encoder(saved, tmp_path):
    stock, bundle = unets.sd15(), tmp_path / "b"
    style = write_lora(tmp_path / "style:v2.safetensors", stock, [UNET_LAYER])
    words = write_lora(
        tmp_path / "words.safetensors", stock, [UNET_LAYER, TEXT_LAYER], seed=1, kohya_alpha=1.0
    )
    loras = ("--lora", tmp_path / "style:v2.safetensors", "--lora", f"{tmp_path}/words.safetensors:-0.8")
    assert command("build", saved(unets.sd15), "--out", bundle, *loras, *QUICK_FLAGS) == 0
    actual = reference_image(bundle, tmp_path / "run")
    text = {TEXT_LAYER: words.pop(TEXT_LAYER)}
    assert not same(actual, stock_image(add(add(stock, style, 1), words, -0.8)))
    assert same(actual, stock_image(add(stock, text, -0.8)))

    moved = shutil.copytree(saved(unets.sd15), tmp_path / "moved")
    assert same(reference_image(bundle, tmp_path / "run", model=moved), actual)
    write_lora(tmp_path / "words.safetensors", stock, [TEXT_LAYER], seed=2)
    with pytest.raises(InputError, match=r"words\.safetensors has changed since the build"):
        reference_image(bundle, tmp_path / "run")


@pytest.mark.parametrize(
    ("make", "denoiser"),
    [
        (unets.sdxl, UNET_LAYER),
        (image_transformers.flux, "transformer.transformer_blocks.0.attn.to_q"),
    ],
)
def test_fusing_changes_those_weights_and_nothing_else(saved, tmp_path, make, denoiser):
    changes = write_lora(tmp_path / "a.safetensors", make(), [denoiser, TEXT_LAYER])
    source, expected = resolve(saved(make), lora=[(tmp_path, 0.5)]), add(make(), changes, 0.5)
    name = denoiser.partition(".")[0]
    fused = load_pipeline(source, torch.float32)
    torch.testing.assert_close(getattr(fused, name).state_dict(), getattr(expected, name).state_dict())
    hosting = load_pipeline(source, torch.float32, [PipelineComponent(name)])
    for pipeline in (fused, hosting):
        torch.testing.assert_close(pipeline.text_encoder.state_dict(), expected.text_encoder.state_dict())
    assert layer(
        load_pipeline(source, torch.float32, [PipelineComponent(name), PipelineComponent("text_encoder")]),
        TEXT_LAYER,
    ).weight.is_meta


def test_content_and_scale_are_in_the_key_and_the_path_is_not(saved, tmp_path):
    model, path = saved(unets.sd15), tmp_path / "a.safetensors"
    write_lora(path, unets.sd15(), [UNET_LAYER])
    copy = shutil.copy(path, tmp_path / "b.safetensors")
    keys = [resolve(model, lora=lora).digest for lora in (None, [path], [f"{path}:0.5"], [path, path])]
    assert resolve(model, lora=[f"{copy}:1"]).digest == keys[1]
    write_lora(path, unets.sd15(), [UNET_LAYER], seed=1)
    assert len({*keys, resolve(model, lora=[path]).digest}) == 5
    assert as_arguments(resolve(model, lora=[(path, 0.5)])) == [str(model), "--lora", f"{path}:0.5"]


def pair(name, width=32):
    return {f"{name}.lora_A.weight": torch.ones(2, width), f"{name}.lora_B.weight": torch.ones(width, 2)}


@pytest.mark.parametrize(
    "tensors",
    [
        pair("transformer.blocks.0.attn.to_q"),
        pair("unet.nowhere"),
        pair(UNET_LAYER, 48),
        {"x": torch.ones(1)},
        {},
    ],
    ids=["another family", "unknown layer", "another width", "no LoRA", "empty"],
)
def test_a_lora_that_matches_no_layer_is_an_error(saved, tmp_path, tensors):
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="matches no layer"):
        build_reference(saved(unets.sd15), tmp_path / "b", lora=tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (pair("unet.nowhere"), r"unet\.nowhere, which this model lacks\. Only 1 of its 2 layers"),
        ({"bundle_emb.zbird.string_to_param.*": torch.ones(2, 32)}, "textual inversion embedding for zbird"),
    ],
)
def test_a_lora_that_would_be_used_in_part_is_refused(saved, tmp_path, extra, message):
    save_file(pair(UNET_LAYER) | extra, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=message):
        build_reference(saved(unets.sd15), tmp_path / "b", lora=tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("a.safetensors:strong", "scale must be a number"),
        ("a.safetensors:nan", "scale must be a number"),
        ("missing.safetensors:1", "does not exist"),
        ("a.bin", "--allow-pickle"),
        ("a.safetensors", "is damaged"),
    ],
)
def test_a_bad_lora_is_refused(saved, tmp_path, argument, message):
    for name in ("a.safetensors", "a.bin"):
        (tmp_path / name).write_text("not weights")
    with pytest.raises(InputError, match=message):
        build_reference(saved(unets.sd15), tmp_path / "b", lora=f"{tmp_path}/{argument}")
