"""Follows a graph's values from the layers that are split by columns to those that are split by rows.

A rank computes some columns of a layer, and so holds a share of its output. That share passes through
activations, reshapes and attention, until another layer multiplies it by the matching rows. An all-reduce
then adds up the ranks' products. If a share meets a node that cannot take one, the graph is followed again
with that layer whole. A large layer with no partner, such as a modulation, has its columns put together at
once.

This module only decides. `RankGraph` makes the edits, once the last pass has settled every rank's share.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from math import prod

import onnx_ir as ir

from trtcmp._core.graph.collectives import OPERATOR
from trtcmp._core.graph.editing import operand
from trtcmp._core.graph.layers import (
    ATTENTION,
    LAYER,
    QUANTIZING_OPS,
    attention_of,
    attentions,
    layer_span,
    tagged,
)
from trtcmp._leaves.tensor_parallel.pairs import finds_token_scale, first_of_pairs, is_linear, layer_depths
from trtcmp._leaves.tensor_parallel.rank_graph import RankGraph
from trtcmp._leaves.tensor_parallel.shares import Features, Sharding, Unsplittable

_ELEMENTWISE = {
    *"Abs Add Cast Clip Div Erf Exp Gelu Identity LeakyRelu Max Min Mul Neg Pow Reciprocal Relu".split(),  # noqa: SIM905
    *("Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh", "Where", *QUANTIZING_OPS),
}
_Use = tuple[ir.Node, int]  # a node, and the index of one of its inputs


@dataclass
class Observed:
    """What one call of the unsplit graph showed, by the names of its values."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    integers: dict[str, list[int]] = field(default_factory=dict)  # of short tensors, such as axes and bounds


@dataclass
class Decisions:
    """What each pass over the graph learns for the next. The ranks share it."""

    failures: dict[str, int] = field(default_factory=dict)  # how often a layer's share could not be followed
    cuts: dict[str, set[Fraction]] = field(default_factory=dict)  # where its output is sliced, as by GEGLU


def shard(rank_graph: RankGraph, observed: Observed, decisions: Decisions) -> None:
    """Turn the graph into that of one rank."""
    while not (attempt := _Pass(rank_graph, observed, decisions)).is_settled():
        pass
    for edit in attempt.edits:
        edit()


