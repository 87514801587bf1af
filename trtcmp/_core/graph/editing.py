"""Helpers that the graph passes share: looking around a node, inserting nodes, and copying a subgraph."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

FP32 = int(ir.DataType.FLOAT)  # as the `to` attribute of a Cast
DTYPES = {
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "float32": ir.DataType.FLOAT,
    "int64": ir.DataType.INT64,
    "int32": ir.DataType.INT32,
    "uint8": ir.DataType.UINT8,
    "bool": ir.DataType.BOOL,
}

Attribute = int | float | str | Sequence[int] | ir.Attr | ir.TensorProtocol | ir.Graph
Write = Callable[..., ir.Value]  # what `writer` returns


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the node is known to have."""
    value = node.inputs[index]
    assert value is not None
    return value


def producer(node: ir.Node, index: int = 0) -> ir.Node | None:
    """Return the node that computes one of this node's inputs."""
    return operand(node, index).producer()


def dtype_of(value: ir.Value) -> ir.DataType:
    """Return the element type of a value that is known to have one."""
    assert value.dtype is not None
    return value.dtype


def tensor_of(initializer: ir.Value) -> ir.TensorProtocol:
    """Return the tensor that an initializer holds, without reading its data."""
    assert initializer.const_value is not None
    return initializer.const_value


def trace_back(value: ir.Value, op: str) -> list[ir.Node]:
    """Follow first inputs back to the nearest `op` node, and return the path from that node to `value`."""
    node = value.producer()
    assert node is not None
    return [node] if node.op_type == op else [*trace_back(operand(node), op), node]


def produced_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Return the value's producer if its operator is one of `ops`."""
    node = value.producer() if value else None
    return node if node is not None and node.op_type in ops else None


def before(value: ir.Value, *ops: str) -> ir.Value:
    """Step back over any chain of these operators."""
    while node := produced_by(value, *ops):
        value = operand(node)
    return value


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that use the value's data, and not only its shape."""
    return [node for node in value.consumers() if node.op_type != "Shape"]


def sole_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """Return the node that uses the value's data, if nothing else does and its operator is one of `ops`."""
    nodes = readers(value)
    return nodes[0] if len(nodes) == 1 and nodes[0].op_type in ops and not value.is_graph_output() else None


def literal(value: ir.Value | None) -> Any:
    """Return a Constant node's output as a Python number or nested lists, and None for any other value."""
    node = produced_by(value, "Constant")
    return node.attributes["value"].as_tensor().numpy().tolist() if node else None


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the outer values that the body of an If or a Loop refers to."""
    bodies = (attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH)
    in_bodies = (value for body in bodies for inner in body.all_nodes() for value in inner.inputs)
    captured = [value for value in in_bodies if value is not None and value.graph is node.graph]
    return [*filter(None, node.inputs), *captured]


def between(inputs: Container[ir.Value], outputs: Iterable[ir.Value]) -> set[ir.Node]:
    """Return the nodes that must run to compute `outputs` from `inputs`."""
    nodes, pending = set(), list(outputs)
    while pending:
        value = pending.pop()
        if value not in inputs and (node := value.producer()) is not None and node not in nodes:
            nodes.add(node)
            pending += values_read(node)
    return nodes


def add_constant(graph: ir.Graph, name: str, tensor: np.ndarray | ir.TensorProtocol) -> ir.Value:
    """Add an initializer. If the name is taken, as it is for a layer that runs twice, return that one."""
    if name not in graph.initializers:
        tensor = ir.Tensor(tensor, name=name) if isinstance(tensor, np.ndarray) else tensor
        graph.register_initializer(ir.val(name, const_value=tensor))
    return graph.initializers[name]


def add_before(anchor: ir.Node, op: str, name: str, *inputs: ir.Value, **attributes: Attribute) -> ir.Value:
    """Insert a node before `anchor` and return its only output. Both are called `name`."""
    node = ir.node(op, inputs, attributes, outputs=[ir.val(name)], name=name)
    anchor.prepend(node)
    return node.outputs[0]


def add_after(value: ir.Value, op: str, name: str, *inputs: ir.Value, **attributes: Attribute) -> ir.Value:
    """Pass `value` through a new node, whose output takes over the value's name, metadata and uses."""
    source = value.producer()
    assert source is not None
    node = ir.node(op, [None, *inputs], attributes, name=name)
    result = node.outputs[0]
    source.append(node)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    node.replace_input_with(0, value)
    result.type, result.shape = value.type, value.shape
    result.metadata_props.update(value.metadata_props)
    value.metadata_props.clear()
    result.name, value.name = value.name, f"{name}/input"
    return result


