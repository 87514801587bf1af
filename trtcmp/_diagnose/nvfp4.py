"""An NVFP4 Linear layer in NumPy, by the format's definition, since ONNX Runtime lacks its operators."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtcmp._graph.layers import LAYER
from trtcmp._graph.nvfp4 import decoded_weight
from trtcmp._precisions import NVFP4_BLOCK, PRECISIONS

_LARGEST_CODE, _LARGEST_SCALE = PRECISIONS["nvfp4"].largest, PRECISIONS["fp8"].largest


def run_layer(node: ir.Node, x: np.ndarray) -> np.ndarray:
    blocks = (x * _stored(node, "smoothing", 1)).reshape(-1, NVFP4_BLOCK)
    outer = _stored(node, "input_scale", 1)
    exact = np.abs(blocks).max(axis=1, keepdims=True) / (_LARGEST_CODE * outer)
    scales = _rounded(exact, _LARGEST_SCALE, ml_dtypes.float8_e4m3fn) * outer
    codes = _rounded(blocks / np.where(scales == 0, 1, scales), _LARGEST_CODE, ml_dtypes.float4_e2m1fn)
    return (codes * scales).reshape(x.shape) @ decoded_weight(node).T + _stored(node, "bias", 0)


def in_steps(node: ir.Node, x: np.ndarray) -> np.ndarray:
    """`x` over the largest scale that a block can have."""
    return x * _stored(node, "smoothing", 1) / (_stored(node, "input_scale", 1) * _LARGEST_SCALE)


def _rounded(x: np.ndarray, largest: float, dtype: type) -> np.ndarray:
    return x.clip(-largest, largest).astype(dtype).astype(np.float32)


def _stored(node: ir.Node, field: str, default: float) -> np.ndarray:
    assert node.graph is not None
    value = node.graph.initializers.get(f"{node.metadata_props[LAYER]}.{field}")
    tensor = value.const_value if value is not None else None
    return np.asarray(default if tensor is None else tensor.numpy()).astype(np.float32)
