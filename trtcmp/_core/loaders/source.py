"""Finding a model and telling whether it changed, without importing torch."""

import json
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import WITHHELD
from trtcmp._bundle.model_ref import ModelLocation, ModelRef, controlnet_name
from trtcmp._config.options import GivenLora
from trtcmp._core.loaders import model_files
from trtcmp._core.loaders.hub import hub_file, local_path
from trtcmp._core.loaders.lora_files import as_argument, find_loras
from trtcmp._core.loaders.model_files import CONFIG, INDEX, PICKLES
from trtcmp._core.loaders.single_file import infer_config, named_denoiser
from trtcmp._util.errors import InputError
from trtcmp._util.files import cache_dir, digest, sha256, write_text
from trtcmp._util.records import read_json

TRUST_REMEDY = "Read that code, and pass --trust-remote-code if you trust it."
# Counts in the digest of a single file or a LoRA. Raise it when the same files come to give other weights.
_READER = 1

Hash = Callable[[Path], str]


def resolve(
    model: Any,
    *,
    revision: str | None = None,
    weight_variant: str | None = None,
    config: str | Path | None = None,
    lora: Sequence[GivenLora] | None = None,
    controlnet: Sequence[str | Path] | None = None,
    ip_adapter: str | Path | None = None,
    image_encoder: str | Path | None = None,
    allow_pickle: bool = False,
    trust_remote_code: bool = False,
    hashed: Hash = sha256,
) -> ModelRef:
    if not isinstance(model, str | Path):
        from trtcmp._core.loaders.objects import describe

        if any(
            (
                revision,
                weight_variant,
                config,
                lora,
                controlnet,
                ip_adapter,
                image_encoder,
                allow_pickle,
                trust_remote_code,
            )
        ):
            raise InputError(
                "Options for loading a model would have no effect on one that is loaded already. "
                "Fuse a LoRA or add a ControlNet with diffusers first, or give the model's folder."
            )
        return describe(model)
    path = local_path(model)
    if path and revision:
        raise InputError(f"--revision is for a Hub id, but {path} is on this machine.")
    pipeline, denoiser = None, None
    if path and path.is_file() and path.name != INDEX:
        model_files.check_file(path, allow_pickle)
        pipeline, index = _pipeline(config or _inferred_config(path), None, True, hashed)
        denoiser = named_denoiser(path.name, model_files.components_in(index))
        own = ModelLocation(
            model=str(path), kind="file", digest=digest(hashed(path), pipeline.digest, denoiser, _READER)
        )
    elif config:
        raise InputError(
            f"--pipeline-config would have no effect: it describes a single file, and {model} is not one."
        )
    else:
        own, index = _pipeline(model, revision, allow_pickle, hashed)
    kind = index["_class_name"]
    if not isinstance(kind, str) and not trust_remote_code:
        raise InputError(f"{own.model} brings code of its own, {kind[0]}.py. {TRUST_REMEDY}")
    loras = find_loras(lora or (), model_files.components_in(index), allow_pickle)
    found = [_controlnet(each, allow_pickle, hashed) for each in controlnet or () if each]
    control, more = next(iter(found), None), tuple(found[1:])
    adapter, encoder = _ip_adapter(ip_adapter, image_encoder, model_files.components_in(index), hashed)
    added = [
        [(each.sha256, each.scale, each.config_sha256, each.into, _READER) for each in loras],
        control and control.digest,
        *(each.digest for each in (*more, adapter, encoder) if each),
    ]
    return ModelRef(
        **dict(own.with_(digest=digest(own.digest, weight_variant, added))),
        weight_variant=weight_variant,
        config=pipeline,
        denoiser=denoiser,
        loras=loras,
        controlnets={controlnet_name(index): net for index, net in enumerate(found)},
        ip_adapter=adapter,
        image_encoder=encoder,
        allow_pickle=allow_pickle,
        trust_remote_code=trust_remote_code,
        pipeline_class=kind if isinstance(kind, str) else kind[1],
    )


def source_for(bundle: Bundle, model: Any) -> ModelRef:
    """The bundle's source, at the place that `model` names. An object there stands in for its files."""
    if model is None and bundle.manifest.source.model is None:
        raise InputError(
            f"{bundle.root} was built from an object in Python. Pass that as model=, or a folder as --model."
        )
    source = bundle.manifest.source
    if model is None:
        _refuse_withheld(source)
    return relocated(source, model) if isinstance(model, str | Path) else source


def _refuse_withheld(source: ModelRef) -> None:
    if json.dumps(WITHHELD) in source.model_dump_json():
        raise InputError(
            "This needs files of the source model, and a pack does not say where those are. "
            "Use the bundle that it was packed from."
        )


