"""A graph, with where each of its layers, attentions and blocks begins and ends."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtcmp._graph.files import load_graph
from trtcmp._graph.layers import Key, Span, spans_of


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    spans: dict[Key, Span]

    @classmethod
    def load(cls, path: Path) -> "Graph":
        model = load_graph(path)
        return cls(model, spans_of(model.graph))
