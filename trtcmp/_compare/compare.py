"""A comparison from start to finish: run each variant in turn, and then judge the samples on disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from trtcmp._compare.completion import complete_report
from trtcmp._compare.gates import golden_call_gate, thresholds, verdict
from trtcmp._compare.judge import judge_candidate, judge_outputs
from trtcmp._compare.layers import diagnose_layers
from trtcmp._compare.next_step import next_step
from trtcmp._compare.outputs import PYTORCH, Outputs, open_outputs
from trtcmp._compare.provenance import report_inputs
from trtcmp._compare.reference_checks import end_to_end, replay_golden_calls
from trtcmp._compare.request import Comparison
from trtcmp._compare.rows import checked_scenarios, main_size, sample_scenarios, with_rows
from trtcmp._compare.run_folder import write_reports
from trtcmp._compare.timing import fit_together, time_variants
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.compiler.kernels import summaries
from trtcmp._core.device.memory import format_bytes
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.likeness import mean_dinov2
from trtcmp._core.metrics.schema import (
    Candidate,
    EndToEnd,
    EqualCostSampling,
    GoldenCallCheck,
    Output,
    Performance,
    Reference,
    Report,
    Summary,
    VariantRun,
)
from trtcmp._leaves.inspection.causes import slow_causes
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import Pipelines
from trtcmp._runtime.runner import open_runner
from trtcmp._util import hardware
from trtcmp._util.console import say
from trtcmp._util.files import versions

_ON_THE_CPU = (
    "ONNX Runtime ran the same graphs on the CPU, with their stored weights and scales, computing in FP32. "
    "That shows quantization's loss, but not 16-bit rounding, a compiler's fault, speed or memory."
)


@dataclass(frozen=True)
class _Sampled:
    """A variant that has made its samples, and has not been judged yet."""

    record: VariantRun
    sampling: Sampling
    outputs: list[Output]
    golden_calls: tuple[GoldenCallCheck, ...]  # only the reference replays them
    idle_bytes: int | None = None  # what the device held before the variant's engines were opened


def run_comparison(
    comparison: Comparison, make_on_workers: Callable[[Comparison, Mapping[str, Outputs], Pipelines], None]
) -> Report:
    """Make the samples that the run lacks, judge them all, write the reports and return the result."""
    variants, config = comparison.variants, comparison.config
    if not variants[0].on_gpu:
        why = "" if hardware.find_gpu() else "No GPU was found. "
        say(f"{why}Judging the ONNX graphs with ONNX Runtime, not the plans.")
    eager = replace(variants[0], eager=True)
    pipelines = Pipelines([*variants, eager] if config.noise_floor else variants)
    samples = pipelines.checked(comparison.samples, prompts_given=comparison.prompts_given)
    comparison = checked_scenarios(comparison, pipelines, samples[0])
    with open_outputs(comparison, samples) as (folder, stored):
        destination, comparison = comparison.run, replace(comparison, run=folder)
        if comparison.on_ray:
            make_on_workers(comparison, stored, pipelines)
        results = [_sample(comparison, variant, pipelines, samples, stored) for variant in variants]
        equal_cost = {
            label: _sample(comparison, fewer_steps, pipelines, samples, stored)
            for label, fewer_steps in comparison.equal_cost_runs.items()
        }
        size = main_size(comparison, results[0].outputs)
        comparison = comparison.without_range_end(size)
        sample_scenarios(comparison, pipelines, stored)
        if variants[0].on_gpu:
            results = _timed(comparison, results, pipelines, samples)
        reference = _judge_reference(comparison, results[0], pipelines, stored)
        pipelines.release()
        floor, candidates = reference.noise_floor_dinov2 or 0, {}
        for variant, result in zip(variants[1:], results[1:], strict=True):
            candidate = _judge(comparison, variant, result, results[0], floor)
            if control := equal_cost.get(variant.label):
                candidate = _with_equal_cost(comparison, candidate, control, results[0])
            candidates[variant.label] = with_rows(candidate, variant, comparison, stored, size, floor)
        notes: list[str] = []
        if config.layers:
            candidates, notes = diagnose_layers(comparison, pipelines, samples, candidates)
        report = _report(comparison, reference, candidates, notes).with_(folder=str(destination), size=size)
        report = report.with_(next_step=next_step(comparison, report))
        write_reports(report, comparison.run, json_only=comparison.trial)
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


def _sample(
    comparison: Comparison,
    run_config: RunConfig,
    pipelines: Pipelines,
    samples: Sequence[Sample],
    stored: Mapping[str, Outputs],
) -> _Sampled:
    """Open a variant's engines, make the samples that it lacks, and measure its memory on a GPU."""
    variant, files, outputs = run_config.variant, run_config.files(), stored[run_config.label]
    gpu = hardware.find_gpu() if run_config.on_gpu else None
    schedule = variant.skipping and variant.skipping.path
    latest_plans = [component.plan for component in variant.components.values()]
    plans = [path for path in files if path != schedule] if gpu else latest_plans
    listed = run_config.bundle.manifest.files
    performance = Performance(
        plan_bytes=sum(listed[plan].bytes for plan in plans if plan) if all(plans) else None
    )
    is_reference = run_config is comparison.variants[0]
    due = outputs.due() or samples[: run_config.sampling.batch_size]
    with open_runner(run_config, pipelines.of(run_config), due, watch_memory=run_config.on_gpu) as runner:
        with runner.adapters.suspended() if runner.adapters and is_reference else nullcontext():
            golden_calls = replay_golden_calls(run_config, runner.engines) if is_reference else ()
        # Peak memory and exchanged bytes are never reused, so one batch runs even if no sample is missing.
        if (gpu or run_config.ranks > 1) and not outputs.missing():
            runner.generate(due)
        described = outputs.complete(runner)
    if gpu:
        engine_bytes = [engine.memory_bytes for engine in runner.engines.values()]
        performance = performance.with_(
            gpu=gpu.name,
            engine_memory_bytes=sum(filter(None, engine_bytes)) if all(engine_bytes) else None,
            streamed_bytes=runner.streamed_bytes,
            peak_device_bytes=runner.memory.peak_bytes,
        )
    else:
        performance = performance.with_(reason="the plans were not run on a GPU")
    record = VariantRun(
        bundle=str(run_config.bundle.root),
        variant=run_config.name,
        precision=variant.precision,
        files=files,
        fingerprint=fingerprint(run_config.bundle, run_config.model),
        loop="pipeline" if outputs.loop_reason() else "fused",
        loop_reason=outputs.loop_reason(),
        performance=performance,
        engine_calls=outputs.engine_calls(),
        schedule=files[schedule] if schedule else None,
        kernels=summaries(run_config.bundle, variant, [plan for plan in plans if plan]),
        ranks=runner.rank_usage.summary() if runner.rank_usage else None,
    )
    return _Sampled(record, run_config.sampling, described, golden_calls, runner.memory.before_bytes)


