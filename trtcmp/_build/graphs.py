"""Makes a variant's ONNX graphs. This process decides what is stale, and a worker holds the weights."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import JsonValue

from trtcmp._build import prequantized, swapping
from trtcmp._build.request import UNQUANTIZED, VariantConfig, calibration_for
from trtcmp._build.resources import announce_needs
from trtcmp._build.stages import (
    CALIBRATE,
    CHECK,
    EXPORT,
    GRAPH_PACKAGES,
    QUANTIZE,
    SHARD,
    CalibrationConfig,
    CalibrationResult,
    ExportInput,
    GraphInfo,
    QuantizeInput,
    golden_calls_file,
)
from trtcmp._bundle.manifest import (
    MAIN_DENOISERS,
    REFERENCE,
    WITHHELD,
    Component,
    ComponentInfo,
    Manifest,
    Variant,
)
from trtcmp._bundle.signature import Signature
from trtcmp._bundle.update import Update
from trtcmp._config.precisions import FLOAT_DTYPES, FP16_MAX, NAMES, PRECISIONS
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.quantization.recipes import QuantizeArgs, select_layers
from trtcmp._util.console import announced, say, warn
from trtcmp._util.errors import InputError, StageError, suggest
from trtcmp._util.files import versions
from trtcmp._util.store import Entry, Stage, Store
from trtcmp._util.worker import Worker, in_worker

if TYPE_CHECKING:
    from trtcmp._build import checks, source_model
    from trtcmp._leaves.tensor_parallel import splitting
else:
    splitting = in_worker(import_module, "trtcmp._leaves.tensor_parallel.splitting")
    checks = in_worker(import_module, "trtcmp._build.checks")
    source_model = in_worker(import_module, "trtcmp._build.source_model")

In = TypeVar("In")

_FIELDS_THAT_CHOOSE_LAYERS = {
    "skip_list",
    "family_skip_list",
    "avoid_slow_layers",
    "ignored_layers",
    "unquantized_layers",
}


class GraphBuilder:
    """Makes graphs for one update of a bundle. A stage runs only if its result is nowhere to be found.

    `pipeline` is the user's own object, or None to have the worker load the model's files. Call `record`
    first, or `reuse_recording` if the bundle's reference is to stay as it is.
    """

    def __init__(
        self, update: Update, config: CalibrationConfig, pipeline: object, toolchain: Toolchain
    ) -> None:
        self._update, self._pipeline, self._toolchain = update, pipeline, toolchain
        self._previous = update.previous.manifest if update.previous else None
        self._calibrations = Store(refresh=update.force)
        self.worker = Worker(in_process=pipeline is not None)
        self._build_config = config  # `_config` differs from it while a variant has its own calibration
        self._load(config)

    def check_split(self, ranks: int, tensor_ranks: int) -> None:
        """Refuse a model whose tokens or weights cannot be split over so many ranks, before any long work."""
        with announced(title := f"Checking that the model splits in {ranks * tensor_ranks}"):
            self.worker.call(title, self._model.check_split, ranks, tensor_ranks)

    def record(
        self,
        variants: Iterable[VariantConfig],
        check_calls: Callable[[dict[str, Signature]], None] | None = None,
    ) -> CalibrationResult:
        """Calibrate, unless that has been done.

        Before it starts, mistakes in `variants` are refused, and `check_calls` gets each component's call.
        """
        config, previous, update, variants = self._config, self._previous, self._update, list(variants)

        def is_current(info: ComponentInfo) -> bool:
            return info.key == config.key and update.intact(info.controls)

        self._say_if_reused(variants)
        if previous and not update.force and all(map(is_current, previous.recorded.values())):
            self.reuse_recording(previous)
            self._refuse_mistakes(previous.recorded, variants)
        else:
            if not self._calibrations.find(CALIBRATE, config.key):
                with announced(title := f"Loading {config.source.model or config.source.pipeline_class}"):
                    surveyed = self.worker.call(title, self._model.survey)
                self._refuse_mistakes(surveyed, variants)
                if check_calls:
                    check_calls(self.worker.call(title, self._model.calls))
                announce_needs(
                    surveyed, variants, self.worker.call(title, self._model.pace), config, update.root
                )
            calibration = self._calibrate()
            self.recording = calibration.result
            self._refuse_mistakes(self.recording.recorded, variants)
            for name, info in self.recording.recorded.items():
                update.write(info.controls, golden_calls_file(calibration.folder, name).read_bytes())
        return self.recording

    def _say_if_reused(self, variants: Iterable[VariantConfig]) -> None:
        """Say so if the cache has every calibration that this build may need, for its own variants too."""
        as_built = (
            VariantConfig.as_built(name, variant, old.sampling)
            for old in filter(None, [self._previous])
            for name, variant in old.variants.items()
            if variant.calibration and variant.calibration.prompts != WITHHELD
        )
        keys = {calibration_for(self._build_config, variant).key for variant in chain(variants, as_built)}
        if all(self._calibrations.find(CALIBRATE, key) for key in {self._config.key, *keys}):
            say("Reusing the calibration")

    def reuse_recording(self, manifest: Manifest) -> None:
        """Take what is known about the components from the bundle."""
        fields = manifest.model_dump(include={*CalibrationResult.model_fields})
        self.recording = CalibrationResult(**fields, lora_matches=manifest.source.lora_matches)

    def reference(self) -> Variant:
        """Export each component in 16 bits, or in the dtype that the user chose for it."""
        components = {
            name: self._export(REFERENCE, name, self._dtype(name, info))
            for name, info in self.recording.recorded.items()
        }
        return Variant(precision=NAMES[next(iter(components.values())).dtype], components=components)

    def variant(self, name: str, config: VariantConfig, reference: Variant) -> Variant:
        """Quantize and split the reference's graphs. The variant shares those that it leaves alone."""
        calibration_config = calibration_for(self._build_config, config)
        if calibration_config.key != self._config.key:
            self._load(calibration_config)
        config = swapping.adjust_recipe(self._config, name, config)
        components = dict(reference.components)
        variant = Variant(
            precision=config.precision,
            components={},
            parent=config.parent,
            parent_key=config.parent_key or reference.key,
            derivation=config.derivation,
        )
        if config.precision == UNQUANTIZED:
            for denoiser in filter(components.get, MAIN_DENOISERS) if config.ranks > 1 else ():
                components[denoiser] = self._export(name, denoiser, components[denoiser].dtype, config)
        for component, (precision, layers) in self._selection(config, self.recording.recorded).items():
            components[component] = self._quantize(
                name, component, components[component], config, precision, layers
            )
        for denoiser in filter(components.get, MAIN_DENOISERS) if config.tensor_ranks > 1 else ():
            components[denoiser] = self._shard(name, denoiser, components[denoiser], config.tensor_ranks)
        variant = variant.with_(components=components)
        if config.precision == UNQUANTIZED:
            return variant.with_(precision=reference.precision)
        if self._config.prequantized:  # neither a recipe nor a calibration of trtcmp's is behind it
            prequantized.warn_of_unused_quantizers(self._config.prequantized, self.recording.recorded)
            return variant
        calibration = calibration_config.calibration
        return variant.with_(
            recipe=config.recipe.model_dump(mode="json"),
            recipe_options=config.recipe_options,
            calibration=calibration if self.recording.prompted else calibration.with_(prompts=None),
        )

    def _load(self, config: CalibrationConfig) -> None:
        """Have the worker free any model that it holds, and load it for `config` when it is next needed."""
        self.worker.close()
        self._config, self._model = config, in_worker(source_model.SourceModel, config, self._pipeline)

    def _calibrate(self) -> Entry[CalibrationResult]:
        """Return the current config's calibration, from the user's cache if it is there."""

        def calibrate(folder: Path) -> CalibrationResult:
            with announced(title := "Recording one sample" if self._config.prequantized else "Calibrating"):
                return self.worker.call(title, self._model.calibrate, folder)

        return self._calibrations.run(CALIBRATE, self._config.key, calibrate)

    def _refuse_mistakes(self, recorded: dict[str, ComponentInfo], variants: Iterable[VariantConfig]) -> None:
        """Refuse precisions and recipes that name a component or a layer which the model does not have."""
        for name, precision in self._config.layout.precisions.items():
            if name not in recorded:
                raise InputError(
                    f"--component-precision names {name}, which is not being built: see --components. "
                    f"{suggest(name, recorded)}"
                )
            if recorded[name].role == "denoiser" and precision in PRECISIONS:
                raise InputError(f"{name} is a denoiser, so --precision sets its quantized precision.")
        for variant in variants:
            self._selection(variant, recorded)

    def _selection(
        self, config: VariantConfig, recorded: dict[str, ComponentInfo]
    ) -> dict[str, tuple[str, list[str]]]:
        """Return the precision and the layers of each component that a variant quantizes."""
        if config.precision not in PRECISIONS:
            return {}
        if self._config.prequantized:
            return prequantized.selection(self._config.prequantized, recorded)
        chosen = {name: config.precision for name, info in recorded.items() if info.role == "denoiser"}
        chosen |= self._config.layout.precisions
        precisions = {name: chosen[name] for name in recorded if chosen.get(name) in PRECISIONS}
        layers = select_layers(config.recipe, precisions, recorded)
        return {name: (precision, layers[name]) for name, precision in precisions.items()}

    def _dtype(self, name: str, info: ComponentInfo) -> str:
        """Choose a component's dtype. One that overflows FP16 is widened, unless the user asked for FP16."""
        layout = self._config.layout
        requested = FLOAT_DTYPES.get(
            layout.precisions.get(name, ""), layout.dtype if info.role == "denoiser" else None
        )
        dtype = requested or info.dtype
        if dtype == "float16" and info.overflows:
            module, peak = next(iter(info.overflows.items()))
            overflow = (
                f"FP16 overflow: {name}'s {module} reaches {peak:.3g}, and FP16 ends at {FP16_MAX:.0f}."
            )
            if requested:
                raise StageError(f"{overflow} Build {name} in bf16 or fp32.")
            dtype = "bfloat16" if self._toolchain.supports("bfloat16") else "float32"
            warn(f"{overflow} {name} is kept wider, in {dtype}.")
        self._toolchain.require([dtype])
        return dtype

    def _export_input(self, variant: str, name: str, dtype: str, split: VariantConfig | None) -> ExportInput:
        return ExportInput(
            model_digest=self._config.source.digest,
            component=name,
            shapes=self.recording.recorded[name].shapes,
            ranges=self._config.layout.ranges,
            dtype=dtype,
            ranks=split.ranks if split else 1,
            tensor_ranks=split.tensor_ranks if split else 1,
            swappable=swapping.swappable(self._config, name),
            cfg_parallel=self._config.layout.cfg_parallel,
            variant=variant,
            versions=versions(*GRAPH_PACKAGES),
        )

    def _trace(self, args: ExportInput, title: str, folder: Path) -> GraphInfo:
        golden_calls = self._update.locate(self.recording.recorded[args.component].controls)
        return self.worker.call(title, self._model.export, args, golden_calls, self.recording.served, folder)

    def _export(self, variant: str, name: str, dtype: str, split: VariantConfig | None = None) -> Component:
        args = self._export_input(variant, name, dtype, split)
        return self._graph(f"{variant}/{name}", EXPORT, args, partial(self._trace, args), dtype, None)

    def _quantize(
        self,
        variant: str,
        name: str,
        reference: Component,
        config: VariantConfig,
        precision: str,
        layers: list[str],
    ) -> Component:
        """Quantize a component's reference graph, or its split graph if the variant has several ranks."""
        split = None
        if name in MAIN_DENOISERS and config.ranks > 1:
            split = self._export_input("", name, reference.dtype, config)

        def quantize(title: str, folder: Path) -> GraphInfo:
            calibration = self._calibrate().folder  # the bundle may have outlived the cache
            onnx, info = (
                self._update.locate(reference.onnx),
                GraphInfo(signature=reference.signature, pieces=reference.pieces, macs=reference.macs),
            )
            if split:
                entry = self._update.store.run(EXPORT, split, partial(self._trace_split, split))
                onnx, info = entry.folder / f"{name}.onnx", entry.result
            swappable = swapping.swappable(self._config, name)
            args = QuantizeArgs(onnx, config.recipe, precision, layers, swappable)
            return self.worker.call(title, self._model.quantize, name, args, info, calibration, folder)

        args = QuantizeInput(
            graph_key=EXPORT.key(split) if split else reference.key,
            calibration_key=self._config.key,
            precision=precision,
            method=config.recipe.model_dump(mode="json", exclude=_FIELDS_THAT_CHOOSE_LAYERS),
            layers=layers,
            variant=variant,
        )
        return self._graph(
            f"{variant}/{name}", QUANTIZE, args, quantize, reference.dtype, precision, reference.parts
        )

    def _shard(self, variant: str, name: str, whole: Component, ranks: int) -> Component:
        """Give each rank a graph with its share of a finished graph's weights."""
        update, info, stem = self._update, self.recording.recorded[name], f"{variant}/{name}"
        whole, key = whole.with_(plan=None, plans=()), SHARD.key(args := (whole.key, ranks, stem))
        old = update.previous_component(variant, name)
        if old and old.key.startswith(key) and not update.force and update.intact(*old.graph_paths()):
            say(f"Reusing {old.onnx} and the other ranks' graphs")
            return old
        macs = {layer_name: layer.macs for layer_name, layer in info.layers_of(whole).items()}
        source = (self._tuned(whole), update.locate(whole.onnx), macs, update.locate(info.controls))

        def split(folder: Path) -> Component:
            with announced(title := f"Splitting the weights of {stem} in {ranks}"):
                return self.worker.call(title, splitting.split_weights, *source, ranks, stem, key, folder)

        entry = update.store.run(SHARD, args, split)
        for relative in (path for graph in entry.result.graphs for path in (graph.onnx, graph.data)):
            update.add(relative, entry.folder / Path(relative).name)
        return entry.result.with_(whole=whole)

    def _tuned(self, denoiser: Component) -> Component:
        """With --cfg-parallel, have a variant's own denoiser compiled for one guidance branch."""
        if not self._config.layout.cfg_parallel:
            return denoiser
        return denoiser.with_(
            signature=denoiser.signature.tuned_for_one_branch(self._config.sampling.batch_size)
        )

    def _trace_split(self, args: ExportInput, folder: Path) -> GraphInfo:
        """Export and check the graph that a split variant is quantized from. The bundle does not keep it."""
        with announced(title := f"Splitting {args.component} in {args.ranks}"):
            info, onnx = self._trace(args, title, folder), folder / f"{args.component}.onnx"
            self.worker.call(title, checks.check_reference, onnx, info.signature, args.dtype, args.ranks)
        return info

    def _graph(
        self,
        stem: str,
        stage: Stage[In, GraphInfo],
        args: In,
        compute: Callable[[str, Path], GraphInfo],
        dtype: str,
        precision: str | None,
        shared_parts: dict[str, Component] | None = None,
    ) -> Component:
        """Make and check the graph at `stem`, VARIANT/COMPONENT, unless the bundle's is current.

        `shared_parts` are the reference's other graphs of that component, which stay as they are.
        """
        (variant, name), update, onnx = stem.split("/"), self._update, f"{stem}.onnx"
        old = (stored := update.previous_component(variant, name)) and stored.with_all_weights
        if old and old.key == stage.key(args) and not update.force and update.intact(*old.graph_paths()):
            say(f"Reusing {onnx}")
            return old.with_(parts=shared_parts) if shared_parts else old

        def announced_compute(folder: Path) -> GraphInfo:
            with announced(title := f"Exporting {onnx}"):
                return compute(title, folder)

        entry = update.store.run(stage, args, announced_compute)
        component = _component(stem, entry.result, stage.key(args), dtype, precision)
        for relative in component.graph_paths():
            update.add(relative, entry.folder / Path(relative).name)
        component = component.with_(parts=shared_parts or component.parts)
        if component.unshared and name in MAIN_DENOISERS:
            component = self._tuned(component)
        if swapping.swappable(self._config, name):
            component = swapping.with_weight_inputs(component, update.locate(onnx))
        return component.with_(
            checks=update.store.run(CHECK, component.key, partial(self._check, name, component)).result
        )

    def _check(self, name: str, component: Component, folder: Path) -> dict[str, JsonValue]:
        """Check a component's graphs against PyTorch, and return the errors that were measured."""
        paths = {graph.onnx: self._update.locate(graph.onnx) for graph in component.graphs}
        info, args = self.recording.recorded[name], (component, paths, self._model.vae)
        with announced(title := f"Checking {component.onnx}"):
            errors = self.worker.call(title, checks.check_graphs, *args)
            if component.precision and info.role == "vae_decoder":
                golden_calls = self._update.locate(info.controls)
                errors |= self.worker.call(title, checks.try_quantized_decoder, *args, golden_calls)
        return errors


def _component(stem: str, info: GraphInfo, key: str, dtype: str, precision: str | None) -> Component:
    """Describe the graph at `stem`, and its parts beside it."""
    parts = {
        name: _component(f"{stem}.{name}", part, f"{key}.{name}", dtype, precision)
        for name, part in info.parts.items()
    }
    return Component(
        onnx=f"{stem}.onnx",
        data=f"{stem}.onnx.data",
        scales=f"{stem}.scales.safetensors" if precision else None,
        key=key,
        dtype=dtype,
        precision=precision,
        **dict(info.with_(parts=parts)),
    )
