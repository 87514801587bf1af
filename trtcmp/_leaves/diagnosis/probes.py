"""Probe engines: a variant's graph with outputs at block boundaries, compiled once. They are never timed."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx_ir as ir

from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.model_ref import Lora
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.plans import compile_in_worker, timing_cache_for
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.graph.editing import DTYPES, between
from trtcmp._core.graph.files import save_graph
from trtcmp._core.graph.layers import BLOCK
from trtcmp._leaves.diagnosis.drift import Traced, answer
from trtcmp._leaves.diagnosis.findings import GraphFile
from trtcmp._leaves.diagnosis.spans import SpannedGraph
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.tensorrt_engine import TensorRTEngine
from trtcmp._util.console import announced
from trtcmp._util.store import DAY_S, GIB, Stage, Store

Boundary = tuple[str, int]  # a block, and which of its outputs

# From the hashes of a graph, its LoRAs, its boundaries and a toolchain, to the name of a plan.
_PROBE: Stage[tuple[list[str], tuple[Lora, ...], list[Boundary], Toolchain], str] = Stage(
    "probes", str, max_bytes=16 * GIB, in_use_s=DAY_S
)
_PLAN = "probe.plan"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class ProbeEngine:
    path: Path
    plan: Plan
    signature: Signature


def output_name(boundary: Boundary) -> str:
    return "probe/{}/{}".format(*boundary)


def choose_boundaries(
    graphs: Sequence[SpannedGraph], shapes: Mapping[Boundary, tuple[int, ...]], budget_bytes: int
) -> dict[Boundary, tuple[int, ...]]:
    """Choose the block outputs outside every Q/DQ pattern and attention, thinned evenly to fit the budget."""
    safe = list(shapes)
    for graph in graphs:
        inside: set[ir.Value] = set()
        for span in graph.spans.values():
            if span.inputs:
                nodes = between(set(span.inputs), [span.output])
                inside |= {value for node in nodes for value in node.outputs} - {span.output}
        safe = [boundary for boundary in safe if graph.spans[BLOCK, *boundary].output not in inside]
    for stride in range(1, len(safe) + 1):
        chosen = safe[stride - 1 :: stride]
        if sum(4 * prod(shapes[boundary]) for boundary in chosen) <= budget_bytes:
            return {boundary: shapes[boundary] for boundary in chosen}
    return {}


def boundary_before(graph: SpannedGraph, boundaries: Sequence[Boundary]) -> dict[str, Boundary]:
    """Find the last boundary that each layer's input depends on. `boundaries` are in the graph's order."""
    probed = {graph.spans[BLOCK, *boundary].output: position for position, boundary in enumerate(boundaries)}
    last: dict[ir.Value | None, int] = {}
    for node in graph.model.graph:
        # A tensor's shape carries none of its error.
        reached = -1 if node.op_type == "Shape" else max((last.get(v, -1) for v in node.inputs), default=-1)
        last |= {value: probed.get(value, reached) for value in node.outputs}
    positions = {
        name: last.get(span.inputs[0], -1) for (_, name, _), span in graph.spans.items() if span.inputs
    }
    return {name: boundaries[position] for name, position in positions.items() if position >= 0}


def probe_engine(
    variant: RunConfig, file: GraphFile, shapes: Mapping[Boundary, tuple[int, ...]]
) -> ProbeEngine:
    """Compile the graph with these extra outputs, as the shipped plan was, unless the cache has it."""
    bundle, component, onnx = variant.bundle, file.component, file.path
    shipped = plan_for_this_machine(bundle, component)
    toolchain = Toolchain.of(shipped)
    graph, specs = SpannedGraph.load(onnx), []
    for boundary, shape in shapes.items():
        value, name = graph.spans[BLOCK, *boundary].output, output_name(boundary)
        dtype = value.dtype or DTYPES[component.dtype]
        node = ir.node("Cast", [value], {"to": int(dtype)}, name=name)  # some values have no declared type
        node.outputs[0].name, node.outputs[0].type = name, ir.TensorType(dtype)
        graph.model.graph.append(node)
        graph.model.graph.outputs.append(node.outputs[0])
        specs.append(TensorSpec(name=name, dtype=_DTYPE_NAMES[dtype], shape=shape))
    signature = component.signature.with_(outputs=(*component.signature.outputs, *specs), weights=())

    hashes = [bundle.manifest.files[path].sha256 for path in (component.onnx, component.data)]
    args = (hashes, variant.loras, list(shapes), toolchain)

    def compile_probe(folder: Path) -> str:
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            announced(title := f"Compiling a probe engine of {component.onnx}"),
        ):
            copy = Path(scratch, onnx.name)  # a parser reads weights only from beside the graph
            save_graph(graph.model, copy)
            compile_in_worker(
                title, copy, folder / _PLAN, signature, toolchain, timing_cache_for(toolchain, None)
            )
        return _PLAN

    entry = Store().run(_PROBE, args, compile_probe)
    return ProbeEngine(
        entry.folder / entry.result, shipped.with_(path=entry.result, key=_PROBE.key(args)), signature
    )


def run_probe(probe: ProbeEngine, calls: Sequence[Traced], folder: Path) -> dict[Traced, Path]:
    with closing(TensorRTEngine(probe.path, probe.plan, probe.signature)) as engine:
        return answer({call.component: engine.enqueue for call in calls}, calls, folder)