def _timed(
    comparison: Comparison, results: list[_Sampled], pipelines: Pipelines, samples: Sequence[Sample]
) -> list[_Sampled]:
    """Add each variant's times.

    Timing comes after sampling, so that the variants can take turns while each one's peak memory is still
    measured alone.
    """
    one_pipeline = len({variant.bundle.root for variant in comparison.variants}) == 1
    alone = [result.record.performance for result in results]
    together = one_pipeline and fit_together(alone, results[0].idle_bytes)
    batch = samples[: comparison.sampling.batch_size]
    times_by_label = time_variants(comparison, pipelines, batch, together=together)
    timed = []
    for result, times in zip(results, times_by_label.values(), strict=True):
        measured = {name: getattr(times, name) for name in times.model_fields_set}
        performance = result.record.performance.with_(**measured)
        timed.append(replace(result, record=result.record.with_(performance=performance)))
    return timed


def _judge_reference(
    comparison: Comparison, result: _Sampled, pipelines: Pipelines, stored: Mapping[str, Outputs]
) -> Reference:
    """Hold the reference to PyTorch: its golden calls, one whole sample, and on request all its samples."""
    run_config = comparison.variants[0]
    whole_sample = EndToEnd(reason="this was a trial of `tune`")
    if not comparison.trial:
        whole_sample = end_to_end(run_config, pipelines, stored[run_config.label].origin)
    floor, floor_dinov2 = None, None
    if comparison.config.noise_floor:
        floor, floor_dinov2 = _noise_floor(comparison, result, pipelines, stored[PYTORCH])
    return Reference(
        **dict(result.record),
        controls=result.golden_calls,
        end_to_end=whole_sample,
        gates=(golden_call_gate(result.golden_calls, whole_sample.psnr_db),),
        noise_floor=floor,
        noise_floor_dinov2=floor_dinov2,
    )


def _noise_floor(
    comparison: Comparison, reference: _Sampled, pipelines: Pipelines, outputs: Outputs
) -> tuple[dict[str, Summary], float | None]:
    """Score the reference against eager PyTorch, and return the metrics and the mean DINOv2 distance."""
    if due := outputs.due():
        eager = replace(comparison.variants[0], eager=True)
        with open_runner(eager, pipelines.of(eager), due) as runner:
            outputs.complete(runner)
    limits, name = thresholds("auto" if comparison.limits.is_auto else "none"), reference.record.variant
    quality = judge_outputs(
        comparison.run, name, outputs.described(), reference.outputs, limits, comparison.scoring
    )
    metrics = {name: summary for name, summary in quality.metrics.items() if summary}
    return metrics, mean_dinov2(quality.samples) if limits.is_auto else None


def _judge(
    comparison: Comparison, variant: RunConfig, result: _Sampled, reference: _Sampled, noise_floor: float
) -> Candidate:
    """Judge a candidate's main row, against the reference and against the baseline if there is one."""
    candidate = judge_candidate(
        comparison.run,
        reference.record,
        reference.outputs,
        result.record,
        result.outputs,
        comparison.limits,
        comparison.scoring,
        noise_floor,
    )
    if baseline := comparison.baseline:
        candidate = candidate.with_(gates=(*candidate.gates, *baseline.gates(variant.label, candidate)))
    return candidate.with_(slow_causes=slow_causes(variant, candidate, reference.record))


def _with_equal_cost(
    comparison: Comparison, candidate: Candidate, control: _Sampled, reference: _Sampled
) -> Candidate:
    """Add to a variant that skips steps how its engines score with fewer steps and no skips."""
    steps = control.sampling.num_inference_steps
    assert steps is not None
    name, limits = control.record.variant, thresholds("none")
    quality = judge_outputs(
        comparison.run, name, reference.outputs, control.outputs, limits, comparison.scoring
    )
    psnr, control_psnr = candidate.metrics.get("psnr_db"), quality.metrics.get("psnr_db")
    beaten = psnr is not None and (control_psnr is None or psnr.mean > control_psnr.mean)
    return candidate.with_(
        control=EqualCostSampling(
            steps=steps, engine_calls=control.record.engine_calls, psnr_db=control_psnr, beaten=beaten
        )
    )
