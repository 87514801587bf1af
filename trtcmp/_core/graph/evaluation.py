"""Running a graph a node at a time, on a GPU or a CPU, so that its size does not decide the memory."""

from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from trtcmp._core.graph.collectives import collectives, operation_of, results
from trtcmp._core.graph.editing import between, operand, subgraph, values_read
from trtcmp._core.graph.layers import Attention, attentions
from trtcmp._core.graph.operators import compute, load
from trtcmp._core.graph.session import PIECE_BYTES, open_session


class Evaluator:
    """Computes what `open_session` would. Each weight stays on disk until a node uses it."""

    def __init__(self, model: ir.Model, device: torch.device, piece_bytes: int = PIECE_BYTES) -> None:
        self.model, self.device, self._piece_bytes = model, device, piece_bytes
        self._order = {node: position for position, node in enumerate(model.graph)}
        self._attentions = {each.nodes[-1]: each for each in attentions(model.graph)}
        self._in_pieces = {node for each in self._attentions.values() for node in each.nodes[:-1]}

    def given(self, feeds: Mapping[str, Tensor]) -> dict[ir.Value, Tensor]:
        return {value: feeds[str(value.name)].to(self.device) for value in self.model.graph.inputs}

    def run(self, *feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From each rank's feeds, the first one's outputs. They take turns, up to each collective."""
        outputs, exchanges = list(self.model.graph.outputs), collectives(self.model.graph)
        wanted, received = [*map(operand, exchanges), *outputs], [node.outputs[0] for node in exchanges]
        walks = [Walk(self, self.given(each), wanted, received) for each in feeds]
        for node in exchanges:
            sent = [walk.take([operand(node)])[0] for walk in walks]
            for walk, tensor in zip(walks, results(operation_of(node), sent), strict=True):
                walk.give(node.outputs[0], tensor)
        return {str(value.name): t for value, t in zip(outputs, walks[0].take(outputs), strict=True)}

    def steps(self, known: Container[ir.Value], wanted: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes to run, in the graph's order. The last node of an attention stands for all of it."""
        return sorted(between(known, wanted) - self._in_pieces, key=self._order.__getitem__)

    def reads(self, node: ir.Node) -> list[ir.Value]:
        nodes = self._attentions[node].nodes if node in self._attentions else [node]
        return [value for each in nodes for value in values_read(each) if value.producer() not in nodes]

    def step(self, node: ir.Node, held: Mapping[ir.Value, Tensor]) -> list[Tensor]:
        known = {value: self.read(value, held) for value in self.reads(node)}
        if node in self._attentions:
            return [self._attend(self._attentions[node], known)]
        return self._compute(node, known)

    def read(self, value: ir.Value, held: Mapping[ir.Value, Tensor]) -> Tensor:
        if value in held:
            return held[value]
        if value.const_value is None:
            raise ValueError(f"{value.name} is needed, and was not given")
        return load(value.const_value, self.device)

    def _compute(self, node: ir.Node, known: Mapping[ir.Value, Tensor]) -> list[Tensor]:
        inputs = [None if value is None else known[value] for value in node.inputs]
        if (outputs := compute(node, inputs, self.device)) is not None:
            return outputs
        feeds = {value: known[value].cpu().contiguous().numpy() for value in values_read(node)}
        part = subgraph(self.model, list(feeds), list(node.outputs))
        for value, array in zip(part.graph.inputs, feeds.values(), strict=True):
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        arrays = open_session(part, Path(), optimize=False).run(None, {v.name: a for v, a in feeds.items()})
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def _attend(self, attention: Attention, known: Mapping[ir.Value, Tensor]) -> Tensor:
        cut = [value for value in (attention.query, attention.mask) if value is not None]
        # Or the products would copy their other operands again for every piece.
        known = {value: tensor if value in cut else tensor.contiguous() for value, tensor in known.items()}
        *heads, count, _ = known[attention.query].shape
        rows = max(1, self._piece_bytes // max(1, 4 * prod(heads) * known[attention.key].shape[-1]))
        cut = [value for value in cut if known[value].ndim > 1 and known[value].shape[-2] == count]

        def piece(start: int) -> Tensor:
            latest = {value: known[value][..., start : start + rows, :] for value in cut}
            operands = {**known, **latest}
            for node in attention.nodes:
                latest = {node.outputs[0]: self._compute(node, ChainMap(latest, operands))[0]}
            return latest[attention.nodes[-1].outputs[0]]

        return torch.cat([piece(start) for start in range(0, max(1, count), rows)], -2)


class Walk:
    """One pass from `given` to `wanted`, in the graph's order. A value is held until its last use."""

    def __init__(
        self,
        evaluator: Evaluator,
        given: Mapping[ir.Value, Tensor],
        wanted: Sequence[ir.Value],
        given_later: Sequence[ir.Value] = (),
    ) -> None:
        """`wanted` has a value once for every time that it will be taken."""
        nodes = evaluator.steps({*given, *given_later}, wanted)
        self._evaluator, self._nodes, self._held = evaluator, iter(nodes), dict(given)
        self._uses = Counter([*wanted, *(value for node in nodes for value in evaluator.reads(node))])

    def give(self, value: ir.Value, tensor: Tensor) -> None:
        self._held[value] = tensor

    def take(self, values: Sequence[ir.Value]) -> list[Tensor]:
        while not all(value in self._held or value.producer() is None for value in values):
            self._advance(next(self._nodes))
        found = [self._evaluator.read(value, self._held) for value in values]
        self._used(values)
        return found

    def _advance(self, node: ir.Node) -> None:
        outputs = zip(node.outputs, self._evaluator.step(node, self._held), strict=True)
        self._held |= {value: tensor for value, tensor in outputs if self._uses[value]}
        self._used(self._evaluator.reads(node))

    def _used(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            self._uses[value] -= 1
            if not self._uses[value]:
                self._held.pop(value, None)
