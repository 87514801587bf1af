"""NVFP4 in a graph, in the pattern that ModelOpt's export gives TensorRT.

Each block of 16 input channels has an FP8 scale, which one FP32 scale for the tensor multiplies.
A weight's block scales are stored. An input's are found by TensorRT at each call.
"""

from collections.abc import Sequence

import onnx_ir as ir

from trtcmp._formats.precisions import NVFP4
from trtcmp._graph.collectives import DOMAIN
from trtcmp._graph.editing import add_after, add_before, add_constant, operand, shape_ending, writer
from trtcmp._graph.layers import RESTORE, ROWS, weight_dtype
from trtcmp._graph.qdq import PackedLayer, as_oriented, smoothed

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
