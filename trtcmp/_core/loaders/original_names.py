"""What each architecture's authors call the tensors that diffusers and transformers renamed.

Each table turns the library's name into the authors', by regular expressions that are applied in order.
Tensors that get the same name are stacked in the file: query, key, value, and then the rest. diffusers'
converters cannot serve instead: they do not read adapters, several work at only one width, and PixArt has
none. Imports no torch.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffusers.configuration_utils import FrozenDict

RenameTable = dict[str, str | Callable[[re.Match[str]], str]]


def _mlp(name: str, original: str) -> RenameTable:
    """Rename a two-layer MLP that its authors wrote as a Sequential, with the activation at index 1."""
    return {rf"^{name}\.linear_1": f"{original}.0", rf"^{name}\.linear_2": f"{original}.2"}


def _unet(config: "FrozenDict") -> list[RenameTable]:
    """Return the table of a latent-diffusion UNet, whose authors number the blocks across all levels."""
    layers = config.layers_per_block
    counts = [layers] * len(config.down_block_types) if isinstance(layers, int) else list(layers)

    def down(level: str, layer: int) -> str:
        return f"input_blocks.{sum(counts[: int(level)]) + int(level) + 1 + layer}"

    def up(level: str, layer: int) -> str:
        return f"output_blocks.{sum(counts[::-1][: int(level)]) + int(level) + layer}"

    def upsampler(match: re.Match[str]) -> str:
        has_attention = "Attn" in config.up_block_types[int(match[1])]
        return f"{up(match[1], counts[::-1][int(match[1])])}.{1 + has_attention}"

    table: RenameTable = {
        **_mlp("time_embedding", "time_embed"),
        **_mlp("(add|class)_embedding", "label_emb.0"),
        r"^class_embedding": "label_emb",
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
        r"(resnets\.\d+)\.norm1": r"\1.in_layers.0",
        r"(resnets\.\d+)\.norm2": r"\1.out_layers.0",
        r"conv1": "in_layers.2",
        r"conv2": "out_layers.3",
        r"time_emb_proj": "emb_layers.1",
        r"conv_shortcut": "skip_connection",
        r"^down_blocks\.(\d+)\.downsamplers\.0\.conv": lambda m: f"{down(m[1], counts[int(m[1])])}.0.op",
        r"^up_blocks\.(\d+)\.upsamplers\.0": upsampler,
        r"^down_blocks\.(\d+)\.(\w+)\.(\d+)": lambda m: f"{down(m[1], int(m[3]))}.{int(m[2] != 'resnets')}",
        r"^up_blocks\.(\d+)\.(\w+)\.(\d+)": lambda m: f"{up(m[1], int(m[3]))}.{int(m[2] != 'resnets')}",
        r"^mid_block\.(\w+)\.(\d+)": lambda m: f"middle_block.{2 * int(m[2]) + (m[1] != 'resnets')}",
    }
    return [table]


def _image_vae(config: "FrozenDict") -> list[RenameTable]:
    """Return the tables of a latent-diffusion VAE. The second is FLUX.2's, which nests its quant_conv."""
    table: RenameTable = {
        r"conv_norm_out": "norm_out",
        r"conv_shortcut": "nin_shortcut",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"group_norm": "norm",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
        r"up_blocks\.(\d+)": lambda m: f"up.{len(config.up_block_types) - 1 - int(m[1])}",
        r"down_blocks": "down",
        r"resnets": "block",
        r"(up|down)samplers\.0": r"\1sample",
    }
    return [table, table | {r"^quant": "encoder.quant", r"^post_quant": "decoder.post_quant"}]


