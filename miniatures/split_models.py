"""Pipelines whose heads four ranks can share, and whose attention matters to their result."""

import torch

from miniatures import image_transformers as images
from miniatures import real_widths
from miniatures import video_transformers as videos
from miniatures.magnitudes import uneven


def with_heads(pipeline, heads=4, **config):
    torch.manual_seed(0)
    for name in ("transformer", "transformer_2"):
        if old := getattr(pipeline, name, None):
            old_config = {key: value for key, value in old.config.items() if key[0] != "_"}
            denoiser = type(old)(**old_config | {"num_attention_heads": heads} | config)
            setattr(pipeline, name, uneven(images.attentive(denoiser)))
    return pipeline


def flux():
    return with_heads(images.flux())


def qwen_image():
    return with_heads(images.qwen_image(2))


def wan():
    """A token for each 16x16 pixels of a latent frame, so that their count can be odd."""
    return with_heads(videos.wan(), patch_size=(1, 8, 8))


def wide_flux():
    return with_heads(real_widths.flux_like(), 8)


def wide_qwen_image():
    return with_heads(images.qwen_image(), 8, attention_head_dim=128, axes_dims_rope=(16, 56, 56))


def wide_wan():
    return with_heads(videos.wan(), 8, attention_head_dim=128, ffn_dim=4096)


# Eight heads of 128, at sizes that give 1,089, 1,024 and 3,072 tokens beside the text's.
WIDE = {
    wide_flux: {"height": 528, "width": 528},
    wide_qwen_image: {"height": 128, "width": 128},
    wide_wan: {"height": 128, "width": 128, "num_frames": 5},
}
