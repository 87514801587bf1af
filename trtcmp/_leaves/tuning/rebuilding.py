"""Builds trial variants, which keep some of their parent's layers in more bits, and commits the winner.

A trial goes through the stages of `build`, checks included. So the graph that was measured is the graph that
is shipped, and the one that its recipe gives again.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtcmp._build.graphs import GraphBuilder
from trtcmp._build.request import CALIBRATION_SAMPLING, VariantConfig, calibration_for, configure_calibration
from trtcmp._build.stages import QUANTIZE
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Derivation, Manifest, Plan, Variant
from trtcmp._bundle.update import Update
from trtcmp._config.commands import BuildConfig
from trtcmp._config.sampling import CALIBRATION_SEED
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.plans import COMPILE, timing_cache_for, with_plans
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.loaders.source import source_for
from trtcmp._leaves.ranking.groups import LayerGroup
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._runtime.backends import TENSORRT
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, versions, write_text


def child_config(request: TuneRequest, groups: Sequence[LayerGroup]) -> VariantConfig:
    """Return the config of the tuned variant's child that keeps these groups in more bits."""

    def layers_in(bits: int) -> dict[str, tuple[str, ...]]:
        layers: dict[str, tuple[str, ...]] = {}
        for group in (group for group in groups if group.to_bits == bits):
            layers[group.component] = (*layers.get(group.component, ()), *group.layers)
        return layers

    derivation = Derivation(unquantized_layers=layers_in(16), fp8_layers=layers_in(8))
    return VariantConfig.child_of(request.bundle.manifest, request.source_name, derivation)


def calibration_options(request: TuneRequest, folder: Path) -> dict[str, object]:
    """Return the options with which `build` repeats the variant's calibration.

    The user's own calibration prompts are written to a file in `folder`.
    """
    calibration = child_config(request, []).calibration
    assert calibration is not None
    options: dict[str, object] = {"calibration_size": calibration.size}
    if calibration.first_seed != CALIBRATION_SEED and not calibration.samples:
        options["calibration_seed"] = calibration.first_seed
    if calibration.samples:
        rows = (
            {"prompt": sample.prompt, "negative_prompt": sample.negative_prompt, "seed": sample.seed}
            for sample in calibration.samples
        )
        options["calibration_prompts"] = path = folder / "calibration.jsonl"
        write_text(path, "".join(f"{json.dumps(row)}\n" for row in rows))
    for field, size in calibration.sampling.model_dump(exclude_defaults=True).items():
        options[f"calibration_{CALIBRATION_SAMPLING[field]}"] = size
    return options | {"calibration_budget": calibration.budget_gib}


def variant_plan(request: TuneRequest) -> Plan:
    """Return the plan whose target and compiler the new variant takes over."""
    name, component = next(iter(request.quantized.items()))
    if request.runtime == TENSORRT:
        return plan_for_this_machine(request.bundle, component)
    return component.current_plan or request.bundle.manifest.variants[REFERENCE].components[name].plans[-1]


class TrialBuilder:
    """Builds trials in the bundle's store, which holds two at most: the latest, and one that is kept."""

    def __init__(self, request: TuneRequest, update: Update) -> None:
        self._request, self._update = request, update
        self._manifest = manifest = request.bundle.manifest
        self._toolchain = Toolchain.of(variant_plan(request))
        self._latest_config: VariantConfig | None = None
        self._latest: set[Path] = set()  # the store's folders that hold each of the two trials
        self._kept: set[Path] = set()
        model = request.config.model
        source, model_hashes = source_for(request.bundle, model), fingerprint(request.bundle, model)
        config = BuildConfig(
            model=model, offload=request.config.offload, sampling=manifest.sampling.model_dump()
        )
        calibration = configure_calibration(config, source, manifest.with_(source=source), self._toolchain)
        # Another model in the source's place must not share its calibration.
        if model_hashes.differences(manifest.source.fingerprint):
            calibration = replace(
                calibration, source=source.with_(digest=digest(source.digest, model_hashes))
            )
        pipeline = None if isinstance(model, str | Path) else model
        self._graphs = GraphBuilder(update, calibration, pipeline, self._toolchain)
        self._graphs.reuse_recording(manifest)
        components = (*manifest.variants[REFERENCE].components.values(), *request.variant.components.values())
        # What every measurement depends on. The calibration's key covers the sampling and the libraries.
        self.setting = digest(
            calibration_for(calibration, child_config(request, [])).key,
            model_hashes,
            [
                manifest.files[path].sha256
                for component in components
                for path in (component.onnx, component.data)
            ],
            request.runtime,
            self._toolchain if request.runtime == TENSORRT else versions("onnxruntime"),
        )

    def build(self, config: VariantConfig) -> Bundle:
        """Return the bundle as it would be with the trial. The trial has plans only if they are what runs."""
        request, update = self._request, self._update
        update.discard()
        if self._latest_config not in (None, config):
            self._remove_trials(keep=self._kept)
        with self._graphs.worker:  # closed at once, since an engine needs the device to itself
            variant = self._graphs.variant(request.name, config, self._manifest.variants[REFERENCE])
        if request.runtime == TENSORRT:
            variant = self._compiled(variant, self._toolchain.installed())
        trial = update.preview(self._manifest_with(variant))
        self._latest_config, self._latest = config, {path.parent for path in trial.staged.values()}
        self._remove_trials(keep=self._latest | self._kept)  # an interrupted search may have left others
        return trial

    def keep_latest(self) -> None:
        """Keep the latest trial's files while others are built, since it may yet win."""
        self._kept = self._latest

    def commit(self, trial: Bundle, failure: str | None) -> None:
        """Add the trial that was built last to the bundle."""
        name = self._request.name
        variant = trial.manifest.variants[name]
        if self._request.runtime != TENSORRT:
            try:
                toolchain = self._toolchain.installed()
            except InputError as error:
                warn(f"{name} gets no plan. {error} Run `trtcmp compile` where it is to run.")
            else:
                variant = self._compiled(variant, toolchain)
        self._update.commit(self._manifest_with(variant).with_outcome(name, failure))

    def _remove_trials(self, keep: set[Path]) -> None:
        self._update.store.remove_others(QUANTIZE, keep)
        self._update.store.remove_others(COMPILE, keep)

    def _manifest_with(self, variant: Variant) -> Manifest:
        return self._manifest.with_(variants=self._manifest.variants | {self._request.name: variant})

    def _compiled(self, variant: Variant, toolchain: Toolchain) -> Variant:
        """Compile the variant's own graphs. Those that it shares with the reference keep their plans."""
        name, unshared = self._request.name, variant.with_(components=variant.own_components())
        compiled = with_plans(
            self._update, {name: unshared}, {name: toolchain}, timing_cache_for(toolchain, None)
        )
        return variant.with_(components=variant.components | compiled[name].components)
