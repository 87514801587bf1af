"""Complete pipelines with tiny random weights. They prove plumbing and say nothing about quality."""

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from miniatures.magnitudes import uneven

TEXT_WIDTH = 32
_SD_SCHEDULE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}


def clip_tokenizer():
    """Spells every word letter by letter."""
    letters = sorted(ByteLevel.alphabet())
    words = ["<|startoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "<|endoftext|>"]
    return transformers.CLIPTokenizer(
        vocab=dict(zip(words, range(514), strict=True)), merges=[], model_max_length=77
    )


def clip_encoder(kind=None):
    sizes = {"hidden_size": TEXT_WIDTH, "projection_dim": TEXT_WIDTH, "intermediate_size": 48}
    tokens = {"vocab_size": 514, "bos_token_id": 0, "eos_token_id": 513, "pad_token_id": 513}
    config = transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens)
    return (kind or transformers.CLIPTextModel)(config).eval()


def clip_vision(kind=None):
    sizes = {"hidden_size": TEXT_WIDTH, "projection_dim": TEXT_WIDTH, "intermediate_size": 48}
    config = transformers.CLIPVisionConfig(
        num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8, **sizes
    )
    return (kind or transformers.CLIPVisionModelWithProjection)(config).eval()


def clip_processor():
    return transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )


def image_vae(**options):
    """Latents are half the image's size."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(
        block_out_channels=[16, 16], norm_num_groups=4, sample_size=16, **blocks, **options
    ).eval()


def conditional_unet(**options):
    config = {
        "sample_size": 8,
        "block_out_channels": [32, 32],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "mid_block_type": "UNetMidBlock2DCrossAttn",
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,  # diffusers reads this as the number of heads
        "cross_attention_dim": TEXT_WIDTH,
    }
    return uneven(diffusers.UNet2DConditionModel(**config | options))


def ddpm():
    torch.manual_seed(1)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=[32, 32],
        down_block_types=["DownBlock2D"] * 2,
        up_block_types=["UpBlock2D"] * 2,
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=16,
    )
    return diffusers.DDPMPipeline(uneven(unet), diffusers.DDPMScheduler())


def _stable_diffusion(unet, scheduler):
    return diffusers.StableDiffusionPipeline(
        vae=image_vae(),
        text_encoder=clip_encoder(),
        tokenizer=clip_tokenizer(),
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sd15(**unet_options):
    torch.manual_seed(2)
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **_SD_SCHEDULE)
    return _stable_diffusion(conditional_unet(**unet_options), scheduler)


def sd21():
    torch.manual_seed(3)
    scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **_SD_SCHEDULE)
    return _stable_diffusion(conditional_unet(use_linear_projection=True, upcast_attention=True), scheduler)


def sdxl():
    torch.manual_seed(4)
    unet = conditional_unet(
        cross_attention_dim=2 * TEXT_WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=TEXT_WIDTH + 6 * 8,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=image_vae(),
        text_encoder=clip_encoder(),
        text_encoder_2=clip_encoder(transformers.CLIPTextModelWithProjection),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **_SD_SCHEDULE),
    )
