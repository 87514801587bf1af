"""Telling whether a pipeline or a Model that was handed over in Python has changed."""

import hashlib
import sys
import sysconfig
from collections.abc import Collection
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


def describe(given: Any) -> ModelRef:
    kind = type(given.denoiser if isinstance(given, Model) else given).__name__
    return ModelRef(model=None, kind="object", pipeline_class=kind, digest=digest(kind, states(given)))


def states(given: Any, without: Collection[str] = ()) -> dict[str, Any]:
    """What each component holds, and a Model's own code."""
    pipeline = as_pipeline(given)
    if not callable(pipeline) or not isinstance(getattr(pipeline, "components", None), dict):
        raise InputError(
            f"The model is a {type(given).__name__}, but must be a Hub id, a path or a pipeline. "
            "Give a module of your own as trtcmp.Model(module, sample)."
        )
    found = {name: _state(each) for name, each in pipeline.components.items() if name not in without}
    return found | (
        {"code": _reached([given.sample, given.denoiser], {})} if isinstance(given, Model) else {}
    )


def _state(component: Any) -> list[Any]:
    config: Any = getattr(component, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else config if isinstance(config, dict) else {}
    state: list[Any] = [
        type(component).__name__,
        {k: repr(v) for k, v in settings.items() if not k.startswith("_")},
    ]
    if hasattr(component, "get_vocab"):
        state.append(component.get_vocab())
    if isinstance(component, torch.nn.Module):
        state += [repr(component), {name: _hash(t) for name, t in component.state_dict().items()}]
    return state


def _hash(tensor: torch.Tensor) -> str:
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(content).hexdigest()}"


def _reached(value: Any, seen: dict[int, Any]) -> Any:
    """The user's code, and the values that it can reach. Installed packages count by name."""
    if value is None or isinstance(value, int | float | str | bytes | PurePath | torch.dtype | np.generic):
        return repr(value)
    if id(value) in seen:
        return "again"
    seen[id(value)] = value  # kept alive, so that its id is not used again
    inside: Any = None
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
            inside = list(value.items())
        case partial():
            inside = [value.func, value.args, value.keywords]
        case MethodType():
            inside = [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            inside = value.__func__
        case property():
            inside = value.fget
        case CodeType():
            inside = [value.co_code, value.co_names, value.co_consts]
        case FunctionType():
            inside = getattr(value, "__wrapped__", None) if _is_installed(value) else _captured(value)
        case type() if not _is_installed(value):
            members = vars(value).items()
            inside = [value.__bases__, {k: v for k, v in members if k == "__call__" or k[:2] != "__"}]
        case torch.nn.Module():
            public = {k: v for k, v in vars(value).items() if k[0] != "_" or not _is_installed(type(value))}
            inside = [type(value), public, value._parameters, value._buffers, value._modules]
        case _ if not _is_installed(type(value)):
            inside = [type(value), getattr(value, "__dict__", None)]
        case _ if isinstance(getattr(value, "__dict__", {}).get("_internal_dict"), dict):
            inside = _state(value)  # one of diffusers' schedulers, whose other attributes change as it runs
    return [getattr(value, "__qualname__", type(value).__name__), _reached(inside, seen)]


def _captured(function: FunctionType) -> list[Any]:
    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(*(names(c) for c in code.co_consts if isinstance(c, CodeType)))

    used = {name: function.__globals__.get(name) for name in sorted(names(function.__code__))}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]


def _is_installed(code: type | FunctionType) -> bool:
    if isinstance(code, FunctionType):
        return code.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    return code.__module__ in sys.builtin_module_names or file.startswith(_INSTALLED)
