"""Telling whether a pipeline that was handed over in Python has changed."""

import hashlib
from typing import Any

import torch

from trtcmp._bundle.manifest import Source
from trtcmp._errors import InputError
from trtcmp._files import digest


def describe(pipeline: Any) -> Source:
    if not callable(pipeline) or not isinstance(getattr(pipeline, "components", None), dict):
        raise InputError(
            f"The model is a {type(pipeline).__name__}, but must be a Hub id, a path or a pipeline."
        )
    parts = {name: _state(component) for name, component in pipeline.components.items()}
    kind = type(pipeline).__name__
    return Source(model=None, kind="object", pipeline_class=kind, digest=digest(kind, parts))


def _state(component: Any) -> list[Any]:
    config = getattr(component, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else dict(config or {})  # type: ignore[union-attr]
    state: list[Any] = [
        type(component).__name__,
        {k: repr(v) for k, v in settings.items() if not k.startswith("_")},
    ]
    if hasattr(component, "get_vocab"):
        state.append(component.get_vocab())
    if isinstance(component, torch.nn.Module):
        weights = hashlib.sha256(repr(component).encode())
        for name, tensor in component.state_dict().items():
            weights.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            weights.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        state.append(weights.hexdigest())
    return state
