"""A graph, with where each of its layers, attentions and blocks begins and ends."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import Span, SpanKey, spans_of


@dataclass(frozen=True)
class SpannedGraph:
    model: ir.Model
    spans: dict[SpanKey, Span]

    @classmethod
    def load(cls, path: Path) -> "SpannedGraph":
        model = load_graph(path)
        return cls(model, spans_of(model.graph))
