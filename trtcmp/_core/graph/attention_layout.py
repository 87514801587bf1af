"""Rewriting the tensor layouts around an attention, so that its fused kernel reads them without copies.

The compiler's fused attention wants batch and heads side by side. Left to find that order itself, it
transposes after the LayerNorm, which splits that norm in two around an FP32 tensor.

The compiler arranges that itself for constant weights. From any other product it copies each slice out,
unless the slices are of the first axis, the attention has three axes, and its scale follows the logits.
"""

from collections.abc import Callable, Container, Iterable
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from trtcmp._core.graph.editing import (
    add_after,
    add_before,
    literal,
    operand,
    produced_by,
    readers,
    shape_ending,
    sole_reader,
    trail,
    writer,
)
from trtcmp._core.graph.layers import (
    ATTENTION,
    LAYER,
    Shapes,
    attention_of,
    attention_operands,
    attention_span,
    layer_span,
    tagged,
)

_Projections = dict[ir.Value, ir.Node]  # the layers, by their results
_Contexts = dict[ir.Value, dict[str, ir.Value]]  # each one's copy for a width

SWAP = [1, 0, 2]
_THERE, _BACK = "/tokens_first", "/batch_first"  # in the names of the Transposes
_BY_TOKEN = ("Add", "Mul", "Div", "Cast", "Gelu", "Sigmoid", "Tanh", "LayerNormalization")
_INTO_HEADS: dict[tuple[int, ...], list[int]] = {(0, 2, 1, 3): [1, 2, 0, 3], (0, 2, 3, 1): [1, 2, 3, 0]}

# Metadata on a Linear layer that makes an attention's operand from a batch of tokens: that attention's name.
_PROJECTS = "trtcmp.projects"
_AXES = (SWAP, [1, 2, 0], SWAP)  # of the query, key and value, from tokens, heads and channels


class Front(NamedTuple):
    """A projection, and its way into heads."""

    layer: ir.Node
    reshape: ir.Node
    transpose: ir.Node

    @property
    def batch_first(self) -> bool:
        return _perm(self.transpose) in _INTO_HEADS


def put_tokens_first(graph: ir.Graph, shapes: Shapes) -> None:
    projections = {layer_span(node).output: node for runs in tagged(graph, LAYER).values() for node in runs}
    contexts: _Contexts = {}
    for name, runs in tagged(graph, ATTENTION).items():
        if len(runs) == 1 and len(shapes.get(name, ())) == 5 and shapes[name][0] > 1:
            _group_by_width(graph, runs[0], projections, contexts)
            _put_tokens_first(graph, runs[0], shapes, projections)
    for node in list(graph):
        _postpone_swap(node)
    graph.sort()


def _put_tokens_first(graph: ir.Graph, last: ir.Node, shapes: Shapes, projections: _Projections) -> None:
    """From the LayerNorm to the output projection. Cross-attention's keys and values stay as they are."""
    batch, heads, tokens, *_ = shapes[last.metadata_props[ATTENTION]]
    query, *others = (_private_front(value, projections) for value in attention_operands(last))
    back = sole_reader(last.outputs[0], "Transpose")
    merge = sole_reader(back.outputs[0], "Reshape") if back and _perm(back) == (0, 2, 1, 3) else None
    if not (query and back and merge):
        return
    merged = (sole_reader(merge.outputs[0], "Cast") or merge).outputs[0]
    out, normed = sole_reader(merged, "MatMul"), operand(query.layer)
    fronts = [query, *(each for each in others if each and operand(each.layer) is normed)]
    layers, norm = [front.layer for front in fronts], produced_by(normed, "LayerNormalization")
    if not (out and norm and norm.attributes["axis"].as_int() == -1 and set(readers(normed)) == set(layers)):
        return
    names = [node.metadata_props.get(LAYER, "") for node in (*layers, out)]
    if any(shapes.get(name, ())[:-1] != (batch, tokens) for name in names):
        return
    if len({str(graph.initializers[f"{name}.weight"].shape) for name in names[:-1]}) > 1:
        return  # keys with fewer heads

    write = writer(norm, f"{last.name}{_THERE}")
    norm.replace_input_with(0, write("Transpose", operand(norm), perm=SWAP))
    in_heads = write("Constant", value=ir.tensor([0, 0, heads, -1]))
    for _, reshape, transpose in fronts:
        _keep_sizes(operand(reshape), SWAP)
        _keep_sizes(operand(transpose), [*SWAP, 3])
        reshape.replace_input_with(1, in_heads)
        transpose.attributes["perm"] = ir.AttrInt64s("perm", _INTO_HEADS[_perm(transpose)])
    # With batch and heads on one axis, the attention writes an INT8 result in place. Otherwise it is copied.
    write = writer(merge, f"{last.name}/joined")
    merge.replace_input_with(0, write("Transpose", with_heads_joined(write, last.outputs[0]), perm=SWAP))
    merge.replace_input_with(1, write("Constant", value=ir.tensor([0, -1, shapes[names[-1]][-1]])))
    for value in (normed, merge.outputs[0], merged):
        _keep_sizes(value, SWAP)
    add_after(layer_span(out).output, "Transpose", f"{out.name}{_BACK}", perm=SWAP)


