"""Finding the source model's layers, attentions and blocks in a graph, by their module names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtcmp._config.precisions import NAMES
from trtcmp._core.graph.editing import dtype_of, operand, produced_by, producer, trail

# Metadata that the export leaves: on a layer's Conv, MatMul or Gemm; on an attention's last MatMul;
# on the values that a block returns.
LAYER = "trtcmp.layer"
ATTENTION = "trtcmp.attention"
BLOCK = "trtcmp.block"

# Of each layer's input. An attention's is batch, heads, queries, keys and head size.
Shapes = Mapping[str, tuple[int, ...]]
Key = tuple[str, str, int]  # a tag, a module, and which of its runs or outputs

SMOOTH = "/smooth"  # ends the name of the Mul that smooths an input
TOKENS = "/by_token"  # is in the names of the nodes that scale each token of an input
ROWS, RESTORE = "/rows", "/restore"  # the same for those that make it a matrix, and the product as it was
AFTER = "/output/"  # is in the names of the nodes that quantization puts after a layer's product
COMPUTE_OPS = ("Conv", "MatMul", "Gemm")
QUANTIZING_OPS = ("QuantizeLinear", "DequantizeLinear", "TRT_FP4DynamicQuantize")
_PREPARING = re.compile(rf"({SMOOTH}|({TOKENS}|{ROWS})/[A-Za-z]+_\d+)$")


@dataclass(frozen=True)
class Span:
    """One run of a layer or attention, with its Q/DQ and its bias."""

    inputs: list[ir.Value]
    output: ir.Value


@dataclass(frozen=True)
class Attention:
    nodes: list[ir.Node]  # from the first product to the last
    query: ir.Value
    key: ir.Value  # transposed
    mask: ir.Value | None  # may have one row for all queries, or no such axis


def tagged(graph: ir.Graph, tag: str) -> dict[str, list[ir.Node]]:
    """Each module's nodes, one for every time that it runs, in the graph's order."""
    found = defaultdict(list)
    for node in graph:
        if tag in node.metadata_props:
            found[node.metadata_props[tag]].append(node)
    return dict(found)


def block_outputs(graph: ir.Graph) -> list[tuple[str, ir.Value]]:
    values = (value for node in graph for value in node.outputs)
    return [(value.metadata_props[BLOCK], value) for value in values if BLOCK in value.metadata_props]


def layer_span(node: ir.Node) -> Span:
    bias, end = f"{node.metadata_props[LAYER]}.bias", node

    def is_its_own(user: ir.Node) -> bool:
        adds_bias = user.op_type == "Add" and bias in (operand(user, 0).name, operand(user, 1).name)
        return adds_bias or str(user.name).startswith((f"{node.name}{AFTER}", f"{node.name}{RESTORE}"))

    while following := next(filter(is_its_own, end.successors()), None):
        end = following
    return Span([_unquantized(operand(node))], end.outputs[0])


def weight_dtype(graph: ir.Graph, layer: str) -> ir.DataType:
    return dtype_of(graph.initializers[f"{layer}.weight"])


def attention_of(last: ir.Node) -> Attention:
    nodes = [*trail(operand(last), "MatMul"), last]
    mask = next((operand(node, 1) for node in nodes if node.op_type == "Add"), None)
    return Attention(nodes, operand(nodes[0], 0), operand(nodes[0], 1), mask)


def attentions(graph: ir.Graph) -> list[Attention]:
    return [attention_of(node) for node in graph if ATTENTION in node.metadata_props]


def attention_operands(last: ir.Node) -> list[ir.Value]:
    """The query, key and value in heads, of an attention that is not quantized."""
    scalings = attention_of(last).nodes[0].predecessors()
    return [*map(operand, scalings), operand(last, 1)]


def bare_projections(attention: ir.Node) -> list[ir.Node]:
    """The layers whose products reach it with nothing but a change of layout and its own scaling."""
    found = []
    for value in attention_operands(attention):
        while moved := produced_by(value, "Transpose", "Reshape"):
            value = operand(moved)
        found += [node for node in [value.producer()] if node and LAYER in node.metadata_props]
    return found


def attention_span(last: ir.Node) -> Span:
    """From the scaled query, the scaled and transposed key, the value and any mask."""
    attention = attention_of(last)
    inputs = [_unquantized(value) for value in (attention.query, attention.key, operand(last, 1))]
    narrowed = last.successors()[0] if _dequantizer(operand(last, 1)) else last
    return Span(inputs + ([attention.mask] if attention.mask else []), narrowed.outputs[0])


def spans_of(graph: ir.Graph) -> dict[Key, Span]:
    """Of layers, attentions and blocks, in the order in which they finish. A block's has no inputs."""
    runs = {(LAYER, name): [*map(layer_span, nodes)] for name, nodes in tagged(graph, LAYER).items()}
    runs |= {(ATTENTION, n): [*map(attention_span, nodes)] for n, nodes in tagged(graph, ATTENTION).items()}
    for name, value in block_outputs(graph):
        runs.setdefault((BLOCK, name), []).append(Span([], value))
    spans = [((*key, index), span) for key, own in runs.items() for index, span in enumerate(own)]
    order = {value: position for position, node in enumerate(graph) for value in node.outputs}
    return dict(sorted(spans, key=lambda item: order[item[1].output]))


def products(graph: ir.Graph) -> dict[ir.Node, str]:
    """The module of each layer's node, and of both products of each attention."""
    found = {node: name for name, runs in tagged(graph, LAYER).items() for node in runs}
    for name, runs in tagged(graph, ATTENTION).items():
        found |= {node: name for last in runs for node in (attention_of(last).nodes[0], last)}
    return found


def quantized_nodes(graph: ir.Graph) -> dict[str, str]:
    """The precision of every Conv and product that has a quantized operand, read from the graph itself.

    Names are modules' where there is one. "mixed" means that its operands or runs disagree.
    """
    modules = products(graph)
    seen: dict[str, set[str | None]] = defaultdict(set)
    for node in graph:
        if node.op_type in COMPUTE_OPS:
            name = modules.get(node) or str(node.name)
            seen[name] |= {_precision(operand(node, index)) for index in (0, 1)}
    return {
        name: str(*kinds) if len(kinds) == 1 else "mixed" for name, kinds in seen.items() if kinds != {None}
    }


def _dequantizer(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    while node is not None and node.op_type in ("Transpose", "Cast"):
        node = producer(node)
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _precision(value: ir.Value) -> str | None:
    node = _dequantizer(value)
    stored = operand(node).dtype if node else None
    return NAMES.get(stored.numpy().name, str(stored)) if stored else None


def _unquantized(value: ir.Value) -> ir.Value:
    """The value before the nodes that quantization put in front of an operand."""
    node = _dequantizer(value)
    while node is not None and (node.op_type in QUANTIZING_OPS or _PREPARING.search(str(node.name))):
        value = operand(node)
        node = value.producer()
    return value
