"""Flattening a component's arguments and results into named tensors, and nesting them again.

A graph has only a flat list of tensors as inputs and outputs. A component takes and returns nested
containers, with Python values among the tensors.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import JsonValue
from pydantic_core import to_jsonable_python
from torch.utils._pytree import tree_map_only

from trtcmp._bundle.signature import noisy_input

TIMESTEP = "timestep"
AS_REAL = "as_real"  # ends the name of a complex tensor, whose real and imaginary parts are on a last axis
# A ControlNet's strength, or a list of them. It may change at any step, so it must be an input of the graph.
_CONTROLNET_SCALE = "conditioning_scale"


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a component, by dotted name, such as `added_cond_kwargs.time_ids`."""

    tensors: dict[str, torch.Tensor]  # the graph's inputs, each with at least one dimension
    constants: Mapping[str, object]  # the other arguments, which a graph freezes
    scalars: tuple[str, ...]  # the names of the tensors that were passed with no dimension

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> "Call":
        """Flatten keyword arguments. Those that are None are left out."""
        tensors, constants, scalars = {}, {}, []
        arguments = dict(arguments)
        if (scales := arguments.get(_CONTROLNET_SCALE)) is not None:
            arguments[_CONTROLNET_SCALE] = tree_map_only(
                (int, float), lambda scale: torch.tensor(float(scale)), scales
            )
        for name, value in _leaves(arguments, ""):
            if name == TIMESTEP and value is not None:  # an integer under some schedulers, but not all
                value = torch.as_tensor(value).float()
            if isinstance(value, torch.Tensor) and value.is_complex():
                name, value = f"{name}.{AS_REAL}", torch.view_as_real(value)
            if isinstance(value, torch.Tensor):
                tensors[name] = value.reshape(1) if value.ndim == 0 else value
                if value.ndim == 0:
                    scalars.append(name)
            elif value is not None:
                constants[name] = value
        return cls(tensors, constants, tuple(scalars))

    def frozen(self) -> dict[str, JsonValue]:
        """Return the constants as JSON. A value that JSON cannot hold becomes the name of its type."""
        return to_jsonable_python(self.constants, fallback=lambda value: type(value).__name__)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    def arguments(self) -> dict[str, Any]:
        """Rebuild the nested keyword arguments. This is the inverse of `of`."""
        tensors = {name: t.reshape(()) if name in self.scalars else t for name, t in self.tensors.items()}
        nested: dict[str, Any] = {}
        for name, value in {**tensors, **self.constants}.items():
            *parents, last = name.split(".")
            level = nested
            for parent in parents:
                level = level.setdefault(parent, {})
            level[last] = value
        return {name: _restored(value) for name, value in nested.items()}


def _leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yield the values in nested containers, by dotted name. A container with no tensor is one value."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        leaves = [
            leaf for key, item in items for leaf in _leaves(item, f"{name}.{key}" if name else str(key))
        ]
        if not name or not value or any(isinstance(leaf, torch.Tensor) for _, leaf in leaves):
            yield from leaves
            return
    yield name, value


def _restored(value: object) -> object:
    """Turn the nested dicts that dotted names give back into the lists and complex tensors they were."""
    if not isinstance(value, dict) or not value:
        return value
    if value.keys() == {AS_REAL}:
        return torch.view_as_complex(value[AS_REAL])
    if all(str(key).isdigit() for key in value):
        return [_restored(value.get(str(index))) for index in range(max(map(int, value)) + 1)]
    return {key: _restored(item) for key, item in value.items()}


class Fields(dict[str, object]):
    """A stand-in for the output classes of diffusers and transformers, read by attribute, key or position."""

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int | slice) -> object:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def split_result(result: object) -> tuple[dict[str, torch.Tensor], JsonValue]:
    """Return a result's tensors by name, and the description that `join_result` needs to nest them again."""
    count = sum(isinstance(leaf, torch.Tensor) for _, leaf in _leaves(result, "output"))
    tensors: dict[str, torch.Tensor] = {}
    return tensors, _describe(result, "output", tensors, None if count > 1 else "output")


def _describe(value: object, name: str, tensors: dict[str, torch.Tensor], only_name: str | None) -> JsonValue:
    """Describe how a value is nested, and add its tensors to `tensors`.

    A recursive closure would be a reference cycle, and keep them in memory until the next garbage collection.
    """
    inner = partial(_describe, tensors=tensors, only_name=only_name)
    if isinstance(value, torch.Tensor):
        tensors[only_name or name] = value
        return {"tensor": only_name or name}
    if isinstance(value, dict):
        return {"fields": [[key, inner(item, f"{name}.{key}")] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"items": [inner(item, f"{name}.{index}") for index, item in enumerate(value)]}
    return {"value": value if isinstance(value, int | float | str) else None}


def join_result(tensors: Mapping[str, torch.Tensor], nesting: Any) -> Any:
    """Nest tensors as the component would return them. `nesting` comes from `split_result`."""
    match nesting:
        case {"tensor": name}:
            return tensors[name]
        case {"fields": fields}:
            return Fields({key: join_result(tensors, item) for key, item in fields})
        case {"items": items}:
            return tuple(join_result(tensors, item) for item in items)
    return nesting["value"]


def first_difference(left: Mapping[str, object], right: Mapping[str, object]) -> str | None:
    """Return the first key, in alphabetical order, on which two mappings disagree."""
    return min((name for name in {*left, *right} if left.get(name) != right.get(name)), default=None)


def bound_arguments(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Return all the arguments of a call by name."""
    return dict(inspect.signature(function).bind_partial(*args).arguments) | dict(kwargs)


def with_defaults(function: Callable[..., object], arguments: Mapping[str, object]) -> dict[str, Any]:
    """Return `arguments`, completed with the function's default values."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty} | dict(arguments)


def batched_branches(inputs: Mapping[str, torch.Tensor], samples: int) -> int:
    """Count the guidance branches that a denoiser's call for `samples` samples stacks in its batch."""
    branches, remainder = divmod(len(inputs[noisy_input(list(inputs))]), samples)
    return branches if branches in (2, 3) and not remainder else 1


def rows_of(tensors: Mapping[str, torch.Tensor], rows: slice) -> dict[str, torch.Tensor]:
    """Slice the batch of a denoiser's inputs or outputs. A tensor that all rows share is not sliced."""
    batch = len(tensors[noisy_input(list(tensors))])
    return {name: tensor[rows] if len(tensor) == batch else tensor for name, tensor in tensors.items()}
