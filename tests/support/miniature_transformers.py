"""Image pipelines on transformers, with tiny random weights. Each makes 16x16 images by default, but FLUX
and Qwen-Image, whose default is 1024 px or so: give those `SIZE`."""

import string

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.miniatures import TEXT_WIDTH, clip_encoder, clip_tokenizer, image_vae

SIZE = {"height": 16, "width": 16}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def t5_tokenizer():
    """Spells every word letter by letter."""
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.printable.strip()]
    return transformers.T5Tokenizer(
        vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512
    )


def t5_encoder(width=TEXT_WIDTH, kind=None):
    kind = kind or transformers.T5EncoderModel
    sizes = {"d_model": width, "d_kv": 16, "d_ff": 48, "num_heads": 1, "num_layers": 1}
    return kind(kind.config_class(vocab_size=100, feed_forward_proj="gated-gelu", **sizes)).eval()


def causal_vae(kind, **options):
    """Wan's and Qwen-Image's. Latents have 4 channels and half the size, in space and in time."""
    config = {
        "base_dim": 8,
        "z_dim": 4,
        "dim_mult": [1, 1],
        "num_res_blocks": 1,
        "temperal_downsample": [True],
    }
    return kind(latents_mean=[0.1] * 4, latents_std=[1.5] * 4, **config | options).eval()


def sd3(**options):
    torch.manual_seed(5)
    config = {
        "sample_size": 8,
        "in_channels": 4,
        "out_channels": 4,
        "num_layers": 2,  # the last block has no text output
        "joint_attention_dim": 2 * TEXT_WIDTH,
        "pooled_projection_dim": 2 * TEXT_WIDTH,
        "caption_projection_dim": 32,
        "pos_embed_max_size": 96,
    }
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**config | _HEADS | options).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(shift_factor=0.06),
        text_encoder=clip_encoder(transformers.CLIPTextModelWithProjection),
        text_encoder_2=clip_encoder(transformers.CLIPTextModelWithProjection),
        text_encoder_3=t5_encoder(2 * TEXT_WIDTH),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        tokenizer_3=t5_tokenizer(),
    )


def sd35():
    return sd3(qk_norm="rms_norm", dual_attention_layers=(0,))


def flux(guidance_embeds=True):
    torch.manual_seed(6)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=guidance_embeds,
        **_HEADS,
    )
    return diffusers.FluxPipeline(
        transformer=transformer.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=guidance_embeds),
        vae=image_vae(shift_factor=0.12, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip_encoder(),
        text_encoder_2=t5_encoder(),
        tokenizer=clip_tokenizer(),
        tokenizer_2=t5_tokenizer(),
    )


def flux_schnell():
    return flux(guidance_embeds=False)


def _pixart(kind, **options):
    torch.manual_seed(7)
    config = {"sample_size": 8, "num_layers": 1, "cross_attention_dim": 32, "caption_channels": TEXT_WIDTH}
    return kind(
        transformer=diffusers.PixArtTransformer2DModel(**config | _HEADS | options).eval(),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        vae=image_vae(),
        text_encoder=t5_encoder(),
        tokenizer=t5_tokenizer(),
    )


def pixart(**options):
    return _pixart(diffusers.PixArtSigmaPipeline, use_additional_conditions=False, **options)


def pixart_alpha():
    """Conditioned on its size, as the 1024 px model is. Its default is 256x256."""
    sizes = {"sample_size": 128, "num_attention_heads": 3, "cross_attention_dim": 48}
    return _pixart(diffusers.PixArtAlphaPipeline, use_additional_conditions=True, **sizes)


def _qwen_encoder():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    text = {
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "rope_parameters": rope,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_heads": 1,
        "out_hidden_size": TEXT_WIDTH,
    }
    config = transformers.Qwen2_5_VLConfig(text_config=text | heads | tokens, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config).eval()


def qwen_image(num_layers=1):
    """Its tokenizer spells, so the pipeline's template alone leaves about 200 tokens."""
    torch.manual_seed(8)
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=num_layers,
        joint_attention_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 6, 6),
        **_HEADS,
    )
    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return diffusers.QwenImagePipeline(
        transformer=transformer.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=_qwen_encoder(),
        tokenizer=transformers.Qwen2Tokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[]),
    )
