"""Layer diffs on a CPU. Runs in a process of its own, whose memory comes back, and imports no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcmp._console import progress
from trtcmp._diagnose import nvfp4
from trtcmp._diagnose.findings import Error, Findings, GraphFile, Pair, Tally
from trtcmp._diagnose.measures import Results, measure
from trtcmp._diagnose.traces import load_arrays
from trtcmp._diagnose.walk import Graph, Key, Walk, between, groups, growth, run_whole
from trtcmp._errors import InputError
from trtcmp._graph.editing import DTYPES, operand
from trtcmp._graph.layers import ATTENTION, BLOCK, SMOOTH
from trtcmp._precisions import FP16_MAX, PRECISIONS

Seen = tuple[list[np.ndarray], np.ndarray]  # a span's inputs and its output


def diff_layers(
    pair: Pair, calls: Mapping[int, Path], own_file: Path, reaching_file: Path | None
) -> Findings:
    """Each layer's own error; with `reaching_file`, also the error at its input as the candidate runs."""
    diff = _Diff(pair)
    with progress(
        f"Comparing the layers of {pair.candidate.component.onnx}", len(calls) * len(diff.keys)
    ) as go:
        for call, file in calls.items():
            feeds = load_arrays(file, "input")
            ours = Walk(diff.reference, diff.keys, feeds, pair.budget_bytes)
            theirs = Walk(diff.candidate, diff.keys, feeds, pair.budget_bytes) if reaching_file else None
            grown = growth(pair.reference.component.signature, feeds)
            for group in groups(diff.keys, pair.layers, grown, pair.budget_bytes):
                diff.add(call, ours.through(group), theirs.through(group) if theirs else {})
                go(len(group))
    diff.own.save(own_file)
    if reaching_file:
        diff.reaching.save(reaching_file)
    return diff.findings


class _Diff:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.reference, self.candidate = Graph.load(pair.reference.path), Graph.load(pair.candidate.path)
        self.keys = [key for key in self.reference.spans if self._matches(key)]
        self.findings = Findings({name: Tally() for tag, name, _ in self.keys if tag != BLOCK})
        self.own, self.reaching = Results.empty(), Results.empty()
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

    def add(self, call: int, wanted: Mapping[Key, Seen], found: Mapping[Key, Seen]) -> None:
        for key, (inputs, output) in wanted.items():
            tag, name, run = key
            label, own = f"{name}#{run}" if run else name, output
            if tag == BLOCK:
                self.findings.block_shapes[name, run] = output.shape
            else:
                tally, own = self.findings.tallies[name], self._alone(key, inputs, output)
                tally.own += filter(None, [measure(output, own)])
                self.own.add(call, label, output, own)
                self._count_clipped(key, inputs, tally)
                if key in found and found[key][0][0].shape == inputs[0].shape:
                    tally.reaching += filter(None, [measure(inputs[0], found[key][0][0])])
                    tally.reaching_at = "input"
                    self.reaching.add(call, label, inputs[0], found[key][0][0])
            self._note_fault(call, key, self.reference, self._pair.reference, (inputs, output))
            seen = found.get(key) or (inputs, own)
            self._note_fault(call, key, self.candidate, self._pair.candidate, seen)

    def _alone(self, key: Key, inputs: list[np.ndarray], output: np.ndarray) -> np.ndarray:
        ours, theirs = (
            s.component.quantized.get(key[1]) for s in (self._pair.reference, self._pair.candidate)
        )
        if key[0] == ATTENTION and not ours and not theirs:
            return output  # it has no weights that could differ
        return self.candidate.run_span(key, inputs, self._pair.budget_bytes)

    def _count_clipped(self, key: Key, inputs: list[np.ndarray], tally: Tally) -> None:
        if precision := self._pair.candidate.component.quantized.get(key[1]):
            for steps in _in_steps(self.candidate, key, inputs):
                tally.clipped += int(np.count_nonzero(np.abs(steps) > PRECISIONS[precision].largest))
                tally.quantized_values += steps.size

    def _note_fault(self, call: int, key: Key, graph: Graph, side: GraphFile, seen: Seen) -> None:
        span, default = graph.spans[key], DTYPES[side.component.dtype]
        # An attention's fourth input is its mask, which may hold infinities.
        arriving = (fault(a, v.dtype or default) for v, a in zip(span.inputs[:3], seen[0], strict=False))
        before, after = next(filter(None, arriving), None), fault(seen[1], span.output.dtype or default)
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


