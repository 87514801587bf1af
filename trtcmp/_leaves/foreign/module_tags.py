"""Tracing the nodes of another tool's graph to the model's modules, by the names that PyTorch gave them.

They get the tags that trtcmp's own export gives, and the nodes around a layer get the names by which
_core/graph/layers.py knows them. Kernel listings, estimates and --layers then work as on any graph.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from trtcmp._bundle.manifest import Layer
from trtcmp._core.graph.editing import before, operand, produced_by, sole_reader
from trtcmp._core.graph.layers import AFTER, ATTENTION, COMPUTE_OPS, LAYER, SMOOTH, is_stored

_QDQ = ("QuantizeLinear", "DequantizeLinear", "Cast")
_INSIDE_ATTENTION = (*_QDQ, "Softmax", "Add", "Mul", "Div", "IsNaN", "Where")


def tag_modules(graph: ir.Graph, layers: Mapping[str, Layer]) -> float:
    """Tag the layers and the attentions that can be traced, and return their share of the multiply-adds."""
    traced = set()
    for node in [node for node in graph if node.op_type in COMPUTE_OPS]:
        old_tags = [node.metadata_props.pop(tag, "") for tag in (LAYER, ATTENTION)]
        names = (name for path in (*old_tags, *_paths(node)) for name in _endings(path) if name in layers)
        if (name := next(names, None)) is None:
            continue
        if layers[name].kind == "attention":
            if not _ends_attention(node):
                continue
            node.metadata_props[ATTENTION] = name
        elif node.op_type == "Gemm" and produced_by(before(operand(node), *_QDQ), "Reshape", "Flatten"):
            continue  # it takes the layer's input as a matrix, so it cannot be given the reference's
        else:
            node.metadata_props[LAYER] = name
            _name_neighbours(node)
        traced.add(name)
    return sum(layers[name].macs for name in traced) / max(sum(layer.macs for layer in layers.values()), 1)


def _paths(node: ir.Node) -> Iterator[str]:
    """Yield the paths that a node's module may have."""
    # The TorchScript exporter names it like /mid_block/resnets.0/conv1/Conv, and may repeat a container.
    scopes = str(node.name).split("/")[1:-1]
    yield ".".join(a for a, b in zip(scopes, [*scopes[1:], ""], strict=False) if not b.startswith(f"{a}."))
    # The newer one has a list of them, such as ['', 'mid_block', 'mid_block.conv', 'conv2d'].
    yield from node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2][-2:-1]
    yield str(before(operand(node, 1), *_QDQ, "Transpose").name).removesuffix(".weight")


def _endings(path: str) -> Iterator[str]:
    """Yield a module's path, and then that path without each wrapper that may be around the model."""
    parts = path.split(".")
    return (".".join(parts[start:]) for start in range(min(len(parts), 3)))


def _ends_attention(last: ir.Node) -> bool:
    """Tell whether a MatMul ends a plain attention, none of whose inner values is used outside it."""
    nodes, node = [last], operand(last).producer()
    while node and node.op_type in _INSIDE_ATTENTION:
        nodes.append(node)
        node = operand(node).producer()
    if not (node and node.op_type == "MatMul" and any(inner.op_type == "Softmax" for inner in nodes)):
        return False
    return all({*inner.successors()} <= {*nodes} for inner in (node, *nodes[1:]))


def _name_neighbours(layer: ir.Node) -> None:
    """Name the Add of a layer's bias, and the Mul with which SmoothQuant prepares its input."""
    add = sole_reader(layer.outputs[0], "Add") if layer.op_type == "MatMul" else None
    if add and any(is_stored(operand(add, index)) for index in (0, 1)):
        add.name = f"{layer.name}{AFTER}bias"
    steps, node = [], produced_by(before(operand(layer), "DequantizeLinear", "Cast"), "QuantizeLinear")
    while (
        node and (node := produced_by(operand(node), "Cast", "Mul")) and "input_quantizer" in str(node.name)
    ):
        steps.append(node)
    for step in steps:
        step.name = f"{step.name}{SMOOTH}"
