"""Running a graph on a CPU a few layers at a time, so that its size does not decide the memory."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcmp._bundle.manifest import Layer, Signature
from trtcmp._diagnose import nvfp4
from trtcmp._graph.editing import subgraph
from trtcmp._graph.files import load_graph
from trtcmp._graph.layers import (
    ATTENTION,
    BLOCK,
    LAYER,
    Span,
    attention_span,
    block_outputs,
    layer_span,
    quantized_nodes,
    tagged,
)
from trtcmp._graph.session import open_session

Arrays = Mapping[str, np.ndarray]
Key = tuple[str, str, int]  # the tag, the module, and which of its runs or outputs

_VALUE_BYTES = 4
_LOGIT_COPIES = 3  # the product, the masked product and the softmax


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    folder: Path
    spans: dict[Key, Span]  # in the order in which they finish. A block's has no inputs.
    in_nvfp4: dict[Key, ir.Node]

    @classmethod
    def load(cls, path: Path) -> "Graph":
        model = load_graph(path)
        spans: dict[Key, Span] = {}
        for tag, span_of in ((LAYER, layer_span), (ATTENTION, attention_span)):
            for name, runs in tagged(model.graph, tag).items():
                spans |= {(tag, name, index): span_of(node) for index, node in enumerate(runs)}
        counts: dict[str, int] = {}
        for name, value in block_outputs(model.graph):
            counts[name] = counts.get(name, -1) + 1
            spans[BLOCK, name, counts[name]] = Span([], value)
        order = {value: position for position, node in enumerate(model.graph) for value in node.outputs}
        precisions = quantized_nodes(model.graph)
        in_nvfp4 = {
            (LAYER, name, index): node
            for name, runs in tagged(model.graph, LAYER).items()
            for index, node in enumerate(runs)
            if precisions.get(name) == "nvfp4"
        }
        spans = dict(sorted(spans.items(), key=lambda item: order[item[1].output]))
        return cls(model, path.parent, spans, in_nvfp4)

    def run_span(self, key: Key, inputs: Sequence[np.ndarray], budget_bytes: int) -> np.ndarray:
        """One layer alone. An attention takes as many queries at a time as its logits have room for."""
        if key in self.in_nvfp4:
            return nvfp4.run_layer(self.in_nvfp4[key], inputs[0])
        span = self.spans[key]
        run = _Part(self, dict(zip(span.inputs, inputs, strict=True)), [span.output])
        if key[0] != ATTENTION:
            return run(inputs)[0]
        query, keys, values, *masks = inputs
        count = query.shape[-2]
        row_bytes = prod(query.shape[:-2]) * keys.shape[-1] * _VALUE_BYTES * _LOGIT_COPIES
        rows = max(1, budget_bytes // row_bytes)

        def piece(start: int) -> np.ndarray:
            chosen = np.s_[..., start : start + rows, :]
            cut = [mask[chosen] if mask.ndim > 1 and mask.shape[-2] == count else mask for mask in masks]
            return run([query[chosen], keys, values, *cut])[0]

        return np.concatenate([piece(start) for start in range(0, count, rows)], axis=-2)


class _Part:
    """A session for the nodes between some values."""

    def __init__(self, graph: Graph, given: Mapping[ir.Value, np.ndarray], outputs: list[ir.Value]) -> None:
        part = subgraph(graph.model, list(given), outputs)
        for value, array in zip(part.graph.inputs, given.values(), strict=True):
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        self._names = [value.name for value in given]
        self._session = open_session(part, graph.folder, optimize=False)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(self._names, inputs, strict=True)))


class Walk:
    """One call of a graph, past `keys`. Each node runs once, and a value is held until its last use."""

    def __init__(self, graph: Graph, keys: Sequence[Key], feeds: Arrays, budget_bytes: int) -> None:
        self._graph, self._budget_bytes = graph, budget_bytes
        self._held = {value: feeds[str(value.name)] for value in graph.model.graph.inputs}
        self._done: set[ir.Node] = set()
        self._asks = Counter(value for key in keys for value in _ends(graph.spans[key]))  # still to come

    def through(self, keys: Sequence[Key]) -> dict[Key, tuple[list[np.ndarray], np.ndarray]]:
        """The inputs and the output of each of the next spans."""
        if len(keys) > 1 and not self._graph.in_nvfp4.keys().isdisjoint(keys):
            return {key: self.through([key])[key] for key in keys}
        spans = [self._graph.spans[key] for key in keys]
        wanted = [value for span in spans for value in _ends(span)]
        self._asks.subtract(wanted)
        if len(keys) == 1 and (keys[0][0] == ATTENTION or keys[0] in self._graph.in_nvfp4):
            inputs = self.get(spans[0].inputs)
            found = dict(zip(spans[0].inputs, inputs, strict=True))
            found[spans[0].output] = self._graph.run_span(keys[0], inputs, self._budget_bytes)
            self._finish(between(set(spans[0].inputs), [spans[0].output])[0], found)
        else:
            found = dict(zip(wanted, self.get(wanted), strict=True))
        return {
            key: ([found[value] for value in span.inputs], found[span.output])
            for key, span in zip(keys, spans, strict=True)
        }

    def get(self, wanted: Sequence[ir.Value]) -> list[np.ndarray]:
        found = {value: self._held[value] for value in wanted if value in self._held}
        if missing := [value for value in dict.fromkeys(wanted) if value not in found]:
            nodes, used = between(self._held, missing)
            live = (value for node in nodes for value in node.outputs if self._is_needed(value, nodes))
            outputs = list(dict.fromkeys([*missing, *live]))
            given = {value: self._held[value] for value in used}
            arrays = _Part(self._graph, given, outputs)(list(given.values()))
            found |= dict(zip(outputs, arrays, strict=True))
            self._finish(nodes, found)
        return [found[value] for value in wanted]

    def _is_needed(self, value: ir.Value, running: Mapping[ir.Node, None]) -> bool:
        if value.is_graph_output() or self._asks[value] > 0:
            return True
        return any(node not in self._done and node not in running for node in value.consumers())

    def _finish(self, nodes: Mapping[ir.Node, None], found: Mapping[ir.Value, np.ndarray]) -> None:
        self._done.update(nodes)
        self._held = {v: array for v, array in {**self._held, **found}.items() if self._is_needed(v, {})}


def _ends(span: Span) -> list[ir.Value]:
    return [*span.inputs, span.output]


def between(
    known: Container[ir.Value], wanted: Sequence[ir.Value]
) -> tuple[dict[ir.Node, None], dict[ir.Value, None]]:
    """The nodes that compute `wanted`, and the known values that they start from."""
    nodes: dict[ir.Node, None] = {}
    used: dict[ir.Value, None] = {}
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value in known:
            used[value] = None
        elif (node := value.producer()) is not None and node not in nodes:
            nodes[node] = None
            pending += [given for given in node.inputs if given is not None]
    return nodes, used


def growth(signature: Signature, feeds: Arrays) -> float:
    """How much larger this call is than the one whose layers the bundle counted."""
    return max(feeds[spec.name].size / max(1, prod(spec.shape)) for spec in signature.inputs)


def groups(
    keys: Sequence[Key], layers: Mapping[str, Layer], grown: float, budget_bytes: int
) -> Iterator[list[Key]]:
    """Consecutive spans that fit the budget together, on both sides. One that does not fit goes alone."""
    group: list[Key] = []
    used_bytes = 0
    for key in keys:
        needed = _estimate_bytes(layers[key[1]], grown) if key[0] != BLOCK and key[1] in layers else 0
        if group and used_bytes + needed > budget_bytes and (needed or group[-1][0] == ATTENTION):
            yield group
            group, used_bytes = [], 0
        group.append(key)
        used_bytes += needed
    if group:
        yield group


def _estimate_bytes(layer: Layer, grown: float) -> int:
    if layer.kind == "attention":
        logits = layer.macs / (2 * (layer.head_size or 1))
        return ceil(logits * grown**2 * _LOGIT_COPIES * _VALUE_BYTES)
    rows, columns, *_ = layer.weight_shape
    outputs = layer.macs / prod(layer.weight_shape[1:]) * grown
    inputs = outputs / rows * columns * layer.groups
    return ceil((2 * (inputs + outputs) + prod(layer.weight_shape)) * _VALUE_BYTES)


def run_whole(
    graph: Graph, feeds: Arrays, layers: Mapping[str, Layer], grown: float, budget_bytes: int
) -> dict[str, np.ndarray]:
    walk = Walk(graph, list(graph.spans), feeds, budget_bytes)
    for group in groups(list(graph.spans), layers, grown, budget_bytes):
        walk.through(group)
    outputs = list(graph.model.graph.outputs)
    return {str(value.name): array for value, array in zip(outputs, walk.get(outputs), strict=True)}
