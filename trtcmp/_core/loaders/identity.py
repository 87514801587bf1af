"""A model's identity: the hashes of its files, and which of them have changed since the build.

Imports no torch, unless a single file is a pickle.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtcmp._bundle.bundle import MANIFEST, Bundle, open_bundle
from trtcmp._bundle.manifest import PIPELINE_FOLDER, Manifest
from trtcmp._bundle.model_ref import Fingerprint, ModelLocation, ModelRef
from trtcmp._core.loaders import model_files, single_file
from trtcmp._core.loaders.hub import hub_file, local_path
from trtcmp._core.loaders.model_files import CONFIG, INDEX, WEIGHTS, component_folders, loaded_files, present
from trtcmp._core.loaders.source import source_for
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import digest, sha256

_STALE = "Earlier runs say nothing of it."
PIPELINE = "pipeline"  # in place of a component, for the index and the code beside it


def identified(source: ModelRef, pipeline: object, engines: Collection[str]) -> ModelRef:
    """Add the hashes of the model as it is now. `pipeline` is the user's own object, or None."""
    files = source_files(source) if pipeline is None else {}
    hashes = {
        component: {name: sha256(file) if name == str(file) else None for name, file in named.items()}
        for component, named in files.items()
    }
    return source.with_(fingerprint=fingerprint_of(source, pipeline, engines), files=hashes)


def fingerprint(bundle: Bundle, model: Any = None, *, whole: bool = False) -> Fingerprint:
    """Of what the bundle's engines would go into now, or of `model` in its place.

    `whole` counts the weights that engines replace too.
    """
    manifest, folder = bundle.manifest, Path(model).expanduser() if isinstance(model, str | Path) else None
    if folder and folder.name == PIPELINE_FOLDER and (folder.parent / MANIFEST).exists():
        pack = open_bundle(folder.parent)
        if pack.manifest.packed.pipeline and not manifest.source.loras:  # which would be fused twice
            return fingerprint(pack)
    if model is None and manifest.packed.pipeline and not whole:
        bundle.host_source()  # checks the pack's copy against its hashes
        return manifest.source.fingerprint
    pipeline = None if folder else model
    return fingerprint_of(source_for(bundle, model), pipeline, () if whole else manifest.recorded)


def fingerprint_of(source: ModelRef, pipeline: Any, engines: Collection[str]) -> Fingerprint:
    """`pipeline` is the user's own object, or None for the files of `source` as they are now."""
    if pipeline is not None:
        from trtcmp._core.loaders.objects import states

        return Fingerprint(form="object", parts={n: digest(s) for n, s in states(pipeline, engines).items()})
    parts = _stored(source, engines) | {
        "--lora": digest([(lora.sha256, lora.scale) for lora in source.loras]),
        "--weight-variant": digest(source.weight_variant),
    }
    if source.config:
        parts |= _stored(source.config, engines, "--pipeline-config")
    for name, net in source.controlnets.items():
        if net.kind == "folder":
            parts |= _component(name, present(net, "--controlnet"), [name] * ("controlnet" in engines))
    if source.ip_adapter:
        parts["--ip-adapter"] = sha256(present(source.ip_adapter, "--ip-adapter"))
    if source.image_encoder:
        parts |= _component("image_encoder", present(source.image_encoder, "--image-encoder"), engines)
    return Fingerprint(form="+".join(each.kind for each in (source, source.config) if each), parts=parts)


def _stored(stored: ModelLocation, engines: Collection[str], option: str | None = None) -> dict[str, str]:
    if stored.kind == "hub":
        return {"Hub id or commit": digest(stored.model, stored.revision)}
    if (path := present(stored, option)).is_file():
        return {"checkpoint": sha256(path)}
    parts: dict[str, str] = {}
    for name, folder in component_folders(path).items():
        parts |= _component(name, folder, engines)
    return parts | {INDEX: _contents([path / INDEX, *path.glob("*.py")])}


def _component(name: str, folder: Path, engines: Collection[str]) -> dict[str, str]:
    """An engine's config counts, since the pipeline reads it."""
    files = set(loaded_files(folder))
    weights = {file for file in files if set(file.suffixes) & set(WEIGHTS)}  # with the index of their shards
    own = {} if name in engines else {f"{name} weights": _contents(weights)}
    return {name: _contents(files - weights)} | own


def _contents(files: Iterable[Path]) -> str:
    return digest({file.name: sha256(file) for file in files})


def weight_origins(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """Of the components that have weights, with the LoRAs that were fused into each."""
    loras = list(zip(manifest.source.loras, manifest.source.lora_matches, strict=False))
    found = {
        name: (*filter(is_weights, files), *(lora.path for lora, fit in loras if name in fit.components))
        for name, files in manifest.source.files.items()
    }
    return {name: files for name, files in found.items() if files}


def source_files(source: ModelRef, engines: Collection[str] = ()) -> dict[str, dict[str, Path]]:
    """By component, and then by name. Those that hold only the weights of `engines` are left out."""
    stored = source.config or source
    root = folder_of(stored, INDEX)
    found = {PIPELINE: named_files(stored, root, [root / INDEX, *sorted(root.glob("*.py"))])}
    places = {name: (stored, root, folder) for name, folder in model_files.component_folders(root).items()}
    for name, added in (source.controlnets | {"image_encoder": source.image_encoder}).items():
        if added:
            places[name] = (added, folder := folder_of(added, CONFIG), folder)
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
        found[name] = own | named_files(home, top, [*weights, *rest])
    return found


def is_weights(file: str) -> bool:
    """With the index of their shards."""
    return any(suffix.lower() in WEIGHTS for suffix in Path(file).suffixes)


def folder_of(stored: ModelLocation, marker: str) -> Path:
    assert stored.model is not None
    return (
        hub_file(stored.model, marker, stored.revision).parent
        if stored.kind == "hub"
        else model_files.present(stored)
    )


def named_files(stored: ModelLocation, root: Path, files: list[Path]) -> dict[str, Path]:
    """By the name that messages give each file: its path, or OWNER/NAME@COMMIT/FILE on the Hub."""
    top = f"{stored.model}@{stored.revision}" if stored.kind == "hub" else root
    return {f"{top}/{file.relative_to(root)}": file for file in files}


def reads_files(bundle: Bundle, model: Any, whole: bool) -> bool:
    """Whether a command loads the source model's files, as opposed to a pack's copy or a Python object."""
    if model is not None:
        return isinstance(model, str | Path)
    return bool(bundle.manifest.source.model) and (whole or not bundle.manifest.packed.pipeline)


def changes(bundle: Bundle, model: Any, *, whole: bool) -> str | None:
    """What differs from the build in the files that a command reads. What is gone is refused later."""
    if not reads_files(bundle, model, whole):
        return None
    manifest = bundle.manifest
    moved = model is not None and str(local_path(model)) != manifest.source.model
    with suppress(InputError):
        if moved or not manifest.source.files:
            if parts := fingerprint(bundle, model).differences(manifest.source.fingerprint):
                return f"This model differs from that of {bundle.root} in: {parts}. {_STALE}"
            return None
        engines = () if whole else manifest.recorded
        now = {
            called: file
            for files in source_files(manifest.source, engines).values()
            for called, file in files.items()
        }
        then = {
            called: value
            for name, files in manifest.source.files.items()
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
