"""The identity of all of a model that is not an engine. That of files is found without importing torch."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from trtcmp._bundle.manifest import PIPELINE_FOLDER, Fingerprint, Source, Stored
from trtcmp._bundle.store import MANIFEST, Bundle, open_bundle
from trtcmp._core.files import digest, sha256
from trtcmp._sources.model_files import INDEX, WEIGHTS, component_folders, loaded_files, present
from trtcmp._sources.source import source_for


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
        copy = bundle.host_source()  # which checks its files
        return manifest.fingerprint or fingerprint_of(copy, None, ()).with_(form="pack")
    pipeline = None if folder else model
    return fingerprint_of(source_for(bundle, model), pipeline, () if whole else manifest.recorded)


def fingerprint_of(source: Source, pipeline: Any, engines: Collection[str]) -> Fingerprint:
    """`pipeline` is the user's own object, or None for the files of `source` as they are now."""
    if pipeline is not None:
        from trtcmp._sources.objects import states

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


def _stored(stored: Stored, engines: Collection[str], option: str | None = None) -> dict[str, str]:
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
