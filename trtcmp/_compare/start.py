"""From the config of `compare` to its report. Bad options are refused before torch is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trtcmp._compare import request
from trtcmp._compare.baseline import read_baseline
from trtcmp._compare.compare import run_comparison
from trtcmp._compare.gates import Thresholds, parse_require, thresholds
from trtcmp._compare.layers import budget_bytes, check_diagnosable, check_layers_sample
from trtcmp._compare.outcomes import record_outcomes
from trtcmp._compare.outputs import Outputs
from trtcmp._compare.run_folder import check_run_folder, run_folder, withdraw_verdict
from trtcmp._compare.scenarios import plan_scenarios
from trtcmp._compare.scoring import Scoring, check_scoring
from trtcmp._config.commands import CompareConfig
from trtcmp._core.loaders.identity import describe_changes
from trtcmp._core.loaders.lora_files import as_argument
from trtcmp._core.metrics.schema import Report
from trtcmp._leaves.cluster.connection import check_workers
from trtcmp._runtime.backends import TENSORRT, why_unrunnable
from trtcmp._runtime.config import RunConfig, check_ranks, reference_config
from trtcmp._util import hardware, torchrun
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import cache_dir

if TYPE_CHECKING:
    from trtcmp._runtime.host_pipeline import Pipelines

_USUAL_PROMPTS = 16


def start_comparison(config: CompareConfig) -> Report:
    """Run the comparison that `config` describes, and record in the bundle which variants failed it."""
    withdraw_verdict(run_folder(config.bundle, config.out))
    comparison = _plan(config, reference_config(config, eager=config.noise_floor))
    report = _run(comparison)
    record_outcomes(comparison.variants[1:], report)
    return report


def compare_variants(
    config: CompareConfig, reference: RunConfig, *, trial: bool = False, always_ruin: bool = False
) -> Report:
    """Run a comparison on `reference.bundle`, which may have variants that are not committed yet.

    The bundle is neither locked nor changed. A `trial` leaves out equal-cost sampling, the reference's whole
    sample and every report but report.json. With `always_ruin`, a ruined sample fails under any gate.
    """
    comparison = _plan(config, reference)
    limits = comparison.limits.with_(always_ruin=always_ruin or comparison.limits.always_ruin)
    return _run(replace(comparison, limits=limits, trial=trial))


def _run(comparison: request.Comparison) -> Report:
    config = comparison.config
    _check(comparison)
    comparison = replace(comparison, baseline=read_baseline(comparison, config.baseline, config.tolerance))
    check_scoring(comparison.scoring, comparison.sampling)
    return run_comparison(comparison, _make_on_workers)


def _make_on_workers(
    comparison: request.Comparison, stored: Mapping[str, Outputs], pipelines: "Pipelines"
) -> None:
    from trtcmp._leaves.cluster.workers import make_on_workers

    make_on_workers(comparison, stored, pipelines)


def _plan(config: CompareConfig, base: RunConfig) -> request.Comparison:
    """Work out the variants, scenarios, samples and limits. `base` is how the bundle's reference runs."""
    require = _measurable(parse_require(config.require), base.runtime)
    run = run_folder(config.bundle, config.out)
    check_run_folder(run)
    variants, unscored, notes = _scorable(
        request.variants_to_compare(base, config), named=bool(config.candidate)
    )
    sampling, scenarios = plan_scenarios(variants, config)
    variants = [replace(variant, sampling=sampling) for variant in variants]
    for variant in {variant.bundle.root: variant for variant in variants}.values():
        eager = config.noise_floor and variant.bundle is variants[0].bundle
        changed = describe_changes(variant.bundle, variant.model, eager=eager)
        notes += (*variant.bundle.manifest.source.lora_warnings(), *filter(None, [changed]))
    notes += tuple(f"Every variant had the LoRA {as_argument(lora)} swapped in." for lora in base.loras)
    limits = thresholds(
        **config.model_dump(include={*Thresholds.model_fields}), always_ruin=config.baseline is not None
    )
    scoring = Scoring.parse(config.model_dump(include={*Scoring.model_fields}), "Scoring")
    return request.Comparison(
        config=config,
        variants=variants,
        scenarios=scenarios,
        notes=notes,
        run=run,
        sampling=sampling,
        samples=request.choose_samples(sampling, config, _USUAL_PROMPTS * sampling.samples_per_prompt),
        prompts_given=config.prompt is not None or config.prompts is not None,
        runtime=base.runtime,
        limits=limits,
        scoring=scoring.with_networks(limits.networks).with_(inpainted=sampling.mask_image is not None),
        require=require,
        layers_budget_bytes=budget_bytes(config.layers_budget, config.layers),
        flags=config.flat() | {"out": run, "lora": [*map(as_argument, base.loras)] or None},
        unscored=unscored,
    )


