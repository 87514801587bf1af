"""Turning a graph's weights into inputs, so that one plan can run any LoRA adapter.

The stored graph keeps its weights, and both runtimes apply `lift` to it. TensorRT lays out a constant weight
as its kernel needs it, but would rearrange an input at every call. So the inputs arrive already arranged:
the weights that multiply one tensor are stacked, each product is of two matrices, and a convolution's filter
has its channels last.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcmp._bundle.signature import WeightInput
from trtcmp._core.graph.attention_layout import flatten_norms, join_heads, stacks_in_place
from trtcmp._core.graph.editing import (
    add_before,
    add_constant,
    dtype_of,
    operand,
    produced_by,
    shape_ending,
    tensor_of,
    writer,
)
from trtcmp._core.graph.layers import LAYER, all_direct_projections, layer_span, tagged

# The endings of a layer's initializers. The last two are derived from a quantized weight.
WEIGHT, PACKED = "weight", "weight_packed"
FACTORS, ROW_SUMS = "channel_factors", "row_sums"

_CHANNEL_MULTIPLE = 16  # with a multiple of this many channels, the channels-last formats have no padding
_FILTER_LAYOUTS: dict[float, Literal["LINEAR", "HWC8", "HWC16"]] = {1: "HWC16", 2: "HWC8", 4: "LINEAR"}
_MAX_STACKED_VALUES = 1 << 30  # because many kernels index them in 32 bits


def weight_inputs(graph: ir.Graph) -> tuple[WeightInput, ...]:
    """Plan the inputs for each Linear layer, and for each 2-D convolution whose filter needs no padding."""
    groups: dict[Hashable, list[ir.Value]] = defaultdict(list)  # weights with the same key are stacked
    derived: list[ir.Value] = []
    layers, into_attention = tagged(graph, LAYER), all_direct_projections(graph)
    for name, (node, *later_runs) in layers.items():
        weight = graph.initializers.get(f"{name}.{PACKED}") or graph.initializers[f"{name}.{WEIGHT}"]
        shape = tensor_of(weight).shape.numpy()
        if node.op_type == "Conv" and (len(shape) != 4 or shape[1] % _CHANNEL_MULTIPLE):
            continue
        key: Hashable = weight.dtype, _derivation(operand(node), _skip_idle_cast(*layer_span(node).inputs))
        if stacks_in_place(node):
            # These must share their scale. With one for each weight, the product would run in 16 bits.
            scale = graph.initializers.get(f"{name}.weight_scale")
            key = key, shape, scale and tensor_of(scale).numpy().tobytes()
        elif later_runs or node in into_attention or node.op_type == "Conv":
            # A fused attention reads an entire product in place, but some columns of one are copied twice.
            key = name
        groups[key].append(weight)
        derived += filter(None, (graph.initializers.get(f"{name}.{end}") for end in (FACTORS, ROW_SUMS)))
    stacks = [stack for group in groups.values() for stack in _limit_size(group)]
    # The last layer stays a MatMul, because reshaping its product into the graph's output would be a kernel.
    last = [f"{name}.{WEIGHT}" for name, runs in list(layers.items())[-1:] if runs[0].op_type == "MatMul"]
    return tuple(_describe(stack, last) for stack in (*stacks, *([value] for value in derived)))


def _derivation(value: ir.Value | None, source: ir.Value) -> Hashable:
    """Return a key that is equal for two values if they are computed from `source` in the same way."""
    if value is None or (value := _skip_idle_cast(value)) is source:
        return value
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return constant.dtype, constant.tobytes()
    node = value.producer()
    return value if node is None else (node.op_type, *(_derivation(v, source) for v in node.inputs))


def _skip_idle_cast(value: ir.Value) -> ir.Value:
    """Step back over a Cast to the type that its input already has."""
    cast = produced_by(value, "Cast")
    return operand(cast) if cast and operand(cast).dtype == cast.attributes["to"].value else value


def _limit_size(group: list[ir.Value]) -> Iterator[list[ir.Value]]:
    """Split a group of weights into stacks that stay within the size limit."""
    stack: list[ir.Value] = []
    for weight in group:
        if stack and sum(tensor_of(value).size for value in (*stack, weight)) > _MAX_STACKED_VALUES:
            yield stack
            stack = []
        stack.append(weight)
    yield stack


def _describe(stack: list[ir.Value], last_weight: list[str]) -> WeightInput:
    """Describe the input that replaces a stack. It is transposed if it is the last layer's weight alone."""
    rows = {str(weight.name): tensor_of(weight).shape.numpy()[0] for weight in stack}
    shape = (sum(rows.values()), *tensor_of(stack[0]).shape.numpy()[1:])
    dtype, transposed = dtype_of(stack[0]), list(rows) == last_weight
    return WeightInput(
        name=f"{stack[0].name}{WeightInput.ENDING}",
        dtype=dtype.numpy().name,
        shape=shape[::-1] if transposed else shape,
        parts=rows,
        layout=_FILTER_LAYOUTS[dtype.itemsize] if len(shape) == 4 else "LINEAR",
        transposed=transposed,
    )