class _Pass:
    """One pass over the graph, with the decisions as they stand."""

    def __init__(self, rank_graph: RankGraph, observed: Observed, decisions: Decisions) -> None:
        self._rank, self._observed, self._decisions = rank_graph, observed, decisions
        self._graph = graph = rank_graph.graph
        self._depths, self._layers = layer_depths(graph), tagged(graph, LAYER)
        self._paired = first_of_pairs(graph, self._depths)
        self._shardings: dict[ir.Value, Sharding] = {}
        self._weights: dict[ir.Value, Sharding] = {}
        self._columns: list[tuple[str, Sharding]] = []
        self._to_gather: dict[ir.Value, ir.Node] = {}  # the outputs of layers that have no partner
        self._failed: set[str] = set()
        self._found_cuts = False
        self.edits: list[Callable[[], None]] = []

    def is_settled(self) -> bool:
        """Follow the graph, and return whether that changed none of the decisions."""
        inner = {node for attention in attentions(self._graph) for node in attention.nodes[:-1]}
        for node in (node for node in self._graph if node not in inner):
            nodes = attention_of(node).nodes if ATTENTION in node.metadata_props else [node]
            uses = [(n, i) for n in nodes for i, v in enumerate(n.inputs) if v and v.producer() not in nodes]
            try:
                self._visit(node, uses)
            except Unsplittable:
                self._failed |= {node.metadata_props[LAYER]} if is_linear(node) else set()
                self._fail(operand(*use) for use in uses)
        self._fail(self._graph.outputs)
        for layer, sharding in self._columns:
            if any(features.root.units < self._rank.ranks for _, features in sharding.sections):
                self._failed.add(layer)
        if not self._found_cuts:  # or the failures may only be for lack of those
            for layer in self._failed:
                self._decisions.failures[layer] = self._decisions.failures.get(layer, 0) + 1
        return not (self._failed or self._found_cuts)

    def _fail(self, values: Iterable[ir.Value]) -> None:
        for sharding in filter(None, map(self._shardings.get, values)):
            self._failed.update(*(features.root.layers for _, features in sharding.sections))

    def _visit(self, node: ir.Node, uses: Sequence[_Use]) -> None:
        sharding = next(filter(None, (self._shardings.get(operand(*use)) for use in uses)), None)
        is_repeated = any(one.repeats > 1 for use in uses if (one := self._shardings.get(operand(*use))))
        if is_repeated and node.op_type not in ("Reshape", "Transpose"):
            raise Unsplittable
        if is_linear(node):
            results = [self._by_rows(node, sharding) if sharding else self._by_columns(node)]
        elif sharding is None:
            return
        elif ATTENTION in node.metadata_props:
            results = [self._by_heads(node, uses, sharding)]
        elif node.op_type in _ELEMENTWISE:
            results = [self._alike(uses, sharding)] * len(node.outputs)
        elif node.op_type == "Concat":
            results = [self._concat(node, sharding)]
        elif operand(node) not in self._shardings:
            raise Unsplittable
        elif node.op_type in ("Slice", "Split") and sharding.axis in self._axes(node):
            results = [*self._cut(node, sharding)]
        else:
            results = [self._rearranged(node, sharding)] * len(node.outputs)
        for value, result in zip(node.outputs, results, strict=True):
            if result and value in self._to_gather:
                self._edit(self._rank.gather, self._to_gather[value], result, self._shape(value))
            elif result:
                self._shardings[value] = result
                result.seen_at(self._size(value, result.axis))

    def _by_columns(self, node: ir.Node) -> Sharding | None:
        """Split a layer's outputs, if it has a partner, or if its weight is larger than its output."""
        layer, (*rows, inputs) = node.metadata_props[LAYER], self._shape(operand(node))
        ways = ["pair"] * (layer in self._paired) + ["gather"] * (inputs > prod(rows))
        if not (ways := ways[self._decisions.failures.get(layer, 0) :]):
            return None
        if ways[0] == "gather":
            self._to_gather[layer_span(node).output] = node
        size, cuts = self._size(node.outputs[0], -1), self._decisions.cuts.get(layer, ())
        bounds = pairwise(sorted({Fraction(0), *(cuts if ways[0] == "pair" else ()), Fraction(1)}))
        sharding = Sharding(-1, tuple((b - a, Features(layer, size, a, b)) for a, b in bounds))
        self._columns.append((layer, sharding))
        self._narrow(node, 1, sharding.along(-2 if node.attributes.get_int("transB") else -1))
        if len(node.inputs) > 2:
            self._narrow(node, 2, sharding)
        self._edit(self._rank.count_share, layer, sharding, size)
        return sharding

    def _by_rows(self, node: ir.Node, sharding: Sharding) -> Sharding | None:
        """Split a layer's inputs. Its output is whole, once the ranks have added theirs up."""
        if sharding.axis != -1 or self._shardings.get(operand(node)) is not sharding:
            raise Unsplittable
        self._narrow(node, 1, sharding.along(-1 if node.attributes.get_int("transB") else -2))
        self._edit(
            self._rank.count_share, node.metadata_props[LAYER], sharding, self._size(operand(node), -1)
        )
        self._edit(self._rank.add_up_products, node, self._shape(layer_span(node).output))
        return None

    def _by_heads(self, last: ir.Node, uses: Sequence[_Use], sharding: Sharding) -> Sharding:
        if sharding.axis >= -2:
            raise Unsplittable
        for _, features in self._alike(uses, sharding).sections:
            features.root.are_heads = True
        heads = self._size(last.outputs[0], sharding.axis)
        self._edit(self._rank.count_share, last.metadata_props[ATTENTION], sharding, heads)
        return sharding

    def _alike(self, uses: Iterable[_Use], sharding: Sharding) -> Sharding:
        """Give all of these operands the same sharding."""
        for node, index in uses:
            if other := self._shardings.get(operand(node, index)):
                sharding.join(other)
            else:
                self._narrow(node, index, sharding)
        return sharding

    def _narrow(self, node: ir.Node, index: int, sharding: Sharding) -> None:
        """Have a node take only a rank's share of a whole operand, which is cut at its source if possible."""
        value = operand(node, index)
        if (size := self._size(value, sharding.axis)) == 1:  # it is broadcast
            return
        sharding.seen_at(size)
        source, is_private = value.producer(), len(value.uses()) == 1 and not value.is_graph_output()
        if value in self._weights:  # its layer runs more than once
            self._weights[value].join(sharding)
        elif value.is_initializer() and (is_private or str(value.name).rpartition(".")[0] in self._layers):
            self._weights[value] = sharding
            self._edit(self._rank.slice_weight, value, sharding, size)
        elif source and is_private and source.op_type == "Transpose":
            order = self._permutation(source)
            self._narrow(source, 0, sharding.along(order[sharding.axis] - len(order)))
        elif source and is_private and source.op_type in _ELEMENTWISE and len(source.outputs) == 1:
            for position in (i for i, other in enumerate(source.inputs) if other):
                by_channel = (
                    source.op_type in QUANTIZING_OPS and len(self._shape(operand(source, position))) == 1
                )
                if not by_channel:
                    self._narrow(source, position, sharding)
                elif self._axes(source) == [sharding.axis]:
                    self._narrow(source, position, sharding.along(-1))
        elif not self._depths.get(value):  # such as a table of rotary positions
            self._edit(self._rank.slice_operand, node, index, sharding, size)
        else:
            raise Unsplittable

    def _concat(self, node: ir.Node, sharding: Sharding) -> Sharding:
        if self._axes(node) != [sharding.axis]:
            return self._alike(((node, index) for index in range(len(node.inputs))), sharding)
        sections, total = [], self._size(node.outputs[0], sharding.axis)
        for value in filter(None, node.inputs):
            if (part := self._shardings.get(value)) is None or part.axis != sharding.axis:
                raise Unsplittable
            weight = Fraction(self._size(value, part.axis), total)
            sections += [(share * weight, features) for share, features in part.sections]
        return Sharding(sharding.axis, tuple(sections))

    def _cut(self, node: ir.Node, sharding: Sharding) -> list[Sharding]:
        """Follow a Slice or a Split of the divided axis. A section that it cuts is two in the next pass."""
        size = self._size(operand(node), sharding.axis)
        lengths = [self._size(value, sharding.axis) for value in node.outputs]
        start = 0
        if node.op_type == "Slice":
            if len(self._axes(node)) > 1 or self._integers(node, 4) not in ([], [1]):
                raise Unsplittable
            start = slice(self._integers(node, 1)[0], None).indices(size)[0]
        bounds = [Fraction(bound, size) for bound in accumulate(lengths, initial=start)]
        for first, last, features in sharding.spans():
            for share in ((bound - first) / (last - first) for bound in bounds if first < bound < last):
                cut = features.start + share * (features.end - features.start)
                self._decisions.cuts.setdefault(features.layer, set()).add(cut)
                self._found_cuts = True
        parts = [sharding.between(*pair) for pair in pairwise(bounds)]
        self._edit(self._rank.move_bounds, node, sharding, size, bounds)
        return parts

    def _rearranged(self, node: ir.Node, sharding: Sharding) -> Sharding | None:
        """Follow a node that has one divided operand. Return None if its result is whole."""
        op, axis = node.op_type, sharding.axis
        before, after = self._shape(operand(node)), self._shape(node.outputs[0])
        if op == "Shape":
            self._edit(self._rank.report_whole_shape, node, sharding, before)
            return None
        if op == "Transpose":
            return sharding.along(self._permutation(node).index(len(before) + axis) - len(before))
        if op in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            return self._reshaped(node, sharding)
        if op == "Expand":
            self._edit(self._rank.resize_target, node, sharding, after[axis], len(self._integers(node, 1)))
            return sharding
        if axis not in (axes := self._axes(node)):
            if (dropped := len(before) - len(after)) and len(axes) > 1:
                raise Unsplittable
            return sharding.along(axis + dropped * (axes[0] > axis))
        if op == "ReduceMean":  # as in a norm across heads
            self._edit(self._rank.add_up_means, node, sharding, before[axis], after)
        elif not finds_token_scale(node):
            raise Unsplittable
        return None

    def _reshaped(self, node: ir.Node, sharding: Sharding) -> Sharding:
        """Follow the divided axis to the outermost of the axes that it becomes, such as that of the heads."""
        before, after = self._shape(operand(node)), self._shape(node.outputs[0])
        blocks = prod(before[: sharding.axis]) * sharding.repeats
        position = max(index for index in range(len(after)) if prod(after[:index]) <= blocks)
        repeats, remainder = divmod(blocks, prod(after[:position]))
        sharding = replace(sharding, axis=position - len(after), repeats=repeats)
        is_inferred = node.op_type != "Reshape" or self._integers(node, 1)[position] == -1
        if remainder or (repeats > 1 and not is_inferred):  # the batch may vary
            raise Unsplittable
        if not is_inferred:
            self._edit(self._rank.resize_target, node, sharding, after[position], len(after))
        return sharding

    def _axes(self, node: ir.Node) -> list[int]:
        """Return the axes of its first operand that a node works along, counted from the end."""
        op, rank = node.op_type, len(self._shape(operand(node)))
        axes: Iterable[int]
        if op in ("Concat", "Split", "Gather", OPERATOR, *QUANTIZING_OPS):
            axes = [node.attributes.get_int("axis", int(op in QUANTIZING_OPS))]
        elif op == "Slice":
            axes = self._integers(node, 3) or range(len(self._integers(node, 1)))
        elif op.startswith("Reduce"):
            axes = self._integers(node, 1) or range(rank)
        elif op == "LayerNormalization":
            axes = range(node.attributes.get_int("axis", -1) % rank, rank)
        else:
            raise Unsplittable
        return [axis % rank - rank for axis in axes]

    def _permutation(self, transpose: ir.Node) -> list[int]:
        reversal = range(len(self._shape(operand(transpose))))[::-1]
        return list(transpose.attributes.get_ints("perm", reversal))

    def _integers(self, node: ir.Node, index: int) -> list[int]:
        value = node.inputs[index] if index < len(node.inputs) else None
        if value and value.name not in self._observed.integers:
            raise Unsplittable
        return self._observed.integers[str(value.name)] if value else []

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self._observed.shapes[str(value.name)]

    def _size(self, value: ir.Value, axis: int) -> int:
        return shape[axis] if len(shape := self._shape(value)) >= -axis else 1

    def _edit(self, method: Callable[..., None], *arguments: object) -> None:
        self.edits.append(partial(method, *arguments))
