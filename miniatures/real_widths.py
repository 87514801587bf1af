"""Shallow pipelines with random weights, whose layers are as wide as real ones.

The compiler gives the miniatures' narrow layers other kernels, so kernels are judged on these, at 512 px.
"""

import diffusers
import torch

from miniatures import unets
from miniatures import video_transformers as videos
from miniatures.image_transformers import t5_encoder, t5_tokenizer
from miniatures.magnitudes import uneven
from miniatures.unets import TEXT_WIDTH, clip_encoder, clip_tokenizer


def _vae(**options):
    """Latents are an eighth of the image's size."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(
        block_out_channels=[8] * 4, norm_num_groups=4, sample_size=512, **blocks, **options
    ).eval()


def flux_like():
    """6 heads of 128, and one block of each kind."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=64,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=128,
        num_attention_heads=6,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        guidance_embeds=True,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=_vae(latent_channels=16, shift_factor=0.1),
        text_encoder=clip_encoder(),
        tokenizer=clip_tokenizer(),
        text_encoder_2=t5_encoder(),
        tokenizer_2=t5_tokenizer(),
        transformer=uneven(transformer),
    )


def sdxl_like():
    """SDXL's first two levels, 320 and 640 wide, with heads of 64."""
    components = unets.sdxl().components
    sizes = {"sample_size": 64, "block_out_channels": [320, 640], "attention_head_dim": [5, 10]}
    unet = diffusers.UNet2DConditionModel.from_config(components["unet"].config, norm_num_groups=32, **sizes)
    return diffusers.StableDiffusionXLPipeline(**components | {"unet": uneven(unet), "vae": _vae()})


def two_widths(**options):
    """A UNet with one transformer block on each level, for quick tests. Latents are half the image's size."""
    unet = {"block_out_channels": [320, 640], "attention_head_dim": [5, 10], "norm_num_groups": 32}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return unets.sd15(mid_block_type=None, **blocks, **unet | {"use_linear_projection": True} | options)


def sd15_like():
    """The same with SD 1.5's eight heads, and its convolutions around each transformer."""
    return two_widths(attention_head_dim=8, use_linear_projection=False)


def wan_like():
    """One block of Wan 2.1's 1.3B model: 12 heads of 128. Its VAE shrinks a video as the real one does."""
    vae = {"base_dim": 4, "z_dim": 16, "num_res_blocks": 1}
    widths = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": TEXT_WIDTH}
    transformer = diffusers.WanTransformer3DModel(num_layers=1, **widths)
    return diffusers.WanPipeline(
        **videos.wan().components
        | {"transformer": uneven(transformer), "vae": diffusers.AutoencoderKLWan(**vae).eval()}
    )