def lift(model: ir.Model, weights: Sequence[WeightInput]) -> None:
    """Rewrite the model in place, so that it reads these weights from inputs."""
    graph, layers = model.graph, tagged(model.graph, LAYER)
    in_place = {node for stack in _stacked_layers(graph, weights) for node in stack if stacks_in_place(node)}
    flatten_norms(in_place)
    join_heads(graph, in_place)
    for spec in weights:
        initializer = graph.initializers[next(iter(spec.parts))]
        weight = ir.val(spec.name, dtype_of(initializer), spec.shape)
        graph.inputs.append(weight)
        names, _, endings = zip(*(name.rpartition(".") for name in spec.parts), strict=True)
        if spec.transposed:
            for node in layers[names[0]]:
                node.replace_input_with(1, weight)
        elif len(spec.shape) != 2 or endings[0] not in (WEIGHT, PACKED):
            initializer.replace_all_uses_with(weight)
        else:
            for nodes in zip(*(layers[name] for name in names), strict=True):
                _merge_products(graph, nodes, weight, list(spec.parts.values()), nodes[0] in in_place)
    if weights:
        RemoveUnusedNodesPass()(model)


def stacked_nodes(graph: ir.Graph, weights: Sequence[WeightInput]) -> dict[str, list[str]]:
    """Map the name of each product that `lift` will merge to the names of the nodes that it replaces."""
    stacks = _stacked_layers(graph, weights)
    return {str(nodes[0].name): [str(node.name) for node in nodes] for nodes in stacks}


def _stacked_layers(graph: ir.Graph, weights: Sequence[WeightInput]) -> list[list[ir.Node]]:
    layers = tagged(graph, LAYER)
    return [
        [layers[name.rpartition(".")[0]][0] for name in spec.parts] for spec in weights if len(spec.parts) > 1
    ]


def _merge_products(
    graph: ir.Graph, nodes: Sequence[ir.Node], weight: ir.Value, rows: list[int], in_place: bool
) -> None:
    """Replace these layers with one product by the stacked `weight`, of which each has some `rows`.

    With `in_place`, the layers' outputs lie along a new first axis, where an attention reads them uncopied.
    """
    first, x = nodes[0], operand(nodes[0])
    name, write = str(first.name), writer(first, f"{first.name}/lifted")
    layers, old_outputs = [node.metadata_props[LAYER] for node in nodes], [node.outputs[0] for node in nodes]
    biases = [graph.initializers.get(f"{layer}.bias") for layer in layers]
    operands, ratios = [write("Flatten", x, axis=-1), weight], np.ones(len(rows))
    if f"{layers[0]}.{PACKED}" in graph.initializers:
        scaling, ratios = _common_scaling(graph, layers, weight)
        operands[1] = write("DequantizeLinear", weight, *scaling, axis=0)
    elif all(biases):  # they fuse into a 16-bit product only if no Reshape comes between
        operands.append(write("Concat", *biases, axis=0))
        old_outputs = [layer_span(node).output for node in nodes]
    first.name = f"{name}/replaced"
    if in_place:
        shape = shape_ending(write, x, rows[0])
        weights = write("Transpose", write("Reshape", operands[1], [len(rows), rows[0], -1]), perm=[0, 2, 1])
        merged = add_before(first, "MatMul", name, operands[0], weights)
        outputs = [
            write("Reshape", write("Slice", merged, [i], [i + 1], [0]), shape) for i in range(len(rows))
        ]
    else:
        product = add_before(first, "Gemm", name, *operands, transB=1)
        merged = write("Reshape", product, shape_ending(write, x, sum(rows)))
        if (ratios != 1).any():
            merged = write("Mul", merged, add_constant(graph, f"{weight.name}.ratios", ratios.repeat(rows)))
        bounds = pairwise(accumulate(rows, initial=0))
        outputs = [write("Slice", merged, [a], [b], [-1]) for a, b in bounds] if len(rows) > 1 else [merged]
    for node, old, new in zip(nodes, old_outputs, outputs, strict=True):
        if len(node.inputs) > len(operands):  # a Gemm's bias
            new = write("Add", new, operand(node, 2))
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, old.name = old.name, f"{old.name}/replaced"


def _common_scaling(
    graph: ir.Graph, layers: list[str], weight: ir.Value
) -> tuple[list[ir.Value], np.ndarray]:
    """Add one scale and zero point for a stack. Return them, and each layer's scale as a ratio to that one.

    Classic TensorRT dequantizes by channel only what is a constant, so the ratios must follow the product.
    With the smallest of the scales, that product is no larger than its result, and cannot overflow first.
    """
    scales = np.stack([tensor_of(graph.initializers[f"{layer}.weight_scale"]).numpy() for layer in layers])
    scale = add_constant(graph, f"{weight.name}.scale", np.asarray(scales.min()))
    zero_point = add_constant(graph, f"{weight.name}.zero_point", np.zeros((), dtype_of(weight).numpy()))
    return [scale, zero_point], scales / scales.min()
