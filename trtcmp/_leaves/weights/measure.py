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
_TILES_PER_TASK = 128  # keeps the progress bar and Ctrl-C responsive within a huge tensor


def _sum_squares(values: np.ndarray, largest: float) -> float:
    flat = values.reshape(-1)
    if not 1e-12 < largest < 1e12:  # the squares would overflow or underflow FP32
        flat = flat.astype(np.float64)
    return float(flat @ flat)


@dataclass
class Tally:
    """A histogram and running sums of absolute errors, whose size does not depend on how many it counts."""

    bins: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    squares: float = 0.0  # the sum of squares of the errors
    largest: float = 0.0
    weight_squares: float = 0.0  # the sum of squares of the weights themselves

    def add(self, errors: np.ndarray) -> None:
        """Count a flat FP32 array of absolute errors."""
        largest = float(errors.max())
        self.largest = max(self.largest, largest)
        self.squares += _sum_squares(errors, largest)
        counts = np.bincount(errors.view(np.uint32) >> _DROPPED_BITS)
        self.bins[: len(counts)] += counts

    def merge(self, other: "Tally") -> None:
        self.bins += other.bins
        self.squares += other.squares
        self.weight_squares += other.weight_squares
        self.largest = max(self.largest, other.largest)

    def quantiles(self, *shares: float) -> list[float]:
        """Estimate quantiles as `numpy.quantile` defines them, between the two nearest errors in order."""
        cumulative = self.bins.cumsum()

        def error_at(position: int) -> float:
            index = int(cumulative.searchsorted(position, side="right"))
            middle = np.uint32((index + 0.5) * 2**_DROPPED_BITS).view(np.float32)
            return min(float(middle), self.largest) if index else 0.0

        positions = [share * (int(cumulative[-1]) - 1) for share in shares]
        return [error_at(math.floor(p)) * (1 - p % 1) + error_at(math.ceil(p)) * (p % 1) for p in positions]

    def octaves(self) -> list[tuple[float, float, int]]:
        """Return the edges and count of each power of two that holds errors. The first bin has the zeros."""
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
    """Measure each layer's round-trip error in each format, and return what `--json` prints."""
    names = list(dict.fromkeys(choose("precision", name, FORMATS) for name in precisions))
    if not names:
        raise InputError(f"--precision names no format. Choose from: {', '.join(FORMATS)}.")
    files = find_files(model, revision, weight_variant)
    listed = [list_layers(component, paths) for component, paths in files.items()]
    all_layers = [layer for layers, _ in listed for layer in layers]
    layers = select(all_layers, include, exclude)
    size = sum(layer.size for layer in layers)
    tile_count = sum(map(count_tiles, layers))

    totals = {name: Tally() for name in names}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with ThreadPoolExecutor(threads) as pool, progress("Measuring tiles", tile_count) as advance:
        for layer in layers:
            tasks, tallies = _split_tiles(layer, threads), {name: Tally() for name in names}
            measure = partial(_tally_errors, layer, names, *_find_maxima(layer, pool, tasks))
            for tiles, task_tallies in zip(tasks, pool.map(measure, tasks), strict=True):
                for name in names:
                    tallies[name].merge(task_tallies[name])
                advance(len(tiles))
            identity = {"name": layer.name, "component": layer.component, "shape": list(layer.shape)}
            for name, tally in tallies.items():
                totals[name].merge(tally)
                rows[name].append(identity | _summary(tally, layer.size, histogram))

    return {
        "format_version": 1,
        "model": model,
        "files": [str(path) for paths in files.values() for path in paths],
        "weights": size,
        "excluded_weights": sum(layer.size for layer in all_layers) - size,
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


def _split_tiles(layer: Layer, threads: int) -> list[range]:
    """Split the layer's tiles into tasks for the threads."""
    tiles = range(count_tiles(layer))
    task_size = min(_TILES_PER_TASK, math.ceil(len(tiles) / threads))
    return [tiles[start : start + task_size] for start in tiles[::task_size]]


def _find_maxima(layer: Layer, pool: Executor, tasks: list[range]) -> tuple[np.float32, np.ndarray | None]:
    """Find the tensor's largest magnitude in a first pass, and each row's if tiles split the rows."""

    def largest(tiles: range) -> np.ndarray:
        return to_float32(np.array([bits.max() for _, bits in read_tiles(layer, tiles)]), layer.dtype)

    tile_max = np.concatenate(list(pool.map(largest, tasks)))
    tensor_max = tile_max.max()
    if not tensor_max <= _MAX_WEIGHT:
        raise InputError(
            f"{layer.full_name} in {layer.path} holds a weight of {tensor_max:g}, which no scale can cover. "
            f"Check the checkpoint, or pass --exclude {layer.name}."
        )
    rows = layer.shape[0]
    return tensor_max, tile_max.reshape(rows, -1).max(axis=1) if len(tile_max) > rows else None


def _tally_errors(
    layer: Layer, names: Sequence[str], tensor_max: np.float32, split_row_max: np.ndarray | None, tiles: range
) -> dict[str, Tally]:
    """Count each format's errors on these tiles, in the second pass."""
    tallies = {name: Tally() for name in names}
    for row, bits in read_tiles(layer, tiles):
        tile = to_float32(bits, layer.dtype)
        squares = _sum_squares(tile, float(tensor_max))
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
    """Return the figures of one layer, or of a format's total, over `size` weights."""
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
