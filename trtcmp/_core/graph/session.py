"""Running a graph on a CPU with ONNX Runtime, whole or as one rank of a split graph.

Whole, the logits grow with the square of the tokens: 12 GiB a copy for SDXL at 1280 px and batch 4.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from trtcmp._core.graph.collectives import collectives, operation_of
from trtcmp._core.graph.editing import between, dtype_of, operand, retype, subgraph, values_read, writer
from trtcmp._core.graph.layers import Attention, attentions
from trtcmp._core.graph.nvfp4 import lower_nvfp4

PIECE_BYTES = 128 << 20  # of FP32 logits. Up to three copies of a piece exist at once.
_ROWS = -2  # the axis of the queries, in the query, the mask, the logits and the result

Exchange = Callable[[str, np.ndarray], np.ndarray]  # takes the collective's operation


def loop_over_queries(graph: ir.Graph, attention: Attention, piece_bytes: int) -> None:
    """Make an attention of an FP32 graph a Loop, which sizes its pieces from the shapes that it gets."""
    last, result = attention.nodes[-1], attention.nodes[-1].outputs[0]
    prefix = f"trtcmp.pieces/{result.name}"
    outside = writer(last, prefix)

    def size(value: ir.Value, axis: int) -> ir.Value:
        return outside("Gather", outside("Shape", value), [axis])

    heads = outside("ReduceProd", outside("Shape", attention.query, end=_ROWS))  # of the whole batch
    row = outside("Max", [1], outside("Mul", heads, size(attention.key, -1)))
    rows = outside("Max", [1], outside("Div", [piece_bytes // 4], row))
    trips = outside("Add", [1], outside("Div", outside("Sub", size(attention.query, _ROWS), [1]), rows))

    trip = ir.val(f"{prefix}/trip", ir.DataType.INT64, [])
    going = ir.val(f"{prefix}/going", ir.DataType.BOOL, [])
    done = ir.Value(name=f"{prefix}/done", type=ir.SequenceType(ir.TensorType(ir.DataType.FLOAT)))
    go_on = ir.node("Identity", [going], outputs=[ir.val(f"{prefix}/go_on")])
    body = ir.Graph([trip, going, done], go_on.outputs, nodes=[go_on], name=prefix)
    inside = writer(go_on, f"{prefix}/body")

    def piece(value: ir.Value, start: ir.Value) -> ir.Value:
        return inside("Slice", value, start, inside("Add", start, rows), [_ROWS])

    start = inside("Mul", trip, rows)
    replaced: dict[ir.Value | None, ir.Value] = {attention.query: piece(attention.query, start)}
    if attention.mask is not None:
        mask = outside("Expand", attention.mask, [1, 1])
        replaced[attention.mask] = piece(mask, inside("Mod", start, size(mask, _ROWS)))
    for node in attention.nodes:
        inputs = (replaced.get(value, value) for value in node.inputs)
        replaced[node.outputs[0]] = inside(node.op_type, *inputs, **node.attributes)
    body.outputs.append(inside("SequenceInsert", done, replaced[result]))

    looped = outside("Loop", trips, True, outside("SequenceEmpty"), body=body)
    joined = outside("ConcatFromSequence", looped, axis=_ROWS)
    result.replace_all_uses_with(joined, replace_graph_outputs=True)
    graph.remove(attention.nodes, safe=True)
    joined.name, joined.type = result.name, result.type


def open_session(model: ir.Model, folder: Path, *, optimize: bool) -> onnxruntime.InferenceSession:
    """A session that takes any shape, and takes, computes and returns FP32 for every 16-bit type.

    ONNX Runtime has no BF16 kernels and widens most FP16 ones anyway. Weights and scales keep their
    stored values, NVFP4 is emulated, and attention runs in pieces. `model` is changed, and `folder`
    holds its data file.
    Without `optimize`, weights are widened only as they are used, which is slower and takes less memory.
    """
    graph = model.graph
    retype(graph, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16), ir.DataType.FLOAT)
    lower_nvfp4(graph)
    for attention in attentions(graph):
        loop_over_queries(graph, attention, PIECE_BYTES)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised
    entries = {
        "disable_quant_qdq": "1",  # its Q/DQ rewrites corrupt FP8 attention
        "model_external_initializers_file_folder_path": str(folder.resolve()),
        "force_spinning_stop": "1",  # torch runs between calls, and needs the cores of idle threads
    }
    for key, setting in entries.items():
        options.add_session_config_entry(f"session.{key}", setting)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        options.intra_op_num_threads = int(threads)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    proto = ir.to_proto(model).SerializeToString()
    faulty = ["DivMulFusion"]  # it loses an operand that came through a Cast which changes nothing
    return onnxruntime.InferenceSession(proto, options, ["CPUExecutionProvider"], disabled_optimizers=faulty)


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
