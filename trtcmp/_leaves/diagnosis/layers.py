"""Comparing two graphs layer by layer with Polygraphy, on the GPU if there is one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from polygraphy.comparator import CosineSimilarityCompareFunc, IterationResult, RunResults, SnrCompareFunc
from polygraphy.logger import G_LOGGER
from safetensors import safe_open

from trtcmp._bundle.calls import load_group
from trtcmp._config.precisions import FP8, FP16_MAX, PRECISIONS
from trtcmp._core.device.memory import on_best_device
from trtcmp._core.graph.editing import DTYPES, operand
from trtcmp._core.graph.evaluation import Evaluator, Walk
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import AFTER, ATTENTION, BLOCK, TOKENS, Key
from trtcmp._leaves.diagnosis.findings import Error, Findings, GraphFile, GraphPair, Tally
from trtcmp._leaves.diagnosis.spans import SpannedGraph
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic

SAVED_VALUES = 1024  # of each tensor. Whole ones would take 100 GB for a large model.

_SIDES = ("reference", "candidate")
_SQUARABLE = (1e-6, 1e12)  # peaks whose errors can be squared and summed in FP32, as Polygraphy does

Seen = list[torch.Tensor]  # a span's inputs, and then its output

_PIECES_IN_BUDGET = 16  # the rest is for a piece's copies, and the tensors around the attention
# What each quantizer multiplies its scale by, at the most. NVFP4's blocks have FP8 scales of their own.
_QUANTIZERS = {"QuantizeLinear": 1, "TRT_FP4DynamicQuantize": FP8.largest}


def peak(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN if there is one. Makes no copy."""
    return float(torch.maximum(tensor.amax(), -tensor.amin())) if tensor.numel() else 0.0


def measure(wanted: torch.Tensor, found: torch.Tensor) -> Error | None:
    """None where the reference itself is not finite."""
    peaks = peak(wanted), peak(found)
    if not math.isfinite(peaks[0]):
        return None
    if not math.isfinite(peaks[1]):
        return Error(math.inf, math.nan, math.inf)
    as_it_is = _SQUARABLE[0] < max(peaks) < _SQUARABLE[1] or not max(peaks)  # both figures ignore scale
    scaled = (tensor if as_it_is else tensor / max(peaks) for tensor in (wanted, found))
    pair = [IterationResult({"tensor": tensor.contiguous()}) for tensor in scaled]
    # Comparator.compare_accuracy would also sort both tensors, for a log that nobody sees.
    with G_LOGGER.verbosity():
        snr_db = SnrCompareFunc()(*pair)["tensor"].snr
        cosine = CosineSimilarityCompareFunc()(*pair)["tensor"].cosine_similarity
    return Error(10 ** (-snr_db / 20), cosine, peak(found - wanted))


class Results:
    """Tensors of both sides, with one iteration for each call, for `polygraphy inspect data`."""

    def __init__(self) -> None:
        self.calls: dict[int, tuple[dict[str, np.ndarray], ...]] = defaultdict(lambda: ({}, {}))

    def add(self, call: int, name: str, wanted: torch.Tensor, found: torch.Tensor) -> None:
        # Drawn at random, since a stride would keep hitting the same channels.
        size = wanted.numel()
        places = np.sort(np.random.default_rng(0).choice(size, min(size, SAVED_VALUES), replace=False))
        for held, tensor in zip(self.calls[call], (wanted, found), strict=True):
            values = tensor.take(torch.from_numpy(places).to(tensor.device)).cpu().numpy()
            held[name] = values.reshape(tensor.shape) if size <= SAVED_VALUES else values

    def save(self, path: Path) -> None:
        results = RunResults()
        for position, side in enumerate(_SIDES):
            results.add([pair[position] for pair in self.calls.values()], runner_name=side)
        with atomic(path) as partial, G_LOGGER.verbosity():
            results.save(str(partial))


