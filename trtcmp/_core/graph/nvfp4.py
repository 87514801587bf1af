"""NVFP4 in a graph: the pattern that TensorRT compiles, and its emulation in standard ONNX operators.

Each block of 16 input channels has an FP8 scale, which is multiplied by one FP32 scale for the tensor.
A weight's block scales are stored in the graph. TensorRT computes an input's block scales at each call.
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
from trtcmp._core.graph.qdq import PackedLayer, orient_weight, prepare_input

_FP4, _FP8 = ir.DataType.FLOAT4E2M1, ir.DataType.FLOAT8E4M3FN
_QUANTIZE = "TRT_FP4DynamicQuantize"
_OPSET, _IR_VERSION = 23, 11  # the first that have FP4


def quantize_linear(
    model: ir.Model,
    name: str,
    runs: list[ir.Node],
    layer: PackedLayer,
    block_scales: ir.TensorProtocol,
    flatten: bool,
) -> None:
    """Quantize each run of a Linear layer to NVFP4. `block_scales` is the weight's, [outputs, inputs / 16].

    TensorRT quantizes only inputs with 2 or 3 axes, so any other must be made a matrix with `flatten`.
    """
    graph = model.graph
    model.ir_version = max(model.ir_version, _IR_VERSION)
    graph.opset_imports.update({"": max(graph.opset_imports[""], _OPSET), DOMAIN: 1})
    dtype = weight_dtype(graph, name)
    stored = (
        add_constant(graph, f"{name}.weight_packed", layer.weight),
        add_constant(graph, f"{name}.weight_block_scales", block_scales),
        add_constant(graph, f"{name}.weight_scale", layer.weight_scale),
    )
    input_scale = add_constant(graph, f"{name}.input_scale", layer.input_scale)
    for node in runs:
        value = _flatten_input(node, layer.weight.shape.numpy()) if flatten else operand(node)
        value = prepare_input(graph, name, node, value, layer)
        rounded = _quantize_dynamically(node, f"{node.name}/input/Q", value, input_scale)
        value = _dequantize(node, f"{node.name}/input", *rounded, input_scale)
        weight = orient_weight(node, _dequantize(node, f"{node.name}/weight", *stored))
        for index, (role, wide) in enumerate({"input": value, "weight": weight}.items()):
            narrow = add_before(node, "Cast", f"{node.name}/{role}/narrow", wide, to=int(dtype))
            node.replace_input_with(index, narrow)


def _flatten_input(node: ir.Node, weight_shape: Sequence[int]) -> ir.Value:
    """Return the layer's input as a matrix, and give its product the input's leading axes back."""
    (outputs, inputs), write = weight_shape, writer(node, f"{node.name}{ROWS}")
    shape = shape_ending(write, operand(node), outputs)
    add_after(node.outputs[0], "Reshape", f"{node.name}{RESTORE}", shape)
    node.outputs[0].shape = None
    return write("Reshape", operand(node), [-1, inputs])


def _quantize_dynamically(
    anchor: ir.Node, name: str, value: ir.Value, scale: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Add TensorRT's operator, and return its FP4 codes and its FP8 block scales."""
    outputs = ir.val(name, _FP4), ir.val(f"{name}/block_scales", _FP8)
    attributes = {"axis": -1, "block_size": NVFP4.block, "scale_type": int(_FP8)}
    anchor.prepend(ir.node(_QUANTIZE, [value, scale], attributes, domain=DOMAIN, outputs=outputs, name=name))
    return outputs


def _dequantize(anchor: ir.Node, name: str, codes: ir.Value, blocks: ir.Value, scale: ir.Value) -> ir.Value:
    """Dequantize twice: the block scales with the tensor's scale, and then the codes with those."""
    scales = add_before(anchor, "DequantizeLinear", f"{name}/scales/DQ", blocks, scale)
    return add_before(
        anchor, "DequantizeLinear", f"{name}/DQ", codes, scales, axis=-1, block_size=NVFP4.block
    )


def lower_nvfp4(graph: ir.Graph) -> None:
    """Replace NVFP4's nodes with operators that ONNX Runtime has. The graph must compute in FP32."""
    for node in list(graph):
        if node.op_type == _QUANTIZE:
            results = _emulated_quantize(node)
        elif node.op_type == "DequantizeLinear" and "block_size" in node.attributes:
            results = [_emulated_dequantize(graph, node)]
        else:
            continue
        ir.convenience.replace_all_uses_with(node.outputs, results)
        graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if value.dtype == _FP4]:
        del graph.initializers[name]


def _in_blocks(node: ir.Node, value: ir.Value) -> ir.Value:
    write = writer(node, f"{node.name}/blocks")
    return write("Reshape", value, shape_ending(write, value, -1, NVFP4.block))


def _emulated_quantize(node: ir.Node) -> list[ir.Value]:
    """Compute the codes, as FP32 values, and the block scales."""
    write, x, scale = writer(node, f"{node.name}/emulated"), operand(node), operand(node, 1)
    blocks = _in_blocks(node, x)
    amax = write("ReduceMax", write("Abs", blocks), [-1], keepdims=0)
    exact = write("Div", amax, write("Mul", scale, float(NVFP4.largest)))
    exact = write("Clip", exact, LEAST_BLOCK_SCALE, float(FP8.largest))
    scales = write("Cast", exact, to=int(_FP8))
    divisors = write("Unsqueeze", write("Mul", write("Cast", scales, to=FP32), scale), [-1])
    steps = write("Clip", write("Div", blocks, divisors), -float(NVFP4.largest), float(NVFP4.largest))
    # Codes lie 0.5 apart below 2, 1 apart below 4, and 2 apart beyond. Round breaks ties towards even.
    spacing = write("Clip", write("Floor", write("Mul", write("Abs", steps), 0.5)), 0.5, 2.0)
    codes = write("Mul", write("Round", write("Div", steps, spacing)), spacing)
    return [write("Reshape", codes, write("Shape", x)), scales]


def _emulated_dequantize(graph: ir.Graph, node: ir.Node) -> ir.Value:
    """Multiply codes by their block scales. A stored weight is first decoded through a lookup table."""
    write, codes = writer(node, f"{node.name}/emulated"), operand(node)
    if (packed := codes.const_value) is not None:  # each byte holds two codes, the first in its low half
        pairs = np.array([(low, high) for high in FP4_CODES for low in FP4_CODES], np.float32)
        name, shape = f"{codes.name}/bytes", ir.Shape([packed.nbytes])
        if isinstance(packed, ir.ExternalTensor):
            location = (packed.location, packed.offset, packed.length, ir.DataType.UINT8)
            raw = add_constant(graph, name, ir.ExternalTensor(*location, shape=shape, name=name))
        else:  # a small weight is stored in the graph itself
            raw = add_constant(graph, name, np.frombuffer(packed.tobytes(), np.uint8))
        decoded = write("Gather", pairs, write("Cast", raw, to=int(ir.DataType.INT32)))
        codes = write("Reshape", decoded, packed.shape.numpy())
    scaled = write("Mul", _in_blocks(node, codes), write("Unsqueeze", operand(node, 1), [-1]))
    return write("Reshape", scaled, write("Shape", codes))
