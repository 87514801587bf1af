"""A comparison from start to finish: run each side in turn, then judge what is on disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

from trtcmp._compare.completion import complete_report
from trtcmp._compare.gates import golden_call_gate, thresholds, verdict
from trtcmp._compare.judge import judge_candidate
from trtcmp._compare.layers import diagnose_layers
from trtcmp._compare.next_step import next_step
from trtcmp._compare.outputs import PYTORCH, Outputs, open_outputs
from trtcmp._compare.provenance import report_inputs
from trtcmp._compare.reference_checks import end_to_end, replay_golden_calls
from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import write_reports
from trtcmp._compare.timing import fit_together, time_variants
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.compiler.kernels import summaries
from trtcmp._core.device.memory import format_bytes
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.likeness import mean_dinov2
from trtcmp._core.metrics.schema import (
    Candidate,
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
class _Ran:
    side: VariantRun
    sampling: Sampling
    outputs: list[Output]
    controls: tuple[GoldenCallCheck, ...]
    idle_bytes: int | None = None  # what the device held before its engines were opened


def run_comparison(
    asked: Comparison, make_on_workers: Callable[[Comparison, Mapping[str, Outputs], Pipelines], None]
) -> Report:
    first, on_gpu = asked.sides[0], asked.sides[0].on_gpu
    if not on_gpu:
        why = "" if hardware.find_gpu() else "No GPU was found. "
        say(f"{why}Judging the ONNX graphs with ONNX Runtime, not the plans.")
    stock = replace(first, eager=True)
    pipelines = Pipelines([*asked.sides, stock] if asked.config.noise_floor else asked.sides)
    samples = pipelines.checked(asked.samples, prompts_given=asked.prompts_given)
    with open_outputs(asked, samples) as (folder, stored):
        destination, asked = asked.run, replace(asked, run=folder)
        if asked.on_ray:
            make_on_workers(asked, stored, pipelines)
        ran = [_run_side(asked, side, pipelines, samples, stored[side.label]) for side in asked.sides]
        controls = {
            side.label: _run_side(asked, control, pipelines, samples, stored[control.label])
            for side in asked.sides[1:]
            if (control := side.equal_cost_run)
        }
        if on_gpu:
            ran = _timed(asked, ran, pipelines, samples)
        failed = {output.index for each in ran for output in each.outputs if output.failure}
        diagnoses = diagnose_layers(asked, pipelines, samples, failed) if asked.config.layers else {}
        whole = end_to_end(first, pipelines, stored[first.label].origin)
        reference = ran[0]
        floor, floor_dinov2 = (
            _noise_floor(asked, reference, stock, pipelines, stored[PYTORCH])
            if asked.config.noise_floor
            else (None, None)
        )
        pipelines.release()
        candidates = {
            side.label: _judged(asked, side, each, reference, floor_dinov2)
            for side, each in zip(asked.sides[1:], ran[1:], strict=True)
        }
        for label, diagnosis in diagnoses.items():
            candidates[label] = candidates[label].with_(
                layers=diagnosis.layers, layer_summary=diagnosis.layer_summary, drift=diagnosis.drift
            )
        for label, each in controls.items():
            candidates[label] = _with_control(asked, candidates[label], each, reference)
        notes = [note for diagnosis in diagnoses.values() for note in diagnosis.notes]
        notes += [
            f"{side.label} read {format_bytes(size)} of weights from the host in each call, since they "
            "did not fit. Its latency includes that, and a speed-up against it holds only for this much "
            "free memory."
            for side, each in zip(asked.sides, ran, strict=True)
            if (size := each.side.performance.streamed_bytes)
        ]
        judged_reference = Reference(
            **dict(reference.side),
            controls=reference.controls,
            end_to_end=whole,
            gates=(golden_call_gate(reference.controls, whole.psnr_db),),
            noise_floor=floor,
            noise_floor_dinov2=floor_dinov2,
        )
        outcome, reason = verdict(
            judged_reference, candidates, "plan" if on_gpu else "onnx", asked.require, asked.unscored
        )
        report = Report(
            verdict=outcome,
            reason=reason,
            runtime=asked.runtime,
            judged="plan" if on_gpu else "onnx",
            notes=(*asked.notes, *notes, *([] if on_gpu else [_ON_THE_CPU])),
            model=first.bundle.manifest.source.model,
            gate=asked.limits.name,
            sampling=asked.sampling.model_dump(exclude_defaults=True),
            inputs=report_inputs(asked),
            commands=(asked.command(),),
            versions=versions("torch", "diffusers")
            | (hardware.installed_compilers() if on_gpu else versions("onnxruntime")),
            reference=judged_reference,
            candidates=candidates,
            unscored=dict(asked.unscored),
            folder=str(destination),
        )
        report = complete_report(report, asked)
        report = report.with_(next_step=next_step(asked, report))
        write_reports(report, asked.run)
    return report


def _run_side(
    asked: Comparison, side: RunConfig, pipelines: Pipelines, samples: Sequence[Sample], stored: Outputs
) -> _Ran:
    manifest, files, gpu = side.bundle.manifest, side.files(), hardware.find_gpu() if side.on_gpu else None
    schedule = side.variant.skipping and side.variant.skipping.path
    own = [component.plan for component in side.variant.components.values()]
    plans = [path for path in files if path != schedule] if gpu else own
    performance = Performance(
        plan_bytes=sum(manifest.files[p].bytes for p in plans if p) if all(plans) else None
    )
    due = stored.due() or samples[: side.sampling.batch_size]
    with open_runner(side, pipelines.of(side), due, watch_memory=side.on_gpu) as runner:
        with runner.adapters.suspended() if runner.adapters and side is asked.sides[0] else nullcontext():
            controls = replay_golden_calls(side, runner.engines) if side is asked.sides[0] else ()
        # Peaks of memory and exchanged bytes are this run's own, and never reused.
        if (gpu or side.ranks > 1) and not stored.missing():
            runner.generate(due)
        outputs = stored.complete(runner)
    if gpu:
        sizes = [engine.memory_bytes for engine in runner.engines.values()]
        performance = performance.with_(
            gpu=gpu.name,
            engine_memory_bytes=sum(filter(None, sizes)) if all(sizes) else None,
            streamed_bytes=runner.streamed_bytes,
            peak_device_bytes=runner.memory.peak_bytes,
        )
    else:
        performance = performance.with_(reason="the plans were not run on a GPU")
    described = VariantRun(
        bundle=str(side.bundle.root),
        variant=side.name,
        precision=side.variant.precision,
        files=files,
        fingerprint=fingerprint(side.bundle, side.model),
        loop="pipeline" if stored.loop_reason() else "fused",
        loop_reason=stored.loop_reason(),
        performance=performance,
        engine_calls=stored.engine_calls(),
        schedule=files[schedule] if schedule else None,
        kernels=summaries(side.bundle, side.variant, [plan for plan in plans if plan]),
        ranks=runner.rank_usage.summary() if runner.rank_usage else None,
    )
    return _Ran(described, side.sampling, outputs, controls, runner.memory.before_bytes)


def _timed(asked: Comparison, ran: list[_Ran], pipelines: Pipelines, samples: Sequence[Sample]) -> list[_Ran]:
    """A phase of its own, so that the variants can take turns while each peak of memory is one variant's."""
    one_pipeline = len({side.bundle.root for side in asked.sides}) == 1
    together = one_pipeline and fit_together([each.side.performance for each in ran], ran[0].idle_bytes)
    times = time_variants(asked, pipelines, samples[: asked.sampling.batch_size], together=together)
    timed = []
    for each, found in zip(ran, times.values(), strict=True):
        performance = each.side.performance.with_(**{n: getattr(found, n) for n in found.model_fields_set})
        timed.append(replace(each, side=each.side.with_(performance=performance)))
    return timed


