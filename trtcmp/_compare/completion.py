"""Adds to a judged report what helps a reader to act on it. Nothing here changes a gate or the verdict."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from pydantic import JsonValue

from trtcmp._bundle.manifest import Calibration, Plan
from trtcmp._compare.recommendation import paired_differences, recommend
from trtcmp._compare.request import Comparison
from trtcmp._core.compiler.estimate import Estimate, NoEstimate, card_for_plans, computed_share, estimate
from trtcmp._core.compiler.kernels import quantized_share
from trtcmp._core.metrics.schema import BuildFacts, CalibrationFacts, Report, VariantRun
from trtcmp._core.quantization.recipes import Recipe, load_recipe
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import TrtcmpError
from trtcmp._util.files import data_dir


def complete_report(report: Report, comparison: Comparison) -> Report:
    """Add the date, how each variant was built, estimates where nothing was timed, and a recommendation."""
    run_configs = comparison.variants
    variants = [report.reference, *(report.candidates[run_config.label] for run_config in run_configs[1:])]
    plans = list(map(_denoiser_plan, run_configs, variants))
    variants = [
        variant.with_(build=_build_facts(run_config, plan))
        for variant, run_config, plan in zip(variants, run_configs, plans, strict=True)
    ]
    if report.reference.performance.gpu is None:
        variants = [
            variant.with_(estimate_reason=result)
            if isinstance(result, str)
            else variant.with_(estimate=result)
            for variant, result in zip(variants, _estimates(run_configs, plans), strict=True)
        ]
    report = report.with_(
        created=datetime.now(UTC).replace(microsecond=0),
        reference=variants[0],
        candidates={c.label: variant for c, variant in zip(run_configs[1:], variants[1:], strict=True)},
        differences=paired_differences(report.candidates),
    )
    return report.with_(recommendation=recommend(report, comparison.require))


def _denoiser_plan(run_config: RunConfig, variant: VariantRun) -> Plan | None:
    """Return the first denoiser's plan that ran, or if none did, the one that was compiled last."""
    recorded = run_config.bundle.manifest.recorded
    denoiser = next(
        c for name, c in run_config.variant.components.items() if recorded[name].role == "denoiser"
    )
    return next((plan for plan in denoiser.plans if plan.path in variant.files), denoiser.current_plan)


def _build_facts(run_config: RunConfig, plan: Plan | None) -> BuildFacts:
    variant = run_config.variant
    recipe, changes = nearest_recipe(variant.recipe) if variant.recipe else (None, {})
    return BuildFacts(
        recipe=recipe,
        recipe_changes=changes,
        calibration=_calibration_facts(variant.calibration) if variant.calibration else None,
        foreign=variant.is_foreign,
        parent=variant.parent,
        target=plan.target if plan else None,
        compiler=f"{plan.compiler} {plan.compiler_version}" if plan else None,
        quantized_share=quantized_share(run_config.bundle.manifest, variant),
    )


def nearest_recipe(stored: Mapping[str, JsonValue]) -> tuple[str, dict[str, JsonValue]]:
    """Return the built-in recipe that differs from a stored one in the fewest fields, and those fields."""
    fields = Recipe().model_dump(mode="json") | dict(stored)  # an earlier release stored fewer fields
    changes = {}
    for path in sorted(data_dir("recipes").glob("*.json")):
        built_in = load_recipe(path.stem).model_dump(mode="json")
        changes[path.stem] = {name: value for name, value in fields.items() if built_in.get(name) != value}
    return min(changes.items(), key=lambda item: len(item[1]))


def _calibration_facts(calibration: Calibration) -> CalibrationFacts:
    return CalibrationFacts(
        samples=calibration.size,
        prompts=None
        if calibration.prompts is None
        else "built-in"
        if calibration.prompts == "built-in"
        else "custom",
        prompts_digest=calibration.prompts_digest,
        first_seed=calibration.first_seed,
        steps=calibration.sampling.num_inference_steps,
        device=calibration.device,
    )


def _estimates(run_configs: Sequence[RunConfig], plans: Sequence[Plan | None]) -> list[Estimate | str]:
    """Return each variant's estimate, or the reason that it has none.

    The speed-ups are over this run's reference, which need not be the bundle's.
    """
    results: list[Estimate | str] = []
    for run_config in run_configs:
        try:
            result = estimate(run_config.bundle, run_config.name, card_for_plans(plans))
        except (
            NoEstimate,
            TrtcmpError,
        ) as reason:  # a file that the run did not need must not cost the report
            results.append(str(reason))
            continue
        reference, speedup, request_speedup = results[0] if results else result, None, None
        if isinstance(reference, Estimate):
            reference_ms = reference.call_ms * computed_share(run_configs[0].variant)
            speedup = reference_ms / (result.call_ms * computed_share(run_config.variant))
            if reference.stages_ms and result.stages_ms:
                request_speedup = sum(reference.stages_ms.values()) / sum(result.stages_ms.values())
        results.append(result.with_(speedup=speedup, request_speedup=request_speedup))
    return results
