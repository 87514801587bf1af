"""Inserting INT8 and FP8 Q/DQ nodes, packed weights and per-token scales into a reference graph."""

from collections.abc import Mapping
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
    CENTRE,
    LAYER,
    SMOOTH,
    TOKENS,
    Shapes,
    attention_of,
    layer_span,
    tagged,
    weight_dtype,
)

STORED_AS = {name: ir.DataType.from_numpy(np.dtype(number.dtype)) for name, number in PRECISIONS.items()}


@dataclass(frozen=True)
class PackedLayer:
    """A layer's quantized weight and its scales, as FP32 arrays that the graph's dtype holds exactly."""

    weight: ir.TensorProtocol  # in the quantized type, laid out as in PyTorch
    weight_scale: np.ndarray  # a scalar, or one for each output channel
    input_scale: np.ndarray
    smoothing: np.ndarray | None = None  # multiplies each input channel; the weight is divided by it
    centre: np.ndarray | None = None  # is subtracted from each input channel; the bias makes up for it
    output_scale: np.ndarray | None = None  # if the product is quantized too, before its bias
    channels_after: bool = False  # apply per-channel weight scales to the product, and not in the weight's DQ
    per_token: bool = False  # scale each token into [-1, 1] before `input_scale` applies
    row_sums: np.ndarray | None = None  # of the weight, if each token is centred too


def quantize_layer(graph: ir.Graph, name: str, runs: list[ir.Node], layer: PackedLayer) -> None:
    """Quantize the input and the weight in each run of a layer."""
    dtype, stored = weight_dtype(graph, name), layer.weight.dtype
    packed = add_constant(graph, f"{name}.weight_packed", layer.weight)
    for node in runs:
        value = prepare_input(graph, name, node, operand(node), layer)
        if layer.per_token:
            value = _scale_tokens(graph, name, node, value, layer.row_sums)
        scaling = _add_scaling(graph, f"{name}.input", layer.input_scale, dtype, stored)
        node.replace_input_with(0, _add_qdq(node, f"{node.name}/input", value, scaling))

        weight_scale = layer.weight_scale
        if layer.channels_after and weight_scale.ndim:
            # The DQ takes a power of two, so that the factors which remain are exact.
            weight_scale = np.array(2 ** np.round(np.log2(np.median(weight_scale))))
            factors = np.minimum(layer.weight_scale / weight_scale, FP16_MAX)  # a row of zeros has scale 1
            _scale_channels_after(graph, name, node, factors.astype(dtype.numpy()))
        if layer.output_scale is not None:
            scaling = _add_scaling(graph, f"{name}.output", layer.output_scale, dtype, stored)
            codes = add_after(node.outputs[0], "QuantizeLinear", f"{node.name}{AFTER}Q", *scaling)
            add_after(codes, "DequantizeLinear", f"{node.name}{AFTER}DQ", *scaling)
            codes.type = scaling[1].type
        scaling = _add_scaling(graph, f"{name}.weight", weight_scale, dtype, stored)
        weight = add_before(node, "DequantizeLinear", f"{node.name}/weight/DQ", packed, *scaling, axis=0)
        node.replace_input_with(1, orient_weight(node, weight))


def quantize_attention(
    graph: ir.Graph, name: str, runs: list[ir.Node], scales: Mapping[str, np.ndarray]
) -> None:
    """Quantize an attention as TensorRT fuses it: all four operands in FP8, and both products in FP32."""
    for last in runs:
        first = attention_of(last).nodes[0]
        dtype = dtype_of(last.outputs[0])  # the exporter leaves the operands untyped
        operands = {"query": (first, 0), "key": (first, 1), "softmax": (last, 0), "value": (last, 1)}
        for role, (node, index) in operands.items():
            scaling = _add_scaling(graph, f"{name}.{role}", scales[role], dtype, STORED_AS[FP8.name])
            value = _add_qdq(node, f"{node.name}/{role}", operand(node, index), scaling)
            node.replace_input_with(index, value)
        for node in (first, last):
            compute_in_fp32(node, 2, dtype)


def prepare_input(graph: ir.Graph, name: str, node: ir.Node, value: ir.Value, layer: PackedLayer) -> ir.Value:
    """Subtract a layer's centre from its input, and multiply by its smoothing factors, if it has either.

    Layers with the same input and constants share one node, which then fuses into the input's producer.
    """

    def apply(op: str, suffix: str, field: str, x: ir.Value, by_channel: np.ndarray | None) -> ir.Value:
        if by_channel is None:
            return x
        array = by_channel.astype(weight_dtype(graph, name).numpy())
        for user in (user for user in x.consumers() if str(user.name).endswith(suffix)):
            if (stored := operand(user, 1).const_value) is not None and np.array_equal(stored.numpy(), array):
                return user.outputs[0]
        return add_before(node, op, f"{node.name}{suffix}", x, add_constant(graph, f"{name}.{field}", array))

    centred = apply("Sub", CENTRE, "centre", value, layer.centre)
    return apply("Mul", SMOOTH, "smoothing", centred, layer.smoothing)


