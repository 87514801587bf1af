"""Finding the source model's layers, attentions and blocks in a graph, by their module names.

A layer is a Linear or a convolution. A module that is called several times has a "run" for each call.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtcmp._config.precisions import NAMES
from trtcmp._core.graph.editing import before, dtype_of, operand, produced_by, trace_back

# Tags: the metadata keys under which the export leaves a module's name.
LAYER = "trtcmp.layer"  # on a layer's Conv, MatMul or Gemm
ATTENTION = "trtcmp.attention"  # on an attention's last MatMul
BLOCK = "trtcmp.block"  # on the values that a block returns

# By module name, the shape of a layer's input. An attention's is (batch, heads, queries, keys, head size).
Shapes = Mapping[str, tuple[int, ...]]
SpanKey = tuple[str, str, int]  # a tag, a module name, and the index of the module's run or output

# The nodes that quantization adds around a layer are recognized by these parts of their names.
CENTRE = "/centre"  # the Sub that centres the input
SMOOTH = "/smooth"  # the Mul that smooths the input
TOKENS = "/by_token"  # the nodes that scale each token of the input
ROWS = "/rows"  # the nodes that flatten the input to a matrix
RESTORE = "/restore"  # the Reshape that gives the product the input's leading axes back
AFTER = "/output/"  # the other nodes that follow the product
_PREPARES_INPUT = re.compile(rf"({CENTRE}|{SMOOTH}|({TOKENS}|{ROWS})/[A-Za-z]+_\d+)$")

FRAME_AXIS = 2  # of a video, its latents, and a causal decoder's caches
WIDEST_FUSED_HEAD = 256  # TensorRT has no fused attention for a larger head size
COMPUTE_OPS = ("Conv", "MatMul", "Gemm")
QUANTIZING_OPS = ("QuantizeLinear", "DequantizeLinear", "TRT_FP4DynamicQuantize")


@dataclass(frozen=True)
class Span:
    """The values that enter and leave one run of a layer or attention. Its Q/DQ and bias lie inside."""

    inputs: list[ir.Value]
    output: ir.Value


@dataclass(frozen=True)
class Attention:
    """The nodes of one attention, and the operands of its logits."""

    nodes: list[ir.Node]  # from the first MatMul to the last
    query: ir.Value
    key: ir.Value  # transposed
    mask: ir.Value | None  # its axis of queries may have size 1, or be missing


def tagged(graph: ir.Graph, tag: str) -> dict[str, list[ir.Node]]:
    """Return the nodes that have this tag, by module name, with one node for each run in graph order."""
    runs: dict[str, list[ir.Node]] = {}
    for node in graph:
        if tag in node.metadata_props:
            runs.setdefault(node.metadata_props[tag], []).append(node)
    return runs


def weight_dtype(graph: ir.Graph, layer: str) -> ir.DataType:
    return dtype_of(graph.initializers[f"{layer}.weight"])


def layer_span(node: ir.Node) -> Span:
    """Return a layer's span: from its input before quantization to its output after bias and scales."""
    bias, last = f"{node.metadata_props[LAYER]}.bias", node

    def belongs_to_layer(user: ir.Node) -> bool:
        adds_bias = user.op_type == "Add" and bias in (operand(user, 0).name, operand(user, 1).name)
        return adds_bias or str(user.name).startswith((f"{node.name}{AFTER}", f"{node.name}{RESTORE}"))

    while following := next(filter(belongs_to_layer, last.successors()), None):
        last = following
    return Span([_before_quantization(operand(node))], last.outputs[0])


def attention_of(last: ir.Node) -> Attention:
    """Return the attention that ends in this MatMul."""
    nodes = [*trace_back(operand(last), "MatMul"), last]
    mask = next((operand(node, 1) for node in nodes if node.op_type == "Add"), None)
    return Attention(nodes, operand(nodes[0], 0), operand(nodes[0], 1), mask)


def attentions(graph: ir.Graph) -> list[Attention]:
    return [attention_of(node) for node in graph if ATTENTION in node.metadata_props]


