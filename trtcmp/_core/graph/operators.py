"""ONNX's common operators in PyTorch, so that a graph runs on a GPU with no plan.

FP16 and BF16 are computed in FP32, as in `open_session`. Each operator's function takes the node's inputs as
positional arguments, and its attributes as keywords with their ONNX names. None writes into its inputs.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, reduce
from math import prod

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.nn import functional

from trtcmp._config.precisions import FP8, LEAST_BLOCK_SCALE, NVFP4
from trtcmp._core.graph.files import stored_bytes

_FP8 = torch.float8_e4m3fn
_Operator = Callable[..., Tensor | Sequence[Tensor]]


class _NotCovered(Exception):
    """Raised by an operator's function for a case that it does not cover."""


def compute(node: ir.Node, inputs: Sequence[Tensor | None], device: torch.device) -> list[Tensor] | None:
    """Compute a node's outputs. Return None if its operator, attributes or inputs are not covered here."""
    if (function := _OPERATORS.get(node.op_type)) is None:
        return None
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if not attributes.keys() <= _known_attributes(function):
        return None
    if isinstance(stored := attributes.get("value"), ir.TensorProtocol):
        attributes["value"] = load(stored, device)
    try:
        result = function(*inputs, **attributes)
    except _NotCovered:
        return None
    outputs = [result] if isinstance(result, Tensor) else result
    return [output.to(device) for output in outputs] if len(outputs) == len(node.outputs) else None


@cache
def _known_attributes(function: _Operator) -> set[str]:
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}


def load(stored: ir.TensorProtocol, device: torch.device) -> Tensor:
    """Load a stored tensor. A 16-bit one is widened to FP32 only once it is on the device."""
    shape = stored.shape.numpy()
    if not prod(shape):
        return torch.empty(shape, dtype=computed_as(stored.dtype), device=device)
    if stored.dtype == ir.DataType.FLOAT4E2M1:  # which PyTorch cannot convert
        return torch.from_numpy(stored.numpy().astype(np.float32)).to(device)
    raw = torch.from_numpy(np.require(stored_bytes(stored), requirements="W")).to(device)
    return raw.view(to_torch_dtype(stored.dtype)).reshape(shape).to(computed_as(stored.dtype))


def computed_as(dtype: ir.DataType) -> torch.dtype:
    """Return the type that values of an ONNX type are held in. 16-bit ones are widened."""
    return torch.float32 if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else to_torch_dtype(dtype)


def _along(scale: Tensor, x: Tensor, axis: int) -> Tensor:
    """Reshape a scale or a zero point so that it broadcasts along `axis` of `x`."""
    return scale.float().reshape([-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)])


def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    if zero is None or zero.dtype not in (torch.int8, _FP8):
        raise _NotCovered
    steps = x / _along(scale, x, axis)
    if zero.dtype == _FP8:
        return _to_fp8(steps)
    return steps.round_().add_(_along(zero, x, axis)).clamp_(-128, 127).to(torch.int8)


def _to_fp8(steps: Tensor) -> Tensor:
    return steps.clamp_(-FP8.largest, FP8.largest).to(_FP8)


def _dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0
) -> Tensor:
    wide = x.to(torch.float32, copy=True)
    if block_size:
        if zero is not None or axis not in (-1, x.ndim - 1):
            raise _NotCovered
        return wide.unflatten(-1, (-1, block_size)).mul_(scale[..., None]).flatten(-2)
    return (wide if zero is None else wide.sub_(_along(zero, x, axis))).mul_(_along(scale, x, axis))


def _quantize_fp4(x: Tensor, scale: Tensor, *, axis: int, block_size: int, scale_type: int) -> list[Tensor]:
    """Compute TensorRT's operator by the definition of NVFP4: the codes, as FP32, and the block scales."""
    blocks = x.unflatten(-1, (-1, block_size))
    scales = _to_fp8((blocks.abs().amax(-1) / (NVFP4.largest * scale)).clamp_(min=LEAST_BLOCK_SCALE))
    return [nearest_fp4(blocks / (scales.float() * scale)[..., None]).flatten(-2), scales]


def nearest_fp4(steps: Tensor) -> Tensor:
    """Round to the nearest values that FP4 holds, without changing the dtype."""
    steps = steps.clamp(-NVFP4.largest, NVFP4.largest)
    spacing = steps.abs().div_(2).floor_().clamp_(0.5, 2)  # 0.5 below 2, 1 below 4, and 2 beyond
    return steps.div_(spacing).round_().mul_(spacing)


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] | int = 1,
    dilations: Sequence[int] | int = 1,
    group: int = 1,
    pads: Sequence[int] = (),
) -> Tensor:
    dims = x.ndim - 2
    if pads[:dims] != pads[dims:]:
        raise _NotCovered
    return getattr(functional, f"conv{dims}d")(x, weight, bias, strides, pads[:dims] or 0, dilations, group)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.t() if transA else a, b.t() if transB else b
    return (a @ b).mul_(alpha) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    normed = functional.layer_norm(x, x.shape[axis:], eps=epsilon).mul_(scale)
    return normed if bias is None else normed.add_(bias)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _layer_norm(x, _along(scale, x, 1), _along(bias, x, 1), axis=2, epsilon=epsilon)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor:
        if not x.is_floating_point():
            raise _NotCovered
        return function(x, [*range(x.ndim)] if axes is None else axes.tolist(), keepdim=bool(keepdims))

    return reduced


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    dims = axes.flatten().tolist()
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(dims)) for axis in dims), x)


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = [slice(None)] * x.ndim
    strides = [1] * len(starts) if steps is None else steps.tolist()
    if min(strides) < 0:
        raise _NotCovered
    dims = range(len(starts)) if axes is None else axes.tolist()
    for axis, *bounds in zip(dims, starts.tolist(), ends.tolist(), strides, strict=True):
        slices[axis] = slice(*slice(*bounds).indices(x.shape[axis]))
    return x[tuple(slices)]


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if ((indices >= x.shape[axis]) | (indices < -x.shape[axis])).any():  # it would kill the CUDA context
        raise IndexError(f"an index lies outside an axis of {x.shape[axis]}")
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def _split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 1
) -> Sequence[Tensor]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: list[int],
    dilations: list[int],
    group: int,
    pads: list[int],
) -> Tensor:
    if x.ndim != 4 or pads[:2] != pads[2:]:
        raise _NotCovered
    return functional.conv_transpose2d(x, weight, bias, strides, pads[:2], 0, group, dilations)


def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape.tolist())


_UNARY = ("Abs", "Cos", "Erf", "Exp", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh")
_OPERATORS: dict[str, _Operator] = {
    **{name: getattr(torch, name.lower()) for name in (*_UNARY, "Add", "Sub", "Mul", "MatMul", "Where")},
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "TRT_FP4DynamicQuantize": _quantize_fp4,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Max": lambda *tensors: reduce(torch.maximum, tensors),
    "Equal": torch.eq,
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Cast": lambda x, *, to: x.to(computed_as(ir.DataType(to))),
    "Identity": lambda x: x,
    "Constant": lambda *, value: value,
    "ConstantOfShape": _constant_of_shape,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, *, perm=None: x.permute(perm or [*range(x.ndim)][::-1]),
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
}
