"""`compare --layers`: each candidate's layer diffs and drift on one sample, and its layers' ranking."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype

from trtcmp._bundle.calls import load_group
from trtcmp._config.precisions import TOLERANCES
from trtcmp._config.sampling import Sample
from trtcmp._core.device.memory import release_memory
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.metrics.schema import DriftStep, LayerDiff, LayerSummary
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.diagnosis import drift, probes
from trtcmp._leaves.diagnosis.advice import advise, commands_for, ignorable
from trtcmp._leaves.diagnosis.drift import Traced
from trtcmp._leaves.diagnosis.findings import Findings, GraphFile, GraphPair, ranked, rows, starting_nan
from trtcmp._leaves.diagnosis.matching import diffed_components
from trtcmp._leaves.diagnosis.spans import SpannedGraph
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Engines, relative_l2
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
# The multiply-adds, in FP32, to spend on checking a plan against its graph, unless _PROBED_CALLS take more.
_PLAN_CHECK_MACS = 2e13
# One rounding flip cascades, so two right runs of a quantized graph differ by up to sqrt(2) times its error.
_ROUNDING_SPREAD = 2.0


@dataclass(frozen=True)
class Diagnosis:
    layers: tuple[LayerDiff, ...]
    layer_summary: LayerSummary  # which names the sample that was diagnosed
    drift: tuple[DriftStep, ...]
    notes: tuple[str, ...]


def diagnose(
    variants: Sequence[RunConfig],
    pipelines: Pipelines,
    chosen: Mapping[str, Sample],
    run: Path,
    budget_bytes: int,
) -> dict[str, Diagnosis]:
    """Diagnose each variant after the first, which is the reference, on the sample chosen for its label."""
    reference, *candidates = (replace(variant, loop="pipeline") for variant in variants)
    components = {name for candidate in candidates for name in diffed_components(reference, candidate)}
    diagnoses = {}
    with (
        tempfile.TemporaryDirectory(dir=cache_dir("traces")) as scratch,
        Worker() as worker,
    ):
        with open_runner(reference, pipelines.of(reference)) as runner:
            calls = {
                index: drift.trace(runner, sample, Path(scratch, f"reference-{index}")).calls
                for index, sample in {sample.index: sample for sample in chosen.values()}.items()
            }
            graphs = _graphs_as_run(reference, runner.engines, components, Path(scratch))
        del runner  # it holds a pipeline, which another bundle's is to replace
        for candidate in candidates:
            sample = chosen[candidate.label]
            say(f"Diagnosing {candidate.label} on sample {sample.index} (seed {sample.seed})")
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                case = _Case(reference, graphs, candidate, run, budget_bytes, worker, Path(folder))
                diagnoses[candidate.label] = case.diagnose(
                    calls[sample.index], pipelines.of(candidate), sample
                )
    return diagnoses


def with_advice(
    diagnosis: Diagnosis, candidate: RunConfig, diagnosed: Sample, samples: Sequence[Sample]
) -> Diagnosis:
    """Rank the layers by what they cost the final picture, and suggest those to keep in 16 bits.

    This loads the source model, so no other pipeline should be held. Layers that start a NaN are suggested
    without a ranking.
    """
    layers, summary, notes = list(diagnosis.layers), diagnosis.layer_summary, diagnosis.notes
    kept = ignorable(candidate, starting_nan(layers))
    if not kept and any(component.quantized for component in candidate.variant.components.values()):
        try:
            advice = advise(candidate, diagnosed, samples)
        except TrtcmpError as error:  # such as a pack, which lacks the source model
            warn(note := f"{candidate.label}'s layers could not be ranked by the final picture: {error}")
            return replace(diagnosis, notes=(*notes, note))
        finally:
            release_memory()
        blame, kept = advice.blame, advice.kept
        layers = [
            row.with_(**blame[layer]._asdict()) if (layer := (row.component, row.name)) in blame else row
            for row in ranked(layers, [*kept, *blame])
        ]
        summary = summary.with_(
            saving_unit=advice.work,
            expected_gain_db=advice.gain_db,
            gain_samples=advice.trial_samples,
            lost_saving=sum(blame[layer].saving_share for layer in kept) if kept else None,
        )
    if names := ",".join(dict.fromkeys(name for _, name in kept)):
        summary = summary.with_(suggestion=names, commands=commands_for(candidate, names))
    return replace(diagnosis, layers=tuple(layers), layer_summary=summary)


def _graphs_as_run(
    variant: RunConfig, engines: Engines, components: Iterable[str], folder: Path
) -> dict[str, GraphFile]:
    """Return the graph that each open engine computes.

    That is the bundle's, or with a swapped LoRA a copy in `folder` that has the engine's weights.
    """
    graphs = {}
    for name in components:
        component = variant.variant.components[name].with_all_weights
        path = variant.bundle.root / component.onnx
        if variant.loras:
            model, path = load_graph(path), folder / path.name
            for weight_name, weight in engines[name].weights.items():
                value = model.graph.initializers[weight_name]
                assert value.const_value is not None
                dtype, shape = value.const_value.dtype, ir.Shape(weight.shape)
                value.const_value = ir.LazyTensor(partial(_on_host, weight, dtype), dtype, shape)
            save_graph(model, path)
        graphs[name] = GraphFile(path, component)
    return graphs


def _on_host(weight: torch.Tensor, dtype: ir.DataType) -> TorchTensor:
    return TorchTensor(weight.to("cpu", to_torch_dtype(dtype)).contiguous())


@dataclass
class _Case:
    """The diagnosis of one candidate, while it is being made."""

    reference: RunConfig
    reference_graphs: Mapping[str, GraphFile]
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

    def diagnose(self, reference_calls: Sequence[Traced], pipeline: Pipeline, sample: Sample) -> Diagnosis:
        components = diffed_components(self.reference, self.candidate)
        calls = [call for call in reference_calls if call.component in components]
        with open_runner(self.candidate, pipeline) as runner:
            trajectory = drift.trace(runner, sample, self.scratch / "candidate")
            run = {name: engine.run for name, engine in runner.engines.items()}
            self.answers = drift.answer(run, calls, self.scratch / "answers")
            graphs = _graphs_as_run(self.candidate, runner.engines, components, self.scratch)
        self.errors = {call: drift.answer_error(call, file) for call, file in self.answers.items()}

        layers: list[LayerDiff] = []
        probed: list[Traced] = []
        faults: list[str] = []
        plan_vs_onnx: dict[Traced, float] = {}
        for name in dict.fromkeys(call.component for call in calls):  # in the order in which they run
            pair, its_calls = self._pair(name, graphs[name]), [c for c in calls if c.component == name]
            failed = [call for call in its_calls if not math.isfinite(self.errors[call])][:1]
            chosen = sorted({*drift.spread(its_calls, _PROBED_CALLS), *failed}, key=lambda call: call.index)
            findings = self._diff(name, pair, chosen)
            layers += rows(name, pair.candidate.component, findings)
            probed += chosen
            if findings.first_fault or failed:
                faults.append(
                    findings.first_fault or f"NaN or infinity from {name}, in call {failed[0].index}"
                )
            if self.candidate.on_gpu and its_calls[0].step is not None:
                plan_vs_onnx |= self._plan_vs_onnx(pair, its_calls)

        steps = drift.drift_steps(calls, trajectory, self.errors, plan_vs_onnx)
        if gap := next((s for s in steps if s.denoiser_error is None or s.latent_drift is None), None):
            self._note(f"drift has gaps from step {gap.step}, where a value is NaN or infinite.")
        layers = ranked(layers)
        distances = [distance for distance, _ in self.probe_checks]
        summary = LayerSummary(
            sample=sample.index,
            matched=len(layers),
            calls=tuple(sorted({call.index for call in probed})),
            first_fault=next(iter(faults), None),
            probe_relative_l2=max(distances) if distances and math.isfinite(sum(distances)) else None,
            probe_agrees=all(agrees for _, agrees in self.probe_checks) if distances else None,
            results_files=tuple(file.relative_to(self.run).as_posix() for file in self.files),
        )
        return Diagnosis(tuple(layers), summary, steps, tuple(self.notes))

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.candidate.label}: {text}")

    def _pair(self, component: str, candidate_graph: GraphFile) -> GraphPair:
        """Pair the two graphs, with the layers that have the same name and weight shape in both."""
        expected, actual = (
            variant.bundle.manifest.recorded[component].layers for variant in (self.reference, self.candidate)
        )
        shared = {
            name: layer
            for name, layer in expected.items()
            if name in actual and actual[name].weight_shape == layer.weight_shape
        }
        return GraphPair(self.reference_graphs[component], candidate_graph, shared, self.budget_bytes)

    def _results_file(self, component: str, kind: str) -> Path:
        self.files.append(self.run / _RESULTS / f"{self.candidate.label}.{component}.{kind}.json")
        return self.files[-1]

    def _diff(self, component: str, pair: GraphPair, calls: Sequence[Traced]) -> Findings:
        """Find each layer's own error, and the error that accumulates before it.

        On a GPU the latter comes from probe engines. Those of a split graph would need all of its ranks, and
        another tool's graph has no marked blocks to probe, so both are evaluated as on a CPU.
        """
        ranks = pair.reference.component.ranks, pair.candidate.component.ranks
        has_plans = pair.reference.component.plans and pair.candidate.component.plans
        is_foreign = pair.reference.component.foreign or pair.candidate.component.foreign
        by_probes = self.candidate.on_gpu and ranks == (1, 1) and bool(has_plans) and not is_foreign
        findings = self.worker.call(
            f"Comparing the layers of {pair.candidate.component.onnx}",
            layer_diffs.diff_layers,
            pair,
            {call.index: call.file for call in calls},
            self._results_file(component, "own"),
            None if by_probes else self._results_file(component, "accumulated"),
        )
        if ranks[0] != ranks[1]:
            self._note(
                f"a rank holds only its share of the {component}'s tokens, so the layers that take those "
                "have no accumulated error, and an attention that masks the shares' padding is not listed."
            )
        if by_probes:
            try:
                self._probe(component, pair, calls, findings)
            except TrtcmpError as error:  # a probe needs more memory than the plan that it stands for
                warn(str(error))
                self._note(f"{component} has no accumulated error, since its probe engine failed: {error}")
        return findings

    def _probe(self, component: str, pair: GraphPair, calls: Sequence[Traced], findings: Findings) -> None:
        """Add to `findings` the error that has accumulated at each block's output in the compiled plans."""
        graphs = [SpannedGraph.load(pair.reference.path), SpannedGraph.load(pair.candidate.path)]
        shapes = probes.choose_boundaries(graphs, findings.block_shapes, pair.budget_bytes)
        if not shapes:
            self._note(
                f"{component} has no accumulated error: it has no block whose output fits --layers-budget."
            )
            return
        variants = (self.reference, pair.reference), (self.candidate, pair.candidate)
        expected, actual = (
            probes.run_probe(
                probes.probe_engine(variant, graph, shapes),
                calls,
                self.scratch / f"{component}-probe-{position}",
            )
            for position, (variant, graph) in enumerate(variants)
        )
        for call in calls:
            self._check_probe(expected[call], call.file, pair.reference, call)
            self._check_probe(actual[call], self.answers[call], pair.candidate, call)
        stored = {boundary: f"output/{probes.output_name(boundary)}" for boundary in shapes}
        errors, faults = self.worker.call(
            f"Comparing the blocks of {pair.candidate.component.onnx}",
            layer_diffs.diff_probes,
            {call.index: (expected[call], actual[call]) for call in calls},
            {name: f"{block}#{index}" if index else block for (block, index), name in stored.items()},
            self._results_file(component, "accumulated"),
        )
        for name, boundary in probes.boundary_before(graphs[0], list(shapes)).items():
            if tally := findings.tallies.get(name):
                tally.accumulated, tally.accumulated_at = errors[stored[boundary]], boundary[0]
        if faults and findings.first_fault is None:
            at_blocks = [(*faults[name], block) for (block, _), name in stored.items() if name in faults]
            index, fault, block = min(at_blocks, key=lambda entry: entry[0])
            findings.first_fault = f"{fault} at the output of {block}, in call {index}"

    def _check_probe(self, probed: Path, shipped: Path, graph: GraphFile, call: Traced) -> None:
        """Record whether a probe engine's outputs agree with those of the engine that it stands for."""
        expected, actual = load_group(shipped, "output"), load_group(probed, "output")
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            # The probe stands for the shipped engine only if it goes wrong as well.
            self.probe_checks.append((math.inf, not all(actual[name].isfinite().all() for name in expected)))
            return
        # Take the smaller loss of the two, or a broken engine would widen its own tolerance.
        loss = min(self.errors[call], relative_l2(actual, load_group(call.file, "output")))
        distance = relative_l2(actual, expected)
        self.probe_checks.append((distance, distance <= _tolerance(graph, loss)))

    def _plan_vs_onnx(self, pair: GraphPair, calls: Sequence[Traced]) -> Mapping[Traced, float]:
        """Measure how far the candidate's plan is from its graph, on as many calls as time allows."""
        graph = pair.candidate.component.onnx
        affordable = int(_PLAN_CHECK_MACS / max(1, sum(layer.macs for layer in pair.layers.values())))
        chosen = drift.spread(calls, max(_PROBED_CALLS, min(affordable, len(calls))))
        if len(chosen) < len(calls):
            self._note(
                f"{graph} was held against its plan on {len(chosen)} of {len(calls)} calls, to save time."
            )
        files = {call.index: (call.file, self.answers[call]) for call in chosen}
        distances = self.worker.call(f"Holding {graph} against its plan", layer_diffs.diff_plan, pair, files)
        for call in chosen:
            distance, loss = distances[call.index]
            if not distance <= _tolerance(pair.candidate, loss):
                self._note(
                    f"at step {call.step} the plan is {distance:.3g} (relative L2) from {graph}, "
                    f"which is {loss:.3g} from the reference. Suspect the compiler or 16-bit overflow, "
                    "not quantization: try another --optimization-level, or --dtype bf16."
                )
                break
        return {call: distances[call.index][0] for call in chosen}


def _tolerance(graph: GraphFile, quantization_error: float) -> float:
    """Return the relative L2 by which two right runs of one graph may differ."""
    rounding = _ROUNDING_SPREAD * quantization_error if graph.component.precision else 0
    return TOLERANCES[graph.component.dtype] + rounding
