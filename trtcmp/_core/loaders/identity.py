"""Hashes a model's files, and tells which of them have changed since the build.

A model is described in two ways, which cover different files:

- `source_files` lists the files that loading reads, by their full names. A change can then be reported by
  file, and trust.py can find the code and the pickles among them.
- A fingerprint stays the same when a model moves, and needs no file from the Hub. It covers every weight
  variant in a component's folder, but not the weights that engines replace. Runs store it.

Imports no torch, unless a single file is a pickle.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trtcmp._bundle.bundle import MANIFEST, Bundle, open_bundle
from trtcmp._bundle.manifest import PIPELINE_FOLDER, Manifest
from trtcmp._bundle.model_ref import Fingerprint, ModelLocation, ModelRef
from trtcmp._core.loaders import model_files, single_file
from trtcmp._core.loaders.hub import hub_file, local_path
from trtcmp._core.loaders.model_files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    component_folders,
    loaded_files,
    require_present,
)
from trtcmp._core.loaders.source import rebuild_advice, source_for
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import digest, sha256

_PIPELINE = "pipeline"  # stands in place of a component, for the index and the code beside it
_STALE = "Earlier runs say nothing of it."

NamedFiles = dict[str, Path]  # by the name that messages give each: its path, or OWNER/NAME@COMMIT/FILE


def identified(source: ModelRef, pipeline: object, engines: Collection[str]) -> ModelRef:
    """Add the hashes of the model as it is now. `pipeline` is the user's own object, or None."""
    files = source_files(source) if pipeline is None else {}
    hashes = {component: dict.fromkeys(named) | local_hashes(named) for component, named in files.items()}
    return source.with_(fingerprint=_fingerprint_of(source, pipeline, engines), files=hashes)


# The files that loading reads.


def source_files(source: ModelRef, engines: Collection[str] = ()) -> dict[str, NamedFiles]:
    """Return each component's files, without those that hold only the weights of `engines`."""
    pipeline = source.config or source
    root = folder_of(pipeline, INDEX)
    files = {_PIPELINE: named_files(pipeline, root, [root / INDEX, *sorted(root.glob("*.py"))])}
    # For each component: the model that it belongs to, that model's folder, and the component's.
    places = {name: (pipeline, root, folder) for name, folder in component_folders(root).items()}
    for name, added in (source.controlnets | {"image_encoder": source.image_encoder}).items():
        if added:
            places[name] = (added, folder := folder_of(added, CONFIG), folder)
    if source.ip_adapter:
        files["ip_adapter"] = {str(file := require_present(source.ip_adapter, "--ip-adapter")): file}
    in_checkpoint: Collection[str] = ()
    if source.kind == "file":
        classes = {name: class_name for name, (_, class_name) in model_files.component_classes(root).items()}
        keys = single_file.keys_of(require_present(source))
        in_checkpoint = single_file.by_component(keys, classes, source.denoiser)
    for name, (location, top, folder) in places.items():
        unread = name in (*in_checkpoint, *engines)
        weights = [] if unread else model_files.weight_files(folder, source.weight_variant)
        others = sorted(file for file in loaded_files(folder) if not _is_weights(file.name))
        checkpoint = {str(source.model): Path(str(source.model))} if name in in_checkpoint else {}
        files[name] = checkpoint | named_files(location, top, [*weights, *others])
    return files


def folder_of(location: ModelLocation, marker: str) -> Path:
    """Return a model's folder. For the Hub, that is the snapshot into which the file `marker` is fetched."""
    if location.kind == "hub":
        return hub_file(str(location.model), marker, location.revision).parent
    return require_present(location)


def named_files(location: ModelLocation, root: Path, files: Iterable[Path]) -> NamedFiles:
    """Name files that lie in a model's folder, `root`."""
    prefix = f"{location.model}@{location.revision}" if location.kind == "hub" else root
    return {f"{prefix}/{file.relative_to(root)}": file for file in files}