def _video_vae(config: "FrozenDict") -> list[RenameTable]:
    """Return the table of Wan's VAE, which Qwen-Image uses too."""
    blocks, nested = config.num_res_blocks, config.get("is_residual")

    def up(level: str, layer: int) -> str:
        return f"upsamples.{f'{level}.upsamples.{layer}' if nested else int(level) * (blocks + 2) + layer}"

    table: RenameTable = {
        r"\.norm1": ".residual.0",
        r"\.conv1": ".residual.2",
        r"\.norm2": ".residual.3",
        r"\.conv2": ".residual.6",
        r"conv_shortcut": "shortcut",
        r"conv_in": "conv1",
        r"norm_out": "head.0",
        r"conv_out": "head.2",
        r"^quant_conv": "conv1",
        r"^post_quant_conv": "conv2",
        r"mid_block\.(\w+)\.(\d+)": lambda m: f"middle.{2 * int(m[2]) + (m[1] != 'resnets')}",
        r"up_blocks\.(\d+)\.resnets\.(\d+)": lambda m: up(m[1], int(m[2])),
        r"up_blocks\.(\d+)\.upsampler(s\.0)?": lambda m: up(m[1], blocks + 1),
        r"down_blocks|resnets": "downsamples",
        r"downsampler": f"downsamples.{blocks}",
    }
    return [table]


_FLUX: RenameTable = {
    r"^time_text_embed\.timestep_embedder": "time_in",
    r"^time_text_embed\.text_embedder": "vector_in",
    r"^time_text_embed\.guidance_embedder": "guidance_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"^(single_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp)": r"\1.linear1",
    r"^(single_blocks\.\d+)\.attn\.norm_": r"\1.norm.",
    r"proj_out": "linear2",
    r"norm\.linear": "modulation.lin",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"\.attn\.to_[qkv]": ".img_attn.qkv",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_added_": ".txt_attn.norm.",
    r"\.attn\.norm_": ".img_attn.norm.",
    r"norm\.q\.weight": "norm.query_norm.scale",
    r"norm\.k\.weight": "norm.key_norm.scale",
    r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\1",
    r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\1",
}

_FLUX_2: RenameTable = {
    r"^time_guidance_embed": "time_text_embed",
    r"(_stream_modulation\w*)\.linear": r"\1.lin",
    r"attn\.to_qkv_mlp_proj": "linear1",
    r"attn\.to_out\.(?!0)": "linear2.",
    r"\.linear_in": ".net.0",
    r"\.linear_out": ".net.2",
    **_FLUX,
}
_AS_WEIGHT: RenameTable = {r"_norm\.scale": "_norm.weight"}  # newer ComfyUI files name the norms so

_HUNYUAN_VIDEO: RenameTable = {
    r"^context_embedder\.time_text_embed\.text_embedder": "txt_in.c_embedder",
    r"^context_embedder\.time_text_embed\.timestep_embedder": "txt_in.t_embedder",
    r"^context_embedder\.proj_in": "txt_in.input_embedder",
    r"^context_embedder\.token_refiner\.refiner_blocks": "txt_in.individual_token_refiner.blocks",
    r"(?<=refiner)(\.blocks\.\d+)\.attn\.to_[qkv]": r"\1.self_attn_qkv",
    r"(?<=refiner)(\.blocks\.\d+)\.attn\.to_out\.0": r"\1.self_attn_proj",
    r"(?<=refiner)(\.blocks\.\d+)\.ff\.net\.(\d)(\.proj)?": r"\1.mlp.\2",
    r"\.norm_out\.linear": ".adaLN_modulation.1",
    **_FLUX,
}
_TENCENT: RenameTable = {  # applied after _HUNYUAN_VIDEO, which gives ComfyUI's names
    r"c_embedder\.(in|out)_layer": lambda m: f"c_embedder.linear_{1 + (m[1] == 'out')}",
    r"mlp\.(\d)": lambda m: f"mlp.fc{int(m[1]) // 2 + 1}",
    r"(time_in|guidance_in|t_embedder)\.(in|out)_layer": lambda m: f"{m[1]}.mlp.{2 * (m[2] == 'out')}",
    r"\.lin\.": ".linear.",
    r"norm\.([qk])\w+_norm\.scale": r"\1_norm.weight",
    r"(img|txt)_attn\.": r"\1_attn_",
}

