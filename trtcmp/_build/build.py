"""Runs a build from start to finish: the reference, the requested variants, their descendants, and plans."""

from dataclasses import replace
from pathlib import Path

from trtcmp._build import prequantized, swapping
from trtcmp._build.graphs import GraphBuilder
from trtcmp._build.request import VariantConfig, calibration_for, configure_calibration
from trtcmp._build.resources import streaming_only_if_needed
from trtcmp._build.stages import GRAPH_PACKAGES, CalibrationConfig, Prequantized
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, WITHHELD, Manifest, Variant
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._bundle.update import updating
from trtcmp._config.commands import BuildConfig
from trtcmp._config.precisions import FLOAT_DTYPES
from trtcmp._core.compiler.plans import with_plans
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.loaders.identity import identified
from trtcmp._util.console import say, warn
from trtcmp._util.files import versions


def build_bundle(
    config: BuildConfig,
    source: ModelRef,
    out: Path,
    requested: dict[str, VariantConfig],
    toolchain: Toolchain,
    timing_cache: Path | None,
    quantizers: Prequantized | None,
) -> Bundle:
    """Create or update the bundle at `out`. `quantizers` are those that ModelOpt left in the model."""
    pipeline = config.model if source.kind == "object" else None
    with updating(out, config.force) as update:
        previous = update.previous.manifest if update.previous else None
        old_variants = previous.variants if previous else {}
        calibration = configure_calibration(config, source, previous, toolchain, quantizers)
        for name, variant in requested.items():
            # With --parent, the one requested variant brings its parent's calibration, and no other is run.
            calibration = calibration_for(calibration, variant)
            _warn_of_lost_prompts(name, old_variants.get(name), calibration)
        prequantized.refuse_mixing(previous, calibration, requested)
        swapping.refuse_fixed_weights(calibration, requested, previous)
        precisions = (FLOAT_DTYPES.get(name, name) for name in calibration.layout.precisions.values())
        toolchain.require(filter(None, [calibration.layout.dtype, *precisions]))

        builder = GraphBuilder(update, calibration, pipeline, toolchain)
        with builder.worker:
            known_splits = {1, *(variant.ranks for variant in old_variants.values())}
            for ranks in {variant.ranks for variant in requested.values()} - known_splits:
                builder.check_split(ranks)
            recording = builder.record(requested.values())
            variants, built = _make_variants(builder, calibration, previous, requested, toolchain)

        toolchains = {REFERENCE: toolchain}
        for name, variant in built.items():
            if toolchain.supports(variant.precision):
                weights = [update.locate(component.data) for component in variants[name].components.values()]
                toolchains[name] = variant.toolchain or streaming_only_if_needed(
                    toolchain, name, weights, recording.served
                )
            if name in old_variants:
                _warn_of_lost_plans(name, old_variants[name], variants[name], toolchain)
        source = identified(source, pipeline, recording.recorded).with_(lora_matches=recording.lora_matches)
        for warning in source.lora_warnings():
            warn(warning)
        return update.commit(
            Manifest(
                **recording.model_dump(exclude={"lora_matches"}),
                source=source,
                sampling=calibration.sampling,
                layout=calibration.layout,
                variants=with_plans(update, variants, toolchains, timing_cache),
                files={},
                versions=versions(*GRAPH_PACKAGES, "nvidia-modelopt", "polygraphy"),
            )
        )


def _make_variants(
    builder: GraphBuilder,
    calibration: CalibrationConfig,
    previous: Manifest | None,
    requested: dict[str, VariantConfig],
    toolchain: Toolchain,
) -> tuple[dict[str, Variant], dict[str, VariantConfig]]:
    """Return all of the bundle's variants, and the configs of those that this build has made.

    A variant that was not requested is kept as it is, unless its parent has changed.
    """
    old_variants = previous.variants if previous else {}
    reference = builder.reference()
    variants: dict[str, Variant] = {REFERENCE: reference}
    built: dict[str, VariantConfig] = {}

    def get(name: str) -> Variant:
        if name not in variants:
            variants[name] = build(name, requested[name]) if name in requested else follow_parent(name)
        return variants[name]

    def build(name: str, config: VariantConfig) -> Variant:
        if config.derivation:
            parent = get(config.parent)
            sampling = previous.sampling if previous and config.parent not in built else calibration.sampling
            config = config.derived_from(parent, sampling, builder.recording.recorded)
        built[name] = config
        return builder.variant(name, config, reference)

    def follow_parent(name: str) -> Variant:
        assert previous is not None
        old = old_variants[name]
        orphan = old.parent not in (*old_variants, *requested)  # a pack may have left the parent out
        parent_name = REFERENCE if orphan else str(old.parent)
        parent = get(parent_name)
        if old.skipping and not orphan:
            return _with_schedule_of(old, parent)
        parent_key = old_variants[REFERENCE].key if orphan else old.parent_key
        if parent_key == parent.key and previous.layout.precisions == calibration.layout.precisions:
            return old.with_(components=reference.components | old.own_components())
        say(f"Rebuilding the variant {name} as it was built, since its parent, {parent_name}, has changed")
        # It is compiled with the settings of its existing plan for this build's target.
        plan = next(filter(toolchain.replaces, old.own_plans()), None)
        config = VariantConfig.as_built(name, old, previous.sampling)
        config = replace(config, toolchain=Toolchain.of(plan).installed() if plan else None)
        if old.skipping:
            # A skip schedule is fitted to a parent. This variant records how its parent was built, so that
            # one is restored.
            if (restored := str(old.parent)) not in variants:
                variants[restored] = build(restored, config)
            return _with_schedule_of(old, variants[restored])
        if not orphan and parent.precision == old.precision and not parent.skipping:
            config = replace(config, parent=parent_name, derivation=old.derivation)
        return build(name, config)

    return {name: get(name) for name in (REFERENCE, *old_variants, *requested)} | variants, built


def _with_schedule_of(old: Variant, engines: Variant) -> Variant:
    """Give `engines` the skip schedule of `old`. If they are new, it is stale until it is fitted again."""
    return engines.with_(parent=old.parent, parent_key=old.parent_key, derivation=None, skipping=old.skipping)


def _warn_of_lost_plans(name: str, old: Variant, new: Variant, toolchain: Toolchain) -> None:
    """Warn if a variant's new graphs cost it plans that this build does not compile again."""
    dropped = set(old.own_plans()) - set(new.own_plans())
    if targets := sorted({plan.target for plan in dropped if not toolchain.replaces(plan)}):
        warn(f"{name} loses its other plans, for {', '.join(targets)}. `trtcmp compile` makes them again.")


def _warn_of_lost_prompts(name: str, old: Variant | None, config: CalibrationConfig) -> None:
    """Warn if a variant that was calibrated on the user's prompts is about to take the built-in ones."""
    before = old.calibration if old else None
    if before and (before.samples or before.prompts == WITHHELD) and not config.calibration.samples:
        warn(
            f"{name} was calibrated on {before.prompts}, and now takes built-in prompts. "
            "To keep yours, give --calibration-prompts again."
        )
