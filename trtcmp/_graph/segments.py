"""One rank of a split graph on ONNX Runtime, which has no collectives: it runs the parts between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcmp._graph.collectives import collectives, operation_of
from trtcmp._graph.editing import between, dtype_of, operand, subgraph, values_read
from trtcmp._graph.session import open_session

Exchange = Callable[[str, np.ndarray], np.ndarray]  # takes the collective's operation


@dataclass(frozen=True)
class _Segment:
    session: Any
    inputs: list[str]
    outputs: list[str]
    exchanges: list[tuple[str, str, str]]  # that follow it: the operation, its operand and its result


class SplitSession:
    """Takes and returns what a session of `open_session` does."""

    def __init__(
        self, model: ir.Model, folder: Path, *, optimize: bool, exchange: Exchange | None = None
    ) -> None:
        """Without `exchange`, it can only show that the graph is valid."""
        self._exchange = exchange
        self._segments: list[_Segment] = []
        types = {value.name: dtype_of(value) for value in model.graph.inputs}
        for inputs, outputs, following in _cuts(model.graph):
            part = subgraph(model, inputs, outputs, tags=True)
            for value in part.graph.inputs:
                value.type = ir.TensorType(types[value.name])
            session = open_session(part, folder, optimize=optimize)
            for output in session.get_outputs():  # as "tensor(float)"
                types[output.name] = ir.DataType[output.type[len("tensor(") : -1].upper()]
            exchanges = [(operation_of(n), *_names([operand(n), n.outputs[0]])) for n in following]
            types |= {result: types[given] for _, given, result in exchanges}
            self._segments.append(_Segment(session, _names(inputs), _names(outputs), exchanges))  # type: ignore[arg-type]
        self._last_use = {name: each for each in self._segments for name in each.inputs}

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[np.ndarray]:
        assert self._exchange is not None
        held = dict(feeds)
        for segment in self._segments:
            found = segment.session.run(segment.outputs, {name: held[name] for name in segment.inputs})
            held.update(zip(segment.outputs, found, strict=True))
            held |= {result: self._exchange(kind, held[given]) for kind, given, result in segment.exchanges}
            held = {
                n: t for n, t in held.items() if n in names or self._last_use.get(n, segment) is not segment
            }
        return [held[name] for name in names]


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _cuts(graph: ir.Graph) -> Iterator[tuple[list[ir.Value], list[ir.Value], list[ir.Node]]]:
    """Each segment's inputs and outputs, and the collectives that follow it.

    What depends on no input, as a weight does, is computed again by each segment that needs it.
    """
    exchanging = collectives(graph)
    depths = dict.fromkeys(graph.inputs, 0)  # of what depends on an input: how many collectives lie between
    for node in graph:
        if sources := [depths[value] for value in values_read(node) if value in depths]:
            depths |= dict.fromkeys(node.outputs, max(sources) + (node in exchanging))

    def depth(node: ir.Node) -> int:
        return depths[node.outputs[0]]

    rounds = [list(nodes) for _, nodes in groupby(sorted(exchanging, key=depth), depth)]
    known = set(graph.inputs)
    for following in (*rounds, []):
        wanted = [operand(node) for node in following] or list(graph.outputs)
        nodes = between(known, wanted)
        made = (value for node in graph if node in nodes for value in node.outputs if value in depths)
        outputs = [value for value in made if value.is_graph_output() or not nodes >= {*value.consumers()}]
        read = {value for node in nodes for value in values_read(node)}
        yield sorted(read & known, key=lambda value: str(value.name)), outputs, following
        known.update(outputs, (node.outputs[0] for node in following))
