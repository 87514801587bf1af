"""The part of a comparison that needs the pipeline and the engines: sampling, checking and timing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trtcmp._compare.measurement import Measurement
from trtcmp._compare.outputs import PYTORCH, Outputs, open_outputs, refused_batch
from trtcmp._compare.reference_checks import end_to_end, replay_golden_calls
from trtcmp._compare.request import Comparison
from trtcmp._compare.scenarios import describe_size
from trtcmp._compare.scoring import check_scoring
from trtcmp._compare.timing import fit_together, time_variants
from trtcmp._config.sampling import Sample
from trtcmp._core.compiler.kernels import summaries
from trtcmp._core.inputs.media import read_frames
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.schema import EndToEnd, GoldenCallCheck, Output, Performance, VariantRun
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import Pipelines, check_requests
from trtcmp._runtime.runner import open_runner
from trtcmp._util import hardware
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError

MakeOnWorkers = Callable[[Comparison, Mapping[str, Outputs], Pipelines], None]


@dataclass(frozen=True)
class _Sampled:
    """A variant that has made its samples."""

    record: VariantRun
    golden_calls: tuple[GoldenCallCheck, ...]  # only the reference replays them
    idle_bytes: int | None = None  # what the device held before the variant's engines were opened


@contextmanager
def measured(
    requested: Comparison, make_on_workers: MakeOnWorkers
) -> Iterator[tuple[Measurement, Path, Mapping[str, Outputs], Pipelines]]:
    """Make the samples that the run lacks, and hold the run for the block.

    It yields the measurement, the folder that the run is being written in, the outputs by label, and the
    pipelines, of which none is loaded any more.
    """
    variants, noise_floor = requested.variants, requested.config.noise_floor
    eager = replace(variants[0], eager=True)
    pipelines = Pipelines([*variants, eager] if noise_floor else variants)
    samples = pipelines.checked(requested.samples, prompts_given=requested.prompts_given)
    comparison = _checked_scenarios(requested, pipelines, samples[0])
    with open_outputs(comparison, samples) as (folder, stored):
        comparison = replace(comparison, run=folder)
        if comparison.on_ray:
            make_on_workers(comparison, stored, pipelines)
        results = [_sample(comparison, variant, pipelines, samples, stored) for variant in variants]
        for fewer_steps in comparison.equal_cost_runs.values():
            _sample(comparison, fewer_steps, pipelines, samples, stored)
        reference = stored[variants[0].label]
        size = _main_size(comparison, reference.described())
        comparison = comparison.without_range_end(size)
        _sample_scenarios(comparison, pipelines, stored)
        if variants[0].on_gpu:
            results = _timed(comparison, results, pipelines, samples)
        whole_sample = EndToEnd(reason="this was a trial of `tune`")
        if not comparison.trial:
            whole_sample = end_to_end(variants[0], pipelines, reference.origin)
        if noise_floor and (due := stored[PYTORCH].due()):
            with open_runner(eager, pipelines.of(eager), due) as runner:
                stored[PYTORCH].complete(runner)
            del runner
        pipelines.release()
        measurement = Measurement(
            samples=tuple(samples),
            threads=torch.get_num_threads(),
            size=size,
            scenarios=tuple(scenario.name for scenario in comparison.scenarios),
            notes=comparison.notes[len(requested.notes) :],
            variants={v.label: result.record for v, result in zip(variants, results, strict=True)},
            golden_calls=results[0].golden_calls,
            end_to_end=whole_sample,
        )
        yield measurement, folder, stored, pipelines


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
    latest_plans = [graph.plan for graph in variant.graphs]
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
        outputs.complete(runner)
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
    return _Sampled(record, golden_calls, runner.memory.before_bytes)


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


def _checked_scenarios(comparison: Comparison, pipelines: Pipelines, sample: Sample) -> Comparison:
    """Refuse a size or an adapter that the model cannot take, before any sample is made.

    An end of the shape ranges that this run's options rule out, as --latents does, is left out with a note.
    """
    reference, kept, notes = comparison.variants[0], [], []
    for scenario in comparison.scenarios:
        try:
            if not scenario.adapter:
                resized = scenario.applied_to(reference)
                check_scoring(comparison.scoring, resized.sampling)
                check_requests(pipelines.of(reference), resized, sample)
            kept.append(scenario)
        except InputError as error:
            if not scenario.range_end:
                raise InputError(f"--sizes has {describe_size(scenario.size)}: {error}") from None
            notes.append(f"Nothing was judged {scenario.name}, which the engines serve too: {error}")
            warn(notes[-1])
    if adapters := {scenario.adapter: scenario.loras for scenario in kept if scenario.adapter}:
        with open_runner(reference, pipelines.of(reference)) as runner:
            assert runner.adapters is not None
            for loras in adapters.values():
                runner.adapters.merge(runner.adapters.read((*reference.loras, *loras)))
    return replace(comparison, scenarios=kept, notes=(*comparison.notes, *notes))


def _main_size(comparison: Comparison, outputs: Sequence[Output]) -> str | None:
    """Return the main row's size as WxH. Where the pipeline chose it, it is read from a sample."""
    width, height = comparison.sampling.width, comparison.sampling.height
    if not (width and height):
        if not (file := next((output.file for output in outputs if output.file), None)):
            return None
        _, height, width, _ = read_frames(comparison.run / file).shape
    return f"{width}x{height}"


def _sample_scenarios(comparison: Comparison, pipelines: Pipelines, stored: Mapping[str, Outputs]) -> None:
    """Make the samples that the scenarios lack. A variant that refuses an adapter fails those samples."""
    for variant in comparison.variants:
        for scenario in comparison.scenarios:
            run_config = scenario.applied_to(variant)
            if not (due := (outputs := stored[run_config.label]).due()):
                continue
            try:
                with open_runner(run_config, pipelines.of(variant), due) as runner:
                    outputs.complete(runner)
            except InputError as error:
                if not scenario.adapter:
                    raise
                for batch in outputs.missing():
                    outputs.add(batch, refused_batch(batch, error))
