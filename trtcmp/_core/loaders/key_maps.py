"""The ways in which a file may name and stack a module's tensors. Checkpoints and LoRAs share them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from trtcmp._core.loaders.original_names import LEGACY_NAMES, ORIGINAL_NAMES, TRANSPOSED_KEY, RenameTable

Tensors = dict[str, torch.Tensor]

_ATTENTION_INPUT = re.compile(r"(?:\bto_|\badd_|\b)([qkv])(?:_proj)?\.\w+$")


@dataclass(frozen=True)
class KeyTarget:
    """Where one tensor of a file goes in a module. A fused QKV weight, for example, fills three tensors."""

    parts: dict[str, tuple[int, ...]]  # the module's tensors that are stacked in it, with their shapes
    swapped: bool = False  # the file has shift and then scale, where the module has scale and then shift
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the tensor has in the file."""
        first, *others = self.parts.values()
        shape = (first[0] + sum(other[0] for other in others), *first[1:]) if others else first
        return shape[::-1] if self.transposed else shape

    def accepts(self, tensor: torch.Tensor) -> bool:
        """Tell whether the tensor has this shape. A 1x1 convolution and a Linear are interchangeable."""
        short, long = sorted((self.shape, tuple(tensor.shape)), key=len)
        return long == short or (len(short) == 2 and long == (*short, *[1] * (len(long) - 2)))

    def split(self, stored: torch.Tensor) -> Tensors:
        """Convert the file's tensor to the module's tensors."""
        stacked = self._reordered(stored.reshape(self.shape)).contiguous()
        if len(self.parts) == 1:
            return dict.fromkeys(self.parts, stacked)
        pieces = stacked.split([shape[0] for shape in self.parts.values()])
        return {name: piece.clone() for name, piece in zip(self.parts, pieces, strict=True)}

    def join(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Build the file's tensor from the module's state dict. This is the inverse of `split`."""
        first, *others = (state[name] for name in self.parts)
        return self._reordered(torch.cat([first, *others]) if others else first)

    def _reordered(self, tensor: torch.Tensor) -> torch.Tensor:
        """Swap the halves or transpose. Either is its own inverse, so this serves both directions."""
        if self.swapped:
            return tensor.roll(len(tensor) // 2, 0)
        return tensor.T if self.transposed else tensor


@dataclass(frozen=True)
class KeyMap:
    """One naming scheme for all of a module's tensors."""

    slots: dict[str, KeyTarget]  # by the key in the file
    native: bool  # whether diffusers or transformers loads a file with these keys


def key_maps_of(module: torch.nn.Module) -> Iterator[KeyMap]:
    """Yield each known naming scheme of a module: its current one, its legacy one, and its authors'."""
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    slots = {name: KeyTarget({name: shape}) for name, shape in shapes.items()}
    yield KeyMap(slots, native=True)
    class_name = type(module).__name__
    if legacy := LEGACY_NAMES.get(class_name):
        yield KeyMap({_renamed(name, legacy): slot for name, slot in slots.items()}, native=True)
    swapped_norms = {
        name for name, child in module.named_modules() if type(child).__name__ == "AdaLayerNormContinuous"
    }
    for table in ORIGINAL_NAMES[class_name](module.config) if class_name in ORIGINAL_NAMES else ():
        stacks: dict[str, list[str]] = {}
        for name in shapes:
            stacks.setdefault(_renamed(name, table), []).append(name)
        slots = {
            key: KeyTarget(
                {name: shapes[name] for name in sorted(names, key=_place_in_stack)},
                swapped=names[0].rpartition(".linear.")[0] in swapped_norms,
                transposed=key == TRANSPOSED_KEY,
            )
            for key, names in stacks.items()
        }
        yield KeyMap(slots, native=False)


def _renamed(name: str, table: RenameTable) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name


def _place_in_stack(name: str) -> int:
    """Order stacked tensors as query, key, value, and then the rest."""
    return "qkv".index(match[1]) if (match := _ATTENTION_INPUT.search(name)) else 3