def orient_weight(node: ir.Node, weight: ir.Value) -> ir.Value:
    """Transpose a replacement weight if the node reads its present weight through a Transpose."""
    if (transpose := producer(node, 1)) is None:
        return weight
    return add_before(node, "Transpose", f"{node.name}/weight/T", weight, **transpose.attributes)


def unsqueeze_modulations_first(graph: ir.Graph, shapes: Shapes) -> None:
    """Give each modulation vector its token axis before it is sliced into shift, scale and gate, not after.

    TensorRT ends a kernel at an Unsqueeze, which would separate a norm from the per-token scales of its
    output.
    """
    layers = tagged(graph, LAYER).items()
    vectors = {layer_span(node).output for name, runs in layers if len(shapes[name]) == 2 for node in runs}
    for node in [node for node in graph if node.op_type == "Unsqueeze" and literal(node.inputs[1]) == [1]]:
        slices: list[ir.Node] = []
        value = operand(node)
        while (cut := produced_by(value, "Slice")) and [*map(literal, cut.inputs[3:])] in ([[1]], [[-1]]):
            slices, value = [cut, *slices], operand(cut)
        if slices and value in vectors:
            write = writer(node, str(node.name))
            value = write("Unsqueeze", value, [1])
            for cut in slices:
                value = write("Slice", value, *cut.inputs[1:3], [2])
            value.type = node.outputs[0].type
            node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)


def _scale_tokens(
    graph: ir.Graph, name: str, node: ir.Node, x: ir.Value, row_sums: np.ndarray | None
) -> ir.Value:
    """Divide each token by its own scale, multiply the product back, and return the scaled input.

    This happens outside Q/DQ, whose scales must be constants. With the weight's `row_sums`, each token is
    centred too. Its bounds always include zero, so that the centre is at most one scale away, and no
    intermediate value is larger than the layer's own.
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
    if len(node.inputs) > 2:  # a Gemm's bias must follow the scale
        add_after(result, "Add", f"{node.name}{AFTER}Add", operand(node, 2))
        node.resize_inputs(2)
    return x


def _scale_channels_after(graph: ir.Graph, name: str, node: ir.Node, factors: np.ndarray) -> None:
    """Multiply a layer's output by a factor for each channel, and add its bias after that.

    If a convolution's DQ has a scale for each channel, TensorRT writes its output in FP32.
    """
    shape = [-1, *[1] * len(node.attributes.get_ints("kernel_shape", ()))]
    constant = add_constant(graph, f"{name}.channel_factors", factors.reshape(shape))
    scaled = add_after(node.outputs[0], "Mul", f"{node.name}{AFTER}factors", constant)
    if len(node.inputs) > 2:
        bias = writer(node, f"{node.name}/bias")("Reshape", operand(node, 2), shape)
        node.resize_inputs(2)
        result = add_after(scaled, "Add", f"{node.name}{AFTER}Add", bias)
        # A Neg starts the statistics of a GroupNorm that `tidy` expanded. If they scale the product for
        # themselves, `result` need not be stored.
        for negation in [user for user in result.consumers() if user.op_type == "Neg"]:
            write = writer(negation, str(negation.name))
            recomputed = write("Sub", write("Mul", write("Neg", node.outputs[0]), constant), bias)
            negation.outputs[0].replace_all_uses_with(recomputed)


def _add_scaling(
    graph: ir.Graph, name: str, scale: np.ndarray, dtype: ir.DataType, stored: ir.DataType
) -> tuple[ir.Value, ir.Value]:
    """Add the scale and the zero point that a Q or DQ node takes."""
    return (
        add_constant(graph, f"{name}_scale", scale.astype(dtype.numpy())),
        add_constant(graph, f"{name}_zero_point", np.zeros(scale.shape, stored.numpy())),
    )


def _add_qdq(anchor: ir.Node, name: str, value: ir.Value, scaling: tuple[ir.Value, ir.Value]) -> ir.Value:
    codes = add_before(anchor, "QuantizeLinear", f"{name}/Q", value, *scaling)
    codes.type = scaling[1].type
    return add_before(anchor, "DequantizeLinear", f"{name}/DQ", codes, *scaling)
