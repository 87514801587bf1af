"""Running a function once, and keeping only the torch calls that depend on its inputs.

All else is computed then and there, and becomes a constant on the device where it was. So a scheduler's
table look-ups, host reads and uploads are gone from the tape, and its arithmetic is the same to the bit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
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
    """The reason that a loop cannot be fused. Its message completes "--loop fused cannot be had: ..."."""


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that depends on the tape's inputs."""

    index: int


@dataclass(frozen=True)
class _Entry:
    """One recorded call."""

    function: Callable[..., object] | None  # None for a call of the denoiser
    arguments: list[object]  # slots and constants, flat
    nesting: TreeSpec
    results: list[_Slot | None]


@dataclass(frozen=True)
class Tape(Generic[Outputs]):
    """Torch calls that can be run again on other inputs, with any function in the denoiser's place."""

    inputs: dict[str, _Slot]
    entries: list[_Entry]
    outputs: object  # nested as `run` returns them, with a slot in place of each tensor
    spent: list[list[_Slot]]  # for each entry, the slots that nothing later reads

    def run(self, inputs: Mapping[str, torch.Tensor], denoise: Denoise) -> Outputs:
        values = {slot: inputs[name] for name, slot in self.inputs.items()}

        def value(leaf: object) -> object:
            return values[leaf] if isinstance(leaf, _Slot) else leaf

        for entry, spent in zip(self.entries, self.spent, strict=True):
            args, kwargs = tree_unflatten(map(value, entry.arguments), entry.nesting)
            results = tree_leaves((entry.function or denoise)(*args, **kwargs))
            values.update((slot, tensor) for slot, tensor in zip(entry.results, results, strict=True) if slot)
            for slot in spent:  # so that a graph's memory does not grow with the number of steps
                del values[slot]
        return tree_map(value, self.outputs)


class Recorder(TorchFunctionMode):
    """Records a tape. It is a function mode, as a dispatch mode would miss `tolist` and `numpy` on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = WeakIdKeyDictionary()
        self._indices = count()
        self._inputs: dict[str, _Slot] = {}
        self._entries: list[_Entry] = []

    def input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self._inputs[name] = self._new_slot(tensor)
        return tensor

    def denoise(self, inputs: dict[str, torch.Tensor], stand_in: torch.Tensor) -> torch.Tensor:
        """Record a call of the denoiser without making it. `stand_in` takes the place of its output."""
        leaves, nesting = tree_flatten(((inputs,), {}))
        arguments = [self._frozen(leaf) for leaf in leaves]
        self._entries.append(_Entry(None, arguments, nesting, [self._new_slot(stand_in)]))
        return stand_in

    def tape(self, outputs: Outputs) -> Tape[Outputs]:
        """Finish the recording, with the tensors that the tape is to return."""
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

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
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
        tensors_only = all(tensor is None or isinstance(tensor, torch.Tensor) for tensor in results)
        if name in _METADATA and not isinstance(result, torch.Tensor):
            return result
        if not tensors_only or name.startswith(_SHAPED_BY_VALUES):
            raise CannotFuse(f"the scheduler reads the latents on the host ({name})")
        arguments = [self._frozen(leaf) for leaf in leaves]
        slots = [None if tensor is None else self._new_slot(tensor) for tensor in results]
        self._entries.append(_Entry(func, arguments, nesting, slots))
        return result

    def _depends(self, leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf in self._slots

    def _frozen(self, leaf: object) -> object:
        """Return the slot of a tensor that depends on the inputs, and anything else as a constant."""
        if self._depends(leaf):
            return self._slots[leaf]
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf  # its owner may change it later

    def _new_slot(self, tensor: torch.Tensor) -> _Slot:
        slot = self._slots[tensor] = _Slot(next(self._indices))
        return slot