def diff_layers(
    pair: GraphPair, calls: Mapping[int, Path], own_file: Path, reaching_file: Path | None
) -> Findings:
    """Each layer's own error; with `reaching_file`, also the error at its input as the candidate runs."""

    def compared(device: torch.device) -> _Diff:
        diff, graph = _Diff(pair, device), pair.candidate.component.onnx
        with progress(f"Comparing the layers of {graph}", len(calls) * len(diff.keys)) as advance:
            for call, file in calls.items():
                feeds = load_group(file, "input")
                ours = diff.reference.walk(diff.keys, feeds)
                theirs = diff.candidate.walk(diff.keys, feeds) if reaching_file else None
                for key in diff.keys:
                    diff.add(call, key, next(ours), next(theirs) if theirs else None)
                    advance(1)
        return diff

    diff = on_best_device("the layer diffs", compared)
    diff.own.save(own_file)
    if reaching_file:
        diff.reaching.save(reaching_file)
    return diff.findings


class _Side:
    def __init__(self, file: GraphFile, device: torch.device, budget_bytes: int) -> None:
        graph = SpannedGraph.load(file.path)
        self.component, self.spans = file.component, graph.spans
        self._evaluator = Evaluator(graph.model, device, budget_bytes // _PIECES_IN_BUDGET)

    def walk(self, keys: list[Key], feeds: Mapping[str, torch.Tensor]) -> Iterator[Seen]:
        ends = [[*self.spans[key].inputs, self.spans[key].output] for key in keys]
        walk = Walk(self._evaluator, self._evaluator.given(feeds), [value for one in ends for value in one])
        return map(walk.take, ends)

    def alone(self, key: Key, inputs: Seen, tally: Tally) -> torch.Tensor:
        """One layer's output on `inputs`. Counts the values that the quantizers of those inputs clip."""
        span = self.spans[key]
        given = dict(zip(span.inputs, inputs, strict=True))
        nodes = self._evaluator.steps(given, [span.output])
        quantizers = {
            n: [operand(n, 0), operand(n, 1)]
            for n in nodes
            if n.op_type in _QUANTIZERS and AFTER not in str(n.name)
        }
        walk = Walk(self._evaluator, given, [*(v for read in quantizers.values() for v in read), span.output])

        def count(node: ir.Node, x: torch.Tensor, scale: torch.Tensor) -> None:
            largest = PRECISIONS[self.component.quantized[key[1]]].largest * _QUANTIZERS[node.op_type]
            if TOKENS not in str(operand(node).name):  # a token's own scale fits it
                tally.clipped += int(torch.count_nonzero(x.abs().div_(scale) > largest))
            tally.quantized_values += x.numel()

        for node, read in quantizers.items():
            count(node, *walk.take(read))
        return walk.take([span.output])[0]


class _Diff:
    def __init__(self, pair: GraphPair, device: torch.device) -> None:
        self._pair = pair
        self.reference = _Side(pair.reference, device, pair.budget_bytes)
        self.candidate = _Side(pair.candidate, device, pair.budget_bytes)
        self.keys = [key for key in self.reference.spans if self._matches(key)]
        self.findings = Findings({name: Tally() for tag, name, _ in self.keys if tag != BLOCK})
        self.own, self.reaching = Results(), Results()
        if not self.findings.tallies:
            raise InputError(
                f"--layers matched no layer of {pair.candidate.path} with one of {pair.reference.path}. "
                "Build both again with `trtcmp build --force`."
            )

    def _matches(self, key: Key) -> bool:
        other = self.candidate.spans.get(key)
        return (
            other is not None
            and len(other.inputs) == len(self.reference.spans[key].inputs)
            and (key[0] == BLOCK or key[1] in self._pair.layers)
        )

    def add(self, call: int, key: Key, wanted: Seen, found: Seen | None) -> None:
        (tag, name, run), (*inputs, output) = key, wanted
        label, own = f"{name}#{run}" if run else name, output
        if tag == BLOCK:
            self.findings.block_shapes[name, run] = tuple(output.shape)
        else:
            tally = self.findings.tallies[name]
            # An attention has no weights that could differ.
            if tag != ATTENTION or any(
                name in s.component.quantized for s in (self.reference, self.candidate)
            ):
                own = self.candidate.alone(key, inputs, tally)
            tally.own += filter(None, [measure(output, own)])
            self.own.add(call, label, output, own)
            if found and found[0].shape == inputs[0].shape:
                tally.reaching += filter(None, [measure(inputs[0], found[0])])
                tally.reaching_at = "input"
                self.reaching.add(call, label, inputs[0], found[0])
        self._note_fault(call, key, self.reference, wanted)
        self._note_fault(call, key, self.candidate, found or [*inputs, own])

    def _note_fault(self, call: int, key: Key, side: _Side, seen: Seen) -> None:
        span, default = side.spans[key], DTYPES[side.component.dtype]
        # An attention's fourth input is its mask, which may hold infinities.
        arriving = (fault(a, v.dtype or default) for v, a in zip(span.inputs[:3], seen, strict=False))
        before, after = next(filter(None, arriving), None), fault(seen[-1], span.output.dtype or default)
        if not (before or after):
            return
        whose = "the reference's " if side is self.reference else ""
        first = self.findings.first_fault is None
        if first:
            place = "input" if before else "output"
            self.findings.first_fault = f"{before or after} at the {place} of {whose}{key[1]}, in call {call}"
        if key[0] != BLOCK and (first or not before):
            tally = self.findings.tallies[key[1]]
            tally.fault = tally.fault or before or after


def fault(tensor: torch.Tensor, dtype: ir.DataType) -> str | None:
    """Graphs are computed in FP32, so an overflow shows as a magnitude."""
    largest = peak(tensor)
    if math.isnan(largest):
        return "NaN"
    if dtype == ir.DataType.FLOAT16 and largest > FP16_MAX:
        return "FP16 overflow"
    return "infinity" if math.isinf(largest) else None


def diff_probes(
    files: Mapping[int, tuple[Path, Path]], labels: Mapping[str, str], results_file: Path
) -> tuple[dict[str, list[Error]], dict[str, tuple[int, str]]]:
    """Each probed output's errors; and the first call in which the candidate's has a fault, with that."""
    errors: dict[str, list[Error]] = {name: [] for name in labels}
    faults: dict[str, tuple[int, str]] = {}
    results = Results()
    for call, (ours, theirs) in files.items():
        with safe_open(ours, "pt") as reference, safe_open(theirs, "pt") as candidate:
            for name, label in labels.items():
                wanted, found = reference.get_tensor(name), candidate.get_tensor(name)
                errors[name] += filter(None, [measure(wanted, found)])
                results.add(call, label, wanted, found)
                if problem := fault(found, ir.DataType.FLOAT):
                    faults.setdefault(name, (call, problem))
    results.save(results_file)
    return errors, faults


def diff_plan(pair: GraphPair, calls: Mapping[int, tuple[Path, Path]]) -> dict[int, tuple[float, float]]:
    """For each call, the distance of the plan's answer from its graph's, and of that from the reference's.

    A call is the reference's file, and the file with the plan's answer to the same input.
    """

    def distance(wanted: Mapping[str, torch.Tensor], found: Mapping[str, torch.Tensor]) -> float:
        errors = (measure(tensor, found[name]) for name, tensor in wanted.items())
        return max(math.inf if error is None else error.relative_l2 for error in errors)

    def held(device: torch.device) -> dict[int, tuple[float, float]]:
        evaluator = Evaluator(load_graph(pair.candidate.path), device, pair.budget_bytes // _PIECES_IN_BUDGET)
        distances = {}
        with progress(f"Holding {graph} against its plan", len(calls)) as advance:
            for call, (reference, plan) in calls.items():
                onnx = {name: t.cpu() for name, t in evaluator.run(load_group(reference, "input")).items()}
                distances[call] = (
                    distance(onnx, load_group(plan, "output")),
                    distance(load_group(reference, "output"), onnx),
                )
                advance(1)
        return distances

    graph = pair.candidate.component.onnx
    return on_best_device(f"{graph} in FP32", held)
