"""A graph whose layers take their weights as inputs, so that one plan can run any adapter.

The stored graph keeps its weights, and both runtimes apply `lift` to it. The compiler arranges a constant
as its kernel wants it, but would rearrange an input in every call. So the inputs come arranged: the
products of one tensor are stacked, a product is of two matrices, and a filter has its channels last.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcmp._bundle.manifest import WeightInput
from trtcmp._core.graph.attention_layout import flatten_norms, join_heads, stacks_in_place
from trtcmp._core.graph.editing import (
    add_before,
    add_constant,
    dtype_of,
    operand,
    produced_by,
    shape_ending,
    writer,
)
from trtcmp._core.graph.layers import ATTENTION, LAYER, bare_projections, layer_span, tagged

WEIGHT, PACKED = "weight", "weight_packed"
FACTORS, ROW_SUMS = "channel_factors", "row_sums"  # which follow from a quantized weight

_CHANNELS = 16  # with a multiple of these, TensorRT's channels-last formats have no padding
_FILTER_LAYOUTS: dict[float, Any] = {1: "HWC16", 2: "HWC8", 4: "LINEAR"}  # by the bytes of a value
_MOST_STACKED = 1 << 30  # values, since many kernels count them in 32 bits


def weight_inputs(graph: ir.Graph) -> tuple[WeightInput, ...]:
    """For each Linear layer, and each 2-D convolution whose filter needs no padding."""
    groups: dict[Hashable, list[ir.Value]] = defaultdict(list)
    beside: list[ir.Value] = []
    # A fused attention reads a whole product where it lies, but would have some columns of one copied twice.
    bare = {node for runs in tagged(graph, ATTENTION).values() for node in bare_projections(runs[0])}
    for name, (node, *others) in (layers := tagged(graph, LAYER)).items():
        weight = graph.initializers.get(f"{name}.{PACKED}") or graph.initializers[f"{name}.{WEIGHT}"]
        shape = _shape(weight)
        if node.op_type == "Conv" and (len(shape) != 4 or shape[1] % _CHANNELS):
            continue
        key: Hashable = weight.dtype, _recipe(operand(node), _uncast(*layer_span(node).inputs))
        if stacks_in_place(node):  # with a scale for each weight, that product would run in 16 bits
            scale = graph.initializers.get(f"{name}.weight_scale")
            key = key, shape, scale and _array(scale).tobytes()
        elif others or node in bare or node.op_type == "Conv":
            key = name
        groups[key].append(weight)
        beside += filter(None, (graph.initializers.get(f"{name}.{end}") for end in (FACTORS, ROW_SUMS)))
    stacks = [stack for group in groups.values() for stack in _stacks(group)]
    # Reshaping the last product into the graph's output would be a kernel, so that one stays as it is.
    last = [f"{name}.{WEIGHT}" for name, runs in list(layers.items())[-1:] if runs[0].op_type == "MatMul"]
    return tuple(_described(stack, last) for stack in (*stacks, *([each] for each in beside)))


def lift(model: ir.Model, weights: Sequence[WeightInput]) -> None:
    graph, layers = model.graph, tagged(model.graph, LAYER)
    in_place = {node for stack in _stacked(graph, weights) for node in stack if stacks_in_place(node)}
    flatten_norms(in_place)
    join_heads(graph, in_place)
    for spec in weights:
        parts = [graph.initializers[part] for part in spec.parts]
        given = ir.val(spec.name, dtype_of(parts[0]), spec.shape)
        graph.inputs.append(given)
        names, _, ends = zip(*(part.rpartition(".") for part in spec.parts), strict=True)
        if spec.transposed:
            for node in layers[names[0]]:
                node.replace_input_with(1, given)
        elif len(spec.shape) != 2 or ends[0] not in (WEIGHT, PACKED):
            parts[0].replace_all_uses_with(given)
        else:
            for nodes in zip(*(layers[name] for name in names), strict=True):
                _multiply(graph, nodes, given, list(spec.parts.values()), nodes[0] in in_place)
    if weights:
        RemoveUnusedNodesPass()(model)


def stacked_nodes(graph: ir.Graph, weights: Sequence[WeightInput]) -> dict[str, list[str]]:
    """For each node that computes several products once it is lifted, the nodes that do so now."""
    return {str(nodes[0].name): [str(node.name) for node in nodes] for nodes in _stacked(graph, weights)}


def _stacked(graph: ir.Graph, weights: Sequence[WeightInput]) -> list[list[ir.Node]]:
    layers = tagged(graph, LAYER)
    return [
        [layers[part.rpartition(".")[0]][0] for part in each.parts] for each in weights if len(each.parts) > 1
    ]


def _multiply(
    graph: ir.Graph, nodes: Sequence[ir.Node], weight: ir.Value, rows: list[int], in_place: bool
) -> None:
    """One product in place of these layers' own."""
    first, x = nodes[0], operand(nodes[0])
    name, write = str(first.name), writer(first, f"{first.name}/lifted")
    layers, results = [node.metadata_props[LAYER] for node in nodes], [node.outputs[0] for node in nodes]
    biases = [graph.initializers.get(f"{layer}.bias") for layer in layers]
    operands, ratios = [write("Flatten", x, axis=-1), weight], np.ones(len(rows))
    if f"{layers[0]}.{PACKED}" in graph.initializers:
        scaling, ratios = _scaling(graph, layers, weight)
        operands[1] = write("DequantizeLinear", weight, *scaling, axis=0)
    elif all(biases):  # which fuse into a 16-bit product only if no Reshape comes between
        operands.append(write("Concat", *biases, axis=0))
        results = [layer_span(node).output for node in nodes]
    first.name = f"{name}/replaced"
    if in_place:
        shape = shape_ending(write, x, rows[0])
        weights = write("Transpose", write("Reshape", operands[1], [len(rows), rows[0], -1]), perm=[0, 2, 1])
        whole = add_before(first, "MatMul", name, operands[0], weights)
        owns = [
            write("Reshape", write("Slice", whole, [at], [at + 1], [0]), shape) for at in range(len(rows))
        ]
    else:
        product = add_before(first, "Gemm", name, *operands, transB=1)
        whole = write("Reshape", product, shape_ending(write, x, sum(rows)))
        if (ratios != 1).any():
            whole = write("Mul", whole, add_constant(graph, f"{weight.name}.ratios", ratios.repeat(rows)))
        cuts = pairwise(accumulate(rows, initial=0))
        owns = [write("Slice", whole, [start], [end], [-1]) for start, end in cuts] if rows[1:] else [whole]
    for node, old, own in zip(nodes, results, owns, strict=True):
        if len(node.inputs) > len(operands):  # a Gemm's bias
            own = write("Add", own, operand(node, 2))
        own.type, own.shape = old.type, old.shape
        old.replace_all_uses_with(own, replace_graph_outputs=True)
        own.name, old.name = old.name, f"{old.name}/replaced"


