"""Making a copy of a bundle for shipping, without the prompts, images and paths of whoever built it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from trtcmp._bundle.bundle import MANIFEST, Bundle, open_bundle
from trtcmp._bundle.manifest import (
    PIPELINE_FOLDER,
    REFERENCE,
    WITHHELD,
    Calibration,
    Component,
    File,
    Manifest,
    Packed,
    Skipping,
    Variant,
)
from trtcmp._bundle.model_ref import ModelLocation, ModelRef
from trtcmp._config.commands import PackConfig, TuneConfig
from trtcmp._config.sampling import FILE_FIELDS, Sampling, flag
from trtcmp._core.compiler.compatibility import plans_for
from trtcmp._core.inputs.media import read_image
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.loaders.trust import with_permissions
from trtcmp._leaves.deployment.plain_copy import plain_files
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic_folder, copy_file, sha256, write_text
from trtcmp._util.records import read_json

# Where diffusers and transformers note a model's folder, or a file in it.
_ORIGIN_KEYS = ("_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file")

_Location = TypeVar("_Location", bound=ModelLocation)


def pack_bundle(config: PackConfig) -> Path:
    """Write the copy that `config` describes, and return its folder."""
    bundle, root, model = open_bundle(config.bundle), Path(config.out).expanduser(), config.model
    if model is not None and not config.self_contained:
        raise InputError("--model would have no effect with --no-self-contained. Leave one of them out.")
    slim = config.slim or bundle.manifest.packed.slim
    variants = _kept_variants(bundle, config.variant, config.target, slim)
    manifest = bundle.manifest.with_(variants=variants, packed=Packed(copied=True, slim=slim))
    manifest = manifest.with_outcomes_of(bundle.manifest)
    if not config.with_build_inputs:
        manifest = without_build_inputs(manifest, bundle.sampling)
        _say_withheld(bundle.manifest, manifest)
    else:  # what an earlier pack withheld cannot be put back
        earlier = bundle.manifest.packed
        manifest = manifest.with_(packed=earlier.with_(copied=True, slim=slim, pipeline=(), inputs={}))
    copies = {relative: bundle.file(relative) for relative in sorted(manifest.paths())}
    with atomic_folder(root) as partial:
        if config.self_contained:
            bundle = with_permissions(bundle, config)
            current = fingerprint(bundle, model)
            if current.differences(manifest.source.fingerprint) != "":
                # The build's PyTorch sample is of another model, or may be.
                manifest = manifest.with_(stock_sample=None)
            files_of_build = bundle.sampling.files() if config.with_build_inputs else {}
            inputs = {
                name: f"{PIPELINE_FOLDER}/inputs/{name}{path.suffix}"
                for name, path in files_of_build.items()
                if name not in manifest.packed.withheld_pictures
            }
            copies |= {relative: files_of_build[name] for name, relative in inputs.items()}
            packed = manifest.packed.with_(pipeline=_add_pipeline(bundle, model, partial), inputs=inputs)
            manifest = manifest.with_(packed=packed, source=manifest.source.with_(fingerprint=current))
            if not config.with_build_inputs:
                manifest = without_source_paths(manifest)
                remove_paths_from_configs(partial / PIPELINE_FOLDER)
        for relative, source in copies.items():
            copy_file(source, partial / relative)
        paths = {relative: copies.get(relative, partial / relative) for relative in sorted(manifest.paths())}
        files = {name: File(sha256=sha256(path), bytes=path.stat().st_size) for name, path in paths.items()}
        write_text(partial / MANIFEST, manifest.with_(files=files).model_dump_json(indent=1))
    return root


def _say_withheld(original: Manifest, packed: Manifest) -> None:
    """Tell the user of the withheld inputs that make a difference to how the pack is used."""
    withheld = [flag(name) for name in FILE_FIELDS if getattr(original.sampling, name)]
    if packed.packed.withheld_calls and not original.packed.withheld_calls:
        withheld.append("PyTorch's stored calls")
    if withheld:
        say(f"Leaving out the build's {', '.join(withheld)}. Pass --with-build-inputs to include them.")


def _default_variants(bundle: Bundle) -> list[str]:
    """Choose the variants when none is named: the one that `tune` found, or all that have not failed."""
    manifest = bundle.manifest
    names = [
        name
        for name, variant in manifest.variants.items()
        if not manifest.packed.slim or all(component.plans for component in variant.components.values())
    ]
    failed = {name: reason for name in names if name != REFERENCE and (reason := manifest.why_failed(name))}
    if (default := manifest.default_variant) in names and default not in failed:
        say(f"Packing {default}, which `tune` found. --variant names others.")
        return [str(default)]
    usable = [name for name in names if name not in failed]
    reasons = " ".join(f"{name}: {reason}" for name, reason in failed.items())
    if failed and not set(usable) - {REFERENCE}:
        raise InputError(
            f"Every variant of {bundle.root} but the reference has failed. {reasons} "
            "To pack one all the same, name it with --variant."
        )
    if failed:
        say(f"Leaving out the variants that failed, unless --variant names them. {reasons}")
    return usable


def _kept_variants(
    bundle: Bundle, names: Sequence[str], target: str | None, slim: bool
) -> dict[str, Variant]:
    """Return the variants to pack, each with only its plans for `target`.

    The reference always stays, since it describes the components. In a slim pack it has plans only if it is
    among the chosen variants.
    """
    variants = bundle.manifest.variants
    selected = {bundle.variant(name)[0] for name in names or _default_variants(bundle)}
    selected |= set() if slim else {REFERENCE}
    for name in sorted(selected):
        if variants[name].has_stale_schedule:
            command = TuneConfig.command_line(bundle.root, values=variants[name].refit_options(name))
            raise InputError(
                f"{name}'s skipped steps were fitted to earlier engines. To fit them again: {command}"
            )
    shipped = {component.onnx for name in selected for component in variants[name].graphs}

    def kept(component: Component) -> Component:
        if component.onnx not in shipped:
            return component.with_(plan=None, plans=())
        if not slim and target is None:
            return component
        plans = plans_for(bundle, component, target)
        return component.with_(plan=plans[0].path, plans=tuple(plans))

    return {
        name: variant.map_graphs(kept)
        for name, variant in variants.items()
        if name in selected or name == REFERENCE
    }


def _add_pipeline(bundle: Bundle, model: object, root: Path) -> tuple[str, ...]:
    """Put the rest of the pipeline into the pack at `root`, and return its files' relative paths."""
    if model is None and (packed_files := bundle.manifest.packed.pipeline):
        for relative in packed_files:
            copy_file(bundle.file(relative), root / relative)
        return packed_files
    if model is None and (plain := plain_files(bundle.manifest)):
        for relative, file in plain.items():
            copy_file(file, root / PIPELINE_FOLDER / relative)
    else:
        from trtcmp._leaves.deployment.pipeline_copy import save_host_pipeline

        save_host_pipeline(bundle, model, root / PIPELINE_FOLDER)
    files = (path for path in (root / PIPELINE_FOLDER).rglob("*") if path.is_file())
    return tuple(sorted(path.relative_to(root).as_posix() for path in files))


