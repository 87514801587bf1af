"""Miniatures with one layer that INT8 ruins: an input channel that it ignores is 300 times the others."""

import torch

from miniatures import image_transformers, unets

UNET_LAYER = "up_blocks.1.resnets.0.conv2"
TRANSFORMER_LAYER = "transformer_blocks.0.ff.net.2"
OPTIONS = {"recipe": "stock", "precision": "int8"}


@torch.no_grad()
def _plant(denoiser, before, layer):
    denoiser.get_submodule(before).bias[0] = 300
    denoiser.get_submodule(layer).weight[:, 0] = 0


def unet():
    pipeline = unets.ddpm()
    _plant(pipeline.unet, "up_blocks.1.resnets.0.norm2", UNET_LAYER)
    return pipeline


def transformer():
    pipeline = image_transformers.sd3()
    _plant(pipeline.transformer, "transformer_blocks.0.ff.net.0.proj", TRANSFORMER_LAYER)
    return pipeline
