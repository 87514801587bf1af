"""Hashes a pipeline or a `trtcmp.Model` that was passed in Python, to tell whether it has changed."""

import hashlib
import sys
import sysconfig
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from PIL import Image

from trtcmp._bundle.model_ref import ModelRef
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PEFT_SWITCHES = ("_active_adapter", "_disable_adapters")


def class_name_of(model: object) -> str:
    """Return the name of a pipeline's class, or of a Model's denoiser's."""
    return type(model.denoiser if isinstance(model, Model) else model).__name__


def describe(model: object) -> ModelRef:
    """Return the record of a model that is loaded already."""
    class_name = class_name_of(model)
    content = digest(class_name, states(model), _settings(model))
    return ModelRef(model=None, kind="object", pipeline_class=class_name, digest=content)


def _settings(model: object) -> object:
    """Describe what decides the result of each of the model's layers, beside its weights.

    That is its class, its hooks and its attributes, such as a LoRA's strength or an attention processor.
    """
    components = as_pipeline(model).components.values()
    layers = [
        layer for module in components if isinstance(module, torch.nn.Module) for layer in module.modules()
    ]
    seen: dict[int, object] = {id(layer): layer for layer in layers}
    return [
        _reached(
            [
                type(layer),
                {key: value for key, value in vars(layer).items() if key[0] != "_" or key in _PEFT_SWITCHES},
                [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()],
            ],
            seen,
        )
        for layer in layers
    ]


def states(model: object, without: Collection[str] = ()) -> Mapping[str, object]:
    """Describe each component that is not in `without`, and a Model's code, as values that can be hashed."""
    pipeline = as_pipeline(model)
    if not callable(pipeline) or not isinstance(getattr(pipeline, "components", None), dict):
        raise InputError(
            f"The model is a {type(model).__name__}, but must be a Hub id, a path or a pipeline. "
            "Give a module of your own as trtcmp.Model(module, sample)."
        )
    component_states = {
        name: _state(component) for name, component in pipeline.components.items() if name not in without
    }
    if isinstance(model, Model):
        return component_states | {"code": _reached([model.sample, model.denoiser], {})}
    return component_states


def _state(component: object) -> list[object]:
    """Describe a component by its class, config, vocabulary and weights."""
    config: Any = getattr(component, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else config if isinstance(config, dict) else {}
    state: list[object] = [
        type(component).__name__,
        {key: repr(member) for key, member in settings.items() if not key.startswith("_")},
    ]
    if hasattr(component, "get_vocab"):
        state.append(component.get_vocab())
    if isinstance(component, torch.nn.Module):
        state += [repr(component), {name: _hash(tensor) for name, tensor in component.state_dict().items()}]
    return state


def _hash(tensor: torch.Tensor) -> str:
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(content).hexdigest()}"


def _reached(value: object, seen: dict[int, object]) -> object:
    """Describe the user's code in `value`, and the values that it can reach.

    Installed packages count only by name. `seen` holds the objects that have been described, by their ids.
    """
    if value is None or isinstance(value, int | float | str | bytes | PurePath | torch.dtype | np.generic):
        return repr(value)
    if id(value) in seen:
        return "again"
    seen[id(value)] = value  # kept alive, so that its id is not used again
    contents: object = None
    match value:
        case torch.Tensor():
            return _hash(value)
        case np.ndarray() | Image.Image():
            return hashlib.sha256(value.tobytes()).hexdigest()
        case list() | tuple():
            return [_reached(item, seen) for item in value]
        case set() | frozenset():
            return sorted(map(repr, value))
        case dict():
            contents = list(value.items())
        case partial():
            contents = [value.func, value.args, value.keywords]
        case MethodType():
            contents = [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            contents = value.__func__
        case property():
            contents = value.fget
        case CodeType():
            contents = [value.co_code, value.co_names, value.co_consts]
        case FunctionType():
            contents = getattr(value, "__wrapped__", None) if _is_installed(value) else _captured(value)
        case type() if not _is_installed(value):
            members = vars(value).items()
            contents = [
                value.__bases__,
                {key: member for key, member in members if key == "__call__" or key[:2] != "__"},
            ]
        case torch.nn.Module():
            public = {
                key: member
                for key, member in vars(value).items()
                if key[0] != "_" or not _is_installed(type(value))
            }
            contents = [type(value), public, value._parameters, value._buffers, value._modules]
        case _ if not _is_installed(type(value)):
            contents = [type(value), getattr(value, "__dict__", None)]
        case _ if isinstance(getattr(value, "__dict__", {}).get("_internal_dict"), dict):
            contents = _state(value)  # one of diffusers' schedulers, whose other attributes change as it runs
    return [getattr(value, "__qualname__", type(value).__name__), _reached(contents, seen)]


def _captured(function: FunctionType) -> list[object]:
    """Return a function's code, with its defaults and the closure cells and globals that it uses."""

    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(
            *(names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
        )

    used = {name: function.__globals__.get(name) for name in sorted(names(function.__code__))}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]


def _is_installed(code: type | FunctionType) -> bool:
    """Return whether a class or function comes from Python itself or from an installed package."""
    if isinstance(code, FunctionType):
        return code.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    return code.__module__ in sys.builtin_module_names or file.startswith(_INSTALLED)
