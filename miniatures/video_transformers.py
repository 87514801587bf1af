"""Video pipelines with tiny random weights. Their defaults are full-sized, so give them `SIZE`."""

from contextlib import contextmanager
from unittest import mock

import diffusers
import torch
import transformers
from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video

from miniatures.image_transformers import (
    attentive,
    byte_tokenizer,
    causal_vae,
    language_model,
    t5_encoder,
    t5_tokenizer,
)
from miniatures.magnitudes import uneven
from miniatures.unets import TEXT_WIDTH, clip_encoder, clip_processor, clip_tokenizer, clip_vision

SIZE = {"height": 16, "width": 16, "num_frames": 5}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def wan_denoiser(num_layers=1, **options):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": TEXT_WIDTH, "freq_dim": 16, "ffn_dim": 48}
    return uneven(
        diffusers.WanTransformer3DModel(
            num_layers=num_layers, rope_max_seq_len=64, **sizes | _HEADS | options
        )
    )


def wan(vae_options=(), **options):
    torch.manual_seed(9)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    scales = {"scale_factor_temporal": 2, "scale_factor_spatial": 2}
    return diffusers.WanPipeline(
        transformer=wan_denoiser(),
        scheduler=diffusers.UniPCMultistepScheduler(**flow),
        vae=causal_vae(diffusers.AutoencoderKLWan, **scales | dict(vae_options)),
        text_encoder=t5_encoder(kind=transformers.UMT5EncoderModel),
        tokenizer=t5_tokenizer(),
        **options,
    )


def wan22():
    """The second denoiser takes over for the last two of three steps."""
    torch.manual_seed(10)
    return wan(transformer_2=wan_denoiser(), boundary_ratio=0.9)


def wan22_5b():
    """One denoiser with a timestep for each token, and a residual VAE on patches."""
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 4}
    return wan({"is_residual": True, **patches}, expand_timesteps=True)


def wan_from_picture():
    """Its denoiser gets the picture twice: as latents with a mask, and as CLIP's tokens."""
    parts = wan().components
    transformer = wan_denoiser(in_channels=4 + 2 + 4, image_dim=TEXT_WIDTH, added_kv_proj_dim=32)
    return diffusers.WanImageToVideoPipeline(
        **parts | {"transformer": attentive(transformer)},
        image_encoder=clip_vision(transformers.CLIPVisionModel),
        image_processor=clip_processor(),
    )


def wan_vace():
    """It refuses a list of prompts or of generators, even of one."""
    parts = wan().components
    config = {name: value for name, value in parts["transformer"].config.items() if name[0] != "_"}
    transformer = diffusers.WanVACETransformer3DModel(**config, vace_layers=[0], vace_in_channels=12)
    return diffusers.WanVACEPipeline(**parts | {"transformer": uneven(attentive(transformer))})


def hunyuan_video15():
    """It sorts its text by masks, and embeds the timestep in that tensor's own type."""
    torch.manual_seed(19)
    widths = dict.fromkeys(("text_embed_dim", "text_embed_2_dim", "image_embed_dim"), TEXT_WIDTH)
    transformer = diffusers.HunyuanVideo15Transformer3DModel(
        in_channels=9, out_channels=4, num_layers=1, rope_axes_dim=(4, 6, 6), **widths, **_HEADS
    )
    halving = dict.fromkeys(("spatial_compression_ratio", "temporal_compression_ratio"), 2)
    vae = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(16, 16), layers_per_block=1, **halving
    )
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "." * 108 + tokenizer.chat_template  # which the pipeline drops
    return diffusers.HunyuanVideo15Pipeline(
        transformer=uneven(attentive(transformer)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
        vae=vae.eval(),
        text_encoder=language_model(transformers.Qwen3Model, layers=3),
        tokenizer=tokenizer,
        text_encoder_2=t5_encoder(),
        tokenizer_2=t5_tokenizer(),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=3.0),
    )


def hunyuan_video():
    """The pipeline drops a fixed number of tokens from the front, so most of its template is one token."""
    torch.manual_seed(13)
    template = pipeline_hunyuan_video.DEFAULT_PROMPT_TEMPLATE
    front = template["template"].partition("{}")[0]
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        rope_axes_dim=(4, 6, 6),
        **_HEADS,
    )
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )
    return diffusers.HunyuanVideoPipeline(
        transformer=uneven(attentive(transformer)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        vae=vae.eval(),
        text_encoder=language_model(transformers.LlamaModel, layers=3),
        tokenizer=byte_tokenizer(front[template["crop_start"] - 1 :]),
        text_encoder_2=clip_encoder(),
        tokenizer_2=clip_tokenizer(),
    )


def ltx():
    """Its latents are an eighth of the size, in space and in time."""
    torch.manual_seed(14)
    sizes = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": TEXT_WIDTH}
    widths = dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8,) * 4)
    depths = dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1,) * 5)
    return diffusers.LTXPipeline(
        transformer=uneven(attentive(diffusers.LTXVideoTransformer3DModel(num_layers=1, **sizes, **_HEADS))),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLLTXVideo(latent_channels=8, patch_size=1, **widths, **depths).eval(),
        text_encoder=t5_encoder(),
        tokenizer=t5_tokenizer(),
    )


class Guardrail(torch.nn.Module):
    """Stands in for Cosmos's, whose models are gated. It passes everything."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


@contextmanager
def stand_in_guardrail(kind=Guardrail):
    """`cosmos` is made and loaded inside this block."""
    with mock.patch("diffusers.pipelines.cosmos.pipeline_cosmos_text2world.CosmosSafetyChecker", kind):
        yield


def cosmos():
    """No guardrail is saved with it: the pipeline makes one when it is loaded."""
    torch.manual_seed(11)
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        mlp_ratio=1.5,
        text_embed_dim=TEXT_WIDTH,
        adaln_lora_dim=16,
        max_size=(8, 64, 64),
        **_HEADS,
    )
    vae = diffusers.AutoencoderKLCosmos(
        latent_channels=4,
        encoder_block_out_channels=(8, 8, 8, 8),
        decode_block_out_channels=(8, 8, 8, 8),
        attention_resolutions=(),
        num_layers=1,
        patch_size=2,
        spatial_compression_ratio=4,
        temporal_compression_ratio=4,
        latents_mean=None,
        latents_std=None,
    )
    pipeline = diffusers.CosmosTextToWorldPipeline(
        transformer=uneven(transformer),
        scheduler=diffusers.EDMEulerScheduler(),
        vae=vae.eval(),
        text_encoder=t5_encoder(),
        tokenizer=t5_tokenizer(),
        safety_checker=Guardrail(),
    )
    pipeline.register_modules(safety_checker=None)
    return pipeline
