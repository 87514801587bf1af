"""Comparing two graphs layer by layer with Polygraphy, on the GPU if there is one."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from polygraphy.comparator import CosineSimilarityCompareFunc, IterationResult, RunResults, SnrCompareFunc
from polygraphy.logger import G_LOGGER
from safetensors import safe_open

from trtcmp._bundle.calls import load_group
from trtcmp._bundle.manifest import Component
from trtcmp._bundle.signature import RANK
from trtcmp._config.precisions import FP8, FP16_MAX, PRECISIONS
from trtcmp._core.device.memory import on_best_device
from trtcmp._core.graph.collectives import collectives, operation_of, simulate_collective
from trtcmp._core.graph.editing import DTYPES, operand
from trtcmp._core.graph.evaluation import Evaluator, Walk
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import AFTER, ATTENTION, BLOCK, TOKENS, SpanKey, is_stored
from trtcmp._leaves.diagnosis.findings import Error, Findings, GraphFile, GraphPair, Tally
from trtcmp._leaves.diagnosis.spans import SpannedGraph
from trtcmp._runtime.engine import Tensors
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic

SAVED_VALUES = 1024  # of each tensor. In full they would take 100 GB for a large model.

_RUNNER_NAMES = ("reference", "candidate")
_SQUARABLE = (1e-6, 1e12)  # peaks whose errors can be squared and summed in FP32, as Polygraphy does

SpanTensors = list[torch.Tensor]  # a span's inputs, and then its output

_PIECES_IN_BUDGET = 16  # the rest is for a piece's copies, and the tensors around the attention
# What each quantizer multiplies its scale by, at the most. NVFP4's blocks have FP8 scales of their own.
_QUANTIZERS = {"QuantizeLinear": 1, "TRT_FP4DynamicQuantize": FP8.largest}


def peak(tensor: torch.Tensor) -> float:
    """Return the largest magnitude, or NaN if there is one, without copying the tensor."""
    return float(torch.maximum(tensor.amax(), -tensor.amin())) if tensor.numel() else 0.0


def measure(expected: torch.Tensor, actual: torch.Tensor) -> Error | None:
    """Compare two tensors. Return None if the expected one is itself not finite."""
    peaks = peak(expected), peak(actual)
    if not math.isfinite(peaks[0]):
        return None
    if not math.isfinite(peaks[1]):
        return Error(math.inf, math.nan, math.inf)
    unscaled = _SQUARABLE[0] < max(peaks) < _SQUARABLE[1] or not max(peaks)  # both figures ignore scale
    scaled = (tensor if unscaled else tensor / max(peaks) for tensor in (expected, actual))
    pair = [IterationResult({"tensor": tensor.contiguous()}) for tensor in scaled]
    # Comparator.compare_accuracy would also sort both tensors, for a log that nobody sees.
    with G_LOGGER.verbosity():
        snr_db = SnrCompareFunc()(*pair)["tensor"].snr
        cosine = CosineSimilarityCompareFunc()(*pair)["tensor"].cosine_similarity
    return Error(10 ** (-snr_db / 20), cosine, peak(actual - expected))


class Results:
    """Values of both variants' tensors, with one iteration for each call, for `polygraphy inspect data`."""

    def __init__(self) -> None:
        self.calls: dict[int, tuple[dict[str, np.ndarray], ...]] = defaultdict(lambda: ({}, {}))

    def add(self, call: int, name: str, expected: torch.Tensor, actual: torch.Tensor) -> None:
        # Drawn at random, since a stride would keep hitting the same channels.
        size = expected.numel()
        positions = np.sort(np.random.default_rng(0).choice(size, min(size, SAVED_VALUES), replace=False))
        for saved, tensor in zip(self.calls[call], (expected, actual), strict=True):
            values = tensor.take(torch.from_numpy(positions).to(tensor.device)).cpu().numpy()
            saved[name] = values.reshape(tensor.shape) if size <= SAVED_VALUES else values

    def save(self, path: Path) -> None:
        results = RunResults()
        for position, name in enumerate(_RUNNER_NAMES):
            results.add([pair[position] for pair in self.calls.values()], runner_name=name)
        with atomic(path) as partial, G_LOGGER.verbosity():
            results.save(str(partial))


def diff_layers(
    pair: GraphPair, calls: Mapping[int, Path], own_file: Path, accumulated_file: Path | None
) -> Findings:
    """Measure each layer's own error, and with `accumulated_file` the candidate's error at its input."""

    def compare_on(device: torch.device) -> _Diff:
        diff, graph = _Diff(pair, device), pair.candidate.component.onnx
        with progress(f"Comparing the layers of {graph}", len(calls) * len(diff.keys)) as advance:
            for call, file in calls.items():
                feeds = load_group(file, "input")
                reference_run = diff.reference.walk(diff.keys, feeds)
                candidate_run = diff.candidate.walk(diff.keys, feeds) if accumulated_file else None
                for key in diff.keys:
                    diff.add(call, key, next(reference_run), next(candidate_run) if candidate_run else None)
                    advance(1)
        return diff

    diff = on_best_device("the layer diffs", compare_on)
    diff.added.save(own_file)
    if accumulated_file:
        diff.accumulated.save(accumulated_file)
    return diff.findings


