"""Round trips through each number format, in FP32 and with ModelOpt's scales.

Every format is symmetric, so these work on magnitudes. Each round trip takes the values, the largest value
of each group that shares a scale (broadcast against the values), and the largest value of the tensor.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from trtcmp._config.precisions import FP8, INT8, NVFP4, Granularity

_E4M3_MAX = np.float32(FP8.largest)
_E2M1_MAX = np.float32(NVFP4.largest)
_FLOAT32 = np.finfo(np.float32)
_EXPONENT_BITS = np.uint32(0x7F800000)


@dataclass(frozen=True)
class Format:
    """A number format: which values share a scale, and how to quantize and dequantize them."""

    group: Granularity
    round_trip: Callable[[np.ndarray, np.ndarray, np.float32], np.ndarray]

    @property
    def scaling(self) -> str:
        return f"per {self.group}" if isinstance(self.group, str) else f"blocks of {self.group}"


def _round_float(values: np.ndarray, mantissa_bits: int, smallest_normal: float) -> np.ndarray:
    """Round in place to a narrow float, ties to even. This is several times quicker than a cast and back.

    Adding a power of two so large that FP32's last bit is worth one step makes the CPU do the rounding.
    """
    offset = values.view(np.uint32) & _EXPONENT_BITS
    offset = offset.clip(np.float32(smallest_normal).view(np.uint32), _EXPONENT_BITS, out=offset)
    offset += (23 - mantissa_bits) << 23
    values += offset.view(np.float32)
    values -= offset.view(np.float32)
    return values


round_e4m3 = partial(_round_float, mantissa_bits=3, smallest_normal=2**-6)
round_e2m1 = partial(_round_float, mantissa_bits=1, smallest_normal=1.0)


def _integer(values: np.ndarray, group_max: np.ndarray, _: np.float32, largest: float) -> np.ndarray:
    """Round to the integers up to `largest`, with one scale for each group."""
    # ModelOpt zeroes a group whose amax is too small for FP16. A scale of 1 does the same.
    scale = np.float32(largest) / np.where(group_max > 2**-24, group_max, largest)
    result = values * scale
    np.rint(result, out=result)
    result /= scale
    return result


def _fp8(values: np.ndarray, _: np.ndarray, tensor_max: np.float32) -> np.ndarray:
    """Round to E4M3, with one scale for the tensor."""
    scale = _E4M3_MAX / tensor_max if tensor_max > _E4M3_MAX / _FLOAT32.max else _E4M3_MAX
    result = round_e4m3(values * scale)
    result *= 1 / scale
    return result


def _nvfp4(values: np.ndarray, group_max: np.ndarray, tensor_max: np.float32) -> np.ndarray:
    """Round to E2M1, with an E4M3 scale for each block and an FP32 scale for the tensor."""
    tensor_scale = max(tensor_max / (_E2M1_MAX * _E4M3_MAX), _FLOAT32.smallest_normal)
    scale = round_e4m3((group_max / (_E2M1_MAX * tensor_scale)).clip(2**-9, _E4M3_MAX)) * tensor_scale
    result = values / scale
    result.clip(np.float32(0), _E2M1_MAX, out=result)  # a block's scale may have been rounded down
    round_e2m1(result)
    result *= scale
    return result


def _mxfp8(values: np.ndarray, group_max: np.ndarray, _: np.float32) -> np.ndarray:
    """Round to E4M3, scaling each block by the smallest power of two that clips nothing."""
    fraction, exponent = np.frexp(group_max / _E4M3_MAX)
    scale = np.ldexp(np.float32(1), np.maximum(exponent - (fraction == 0.5), -127))
    result = round_e4m3(values / scale)
    result *= scale
    return result


FORMATS = {
    INT8.name: Format(INT8.weight_scales, partial(_integer, largest=INT8.largest)),
    FP8.name: Format(FP8.weight_scales, _fp8),
    "int4": Format(128, partial(_integer, largest=7)),
    NVFP4.name: Format(NVFP4.weight_scales, _nvfp4),
    "mxfp8": Format(32, _mxfp8),
}


def absolute_errors(
    number_format: Format, tile: np.ndarray, row_max: np.ndarray, tensor_max: np.float32
) -> Iterator[np.ndarray]:
    """Yield the errors of a (rows, columns) tile of magnitudes, as flat arrays in no set order."""
    groups = _blocks(tile, number_format.group) if isinstance(number_format.group, int) else [(tile, row_max)]
    for values, group_max in groups:
        errors = number_format.round_trip(values, group_max, tensor_max)
        errors -= values
        yield np.abs(errors, out=errors).reshape(-1)


def _blocks(tile: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the full blocks and then each row's shorter last one, a block to a column, with their maxima."""
    full_columns = tile.shape[1] // size * size
    for blocks in (tile[:, :full_columns].reshape(-1, size), tile[:, full_columns:]):
        if blocks.size:
            values = np.ascontiguousarray(blocks.T)  # NumPy is slow along a short last axis
            yield values, values.max(axis=0)
