"""Rewriting the tensor layouts around an attention, so that TensorRT's fused kernel needs no copies.

There are two rewrites. Neither changes a value.

`put_tokens_first` is for every graph. The fused kernel reads batch and heads as adjacent axes. Left to reach
that order itself, TensorRT transposes after the LayerNorm, which splits the norm into two kernels around an
FP32 tensor. So the graph transposes to [tokens, batch, channels] before the norm.

`join_heads` is for graphs whose weights are inputs, where one stacked product computes query, key and value.
TensorRT reads such a product in place if its weights are constants. Otherwise it copies each slice out,
unless the slices are of the first axis, the attention has three axes, and its scale follows the logits.
"""

from collections.abc import Container, Iterable
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from trtcmp._core.graph.editing import (
    Write,
    add_after,
    add_before,
    literal,
    operand,
    produced_by,
    readers,
    shape_ending,
    sole_reader,
    trace_back,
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

_LayersByOutput = dict[ir.Value, ir.Node]
_ContextCopies = dict[ir.Value, dict[str, ir.Value]]  # for each context, a copy for each shape of weight

_SWAP = [1, 0, 2]  # exchanges batch and tokens
_TO_TOKENS_FIRST, _TO_BATCH_FIRST = "/tokens_first", "/batch_first"  # in the names of those Transposes
_TOKENWISE_OPS = ("Add", "Mul", "Div", "Cast", "Gelu", "Sigmoid", "Tanh", "LayerNormalization")
# For a Transpose into heads from a batch-first tensor, the one with the same result from a tokens-first one.
_HEAD_PERMS: dict[tuple[int, ...], list[int]] = {(0, 2, 1, 3): [1, 2, 0, 3], (0, 2, 3, 1): [1, 2, 3, 0]}
# From [tokens, batch * heads, head size] to the layouts of the query, the transposed key and the value.
_JOINED_PERMS = (_SWAP, [1, 2, 0], _SWAP)

_PROJECTS = "trtcmp.projects"  # tags a stackable projection with the name of its attention


class _Projection(NamedTuple):
    """A query, key or value projection, with the two nodes that split its output into heads."""

    layer: ir.Node
    reshape: ir.Node
    transpose: ir.Node

    @property
    def batch_first(self) -> bool:
        return _perm(self.transpose) in _HEAD_PERMS


def _projection_of(value: ir.Value, layers: _LayersByOutput) -> _Projection | None:
    """Return the projection that computes an attention's operand, if its layer is among `layers`."""
    transpose = produced_by(value, "Transpose")
    if not (transpose and _perm(transpose) in (*_HEAD_PERMS, *map(tuple, _HEAD_PERMS.values()))):
        return None
    reshape = produced_by(operand(transpose), "Reshape")
    layer = layers.get(operand(reshape)) if reshape else None
    return _Projection(layer, reshape, transpose) if layer and reshape else None


def _merge_batch_and_heads(write: Write, value: ir.Value) -> ir.Value:
    return write("Reshape", value, write("Concat", [-1], write("Shape", value, start=2), axis=0))


def _perm(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes["perm"].as_ints())


def put_tokens_first(graph: ir.Graph, shapes: Shapes) -> None:
    """Put the tokens before the batch around each attention that runs once, on a batch of more than one."""
    layers = {layer_span(node).output: node for runs in tagged(graph, LAYER).values() for node in runs}
    context_copies: _ContextCopies = {}
    for name, runs in tagged(graph, ATTENTION).items():
        if len(runs) == 1 and len(shapes.get(name, ())) == 5 and shapes[name][0] > 1:
            query, *others = (_unshared_projection(value, layers) for value in attention_operands(runs[0]))
            if query:
                key_and_value = [projection for projection in others if projection]
                _separate_contexts(graph, query, key_and_value, context_copies)
                _swap_attention(graph, runs[0], query, key_and_value, shapes)
    for node in list(graph):
        _postpone_swap(node)
    graph.sort()


def _unshared_projection(value: ir.Value, layers: _LayersByOutput) -> _Projection | None:
    """Return the projection of an operand if it is batch-first, and nothing else reads its values."""
    projection = _projection_of(value, layers)
    if not (projection and projection.batch_first and len(readers(value)) == 1):
        return None
    nodes = (projection.reshape, projection.transpose)
    return projection if all(sole_reader(operand(node), node.op_type) for node in nodes) else None


def _separate_contexts(
    graph: ir.Graph, query: _Projection, key_and_value: list[_Projection], context_copies: _ContextCopies
) -> None:
    """Give the cross-attention projections of each width their own copy of the context.

    TensorRT merges all products that read one tensor. If their widths differ, it then copies each result
    out. Two negations make a copy that it takes for another tensor.
    """
    for layer, _, _ in key_and_value:
        if (context := operand(layer)) is not operand(query.layer):
            width = str(graph.initializers[f"{layer.metadata_props[LAYER]}.weight"].shape)
            if width not in (copies := context_copies.setdefault(context, {width: context})):
                write = writer(layer, f"{layer.name}/apart")
                copies[width] = write("Neg", write("Neg", context))
            layer.replace_input_with(0, copies[width])


def _swap_attention(
    graph: ir.Graph, last: ir.Node, query: _Projection, key_and_value: list[_Projection], shapes: Shapes
) -> None:
    """Put the tokens first from an attention's LayerNorm to its output projection, if the pattern matches.

    The keys and values of a cross-attention stay as they are.
    """
    batch, heads, tokens, *_ = shapes[last.metadata_props[ATTENTION]]
    from_heads = sole_reader(last.outputs[0], "Transpose")
    if not (from_heads and _perm(from_heads) == (0, 2, 1, 3)):
        return
    if not (merge := sole_reader(from_heads.outputs[0], "Reshape")):
        return
    merged = (sole_reader(merge.outputs[0], "Cast") or merge).outputs[0]
    to_out, normed = sole_reader(merged, "MatMul"), operand(query.layer)
    projections = [p for p in (query, *key_and_value) if operand(p.layer) is normed]
    layers, norm = [projection.layer for projection in projections], produced_by(normed, "LayerNormalization")
    if not (to_out and norm and norm.attributes["axis"].as_int() == -1 and {*readers(normed)} == {*layers}):
        return
    names = [node.metadata_props.get(LAYER, "") for node in (*layers, to_out)]
    if any(shapes.get(name, ())[:-1] != (batch, tokens) for name in names):
        return
    if len({str(graph.initializers[f"{name}.weight"].shape) for name in names[:-1]}) > 1:
        return  # the keys have fewer heads than the queries

    write = writer(norm, f"{last.name}{_TO_TOKENS_FIRST}")
    norm.replace_input_with(0, write("Transpose", operand(norm), perm=_SWAP))
    head_shape = write("Constant", value=ir.tensor([0, 0, heads, -1]))
    for _, reshape, transpose in projections:
        _keep_reported_shape(operand(reshape), _SWAP)
        _keep_reported_shape(operand(transpose), [*_SWAP, 3])
        reshape.replace_input_with(1, head_shape)
        transpose.attributes["perm"] = ir.AttrInt64s("perm", _HEAD_PERMS[_perm(transpose)])
    # With batch and heads on one axis, the attention writes an INT8 result in place. Otherwise it is copied.
    write = writer(merge, f"{last.name}/joined")
    joined = _merge_batch_and_heads(write, last.outputs[0])
    merge.replace_input_with(0, write("Transpose", joined, perm=_SWAP))
    merge.replace_input_with(1, write("Constant", value=ir.tensor([0, -1, shapes[names[-1]][-1]])))
    for value in (normed, merge.outputs[0], merged):
        _keep_reported_shape(value, _SWAP)
    add_after(layer_span(to_out).output, "Transpose", f"{to_out.name}{_TO_BATCH_FIRST}", perm=_SWAP)


def _keep_reported_shape(swapped: ir.Value, perm: list[int]) -> None:
    """Let Shape nodes, such as a mask's, still see the batch first. In a plan that moves no data."""
    for node in swapped.consumers():
        if node.op_type == "Shape":
            node.replace_input_with(0, add_before(node, "Transpose", f"{node.name}/back", swapped, perm=perm))


def _postpone_swap(node: ir.Node) -> None:
    """Move the swap back to batch-first past a node that treats each token alone, or cancel it with the next.

    A Transpose between a product and its residual Add would keep the two from fusing.
    """
    if not any(_is_swap(source, _TO_BATCH_FIRST) for source in node.predecessors()):
        return
    if _is_swap(node, _TO_TOKENS_FIRST):
        node.outputs[0].replace_all_uses_with(operand(trace_back(operand(node), "Transpose")[0]))
        return
    if node.op_type == "Slice":
        tokenwise = [literal(axes) for axes in node.inputs[3:4]] == [[-1]]
    else:
        tokenwise = node.op_type in _TOKENWISE_OPS and node.attributes.get_int("axis", -1) == -1
    if not (tokenwise or (node.op_type == "MatMul" and LAYER in node.metadata_props)):
        return
    data = [operand(node, index) for index in range(2 if node.op_type in ("Add", "Mul", "Div") else 1)]
    if all(swapped := [_tokens_first_version(value) for value in data]):
        for index, value in enumerate(swapped):
            node.replace_input_with(index, value)
        back = add_after(node.outputs[0], "Transpose", f"{node.name}{_TO_BATCH_FIRST}", perm=_SWAP)
        node.outputs[0].metadata_props.update(back.metadata_props)  # a block's tag must outlive `back`
        back.metadata_props.clear()


def _tokens_first_version(value: ir.Value) -> ir.Value | None:
    """Return the value with its tokens first, if the graph has that. A bias or a number serves as it is."""
    if (source := value.producer()) and _is_swap(source, _TO_BATCH_FIRST):
        return operand(source)
    if isinstance(literal(value), float) or (value.const_value and len(value.const_value.shape) == 1):
        return value
    return next((node.outputs[0] for node in value.consumers() if _is_swap(node, _TO_TOKENS_FIRST)), None)


def _is_swap(node: ir.Node, direction: str) -> bool:
    return node.op_type == "Transpose" and direction in str(node.name)


def tag_projections(graph: ir.Graph, shapes: Shapes, dynamic_inputs: Iterable[ir.Value]) -> None:
    """Tag the projections that `join_heads` can serve. This runs at export, while the shapes are known.

    It leaves out attentions with a mask, which would have to be repeated for each head. It also leaves out
    whatever depends on `dynamic_inputs`, because TensorRT always copies a slice whose size varies.
    """
    dynamic: set[ir.Value | None] = set(dynamic_inputs)
    for node in graph:
        if not dynamic.isdisjoint(node.inputs):
            dynamic.update(node.outputs)
    run_once = (runs[0] for runs in tagged(graph, LAYER).values() if len(runs) == 1)
    layers = {node.outputs[0]: node for node in run_once if operand(node) not in dynamic}

    def layer_of(value: ir.Value, batch: int, tokens: int) -> ir.Node | None:
        """Return the layer that projects an operand, if it reads this batch of tokens."""
        if not (projection := _projection_of(value, layers)):
            return None
        leading = shapes.get(projection.layer.metadata_props[LAYER], ())[:-1]
        return projection.layer if leading[:1] == (batch,) and prod(leading[1:]) == tokens else None

    for name, (last, *later_runs) in tagged(graph, ATTENTION).items():
        if later_runs or len(shapes.get(name, ())) != 5 or attention_of(last).mask:
            continue
        batch, _, queries, keys, _ = shapes[name]
        query, key, value = map(layer_of, attention_operands(last), [batch] * 3, (queries, keys, keys))
        if key and value:
            for layer in filter(None, (query, key, value)):
                layer.metadata_props[_PROJECTS] = name


def stacks_in_place(layer: ir.Node) -> bool:
    """Tell whether an attention can read this layer's slice of a stacked product without a copy.

    It cannot if anything follows the product, such as a scale that quantization added.
    """
    return _PROJECTS in layer.metadata_props and layer_span(layer).output is layer.outputs[0]


def flatten_norms(stacked: Iterable[ir.Node]) -> None:
    """Run each LayerNorm that lies between a Transpose and these layers on a matrix.

    With three axes, such a norm may not fuse with its Transpose.
    """
    for norm in {produced_by(layer_span(layer).inputs[0], "LayerNormalization") for layer in stacked}:
        if norm and norm.attributes["axis"].as_int() == -1 and produced_by(operand(norm), "Transpose"):
            x, write = operand(norm), writer(norm, f"{norm.name}/flat")
            norm.replace_input_with(0, write("Flatten", x, axis=-1))
            add_after(norm.outputs[0], "Reshape", f"{norm.name}/as_it_was", write("Shape", x))


def join_heads(graph: ir.Graph, stacked: Container[ir.Node]) -> None:
    """Put batch and heads on one axis in each attention that has a projection among these layers."""
    attentions = tagged(graph, ATTENTION)
    for name, projections in tagged(graph, _PROJECTS).items():
        if layers := {layer.outputs[0]: layer for layer in projections if layer in stacked}:
            _join_heads(attentions[name][0], layers)


def _join_heads(last: ir.Node, stacked: _LayersByOutput) -> None:
    """Rewrite one attention. Its scale moves to the logits, or in FP8 stays where it folds into Q/DQ."""
    first, span = attention_of(last).nodes[0], attention_span(last)
    scalings = [trace_back(value, "Mul")[0] for value in span.inputs[:2]]  # of the query and the key
    operands, sqrt_scale = [*map(operand, scalings), span.inputs[2]], operand(scalings[0], 1)
    uses = [(first, 0), (first, 1), (last, 1)]
    if quantized := operand(first) is not span.inputs[0]:
        uses = [(trace_back(operand(*use), "QuantizeLinear")[0], 0) for use in uses]
    for position, ((node, index), value) in enumerate(zip(uses, operands, strict=True)):
        write = writer(node, f"{last.name}/heads_{position}")
        if projection := _projection_of(value, stacked):
            shape = write("Concat", [0, -1], write("Shape", operand(projection.transpose), start=-1), axis=0)
            by_head = write("Reshape", _tokens_first_product(projection), shape)
            joined = write("Transpose", by_head, perm=_JOINED_PERMS[position])
        else:
            joined = _merge_batch_and_heads(write, value)
        scaled = quantized and position < len(scalings)
        node.replace_input_with(index, write("Mul", joined, sqrt_scale) if scaled else joined)
    if not quantized:
        for role in ("query", "key"):
            add_after(first.outputs[0], "Mul", f"{first.name}/scaled_{role}", sqrt_scale)
    shape = shape_ending(writer(last, f"{last.name}/apart"), operands[0], -1)
    add_after(span.output, "Reshape", f"{last.name}/in_heads", shape)


def _tokens_first_product(projection: _Projection) -> ir.Value:
    """Make the layer compute with its tokens first, and return that product. Its readers see no change."""
    layer, product = projection.layer, projection.layer.outputs[0]
    if projection.batch_first:
        x, write = operand(layer), writer(layer, f"{layer.name}/tokens")
        tokens = write("Reshape", x, write("Concat", [0, -1], write("Shape", x, start=-1), axis=0))
        layer.replace_input_with(0, write("Transpose", tokens, perm=_SWAP))
        shape = shape_ending(write, x, -1)
        back = add_after(product, "Transpose", f"{layer.name}/tokens/back", perm=_SWAP)
        add_after(back, "Reshape", f"{layer.name}/tokens/as_it_was", shape)
    return product
