"""The stand-in for a component whose weights are in an engine."""

from collections.abc import Callable
from typing import Any

import torch


def drop_weights(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Drop the module's weights in place.

    Pipelines still read its class, config, device and dtype. So it keeps the first two, and reports the
    device and dtype that it was last sent to, which an empty tensor tracks.
    """
    base = type(module)

    def apply(self: Any, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> object:
        """Follow `to`, `cuda`, `half` and their like, which all come through this method."""
        if (placed := convert(self._placed)).is_meta:  # so that weights which were added later can be dropped
            return base._apply(self, convert, recurse)
        self._placed = placed
        return self

    torch.nn.Module.to(module, "meta", dtype)
    module._placed = torch.empty(0, dtype=dtype)
    members = {
        "_apply": apply,
        "to": torch.nn.Module.to,  # diffusers' own warns about casting weights
        "dtype": property(lambda self: self._placed.dtype),
        "device": property(lambda self: self._placed.device),
        "__module__": base.__module__,  # diffusers finds a component's library by it
    }
    # `from_pipe` takes a component only if its class equals the one that the new pipeline asks for.
    equality = {"__eq__": lambda cls, other: other is cls or base == other, "__hash__": lambda _: hash(base)}
    metaclass = type("EqualToBase", (type(base),), equality)
    module.__class__ = metaclass(base.__name__, (base,), members)
    return module