def _measurable(require: tuple[str, ...], runtime: str) -> tuple[str, ...]:
    """Return what --require lists, after refusing what this runtime could never measure."""
    if runtime != TENSORRT and (needs_gpu := [item for item in require if item != "baseline"]):
        cause, remedy = "--runtime onnxruntime runs the ONNX graphs on the CPU", "Use --runtime tensorrt"
        if hardware.find_gpu() is None:
            cause, remedy = "no GPU was found", "Compare on a machine with an NVIDIA GPU"
        raise InputError(
            f"--require {','.join(needs_gpu)} needs the plans to run on a GPU, but {cause}. "
            f"{remedy}, or judge only the graphs with --require ''."
        )
    return require


def _scorable(
    variants: Sequence[RunConfig], *, named: bool
) -> tuple[list[RunConfig], dict[str, str], tuple[str, ...]]:
    """Return the variants that can run here, the reason that each other one cannot, and notes for the report.

    `named` tells whether --candidate chose the variants. If it did, one that cannot run is refused.
    """
    reasons = {variant.label: why_unrunnable(variant.variant, variant.runtime) for variant in variants}
    for variant in () if named else variants[1:]:
        skipping = variant.variant.skipping
        if variant.variant.ranks > 1 and variant.ranks > torchrun.world_size():
            reasons[variant.label] = torchrun.wrong_count("it", variant.ranks)
        if skipping and skipping.fitted_with != variant.sampling.loop_options():
            options = ", ".join(f"{name} {value}" for name, value in skipping.fitted_with.items())
            reasons[variant.label] = (
                f"its skipped steps were fitted with {options or 'the defaults'}. Name it with --candidate "
                "to get the command that fits these."
            )
    kept = [variant for variant in variants if not reasons[variant.label]]
    left_out = [variant for variant in variants if reasons[variant.label]]
    if left_out and (named or left_out[0] is variants[0] or len(kept) < 2):
        raise InputError(f"{left_out[0].name} cannot be scored here: {reasons[left_out[0].label]}")
    notes = tuple(
        f"{variant.name} was not scored, so this run cannot pass: {reasons[variant.label]}"
        for variant in left_out
    )
    notes += tuple(note for variant in kept for note in variant.notes)
    for note in notes:
        warn(note)
    return kept, {variant.label: str(reasons[variant.label]) for variant in left_out}, notes


def _check(comparison: request.Comparison) -> None:
    """Refuse a comparison that its variants, the ranks or the workers cannot carry out."""
    variants = comparison.variants
    check_ranks(variants)
    if (split := next((variant for variant in variants if variant.ranks > 1), None)) and comparison.on_ray:
        raise InputError(
            f"Ray takes each variant in one process, and {split.name} "
            f"runs on {split.ranks} ranks. Use it on a variant that is not split, with no --cfg-parallel."
        )
    for variant in variants:
        variant.check()
        for scenario in comparison.scenarios:
            if not (scenario.adapter or scenario.range_end):
                scenario.applied_to(variant).check()
    check_layers_sample(comparison.config.layers_sample, comparison.config.layers, comparison.samples)
    if comparison.config.layers:
        cache_dir("traces", to_write=True)
        check_diagnosable(variants)
    request.warn_if_calibrated_on(variants, comparison.samples)
    check_workers(comparison)