def writer(anchor: ir.Node, prefix: str) -> Write:
    """Return `write(op, *inputs, **attributes)`, which inserts a numbered node before `anchor`.

    An input that is a number, a list or an array becomes a Constant node, in FP32 if it is floating.
    """
    numbers = count()

    def write(op: str, *inputs: ir.Value | ArrayLike, **attributes: Attribute) -> ir.Value:
        values = [value if isinstance(value, ir.Value) else constant(np.array(value)) for value in inputs]
        return add_before(anchor, op, f"{prefix}/{op}_{next(numbers)}", *values, **attributes)

    def constant(array: np.ndarray) -> ir.Value:
        return write("Constant", value=ir.Tensor(array.astype("f4") if array.dtype.kind == "f" else array))

    return write


def shape_ending(write: Write, value: ir.Value, *sizes: int) -> ir.Value:
    """Write the nodes that compute the value's shape, with `sizes` in place of its last axis."""
    return write("Concat", write("Shape", value, end=-1), sizes, axis=0)


def compute_in_fp32(node: ir.Node, operands: int, dtype: ir.DataType) -> None:
    """Cast the node's first `operands` inputs to FP32, and its output back to `dtype`."""
    for index in range(operands):
        wide = add_before(node, "Cast", f"{node.name}/widen_{index}", operand(node, index), to=FP32)
        node.replace_input_with(index, wide)
    add_after(node.outputs[0], "Cast", f"{node.name}/narrow", to=int(dtype))
    node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)


def retype(graph: ir.Graph, old: Collection[ir.DataType], new: ir.DataType) -> None:
    """Make the graph compute in `new` wherever it used one of `old`. Weights stay as stored, and are cast."""
    for node in graph:
        if node.op_type == "Cast" and node.attributes["to"].value in old:
            node.attributes["to"] = ir.AttrInt64("to", int(new))
        if (constant := node.attributes.get("value")) is not None and constant.value.dtype in old:
            converted = ir.Tensor(constant.value.numpy().astype(new.numpy()))
            node.attributes["value"] = ir.AttrTensor("value", converted)
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.dtype in old:
            value.type = ir.TensorType(new)
    positions = {node: position for position, node in enumerate(graph)}
    for name, value in graph.initializers.items():
        if value.dtype in old and (uses := list(value.uses())):
            first_user = min((use.node for use in uses), key=positions.__getitem__)
            cast = add_before(first_user, "Cast", f"{name}/retyped", value, to=int(new))
            for use in uses:
                use.node.replace_input_with(use.idx, cast)


def subgraph(
    model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value], *, tags: bool = False
) -> ir.Model:
    """Copy the nodes that compute `outputs` from `inputs` into a model that shares this one's weights.

    With `tags`, the nodes keep their metadata, so an attention is still recognized and run in pieces.
    `ir.convenience.extract` indexes the entire graph at each call, which is too slow to do for every layer.
    """
    nodes = between(inputs, outputs)
    weights = {value for node in nodes for value in values_read(node) if value.producer() is None} - {*inputs}
    if missing := [value.name for value in weights if value.const_value is None]:
        raise ValueError(f"{outputs[0].name} also depends on the input {missing[0]}")
    sources = {node: nodes & {value.producer() for value in values_read(node)} for node in nodes}
    ordered = TopologicalSorter(sources).static_order()
    copy = ir.GraphView(inputs, outputs, nodes=ordered, initializers=[*weights], name="subgraph").clone()
    copy.opset_imports.update(model.opset_imports)
    if not tags:
        for node in copy:
            node.metadata_props.clear()
    return ir.Model(copy, ir_version=model.ir_version)
