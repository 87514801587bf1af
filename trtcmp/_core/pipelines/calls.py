"""A component's call as named tensors and constants, and the way back."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch.utils._pytree import tree_map_only

TIMESTEP = "timestep"
AS_REAL = "as_real"  # ends the name of a complex tensor, which has its two parts on a last axis
_STRENGTH = "conditioning_scale"  # a ControlNet's, or a list of them, which may change at any step


@dataclass(frozen=True)
class Call:
    tensors: dict[str, torch.Tensor]  # by dotted name, each of rank 1 or more
    constants: dict[str, Any]
    scalars: tuple[str, ...]  # the tensors that had rank 0

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Call":
        tensors, constants, scalars = {}, {}, []
        arguments = dict(arguments)
        if (strength := arguments.get(_STRENGTH)) is not None:
            arguments[_STRENGTH] = tree_map_only((int, float), lambda one: torch.tensor(float(one)), strength)
        for name, value in _leaves(arguments, ""):
            if name == TIMESTEP and value is not None:  # whole under some schedulers, fractional under others
                value = torch.as_tensor(value).float()
            if isinstance(value, torch.Tensor) and value.is_complex():
                name, value = f"{name}.{AS_REAL}", torch.view_as_real(value)
            if isinstance(value, torch.Tensor):
                tensors[name] = value.reshape(1) if value.ndim == 0 else value
                scalars += [name] * (value.ndim == 0)
            elif value is not None:
                constants[name] = value
        return cls(tensors, constants, tuple(scalars))

    def frozen(self) -> dict[str, Any]:
        """The constants as JSON."""
        return to_jsonable_python(self.constants, fallback=lambda value: type(value).__name__)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    def arguments(self) -> dict[str, Any]:
        tensors = {name: t.reshape(()) if name in self.scalars else t for name, t in self.tensors.items()}
        nested: dict[str, Any] = {}
        for name, value in (tensors | self.constants).items():
            *parents, last = name.split(".")
            level = nested
            for parent in parents:
                level = level.setdefault(parent, {})
            level[last] = value
        return {name: _with_lists(value) for name, value in nested.items()}


class Fields(dict[str, Any]):
    """Stands for the output classes of diffusers and transformers: read by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def first_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """The first name on which two mappings disagree, such as two calls' arguments."""
    return min((name for name in {*one, *other} if one.get(name) != other.get(name)), default=None)


def with_defaults(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    own = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in own if each.default is not each.empty} | dict(arguments)


def noisy_input(names: Sequence[str]) -> str:
    """Which of a denoiser's inputs takes the latents: as UNets or transformers call it, or else the first."""
    return next((name for name in ("sample", "hidden_states") if name in names), names[0])


def batched_branches(inputs: Mapping[str, torch.Tensor], samples: int) -> int:
    """How many guidance branches a denoiser's call holds, one after another, for that many samples."""
    branches, rest = divmod(len(inputs[noisy_input(list(inputs))]), samples)
    return branches if branches in (2, 3) and not rest else 1


def rows_of(tensors: Mapping[str, torch.Tensor], rows: slice) -> dict[str, torch.Tensor]:
    """Part of the batch of a denoiser's inputs or outputs. What all rows share stays whole."""
    batch = len(tensors[noisy_input(list(tensors))])
    return {name: tensor[rows] if len(tensor) == batch else tensor for name, tensor in tensors.items()}


def split_result(result: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """A call's tensors by name, and the JSON that `join_result` needs to nest them again."""
    found = [name for name, leaf in _leaves(result, "output") if isinstance(leaf, torch.Tensor)]
    tensors: dict[str, torch.Tensor] = {}

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            name = name if len(found) > 1 else "output"
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, dict):
            return {"fields": [[key, describe(item, f"{name}.{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"items": [describe(item, f"{name}.{index}") for index, item in enumerate(value)]}
        return {"value": value if isinstance(value, int | float | str) else None}

    return tensors, describe(result, "output")


def join_result(tensors: Mapping[str, torch.Tensor], nesting: Any) -> Any:
    match nesting:
        case {"tensor": name}:
            return tensors[name]
        case {"fields": fields}:
            return Fields({key: join_result(tensors, item) for key, item in fields})
        case {"items": items}:
            return tuple(join_result(tensors, item) for item in items)
    return nesting["value"]


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Containers are opened as far as they hold tensors."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        leaves = [
            leaf for key, item in items for leaf in _leaves(item, f"{name}.{key}" if name else str(key))
        ]
        if not name or not value or any(isinstance(leaf, torch.Tensor) for _, leaf in leaves):
            yield from leaves
            return
    yield name, value


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        return value
    if value.keys() == {AS_REAL}:
        return torch.view_as_complex(value[AS_REAL])
    if all(str(key).isdigit() for key in value):
        return [_with_lists(value.get(str(index))) for index in range(max(map(int, value)) + 1)]
    return {key: _with_lists(item) for key, item in value.items()}
