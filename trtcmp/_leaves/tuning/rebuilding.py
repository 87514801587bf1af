"""Builds the variant of each trial inside the bundle's store, and commits the winner.

A trial goes through the stages of `build`, checks included. So the graph that was measured is the graph that
is shipped, and the one that its recipe gives again.
"""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from trtcmp._build.graphs import GraphBuilder
from trtcmp._build.request import CALIBRATION_SAMPLING, VariantConfig, configure_calibration
from trtcmp._build.stages import QUANTIZE
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Calibration, Plan, Variant
from trtcmp._bundle.update import Update
from trtcmp._config.commands import BuildConfig
from trtcmp._config.sampling import CALIBRATION_SEED
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.plans import COMPILE, timing_cache_for, with_plans
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.loaders.source import as_arguments, source_for
from trtcmp._leaves.tuning.report import RECIPE
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, write_text


def plan_to_follow(run_config: RunConfig) -> Plan:
    """Return the plan whose target and compiler a variant that is made from this one takes over."""
    name, component = next(
        iter((run_config.variant.own_components() or run_config.variant.components).items())
    )
    if run_config.on_gpu:
        return plan_for_this_machine(run_config.bundle, component)
    return component.current_plan or run_config.bundle.manifest.variants[REFERENCE].components[name].plans[-1]


class TrialBuilder:
    """Builds variants under the new name. The store holds only the latest, and those that are kept."""

    def __init__(self, request: TuneRequest, update: Update) -> None:
        self._request, self._update = request, update
        assert update.previous is not None
        self._manifest = update.previous.manifest
        self._latest_config: VariantConfig | None = None
        self._latest: set[Path] = set()  # the store's folders that hold the latest variant
        self._kept: dict[str, set[Path]] = {}

    def build(self, config: VariantConfig, plan: Plan, *, with_plan: bool) -> Variant:
        """Build a variant's graphs, and with `with_plan` compile them as `plan` was compiled."""
        self._update.discard()
        is_trial = config.recipe_options is None  # and not a new precision, which a rerun will need again
        if is_trial and self._latest_config not in (None, config):
            self._remove_unkept()
        with self._graphs.worker:  # closed at once, since an engine needs the device to itself
            variant = self._graphs.variant(self._request.name, config, self._manifest.variants[REFERENCE])
        if with_plan:
            variant = self._compiled(variant, plan)
        self._latest_config = config
        self._latest = {path.parent for path in self.preview(variant).staged.values()}
        if is_trial:  # an interrupted search may have left others
            self._remove_unkept(also_keep=self._latest)
        return variant

    def keep_latest(self, role: str) -> None:
        """Keep the latest variant's files while others are built, in place of the last one in this role."""
        self._kept[role] = self._latest

    def preview(self, variant: Variant) -> Bundle:
        """Return the bundle as it would be with this variant: the latest, or one that borrows its graphs."""
        variants = self._manifest.variants | {self._request.name: variant}
        return self._update.preview(self._manifest.with_(variants=variants))

    def commit(self, bundle: Bundle, failure: str | None) -> None:
        """Add the variant of the latest preview to the bundle."""
        name = self._request.name
        manifest = bundle.manifest.with_outcome(name, failure)
        if self._request.start is None and not failure:
            manifest = manifest.with_(default_variant=name)
        self._update.commit(manifest)

    @cached_property
    def _graphs(self) -> GraphBuilder:
        request, manifest = self._request, self._manifest
        model, toolchain = request.config.model, Toolchain.of(plan_to_follow(request.reference))
        source, model_hashes = source_for(request.bundle, model), fingerprint(request.bundle, model)
        config = BuildConfig(
            model=model, offload=request.config.offload, sampling=manifest.sampling.model_dump()
        )
        calibration = configure_calibration(config, source, manifest.with_(source=source), toolchain)
        # Another model in the source's place must not share its calibration.
        if model_hashes.differences(manifest.source.fingerprint):
            calibration = replace(
                calibration, source=source.with_(digest=digest(source.digest, model_hashes))
            )
        pipeline = None if isinstance(model, str | Path) else model
        graphs = GraphBuilder(self._update, calibration, pipeline, toolchain)
        graphs.reuse_recording(manifest)
        return graphs

    def _remove_unkept(self, also_keep: set[Path] | None = None) -> None:
        keep = set().union(also_keep or (), *self._kept.values())
        self._update.store.remove_others(QUANTIZE, keep)
        self._update.store.remove_others(COMPILE, keep)

    def _compiled(self, variant: Variant, plan: Plan) -> Variant:
        """Compile the variant's own graphs. Those that it shares with the reference keep their plans."""
        name, unshared = self._request.name, variant.with_(components=variant.own_components())
        try:
            toolchain = Toolchain.of(plan).installed()
        except InputError as error:
            if self._request.reference.on_gpu:
                raise
            warn(f"{name} gets no plan. {error} Run `trtcmp compile` where it is to run.")
            return variant
        compiled = with_plans(
            self._update, {name: unshared}, {name: toolchain}, timing_cache_for(toolchain, None)
        )
        return variant.with_(components=variant.components | compiled[name].components)


def build_command(request: TuneRequest, config: VariantConfig, built: RunConfig) -> str:
    """Return the command that builds a variant again from the recipe in the report's folder.

    It builds into the same bundle, which remembers its sampling and components. The plan's fields have the
    names of the compiler's options.
    """
    source = request.bundle.manifest.source
    if isinstance(request.config.model, str | Path):
        source = source.with_(model=str(request.config.model))
    options = {
        "out": request.bundle.root,
        "precision": config.precision,
        "name": request.name,
        "recipe": request.out / RECIPE,
        "context_parallel": config.ranks if config.ranks > 1 else None,
        "tensor_parallel": config.tensor_ranks if config.tensor_ranks > 1 else None,
        **(_calibration_options(config.calibration, request.out) if config.calibration else {}),
    }
    return BuildConfig.command_line(
        *as_arguments(source), values=plan_to_follow(built).model_dump() | options
    )


def _calibration_options(calibration: Calibration, folder: Path) -> dict[str, object]:
    """Return the options with which `build` repeats a calibration.

    The user's own calibration prompts are written to a file in `folder`.
    """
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
