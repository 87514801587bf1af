"""A copy of a bundle that is made for shipping. Its plans are the same bytes as the original's."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trtcmp._bundle.manifest import PIPELINE_FOLDER, REFERENCE, Component, File, Packed, Variant
from trtcmp._bundle.store import MANIFEST, Bundle, open_bundle
from trtcmp._compiler.compatibility import plans_for
from trtcmp._core.errors import InputError
from trtcmp._core.files import atomic_folder, copy_file, sha256, write_text
from trtcmp._inputs.options import listed
from trtcmp._sources.fingerprint import fingerprint
from trtcmp._sources.trust import for_running


def pack_bundle(given: SimpleNamespace) -> Path:
    bundle, root, model = open_bundle(given.bundle), Path(given.out).expanduser(), given.model
    if model is not None and not given.self_contained:
        raise InputError("--model would have no effect with --no-self-contained. Leave one of them out.")
    slim = given.slim or bundle.manifest.packed.slim
    variants = _kept_variants(bundle, listed(given.variant), given.target, slim)
    manifest = bundle.manifest.with_(variants=variants, packed=Packed(slim=slim))
    copies = {relative: bundle.file(relative) for relative in sorted(manifest.paths())}
    with atomic_folder(root) as partial:
        if given.self_contained:
            bundle = for_running(bundle, given)
            found = fingerprint(bundle, model)
            if found.differences(manifest.fingerprint) != "":  # the sample is of another model, or may be
                manifest = manifest.with_(stock_sample=None)
            pictures = bundle.sampling.files()
            inputs = {
                name: f"{PIPELINE_FOLDER}/inputs/{name}{path.suffix}" for name, path in pictures.items()
            }
            copies |= {inputs[name]: path for name, path in pictures.items()}
            packed = Packed(slim=slim, pipeline=_add_pipeline(bundle, model, partial), inputs=inputs)
            manifest = manifest.with_(packed=packed, fingerprint=found)
        for relative, source in copies.items():
            copy_file(source, partial / relative)
        paths = {relative: copies.get(relative, partial / relative) for relative in sorted(manifest.paths())}
        files = {name: File(sha256=sha256(path), bytes=path.stat().st_size) for name, path in paths.items()}
        write_text(partial / MANIFEST, manifest.with_(files=files).model_dump_json(indent=1))
    return root


def _kept_variants(bundle: Bundle, names: list[str], target: str | None, slim: bool) -> dict[str, Variant]:
    """The reference always stays, since it describes the components. Slim and unnamed, it has no plans."""
    variants = bundle.manifest.variants
    if bundle.manifest.packed.slim:
        names = names or [name for name, v in variants.items() if all(c.plans for c in v.components.values())]
    chosen = {bundle.variant(name)[0] for name in names or variants} | (set() if slim else {REFERENCE})
    shipped = {c.onnx for name in chosen for c in variants[name].components.values()}

    def kept(component: Component) -> Component:
        if component.onnx not in shipped:
            return component.with_(plan=None, plans=())
        if not slim and target is None:
            return component
        plans = plans_for(bundle, component, target)
        return component.with_(plan=plans[0].path, plans=tuple(plans))

    return {
        name: each.with_(components={part: kept(c) for part, c in each.components.items()})
        for name, each in variants.items()
        if name in chosen or name == REFERENCE
    }


def _add_pipeline(bundle: Bundle, model: Any, root: Path) -> tuple[str, ...]:
    if model is None and (own := bundle.manifest.packed.pipeline):
        for relative in own:
            copy_file(bundle.file(relative), root / relative)
        return own
    from trtcmp._deploy.pipeline_copy import save_host_pipeline

    save_host_pipeline(bundle, model, root / PIPELINE_FOLDER)
    files = (path for path in (root / PIPELINE_FOLDER).rglob("*") if path.is_file())
    return tuple(sorted(path.relative_to(root).as_posix() for path in files))
