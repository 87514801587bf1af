"""A build from start to finish. This process decides what is stale and holds no weights."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from trtcmp._build import prequantized, swapping
from trtcmp._build.request import UNQUANTIZED, Options, VariantConfig, job_for, plan_job
from trtcmp._build.resources import prune_calibrations, streaming_only_if_needed, warn_if_short
from trtcmp._build.stages import MODEL_PACKAGES, RECORDING, CalibrationConfig, CalibrationResult
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import (
    MAIN_DENOISERS,
    REFERENCE,
    WITHHELD,
    Calibration,
    Component,
    ComponentInfo,
    Manifest,
    ModelRef,
    Variant,
)
from trtcmp._bundle.update import Update, updating
from trtcmp._config.precisions import FLOAT_DTYPES, FP16_MAX, NAMES, PRECISIONS
from trtcmp._core.compiler.plans import with_plans
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.graph.tidy import REVISION
from trtcmp._core.loaders.identity import fingerprint_of, origins
from trtcmp._core.quantization.recipes import QuantizeArgs, select_layers
from trtcmp._util import stages
from trtcmp._util.console import announced, say, warn
from trtcmp._util.errors import InputError, StageError, suggest
from trtcmp._util.files import digest, versions

_GRAPH_PACKAGES = (*MODEL_PACKAGES, "onnx", "onnx-ir")
# A graph's key has these by their result, so that a change that picks the same layers is free.
_CHOOSING_LAYERS = {
    "skip_list",
    "family_skip_list",
    "avoid_slow_layers",
    "ignored_layers",
    "unquantized_layers",
}


def build_bundle(
    source: ModelRef,
    pipeline: Any,
    out: Path,
    options: Options,
    wanted: dict[str, VariantConfig],
    toolchain: Toolchain,
    timing_cache: Path | None,
    force: bool,
    plans: bool = True,
) -> Bundle:
    """`pipeline` is the user's own object, or None to load `source` in a child process."""
    with updating(out, force) as update:
        previous = update.previous.manifest if update.previous else None
        job = plan_job(source, options, previous, pipeline, toolchain)
        for name, each in wanted.items():  # they share one calibration
            job, old = job_for(job, each), previous.variants.get(name) if previous else None
            if (
                old
                and old.calibration
                and (old.calibration.samples or old.calibration.prompts == WITHHELD)
                and not job.calibration.samples
            ):
                warn(
                    f"{name} was calibrated on {old.calibration.prompts}, and now takes built-in prompts. "
                    "To keep yours, give --calibration-prompts again."
                )
        prequantized.refuse_mixing(update.previous, job, wanted)
        swapping.refuse_fixed_weights(job, wanted, previous)
        own = (FLOAT_DTYPES.get(each, each) for each in job.layout.precisions.values())
        toolchain.require(filter(None, [job.layout.dtype, *own]))
        with ExitStack() as hosting, stages.child(_checks) as checker:
            graphs = _Graphs(update, previous, pipeline, hosting, checker, toolchain, options.keep_reference)
            variants, chosen = graphs.make(job, wanted)
        manifest = Manifest(
            **dict(graphs.recording),
            source=source,
            sampling=job.sampling,
            layout=job.layout,
            variants=with_plans(update, variants, chosen, timing_cache) if plans else variants,
            files={},
            versions=versions(*_GRAPH_PACKAGES, "nvidia-modelopt", "polygraphy"),
            fingerprint=fingerprint_of(source, pipeline, graphs.recording.recorded),
            origins=origins(source) if pipeline is None else {},
        )
        for warning in manifest.lora_warnings():
            warn(warning)
        return update.commit(manifest)


