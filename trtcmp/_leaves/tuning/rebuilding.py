"""Rebuilding the variant with other layers, in scratch bundles, and moving the winner into the real one.

A trial goes through all of `build`, checks included, so the graph that was measured is the graph that
is shipped, and the one that its recipe gives again.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtcmp._build.build import build_bundle
from trtcmp._build.request import CALIBRATION_SAMPLING, Options, VariantConfig, job_for, plan_job
from trtcmp._bundle.bundle import MANIFEST, WORK, Bundle
from trtcmp._bundle.manifest import REFERENCE, Plan
from trtcmp._bundle.update import updating
from trtcmp._config.sampling import CALIBRATION_SEED
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.plans import timing_cache_for, with_plans
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.loaders.source import source_for
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._leaves.tuning.groups import LayerGroup
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._runtime.backends import TENSORRT
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic, digest, locked, remember_sha256, versions, write_text


@contextmanager
def work_folder(bundle: Bundle) -> Iterator[Path]:
    """Inside the bundle, so that the winner can be moved in. It outlives only a search that broke off."""
    folder = bundle.root / WORK / "tune"
    with locked(folder.with_suffix(".lock"), f"tuning {bundle.root}"):
        folder.mkdir(exist_ok=True)
        yield folder
        shutil.rmtree(folder)


def as_built(asked: TuneRequest) -> VariantConfig:
    return VariantConfig.as_built(asked.bundle.manifest, asked.source_name, Toolchain.of(variant_plan(asked)))


def recipe_without(asked: TuneRequest, returned: Sequence[LayerGroup]) -> Recipe:
    recipe = as_built(asked).recipe
    layers, in_fp8 = {}, {}
    for part, component in asked.quantized.items():
        moved = {(name, g.to_bits) for g in returned if g.component == part for name in g.layers}
        names = {name for name, bits in moved if bits == 16}.union(recipe.unquantized_layers.get(part, ()))
        known = asked.bundle.manifest.recorded[part].layers
        if (trial := component.speedups.get("attention")) and not trial.kept:
            names |= {name for name, layer in known.items() if layer.kind == "attention"}
        layers[part] = tuple(name for name in known if name in names)
        if wider := {name for name, _ in moved}.union(recipe.fp8_layers.get(part, ())) - names:
            in_fp8[part] = tuple(name for name in known if name in wider)
    # The variant's own speed-ups, with no new trial: against less error, they could fail one.
    trials = [trial for component in asked.quantized.values() for trial in component.speedups.items()]
    failed = {name for name, trial in trials if not trial.kept and name != "attention"}
    speedups = tuple(name for name in recipe.speedups if name not in failed)
    limit_db = None if trials else recipe.speedup_limit_db
    return recipe.with_(
        unquantized_layers=layers, fp8_layers=in_fp8, speedups=speedups, speedup_limit_db=limit_db
    )


def calibration_options(asked: TuneRequest, folder: Path) -> dict[str, Any]:
    """What makes `trtcmp.build` calibrate as it did for the variant. Given prompts go in `folder`."""
    calibration = as_built(asked).calibration
    assert calibration is not None
    options: dict[str, Any] = {"calibration_size": calibration.size}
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


def variant_plan(asked: TuneRequest) -> Plan:
    """The plan whose target and compiler the new variant takes over."""
    part, component = next(iter(asked.quantized.items()))
    if asked.runtime == TENSORRT:
        return plan_for_this_machine(asked.bundle, component)
    return component.current_plan or asked.bundle.manifest.variants[REFERENCE].components[part].plans[-1]


class Rebuilder:
    """Holds two trials on disk at most: the latest, and the one that is to be kept."""

    def __init__(self, asked: TuneRequest, work: Path) -> None:
        self._asked, self._trials = asked, work / "trials"
        self._kept: Path | None = None
        manifest, self._wanted = asked.bundle.manifest, as_built(asked)
        self._toolchain = Toolchain.of(variant_plan(asked))
        self._pipeline = None if isinstance(asked.model, str | Path) else asked.model
        self._source = source_for(asked.bundle, asked.model)
        model = fingerprint(asked.bundle, asked.model)
        self._options = Options(
            model=asked.model,
            offload=asked.offload,
            sampling=manifest.sampling.model_dump(),
            keep_reference=True,
            stand_in=digest(model) if model.differences(manifest.fingerprint) else "",
        )
        reference = manifest.variants[REFERENCE]
        # A trial never runs the reference of a component that it quantizes, so those plans are not copied.
        bare = {part: reference.components[part].with_(plan=None, plans=()) for part in asked.quantized}
        reference = reference.with_(components=reference.components | bare)
        self._blank = manifest.with_(source=self._source, variants={REFERENCE: reference})
        job = plan_job(self._source, self._options, self._blank, None, self._toolchain)
        sides = (manifest.variants[REFERENCE], asked.variant)
        graphs = [path for side in sides for c in side.components.values() for path in (c.onnx, c.data)]
        # The calibration's key covers the source, the sampling, the device and the libraries.
        self.setting = digest(
            job_for(job, self._wanted).key,
            model,
            [manifest.files[path].sha256 for path in graphs],
            asked.runtime,
            self._toolchain if asked.runtime == TENSORRT else versions("onnxruntime"),
        )

    def keep(self, recipe: Recipe) -> None:
        self._kept = self._folder(recipe)

    def build(self, recipe: Recipe) -> Bundle:
        """A bundle with the reference and the new variant. It has plans only if they are what runs."""
        asked, folder = self._asked, self._folder(recipe)
        self._bring_reference(folder)
        for other in list(self._trials.iterdir()):
            if other not in (folder, self._kept):
                shutil.rmtree(other)
        wanted = {asked.name: replace(self._wanted, recipe=recipe)}
        given = (self._source, self._pipeline, folder, self._options, wanted, self._toolchain)
        trial = build_bundle(*given, timing_cache=None, force=False, plans=False)
        _check_same_reference(asked.bundle, trial)
        return self._compiled(trial, self._toolchain.installed()) if asked.runtime == TENSORRT else trial

    def adopt(self, trial: Bundle) -> Bundle:
        """Move the trial's variant into the real bundle, all at once."""
        asked = self._asked
        if asked.runtime != TENSORRT:
            try:
                toolchain = self._toolchain.installed()
            except InputError as error:
                warn(f"{asked.name} gets no plan. {error} Run `trtcmp compile` where it is to run.")
            else:
                trial = self._compiled(trial, toolchain)
        variant = trial.manifest.variants[asked.name]
        with updating(asked.bundle.root) as update:
            assert update.previous is not None
            _check_same_reference(update.previous, trial)
            manifest = update.previous.manifest
            own = {part: component for part, component in variant.components.items() if component.precision}
            for path in (path for component in own.values() for path in component.paths()):
                update.add(path, trial.file(path))
            variant = variant.with_(components=manifest.variants[REFERENCE].components | own)
            return update.commit(manifest.with_(variants=manifest.variants | {asked.name: variant}))

    def _folder(self, recipe: Recipe) -> Path:
        return self._trials / digest(self.setting, self._asked.name, recipe)

    def _compiled(self, trial: Bundle, toolchain: Toolchain) -> Bundle:
        cache = timing_cache_for(toolchain, None)
        with updating(trial.root) as update:
            variants = with_plans(update, trial.manifest.variants, {self._asked.name: toolchain}, cache)
            return update.commit(trial.manifest.with_(variants=variants))

    def _bring_reference(self, folder: Path) -> None:
        """One copy goes from trial to trial. Not links: ONNX's readers refuse weights that have two names."""
        bundle = self._asked.bundle
        files = {path: bundle.manifest.files[path] for path in self._blank.paths()}
        for path, file in files.items():
            if (target := folder / path).exists():
                continue
            with atomic(target) as partial:
                if held := next((t / path for t in self._trials.iterdir() if (t / path).exists()), None):
                    held.replace(partial)
                else:
                    shutil.copy(bundle.file(path), partial)
            if not held:
                remember_sha256(target.stat(), file.sha256)
        if not (folder / MANIFEST).exists():
            (folder / WORK).mkdir(exist_ok=True)
            write_text(folder / MANIFEST, self._blank.with_(files=files).model_dump_json())


def _check_same_reference(bundle: Bundle, trial: Bundle) -> None:
    own, rebuilt = (each.manifest.variants[REFERENCE].components for each in (bundle, trial))
    if {part: c.key for part, c in own.items()} != {part: c.key for part, c in rebuilt.items()}:
        raise InputError(
            f"The reference of {bundle.root} is not the one that its model gives now. "
            "Run `trtcmp build` again, and then tune."
        )
