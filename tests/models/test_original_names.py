"""The tables of original names, checked against diffusers' converters and then read back from files."""

import re

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from miniatures import image_transformers as images
from miniatures import unets
from miniatures import video_transformers as videos
from tests.support.checkpoints import assert_same_weights, loaded, original, tuned, written
from trtcmp import InputError

COMFY = "model.diffusion_model."
ONE_BLOCK = {"num_layers": 1, "num_single_layers": 1}
SDXL = {
    "block_out_channels": (32, 64, 64),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
}
VAE = {
    "block_out_channels": (32, 64, 64),
    "down_block_types": ["DownEncoderBlock2D"] * 3,
    "up_block_types": ["UpDecoderBlock2D"] * 3,
}
REAL_WIDTHS = [
    ("UNet2DConditionModel", {}, COMFY, 0),
    ("UNet2DConditionModel", SDXL, COMFY, 0),
    ("AutoencoderKL", VAE, "first_stage_model.", 0),
    ("AutoencoderKLWan", {}, "", 0),
    ("SD3Transformer2DModel", {"num_layers": 2, "qk_norm": "rms_norm", "dual_attention_layers": (0,)}, "", 0),
    ("FluxTransformer2DModel", ONE_BLOCK | {"guidance_embeds": True}, "", 0),
    ("Flux2Transformer2DModel", ONE_BLOCK, "", 0),
    ("HunyuanVideoTransformer3DModel", ONE_BLOCK, "", 0),
    ("LTXVideoTransformer3DModel", {"num_layers": 1}, "", 0),
    ("ZImageTransformer2DModel", {"n_layers": 1}, "", 0),
    ("Lumina2Transformer2DModel", {"num_layers": 1}, "", 0),
    ("WanTransformer3DModel", {"num_layers": 1, "image_dim": 1280, "added_kv_proj_dim": 5120}, "", 0),
    ("CosmosTransformer3DModel", {"num_layers": 2}, "net.", 0),
    ("CosmosTransformer3DModel", {"num_layers": 2, "extra_pos_embed_type": None}, "net.", 1),
]


class Remembering(dict):
    """Cosmos's converter empties its input, and only then looks in it for the model's generation."""

    def __contains__(self, key):
        return super().__contains__(key) or key in self.taken

    def pop(self, key, *default):
        self.taken = {*self.taken, key}
        return super().pop(key, *default)

    taken = ()


@pytest.mark.parametrize(("kind", "config", "prefix", "spelling"), REAL_WIDTHS, ids=lambda x: f"{x!s:.30}")
def test_diffusers_converts_our_names_back(kind, config, prefix, spelling):
    """Each tensor is cut to one column, in which each row has a number of its own."""
    with torch.device("meta"):
        module = getattr(diffusers, kind)(**config)
    state = {
        name: torch.arange(len(tensor)).reshape(-1, *[1] * (tensor.ndim - 1)) + (place << 20)
        for place, (name, tensor) in enumerate(module.state_dict().items())
    }
    convert = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"]
    back = convert(checkpoint=Remembering(original(module, prefix, state, spelling)), config=module.config)
    back = {name: tensor.flatten() for name, tensor in back.items() if tensor is not None}
    torch.testing.assert_close(back, {name: tensor.flatten() for name, tensor in state.items()})


def test_diffusers_converts_open_clip_back():
    module = unets.sdxl().text_encoder_2
    back = single_file_utils.convert_open_clip_checkpoint(module, original(module, "model."), "model.")
    torch.testing.assert_close(back, module.state_dict())


def test_names_that_diffusers_does_not_convert():
    pixart = {"blocks.0.attn.qkv.bias", "blocks.0.cross_attn.kv_linear.weight", "t_block.1.weight"}
    assert pixart | {"y_embedder.y_proj.fc1.bias"} <= original(images.pixart().transformer).keys()
    comfy = {"txt_in.c_embedder.in_layer.bias", "double_blocks.0.img_attn.norm.key_norm.scale"}
    comfy |= {"txt_in.individual_token_refiner.blocks.0.mlp.2.bias", "single_blocks.0.modulation.lin.bias"}
    assert comfy <= original(videos.hunyuan_video().transformer, spelling=1).keys()


def encoder(name):
    return f"text_encoders.{name}.transformer."