@dataclass
class _Graphs:
    """The stages that make a bundle's graphs. Each runs only if its key is not in the bundle already."""

    _update: Update
    _previous: Manifest | None
    _pipeline: Any
    _hosting: ExitStack  # holds the model's process
    _checker: stages.Caller
    _toolchain: Toolchain
    _keep_reference: bool
    _fresh: set[str] = field(default_factory=set)  # the calibrations that this build has run

    def make(
        self, job: CalibrationConfig, wanted: dict[str, VariantConfig]
    ) -> tuple[dict[str, Variant], dict[str, Toolchain]]:
        """All of the bundle's variants, and the toolchains of those that this build is to compile."""
        self._turn_to(job)
        before = self._previous.variants if self._previous else {}
        for ranks in {each.ranks for each in wanted.values()} - {1, *(old.ranks for old in before.values())}:
            with announced(doing := f"Checking that the model splits in {ranks}"):
                self._model(doing, "check_split", ranks)
        self.recording = self._record(wanted)
        reference = {name: self._reference(name, part) for name, part in self.recording.recorded.items()}
        precision = NAMES[next(iter(reference.values())).dtype]
        variants = before | {REFERENCE: Variant(precision=precision, components=reference)}
        building, chosen = dict(wanted), {REFERENCE: self._toolchain}
        for name, old in before.items():
            if name in (REFERENCE, *wanted) or (old.skipping and old.skipping.source in {*before, *wanted}):
                continue
            if self._still_fits(old, reference):
                components = {p: c if c.own else reference[p] for p, c in old.components.items()}
                variants[name] = old.with_(components=components)
            else:
                say(f"Rebuilding the variant {name} as it was built, since its reference has changed")
                building[name] = self._as_built(name)
        for name, each in building.items():
            if (own := job_for(job, each)).key != self._job.key:
                self._turn_to(own)
            variants[name] = self._variant(name, each, reference, own.calibration)
            if self._toolchain.supports(each.precision):
                chosen[name] = each.toolchain or self._toolchain_for(name, variants[name])
            dropped = set(before.get(name, variants[name]).own_plans()) - set(variants[name].own_plans())
            if lost := ", ".join(sorted({p.target for p in dropped if not self._toolchain.replaces(p)})):
                warn(f"{name} loses its other plans, for {lost}. `trtcmp compile` makes them again.")
        return _with_skipping_variants(before, variants, wanted), chosen

    def _toolchain_for(self, name: str, variant: Variant) -> Toolchain:
        data = [self._update.locate(component.data) for component in variant.components.values()]
        return streaming_only_if_needed(self._toolchain, name, data, self.recording.served)

    def _turn_to(self, job: CalibrationConfig) -> None:
        """A process serves one calibration, and only one holds the model at a time."""
        self._hosting.close()
        host = stages.child if self._pipeline is None else stages.in_process
        self._job, self._model = job, self._hosting.enter_context(host(_source_model, job, self._pipeline))

    def _as_built(self, name: str) -> VariantConfig:
        """It follows its plan for this build's target, which is the one that the new reference has."""
        assert self._previous is not None
        plan = next(filter(self._toolchain.replaces, self._previous.variants[name].own_plans()), None)
        return VariantConfig.as_built(self._previous, name, Toolchain.of(plan).installed() if plan else None)

    def _record(self, wanted: dict[str, VariantConfig]) -> CalibrationResult:
        job, previous, update = self._job, self._previous, self._update
        parts = previous.recorded.values() if previous and not update.force else ()
        if previous and parts and all(part.key == job.key and update.intact(part.controls) for part in parts):
            say("Reusing the calibration")
            self._refuse_mistakes(previous.recorded, wanted)
            return CalibrationResult(
                **{name: getattr(previous, name) for name in CalibrationResult.model_fields}
            )
        if self._calibrated():
            say("Reusing the calibration")
        else:
            with announced(doing := f"Loading {job.source.model or job.source.pipeline_class}"):
                surveyed = self._model(doing, "survey")
            self._refuse_mistakes(surveyed, wanted)
            warn_if_short(surveyed, len(wanted), job, update.root)
        self._calibrate()
        recording = CalibrationResult.model_validate_json((job.cache / RECORDING).read_text())
        self._refuse_mistakes(recording.recorded, wanted)
        for name, part in recording.recorded.items():
            copy = partial(shutil.copy, job.cache / f"{name}.controls.safetensors")
            folder, copied = self._update.stage(f"{job.key}-{name}", copy)
            self._update.add(part.controls, folder / Path(copied).name)
        return recording

    def _calibrated(self) -> bool:
        return self._job.key in self._fresh if self._update.force else (self._job.cache / RECORDING).exists()

    def _calibrate(self) -> None:
        if not self._calibrated():
            prune_calibrations(self._job.cache.parent)
            with announced(doing := "Recording one sample" if self._job.prequantized else "Calibrating"):
                self._model(doing, "calibrate")
            self._fresh.add(self._job.key)
        os.utime(self._job.cache)  # for pruning

    def _refuse_mistakes(self, recorded: dict[str, ComponentInfo], wanted: dict[str, VariantConfig]) -> None:
        for name, precision in self._job.layout.precisions.items():
            if name not in recorded:
                raise InputError(
                    f"--component-precision names {name}, which is not being built: see --components. "
                    f"{suggest(name, recorded)}"
                )
            if recorded[name].role == "denoiser" and precision in PRECISIONS:
                raise InputError(f"{name} is a denoiser, so --precision sets its quantized precision.")
        for each in wanted.values():
            self._selection(each, recorded)

    def _selection(
        self, wanted: VariantConfig, recorded: dict[str, ComponentInfo]
    ) -> dict[str, tuple[str, list[str]]]:
        """The precision and the layers of each component that a variant quantizes."""
        if self._job.prequantized and wanted.precision in PRECISIONS:
            return prequantized.selection(self._job.prequantized, recorded)
        if not (quantized := self._quantized(recorded, wanted.precision)):
            return {}
        layers = select_layers(wanted.recipe, quantized, recorded)
        return {name: (precision, layers[name]) for name, precision in quantized.items()}

    def _quantized(self, recorded: dict[str, ComponentInfo], of_denoisers: str) -> dict[str, str]:
        if of_denoisers not in PRECISIONS:
            return {}
        denoisers = {name: of_denoisers for name, part in recorded.items() if part.role == "denoiser"}
        chosen = denoisers | self._job.layout.precisions
        return {name: chosen[name] for name in recorded if chosen.get(name) in PRECISIONS}

    def _still_fits(self, old: Variant, reference: dict[str, Component]) -> bool:
        quantized = self._quantized(self.recording.recorded, old.precision)
        wanted = {name: (c.basis, quantized.get(name)) for name, c in reference.items()}
        return wanted == {name: (c.basis, c.precision) for name, c in old.components.items()}

    def _dtype(self, name: str, recorded: ComponentInfo) -> str:
        layout = self._job.layout
        usual = layout.dtype if recorded.role == "denoiser" else None
        asked = FLOAT_DTYPES.get(layout.precisions.get(name, ""), usual)
        dtype = asked or recorded.dtype
        if dtype == "float16" and recorded.overflows:
            module, peak = next(iter(recorded.overflows.items()))
            found = f"FP16 overflow: {name}'s {module} reaches {peak:.3g}, and FP16 ends at {FP16_MAX:.0f}."
            if asked:
                raise StageError(f"{found} Build {name} in bf16 or fp32.")
            dtype = "bfloat16" if self._toolchain.supports("bfloat16") else "float32"
            warn(f"{found} {name} is kept wider, in {dtype}.")
        self._toolchain.require([dtype])
        return dtype

    def _reference(self, name: str, recorded: ComponentInfo) -> Component:
        job, dtype = self._job, self._dtype(name, recorded)
        graph = (job.source.digest, name, recorded.shapes, job.layout.ranges, dtype)
        swappable = ["swappable"] * swapping.swappable(job, name)
        halved = ["halved"] * job.layout.cfg_parallel
        basis = digest("reference", *graph, *swappable, *halved, versions(*_GRAPH_PACKAGES))
        key = digest(basis, REVISION)
        if self._keep_reference and self._previous:
            old = self._previous.variants[REFERENCE].components[name]
            key = old.key if old.basis == basis else key
        return self._graph(REFERENCE, name, key, partial(self._export, name, dtype, basis, 1))

    def _export(
        self, name: str, dtype: str, basis: str, ranks: int, doing: str, folder: Path
    ) -> dict[str, Any]:
        controls = self._update.locate(self.recording.recorded[name].controls)
        found = self._model(doing, "export", name, dtype, controls, self.recording.served, folder, ranks)
        return found | {"dtype": dtype, "basis": basis}

    def _split(self, part: str, whole: Component, ranks: int) -> tuple[Path, dict[str, Any]]:
        """The checked graph that a split variant is quantized from, which the bundle does not keep."""

        def run(folder: Path) -> dict[str, Any]:
            with announced(doing := f"Splitting {part} in {ranks}"):
                fields = self._export(part, whole.dtype, whole.basis, ranks, doing, folder)
                arguments = (folder / f"{part}.onnx", fields["signature"], whole.dtype, ranks)
                self._checker(doing, "check_reference", *arguments)
            return fields

        folder, fields = self._update.stage(digest("split", whole.key, ranks), run)
        return folder / f"{part}.onnx", fields

    def _variant(
        self, name: str, wanted: VariantConfig, reference: dict[str, Component], calibration: Calibration
    ) -> Variant:
        components, wanted = dict(reference), swapping.fitted(self._job, name, wanted)
        method = wanted.recipe.model_dump(exclude=_CHOOSING_LAYERS)
        split = [part for part in reference if part in MAIN_DENOISERS and wanted.ranks > 1]
        if wanted.precision == UNQUANTIZED:
            for part, whole in ((part, reference[part]) for part in split):
                export = partial(self._export, part, whole.dtype, whole.basis, wanted.ranks)
                components[part] = self._graph(name, part, digest(name, whole.key, wanted.ranks), export)
            return Variant(precision=NAMES[components[split[0]].dtype], components=components)

        def quantize(part: str, order: QuantizeArgs, doing: str, folder: Path) -> dict[str, Any]:
            self._calibrate()  # the bundle may have outlived the cache
            kept = reference[part].model_dump(include={"signature", "dtype", "basis"})
            if part in split:
                onnx, kept = self._split(part, reference[part], wanted.ranks)
                order = replace(order, reference=onnx)
            return kept | self._model(doing, "quantize", part, order, folder) | {"precision": order.precision}

        for part, (precision, layers) in self._selection(wanted, self.recording.recorded).items():
            key = digest("quantized", name, reference[part].key, self._job.key, precision, method, layers)
            key = digest(key, wanted.ranks) if part in split else key
            onnx, swappable = self._update.locate(reference[part].onnx), swapping.swappable(self._job, part)
            order = QuantizeArgs(onnx, wanted.recipe, precision, layers, swappable)
            components[part] = self._graph(name, part, key, partial(quantize, part, order))
        variant = Variant(precision=wanted.precision, components=components)
        if self._job.prequantized:  # neither a recipe nor a calibration of ours is behind it
            prequantized.warn_of_the_rest(self._job.prequantized, self.recording.recorded)
            return variant
        calibration = calibration if self.recording.prompted else calibration.with_(prompts=None)
        return variant.with_(recipe=wanted.recipe.model_dump(mode="json"), calibration=calibration)

    def _graph(
        self, variant: str, part: str, key: str, make: Callable[[str, Path], dict[str, Any]]
    ) -> Component:
        update, onnx = self._update, f"{variant}/{part}.onnx"
        before = self._previous.variants.get(variant) if self._previous else None
        old = before.components.get(part) if before else None
        if old and old.key == key and not update.force and update.intact(*old.graph_paths()):
            say(f"Reusing {onnx}")
            return old

        def run(folder: Path) -> dict[str, Any]:
            with announced(doing := f"Exporting {onnx}"):
                return make(doing, folder)

        folder, fields = update.stage(key, run)
        files = {"onnx": onnx, "data": f"{onnx}.data"}
        files |= {"scales": f"{variant}/{part}.scales.safetensors"} if "precision" in fields else {}
        for relative in files.values():
            update.add(relative, folder / Path(relative).name)
        component = Component.model_validate({"key": key, **files, **fields})
        if self._job.layout.cfg_parallel and component.own and part in MAIN_DENOISERS:
            tuned = component.signature.tuned_for_one_branch(self._job.sampling.batch_size)
            component = component.with_(signature=tuned)
        if swapping.swappable(self._job, part):
            component = swapping.with_weight_inputs(component, update.locate(onnx))
        return component.with_(checks=update.stage(f"{key}-check", partial(self._check, component))[1])

    def _check(self, component: Component, _: Path) -> Any:
        doing, onnx = f"Checking {component.onnx}", self._update.locate(component.onnx)
        with announced(doing):
            if component.precision:
                return self._checker(doing, "check_quantized", onnx, component.quantized, component.dtype)
            arguments = (onnx, component.signature, component.dtype, component.ranks)
            return self._checker(doing, "check_reference", *arguments)


def _with_skipping_variants(
    before: dict[str, Variant], variants: dict[str, Variant], wanted: dict[str, VariantConfig]
) -> dict[str, Variant]:
    """Each follows the variant whose files it shares, and keeps its schedule."""
    for name, old in before.items():
        if old.skipping and name not in wanted:
            source = variants.get(old.skipping.source, variants[name])
            variants = variants | {name: source.with_(skipping=old.skipping)}
            if any(
                old.components[p].key != c.key for p, c in source.components.items() if p in old.components
            ):
                warn(f"{name} now runs new engines, but was fitted to the old. Run its `trtcmp tune` again.")
    return variants


def _source_model(job: CalibrationConfig, pipeline: Any) -> Any:
    from trtcmp._build.source_model import SourceModel

    return SourceModel(job, pipeline)


def _checks() -> Any:
    from trtcmp._build import checks

    return checks