def _group_by_width(graph: ir.Graph, last: ir.Node, projections: _Projections, contexts: _Contexts) -> None:
    """The compiler merges all products of one context. Of several widths, each result is then copied out."""
    query, *others = (_private_front(value, projections) for value in attention_operands(last))
    for layer in [each.layer for each in others if each]:
        if query and (context := operand(layer)) is not operand(query.layer):
            width = str(graph.initializers[f"{layer.metadata_props[LAYER]}.weight"].shape)
            if width not in (copies := contexts.setdefault(context, {width: context})):
                write = writer(layer, f"{layer.name}/apart")
                copies[width] = write("Neg", write("Neg", context))
            layer.replace_input_with(0, copies[width])


def _postpone_swap(node: ir.Node) -> None:
    """Keep the tokens first through what treats each alone, or a residual could not fuse into its product."""
    if not any(_named(source, _BACK) for source in node.predecessors()):
        return
    if _named(node, _THERE):
        node.outputs[0].replace_all_uses_with(operand(trail(operand(node), "Transpose")[0]))
        return
    if node.op_type == "Slice":
        by_token = [literal(axes) for axes in node.inputs[3:4]] == [[-1]]
    else:
        by_token = node.op_type in _BY_TOKEN and node.attributes.get_int("axis", -1) == -1
    if not (by_token or (node.op_type == "MatMul" and LAYER in node.metadata_props)):
        return
    data = [operand(node, index) for index in range(2 if node.op_type in ("Add", "Mul", "Div") else 1)]
    if all(swapped := [_swapped(value) for value in data]):
        for index, value in enumerate(swapped):
            node.replace_input_with(index, value)
        back = add_after(node.outputs[0], "Transpose", f"{node.name}{_BACK}", perm=SWAP)
        node.outputs[0].metadata_props.update(back.metadata_props)  # a block's name, which outlives `back`
        back.metadata_props.clear()


def _swapped(value: ir.Value) -> ir.Value | None:
    """The same with the tokens first, where the graph has that. A bias or a number serves either way."""
    if _named(source := value.producer(), _BACK) and source:
        return operand(source)
    if isinstance(literal(value), float) or (value.const_value and len(value.const_value.shape) == 1):
        return value
    return next((node.outputs[0] for node in value.consumers() if _named(node, _THERE)), None)


def _named(node: ir.Node | None, word: str) -> bool:
    return node is not None and node.op_type == "Transpose" and word in str(node.name)


def front_of(value: ir.Value, projections: _Projections) -> Front | None:
    transpose = produced_by(value, "Transpose")
    if not (transpose and _perm(transpose) in (*_INTO_HEADS, *map(tuple, _INTO_HEADS.values()))):
        return None
    reshape = produced_by(operand(transpose), "Reshape")
    layer = projections.get(operand(reshape)) if reshape else None
    return Front(layer, reshape, transpose) if layer and reshape else None


def with_heads_joined(write: Callable[..., ir.Value], value: ir.Value) -> ir.Value:
    """Batch and heads on one axis."""
    return write("Reshape", value, write("Concat", [-1], write("Shape", value, start=2), axis=0))


def _private_front(value: ir.Value, projections: _Projections) -> Front | None:
    """One with the batch first, where nothing else reads along the way."""
    if not ((front := front_of(value, projections)) and front.batch_first and len(readers(value)) == 1):
        return None
    steps = (front.reshape, front.transpose)
    return front if all(sole_reader(operand(node), node.op_type) for node in steps) else None


def _keep_sizes(swapped: ir.Value, perm: list[int]) -> None:
    """What asks for its sizes, as a mask may, still gets the batch first. That moves no data in a plan."""
    for node in swapped.consumers():
        if node.op_type == "Shape":
            node.replace_input_with(0, add_before(node, "Transpose", f"{node.name}/back", swapped, perm=perm))


def _perm(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes["perm"].as_ints())


