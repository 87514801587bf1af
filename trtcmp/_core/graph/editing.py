"""Small edits that several passes share."""

from collections.abc import Callable, Collection, Container, Iterable
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

FP32 = int(ir.DataType.FLOAT)  # as a Cast takes it
DTYPES = {
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "float32": ir.DataType.FLOAT,
    "int64": ir.DataType.INT64,
    "int32": ir.DataType.INT32,
    "uint8": ir.DataType.UINT8,
    "bool": ir.DataType.BOOL,
}


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def producer(node: ir.Node, index: int = 0) -> ir.Node | None:
    return operand(node, index).producer()


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def trail(value: ir.Value, *until: str) -> list[ir.Node]:
    """Its producers, back along their first inputs to the nearest that is one of `until`."""
    node = value.producer()
    assert node is not None
    return [node] if node.op_type in until else [*trail(operand(node), *until), node]


def produced_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The value's producer, if that is one of `ops`."""
    node = value.producer() if value else None
    return node if node is not None and node.op_type in ops else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use its data, and not only its shape."""
    return [node for node in value.consumers() if node.op_type != "Shape"]


def sole_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """The one node that uses its data, if that is one of `ops`."""
    found = readers(value)
    return found[0] if len(found) == 1 and found[0].op_type in ops and not value.is_graph_output() else None


def literal(value: ir.Value | None) -> Any:
    """What a Constant node holds, as numbers and lists; None for any other value."""
    node = produced_by(value, "Constant")
    return node.attributes["value"].as_tensor().numpy().tolist() if node else None


def add_constant(graph: ir.Graph, name: str, tensor: np.ndarray | ir.TensorProtocol) -> ir.Value:
    """An initializer of that name; the one that is there already, for a layer that runs twice."""
    if name not in graph.initializers:
        held = ir.Tensor(tensor, name=name) if isinstance(tensor, np.ndarray) else tensor
        graph.register_initializer(ir.val(name, const_value=held))
    return graph.initializers[name]


def add_before(anchor: ir.Node, op: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    """Add a node with one output, both called `name`."""
    node = ir.node(op, inputs, attributes, outputs=[ir.val(name)], name=name)
    anchor.prepend(node)
    return node.outputs[0]


def writer(anchor: ir.Node, prefix: str) -> Callable[..., ir.Value]:
    """`write(op, *inputs, **attributes)` adds a node before `anchor`. Numbers become INT64 or FP32."""
    numbers = count()

    def write(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        given = [each if isinstance(each, ir.Value) else constant(np.array(each)) for each in inputs]
        return add_before(anchor, op, f"{prefix}/{op}_{next(numbers)}", *given, **attributes)

    def constant(array: np.ndarray) -> ir.Value:
        return write("Constant", value=ir.Tensor(array.astype("f4") if array.dtype.kind == "f" else array))

    return write


def shape_ending(write: Callable[..., ir.Value], value: ir.Value, *sizes: int) -> ir.Value:
    """The value's shape at run time, with these sizes in place of its last."""
    return write("Concat", write("Shape", value, end=-1), sizes, axis=0)


def add_after(value: ir.Value, op: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    """Pass `value` through a new node. The result takes over its name and its uses."""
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


def compute_in_fp32(node: ir.Node, operands: int, dtype: ir.DataType) -> None:
    """Widen its first `operands`, and narrow its result to `dtype`."""
    for index in range(operands):
        wide = add_before(node, "Cast", f"{node.name}/widen_{index}", operand(node, index), to=FP32)
        node.replace_input_with(index, wide)
    add_after(node.outputs[0], "Cast", f"{node.name}/narrow", to=int(dtype))
    node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)


def retype(graph: ir.Graph, old: Collection[ir.DataType], new: ir.DataType) -> None:
    """Make the graph compute in `new` wherever it used one of `old`. Stored weights stay as they are."""
    for node in list(graph):
        if node.op_type == "Cast" and node.attributes["to"].value in old:
            node.attributes["to"] = ir.AttrInt64("to", int(new))
        if (held := node.attributes.get("value")) is not None and held.value.dtype in old:
            converted = ir.Tensor(held.value.numpy().astype(new.numpy()))
            node.attributes["value"] = ir.AttrTensor("value", converted)
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.dtype in old:
            value.type = ir.TensorType(new)
    order = {node: position for position, node in enumerate(graph)}
    for name, value in graph.initializers.items():
        if value.dtype in old and (uses := list(value.uses())):
            first = min((use.node for use in uses), key=order.__getitem__)
            cast = add_before(first, "Cast", f"{name}/retyped", value, to=int(new))
            for use in uses:
                use.node.replace_input_with(use.idx, cast)


def subgraph(
    model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value], *, tags: bool = False
) -> ir.Model:
    """A copy of the part that computes `outputs` from `inputs`. It shares the model's weights.

    With its `tags`, an attention is still known as one, and is run in pieces.
    """
    nodes = between(inputs, outputs)
    sources: dict[Any, Any] = {node: {v.producer() for v in values_read(node)} & nodes for node in nodes}
    weights = {value for node in nodes for value in values_read(node) if value.producer() is None} - {*inputs}
    if missing := [value.name for value in weights if value.const_value is None]:
        raise ValueError(f"{outputs[0].name} also depends on the input {missing[0]}")
    ordered = TopologicalSorter(sources).static_order()
    view = ir.GraphView(inputs, outputs, nodes=ordered, initializers=[*weights], name="part")
    part = view.clone()
    part.opset_imports.update(model.opset_imports)
    for node in () if tags else part:
        node.metadata_props.clear()
    return ir.Model(part, ir_version=model.ir_version)


def between(known: Container[ir.Value], wanted: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes that compute `wanted` from the known values."""
    nodes, pending = set(), list(wanted)
    while pending:
        value = pending.pop()
        if value not in known and (node := value.producer()) is not None and node not in nodes:
            nodes.add(node)
            pending += values_read(node)
    return nodes


def values_read(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what the body of an If or a Loop takes from around it."""
    bodies = (each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)
    inner = (value for body in bodies for each in body.all_nodes() for value in each.inputs)
    around = [value for value in inner if value is not None and value.graph is node.graph]
    return [*(value for value in node.inputs if value is not None), *around]
