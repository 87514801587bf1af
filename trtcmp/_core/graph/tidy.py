"""Rewriting a traced graph into one that TensorRT accepts and fuses well, and whose layers have names.

Several of the rewrites are of norms. TensorRT ends a kernel after a reduction unless the layout stays the
same, and stores whatever tensor both kernels read. So a norm's statistics get a Cast of their own, and the
tensor that is stored is the 16-bit input, not its FP32 copy.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import (
    CommonSubexpressionEliminationPass,
    RemoveUnusedNodesPass,
    ShapeInferencePass,
)

from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.graph.attention_layout import put_tokens_first, tag_projections
from trtcmp._core.graph.editing import (
    DTYPES,
    FP32,
    compute_in_fp32,
    dtype_of,
    literal,
    operand,
    produced_by,
    readers,
    retype,
    sole_reader,
    writer,
)
from trtcmp._core.graph.layers import ATTENTION, COMPUTE_OPS, LAYER, Shapes

MARK_DOMAIN = "trtcmp"  # of the Mark nodes, which carry a module's name through the exporter
_IR_VERSION = 10  # the first with metadata on nodes and values


def tidy(
    model: ir.Model,
    signature: Signature,
    weights: Mapping[str, ir.TensorProtocol],
    layers: Iterable[str],
    shapes: Shapes,
) -> None:
    """Rewrite a traced model in place. Its inputs that are named in `weights` become initializers."""
    graph = model.graph
    model.ir_version = max(model.ir_version, _IR_VERSION)
    traced = {str(value.name): value for value in graph.inputs}
    graph.inputs.clear()
    # The exporter drops the inputs that nothing reads, but the pipeline still passes them.
    graph.inputs.extend(traced.get(spec.name) or ir.Value(name=spec.name) for spec in signature.inputs)
    for name, value in traced.items():
        if name in weights:
            value.const_value = weights[name]
            graph.register_initializer(value)
    _turn_marks_into_tags(graph)
    model.opset_imports.pop(MARK_DOMAIN, None)
    retype(graph, (ir.DataType.DOUBLE,), ir.DataType.FLOAT)  # TensorRT has no FP64
    RemoveUnusedNodesPass()(model)
    CommonSubexpressionEliminationPass()(model)  # repeated constants and sizes are most of a trace
    # The exporter records no types between the inputs and the outputs, and later edits need them.
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    _tag_layers(graph, layers)
    for node in list(graph):
        if node.op_type == "Resize" and operand(node).dtype == ir.DataType.BFLOAT16:
            compute_in_fp32(node, 1, ir.DataType.BFLOAT16)  # TensorRT has no BF16 Resize
    _separate_rms_statistics(graph)
    inputs = zip(graph.inputs, signature.inputs, strict=True)
    tag_projections(graph, shapes, (value for value, spec in inputs if _declared_shape(spec).is_dynamic()))
    put_tokens_first(graph, shapes)
    # In a batch of one, the shift is a bias and costs nothing.
    if any(len(shape) == 4 and shape[0] > 1 for shape in shapes.values()):
        _expand_shifted_group_norms(graph)
    RemoveUnusedNodesPass()(model)
    declare_signature(graph, signature)


def declare_signature(graph: ir.Graph, signature: Signature) -> None:
    """Give the graph's inputs and outputs their types and shapes, and take the shapes off the rest."""
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # traced sizes would bind the graph to them
    for values, specs in ((graph.inputs, signature.inputs), (graph.outputs, signature.outputs)):
        for value, spec in zip(values, specs, strict=True):
            value.type, value.shape = ir.TensorType(DTYPES[spec.dtype]), _declared_shape(spec)


def _turn_marks_into_tags(graph: ir.Graph) -> None:
    """Remove the Mark nodes, and keep the module name of each as metadata."""
    for node in [node for node in graph if node.domain == MARK_DOMAIN]:
        value, marked = operand(node), node.outputs[0]
        tag, name = node.attributes["tag"].as_string(), node.attributes["module"].as_string()
        owner = value.producer() if tag == ATTENTION else value
        assert owner is not None
        owner.metadata_props.setdefault(tag, name)
        value.type = value.type or marked.type
        if marked.is_graph_output():
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()
        else:
            marked.replace_all_uses_with(value)
            graph.remove(node, safe=True)


def _tag_layers(graph: ir.Graph, layers: Iterable[str]) -> None:
    """Tag each Conv, MatMul and Gemm that takes a layer's weight, transposed or not, as its second input."""
    for layer in layers:
        if (weight := graph.initializers.get(f"{layer}.weight")) is None:
            continue
        views = [weight, *(user.outputs[0] for user in weight.consumers() if user.op_type == "Transpose")]
        for node, index in (use for view in views for use in view.uses()):
            if node.op_type in COMPUTE_OPS and index == 1:
                node.metadata_props[LAYER] = layer


def _declared_shape(spec: TensorSpec) -> ir.Shape:
    """Return the shape of an input or output, with a symbol for each axis whose size varies."""
    bounds = enumerate(spec.limits)
    return ir.Shape([least if least == most else f"{spec.name}.{axis}" for axis, (least, most) in bounds])


def _separate_rms_statistics(graph: ir.Graph) -> None:
    """Make each RMSNorm square a Cast of its own. An Abs keeps TensorRT from merging the two Casts again."""
    for square in [node for node in graph if _sums_squares(node)]:
        cast = produced_by(operand(square), "Cast")
        if cast and operand(cast).dtype != ir.DataType.FLOAT:
            write = writer(square, str(square.name))
            magnitude = write("Cast", write("Abs", operand(cast)), **cast.attributes)
            for index, value in enumerate(square.inputs):
                if value is cast.outputs[0]:
                    square.replace_input_with(index, magnitude)


