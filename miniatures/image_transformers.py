"""Image pipelines on transformers, with tiny random weights. SD3 and PixArt make 16x16 images by default.
The others' default is 1024 px or so: give those `SIZE`."""

import re
import string
from unittest import mock

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from miniatures.magnitudes import uneven
from miniatures.unets import TEXT_WIDTH, clip_encoder, clip_tokenizer, image_vae

SIZE = {"height": 16, "width": 16}
KONTEXT = {
    "max_area": 16 * 16,
    "_auto_resize": False,
}  # or picture and result are a megapixel
KLEIN = {"max_sequence_length": 64, "text_encoder_out_layers": [1, 2, 3]}
IDEOGRAM4 = {"max_sequence_length": 256, "guidance_schedule": [4.0, 4.0, 3.0]}
LUMINA2 = {"system_prompt": "Draw."}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_BYTE_MODEL = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 260}
_BYTE_MODEL |= {"bos_token_id": 256, "eos_token_id": 256}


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
        transformer=uneven(diffusers.SD3Transformer2DModel(**config | _HEADS | options)),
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
        transformer=uneven(transformer),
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
        transformer=uneven(diffusers.PixArtTransformer2DModel(**config | _HEADS | options)),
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


def byte_tokenizer(*whole, **options):
    """Spells every word but those in `eager`."""
    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], **options)
    tokenizer.add_tokens(list(whole))
    tokenizer.chat_template = "user: {{ messages[-1]['content'] }}."
    return tokenizer


def language_model(kind, layers=2):
    """A decoder for `byte_tokenizer`."""
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 48, "head_dim": 16, "initializer_range": 0.2}
    return kind(kind.config_class(num_hidden_layers=layers, **sizes, **_BYTE_MODEL)).eval()


def _qwen_encoder():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    text = {
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "rope_parameters": rope,
    }
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_heads": 1,
        "out_hidden_size": TEXT_WIDTH,
    }
    marks = {"image_token_id": 257, "vision_start_token_id": 258, "vision_end_token_id": 259}
    config = transformers.Qwen2_5_VLConfig(text_config=text | _BYTE_MODEL, vision_config=vision, **marks)
    return transformers.Qwen2_5_VLForConditionalGeneration(config).eval()


def ideogram4():
    """It has a second denoiser, for the unconditional branch. Its encoder is read down to the 36th layer."""
    torch.manual_seed(18)
    sizes = {"intermediate_size": 48, "adaln_dim": 16, "mrope_section": (2, 2, 2), **_HEADS}
    first, second = (
        diffusers.Ideogram4Transformer2DModel(16, 1, llm_features_dim=13 * 8, **sizes).eval()
        for _ in range(2)
    )
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
    text = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 36}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3VLConfig(
        text_config=text | _BYTE_MODEL | {"rope_parameters": rope}, vision_config=vision
    )
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "user: {{ messages[-1]['content'][0]['text'] }}."
    return diffusers.Ideogram4Pipeline(
        transformer=uneven(attentive(first)),
        unconditional_transformer=second,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=flux2_klein().vae,
        text_encoder=transformers.Qwen3VLModel(config).eval(),
        tokenizer=tokenizer,
    )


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
    return diffusers.QwenImagePipeline(
        transformer=uneven(transformer),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=_qwen_encoder(),
        tokenizer=byte_tokenizer(),
    )


def attentive(denoiser):
    """A new denoiser hardly heeds its prompt or its positions, and has learnt tokens of zero."""
    for name, weight in denoiser.named_parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.5)
        elif re.search(r"(norm_q|to_v|add_v_proj|to_out.0|context_embedder|txt_in|linear_[12]).weight", name):
            weight.data *= 3
    return denoiser.eval()


def kontext():
    """Give it `KONTEXT` as pipeline arguments."""
    pipeline = diffusers.FluxKontextPipeline(**flux().components)
    attentive(pipeline.transformer)
    pipeline.vae.encoder.conv_out.weight.data[:4] *= 10  # or the picture is faint beside the noise
    return pipeline


def qwen_image_edit():
    """Call it within `small_edits`."""
    parts = qwen_image().components
    picture = {"image_token": "<|image_pad|>"}
    tokenizer = byte_tokenizer("<|vision_start|>", "<|vision_end|>", extra_special_tokens=picture)
    patches = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 56**2})
    attentive(parts["transformer"])
    parts["vae"].quant_conv.weight.data[:4] *= 10
    # Qwen's own processor needs torchvision, for video. This one treats text and pictures as it does.
    processor = transformers.PaddleOCRVLProcessor(patches, tokenizer)
    return diffusers.QwenImageEditPipeline(**parts | {"tokenizer": tokenizer}, processor=processor)


def small_edits():
    """Qwen-Image-Edit scales its picture to a megapixel, which is too many tokens for a test."""
    name = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit.calculate_dimensions"
    return mock.patch(name, lambda area, ratio: (round(8 * ratio) * 4, 32, None))


def flux2_klein():
    """Give it `KLEIN` as pipeline arguments."""
    torch.manual_seed(15)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=3 * TEXT_WIDTH,
        axes_dims_rope=(4,) * 4,
        guidance_embeds=False,
        **_HEADS,
    )
    return diffusers.Flux2KleinPipeline(
        transformer=uneven(attentive(transformer)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLFlux2.from_config(dict(image_vae().config, _use_default_values=[])).eval(),
        text_encoder=language_model(transformers.Qwen3ForCausalLM, layers=3),
        tokenizer=byte_tokenizer(),
    )


def z_image():
    torch.manual_seed(16)
    sizes = {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [4, 6, 6], "axes_lens": [1536, 64, 64]}
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4, n_layers=1, n_refiner_layers=1, cap_feat_dim=TEXT_WIDTH, **sizes
    )
    return diffusers.ZImagePipeline(
        transformer=uneven(attentive(transformer)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(shift_factor=0.12),
        text_encoder=language_model(transformers.Qwen3Model),
        tokenizer=byte_tokenizer(),
    )


def lumina2():
    """Its own system prompt would fill all of its tokens, so give it `LUMINA2` as pipeline arguments."""
    torch.manual_seed(17)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (4, 6, 6)}
    transformer = diffusers.Lumina2Transformer2DModel(
        in_channels=4, num_layers=1, num_refiner_layers=1, multiple_of=16, cap_feat_dim=TEXT_WIDTH, **sizes
    )
    return diffusers.Lumina2Pipeline(
        # Weights that BF16 holds exactly, or rounding them would be most of its reference's error.
        transformer=uneven(attentive(transformer)).bfloat16().float(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0),
        vae=image_vae(shift_factor=0.12),
        text_encoder=language_model(transformers.Gemma2Model),
        tokenizer=byte_tokenizer(),
    )