def fault(array: np.ndarray, dtype: ir.DataType) -> str | None:
    """The CPU computes in FP32, so an overflow shows as a magnitude."""
    peak = np.abs(array).max(initial=0)
    if np.isnan(peak):
        return "NaN"
    if dtype == ir.DataType.FLOAT16 and peak > FP16_MAX:
        return "FP16 overflow"
    return "infinity" if np.isinf(peak) else None


def _in_steps(graph: Graph, key: Key, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """What each of the span's input quantizers is given, over its scale."""
    if key in graph.in_nvfp4:
        return [nvfp4.in_steps(graph.in_nvfp4[key], inputs[0])]
    span = graph.spans[key]

    def constant(node: ir.Node) -> np.ndarray | None:
        held = operand(node, 1).const_value
        return None if held is None else held.numpy().astype(np.float32)

    known = dict(zip(span.inputs, inputs, strict=True))
    nodes, _ = between(set(known), [span.output])
    for node in nodes:
        if str(node.name).endswith(SMOOTH) and operand(node) in known:
            known[node.outputs[0]] = known[operand(node)] * constant(node)
    quantizers = [node for node in nodes if node.op_type == "QuantizeLinear" and operand(node) in known]
    return [known[operand(node)] / scale for node in quantizers if (scale := constant(node)) is not None]


def diff_probes(
    files: Mapping[int, tuple[Path, Path]], labels: Mapping[str, str], results_file: Path
) -> tuple[dict[str, list[Error]], dict[str, tuple[int, str]]]:
    """Each probed output's errors; and the first call in which the candidate's has a fault, with that."""
    errors: dict[str, list[Error]] = {name: [] for name in labels}
    faults: dict[str, tuple[int, str]] = {}
    results = Results.empty()
    for call, (ours, theirs) in files.items():
        with np.load(ours) as reference, np.load(theirs) as candidate:
            for name, label in labels.items():
                wanted, found = reference[name], candidate[name]
                errors[name] += filter(None, [measure(wanted, found)])
                results.add(call, label, wanted, found)
                if problem := fault(found, ir.DataType.FLOAT):
                    faults.setdefault(name, (call, problem))
    results.save(results_file)
    return errors, faults


def diff_plan(pair: Pair, calls: Mapping[int, tuple[Path, Path]]) -> dict[int, tuple[float, float]]:
    """For each call, the distance of the plan's answer from its graph's, and of that from the reference's.

    A call is the reference's file, and the file with the plan's answer to the same input.
    """

    def distance(wanted: Mapping[str, np.ndarray], found: Mapping[str, np.ndarray]) -> float:
        errors = (measure(array, found[name]) for name, array in wanted.items())
        return max(np.inf if error is None else error.relative_l2 for error in errors)

    graph, distances = Graph.load(pair.candidate.path), {}
    with progress(f"Running {pair.candidate.component.onnx} on the CPU", len(calls)) as advance:
        for call, (reference, plan) in calls.items():
            feeds = load_arrays(reference, "input")
            grown = growth(pair.candidate.component.signature, feeds)
            onnx = run_whole(graph, feeds, pair.layers, grown, pair.budget_bytes)
            distances[call] = (
                distance(onnx, load_arrays(plan, "output")),
                distance(load_arrays(reference, "output"), onnx),
            )
            advance(1)
    return distances
