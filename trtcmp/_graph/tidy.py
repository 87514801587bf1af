"""From the tracer's graph to one that TensorRT takes and that names its layers."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import (
    CommonSubexpressionEliminationPass,
    RemoveUnusedNodesPass,
    ShapeInferencePass,
)

from trtcmp._bundle.manifest import Signature, TensorSpec
from trtcmp._graph.editing import DTYPES, compute_in_fp32, operand, retype
from trtcmp._graph.heads import tag_projections
from trtcmp._graph.layers import ATTENTION, COMPUTE_OPS, LAYER, Shapes
from trtcmp._graph.layout import put_tokens_first
from trtcmp._graph.norms import narrow_rms_norms, open_shifted_group_norms

MARK_DOMAIN = "trtcmp"  # of the Mark nodes, which carry a module's name through the exporter
REVISION = 4  # of the rewrites. A change that should reach stored bundles at their next build raises it.
_IR_VERSION = 10  # the first with metadata on nodes and values


def tidy(
    model: ir.Model,
    signature: Signature,
    weights: Mapping[str, ir.TensorProtocol],
    layers: Iterable[str],
    shapes: Shapes,
) -> None:
    """`weights` were traced as inputs of the same names."""
    graph = model.graph
    model.ir_version = max(model.ir_version, _IR_VERSION)
    traced = {str(value.name): value for value in graph.inputs}
    graph.inputs.clear()
    # The exporter drops the inputs that nothing reads, but the pipeline still passes them.
    graph.inputs.extend(traced.get(spec.name) or ir.Value(name=spec.name) for spec in signature.inputs)
    for name in traced:
        if name in weights:
            traced[name].const_value = weights[name]
            graph.register_initializer(traced[name])
    _read_marks(graph)
    model.opset_imports.pop(MARK_DOMAIN, None)
    retype(graph, (ir.DataType.DOUBLE,), ir.DataType.FLOAT)  # TensorRT has no FP64
    RemoveUnusedNodesPass()(model)
    CommonSubexpressionEliminationPass()(model)  # repeated constants and sizes are most of a trace
    # The exporter records no type between the inputs and the outputs, and later edits need them.
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    _tag_layers(graph, layers)
    for resize in [node for node in graph if node.op_type == "Resize"]:
        if operand(resize).dtype == ir.DataType.BFLOAT16:  # TensorRT has no such Resize
            compute_in_fp32(resize, 1, ir.DataType.BFLOAT16)
    narrow_rms_norms(graph)
    inputs = zip(graph.inputs, signature.inputs, strict=True)
    tag_projections(graph, shapes, (value for value, spec in inputs if _shape(spec).is_dynamic()))
    put_tokens_first(graph, shapes)
    if any(len(shape) == 4 and shape[0] > 1 for shape in shapes.values()):  # one sample's shift is a bias
        open_shifted_group_norms(graph)
    RemoveUnusedNodesPass()(model)
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # traced sizes would bind the graph to them
    for values, specs in ((graph.inputs, signature.inputs), (graph.outputs, signature.outputs)):
        for value, spec in zip(values, specs, strict=True):
            value.type, value.shape = ir.TensorType(DTYPES[spec.dtype]), _shape(spec)


def _read_marks(graph: ir.Graph) -> None:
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
    for layer in layers:
        weight = graph.initializers.get(f"{layer}.weight")
        if weight is None:
            continue
        views = [weight, *(user.outputs[0] for user in weight.consumers() if user.op_type == "Transpose")]
        for node, index in (use for view in views for use in view.uses()):
            if node.op_type in COMPUTE_OPS and index == 1:
                node.metadata_props[LAYER] = layer


def _shape(spec: TensorSpec) -> ir.Shape:
    ends = enumerate(zip(spec.min_shape or spec.shape, spec.max_shape or spec.shape, strict=True))
    return ir.Shape([least if least == most else f"{spec.name}.{axis}" for axis, (least, most) in ends])
