"""The ways in which a file may name and stack one module's tensors. Checkpoints and adapters share them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trtcmp._core.loaders.original_names import EARLIER, ORIGINAL, TRANSPOSED, Table

Tensors = dict[str, torch.Tensor]

_ATTENTION_INPUT = re.compile(r"(?:\bto_|\badd_|\b)([qkv])(?:_proj)?\.\w+$")


@dataclass(frozen=True)
class KeyTarget:
    """One tensor of a file."""

    parts: dict[str, tuple[int, ...]]  # the module's tensors that it stacks, with their shapes
    swapped: bool = False  # it has shift and then scale, where the module has scale and then shift
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        first, *others = self.parts.values()
        shape = (first[0] + sum(each[0] for each in others), *first[1:]) if others else first
        return shape[::-1] if self.transposed else shape

    def takes(self, tensor: torch.Tensor) -> bool:
        """A 1x1 convolution's weight is a Linear's too."""
        short, long = sorted((self.shape, tuple(tensor.shape)), key=len)
        return long == short or (len(short) == 2 and long == (*short, *[1] * (len(long) - 2)))

    def split(self, stored: torch.Tensor) -> Tensors:
        whole = self._turned(stored.reshape(self.shape)).contiguous()
        if len(self.parts) == 1:
            return dict.fromkeys(self.parts, whole)
        pieces = whole.split([shape[0] for shape in self.parts.values()])
        return {name: piece.clone() for name, piece in zip(self.parts, pieces, strict=True)}

    def join(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        first, *others = (state[name] for name in self.parts)
        return self._turned(torch.cat([first, *others]) if others else first)

    def _turned(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.swapped:
            return tensor.roll(len(tensor) // 2, 0)
        return tensor.T if self.transposed else tensor


@dataclass(frozen=True)
class KeyMap:
    slots: dict[str, KeyTarget]
    native: bool  # whether the module's own library loads it


def layouts(module: Any) -> Iterator[KeyMap]:
    """The module's own names come first."""
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    yield KeyMap({name: KeyTarget({name: shape}) for name, shape in shapes.items()}, native=True)
    kind = type(module).__name__
    if kind in EARLIER:
        yield KeyMap({_renamed(n, EARLIER[kind]): KeyTarget({n: shape}) for n, shape in shapes.items()}, True)
    swapped = {
        name for name, each in module.named_modules() if type(each).__name__ == "AdaLayerNormContinuous"
    }
    for table in ORIGINAL[kind](module.config) if kind in ORIGINAL else ():
        stacks: dict[str, list[str]] = {}
        for name in shapes:
            stacks.setdefault(_renamed(name, table), []).append(name)
        slots = {
            stored: KeyTarget(
                {name: shapes[name] for name in sorted(names, key=_place_in_stack)},
                swapped=names[0].rpartition(".linear.")[0] in swapped,
                transposed=stored == TRANSPOSED,
            )
            for stored, names in stacks.items()
        }
        yield KeyMap(slots, native=False)


def _renamed(name: str, table: Table) -> str:
    for ours, theirs in table.items():
        name = re.sub(ours, theirs, name)
    return name


def _place_in_stack(name: str) -> int:
    return "qkv".index(found[1]) if (found := _ATTENTION_INPUT.search(name)) else 3
