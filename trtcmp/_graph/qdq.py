"""Putting standard Q/DQ nodes and packed weights into a copy of the reference graph."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtcmp._formats.precisions import FP8, FP16_MAX, PRECISIONS
from trtcmp._graph.editing import (
    add_after,
    add_before,
    add_constant,
    compute_in_fp32,
    dtype_of,
    operand,
    producer,
    writer,
)
from trtcmp._graph.layers import AFTER, SMOOTH, attention_of, weight_dtype
from trtcmp._graph.tokens import scale_tokens

STORED_AS = {name: ir.DataType.from_numpy(np.dtype(each.dtype)) for name, each in PRECISIONS.items()}


@dataclass(frozen=True)
class PackedLayer:
    """Scales are FP32 arrays whose values the graph's dtype holds exactly."""

    weight: ir.TensorProtocol  # in the quantized type, laid out as in PyTorch
    weight_scale: np.ndarray  # one, or one for each output channel
    input_scale: np.ndarray
    smoothing: np.ndarray | None = None  # multiplies each input channel; the weight holds its inverse
    output_scale: np.ndarray | None = None  # to round the product itself, before its bias
    channels_after: bool = False  # whether its scales by channel follow it, and not its DQ
    per_token: bool = False  # whether each token is brought within -1 and 1 before `input_scale`
    row_sums: np.ndarray | None = None  # of the weight, if each token is centred too


def quantize_layer(graph: ir.Graph, name: str, runs: list[ir.Node], layer: PackedLayer) -> None:
    """Quantize the input and the weight of each of one layer's nodes."""
    dtype, stored = weight_dtype(graph, name), layer.weight.dtype
    packed = add_constant(graph, f"{name}.weight_packed", layer.weight)
    for node in runs:
        value = smoothed(graph, name, node, operand(node), layer)
        if layer.per_token:
            value = scale_tokens(graph, name, node, value, layer.row_sums)
        scaling = _scaling(graph, f"{name}.input", layer.input_scale, dtype, stored)
        node.replace_input_with(0, _round_trip(node, f"{node.name}/input", value, scaling))

        weight_scale = layer.weight_scale
        if layer.channels_after and weight_scale.ndim:
            weight_scale = np.array(2 ** np.round(np.log2(np.median(weight_scale))))  # so the rest is exact
            factors = np.minimum(layer.weight_scale / weight_scale, FP16_MAX)  # a row of zeros has scale 1
            _scale_after(graph, name, node, factors.astype(dtype.numpy()))
        if layer.output_scale is not None:
            scaling = _scaling(graph, f"{name}.output", layer.output_scale, dtype, stored)
            rounded = add_after(node.outputs[0], "QuantizeLinear", f"{node.name}{AFTER}Q", *scaling)
            add_after(rounded, "DequantizeLinear", f"{node.name}{AFTER}DQ", *scaling)
            rounded.type = scaling[1].type
        scaling = _scaling(graph, f"{name}.weight", weight_scale, dtype, stored)
        weight = add_before(node, "DequantizeLinear", f"{node.name}/weight/DQ", packed, *scaling, axis=0)
        node.replace_input_with(1, as_oriented(node, weight))


def smoothed(graph: ir.Graph, name: str, node: ir.Node, value: ir.Value, layer: PackedLayer) -> ir.Value:
    """Layers with one input and the same factors share a node, which then fuses into what made that input."""
    if layer.smoothing is None:
        return value
    factors = layer.smoothing.astype(weight_dtype(graph, name).numpy())
    for other in (each for each in value.consumers() if str(each.name).endswith(SMOOTH)):
        if (held := operand(other, 1).const_value) is not None and np.array_equal(held.numpy(), factors):
            return other.outputs[0]
    constant = add_constant(graph, f"{name}.smoothing", factors)
    return add_before(node, "Mul", f"{node.name}{SMOOTH}", value, constant)


def as_oriented(node: ir.Node, weight: ir.Value) -> ir.Value:
    """`weight`, transposed if the node's own is."""
    if (transpose := producer(node, 1)) is None:
        return weight
    return add_before(node, "Transpose", f"{node.name}/weight/T", weight, **transpose.attributes)


def _scale_after(graph: ir.Graph, name: str, conv: ir.Node, factors: np.ndarray) -> None:
    """With a scale for each channel in its DQ, the compiler has a convolution answer in FP32."""
    shape = [-1, *[1] * len(conv.attributes.get_ints("kernel_shape", ()))]
    held = add_constant(graph, f"{name}.channel_factors", factors.reshape(shape))
    scaled = add_after(conv.outputs[0], "Mul", f"{conv.name}{AFTER}factors", held)
    if len(conv.inputs) > 2:
        bias = writer(conv, f"{conv.name}/bias")("Reshape", operand(conv, 2), shape)
        conv.resize_inputs(2)
        result = add_after(scaled, "Add", f"{conv.name}{AFTER}Add", bias)
        for negation in [node for node in result.consumers() if node.op_type == "Neg"]:
            # A norm's statistics, as `norms` writes them. On a result of their own, this one is not stored.
            write = writer(negation, str(negation.name))
            again = write("Sub", write("Mul", write("Neg", conv.outputs[0]), held), bias)
            negation.outputs[0].replace_all_uses_with(again)


def quantize_attention(
    graph: ir.Graph, name: str, runs: list[ir.Node], scales: dict[str, np.ndarray]
) -> None:
    """The pattern that TensorRT fuses: FP8 on all four operands, and products that accumulate in FP32."""
    for last in runs:
        first = attention_of(last).nodes[0]
        dtype = dtype_of(last.outputs[0])  # the exporter leaves its operands untyped
        operands = {"query": (first, 0), "key": (first, 1), "softmax": (last, 0), "value": (last, 1)}
        for role, (node, index) in operands.items():
            scaling = _scaling(graph, f"{name}.{role}", scales[role], dtype, STORED_AS[FP8.name])
            value = _round_trip(node, f"{node.name}/{role}", operand(node, index), scaling)
            node.replace_input_with(index, value)
        for node in (first, last):
            compute_in_fp32(node, 2, dtype)


def _scaling(
    graph: ir.Graph, name: str, scale: np.ndarray, dtype: ir.DataType, stored: ir.DataType
) -> tuple[ir.Value, ir.Value]:
    return (
        add_constant(graph, f"{name}_scale", scale.astype(dtype.numpy())),
        add_constant(graph, f"{name}_zero_point", np.zeros(scale.shape, stored.numpy())),
    )


def _round_trip(anchor: ir.Node, name: str, value: ir.Value, scaling: tuple[ir.Value, ir.Value]) -> ir.Value:
    quantized = add_before(anchor, "QuantizeLinear", f"{name}/Q", value, *scaling)
    quantized.type = scaling[1].type
    return add_before(anchor, "DequantizeLinear", f"{name}/DQ", quantized, *scaling)
