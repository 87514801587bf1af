"""NVFP4 in operators that ONNX Runtime has, with the same rounding. Codes are held as FP32."""

import numpy as np
import onnx_ir as ir

from trtcmp._formats.precisions import FP4_CODES, FP8, LEAST_BLOCK_SCALE, NVFP4
from trtcmp._graph.editing import FP32, add_constant, operand, shape_ending, writer
from trtcmp._graph.nvfp4 import QUANTIZE


def lower_nvfp4(graph: ir.Graph) -> None:
    """For a graph that computes in FP32."""
    for node in list(graph):
        if node.op_type == QUANTIZE:
            results = _quantize(node)
        elif node.op_type == "DequantizeLinear" and "block_size" in node.attributes:
            results = [_dequantize(graph, node)]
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


def _dequantize(graph: ir.Graph, node: ir.Node) -> ir.Value:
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
