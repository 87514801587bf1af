"""Streaming a model's weights through each number format, and summarizing the errors in fixed memory."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from trtcmp._leaves.weights.formats import FORMATS, absolute_errors
from trtcmp._leaves.weights.layers import Layer, count_tiles, list_layers, read_tiles, select, to_float32
from trtcmp._leaves.weights.sources import find_files
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError, choose

# An error's bin is the top of its FP32 form: 8 exponent and 7 mantissa bits. A bin is then at most
# 1/128 of its values wide at any magnitude, and its middle is within 0.4% of them all.
_DROPPED_BITS = 16
_BINS_PER_OCTAVE = 128
_BINS = 256 * _BINS_PER_OCTAVE

_MAX_WEIGHT = 1e37  # leaves FP32 room to round up
_TILES_PER_TASK = 128  # keeps the progress bar and Ctrl-C prompt within a huge tensor


def sum_squares(values: np.ndarray, largest: float) -> float:
    flat = values.reshape(-1)
    if not 1e-12 < largest < 1e12:  # the squares would leave FP32's range
        flat = flat.astype(np.float64)
    return float(flat @ flat)


@dataclass
class Tally:
    bins: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    squares: float = 0.0
    largest: float = 0.0
    weight_squares: float = 0.0  # of the weights that the errors are of

    def add(self, errors: np.ndarray) -> None:
        """Count a flat FP32 array of absolute errors."""
        largest = float(errors.max())
        self.largest = max(self.largest, largest)
        self.squares += sum_squares(errors, largest)
        counts = np.bincount(errors.view(np.uint32) >> _DROPPED_BITS)
        self.bins[: len(counts)] += counts

    def merge(self, other: "Tally") -> None:
        self.bins += other.bins
        self.squares += other.squares
        self.weight_squares += other.weight_squares
        self.largest = max(self.largest, other.largest)

    def quantiles(self, *shares: float) -> list[float]:
        """As `numpy.quantile` defines them: linear between the two nearest ranks."""
        reached = self.bins.cumsum()

        def at(rank: int) -> float:
            index = int(reached.searchsorted(rank, side="right"))
            middle = np.uint32((index + 0.5) * 2**_DROPPED_BITS).view(np.float32)
            return min(float(middle), self.largest) if index else 0.0

        ranks = [share * (int(reached[-1]) - 1) for share in shares]
        return [at(math.floor(rank)) * (1 - rank % 1) + at(math.ceil(rank)) * (rank % 1) for rank in ranks]

    def octaves(self) -> list[tuple[float, float, int]]:
        """Lower edge, upper edge and count of each power of two that holds errors. Zeros come first."""
        counts = self.bins.reshape(-1, _BINS_PER_OCTAVE).sum(axis=1)
        return [
            (2.0 ** (octave - 127) if octave else 0.0, 2.0 ** (octave - 126), int(counts[octave]))
            for octave in np.flatnonzero(counts).tolist()
        ]


def measure_weights(
    model: str,
    precisions: Sequence[str] = tuple(FORMATS),
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    histogram: bool = False,
    threads: int = 1,
    revision: str | None = None,
    weight_variant: str | None = None,
) -> dict[str, Any]:
    """What `trtcmp weights --json` prints."""
    names = list(dict.fromkeys(choose("precision", name, FORMATS) for name in precisions))
    if not names:
        raise InputError(f"--precision names no format. Choose from: {', '.join(FORMATS)}.")
    files = find_files(model, revision, weight_variant)
    listed = [list_layers(component, paths) for component, paths in files.items()]
    every = [layer for layers, _ in listed for layer in layers]
    layers = select(every, include, exclude)
    size = sum(layer.size for layer in layers)
    tile_count = sum(map(count_tiles, layers))

    totals = {name: Tally() for name in names}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with ThreadPoolExecutor(threads) as pool, progress("Measuring tiles", tile_count) as advance:
        for layer in layers:
            runs, tallies = _runs(layer, threads), {name: Tally() for name in names}
            measure = partial(_tally, layer, names, *_ranges(layer, pool, runs))
            for tiles, part in zip(runs, pool.map(measure, runs), strict=True):
                for name in names:
                    tallies[name].merge(part[name])
                advance(len(tiles))
            about = {"name": layer.name, "component": layer.component, "shape": list(layer.shape)}
            for name, tally in tallies.items():
                totals[name].merge(tally)
                rows[name].append(about | _summary(tally, layer.size, histogram))

    return {
        "format_version": 1,
        "model": model,
        "files": [str(path) for paths in files.values() for path in paths],
        "weights": size,
        "excluded_weights": sum(layer.size for layer in every) - size,
        "other_values": sum(tensor.size for _, others in listed for tensor in others),
        "formats": {
            name: {
                "scaling": FORMATS[name].scaling,
                **_summary(totals[name], size, histogram),
                "layers": sorted(rows[name], key=lambda row: -row["relative_l2"]),
            }
            for name in names
        },
    }


def _runs(layer: Layer, threads: int) -> list[range]:
    """The layer's tiles, split among the threads."""
    tiles = range(count_tiles(layer))
    run = min(_TILES_PER_TASK, math.ceil(len(tiles) / threads))
    return [tiles[start : start + run] for start in tiles[::run]]


def _ranges(layer: Layer, pool: Executor, runs: list[range]) -> tuple[np.float32, np.ndarray | None]:
    """The first pass: the tensor's largest magnitude and, where tiles split the rows, each row's."""

    def largest(tiles: range) -> np.ndarray:
        return to_float32(np.array([bits.max() for _, bits in read_tiles(layer, tiles)]), layer.dtype)

    tile_max = np.concatenate(list(pool.map(largest, runs)))
    tensor_max = tile_max.max()
    if not tensor_max <= _MAX_WEIGHT:
        raise InputError(
            f"{layer.full_name} in {layer.path} holds a weight of {tensor_max:g}, which no scale can cover. "
            f"Check the checkpoint, or pass --exclude {layer.name}."
        )
    rows = layer.shape[0]
    return tensor_max, tile_max.reshape(rows, -1).max(axis=1) if len(tile_max) > rows else None


def _tally(
    layer: Layer, names: Sequence[str], tensor_max: np.float32, split_row_max: np.ndarray | None, tiles: range
) -> dict[str, Tally]:
    """The second pass: each format's errors on these tiles."""
    tallies = {name: Tally() for name in names}
    for row, bits in read_tiles(layer, tiles):
        tile = to_float32(bits, layer.dtype)
        squares = sum_squares(tile, float(tensor_max))
        if split_row_max is None:
            row_max = to_float32(bits.max(axis=1, keepdims=True), layer.dtype)
        else:
            row_max = split_row_max[row : row + 1]
        for name, tally in tallies.items():
            tally.weight_squares += squares
            for errors in absolute_errors(FORMATS[name], tile, row_max, tensor_max):
                tally.add(errors)
    return tallies


def _summary(tally: Tally, size: int, histogram: bool) -> dict[str, Any]:
    median, p95 = tally.quantiles(0.5, 0.95)
    summary: dict[str, Any] = {
        "rmse": math.sqrt(tally.squares / size),
        "max_abs": tally.largest,
        "p95": p95,
        "median": median,
        "relative_l2": math.sqrt(tally.squares / tally.weight_squares) if tally.weight_squares else 0.0,
    }
    if histogram:
        summary["histogram"] = [{"low": low, "high": high, "count": n} for low, high, n in tally.octaves()]
    return summary
