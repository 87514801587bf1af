"""NVFP4 in a graph: the pattern that TensorRT takes, and its emulation in ONNX Runtime's operators.

Each block of 16 input channels has an FP8 scale, which one FP32 scale for the tensor multiplies.
A weight's block scales are stored. An input's are found by TensorRT at each call.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtcmp._config.precisions import FP4_CODES, FP8, LEAST_BLOCK_SCALE, NVFP4
from trtcmp._core.graph.collectives import DOMAIN
from trtcmp._core.graph.editing import (
    FP32,
    add_after,
    add_before,
    add_constant,
    operand,
    shape_ending,
    writer,
)
from trtcmp._core.graph.layers import RESTORE, ROWS, weight_dtype
from trtcmp._core.graph.qdq import PackedLayer, as_oriented, smoothed

_FP4, _FP8 = ir.DataType.FLOAT4E2M1, ir.DataType.FLOAT8E4M3FN
QUANTIZE = "TRT_FP4DynamicQuantize"
_OPSET, _IR_VERSION = 23, 11  # the first that have FP4


def quantize_linear(
    model: ir.Model, name: str, runs: list[ir.Node], layer: PackedLayer, blocks: ir.TensorProtocol, rows: bool
) -> None:
    """`blocks` are the weight's FP8 scales, as [outputs, inputs / 16].

    TensorRT rounds inputs of rank 2 or 3 only, so with `rows` they become matrices.
    """
    graph = model.graph
    model.ir_version = max(model.ir_version, _IR_VERSION)
    graph.opset_imports.update({"": max(graph.opset_imports[""], _OPSET), DOMAIN: 1})
    dtype = weight_dtype(graph, name)
    stored = (
        add_constant(graph, f"{name}.weight_packed", layer.weight),
        add_constant(graph, f"{name}.weight_block_scales", blocks),
        add_constant(graph, f"{name}.weight_scale", layer.weight_scale),
    )
    input_scale = add_constant(graph, f"{name}.input_scale", layer.input_scale)
    for node in runs:
        value = _as_rows(node, layer.weight.shape.numpy()) if rows else operand(node)
        value = smoothed(graph, name, node, value, layer)
        rounded = _quantize_dynamically(node, f"{node.name}/input/Q", value, input_scale)
        value = _dequantize(node, f"{node.name}/input", *rounded, input_scale)
        weight = as_oriented(node, _dequantize(node, f"{node.name}/weight", *stored))
        for index, (role, wide) in enumerate({"input": value, "weight": weight}.items()):
            narrow = add_before(node, "Cast", f"{node.name}/{role}/narrow", wide, to=int(dtype))
            node.replace_input_with(index, narrow)


def _as_rows(node: ir.Node, weight_shape: Sequence[int]) -> ir.Value:
    """The layer's input as a matrix. Its product gets the input's leading axes back."""
    (outputs, inputs), write = weight_shape, writer(node, f"{node.name}{ROWS}")
    shape = shape_ending(write, operand(node), outputs)
    add_after(node.outputs[0], "Reshape", f"{node.name}{RESTORE}", shape)
    node.outputs[0].shape = None
    return write("Reshape", operand(node), [-1, inputs])


def _quantize_dynamically(
    anchor: ir.Node, name: str, value: ir.Value, scale: ir.Value
) -> tuple[ir.Value, ir.Value]:
    outputs = ir.val(name, _FP4), ir.val(f"{name}/block_scales", _FP8)
    attributes = {"axis": -1, "block_size": NVFP4.block, "scale_type": int(_FP8)}
    anchor.prepend(ir.node(QUANTIZE, [value, scale], attributes, domain=DOMAIN, outputs=outputs, name=name))
    return outputs


def _dequantize(anchor: ir.Node, name: str, codes: ir.Value, blocks: ir.Value, scale: ir.Value) -> ir.Value:
    scales = add_before(anchor, "DequantizeLinear", f"{name}/scales/DQ", blocks, scale)
    return add_before(
        anchor, "DequantizeLinear", f"{name}/DQ", codes, scales, axis=-1, block_size=NVFP4.block
    )


def lower_nvfp4(graph: ir.Graph) -> None:
    """For a graph that computes in FP32."""
    for node in list(graph):
        if node.op_type == QUANTIZE:
            results = _quantize(node)
        elif node.op_type == "DequantizeLinear" and "block_size" in node.attributes:
            results = [_emulated_dequantize(graph, node)]
        else:
            continue
        ir.convenience.replace_all_uses_with(node.outputs, results)
        graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if value.dtype == ir.DataType.FLOAT4E2M1]:
        del graph.initializers[name]


def _in_blocks(node: ir.Node, value: ir.Value) -> ir.Value:
    write = writer(node, f"{node.name}/blocks")
    return write("Reshape", value, shape_ending(write, value, -1, NVFP4.block))


def _quantize(node: ir.Node) -> list[ir.Value]:
    write, x, scale = writer(node, f"{node.name}/emulated"), operand(node), operand(node, 1)
    blocks = _in_blocks(node, x)
    amax = write("ReduceMax", write("Abs", blocks), [-1], keepdims=0)
    wanted = write("Div", amax, write("Mul", scale, float(NVFP4.largest)))
    wanted = write("Clip", wanted, LEAST_BLOCK_SCALE, float(FP8.largest))
    scales = write("Cast", wanted, to=int(ir.DataType.FLOAT8E4M3FN))
    divisors = write("Unsqueeze", write("Mul", write("Cast", scales, to=FP32), scale), [-1])
    steps = write("Clip", write("Div", blocks, divisors), -float(NVFP4.largest), float(NVFP4.largest))
    # Codes lie 0.5 apart below 2, then 1, and 2 from 4 on. Round takes a tie to the even one.
    spacing = write("Clip", write("Floor", write("Mul", write("Abs", steps), 0.5)), 0.5, 2.0)
    codes = write("Mul", write("Round", write("Div", steps, spacing)), spacing)
    return [write("Reshape", codes, write("Shape", x)), scales]


def _emulated_dequantize(graph: ir.Graph, node: ir.Node) -> ir.Value:
    write, codes = writer(node, f"{node.name}/emulated"), operand(node)
    if (packed := codes.const_value) is not None:  # read as bytes, each with two codes, the low half first
        pairs = np.array([(low, high) for high in FP4_CODES for low in FP4_CODES], np.float32)
        name, shape = f"{codes.name}/bytes", ir.Shape([packed.nbytes])
        if isinstance(packed, ir.ExternalTensor):
            place = (packed.location, packed.offset, packed.length, ir.DataType.UINT8)
            held = add_constant(graph, name, ir.ExternalTensor(*place, shape=shape, name=name))
        else:  # a small weight is stored in the graph itself
            held = add_constant(graph, name, np.frombuffer(packed.tobytes(), np.uint8))
        both = write("Gather", pairs, write("Cast", held, to=int(ir.DataType.INT32)))
        codes = write("Reshape", both, packed.shape.numpy())
    scaled = write("Mul", _in_blocks(node, codes), write("Unsqueeze", operand(node, 1), [-1]))
    return write("Reshape", scaled, write("Shape", codes))