def relocated(source: ModelRef, model: str | Path) -> ModelRef:
    """`source`, with its model at a new place. Its LoRAs and ControlNet stay where they were."""
    _refuse_withheld(source.with_(model=None))
    if str(model) == source.model:
        return source  # which pins a Hub id to its commit
    moved = resolve(
        model,
        config=source.config.model if source.config and Path(model).expanduser().is_file() else None,
        allow_pickle=source.allow_pickle,
        trust_remote_code=source.trust_remote_code,
    )
    if source.kind != "object" and moved.pipeline_class != source.pipeline_class:
        raise InputError(
            f"{model} is a {moved.pipeline_class}, but the bundle is of a {source.pipeline_class}."
        )
    return source.with_(model=moved.model, kind=moved.kind, revision=moved.revision, config=moved.config)


def rebuild_command(source: ModelRef, bundle: Path) -> str:
    return shlex.join(["trtcmp", "build", *as_arguments(source), "--out", str(bundle)])


def as_arguments(source: ModelRef) -> list[str]:
    """What `trtcmp build` needs to load the same weights again."""
    options = [
        ("--revision", source.revision),
        ("--weight-variant", source.weight_variant),
        ("--pipeline-config", source.config and source.config.model),
        *(("--lora", as_argument(lora)) for lora in source.loras),
        *(("--controlnet", net.model) for net in source.controlnets.values()),
        ("--ip-adapter", source.ip_adapter and source.ip_adapter.model),
        ("--image-encoder", source.image_encoder and source.image_encoder.model),
        ("--modelopt-checkpoint", source.modelopt_checkpoint),
    ]
    words = [word for name, value in options if value for word in (name, str(value))]
    words += ["--allow-pickle"] * source.allow_pickle + ["--trust-remote-code"] * source.trust_remote_code
    return ["MODEL" if source.model in (None, WITHHELD) else str(source.model), *words]


def _pipeline(
    given: str | Path, revision: str | None, allow_pickle: bool, hashed: Hash
) -> tuple[ModelLocation, dict[str, Any]]:
    if (folder := local_path(given)) is None:
        stored, snapshot = _on_hub(str(given), INDEX, revision)
        return stored, model_files.read_index(snapshot)
    folder = folder.parent if folder.name == INDEX else folder
    index, folders = model_files.read_index(folder), set(model_files.component_folders(folder).values())
    return _in_folder(folder, folders, [folder / INDEX, *folder.glob("*.py")], allow_pickle, hashed), index


def _controlnet(given: str | Path, allow_pickle: bool, hashed: Hash) -> ModelLocation:
    if (folder := local_path(given)) is None:
        stored, folder = _on_hub(str(given), CONFIG, None)
    elif (folder / CONFIG).is_file():
        stored = _in_folder(folder, [folder], [], allow_pickle, hashed)
    else:
        raise InputError(f"--controlnet is {given}, but must be a Hub id or a folder with a {CONFIG}.")
    if "ControlNet" not in str(kind := read_json(folder / CONFIG).get("_class_name")):
        raise InputError(f"--controlnet: {given} holds a {kind}, which is not a ControlNet.")
    return stored


def _ip_adapter(
    given: str | Path | None, encoder: str | Path | None, components: Collection[str], hashed: Hash
) -> tuple[ModelLocation | None, ModelLocation | None]:
    """And its image encoder, unless that is among the pipeline's `components`."""
    if not given:
        if encoder:
            raise InputError("--image-encoder would have no effect without --ip-adapter.")
        return None, None
    if (path := local_path(given)) is None or path.suffix != ".safetensors" or not path.is_file():
        raise InputError(
            f"--ip-adapter is {given}, but must be a .safetensors file. Fetch one with `hf download`."
        )
    adapter = ModelLocation(model=str(path), kind="file", digest=hashed(path))
    if not encoder and "image_encoder" in components:
        return adapter, None
    folder = Path(encoder or path.with_name("image_encoder")).expanduser().resolve()
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}. Give --image-encoder the folder of the adapter's CLIP.")
    return adapter, _in_folder(folder, [folder], [], False, hashed)


def _on_hub(repo: str, marker: str, revision: str | None) -> tuple[ModelLocation, Path]:
    snapshot = hub_file(repo, marker, revision).parent
    commit = snapshot.name
    return ModelLocation(model=repo, kind="hub", revision=commit, digest=digest(repo, commit)), snapshot


def _in_folder(
    root: Path, folders: Iterable[Path], files: list[Path], allow_pickle: bool, hashed: Hash
) -> ModelLocation:
    for folder in sorted(folders):
        found = model_files.loaded_files(folder)
        if not any(file.suffix == ".safetensors" for file in found):
            for file in (file for file in found if file.suffix == ".bin" and "model" in file.name):
                model_files.check_file(file, allow_pickle)
        files += found
    hashes = {str(file.relative_to(root)): hashed(file) for file in files}
    return ModelLocation(model=str(root), kind="folder", digest=digest(hashes))


def _inferred_config(path: Path) -> str:
    """Remembered by what it is told from, since diffusers takes seconds to import."""
    shapes = sha256(path) if path.suffix.lower() in PICKLES else digest(model_files.read_header(path))
    remembered = cache_dir("configs") / shapes
    if not remembered.exists():
        write_text(remembered, infer_config(path))
    return remembered.read_text()