def _sums_squares(node: ir.Node) -> bool:
    """Return whether the node squares its input for a reduction, which may be its own."""
    by_power = node.op_type == "Pow" and literal(node.inputs[1]) == 2
    by_product = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    averaged = (by_power or by_product) and sole_reader(node.outputs[0], "ReduceMean")
    return bool(averaged) or node.op_type == "ReduceL2"


@dataclass(frozen=True)
class _GroupNorm:
    """A GroupNorm of an image, which is exported as Reshape, InstanceNormalization, Reshape, Mul and Add."""

    input: ir.Value
    groups: int
    epsilon: float
    weight: ir.Value
    bias: ir.Value
    last: ir.Node


def _expand_shifted_group_norms(graph: ir.Graph) -> None:
    """Expand each GroupNorm that follows a shift by sample and channel, such as a time embedding.

    The shift then fuses into the norm. Otherwise it would be a separate pass over the image.
    """
    for norm in list(filter(None, map(_match_group_norm, graph))):
        add = produced_by(norm.input, "Add")
        outer = produced_by(add.inputs[1], "Unsqueeze") if add and len(readers(norm.input)) == 1 else None
        inner = produced_by(outer.inputs[0], "Unsqueeze") if outer else None
        if add and outer and inner and (literal(inner.inputs[1]), literal(outer.inputs[1])) == ([2], [3]):
            _expand_group_norm(norm, operand(add), shift=operand(add, 1))


def expand_group_norms_before(graph: ir.Graph, quantized_products: Container[ir.Node]) -> None:
    """Expand each GroupNorm that only these products read, so that their QuantizeLinear fuses into it.

    TensorRT's own GroupNorm kernel fuses a QuantizeLinear only if an activation comes between.
    """
    for norm in list(filter(None, map(_match_group_norm, graph))):
        value = norm.last.outputs[0]
        while layout_change := sole_reader(value, "Transpose", "Reshape"):
            value = layout_change.outputs[0]
        if all(node in quantized_products for node in readers(value)) and not value.is_graph_output():
            _expand_group_norm(norm, norm.input, shift=None)


def _match_group_norm(node: ir.Node) -> _GroupNorm | None:
    """Return the GroupNorm whose InstanceNormalization is this node, if it is one."""
    grouping = produced_by(operand(node), "Reshape") if node.op_type == "InstanceNormalization" else None
    if not grouping or not (shape := literal(grouping.inputs[1])):
        return None
    last, affine = node, []
    for op in ("Reshape", "Mul", "Add"):
        if (following := sole_reader(last.outputs[0], op)) is None:
            return None
        last = following
        if (unsqueeze := produced_by(last.inputs[1], "Unsqueeze")) and literal(unsqueeze.inputs[1]) == [1, 2]:
            affine.append(operand(unsqueeze))
    if len(affine) != 2 or last.outputs[0].dtype is None:
        return None
    weight, bias = affine
    return _GroupNorm(operand(grouping), shape[1], node.attributes["epsilon"].as_float(), weight, bias, last)


def _expand_group_norm(norm: _GroupNorm, x: ir.Value, shift: ir.Value | None) -> None:
    """Replace a GroupNorm of `x + shift` with elementary operators in FP32.

    Moments are first taken for each row of the image, which gives every multiprocessor some work. They are
    combined by group, and applied as one factor and one offset for each channel.
    """
    write, result = writer(norm.last, str(norm.last.name)), norm.last.outputs[0]

    def wide(value: ir.Value) -> ir.Value:
        return write("Cast", value, to=FP32)

    def by_group(value: ir.Value) -> ir.Value:
        return write("Reshape", value, [0, norm.groups, -1])

    def by_channel(value: ir.Value) -> ir.Value:
        return write("Reshape", value, [0, -1, 1, 1])

    negated = wide(write("Neg", x))  # the Neg keeps this Cast apart from the one of `x` below
    row_means = write("Neg", write("ReduceMean", negated, [3]))
    row_squares = write("ReduceMean", write("Mul", negated, negated), [3])
    row_variances = write("Relu", write("Sub", row_squares, write("Mul", row_means, row_means)))
    row_means = by_group(write("Add", row_means, wide(shift)) if shift else row_means)
    mean = write("ReduceMean", row_means, [2])
    gaps = write("Sub", row_means, mean)
    variance = write("ReduceMean", write("Add", by_group(row_variances), write("Mul", gaps, gaps)), [2])
    mean, variance = (write("Unsqueeze", moment, [3, 4]) for moment in (mean, variance))
    weight, bias = (write("Reshape", wide(v), [norm.groups, -1, 1, 1]) for v in (norm.weight, norm.bias))
    factor = write("Div", weight, write("Sqrt", write("Add", variance, norm.epsilon)))
    offset = by_channel(write("Sub", bias, write("Mul", mean, factor)))
    shifted = write("Add", wide(x), wide(shift)) if shift else wide(x)
    normed = write("Add", write("Mul", shifted, by_channel(factor)), offset)
    narrow = write("Cast", normed, to=int(dtype_of(result)))
    narrow.type = result.type
    result.replace_all_uses_with(narrow, replace_graph_outputs=True)
