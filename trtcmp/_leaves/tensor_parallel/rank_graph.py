"""The edits that turn a graph into one rank's. sharding.py decides which to make."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from math import prod

import numpy as np
import onnx_ir as ir

from trtcmp._bundle.manifest import WeightSlice
from trtcmp._core.graph.collectives import ALL_REDUCE, DOMAIN, OPERATOR, attributes, collectives, operation_of
from trtcmp._core.graph.editing import add_after, literal, operand, tensor_of, writer
from trtcmp._core.graph.layers import AFTER, LAYER, layer_span
from trtcmp._leaves.tensor_parallel.shares import Sharding


class RankGraph:
    """The graph of the rank at `place` in a team. Each `ranks` neighbours there share the weights.

    A team is larger than that if it splits the tokens too.
    """

    def __init__(self, model: ir.Model, place: int, ranks: int, team_size: int) -> None:
        self.graph, self.rank, self.ranks = model.graph, place % ranks, ranks
        self.slices: dict[str, WeightSlice] = {}  # the part of each initializer that this rank keeps
        self.shares: dict[str, float] = {}  # of the work of each layer and attention that is split
        self.reduced_values = 0  # in the all-reduces of one call
        self.graph.opset_imports[DOMAIN] = 1
        first = place - self.rank
        self._neighbours = range(first, first + ranks) if team_size > ranks else None
        for node in collectives(self.graph):  # these are now among the ranks that have the same weights
            members = range(self.rank, team_size, ranks)
            for attribute in ir.convenience.convert_attributes(attributes(operation_of(node), members)):
                node.attributes.add(attribute)

    def count_share(self, module: str, sharding: Sharding, size: int) -> None:
        self.shares[module] = self._length(sharding, size) / size

    def slice_weight(self, weight: ir.Value, sharding: Sharding, size: int) -> None:
        self.slices[str(weight.name)] = WeightSlice(axis=sharding.axis, ranges=self._ranges(sharding, size))

    def slice_operand(self, node: ir.Node, index: int, sharding: Sharding, size: int) -> None:
        write, whole = writer(node, f"{node.name}/share_{index}"), operand(node, index)
        parts = [write("Slice", whole, [a], [b], [sharding.axis]) for a, b in self._ranges(sharding, size)]
        node.replace_input_with(index, write("Concat", *parts, axis=sharding.axis) if parts[1:] else parts[0])

    def resize_target(self, node: ir.Node, sharding: Sharding, size: int, target_length: int) -> None:
        """Put this rank's length of the axis into the shape that a Reshape or an Expand makes."""
        write, target = writer(node, f"{node.name}/share"), operand(node, 1)
        if (position := target_length + sharding.axis) < 0:
            return
        if sizes := literal(target):
            sizes[position] = self._length(sharding, size)
            resized = write("Constant", value=ir.Tensor(np.array(sizes)))
        else:
            parts = [write("Slice", target, [0], [position])] if position else []
            parts.append(write("Constant", value=ir.Tensor(np.array([self._length(sharding, size)]))))
            parts += [write("Slice", target, [position + 1], [target_length])] if sharding.axis < -1 else []
            resized = write("Concat", *parts, axis=0)
        node.replace_input_with(1, resized)

    def report_whole_shape(self, node: ir.Node, sharding: Sharding, shape: Sequence[int]) -> None:
        """Have a Shape give the unsplit size, so that whatever is computed from it stays as it was."""
        missing = np.zeros(len(shape), np.int64)
        missing[sharding.axis] = shape[sharding.axis] - self._length(sharding, shape[sharding.axis])
        if (missing := missing[node.attributes.get_int("start") : node.attributes.get_int("end")]).any():
            constant = writer(node, f"{node.name}/missing")("Constant", value=ir.Tensor(missing))
            add_after(node.outputs[0], "Add", f"{node.name}/whole", constant)

    def move_bounds(self, node: ir.Node, sharding: Sharding, size: int, bounds: Sequence[Fraction]) -> None:
        """Have a Slice or a Split cut this rank's share where it cut the whole."""
        held = self._ranges(sharding, size)
        local = [sum(b - a for a, b in held if b <= bound * size) for bound in bounds]
        operands = (
            [[b - a for a, b in pairwise(local)]] if node.op_type == "Split" else [local[:1], local[1:]]
        )
        node.attributes.pop("num_outputs", None)
        node.resize_inputs(max(len(node.inputs), 2))
        write = writer(node, f"{node.name}/share")
        for index, numbers in enumerate(operands, start=1):
            node.replace_input_with(index, write("Constant", value=ir.Tensor(np.array(numbers))))

    def add_up_products(self, layer: ir.Node, shape: Sequence[int]) -> None:
        """End a layer that is split by rows. Any scale by token has been applied by then."""
        self._all_reduce(layer_span(layer).output, f"{layer.name}/sum", shape)
        if self.rank and (bias := self.graph.initializers.get(f"{layer.metadata_props[LAYER]}.bias")):
            bias.const_value = ir.Tensor(
                np.zeros(tensor_of(bias).shape.numpy(), tensor_of(bias).dtype.numpy())
            )
        # A quantizer of the product was calibrated on the whole sum, whose range a part of it may exceed.
        for quantizer in (node for node in layer.successors() if node.name == f"{layer.name}{AFTER}Q"):
            quantizer.successors()[0].outputs[0].replace_all_uses_with(operand(quantizer))

    def add_up_means(self, node: ir.Node, sharding: Sharding, size: int, shape: Sequence[int]) -> None:
        write = writer(node, f"{node.name}/share")
        share = write("CastLike", self._length(sharding, size) / size, operand(node))
        weighted = add_after(node.outputs[0], "Mul", f"{node.name}/weighted", share)
        self._all_reduce(weighted, f"{node.name}/sum", shape)

    def gather(self, layer: ir.Node, sharding: Sharding, shape: Sequence[int]) -> None:
        """Put a layer's columns together. As a sum of padded parts, that works for parts of any lengths."""
        ((start, end),), write = self._ranges(sharding, shape[-1]), writer(layer, f"{layer.name}/columns")
        pads = np.zeros((2, len(shape)), np.int64)
        pads[:, -1] = start, shape[-1] - end
        constant, part = write("Constant", value=ir.Tensor(pads.flatten())), layer_span(layer).output
        self._all_reduce(add_after(part, "Pad", f"{layer.name}/padded", constant), f"{layer.name}/sum", shape)
        part.shape = None

    def _all_reduce(self, value: ir.Value, name: str, shape: Sequence[int]) -> None:
        result = add_after(value, OPERATOR, name, **attributes(ALL_REDUCE, self._neighbours or self.ranks))
        node = result.producer()
        assert node is not None
        node.domain = DOMAIN
        self.reduced_values += prod(shape)

    def _ranges(self, sharding: Sharding, size: int) -> tuple[tuple[int, int], ...]:
        return sharding.ranges(size, self.rank, self.ranks)

    def _length(self, sharding: Sharding, size: int) -> int:
        return sum(end - start for start, end in self._ranges(sharding, size))
