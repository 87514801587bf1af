"""Listing the layers in safetensors files, and reading their values a tile at a time.

Values are read and not mapped, because mapped pages stay in the process's resident memory once touched.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtcmp._core.inputs.patterns import matching
from trtcmp._core.loaders.model_files import read_header
from trtcmp._core.loaders.original_names import LEGACY_ATTENTION
from trtcmp._util.errors import InputError, StageError

# A tile and its temporaries fit a core's cache. This is a multiple of every block size.
TILE_VALUES = 2**17

_ITEM_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_QUANTIZED_DTYPE = re.compile(r"F[468](_.*)?|I8")
_QUANTIZED_NAME = re.compile(
    r"(^|\.)(qweight|weight_packed|weight_scale\w*|scale_weight|weight\.(absmax|_data))$"
)

_CURRENT_ATTENTION = {legacy: name for name, legacy in LEGACY_ATTENTION.items()}


@dataclass(frozen=True)
class Layer:
    """A tensor, and where it lies in its file."""

    name: str
    component: str | None
    path: Path
    offset_bytes: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        """The number of values in one output channel."""
        return self.size // self.shape[0]

    @property
    def full_name(self) -> str:
        return f"{self.component}.{self.name}" if self.component else self.name


def list_layers(component: str | None, paths: Sequence[Path]) -> tuple[list[Layer], list[Layer]]:
    """Return the weights that quantization applies to, and the other tensors (biases, norms, tables)."""
    tensors: dict[str, Layer] = {}
    for path in paths:
        for name, entry in read_header(path).items():
            if name in tensors:
                raise InputError(
                    f"{name} is in both {tensors[name].path} and {path}, so they are not "
                    "shards of one checkpoint. Name one file."
                )
            shape = tuple(entry["shape"])
            tensors[name] = Layer(name, component, path, entry["offset_bytes"], entry["dtype"], shape)

    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) >= 2 and tensor.size]
    weights = [tensor for tensor in matrices if tensor.name.endswith("weight")]
    weights = weights or [tensor for tensor in matrices if tensor.dtype not in ("I64", "BOOL")]
    quantized = [tensor for tensor in weights if tensor.dtype not in _ITEM_BYTES] + [
        tensor
        for tensor in tensors.values()
        if _QUANTIZED_DTYPE.fullmatch(tensor.dtype) or _QUANTIZED_NAME.search(tensor.name)
    ]
    if quantized:
        raise InputError(
            f"{quantized[0].path} is already quantized: it holds {quantized[0].name} as "
            f"{quantized[0].dtype}. Give the original 16- or 32-bit weights."
        )
    if not weights:
        raise InputError(f"{paths[0]} holds no floating-point tensor with two or more dimensions.")

    weight_keys = {tensor.name for tensor in weights}
    others = [tensor for tensor in tensors.values() if tensor.name not in weight_keys]
    return [replace(tensor, name=_module_name(tensor.name)) for tensor in weights], others


def _module_name(key: str) -> str:
    """Return the name of a weight's module in the loaded model, where old attention layers are renamed."""
    name = key.removesuffix(".weight")
    parent, _, leaf = name.rpartition(".")
    return f"{parent}.{_CURRENT_ATTENTION.get(leaf, leaf)}" if ".attentions." in name else name


def select(layers: Sequence[Layer], include: Sequence[str], exclude: Sequence[str]) -> list[Layer]:
    """Keep the layers that match `include`, if it has any patterns, and do not match `exclude`."""
    names = dict.fromkeys(name for layer in layers for name in (layer.name, layer.full_name))

    def layers_matching(option: str, patterns: Sequence[str]) -> set[Layer]:
        matches = {name for pattern in patterns for name in matching(pattern, names, option)}
        return {layer for layer in layers if matches & {layer.name, layer.full_name}}

    kept = (layers_matching("--include", include) if include else set(layers)) - layers_matching(
        "--exclude", exclude
    )
    if not kept:
        raise InputError(f"--exclude {','.join(exclude)!r} leaves no layer to measure. Narrow it.")
    return [layer for layer in layers if layer in kept]


def count_tiles(layer: Layer) -> int:
    """Count a layer's tiles. A tile is some full rows, or a piece of a row that is too long for one."""
    if layer.columns > TILE_VALUES:
        return layer.shape[0] * math.ceil(layer.columns / TILE_VALUES)
    return math.ceil(layer.shape[0] / (TILE_VALUES // layer.columns))


def read_tiles(layer: Layer, tiles: range) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each tile's first row, and its magnitudes as the stored bits in a (rows, columns) array."""
    columns, item_bytes = layer.columns, _ITEM_BYTES[layer.dtype]
    tiles_per_row, height = math.ceil(columns / TILE_VALUES), max(1, TILE_VALUES // columns)
    with layer.path.open("rb") as file:
        for tile in tiles:
            row, column = tile // tiles_per_row * height, tile % tiles_per_row * TILE_VALUES
            shape = min(height, layer.shape[0] - row), min(TILE_VALUES, columns - column)
            bits = np.empty(shape, f"<u{item_bytes}")
            file.seek(layer.offset_bytes + (row * columns + column) * item_bytes)
            if file.readinto(bits.data) != bits.nbytes:
                raise StageError(f"{layer.path} became shorter while {layer.name} was being read.")
            bits &= (1 << (8 * item_bytes - 1)) - 1  # with no sign, bits sort as their values do, NaN last
            yield row, bits


def to_float32(bits: np.ndarray, dtype: str) -> np.ndarray:
    """Convert the stored bits of floats, whose `dtype` is spelled as in safetensors, to FP32."""
    if dtype == "BF16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    with np.errstate(over="ignore"):  # the caller refuses infinity
        return bits.view(f"<f{bits.itemsize}").astype(np.float32, copy=False)
