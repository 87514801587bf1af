"""Random LoRAs in diffusers' own format."""

import torch
from safetensors.torch import save_file


def swappable(module):
    conv = isinstance(module, torch.nn.Conv2d) and module.in_channels % 16 == 0
    return conv or isinstance(module, torch.nn.Linear)


def random_lora(pipeline, components, path=None, *, rank=2, seed=0, size=0.3, chosen=swappable):
    """It changes each chosen layer by `size` times the norm of its weight."""
    random, tensors = torch.Generator().manual_seed(seed), {}
    for component in components:
        for name, module in getattr(pipeline, component).named_modules():
            if chosen(module) and (component != "text_encoder" or name.startswith("encoder.")):
                rows, *columns = module.weight.shape
                up, down = (
                    torch.randn(shape, generator=random) for shape in ((rows, rank), (rank, *columns))
                )
                up *= size * module.weight.detach().norm() / (up @ down.flatten(1)).norm()
                tensors[f"{component}.{name}.lora_A.weight"] = down
                tensors[f"{component}.{name}.lora_B.weight"] = up.reshape(rows, rank, *[1] * (down.ndim - 2))
    if path:
        save_file(tensors, path)
    return path or tensors
