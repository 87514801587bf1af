"""A scale for each token of a Linear layer's input, found as the graph runs."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from trtcmp._formats.precisions import TOKEN_FLOOR
from trtcmp._graph.editing import add_after, add_constant, literal, operand, produced_by, writer
from trtcmp._graph.layers import AFTER, ATTENTION, LAYER, TOKENS, Shapes, layer_span, tagged, weight_dtype

_MOVES = ("Transpose", "Reshape", "Cast", "Slice", "Split")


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
