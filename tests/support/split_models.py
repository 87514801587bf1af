"""Miniatures with four heads, whose attention matters to their result."""

import torch

from tests.support import miniature_transformers as images
from tests.support import miniature_video as videos


def with_heads(pipeline, heads=4, **config):
    torch.manual_seed(0)
    for name in ("transformer", "transformer_2"):
        if old := getattr(pipeline, name, None):
            own = {key: value for key, value in old.config.items() if key[0] != "_"}
            setattr(
                pipeline, name, images.attentive(type(old)(**own | {"num_attention_heads": heads} | config))
            )
    return pipeline


def flux():
    return with_heads(images.flux())


def qwen_image():
    return with_heads(images.qwen_image(2))


def wan():
    """A token for each 16x16 pixels of a latent frame, so that their count can be odd."""
    return with_heads(videos.wan(), patch_size=(1, 8, 8))