def _scaling(graph: ir.Graph, layers: list[str], weight: ir.Value) -> tuple[list[ir.Value], np.ndarray]:
    """The stack's one scale and zero point, and the ratio of each layer's own scale to that one.

    Classic TensorRT dequantizes by channel only what is a constant, so the ratios must follow the product.
    With the least of the scales, that product is no larger than its result, and cannot overflow first.
    """
    scales = np.stack([_array(graph.initializers[f"{layer}.weight_scale"]) for layer in layers])
    both = {"scale": np.asarray(scales.min()), "zero_point": np.zeros((), dtype_of(weight).numpy())}
    constants = [add_constant(graph, f"{weight.name}.{name}", array) for name, array in both.items()]
    return constants, scales / scales.min()


def _recipe(value: ir.Value | None, source: ir.Value) -> Hashable:
    """The same for two values that are made from one `source` in the same way."""
    if value is None or (value := _uncast(value)) is source:
        return value
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return constant.dtype, constant.tobytes()
    node = value.producer()
    return value if node is None else (node.op_type, *(_recipe(each, source) for each in node.inputs))


def _uncast(value: ir.Value) -> ir.Value:
    """Before a Cast that changes nothing."""
    cast = produced_by(value, "Cast")
    return operand(cast) if cast and operand(cast).dtype == cast.attributes["to"].value else value


def _stacks(group: list[ir.Value]) -> Iterator[list[ir.Value]]:
    stack: list[ir.Value] = []
    for weight in group:
        if stack and sum(prod(_shape(each)) for each in (*stack, weight)) > _MOST_STACKED:
            yield stack
            stack = []
        stack.append(weight)
    yield stack


def _described(stack: list[ir.Value], last: list[str]) -> WeightInput:
    rows, (_, *rest) = {str(each.name): _shape(each)[0] for each in stack}, _shape(stack[0])
    dtype, shape, transposed = dtype_of(stack[0]), (sum(rows.values()), *rest), list(rows) == last
    return WeightInput(
        name=f"{stack[0].name}{WeightInput.ENDING}",
        dtype=dtype.numpy().name,
        shape=shape[::-1] if transposed else shape,
        parts=rows,
        layout=_FILTER_LAYOUTS[dtype.itemsize] if len(rest) == 3 else "LINEAR",
        transposed=transposed,
    )


def _shape(initializer: ir.Value) -> tuple[int, ...]:
    assert initializer.const_value is not None
    return tuple(initializer.const_value.shape.numpy())


def _array(initializer: ir.Value) -> np.ndarray:
    assert initializer.const_value is not None
    return initializer.const_value.numpy()
