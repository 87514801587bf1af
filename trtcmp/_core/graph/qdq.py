"""Inserting Q/DQ nodes, packed weights and per-token scales into a copy of the reference graph."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtcmp._config.precisions import FP8, FP16_MAX, PRECISIONS, TOKEN_FLOOR
from trtcmp._core.graph.editing import (
    add_after,
    add_before,
    add_constant,
    compute_in_fp32,
    dtype_of,
    literal,
    operand,
    produced_by,
    producer,
    writer,
)
from trtcmp._core.graph.layers import (
    AFTER,
    ATTENTION,
    LAYER,
    SMOOTH,
    TOKENS,
    Shapes,
    attention_of,
    layer_span,
    tagged,
    weight_dtype,
)

_MOVES = ("Transpose", "Reshape", "Cast", "Slice", "Split")

STORED_AS = {name: ir.DataType.from_numpy(np.dtype(each.dtype)) for name, each in PRECISIONS.items()}


def scale_tokens(
    graph: ir.Graph, name: str, node: ir.Node, x: ir.Value, row_sums: np.ndarray | None
) -> ir.Value:
    """Outside Q/DQ, whose scales must be constants: the input is divided, and the product multiplied back.

    With the weight's `row_sums` a token is centred too. Its range includes zero, so that the centre is at
    most one scale away, and no value on the way is larger than the layer's own.
    """
    dtype, write = weight_dtype(graph, name).numpy(), writer(node, f"{node.name}{TOKENS}")

    def number(value: float) -> ir.Value:
        return write("Constant", value=ir.Tensor(np.array(value, dtype)))

    share = 1.0 if row_sums is None else 0.5
    above, below = (
        write("Max", write("Mul", write(op, x, [-1]), number(sign * share)), number(TOKEN_FLOOR))
        for op, sign in (("ReduceMax", 1), ("ReduceMin", -1))
    )
    scale = write("Max" if row_sums is None else "Add", above, below)
    x, result = write("Div", x, scale), node.outputs[0]
    if row_sums is not None:
        centre = write("Div", write("Sub", above, below), scale)
        sums = write("Mul", centre, add_constant(graph, f"{name}.row_sums", row_sums.astype(dtype)))
        x, result = write("Sub", x, centre), add_after(result, "Add", f"{node.name}{AFTER}centre", sums)
    result = add_after(result, "Mul", f"{node.name}{AFTER}Mul", scale)
    if len(node.inputs) > 2:  # a Gemm's bias
        add_after(result, "Add", f"{node.name}{AFTER}Add", operand(node, 2))
        node.resize_inputs(2)
    return x


def comes_from_attention(value: ir.Value, through: Container[str] = ()) -> bool:
    """With a static scale, the fused attention would write it in 8 bits itself."""
    if (node := value.producer()) is None or ATTENTION in node.metadata_props:
        return node is not None
    if node.op_type in through:
        return any(comes_from_attention(each, through) for each in filter(None, node.inputs))
    return node.op_type in _MOVES and comes_from_attention(operand(node), through)


def unsqueeze_modulations_first(graph: ir.Graph, shapes: Shapes) -> None:
    """A vector for each sample gets its axis of tokens before it is cut into shift, scale and gate.

    The compiler ends a kernel at an Unsqueeze, which would part a norm from the range of its result.
    """
    runs = tagged(graph, LAYER).items()
    vectors = {layer_span(node).output for name, nodes in runs if len(shapes[name]) == 2 for node in nodes}
    for node in [node for node in graph if node.op_type == "Unsqueeze" and literal(node.inputs[1]) == [1]]:
        cuts: list[ir.Node] = []
        value = operand(node)
        while (cut := produced_by(value, "Slice")) and [*map(literal, cut.inputs[3:])] in ([[1]], [[-1]]):
            cuts, value = [cut, *cuts], operand(cut)
        if cuts and value in vectors:
            write = writer(node, str(node.name))
            value = write("Unsqueeze", value, [1])
            for cut in cuts:
                value = write("Slice", value, *cut.inputs[1:3], [2])
            value.type = node.outputs[0].type
            node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)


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
