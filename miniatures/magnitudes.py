"""Layers of unequal magnitude, as a trained model has them."""

import torch


@torch.no_grad()
def uneven(denoiser):
    """Scale each layer's weights by a factor of its own, from a half to two, and switch to eval mode.

    Freshly initialized layers of one shape all have the same range, and so would get the same quantization
    scale. That hides every fault in code that has to keep their scales apart.
    """
    random = torch.Generator().manual_seed(0)
    for layer in denoiser.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
            layer.weight *= 2 ** (2 * torch.rand((), generator=random).item() - 1)
    return denoiser.eval()
