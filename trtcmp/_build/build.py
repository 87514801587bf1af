"""Runs a build from start to finish: the reference, the requested variants, their descendants, and plans."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from trtcmp._build import prequantized, swapping
from trtcmp._build.graphs import GraphBuilder
from trtcmp._build.kept import FOREIGN_OPTIONS
from trtcmp._build.request import (
    UNQUANTIZED,
    VariantConfig,
    calibration_for,
    configure_calibration,
    requested_calibration,
    variant_name,
)
from trtcmp._build.resources import streaming_only_if_needed
from trtcmp._build.stages import GRAPH_PACKAGES, CalibrationConfig, Prequantized
from trtcmp._build.toolchains import variant_toolchain, with_other_targets
from trtcmp._build.variants import covers_every_variant
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Manifest, Variant
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._bundle.update import Update
from trtcmp._config.commands import BuildConfig
from trtcmp._config.precisions import FLOAT_DTYPES
from trtcmp._core.compiler.plans import with_plans
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.loaders.identity import identified
from trtcmp._leaves.foreign.building import ForeignVariants
from trtcmp._leaves.foreign.files import ForeignFile
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.files import versions


def build_bundle(
    config: BuildConfig,
    source: ModelRef,
    update: Update,
    requested: dict[str, VariantConfig],
    given: Mapping[str, Mapping[str, ForeignFile]],
    toolchain: Toolchain,
    timing_cache: Path | None,
    quantizers: Prequantized | None,
) -> Bundle:
    """Create or update a bundle.

    `given` has the files of other tools, by variant and component. `quantizers` are those that ModelOpt
    left in the model.
    """
    pipeline = config.model if source.kind == "object" else None
    previous = update.previous.manifest if update.previous else None
    old_variants = _kept_variants(config, previous.variants) if previous else {}
    removed = previous.variants.keys() - old_variants.keys() if previous else set()
    foreign = ForeignVariants(update, given, replaced={*requested, *removed})
    calibration = configure_calibration(config, source, previous, toolchain, quantizers)
    requested = {
        name: variant
        if variant.derivation or variant.precision == UNQUANTIZED
        else replace(variant, calibration=requested_calibration(config, calibration, name, previous))
        for name, variant in requested.items()
    }
    calibration = _first_calibration(calibration, requested.values(), previous)
    prequantized.refuse_mixing(previous, calibration, requested)
    swapping.refuse_fixed_weights(calibration, requested, previous)
    foreign.check_layout(calibration.layout)
    precisions = (FLOAT_DTYPES.get(name, name) for name in calibration.layout.precisions.values())
    toolchain.require(filter(None, [calibration.layout.dtype, *precisions]))
    # The variants that --force and the compiler's options apply to.
    selected = {*requested, *given, *(old_variants if covers_every_variant(config) else ())}
    toolchains = dict.fromkeys([*requested, *given], toolchain) | {
        name: variant_toolchain(config, variant, toolchain)
        for name, variant in old_variants.items()
        if name in selected and name != REFERENCE and not variant.borrows_engines(name)
    }

    builder = GraphBuilder(update, calibration, pipeline, toolchain)
    with builder.worker:
        known_splits = {(1, 1), *((old.context_ranks, old.tensor_ranks) for old in old_variants.values())}
        for split in {(variant.ranks, variant.tensor_ranks) for variant in requested.values()} - known_splits:
            builder.check_split(*split)
        recording = builder.record(requested.values(), foreign.check_calls if foreign.files else None)
        reference = builder.reference()
        made = {name: foreign.variant(name, builder, reference, toolchain) for name in foreign.files}
        for name in (name for name in made if name in old_variants and name not in given):
            made[name] = made[name].with_(skipping=old_variants[name].skipping)
        variants, built = _make_variants(
            builder, calibration, update, old_variants, {REFERENCE: reference} | made, requested, selected
        )

    for name, chosen in toolchains.items():
        weights = [
            update.locate(graph.data) for graph in variants[name].graphs_of_one_rank if graph.has_graph
        ]
        toolchains[name] = streaming_only_if_needed(chosen, name, weights, recording.served)
    # A variant that only follows its parent keeps all of its compiler's settings.
    target_only = BuildConfig.read(model=config.model, target=config.target)
    for name in {*built, *made} - toolchains.keys():
        toolchains[name] = variant_toolchain(target_only, old_variants.get(name), toolchain)
    toolchains[REFERENCE] = toolchain
    for name in filter(toolchains.get, old_variants):
        old, new = old_variants[name], variants[name]
        variants[name] = with_other_targets(config, update, name, old, new, toolchains[name])
    usable = {
        name: chosen for name, chosen in toolchains.items() if chosen.supports(variants[name].precision)
    }
    source = identified(source, pipeline, recording.recorded).with_(lora_matches=recording.lora_matches)
    manifest = Manifest(
        **recording.model_dump(exclude={"lora_matches"}),
        source=source,
        sampling=calibration.sampling,
        layout=calibration.layout,
        calibration=calibration.calibration,
        variants=with_plans(update, variants, usable, timing_cache),
        files={},
        versions=versions(*GRAPH_PACKAGES, "nvidia-modelopt", "polygraphy"),
    )
    return update.commit(manifest.with_outcomes_of(previous) if previous else manifest)


def _kept_variants(config: BuildConfig, old_variants: dict[str, Variant]) -> dict[str, Variant]:
    """Leave out the variants of other tools that --reset removes, and those that run their files."""
    kinds = {option == "plan" for option in FOREIGN_OPTIONS if option in config.reset}
    name = config.name and variant_name(config.name)
    removed = [
        other
        for other, variant in old_variants.items()
        if name in (None, other, variant.parent)
        and any(graph.foreign and graph.foreign.is_plan in kinds for graph in variant.graphs)
    ]
    if removed:
        say(f"Removing {', '.join(removed)}, whose files another tool built")
    return {other: variant for other, variant in old_variants.items() if other not in removed}


def _first_calibration(
    build: CalibrationConfig, requested: Iterable[VariantConfig], previous: Manifest | None
) -> CalibrationConfig:
    """Choose the calibration that supplies the golden calls: one that a requested variant needs anyway."""
    needed = [calibration_for(build, variant) for variant in requested if variant.calibration]
    recorded = {info.key for info in previous.recorded.values()} if previous else set()
    return next((config for config in needed if config.key in recorded), needed[0] if needed else build)


def _make_variants(
    builder: GraphBuilder,
    calibration: CalibrationConfig,
    update: Update,
    old_variants: dict[str, Variant],
    variants: dict[str, Variant],
    requested: dict[str, VariantConfig],
    selected: Collection[str],
) -> tuple[dict[str, Variant], dict[str, VariantConfig]]:
    """Return all of the bundle's variants, and the configs of those that this build has made.

    `variants` has those that are ready, which include the reference. A variant that was not requested is kept
    as it is, unless its parent has changed or its graphs are damaged. --force applies to those `selected`.
    """
    previous = update.previous.manifest if update.previous else None
    reference = variants[REFERENCE]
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
        if old.borrows_engines(name) and not orphan:
            return _with_schedule_of(old, parent)
        if old.is_foreign:  # a pack has left out the variant whose files it runs
            raise InputError(
                f"{name} cannot be kept without {old.parent}. Use the bundle that it was packed from."
            )
        parent_key = old_variants[REFERENCE].key if orphan else old.parent_key
        if parent_key != parent.key or previous.layout.precisions != calibration.layout.precisions:
            say(
                f"Rebuilding the variant {name} as it was built, since its parent, {parent_name}, has changed"
            )
        elif not (update.force and name in selected) and all(
            update.intact(*component.graph_paths()) for component in old.own_components().values()
        ):
            return old.with_(components=reference.components | old.own_components())
        config = replace(
            VariantConfig.as_built(name, old, previous.sampling), recipe_options=old.recipe_options
        )
        if old.borrows_engines(name):
            # A skip schedule is fitted to a parent. This variant records how its parent was built, so that
            # one is restored.
            if (restored := str(old.parent)) not in variants:
                variants[restored] = build(restored, config)
            return _with_schedule_of(old, variants[restored])
        if not orphan and parent.precision == old.precision and not parent.skipping:
            config = replace(config, parent=parent_name, derivation=old.derivation)
        return build(name, config).with_(skipping=old.skipping)

    return {name: get(name) for name in (REFERENCE, *old_variants, *requested)} | variants, built


def _with_schedule_of(old: Variant, engines: Variant) -> Variant:
    """Give `engines` the skip schedule of `old`. If they are new, it is stale until it is fitted again."""
    return engines.with_(parent=old.parent, parent_key=old.parent_key, derivation=None, skipping=old.skipping)
