"""Running a graph in PyTorch one node at a time, on a GPU or a CPU, in memory that is bounded by a node."""

from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from trtcmp._core.graph.collectives import collectives, operation_of, simulate_collective
from trtcmp._core.graph.editing import between, dtype_of, operand, subgraph, values_read
from trtcmp._core.graph.layers import Attention, attentions
from trtcmp._core.graph.operators import compute, computed_as, load
from trtcmp._core.graph.session import PIECE_BYTES, open_session

Values = Mapping[ir.Value, Tensor]


class Evaluator:
    """Computes the same outputs as `open_session`, but leaves each weight on disk until a node uses it.

    It runs the graph in steps. A step is one node, or an entire attention, for which its last node stands.
    """

    def __init__(self, model: ir.Model, device: torch.device, piece_bytes: int = PIECE_BYTES) -> None:
        self.model, self.device, self._piece_bytes = model, device, piece_bytes
        self._positions = {node: position for position, node in enumerate(model.graph)}
        self._attentions = {attention.nodes[-1]: attention for attention in attentions(model.graph)}
        self._inner_nodes = {node for attention in self._attentions.values() for node in attention.nodes[:-1]}

    def bind_inputs(self, feeds: Mapping[str, Tensor]) -> dict[ir.Value, Tensor]:
        """Bind tensors to the graph's inputs by name, on the device and in the types that it computes in."""
        return {
            value: feeds[str(value.name)].to(self.device, computed_as(dtype_of(value)))
            for value in self.model.graph.inputs
        }

    def run(self, *rank_feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run the graph on each rank's feeds, and return the first rank's outputs."""
        return run_together([self] * len(rank_feeds), rank_feeds)

    def steps(self, inputs: Container[ir.Value], outputs: Iterable[ir.Value]) -> list[ir.Node]:
        """Return the steps that compute `outputs` from `inputs`, in graph order."""
        return sorted(between(inputs, outputs) - self._inner_nodes, key=self._positions.__getitem__)

    def step_inputs(self, step: ir.Node) -> list[ir.Value]:
        nodes = self._attentions[step].nodes if step in self._attentions else [step]
        return [value for node in nodes for value in values_read(node) if value.producer() not in nodes]

    def run_step(self, step: ir.Node, computed: Values) -> list[Tensor]:
        operands = {value: self.read(value, computed) for value in self.step_inputs(step)}
        if step in self._attentions:
            return [self._run_attention(self._attentions[step], operands)]
        return self._run_node(step, operands)

    def read(self, value: ir.Value, computed: Values) -> Tensor:
        """Return a computed value, or load a weight."""
        if value in computed:
            return computed[value]
        if value.const_value is None:
            raise ValueError(f"{value.name} is needed, but it is neither a weight nor among the inputs")
        return load(value.const_value, self.device)

    def _run_node(self, node: ir.Node, operands: Values) -> list[Tensor]:
        """Run a node in PyTorch, or on ONNX Runtime if `operators` does not cover it."""
        inputs = [None if value is None else operands[value] for value in node.inputs]
        if (outputs := compute(node, inputs, self.device)) is not None:
            return outputs
        feeds = {value: operands[value].cpu().contiguous().numpy() for value in values_read(node)}
        model = subgraph(self.model, list(feeds), list(node.outputs))
        for value, array in zip(model.graph.inputs, feeds.values(), strict=True):
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        arrays = open_session(model, Path(), optimize=False).run(None, {v.name: a for v, a in feeds.items()})
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def _run_attention(self, attention: Attention, operands: Values) -> Tensor:
        """Run an attention on a few queries at a time, so that its logits stay within the byte limit."""
        sliced = [value for value in (attention.query, attention.mask) if value is not None]
        # Otherwise the MatMuls would copy their other operands again for every piece.
        operands = {value: t if value in sliced else t.contiguous() for value, t in operands.items()}
        *heads, queries, _ = operands[attention.query].shape
        rows = max(1, self._piece_bytes // max(1, 4 * prod(heads) * operands[attention.key].shape[-1]))
        sliced = [v for v in sliced if operands[v].ndim > 1 and operands[v].shape[-2] == queries]

        def piece(start: int) -> Tensor:
            inputs = {**operands, **{v: operands[v][..., start : start + rows, :] for v in sliced}}
            latest: dict[ir.Value, Tensor] = {}  # only the last node's output, so that earlier ones are freed
            for node in attention.nodes:
                latest = {node.outputs[0]: self._run_node(node, ChainMap(latest, inputs))[0]}
            return latest[attention.nodes[-1].outputs[0]]

        return torch.cat([piece(start) for start in range(0, max(1, queries), rows)], -2)


class Walk:
    """One lazy pass through a graph, which runs steps as values are taken and frees each after its last use.

    `outputs` lists a value once for every time that it will be taken. `supplied_later` are the values that
    the caller passes to `give` along the way.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        inputs: Values,
        outputs: Sequence[ir.Value],
        supplied_later: Sequence[ir.Value] = (),
    ) -> None:
        steps = evaluator.steps({*inputs, *supplied_later}, outputs)
        self._evaluator, self._steps, self._held = evaluator, iter(steps), dict(inputs)
        self._uses_left = Counter([*outputs, *(v for step in steps for v in evaluator.step_inputs(step))])

    def supply(self, value: ir.Value, tensor: Tensor) -> None:
        self._held[value] = tensor

    def take(self, values: Sequence[ir.Value]) -> list[Tensor]:
        """Run as far as these values, and return them."""
        while not all(value in self._held or value.producer() is None for value in values):
            self._advance(next(self._steps))
        tensors = [self._evaluator.read(value, self._held) for value in values]
        self._release(values)
        return tensors

    def _advance(self, step: ir.Node) -> None:
        outputs = zip(step.outputs, self._evaluator.run_step(step, self._held), strict=True)
        self._held |= {value: tensor for value, tensor in outputs if self._uses_left[value]}
        self._release(self._evaluator.step_inputs(step))

    def _release(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            self._uses_left[value] -= 1
            if not self._uses_left[value]:
                self._held.pop(value, None)


def run_together(evaluators: Sequence[Evaluator], feeds: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Run each rank's graph on its feeds, and return the first rank's outputs.

    The ranks take turns, each running up to the next collective.
    """
    walks, exchanges = [], [collectives(evaluator.model.graph) for evaluator in evaluators]
    for evaluator, its_feeds, nodes in zip(evaluators, feeds, exchanges, strict=True):
        taken, received = (
            [*map(operand, nodes), *evaluator.model.graph.outputs],
            [n.outputs[0] for n in nodes],
        )
        walks.append(Walk(evaluator, evaluator.bind_inputs(its_feeds), taken, received))
    for nodes in map(list, zip(*exchanges, strict=True)):
        sent = [walk.take([operand(node)])[0] for walk, node in zip(walks, nodes, strict=True)]
        for group in {tuple(node.attributes.get_ints("groups", range(len(walks)))) for node in nodes}:
            results = simulate_collective(operation_of(nodes[0]), [sent[rank] for rank in group])
            for rank, tensor in zip(group, results, strict=True):
                walks[rank].supply(nodes[rank].outputs[0], tensor)
    outputs = list(evaluators[0].model.graph.outputs)
    return {str(value.name): tensor for value, tensor in zip(outputs, walks[0].take(outputs), strict=True)}