_QK_NORMS: RenameTable = {r"norm_([qk])": r"\1_norm"}
_LTX: RenameTable = {r"^proj_in": "patchify_proj", r"^time_embed": "adaln_single", **_QK_NORMS}
_Z_IMAGE: RenameTable = {r"^all_(\w+)\.2-1": r"\1", r"to_[qkv]": "qkv", r"to_out\.0": "out", **_QK_NORMS}
_LUMINA_2: RenameTable = {
    **_mlp(r"time_caption_embed\.timestep_embedder", "t_embedder.mlp"),
    r"^time_caption_embed\.caption_embedder": "cap_embedder",
    r"^norm_out\.linear_1": "final_layer.adaLN_modulation.1",
    r"^norm_out\.linear_2": "final_layer.linear",
    r"norm1\.linear": "adaLN_modulation.1",
    r"\.norm(\d)(\.norm)?": r".attention_norm\1",
    r"\.attn": ".attention",
    r"linear_": "w",
    **_Z_IMAGE,
}

_FEED_FORWARD: RenameTable = {r"ff\.net\.0\.proj": "mlp.fc1", r"ff\.net\.2": "mlp.fc2"}

_SD3: RenameTable = {
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^pos_embed\.": "",
    **_mlp(r"time_text_embed\.timestep_embedder", "t_embedder.mlp"),
    **_mlp(r"time_text_embed\.text_embedder", "y_embedder.mlp"),
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks\.(\d+)(?=.*(add|_context))": r"joint_blocks.\1.context_block",
    r"^transformer_blocks\.(\d+)": r"joint_blocks.\1.x_block",
    r"(norm1|ff)_context": r"\1",
    r"norm1\.linear": "adaLN_modulation.1",
    r"to_out\.0|to_add_out": "proj",
    r"to_[qkv]|add_[qkv]_proj": "qkv",
    r"norm_(added_)?([qk])": r"ln_\2",
    **_FEED_FORWARD,
}

_PIXART: RenameTable = {
    r"^pos_embed": "x_embedder",
    r"^caption_projection\.linear_": "y_embedder.y_proj.fc",
    **_mlp(r"adaln_single\.emb\.timestep_embedder", "t_embedder.mlp"),
    **_mlp(r"adaln_single\.emb\.resolution_embedder", "csize_embedder.mlp"),
    **_mlp(r"adaln_single\.emb\.aspect_ratio_embedder", "ar_embedder.mlp"),
    r"^adaln_single\.linear": "t_block.1",
    r"^proj_out": "final_layer.linear",
    r"^scale_shift_table": "final_layer.scale_shift_table",
    r"^transformer_blocks": "blocks",
    r"to_out\.0": "proj",
    r"attn1\.to_[qkv]": "attn1.qkv",
    r"to_q": "q_linear",
    r"to_[kv]": "kv_linear",
    r"attn1": "attn",
    r"attn2": "cross_attn",
    **_FEED_FORWARD,
}

_WAN: RenameTable = {
    **_mlp(r"condition_embedder\.time_embedder", "time_embedding"),
    **_mlp(r"condition_embedder\.text_embedder", "text_embedding"),
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder": "img_emb",
    r"^img_emb\.norm1": "img_emb.proj.0",
    r"^img_emb\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^img_emb\.ff\.net\.2": "img_emb.proj.3",
    r"^img_emb\.norm2": "img_emb.proj.4",
    r"^img_emb\.pos_embed": "img_emb.emb_pos",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"norm2": "norm3",
}

