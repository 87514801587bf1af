"""A checkpoint is used in full or refused. The right weights come from each format's arithmetic."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from miniatures import image_transformers as images
from miniatures import unets
from tests.support.checkpoints import assert_same_weights, loaded, original, tuned, written
from tests.support.stock import build_reference, reference_image, same, stock_image
from trtcmp import InputError
from trtcmp._build import start
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import resolve
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.family import family_of
from trtcmp._core.pipelines.schedulers import make_scheduler
from trtcmp._util import files

COMFY = "model.diffusion_model."
QKV = "double_blocks.0.img_attn.qkv"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def note(name):
    return torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)


def scaled(tensors, scale_name, dtype=E4M3, by_row=False):
    """Quantize to scaled FP8. Return the file's tensors, and the weights that they stand for."""
    stored, expected = dict(tensors), dict(tensors)
    for key, weight in tensors.items():
        if weight.ndim == 2 and "blocks" in key:
            scale = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / 448
            stored |= {key: (weight / scale).to(dtype), key.removesuffix("weight") + scale_name: scale}
            expected[key] = stored[key].float() * scale
    return stored, expected


@pytest.mark.parametrize(
    ("scale_name", "options", "extras", "notes"),
    [
        (
            "scale_weight",
            {},
            {"scaled_fp8": torch.zeros(2).to(E4M3), f"{QKV}.scale_input": torch.ones(1)},
            {},
        ),
        ("weight_scale", {}, {}, {"layers": {QKV: {"format": "float8_e4m3fn"}}}),
        ("weight_scale", {"dtype": E5M2}, {f"{QKV}.comfy_quant": note("float8_e5m2")}, {}),
        ("weight_scale", {"by_row": True}, {f"{QKV}.input_scale": torch.tensor(0.3)}, {}),
    ],
)
def test_an_fp8_weight_is_its_code_times_its_scale(saved, tmp_path, scale_name, options, extras, notes):
    stored, expected = scaled(original(tuned(images.flux().transformer)), scale_name, **options)
    stored = {COMFY + key: tensor for key, tensor in (stored | extras).items()}
    file = written(tmp_path / "fp8.safetensors", stored, _quantization_metadata=json.dumps(notes))
    torch.testing.assert_close(original(loaded(file, config=saved(images.flux)).transformer), expected)


def test_fp8_in_a_folder_with_scales_and_without(saved, tmp_path):
    model, pipeline = shutil.copytree(saved(images.flux), tmp_path / "model"), images.flux()
    stored, expected = scaled(pipeline.transformer.state_dict(), "weight_scale")
    written(model / "transformer/diffusion_pytorch_model.safetensors", stored)
    pipeline.transformer.load_state_dict(expected)
    written(model / "text_encoder/model.safetensors", pipeline.text_encoder.to(E4M3).state_dict())
    pipeline.text_encoder.float()
    assert_same_weights(loaded(model), pipeline)


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        (f"{QKV}.weight_scale", {}, f"no weight_scale or scale_weight for {QKV}"),
        ("weight_scale", {}, "fill FP8's range"),
        ("?", {f"{QKV}.weight_scale": torch.ones(3, 2)}, r"weight_scale has the shape \[3, 2\]"),
        ("?", {f"{QKV}.comfy_quant": note("nvfp4")}, "format nvfp4"),
        ("?", {f"{QKV}.weight.absmax": torch.ones(1)}, "format bitsandbytes"),
        ("?", {f"{QKV}.wscales": torch.ones(1)}, "format nunchaku"),
        ("?", {"img_in.weight": torch.ones(32, 16, dtype=torch.int8)}, r"img_in.weight \(not floating"),
    ],
)
def test_weights_that_cannot_be_decoded_are_refused(saved, tmp_path, dropped, added, message):
    stored, _ = scaled(original(images.flux().transformer), "weight_scale")
    stored = {key: tensor for key, tensor in stored.items() if not key.endswith(dropped)}
    with pytest.raises(InputError, match=message):
        loaded(written(tmp_path / "a.safetensors", stored | added), config=saved(images.flux))