def attention_operands(last: ir.Node) -> list[ir.Value]:
    """Return the query, key and value of an unquantized attention, split into heads but not yet scaled."""
    scalings = attention_of(last).nodes[0].predecessors()
    return [*map(operand, scalings), operand(last, 1)]


def attention_span(last: ir.Node) -> Span:
    """Return an attention's span, whose inputs are the scaled query and key, the value and any mask."""
    attention = attention_of(last)
    inputs = [_before_quantization(value) for value in (attention.query, attention.key, operand(last, 1))]
    end = last.successors()[0] if _dequantizer(operand(last, 1)) else last  # in FP8, a Cast follows
    return Span(inputs + ([attention.mask] if attention.mask else []), end.outputs[0])


def direct_projections(last: ir.Node) -> list[ir.Node]:
    """Return the layers whose products reach this attention with only a change of layout and its scaling."""
    sources = (before(value, "Transpose", "Reshape").producer() for value in attention_operands(last))
    return [node for node in sources if node and LAYER in node.metadata_props]


def all_direct_projections(graph: ir.Graph) -> dict[ir.Node, str]:
    """Map the direct projections of every attention to that attention's name."""
    runs = tagged(graph, ATTENTION)
    return {node: name for name in runs for node in direct_projections(runs[name][0])}


def spans_of(graph: ir.Graph) -> dict[SpanKey, Span]:
    """Return the spans of all layers, attentions and blocks as they finish. A block's span has no inputs."""
    by_module = {
        (tag, name): [*map(span_of, runs)]
        for tag, span_of in ((LAYER, layer_span), (ATTENTION, attention_span))
        for name, runs in tagged(graph, tag).items()
    }
    positions = {value: position for position, node in enumerate(graph) for value in node.outputs}
    for value in positions:
        if BLOCK in value.metadata_props:
            by_module.setdefault((BLOCK, value.metadata_props[BLOCK]), []).append(Span([], value))
    spans = [((*key, index), span) for key, runs in by_module.items() for index, span in enumerate(runs)]
    return dict(sorted(spans, key=lambda item: positions[item[1].output]))


def products(graph: ir.Graph) -> dict[ir.Node, str]:
    """Map each layer's node, and both MatMuls of each attention, to the module's name."""
    modules = {node: name for name, runs in tagged(graph, LAYER).items() for node in runs}
    for name, runs in tagged(graph, ATTENTION).items():
        modules |= {node: name for last in runs for node in (attention_of(last).nodes[0], last)}
    return modules


def quantized_nodes(graph: ir.Graph) -> dict[str, str]:
    """Read from the graph the precision of every Conv, MatMul and Gemm that has a quantized operand.

    The keys are module names, or node names where no module is known. The precision is "mixed" if a
    module's operands or runs disagree.
    """
    modules = products(graph)
    precisions: dict[str, set[str | None]] = defaultdict(set)
    for node in graph:
        if node.op_type in COMPUTE_OPS:
            name = modules.get(node) or str(node.name)
            precisions[name] |= {_precision(operand(node, index)) for index in (0, 1)}
    return {
        name: str(*seen) if len(seen) == 1 else "mixed" for name, seen in precisions.items() if seen != {None}
    }


def is_stored(value: ir.Value) -> bool:
    """Tell whether a value is a weight or a constant, perhaps in another layout or type."""
    source = before(value, "Transpose", "Cast", "Identity")
    return source.is_initializer() or produced_by(source, "Constant") is not None


def _dequantizer(value: ir.Value) -> ir.Node | None:
    return produced_by(before(value, "Transpose", "Cast"), "DequantizeLinear")


def _precision(value: ir.Value) -> str | None:
    node = _dequantizer(value)
    stored = operand(node).dtype if node else None
    return NAMES.get(stored.numpy().name, str(stored)) if stored else None


def _before_quantization(value: ir.Value) -> ir.Value:
    """Step back over the nodes that quantization put in front of an operand."""
    node = _dequantizer(value)
    while node is not None and (node.op_type in QUANTIZING_OPS or _PREPARES_INPUT.search(str(node.name))):
        value = operand(node)
        node = value.producer()
    return value
