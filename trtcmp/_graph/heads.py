"""An attention that reads its operands where one product of stacked weights has left them.

The compiler arranges that itself for constant weights. From any other product it copies each slice out,
unless the slices are of the first axis, the attention has three axes, and its scale follows the logits.
"""

from collections.abc import Container, Iterable
from math import prod

import onnx_ir as ir

from trtcmp._graph.editing import add_after, operand, produced_by, shape_ending, trail, writer
from trtcmp._graph.layers import (
    ATTENTION,
    LAYER,
    Shapes,
    attention_of,
    attention_operands,
    attention_span,
    layer_span,
    tagged,
)
from trtcmp._graph.layout import SWAP, Front, front_of, with_heads_joined

# Metadata on a Linear layer that makes an attention's operand from a batch of tokens: that attention's name.
_PROJECTS = "trtcmp.projects"
_AXES = (SWAP, [1, 2, 0], SWAP)  # of the query, key and value, from tokens, heads and channels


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
