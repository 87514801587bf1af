"""Running a function once, and keeping only the torch calls that depend on its inputs.

All else is computed then and there, and becomes a constant on the device where it was. So a scheduler's
table look-ups, host reads and uploads are gone from the tape, and its arithmetic is the same to the bit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

# These tell of a tensor without reading it. "__get__" is any property: shape, dtype, device.
_METADATA = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point", "is_contiguous"}
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "masked_select", "unique")
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential")

Outputs = TypeVar("Outputs")
Denoise = Callable[[dict[str, torch.Tensor]], torch.Tensor]


class CannotFuse(Exception):
    """Its message completes "The loop is not fused: ..."."""


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any] | None  # None for a call of the denoiser
    arguments: list[Any]  # slots and constants, flat
    nesting: TreeSpec
    results: list[_Slot | None]


@dataclass(frozen=True)
class Tape(Generic[Outputs]):
    inputs: dict[str, _Slot]
    entries: list[_Entry]
    outputs: object  # nested as `run` returns them, with a slot in place of each tensor
    spent: list[list[_Slot]]  # for each entry, the slots that nothing later reads

    def run(self, inputs: Mapping[str, torch.Tensor], denoise: Denoise) -> Outputs:
        values = {slot: inputs[name] for name, slot in self.inputs.items()}

        def value(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, _Slot) else leaf

        for entry, spent in zip(self.entries, self.spent, strict=True):
            args, kwargs = tree_unflatten(map(value, entry.arguments), entry.nesting)
            results = tree_leaves((entry.function or denoise)(*args, **kwargs))
            values.update((slot, one) for slot, one in zip(entry.results, results, strict=True) if slot)
            for slot in spent:  # so that a graph's memory does not grow with the number of steps
                del values[slot]
        return tree_map(value, self.outputs)


class Recorder(TorchFunctionMode):
    """Not a dispatch mode, which would miss `tolist` and `numpy` on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = WeakIdKeyDictionary()
        self._count = 0
        self._inputs: dict[str, _Slot] = {}
        self._entries: list[_Entry] = []

    def input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self._inputs[name] = self._new_slot(tensor)
        return tensor

    def denoise(self, inputs: dict[str, torch.Tensor], stand_in: torch.Tensor) -> torch.Tensor:
        leaves, nesting = tree_flatten(((inputs,), {}))
        arguments = [self._frozen(leaf) for leaf in leaves]
        self._entries.append(_Entry(None, arguments, nesting, [self._new_slot(stand_in)]))
        return stand_in

    def tape(self, outputs: Outputs) -> Tape[Outputs]:
        outputs = tree_map(self._frozen, outputs)
        last_use = {
            leaf: index
            for index, entry in enumerate(self._entries)
            for leaf in (*entry.arguments, *entry.results)
            if isinstance(leaf, _Slot)
        }
        kept = {leaf for leaf in tree_leaves(outputs) if isinstance(leaf, _Slot)}
        spent: list[list[_Slot]] = [[] for _ in self._entries]
        for slot in last_use.keys() - kept:
            spent[last_use[slot]].append(slot)
        return Tape(self._inputs, self._entries, outputs, spent)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name.startswith(_RANDOM):
            raise CannotFuse(f"the scheduler draws noise in a way of its own ({name})")
        leaves, nesting = tree_flatten((args, kwargs))
        if not any(map(self._depends, leaves)):
            return func(*args, **kwargs)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if in_place or name.startswith("__i") else kwargs.get("out")
        if written is not None and not self._depends(written):
            raise CannotFuse(f"the scheduler writes the latents into a tensor of its own ({name})")
        result = func(*args, **kwargs)
        results = tree_leaves(result)
        tensors_only = all(one is None or isinstance(one, torch.Tensor) for one in results)
        if name in _METADATA and not isinstance(result, torch.Tensor):
            return result
        if not tensors_only or name.startswith(_SHAPED_BY_VALUES):
            raise CannotFuse(f"the scheduler reads the latents on the host ({name})")
        arguments = [self._frozen(leaf) for leaf in leaves]
        slots = [None if one is None else self._new_slot(one) for one in results]
        self._entries.append(_Entry(func, arguments, nesting, slots))
        return result

    def _depends(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf in self._slots

    def _frozen(self, leaf: Any) -> Any:
        if self._depends(leaf):
            return self._slots[leaf]
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf  # its owner may change it later

    def _new_slot(self, tensor: torch.Tensor) -> _Slot:
        self._count += 1
        slot = self._slots[tensor] = _Slot(self._count)
        return slot