_COSMOS: RenameTable = {
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^patch_embed\.proj": "x_embedder.proj.1",
    r"^learnable_pos_embed": "extra_pos_embedder",
    r"^proj_out": "final_layer.linear",
    r"net\.0\.proj": "layer1",
    r"net\.2": "layer2",
}
_COSMOS_1: RenameTable = _COSMOS | {
    r"^time_embed\.norm": "affline_norm",
    r"^norm_out\.linear_": "final_layer.adaLN_modulation.",
    r"^transformer_blocks\.": "blocks.block",
    r"\.norm(\d)\.linear_": lambda m: f".blocks.{int(m[1]) - 1}.adaLN_modulation.",
    r"\.attn(\d)": lambda m: f".blocks.{int(m[1]) - 1}.block.attn",
    r"\.ff\.": ".blocks.2.block.",
    r"to_([qkv])": r"to_\1.0",
    r"norm_([qk])": r"to_\1.1",
}
_COSMOS_2: RenameTable = _COSMOS | {
    r"^time_embed\.norm": "t_embedding_norm",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^transformer_blocks": "blocks",
    r"norm(\d)\.linear_": r"adaln_modulation_attn\1.",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"attn3|\bff\b": "mlp",
    r"to_out\.0": "output_proj",
    r"to_([qkv])": r"\1_proj",
    **_QK_NORMS,
}

_OPEN_CLIP: RenameTable = {
    r"^text_model\.": "",
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.": "",
    r"^final_layer_norm": "ln_final",
    r"^encoder\.layers": "transformer.resblocks",
    r"layer_norm": "ln_",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
    r"self_attn": "attn",
    r"\.[qkv]_proj\.": ".in_proj_",
}
TRANSPOSED_KEY = "text_projection"  # OpenCLIP multiplies by it from the right
_CLIP: list[RenameTable] = [_OPEN_CLIP | {r"^text_projection\.weight": TRANSPOSED_KEY}, _OPEN_CLIP]

# By class name: a function from the module's config to one table for each spelling that is in use.
ORIGINAL_NAMES: dict[str, Callable[[Any], list[RenameTable]]] = {
    "UNet2DConditionModel": _unet,
    "FluxTransformer2DModel": lambda _: [_FLUX, _FLUX | _AS_WEIGHT],
    "Flux2Transformer2DModel": lambda _: [_FLUX_2, _FLUX_2 | _AS_WEIGHT],
    "HunyuanVideoTransformer3DModel": lambda _: [
        _HUNYUAN_VIDEO | last for last in (_TENCENT, {}, _AS_WEIGHT)
    ],
    "LTXVideoTransformer3DModel": lambda _: [_LTX],
    "ZImageTransformer2DModel": lambda _: [_Z_IMAGE],
    "Lumina2Transformer2DModel": lambda _: [_LUMINA_2],
    "SD3Transformer2DModel": lambda _: [_SD3],
    "PixArtTransformer2DModel": lambda _: [_PIXART],
    "WanTransformer3DModel": lambda _: [_WAN],
    "CosmosTransformer3DModel": lambda _: [_COSMOS_1, _COSMOS_2],
    "AutoencoderKL": _image_vae,
    "AutoencoderKLFlux2": _image_vae,
    "AutoencoderKLHunyuanVideo": _image_vae,
    "AutoencoderKLWan": _video_vae,
    "AutoencoderKLQwenImage": _video_vae,
    "CLIPTextModel": lambda _: _CLIP,
    "CLIPTextModelWithProjection": lambda _: _CLIP,
}

# The names that earlier releases of the libraries wrote, and that later ones still load.
LEGACY_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_LEGACY_ATTENTION_TABLE: RenameTable = {re.escape(name): legacy for name, legacy in LEGACY_ATTENTION.items()}
LEGACY_NAMES: dict[str, RenameTable] = {
    "CLIPTextModel": {r"^": "text_model."},
    "Qwen2_5_VLForConditionalGeneration": {r"^model\.visual": "visual", r"\.language_model": ""},
    "AutoencoderKL": _LEGACY_ATTENTION_TABLE,
    "UNet2DModel": _LEGACY_ATTENTION_TABLE,
}