@pytest.mark.parametrize("name", ["a.gguf", "a.safetensors"])
def test_gguf_is_refused_by_its_name(saved, tmp_path, name):
    (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(InputError, match="format GGUF"):
        loaded(tmp_path / name, config=saved(images.flux))


V = {"prediction_type": "v_prediction"}
ZERO_SNR = V | {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}


@pytest.mark.parametrize(
    ("markers", "notes", "settings"),
    [
        (["v_pred", "ztsnr"], {}, ZERO_SNR),
        (["v_pred"], {"modelspec.prediction_type": "epsilon"}, V),
        ([], {"modelspec.prediction_type": "v"}, V),
        ([], {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, ZERO_SNR),
        ([], {"modelspec.prediction_type": "epsilon"}, {}),
    ],
)
def test_a_file_is_sampled_as_it_asks(saved, tmp_path, markers, notes, settings):
    stock = unets.sdxl()
    tensors = original(stock.unet, COMFY) | dict.fromkeys(markers, torch.empty(0))
    actual = loaded(written(tmp_path / "a.safetensors", tensors, **notes), config=saved(unets.sdxl))
    stock.scheduler = type(stock.scheduler).from_config(stock.scheduler.config, **settings)
    assert same(stock_image(actual), stock_image(stock))
    other = make_scheduler(actual, "ddim", {})
    other.set_timesteps(3)
    assert other.config.prediction_type == settings.get("prediction_type", "epsilon")
    assert (other.timesteps[0] == 999 and other.alphas_cumprod[999] == 0) == (settings == ZERO_SNR)


@pytest.mark.parametrize("component", ["unet", "vae", "text_encoder"])
@pytest.mark.parametrize("fault", ["missing", "unused", "of another shape or type"])
def test_each_component_of_a_folder_is_held_to_its_config(saved, tmp_path, component, fault):
    model = shutil.copytree(saved(unets.sd15), tmp_path / "model")
    tensors = load_file(file := next((model / component).glob("*.safetensors")))
    key = "extra.weight" if fault == "unused" else max(tensors)
    tensors[key] = torch.ones(7)
    if fault == "missing":
        del tensors[key]
    written(tmp_path / "new", tensors).replace(file)
    with pytest.raises(InputError, match=f"the {component} .* {fault}: .*{key}"):
        loaded(model)


def test_shards_are_held_to_their_index(saved, tmp_path):
    model, pipeline = shutil.copytree(saved(unets.sd15), tmp_path / "model"), unets.sd15()
    shutil.rmtree(model / "unet")
    tuned(pipeline.unet).save_pretrained(model / "unet", max_shard_size="500KB")
    assert_same_weights(loaded(model), pipeline)
    tensors = load_file(shard := max((model / "unet").glob("*.safetensors")))
    key, _ = tensors.popitem()
    written(tmp_path / "new", tensors).replace(shard)
    with pytest.raises(InputError, match=key):
        loaded(model)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        loaded(model)


def test_what_training_leaves_in_a_file_is_passed_over(saved, tmp_path):
    pipeline = unets.sd15()
    left = dict.fromkeys(
        ["model_ema.decay", "alphas_cumprod", "sqrt_alphas_cumprod", "logvar"], torch.ones(3)
    )
    file = written(tmp_path / "a.safetensors", original(tuned(pipeline.unet), COMFY) | left)
    assert_same_weights(loaded(file, config=saved(unets.sd15)), pipeline)


def test_a_folder_as_published_has_a_t5_with_its_decoder_and_an_older_class(saved, tmp_path):
    model, pipeline = shutil.copytree(saved(images.pixart), tmp_path / "model"), images.pixart()
    with_decoder = images.t5_encoder(kind=transformers.T5ForConditionalGeneration).state_dict()
    head = {"lm_head.weight": torch.randn_like(with_decoder["shared.weight"])}
    written(
        model / "text_encoder/model.safetensors", with_decoder | head | pipeline.text_encoder.state_dict()
    )
    for file in (model / "model_index.json", model / "transformer/config.json"):
        file.write_text(file.read_text().replace("PixArtTransformer2DModel", "Transformer2DModel"))
    assert_same_weights(loaded(model), pipeline)


def test_a_large_file_is_refused_before_it_is_hashed(saved, tmp_path, monkeypatch):
    tensors = original(unets.sd15().unet, COMFY)
    del tensors[f"{COMFY}out.2.bias"]
    monkeypatch.setattr(start, "_QUICKLY_HASHED_BYTES", 0)
    monkeypatch.setattr(files.hashlib, "file_digest", None)
    file = written(tmp_path / "a.safetensors", tensors)
    with pytest.raises(InputError, match=r"missing: model\.diffusion_model\.out\.2\.bias"):
        build_reference(file, tmp_path / "b", pipeline_config=saved(unets.sd15))


@pytest.mark.parametrize("make", [unets.sd15, images.sd3])
@pytest.mark.slow
def test_clip_skip(make, saved, tmp_path):
    stock, arguments = make(), {"clip_skip": 1}
    bundle = build_reference(saved(make), tmp_path / "b", dtype="fp32")
    actual = reference_image(bundle, tmp_path / "run", pipeline_args=arguments)
    if make is unets.sd15:  # whose stock pipeline fails on it
        tokens = stock.tokenizer("a red boat", padding="max_length", return_tensors="pt").input_ids
        hidden = stock.text_encoder(tokens, output_hidden_states=True).hidden_states[-2]
        arguments = {"prompt": None, "prompt_embeds": stock.text_encoder.final_layer_norm(hidden)}
    assert abs(actual - stock_image(stock, **arguments)).max() <= 1


@pytest.mark.slow
def test_clip_skip_is_refused_where_the_text_encoder_is_an_engine(saved):
    pipeline = load_pipeline(resolve(saved(unets.sd15)), torch.float32, [PipelineComponent("text_encoder")])
    with pytest.raises(InputError, match="text_encoder left out of --components"):
        family_of(pipeline).calling(pipeline, {"clip_skip": 1}).__enter__()