def _judged(asked: Comparison, side: RunConfig, ran: _Ran, reference: _Ran, floor: float | None) -> Candidate:
    candidate = judge_candidate(
        asked.run,
        reference.side,
        reference.outputs,
        ran.side,
        ran.outputs,
        asked.limits,
        asked.scoring,
        floor or 0,
    )
    if asked.baseline:
        candidate = candidate.with_(gates=(*candidate.gates, *asked.baseline.gates(side.label, candidate)))
    return candidate.with_(slow_causes=slow_causes(side, candidate, reference.side))


def _with_control(asked: Comparison, candidate: Candidate, plain: _Ran, reference: _Ran) -> Candidate:
    limits, steps = thresholds("none"), plain.sampling.num_inference_steps
    assert steps is not None
    judged = judge_candidate(
        asked.run, reference.side, reference.outputs, plain.side, plain.outputs, limits, asked.scoring
    )
    own, theirs = (each.metrics.get("psnr_db") for each in (candidate, judged))
    beaten = own is not None and (theirs is None or own.mean > theirs.mean)
    control = EqualCostSampling(steps=steps, engine_calls=judged.engine_calls, psnr_db=theirs, beaten=beaten)
    return candidate.with_(control=control)


def _noise_floor(
    asked: Comparison, reference: _Ran, stock: RunConfig, pipelines: Pipelines, stored: Outputs
) -> tuple[dict[str, Summary], float | None]:
    """The reference's outputs against the stock pipeline's in PyTorch: metrics, and the perceptual floor."""
    with open_runner(stock, pipelines.of(stock) if stored.due() else cast(Any, None), stored.due()) as runner:
        outputs = stored.complete(runner)
    side, limits = reference.side, thresholds("auto" if asked.limits.is_auto else "none")
    judged = judge_candidate(asked.run, side, outputs, side, reference.outputs, limits, asked.scoring)
    metrics = {name: summary for name, summary in judged.metrics.items() if summary}
    return metrics, mean_dinov2(judged.samples) if limits.is_auto else None
