"""Reaching the layers of a source module, and their inputs, by name."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
LayerModule = nn.Linear | Convolution


def layer_module(root: nn.Module, name: str) -> LayerModule:
    module = root.get_submodule(name)
    assert isinstance(module, LayerModule)
    return module


@contextmanager
def observing_inputs(
    root: nn.Module, observers: Mapping[str, Callable[[torch.Tensor], None]]
) -> Iterator[None]:
    """Within the block, pass each input of a named layer to that layer's observer."""
    with ExitStack() as stack:
        for name, observe in observers.items():
            module = root.get_submodule(name)
            stack.enter_context(module.register_forward_pre_hook(lambda _, args, f=observe: f(args[0])))
        yield
