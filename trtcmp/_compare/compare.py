"""A comparison from start to finish: have each variant measured, and judge the samples on disk.

Only measuring imports torch, so a finished run is soon judged under another gate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtcmp._compare.completion import complete_report
from trtcmp._compare.gates import golden_call_gate, thresholds, verdict
from trtcmp._compare.judge import judge_candidate, judge_outputs
from trtcmp._compare.layers import diagnose_layers
from trtcmp._compare.measurement import Measurement, earlier_measurement, store_measurement
from trtcmp._compare.next_step import next_step
from trtcmp._compare.outputs import PYTORCH, Outputs, open_outputs
from trtcmp._compare.provenance import report_inputs
from trtcmp._compare.request import Comparison
from trtcmp._compare.rows import with_rows
from trtcmp._compare.run_folder import write_reports
from trtcmp._core.metrics.likeness import mean_dinov2
from trtcmp._core.metrics.schema import (
    Candidate,
    EqualCostSampling,
    Reference,
    Report,
)
from trtcmp._leaves.inspection.causes import slow_causes
from trtcmp._runtime.config import RunConfig
from trtcmp._util import hardware
from trtcmp._util.console import format_bytes, say
from trtcmp._util.files import versions

if TYPE_CHECKING:
    from trtcmp._compare.measuring import MakeOnWorkers
    from trtcmp._runtime.host_pipeline import Pipelines

_NOT_TIMED_AGAIN = (
    "Only the gate has changed since the last run in this folder, so times and memory are that run's."
)
_ON_THE_CPU = (
    "ONNX Runtime ran the same graphs on the CPU, with their stored weights and scales, computing in FP32. "
    "That shows quantization's loss, but not 16-bit rounding, a compiler's fault, speed or memory."
)


def run_comparison(comparison: Comparison, make_on_workers: "MakeOnWorkers") -> Report:
    """Make the samples that the run lacks, judge them all, write the reports and return the result."""
    if not comparison.variants[0].on_gpu:
        why = "" if hardware.find_gpu() else "No GPU was found. "
        say(f"{why}Judging the ONNX graphs with ONNX Runtime, not the plans.")
    if earlier := earlier_measurement(comparison):
        with open_outputs(earlier.applied_to(comparison), earlier.samples) as (folder, stored):
            if not any(outputs.missing() for outputs in stored.values()):
                notes = (_NOT_TIMED_AGAIN,) if comparison.variants[0].on_gpu else ()
                return _judge_run(
                    replace(comparison, notes=comparison.notes + notes), earlier, folder, stored
                )
    from trtcmp._compare.measuring import measured

    with measured(comparison, make_on_workers) as (measurement, folder, stored, pipelines):
        return _judge_run(comparison, measurement, folder, stored, pipelines)


def _judge_run(
    requested: Comparison,
    measurement: Measurement,
    folder: Path,
    stored: Mapping[str, Outputs],
    pipelines: "Pipelines | None" = None,
) -> Report:
    """Judge every candidate, and write the reports in `folder`. Only --layers needs the `pipelines`."""
    comparison = replace(measurement.applied_to(requested), run=folder)
    first, *others = comparison.variants
    reference = _judge_reference(comparison, measurement, stored)
    floor, candidates = reference.noise_floor_dinov2 or 0, {}
    for variant in others:
        candidate = judge_candidate(
            folder,
            reference,
            stored[first.label].described(),
            measurement.variants[variant.label],
            stored[variant.label].described(),
            comparison.limits,
            comparison.scoring,
            floor,
        )
        if baseline := comparison.baseline:
            candidate = candidate.with_(gates=(*candidate.gates, *baseline.gates(variant.label, candidate)))
        candidate = candidate.with_(slow_causes=slow_causes(variant, candidate, reference))
        if fewer_steps := comparison.equal_cost_runs.get(variant.label):
            candidate = _with_equal_cost(comparison, candidate, fewer_steps, stored)
        candidates[variant.label] = with_rows(candidate, variant, comparison, stored, measurement.size, floor)
    notes: list[str] = []
    if comparison.config.layers:
        assert pipelines is not None
        candidates, notes = diagnose_layers(comparison, pipelines, measurement.samples, candidates)
    report = _report(comparison, reference, candidates, notes)
    report = report.with_(folder=str(requested.run), size=measurement.size)
    report = report.with_(next_step=next_step(comparison, report))
    store_measurement(folder, requested, measurement)
    write_reports(report, folder, json_only=comparison.trial)
    return report


def _report(
    comparison: Comparison, reference: Reference, candidates: dict[str, Candidate], notes: Sequence[str]
) -> Report:
    """Give the verdict on the judged variants, and describe the run."""
    first = comparison.variants[0]
    streaming = [
        f"{label} read {format_bytes(streamed)} of weights from the host in each call, since they did not "
        "fit. Its latency includes that, and a speed-up against it holds only for this much free memory."
        for label, variant in {first.label: reference, **candidates}.items()
        if (streamed := variant.performance.streamed_bytes)
    ]
    outcome, reason = verdict(
        reference, candidates, "plan" if first.on_gpu else "onnx", comparison.require, comparison.unscored
    )
    report = Report(
        verdict=outcome,
        reason=reason,
        runtime=comparison.runtime,
        judged="plan" if first.on_gpu else "onnx",
        notes=(*comparison.notes, *notes, *streaming, *([] if first.on_gpu else [_ON_THE_CPU])),
        model=first.bundle.manifest.source.model,
        gate=comparison.limits.name,
        require=comparison.require,
        sampling=comparison.sampling.model_dump(exclude_defaults=True),
        loras=tuple(Path(lora.path).name for lora in first.loras),
        inputs=report_inputs(comparison),
        commands=(comparison.command(),),
        versions=versions("torch", "diffusers")
        | (hardware.installed_compilers() if first.on_gpu else versions("onnxruntime")),
        reference=reference,
        candidates=candidates,
        unscored=dict(comparison.unscored),
    )
    return complete_report(report, comparison)


def _judge_reference(
    comparison: Comparison, measurement: Measurement, stored: Mapping[str, Outputs]
) -> Reference:
    """Hold the reference to PyTorch: its golden calls, one whole sample, and on request all its samples."""
    run_config = comparison.variants[0]
    reference = Reference(
        **dict(measurement.variants[run_config.label]),
        controls=measurement.golden_calls,
        end_to_end=measurement.end_to_end,
        gates=(golden_call_gate(measurement.golden_calls, measurement.end_to_end.psnr_db),),
        noise_floor=None,
    )
    if not comparison.config.noise_floor:
        return reference
    limits = thresholds("auto" if comparison.limits.is_auto else "none")
    expected, actual = stored[PYTORCH].described(), stored[run_config.label].described()
    quality = judge_outputs(comparison.run, run_config.name, expected, actual, limits, comparison.scoring)
    return reference.with_(
        noise_floor={name: summary for name, summary in quality.metrics.items() if summary},
        noise_floor_dinov2=mean_dinov2(quality.samples) if limits.is_auto else None,
    )


def _with_equal_cost(
    comparison: Comparison, candidate: Candidate, fewer_steps: RunConfig, stored: Mapping[str, Outputs]
) -> Candidate:
    """Add to a variant that skips steps how its engines score with fewer steps and no skips."""
    steps, outputs = fewer_steps.sampling.num_inference_steps, stored[fewer_steps.label]
    assert steps is not None
    title, expected = (
        f"{fewer_steps.name} with {steps} steps",
        stored[comparison.variants[0].label].described(),
    )
    quality = judge_outputs(
        comparison.run, title, expected, outputs.described(), thresholds("none"), comparison.scoring
    )
    psnr, control_psnr = candidate.metrics.get("psnr_db"), quality.metrics.get("psnr_db")
    beaten = psnr is not None and (control_psnr is None or psnr.mean > control_psnr.mean)
    return candidate.with_(
        control=EqualCostSampling(
            steps=steps, engine_calls=outputs.engine_calls(), psnr_db=control_psnr, beaten=beaten
        )
    )