def without_build_inputs(manifest: Manifest, sampling: Sampling) -> Manifest:
    """Remove the build's prompts and input images from the manifest, and keep only the images' sizes.

    `sampling` is the bundle's, with its images where they are now. The golden calls hold the first prompt's
    embedding and the image made from it, so they stay only if that prompt is a built-in one.
    """
    images = sampling.with_(latents=None).files()
    sizes = {name: read_image(path).shape[1::-1] for name, path in images.items()}
    variants = {
        name: variant.with_(
            calibration=variant.calibration and _calibration_without_inputs(variant.calibration),
            skipping=variant.skipping and _skipping_without_paths(variant.skipping),
        )
        for name, variant in manifest.variants.items()
    }
    return manifest.with_(
        sampling=_without_files(manifest.sampling),
        calibration=manifest.calibration and _calibration_without_inputs(manifest.calibration),
        variants=variants,
        stock_sample=manifest.stock_sample if manifest.public_calls else None,
        packed=manifest.packed.with_(withheld_pictures=sizes, withheld_calls=not manifest.public_calls),
    )


def without_source_paths(manifest: Manifest) -> Manifest:
    """Remove the source model's paths, which a self-contained pack does not need. A Hub id stays."""
    origins = {
        component: {name: sha256 for name, sha256 in files.items() if sha256 is None}
        for component, files in manifest.source.files.items()
    }
    return manifest.with_(source=_source_without_paths(manifest.source).with_(files=origins))


def remove_paths_from_configs(folder: Path) -> None:
    """Remove the source folder that diffusers and transformers note in each saved config."""
    for path in (*folder.rglob("*config.json"), *folder.rglob("model_index.json")):
        if (plain := _without_origin(config := read_json(path))) != config:
            write_text(path, json.dumps(plain, indent=2) + "\n")


def _without_origin(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _without_origin(item) for key, item in value.items() if key not in _ORIGIN_KEYS}


def _without_files(sampling: Sampling) -> Sampling:
    return sampling.with_(**dict.fromkeys(FILE_FIELDS))


def _calibration_without_inputs(calibration: Calibration) -> Calibration:
    prompts = WITHHELD if calibration.samples else calibration.prompts
    options = calibration.options and calibration.options.with_(prompts=None)
    sampling = _without_files(calibration.sampling)
    return calibration.with_(prompts=prompts, samples=(), sampling=sampling, options=options)


def _skipping_without_paths(skipping: Skipping) -> Skipping:
    withheld = {name: WITHHELD for name in ("prompts", "lora_dir") if name in skipping.tuned_with}
    return skipping.with_(tuned_with=skipping.tuned_with | withheld)


def _source_without_paths(source: ModelRef) -> ModelRef:
    added = ("config", "ip_adapter", "image_encoder")
    return _without_path(source).with_(
        **{name: _without_path(location) for name in added if (location := getattr(source, name))},
        controlnets={name: _without_path(net) for name, net in source.controlnets.items()},
        loras=tuple(lora if lora.revision else lora.with_(path=WITHHELD) for lora in source.loras),
        modelopt_checkpoint=source.modelopt_checkpoint and WITHHELD,
    )


def _without_path(location: _Location) -> _Location:
    return location.with_(model=WITHHELD) if location.kind in ("folder", "file") else location