def tag_projections(graph: ir.Graph, shapes: Shapes, ranged: Iterable[ir.Value]) -> None:
    """While sizes are known. Not under a mask, which would have to be repeated for each head.

    Nor what follows from the `ranged` inputs: a slice whose size varies is always copied.
    """
    varying: set[ir.Value | None] = set(ranged)
    for node in graph:
        varying.update(() if varying.isdisjoint(node.inputs) else node.outputs)
    layers = (node for node, *others in tagged(graph, LAYER).values() if not others)
    products = {node.outputs[0]: node for node in layers if operand(node) not in varying}

    def fits(front: Front, batch: int, tokens: int) -> bool:
        lead = shapes.get(front.layer.metadata_props[LAYER], ())[:-1]
        return lead[:1] == (batch,) and prod(lead[1:]) == tokens

    for name, (last, *others) in tagged(graph, ATTENTION).items():
        if others or len(shapes.get(name, ())) != 5 or attention_of(last).mask:
            continue
        batch, _, queries, keys, _ = shapes[name]
        fronts = (front_of(value, products) for value in attention_operands(last))
        query, key, value = (
            front.layer if front and fits(front, batch, tokens) else None
            for front, tokens in zip(fronts, (queries, keys, keys), strict=True)
        )
        for layer in filter(None, (query, key, value) if key and value else ()):
            layer.metadata_props[_PROJECTS] = name


def stacks_in_place(layer: ir.Node) -> bool:
    """Not once quantization has put a scale after it."""
    return _PROJECTS in layer.metadata_props and layer_span(layer).output is layer.outputs[0]


def join_heads(graph: ir.Graph, stacked: Container[ir.Node]) -> None:
    """Put batch and heads on one axis, in each attention that one of these layers projects for."""
    attentions = tagged(graph, ATTENTION)
    for name, layers in tagged(graph, _PROJECTS).items():
        if own := {layer.outputs[0]: layer for layer in layers if layer in stacked}:
            _join_heads(attentions[name][0], own)


def flatten_norms(stacked: Iterable[ir.Node]) -> None:
    """Those between a Transpose and these layers. With three axes, one may not fuse with its Transpose."""
    for norm in {produced_by(layer_span(layer).inputs[0], "LayerNormalization") for layer in stacked}:
        if norm and norm.attributes["axis"].as_int() == -1 and produced_by(operand(norm), "Transpose"):
            x, write = operand(norm), writer(norm, f"{norm.name}/flat")
            norm.replace_input_with(0, write("Flatten", x, axis=-1))
            add_after(norm.outputs[0], "Reshape", f"{norm.name}/as_it_was", write("Shape", x))


def _join_heads(last: ir.Node, stacked: dict[ir.Value, ir.Node]) -> None:
    first, span = attention_of(last).nodes[0], attention_span(last)
    scalings = [trail(value, "Mul")[0] for value in span.inputs[:2]]  # of the query and the key
    operands, root = [*map(operand, scalings), span.inputs[2]], operand(scalings[0], 1)
    uses = [(first, 0), (first, 1), (last, 1)]
    if quantized := operand(first) is not span.inputs[0]:  # its scales then fold into its rounding
        uses = [(trail(operand(*use), "QuantizeLinear")[0], 0) for use in uses]
    for at, ((node, index), value) in enumerate(zip(uses, operands, strict=True)):
        write = writer(node, f"{last.name}/heads_{at}")
        if front := front_of(value, stacked):
            sizes = write("Concat", [0, -1], write("Shape", operand(front.transpose), start=-1), axis=0)
            joined = write("Transpose", write("Reshape", _tokens_first(front), sizes), perm=_AXES[at])
        else:
            joined = with_heads_joined(write, value)
        node.replace_input_with(index, write("Mul", joined, root) if quantized and at < 2 else joined)
    for role in () if quantized else ("query", "key"):
        add_after(first.outputs[0], "Mul", f"{first.name}/scaled_{role}", root)
    write = writer(last, f"{last.name}/apart")
    sizes = shape_ending(write, operands[0], -1)
    add_after(span.output, "Reshape", f"{last.name}/in_heads", sizes)


def _tokens_first(front: Front) -> ir.Value:
    """The layer's product, with its tokens before its batch. Whatever reads it now sees no change."""
    layer, result = front.layer, front.layer.outputs[0]
    if front.batch_first:
        x, write = operand(layer), writer(layer, f"{layer.name}/tokens")
        rows = write("Reshape", x, write("Concat", [0, -1], write("Shape", x, start=-1), axis=0))
        layer.replace_input_with(0, write("Transpose", rows, perm=SWAP))
        sizes = shape_ending(write, x, -1)
        back = add_after(result, "Transpose", f"{layer.name}/tokens/back", perm=SWAP)
        add_after(back, "Reshape", f"{layer.name}/tokens/as_it_was", sizes)
    return result
