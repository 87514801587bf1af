"""`compare --layers`: layer diffs and drift of each candidate, on one of the run's samples."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from trtcmp._bundle.calls import load_group
from trtcmp._config.precisions import TOLERANCES
from trtcmp._config.sampling import Sample
from trtcmp._core.metrics.schema import DriftStep, LayerDiff, LayerSummary
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._leaves.diagnosis import drift, probes
from trtcmp._leaves.diagnosis.drift import Traced
from trtcmp._leaves.diagnosis.findings import Findings, GraphFile, GraphPair, ranked, rows, suggestion
from trtcmp._leaves.diagnosis.matching import diffed_components
from trtcmp._leaves.diagnosis.spans import SpannedGraph
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import relative_l2
from trtcmp._runtime.host_pipeline import Pipelines
from trtcmp._runtime.runner import open_runner
from trtcmp._util.console import say, warn
from trtcmp._util.errors import TrtcmpError
from trtcmp._util.files import cache_dir
from trtcmp._util.worker import Worker, in_worker

if TYPE_CHECKING:
    from trtcmp._leaves.diagnosis import layers as layer_diffs
else:
    layer_diffs = in_worker(import_module, "trtcmp._leaves.diagnosis.layers")

_RESULTS = "polygraphy"  # in the run's folder
_PROBED_CALLS = 3
_PLAN_CHECK_MACS = 2e13  # in FP32, for plan against ONNX, unless _PROBED_CALLS calls take more
# One rounding flip cascades, so two right runs of a quantized graph differ by up to sqrt(2) times its error.
_ROUNDING_SPREAD = 2.0


@dataclass(frozen=True)
class Diagnosis:
    layers: tuple[LayerDiff, ...]
    layer_summary: LayerSummary
    drift: tuple[DriftStep, ...]
    notes: tuple[str, ...]


def diagnose(
    sides: Sequence[RunConfig], pipelines: Pipelines, sample: Sample, run: Path, budget_bytes: int
) -> dict[str, Diagnosis]:
    """Of each side after the first, which is the reference, by label."""
    say(f"Diagnosing on sample {sample.index} (seed {sample.seed})")
    reference, found = sides[0], {}
    with (
        tempfile.TemporaryDirectory(dir=cache_dir("traces")) as scratch,
        Worker() as worker,
    ):
        with open_runner(reference, pipelines.of(reference)) as runner:
            calls = drift.trace(runner, sample, Path(scratch, "reference"))
        del runner  # it holds a pipeline, which another bundle's is to replace
        for side in sides[1:]:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                case = _Case(reference, side, run, budget_bytes, worker, Path(folder))
                found[side.label] = case.solve(calls, pipelines.of(side), sample)
        return found


@dataclass
class _Case:
    """One candidate."""

    reference: RunConfig
    candidate: RunConfig
    run: Path
    budget_bytes: int
    worker: Worker
    scratch: Path
    answers: dict[Traced, Path] = field(default_factory=dict)  # the candidate's, to the reference's calls
    errors: dict[Traced, float] = field(default_factory=dict)  # of those answers
    probe_checks: list[tuple[float, bool]] = field(default_factory=list)  # distance, and whether it agrees
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def solve(self, traced: Sequence[Traced], pipeline: Pipeline, sample: Sample) -> Diagnosis:
        parts = diffed_components(self.reference, self.candidate)
        calls = [call for call in traced if call.component in parts]
        with open_runner(self.candidate, pipeline) as runner:
            own = drift.trace(runner, sample, self.scratch / "own")
            run = {part: engine.run for part, engine in runner.engines.items()}
            self.answers = drift.answer(run, calls, self.scratch / "answers")
        self.errors = {call: drift.answer_error(call, file) for call, file in self.answers.items()}

        layers: list[LayerDiff] = []
        probed: list[Traced] = []
        faults: list[str] = []
        plan_vs_onnx: dict[Traced, float] = {}
        for part in dict.fromkeys(call.component for call in calls):  # in the order in which they run
            pair, its_calls = self._pair(part), [call for call in calls if call.component == part]
            failed = [call for call in its_calls if not math.isfinite(self.errors[call])][:1]
            chosen = sorted({*drift.spread(its_calls, _PROBED_CALLS), *failed}, key=lambda call: call.index)
            findings = self._diff(part, pair, chosen)
            layers += rows(part, pair.candidate.component, findings)
            probed += chosen
            if findings.first_fault or failed:
                faults.append(
                    findings.first_fault or f"NaN or infinity from {part}, in call {failed[0].index}"
                )
            if self.candidate.on_gpu and its_calls[0].step is not None:
                plan_vs_onnx |= self._plan_vs_onnx(pair, its_calls)

        steps = drift.drift_steps(calls, own, self.errors, plan_vs_onnx)
        if lost := next((s for s in steps if s.denoiser_error is None or s.latent_drift is None), None):
            self._note(f"drift has gaps from step {lost.step}, where a value is NaN or infinite.")
        layers = ranked(layers)
        distances = [distance for distance, _ in self.probe_checks]
        summary = LayerSummary(
            matched=len(layers),
            calls=tuple(sorted({call.index for call in probed})),
            first_fault=next(iter(faults), None),
            probe_relative_l2=max(distances) if distances and math.isfinite(sum(distances)) else None,
            probe_agrees=all(agrees for _, agrees in self.probe_checks) if distances else None,
            results_files=tuple(file.relative_to(self.run).as_posix() for file in self.files),
            suggestion=suggestion(
                layers, Recipe.model_validate(self.candidate.variant.recipe or {}).ignored_layers
            ),
        )
        return Diagnosis(tuple(layers), summary, steps, tuple(self.notes))

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.candidate.label}: {text}")

    def _pair(self, part: str) -> GraphPair:
        def graph(side: RunConfig) -> GraphFile:
            component = side.variant.components[part]
            return GraphFile(side.bundle.root / component.onnx, component)

        ours, theirs = (s.bundle.manifest.recorded[part].layers for s in (self.reference, self.candidate))
        same = {
            n: one for n, one in ours.items() if n in theirs and theirs[n].weight_shape == one.weight_shape
        }
        return GraphPair(graph(self.reference), graph(self.candidate), same, self.budget_bytes)

    def _results_file(self, part: str, kind: str) -> Path:
        self.files.append(self.run / _RESULTS / f"{self.candidate.label}.{part}.{kind}.json")
        return self.files[-1]

    def _diff(self, part: str, pair: GraphPair, calls: Sequence[Traced]) -> Findings:
        on_gpu = self.candidate.on_gpu
        findings: Findings = self.worker.call(
            f"Comparing the layers of {pair.candidate.component.onnx}",
            layer_diffs.diff_layers,
            pair,
            {call.index: call.file for call in calls},
            self._results_file(part, "own"),
            None if on_gpu else self._results_file(part, "accumulated"),
        )
        if on_gpu:
            try:
                self._probe(part, pair, calls, findings)
            except TrtcmpError as error:  # a probe needs more memory than the plan that it stands for
                warn(str(error))
                self._note(f"{part} has no accumulated error, since its probe engine failed: {error}")
        return findings

    def _probe(self, part: str, pair: GraphPair, calls: Sequence[Traced], findings: Findings) -> None:
        graphs = [SpannedGraph.load(pair.reference.path), SpannedGraph.load(pair.candidate.path)]
        shapes = probes.choose_boundaries(graphs, findings.block_shapes, pair.budget_bytes)
        if not shapes:
            self._note(f"{part} has no accumulated error: it has no block whose output fits --layers-budget.")
            return
        ours, theirs = (
            probes.run_probe(
                probes.probe_engine(side.bundle, side.variant.components[part], shapes),
                calls,
                self.scratch / f"{part}-probe-{position}",
            )
            for position, side in enumerate((self.reference, self.candidate))
        )
        for call in calls:
            self._check_probe(ours[call], call.file, pair.reference, call)
            self._check_probe(theirs[call], self.answers[call], pair.candidate, call)
        stored = {boundary: f"output/{probes.output_name(boundary)}" for boundary in shapes}
        errors, faults = self.worker.call(
            f"Comparing the blocks of {pair.candidate.component.onnx}",
            layer_diffs.diff_probes,
            {call.index: (ours[call], theirs[call]) for call in calls},
            {name: f"{block}#{index}" if index else block for (block, index), name in stored.items()},
            self._results_file(part, "accumulated"),
        )
        for name, boundary in probes.boundary_before(graphs[0], list(shapes)).items():
            if tally := findings.tallies.get(name):
                tally.reaching, tally.reaching_at = errors[stored[boundary]], boundary[0]
        if faults and findings.first_fault is None:
            block, name = min(
                ((b[0], n) for b, n in stored.items() if n in faults), key=lambda f: faults[f[1]][0]
            )
            findings.first_fault = f"{faults[name][1]} at the output of {block}, in call {faults[name][0]}"

    def _check_probe(self, probed: Path, shipped: Path, side: GraphFile, call: Traced) -> None:
        wanted, found = load_group(shipped, "output"), load_group(probed, "output")
        if not all(tensor.isfinite().all() for tensor in wanted.values()):
            # The probe stands for the shipped engine only if it goes wrong as well.
            self.probe_checks.append((math.inf, not all(found[name].isfinite().all() for name in wanted)))
            return
        # The smaller loss of the two, or a broken engine would widen its own tolerance.
        reference = load_group(call.file, "output")
        loss = min(self.errors[call], relative_l2(found, reference))
        distance = relative_l2(found, wanted)
        self.probe_checks.append((distance, distance <= _allowed(side, loss)))

    def _plan_vs_onnx(self, pair: GraphPair, calls: Sequence[Traced]) -> Mapping[Traced, float]:
        graph = pair.candidate.component.onnx
        affordable = int(_PLAN_CHECK_MACS / max(1, sum(layer.macs for layer in pair.layers.values())))
        chosen = drift.spread(calls, max(_PROBED_CALLS, min(affordable, len(calls))))
        if len(chosen) < len(calls):
            self._note(
                f"{graph} was held against its plan on {len(chosen)} of {len(calls)} calls, to save time."
            )
        files = {call.index: (call.file, self.answers[call]) for call in chosen}
        found = self.worker.call(f"Holding {graph} against its plan", layer_diffs.diff_plan, pair, files)
        for call in chosen:
            distance, loss = found[call.index]
            if not distance <= _allowed(pair.candidate, loss):
                self._note(
                    f"at step {call.step} the plan is {distance:.3g} (relative L2) from {graph}, "
                    f"which is {loss:.3g} from the reference. Suspect the compiler or 16-bit overflow, "
                    "not quantization: try another --optimization-level, or --dtype bf16."
                )
                break
        return {call: found[call.index][0] for call in chosen}


def _allowed(side: GraphFile, quantization_error: float) -> float:
    """How far two right runs of one graph may be apart."""
    rounding = _ROUNDING_SPREAD * quantization_error if side.component.precision else 0
    return TOLERANCES[side.component.dtype] + rounding