# Each component's prefix in the file. One that ends in "model." has OpenCLIP's names.
LDM = {"unet": COMFY, "vae": "first_stage_model."}
DIT = {"transformer": COMFY, "vae": "vae."}
SINGLE_FILES = {
    unets.sd15: LDM | {"text_encoder": "cond_stage_model.transformer.text_model."},
    unets.sd21: LDM | {"text_encoder": "cond_stage_model.model."},
    unets.sdxl: LDM
    | {
        "text_encoder": "conditioner.embedders.0.transformer.text_model.",
        "text_encoder_2": "conditioner.embedders.1.model.",
    },
    images.sd35: DIT
    | {"text_encoder": encoder("clip_l"), "text_encoder_2": encoder("clip_g")}
    | {"text_encoder_3": encoder("t5xxl")},
    images.flux: DIT
    | {"text_encoder": encoder("clip_l") + "text_model.", "text_encoder_2": encoder("t5xxl")},
    images.flux2_klein: DIT | {"transformer": "", "text_encoder": encoder("qwen3_4b")},
    images.pixart: {"transformer": ""},
    images.qwen_image: DIT | {"text_encoder": encoder("qwen25_7b")},
    images.z_image: DIT | {"text_encoder": encoder("qwen3_4b") + "model."},
    images.lumina2: DIT | {"text_encoder": encoder("gemma2_2b") + "model."},
    videos.wan: DIT | {"text_encoder": encoder("umt5xxl")},
    videos.wan22_5b: DIT | {"transformer": "diffusion_model."},
    videos.wan_from_picture: {"transformer": ""},
    videos.hunyuan_video: DIT | {"transformer": "model.model.", "text_encoder": encoder("llama") + "model."},
    videos.ltx: {"transformer": COMFY},
    videos.cosmos: {"transformer": "net."},
}


@pytest.mark.parametrize("make", SINGLE_FILES)
def test_a_fine_tune_in_one_file_replaces_the_weights_of_its_config(make, saved, tmp_path):
    with videos.stand_in_guardrail():
        pipeline, tensors = make(), {}
        for name, prefix in SINGLE_FILES[make].items():
            module = tuned(getattr(pipeline, name))
            prefixed = {prefix + key: tensor for key, tensor in module.state_dict().items()}
            tensors |= prefixed if "text" in name and ".transformer." in prefix else original(module, prefix)
        actual = loaded(written(tmp_path / "tuned.safetensors", tensors), config=saved(make))
    assert_same_weights(actual, pipeline)


@pytest.mark.parametrize(("name", "component"), [("high_noise", "transformer"), ("a-LOW", "transformer_2")])
def test_a_file_of_wan_2_2_says_by_its_name_which_denoiser_it_is(saved, tmp_path, name, component):
    pipeline = videos.wan22()
    file = written(tmp_path / f"{name}.safetensors", original(tuned(getattr(pipeline, component))))
    assert_same_weights(loaded(file, config=saved(videos.wan22)), pipeline)


LTX_VAE = {
    r"up_blocks\.(\d)(\.upsamplers\.0)?": lambda m: f"up_blocks.{max(3 * int(m[1]) - bool(m[2]), 1)}",
    r"down_blocks\.(\d)(\.downsamplers\.0)?": lambda m: f"down_blocks.{min(3 * int(m[1]) + bool(m[2]), 8)}",
    r"decoder\.mid_block": "decoder.up_blocks.0",
    r"encoder\.mid_block": "encoder.down_blocks.9",
    r"resnets": "res_blocks",
    r"latents_(mean|std)": r"per_channel_statistics.\1-of-means",
    r"^": "vae.",
}


def test_a_converter_of_diffusers_is_held_to_the_same_rule(saved, tmp_path):
    pipeline = videos.ltx()
    tensors = original(pipeline.transformer, COMFY) | {"vae.per_channel_statistics.channel": torch.ones(8)}
    for key, tensor in tuned(pipeline.vae).state_dict().items():
        for pattern, replacement in LTX_VAE.items():
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor
    assert_same_weights(
        loaded(written(tmp_path / "a.safetensors", tensors), config=saved(videos.ltx)), pipeline
    )
    file = written(tmp_path / "b.safetensors", tensors | {"vae.decoder.gain": torch.ones(1)})
    with pytest.raises(InputError, match=r"unused: vae\.decoder\.gain"):
        loaded(file, config=saved(videos.ltx))
