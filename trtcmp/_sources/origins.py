"""The files that a bundle's model comes from: which they are, which have changed, and which can run code.

Imports no torch, unless a single file is a pickle.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trtcmp._bundle.manifest import Manifest, Source, Stored
from trtcmp._bundle.store import Bundle
from trtcmp._core.console import warn
from trtcmp._core.errors import InputError, some
from trtcmp._core.files import sha256
from trtcmp._sources import model_files, single_file
from trtcmp._sources.fingerprint import fingerprint
from trtcmp._sources.hub import hub_file, hub_folder, local_path
from trtcmp._sources.model_files import CONFIG, INDEX, PICKLES, WEIGHTS
from trtcmp._sources.source import TRUST_REMEDY, relocated

Origins = dict[str, dict[str, str | None]]
_STALE = "Earlier runs say nothing of it."
PIPELINE = "pipeline"  # in place of a component, for the index and the code beside it


def origins(source: Source) -> Origins:
    """Each component's files with their hashes. One on the Hub has none, and is named by its commit."""
    found: Origins = {}
    for name, files in _files(source).items():
        found[name] = {
            called: None if called != str(file) else sha256(file) for called, file in files.items()
        }
    return found


def weight_origins(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """Of the components that have weights, with the LoRAs that were fused into each."""
    loras = list(zip(manifest.source.loras, manifest.lora_fits, strict=False))
    found = {
        name: (*filter(is_weights, files), *(lora.path for lora, fit in loras if name in fit.components))
        for name, files in manifest.origins.items()
    }
    return {name: files for name, files in found.items() if files}


def _files(source: Source, engines: Collection[str] = ()) -> dict[str, dict[str, Path]]:
    """By component, and then by name. Those that hold only the weights of `engines` are left out."""
    stored = source.config or source
    root = _folder(stored, INDEX)
    found = {PIPELINE: _named(stored, root, [root / INDEX, *sorted(root.glob("*.py"))])}
    places = {name: (stored, root, folder) for name, folder in model_files.component_folders(root).items()}
    for name, added in (source.controlnets | {"image_encoder": source.image_encoder}).items():
        if added:
            places[name] = (added, folder := _folder(added, CONFIG), folder)
    if source.ip_adapter:
        found["ip_adapter"] = {str(file := model_files.present(source.ip_adapter, "--ip-adapter")): file}
    held: Collection[str] = ()
    if source.kind == "file":
        classes = {name: kind for name, (_, kind) in model_files.component_classes(root).items()}
        held = single_file.by_component(
            single_file.keys_of(model_files.present(source)), classes, source.denoiser
        )
    for name, (home, top, folder) in places.items():
        weights = [] if name in (*held, *engines) else model_files.weight_files(folder, source.weight_variant)
        rest = sorted(file for file in model_files.loaded_files(folder) if not is_weights(file.name))
        own = {str(source.model): Path(str(source.model))} if name in held else {}
        found[name] = own | _named(home, top, [*weights, *rest])
    return found


def is_weights(file: str) -> bool:
    """With the index of their shards."""
    return any(suffix.lower() in WEIGHTS for suffix in Path(file).suffixes)


def _folder(stored: Stored, marker: str) -> Path:
    assert stored.model is not None
    return (
        hub_file(stored.model, marker, stored.revision).parent
        if stored.kind == "hub"
        else model_files.present(stored)
    )


def _named(stored: Stored, root: Path, files: list[Path]) -> dict[str, Path]:
    top = f"{stored.model}@{stored.revision}" if stored.kind == "hub" else root
    return {f"{top}/{file.relative_to(root)}": file for file in files}


def for_running(bundle: Bundle, given: SimpleNamespace, *, whole: bool = False) -> Bundle:
    """`bundle`, with its leave to run code as the options have it. Says what will run or has changed.

    `whole` is for a command that reads the weights that engines replace, too.
    """
    manifest, model = bundle.manifest, given.model
    asked = {name: getattr(given, name, None) for name in ("trust_remote_code", "allow_pickle")}
    leave = {name: value for name, value in asked.items() if value is not None}
    permitted = replace(bundle, manifest=manifest.with_(source=manifest.source.with_(**leave)))
    if not _reads_files(bundle, model, whole):
        return permitted
    source = manifest.source
    if model is not None and (source.trust_remote_code or source.allow_pickle or any(leave.values())):
        moved = relocated(source.with_(trust_remote_code=True, allow_pickle=True), model)  # runs nothing
        source = moved.with_(trust_remote_code=source.trust_remote_code, allow_pickle=source.allow_pickle)
    for name, value in asked.items():
        if getattr(source, name) or value:
            _announce(bundle, source, name, value, whole)
    if changed := changes(permitted, model, whole=whole):
        warn(changed)
    return permitted


def _reads_files(bundle: Bundle, model: Any, whole: bool) -> bool:
    if model is not None:
        return isinstance(model, str | Path)
    return bool(bundle.manifest.source.model) and (whole or not bundle.manifest.packed.pipeline)


def _announce(bundle: Bundle, source: Source, option: str, asked: bool | None, whole: bool) -> None:
    pickles, flag = option == "allow_pickle", option.replace("_", "-")
    files = _pickles(bundle, source, whole) if pickles else _code(source)
    if not files:
        return
    what = f"load the pickled {some(files, 20)}, which can run code" if pickles else f"run {some(files, 20)}"
    if asked is False:
        remedy = "Leave that out if you trust them." if pickles else TRUST_REMEDY
        raise InputError(f"{bundle.root} needs to {what}, and --no-{flag} forbids that. {remedy}")
    why = f"--{flag} allows it" if asked else f"The bundle asked for it, with --{flag}; --no-{flag} refuses"
    warn(f"About to {what}. {why}.")


def _code(source: Source) -> list[str]:
    """With the files beside it, which it can import."""
    stored = source.config or source
    assert stored.model is not None
    root = (
        hub_folder(stored.model, stored.revision, INDEX, "*.py")
        if stored.kind == "hub"
        else model_files.present(stored)
    )
    places = model_files.component_folders(root)
    folders = {
        places[n]
        for n, (library, _) in model_files.component_classes(root).items()
        if (places[n] / f"{library}.py").is_file()
    }
    folders |= set() if isinstance(model_files.read_index(root)["_class_name"], str) else {root}
    return list(_named(stored, root, sorted(file for folder in folders for file in folder.glob("*.py"))))


def _pickles(bundle: Bundle, source: Source, whole: bool) -> list[str]:
    """Found without opening one. Those on the Hub may not be here yet, and the manifest knows them."""
    engines = () if whole else bundle.manifest.recorded
    names = [lora.path for lora in source.loras] + [source.model or ""] * (source.kind == "file")
    folders = source.with_(**dict(source.config), config=None) if source.config else source
    known = {n: [f for f, h in files.items() if h is None] for n, files in bundle.manifest.origins.items()}
    for found in (_files(folders, engines), known):
        names += [file for name, files in found.items() if name not in engines for file in files]
    names += [source.modelopt_checkpoint or ""] * whole
    return sorted({name for name in names if Path(name).suffix.lower() in PICKLES})


def changes(bundle: Bundle, model: Any, *, whole: bool) -> str | None:
    """What differs from the build in the files that a command reads. What is gone is refused later."""
    if not _reads_files(bundle, model, whole):
        return None
    manifest = bundle.manifest
    moved = model is not None and str(local_path(model)) != manifest.source.model
    with suppress(InputError):
        if moved or not manifest.origins:
            if parts := fingerprint(bundle, model).differences(manifest.fingerprint):
                return f"This model differs from that of {bundle.root} in: {parts}. {_STALE}"
            return None
        engines = () if whole else manifest.recorded
        now = {
            called: file
            for files in _files(manifest.source, engines).values()
            for called, file in files.items()
        }
        then = {
            called: value
            for name, files in manifest.origins.items()
            for called, value in files.items()
            if value and (called in now or name not in engines or not is_weights(called))
        }
        hashes = {called: sha256(file) for called, file in now.items() if called == str(file)}
        if files := sorted(name for name in {*hashes, *then} if hashes.get(name) != then.get(name)):
            return (
                f"The source has changed since {bundle.root} was built, in: {some(files, 20)}. "
                f"{_STALE} Put the files back, or build again."
            )
    return None
