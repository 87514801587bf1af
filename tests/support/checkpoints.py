"""Checkpoints as people share them, made from a miniature's modules."""

import torch
from safetensors.torch import save_file

from trtcmp._config.commands import BuildConfig
from trtcmp._core.loaders.key_maps import key_maps_of
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import resolve


def original(module, prefix="", state=None, spelling=0):
    """Under its authors' names, which tests/models/test_original_names.py holds to diffusers' converters."""
    key_maps = list(key_maps_of(module))
    layout = ([key_map for key_map in key_maps if not key_map.native] or key_maps)[spelling]
    state = state or module.state_dict()
    return {prefix + key: slot.join(state).clone() for key, slot in layout.slots.items()}


def written(path, tensors, **notes):
    path.parent.mkdir(exist_ok=True)
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, path, notes or None)
    return path


def tuned(module):
    """Every weight is moved, as by a fine-tune."""
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return module


def loaded(model, lora=None, controlnet=None, **options):
    added = BuildConfig.read(model=model, lora=lora, controlnet=controlnet)
    return load_pipeline(
        resolve(model, lora=added.lora, controlnet=added.controlnet, **options), torch.float32
    )


def assert_same_weights(actual, wanted):
    for name, module in wanted.components.items():
        if isinstance(module, torch.nn.Module):
            torch.testing.assert_close(getattr(actual, name).state_dict(), module.state_dict())
