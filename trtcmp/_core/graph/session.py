"""Running a graph on a CPU with ONNX Runtime, either unsharded or as one rank of a split graph."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from trtcmp._core.graph.collectives import collectives, operation_of
from trtcmp._core.graph.editing import between, dtype_of, operand, retype, subgraph, values_read, writer
from trtcmp._core.graph.layers import Attention, attentions
from trtcmp._core.graph.nvfp4 import lower_nvfp4

PIECE_BYTES = 128 << 20  # of the FP32 logits in one piece of an attention. Up to three copies exist.
_ROWS = -2  # the axis that counts queries in the query, the mask, the logits and the result

Exchange = Callable[[str, np.ndarray], np.ndarray]  # performs the named collective on this rank's tensor


def open_session(model: ir.Model, folder: Path, *, optimize: bool) -> onnxruntime.InferenceSession:
    """Open a session that accepts any shape, and uses FP32 for every 16-bit type, in its inputs too.

    ONNX Runtime has no BF16 kernels and widens most FP16 ones anyway. Weights and scales keep their
    stored values, NVFP4 is emulated, and attention runs in pieces. This changes `model`, whose data file
    is in `folder`.

    Without `optimize`, weights are widened only as they are used, which is slower and takes less memory.
    """
    graph = model.graph
    retype(graph, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16), ir.DataType.FLOAT)
    lower_nvfp4(graph)
    for attention in attentions(graph):
        _loop_over_queries(graph, attention)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # log nothing, since errors are raised anyway
    entries = {
        "disable_quant_qdq": "1",  # its Q/DQ rewrites corrupt FP8 attention
        "model_external_initializers_file_folder_path": str(folder.resolve()),
        "intra_op.allow_spinning": "0",  # torch and other processes need the cores of idle threads
    }
    for key, setting in entries.items():
        options.add_session_config_entry(f"session.{key}", setting)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        options.intra_op_num_threads = int(threads)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    proto = ir.to_proto(model).SerializeToString()
    faulty = ["DivMulFusion"]  # it drops an operand that comes through a Cast to the same type
    return onnxruntime.InferenceSession(proto, options, ["CPUExecutionProvider"], disabled_optimizers=faulty)


def _loop_over_queries(graph: ir.Graph, attention: Attention) -> None:
    """Turn an attention of an FP32 graph into a Loop over pieces of its queries, sized at run time.

    All logits at once grow with the square of the tokens: 12 GiB a copy for SDXL at 1280 px and batch 4.
    """
    last, result = attention.nodes[-1], attention.nodes[-1].outputs[0]
    prefix = f"trtcmp.pieces/{result.name}"
    outside = writer(last, prefix)

    def size(value: ir.Value, axis: int) -> ir.Value:
        return outside("Gather", outside("Shape", value), [axis])

    heads = outside("ReduceProd", outside("Shape", attention.query, end=_ROWS))  # times the batch
    row_values = outside("Max", [1], outside("Mul", heads, size(attention.key, -1)))
    rows = outside("Max", [1], outside("Div", [PIECE_BYTES // 4], row_values))
    trips = outside("Add", [1], outside("Div", outside("Sub", size(attention.query, _ROWS), [1]), rows))

    trip = ir.val(f"{prefix}/trip", ir.DataType.INT64, [])
    condition = ir.val(f"{prefix}/going", ir.DataType.BOOL, [])
    pieces = ir.Value(name=f"{prefix}/done", type=ir.SequenceType(ir.TensorType(ir.DataType.FLOAT)))
    keep_going = ir.node("Identity", [condition], outputs=[ir.val(f"{prefix}/go_on")])
    body = ir.Graph([trip, condition, pieces], keep_going.outputs, nodes=[keep_going], name=prefix)
    inside = writer(keep_going, f"{prefix}/body")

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
    body.outputs.append(inside("SequenceInsert", pieces, replaced[result]))

    looped = outside("Loop", trips, True, outside("SequenceEmpty"), body=body)
    joined = outside("ConcatFromSequence", looped, axis=_ROWS)
    result.replace_all_uses_with(joined, replace_graph_outputs=True)
    graph.remove(attention.nodes, safe=True)
    joined.name, joined.type = result.name, result.type


@dataclass(frozen=True)
class _Segment:
    """The nodes of a split graph between two rounds of collectives."""

    session: onnxruntime.InferenceSession
    inputs: list[str]
    outputs: list[str]
    exchanges: list[tuple[str, str, str]]  # the collectives that follow: operation, operand and result


class SplitSession:
    """Runs one rank of a split graph as a series of `open_session`s, with the collectives between them.

    Without `exchange` it cannot run, but opening it still shows that the graph is valid.
    """

    def __init__(
        self, model: ir.Model, folder: Path, *, optimize: bool, exchange: Exchange | None = None
    ) -> None:
        self._exchange = exchange
        self._segments: list[_Segment] = []
        types = {value.name: dtype_of(value) for value in model.graph.inputs}
        for inputs, outputs, following in _split_at_collectives(model.graph):
            segment_model = subgraph(model, inputs, outputs, tags=True)
            for value in segment_model.graph.inputs:
                value.type = ir.TensorType(types[value.name])
            session = open_session(segment_model, folder, optimize=optimize)
            for output in session.get_outputs():  # whose type reads like "tensor(float)"
                types[output.name] = ir.DataType[output.type[len("tensor(") : -1].upper()]
            exchanges = [(operation_of(n), str(operand(n).name), str(n.outputs[0].name)) for n in following]
            types |= {received: types[sent] for _, sent, received in exchanges}
            self._segments.append(_Segment(session, _names(inputs), _names(outputs), exchanges))
        self._last_reader = {name: segment for segment in self._segments for name in segment.inputs}

    def run(self, names: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        assert self._exchange is not None
        arrays = dict(feeds)
        for segment in self._segments:
            outputs = segment.session.run(segment.outputs, {name: arrays[name] for name in segment.inputs})
            arrays.update(zip(segment.outputs, outputs, strict=True))
            for operation, sent, received in segment.exchanges:
                arrays[received] = self._exchange(operation, arrays[sent])
            arrays = {
                name: array
                for name, array in arrays.items()
                if name in names or self._last_reader.get(name, segment) is not segment
            }
        return [arrays[name] for name in names]


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _split_at_collectives(graph: ir.Graph) -> Iterator[tuple[list[ir.Value], list[ir.Value], list[ir.Node]]]:
    """Yield each segment's inputs, its outputs, and the collectives that follow it.

    A value that depends on no input, such as a weight, is computed again by each segment that needs it.
    """
    exchanges = collectives(graph)
    # For each value that depends on an input: how many collectives lie on the longest path to it.
    depths = dict.fromkeys(graph.inputs, 0)
    for node in graph:
        if sources := [depths[value] for value in values_read(node) if value in depths]:
            depths |= dict.fromkeys(node.outputs, max(sources) + (node in exchanges))

    def depth(node: ir.Node) -> int:
        return depths[node.outputs[0]]

    rounds = [list(nodes) for _, nodes in groupby(sorted(exchanges, key=depth), depth)]
    known = set(graph.inputs)
    for following in (*rounds, []):
        nodes = between(known, [operand(node) for node in following] or graph.outputs)
        made = (value for node in graph if node in nodes for value in node.outputs if value in depths)
        outputs = [value for value in made if value.is_graph_output() or not nodes >= {*value.consumers()}]
        read = {value for node in nodes for value in values_read(node)}
        yield sorted(read & known, key=lambda value: str(value.name)), outputs, following
        known.update(outputs, (node.outputs[0] for node in following))