def _rank_feeds(component: Component, inputs: Tensors) -> list[Tensors]:
    """Return each rank's inputs for one call. Only a split graph reads the rank's number."""
    return [{**inputs, RANK: torch.tensor([rank])} for rank in range(component.ranks)]


class _Graph:
    """The reference's or the candidate's graph, ready to run one span at a time."""

    def __init__(self, file: GraphFile, device: torch.device, budget_bytes: int) -> None:
        graph = SpannedGraph.load(file.path)
        self.component, self.spans = file.component, graph.spans
        self._evaluator = Evaluator(graph.model, device, budget_bytes // _PIECES_IN_BUDGET)

    def walk(self, keys: list[SpanKey], inputs: Tensors) -> Iterator[SpanTensors]:
        """Run the graph, and yield the tensors of each span in turn. Of a split graph they are rank 0's."""
        evaluator, graph = self._evaluator, self._evaluator.model.graph
        ends = [[*self.spans[key].inputs, self.spans[key].output] for key in keys]
        exchanges = deque(collectives(graph))
        sent, received = [*map(operand, exchanges)], [node.outputs[0] for node in exchanges]
        walks = [
            Walk(evaluator, evaluator.bind_inputs(feeds), sent if rank else [*sent, *chain(*ends)], received)
            for rank, feeds in enumerate(_rank_feeds(self.component, inputs))
        ]
        order = {value: position for position, node in enumerate(graph) for value in node.outputs}
        for values in ends:
            while exchanges and order[exchanges[0].outputs[0]] <= order[values[-1]]:
                node = exchanges.popleft()
                tensors = [walk.take([operand(node)])[0] for walk in walks]
                for walk, tensor in zip(walks, simulate_collective(operation_of(node), tensors), strict=True):
                    walk.supply(node.outputs[0], tensor)
            yield walks[0].take(values)

    def alone(self, key: SpanKey, inputs: SpanTensors, tally: Tally) -> torch.Tensor:
        """Run one layer on `inputs`, and count in `tally` the values that their quantizers clip."""
        span = self.spans[key]
        known = dict(zip(span.inputs, inputs, strict=True))
        nodes = self._evaluator.steps(known, [span.output])
        quantizers = {
            n: [operand(n, 0), operand(n, 1)]
            for n in nodes
            if key[1] in self.component.quantized
            and n.op_type in _QUANTIZERS
            and AFTER not in str(n.name)
            and not is_stored(operand(n))
        }
        walk = Walk(self._evaluator, known, [*(v for read in quantizers.values() for v in read), span.output])

        def count(node: ir.Node, x: torch.Tensor, scale: torch.Tensor) -> None:
            largest = PRECISIONS[self.component.quantized[key[1]]].largest * _QUANTIZERS[node.op_type]
            if TOKENS not in str(operand(node).name):  # a scale for each token clips nothing
                tally.clipped += int(torch.count_nonzero(x.abs().div_(scale) > largest))
            tally.quantized_values += x.numel()

        for node, read in quantizers.items():
            count(node, *walk.take(read))
        return walk.take([span.output])[0]


class _Diff:
    """Collects the findings of two graphs, span by span."""

    def __init__(self, pair: GraphPair, device: torch.device) -> None:
        self._pair = pair
        self.reference = _Graph(pair.reference, device, pair.budget_bytes)
        self.candidate = _Graph(pair.candidate, device, pair.budget_bytes)
        self.keys = [key for key in self.reference.spans if self._matches(key)]
        self.findings = Findings({name: Tally() for tag, name, _ in self.keys if tag != BLOCK})
        self.added, self.accumulated = Results(), Results()
        if not self.findings.tallies:
            raise InputError(
                f"--layers matched no layer of {pair.candidate.path} with one of {pair.reference.path}. "
                "Compare two builds of one architecture, or leave --layers out."
            )

    def _matches(self, key: SpanKey) -> bool:
        other = self.candidate.spans.get(key)
        if key[0] == ATTENTION and (self.reference.component.foreign or self.candidate.component.foreign):
            return False  # another tool may apply its scale or its mask at another place
        return (
            other is not None
            and len(other.inputs) == len(self.reference.spans[key].inputs)
            and (key[0] == BLOCK or key[1] in self._pair.layers)
        )

    def add(self, call: int, key: SpanKey, expected: SpanTensors, actual: SpanTensors | None) -> None:
        (tag, name, run), (*inputs, output) = key, expected
        label, alone = f"{name}#{run}" if run else name, output
        if tag == BLOCK:
            self.findings.block_shapes[name, run] = tuple(output.shape)
        else:
            tally = self.findings.tallies[name]
            # An attention has no weights that could differ.
            if tag != ATTENTION or any(
                name in graph.component.quantized for graph in (self.reference, self.candidate)
            ):
                alone = self.candidate.alone(key, inputs, tally)
            tally.added += filter(None, [measure(output, alone)])
            self.added.add(call, label, output, alone)
            if actual and actual[0].shape == inputs[0].shape:
                tally.accumulated += filter(None, [measure(inputs[0], actual[0])])
                tally.accumulated_at = "input"
                self.accumulated.add(call, label, inputs[0], actual[0])
        self._note_fault(call, key, self.reference, expected)
        self._note_fault(call, key, self.candidate, actual or [*inputs, alone])

    def _note_fault(self, call: int, key: SpanKey, graph: _Graph, tensors: SpanTensors) -> None:
        """Record a NaN or an overflow in a span, and blame its layer if it starts or first shows there."""
        span, default = graph.spans[key], DTYPES[graph.component.dtype]
        # An attention's fourth input is its mask, which may hold infinities.
        arriving = (fault(a, v.dtype or default) for v, a in zip(span.inputs[:3], tensors, strict=False))
        before, after = next(filter(None, arriving), None), fault(tensors[-1], span.output.dtype or default)
        if not (before or after):
            return
        whose = "the reference's " if graph is self.reference else ""
        first = self.findings.first_fault is None
        if first:
            place = "input" if before else "output"
            self.findings.first_fault = f"{before or after} at the {place} of {whose}{key[1]}, in call {call}"
        if key[0] != BLOCK and (first or not before):
            tally = self.findings.tallies[key[1]]
            tally.fault = tally.fault or before or after


def fault(tensor: torch.Tensor, dtype: ir.DataType) -> str | None:
    """Name what is wrong with a tensor. Graphs are computed in FP32, so an overflow shows as a magnitude."""
    largest = peak(tensor)
    if math.isnan(largest):
        return "NaN"
    if dtype == ir.DataType.FLOAT16 and largest > FP16_MAX:
        return "FP16 overflow"
    return "infinity" if math.isinf(largest) else None


def diff_probes(
    files: Mapping[int, tuple[Path, Path]], labels: Mapping[str, str], results_file: Path
) -> tuple[dict[str, list[Error]], dict[str, tuple[int, str]]]:
    """Return each probed output's errors, and for a faulty one the first call at fault and its fault."""
    errors: dict[str, list[Error]] = {name: [] for name in labels}
    faults: dict[str, tuple[int, str]] = {}
    results = Results()
    for call, (reference_run, candidate_run) in files.items():
        with safe_open(reference_run, "pt") as reference, safe_open(candidate_run, "pt") as candidate:
            for name, label in labels.items():
                expected, actual = reference.get_tensor(name), candidate.get_tensor(name)
                errors[name] += filter(None, [measure(expected, actual)])
                results.add(call, label, expected, actual)
                if problem := fault(actual, ir.DataType.FLOAT):
                    faults.setdefault(name, (call, problem))
    results.save(results_file)
    return errors, faults


def diff_plan(pair: GraphPair, calls: Mapping[int, tuple[Path, Path]]) -> dict[int, tuple[float, float]]:
    """Measure, for each call, the plan's distance from its graph, and the graph's from the reference.

    A call is the reference's file, and the file with the plan's answer to the same input.
    """

    def distance(expected: Tensors, actual: Tensors) -> float:
        errors = (measure(tensor, actual[name]) for name, tensor in expected.items())
        return max(math.inf if error is None else error.relative_l2 for error in errors)

    def measure_all(device: torch.device) -> dict[int, tuple[float, float]]:
        evaluator = Evaluator(load_graph(pair.candidate.path), device, pair.budget_bytes // _PIECES_IN_BUDGET)
        distances = {}
        with progress(f"Holding {graph} against its plan", len(calls)) as advance:
            for call, (reference, plan) in calls.items():
                feeds = _rank_feeds(pair.candidate.component, load_group(reference, "input"))
                onnx = {name: tensor.cpu() for name, tensor in evaluator.run(*feeds).items()}
                distances[call] = (
                    distance(onnx, load_group(plan, "output")),
                    distance(load_group(reference, "output"), onnx),
                )
                advance(1)
        return distances

    graph = pair.candidate.component.onnx
    return on_best_device(f"{graph} in FP32", measure_all)