def local_hashes(files: NamedFiles) -> dict[str, str]:
    """Hash the files that are not from the Hub. Those that are have their commit in their names."""
    return {name: sha256(file) for name, file in files.items() if name == str(file) and file.is_file()}


def weight_origins(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """Return the weight files of each component that has any, with the LoRAs that were fused into it."""
    loras = list(zip(manifest.source.loras, manifest.source.lora_matches, strict=False))
    origins = {
        name: (*filter(_is_weights, files), *(lora.path for lora, match in loras if name in match.components))
        for name, files in manifest.source.files.items()
    }
    return {name: files for name, files in origins.items() if files}


def _is_weights(name: str) -> bool:
    """Return whether a file holds weights, or is the index of their shards."""
    return any(suffix.lower() in WEIGHTS for suffix in Path(name).suffixes)


# Fingerprints.


def fingerprint(bundle: Bundle, model: object = None, *, eager: bool = False) -> Fingerprint:
    """Return the fingerprint of the model that the bundle's engines would go into now.

    `model` takes the place of the bundle's source. With `eager`, the weights that engines replace count too.
    """
    manifest, folder = bundle.manifest, Path(model).expanduser() if isinstance(model, str | Path) else None
    if folder and folder.name == PIPELINE_FOLDER and (folder.parent / MANIFEST).exists():
        pack = open_bundle(folder.parent)
        if pack.manifest.packed.pipeline and not manifest.source.loras:  # LoRAs would be fused twice
            return fingerprint(pack)
    if model is None and manifest.packed.pipeline and not eager:
        bundle.host_source()  # checks the pack's copy against its hashes
        return manifest.source.fingerprint
    pipeline = None if folder else model
    return _fingerprint_of(source_for(bundle, model), pipeline, () if eager else manifest.recorded)


def _fingerprint_of(source: ModelRef, pipeline: object, engines: Collection[str]) -> Fingerprint:
    """Hash `pipeline`, which is the user's own object, or else the files of `source` as they are now."""
    if pipeline is not None:
        from trtcmp._core.loaders.objects import states

        parts = {name: digest(state) for name, state in states(pipeline, engines).items()}
        return Fingerprint(form="object", parts=parts)
    parts = _model_hashes(source, engines) | {
        "--lora": digest([(lora.sha256, lora.scale) for lora in source.loras]),
        "--weight-variant": digest(source.weight_variant),
    }
    if source.config:
        parts |= _model_hashes(source.config, engines, "--pipeline-config")
    for name, controlnet in source.controlnets.items():
        if controlnet.kind == "folder":
            parts |= _component_hashes(
                name, require_present(controlnet, "--controlnet"), "controlnet" in engines
            )
    if source.ip_adapter:
        parts["--ip-adapter"] = sha256(require_present(source.ip_adapter, "--ip-adapter"))
    if source.image_encoder:
        folder = require_present(source.image_encoder, "--image-encoder")
        parts |= _component_hashes("image_encoder", folder, "image_encoder" in engines)
    form = f"{source.kind}+{source.config.kind}" if source.config else source.kind
    return Fingerprint(form=form, parts=parts)


def _model_hashes(
    location: ModelLocation, engines: Collection[str], option: str | None = None
) -> dict[str, str]:
    """Hash a Hub id, a single file or a pipeline's folder. `option` is the flag that named it, if any."""
    if location.kind == "hub":
        return {"Hub id or commit": digest(location.model, location.revision)}
    if (path := require_present(location, option)).is_file():
        return {"checkpoint": sha256(path)}
    hashes: dict[str, str] = {}
    for name, folder in component_folders(path).items():
        hashes |= _component_hashes(name, folder, name in engines)
    return hashes | {INDEX: _digest_of([path / INDEX, *path.glob("*.py")])}


def _component_hashes(name: str, folder: Path, is_engine: bool) -> dict[str, str]:
    """Hash a component's configs and its weights. Of an engine, the pipeline reads only the configs."""
    files = set(loaded_files(folder))
    weights = {file for file in files if _is_weights(file.name)}
    configs = {name: _digest_of(files - weights)}
    return configs if is_engine else configs | {f"{name} weights": _digest_of(weights)}


def _digest_of(files: Iterable[Path]) -> str:
    return digest({file.name: sha256(file) for file in files})


# Changes since the build.


def reads_files(bundle: Bundle, model: object, eager: bool) -> bool:
    """Return whether a command loads the source model's files, and not a pack's copy or a Python object."""
    if model is not None:
        return isinstance(model, str | Path)
    return bool(bundle.manifest.source.model) and (eager or not bundle.manifest.packed.pipeline)


def refuse_changes(bundle: Bundle, model: object, *, eager: bool) -> None:
    """Refuse to join the bundle's engines to files that they were not built with.

    These are the source's files if they have changed, or those of a model with other weights for an engine.
    A model that is gone is not reported here. It is refused when it is loaded.
    """
    if not reads_files(bundle, model, eager):
        return
    source, engines = bundle.manifest.source, bundle.manifest.recorded
    try:
        if _is_elsewhere(source, model):
            changed = _other_weights(source, source_for(bundle, model), engines)
            problem = f"{model} differs from the model of {bundle.root} in the weights of"
        else:
            problem = f"The source has changed since {bundle.root} was built, in"
            if source.files:
                changed = _changed_files(source, () if eager else engines)
            else:
                changed = [*filter(None, [fingerprint(bundle, model).differences(source.fingerprint)])]
    except InputError:
        return
    if changed:
        raise InputError(
            f"{problem}: {some(changed, 20)}. The engines are of the earlier model. Give a copy of that as "
            f"--model. Or, to take the new one: {rebuild_advice(bundle, model)}"
        )


def describe_changes(bundle: Bundle, model: object, *, eager: bool) -> str | None:
    """Say which parts differ in a model that the user gives in the source's place, if any do."""
    source = bundle.manifest.source
    if reads_files(bundle, model, eager) and _is_elsewhere(source, model):
        with suppress(InputError):
            if parts := fingerprint(bundle, model).differences(source.fingerprint):
                return f"This model differs from that of {bundle.root} in: {parts}. {_STALE}"
    return None


def _is_elsewhere(source: ModelRef, model: object) -> bool:
    return isinstance(model, str | Path) and str(local_path(model) or model) != source.model


def _other_weights(source: ModelRef, other: ModelRef, engines: Collection[str]) -> list[str]:
    """Name the engines whose weight files in `other` have the same names as at the build, but other bytes.

    Weights that are absent or stored in another way cannot be compared without loading them.
    """
    if other.kind != source.kind or other.kind == "hub":
        return []

    def weights(hashes: Mapping[str, str | None]) -> dict[str, str | None]:
        is_file = source.kind == "file"  # a single checkpoint may have been renamed
        return {"" if is_file else Path(name).name: hashes[name] for name in hashes if _is_weights(name)}

    changed = []
    for name, files in source_files(other).items():
        if name in engines:
            then, now = weights(source.files.get(name, {})), weights(local_hashes(files))
            changed += [name] if then.keys() == now.keys() and then != now else []
    return changed


def _changed_files(source: ModelRef, engines: Collection[str]) -> list[str]:
    """Name the local files that were changed, added or removed, without the weights of `engines`."""
    files = {name: file for named in source_files(source, engines).values() for name, file in named.items()}
    now = local_hashes(files)
    at_build = {
        name: file_hash
        for component, hashes in source.files.items()
        for name, file_hash in hashes.items()
        if file_hash and (name in files or component not in engines or not _is_weights(name))
    }
    return sorted(name for name in {*now, *at_build} if now.get(name) != at_build.get(name))
