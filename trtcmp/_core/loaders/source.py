"""Finds a model and whatever is added to it, and computes their digest. Imports no torch."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import WITHHELD
from trtcmp._bundle.model_ref import ModelLocation, ModelRef, controlnet_name
from trtcmp._config.commands import BuildConfig
from trtcmp._config.options import GivenLora
from trtcmp._core.loaders import model_files
from trtcmp._core.loaders.hub import hub_file, local_path
from trtcmp._core.loaders.lora_files import as_argument, find_loras
from trtcmp._core.loaders.model_files import CONFIG, INDEX
from trtcmp._core.loaders.single_file import infer_config, named_denoiser
from trtcmp._util.errors import InputError
from trtcmp._util.files import cache_dir, digest, sha256, write_text
from trtcmp._util.records import read_json

TRUST_REMEDY = "Read that code, and pass --trust-remote-code if you trust it."
# Counts in the digest of a single file or a LoRA. Raise it when the same files come to give other weights.
_READER = 1

_FileHasher = Callable[[Path], str]


def resolve(
    model: object,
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
    hash_file: _FileHasher = sha256,
) -> ModelRef:
    """Find a model by its Hub id, folder or file, or describe one that is loaded already.

    The keywords are the options of `build`, with `config` for --pipeline-config. No weights are loaded.
    """
    if not isinstance(model, str | Path):
        from trtcmp._core.loaders.objects import describe

        additions = (lora, controlnet, ip_adapter, image_encoder)
        if any((revision, weight_variant, config, *additions, allow_pickle, trust_remote_code)):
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
        pipeline, index = _pipeline(config or _inferred_config(path), None, True, hash_file)
        denoiser = named_denoiser(path.name, model_files.components_in(index))
        location = ModelLocation(
            model=str(path), kind="file", digest=digest(hash_file(path), pipeline.digest, denoiser, _READER)
        )
    elif config:
        raise InputError(
            f"--pipeline-config would have no effect: it describes a single file, and {model} is not one."
        )
    else:
        location, index = _pipeline(model, revision, allow_pickle, hash_file)
    class_name, components = index["_class_name"], model_files.components_in(index)
    if not isinstance(class_name, str) and not trust_remote_code:
        raise InputError(f"{location.model} brings code of its own, {class_name[0]}.py. {TRUST_REMEDY}")
    loras = find_loras(lora or (), components, allow_pickle)
    controlnets = [_controlnet(place, allow_pickle, hash_file) for place in controlnet or () if place]
    adapter, encoder = _ip_adapter(ip_adapter, image_encoder, components, hash_file)
    controlnet_digests: list[str | None] = [net.digest for net in controlnets]
    added = [
        [(lora.sha256, lora.scale, lora.config_sha256, lora.into, _READER) for lora in loras],
        *(controlnet_digests or [None]),
        *(addition.digest for addition in (adapter, encoder) if addition),
    ]
    return ModelRef(
        **dict(location.with_(digest=digest(location.digest, weight_variant, added))),
        weight_variant=weight_variant,
        config=pipeline,
        denoiser=denoiser,
        loras=loras,
        controlnets={controlnet_name(number): net for number, net in enumerate(controlnets)},
        ip_adapter=adapter,
        image_encoder=encoder,
        allow_pickle=allow_pickle,
        trust_remote_code=trust_remote_code,
        pipeline_class=class_name if isinstance(class_name, str) else class_name[1],
    )


def source_for(bundle: Bundle, model: object) -> ModelRef:
    """Return the bundle's source, moved to `model` if that is a place. An object stands in for its files."""
    if model is None and bundle.manifest.source.model is None:
        raise InputError(
            f"{bundle.root} was built from an object in Python. Pass that as model=, or a folder as --model."
        )
    source = bundle.manifest.source
    if model is None:
        _refuse_withheld(source)
    return relocated(source, model) if isinstance(model, str | Path) else source


def _refuse_withheld(source: ModelRef) -> None:
    """Refuse a source from which a pack has removed a path."""
    if json.dumps(WITHHELD) in source.model_dump_json():
        raise InputError(
            "This needs files of the source model, and a pack does not say where those are. "
            "Use the bundle that it was packed from."
        )


def relocated(source: ModelRef, model: str | Path) -> ModelRef:
    """Return `source` with its model at a new place. Its LoRAs and ControlNets stay where they were."""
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


def rebuild_advice(bundle: Bundle, model: object, **options: object) -> str:
    """Return the command that builds a bundle again with these options. It keeps all of its others.

    Where no command would do, return what to do in words. `model` is the user's --model, or None.
    """
    source = bundle.manifest.source
    if bundle.manifest.is_pack:
        flags = BuildConfig.command_line(values=options).removeprefix(BuildConfig.command_line(values={}))
        return f"build the bundle that it was packed from again{flags and ' with'}{flags}, and pack that."
    place = source.model if model is None else model
    if not isinstance(place, str | Path):
        arguments = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"call trtcmp.build(model, {str(bundle.root)!r}{arguments}) in Python."
    permissions = {"allow_pickle": source.allow_pickle, "trust_remote_code": source.trust_remote_code}
    return BuildConfig.command_line(place, values={"out": bundle.root, **permissions, **options})


def as_arguments(source: ModelRef) -> list[str]:
    """Return the arguments with which `trtcmp build` loads the same weights again."""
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
    permissions = {"--allow-pickle": source.allow_pickle, "--trust-remote-code": source.trust_remote_code}
    words += [flag for flag, allowed in permissions.items() if allowed]
    return ["MODEL" if source.model in (None, WITHHELD) else str(source.model), *words]


def _pipeline(
    place: str | Path, revision: str | None, allow_pickle: bool, hash_file: _FileHasher
) -> tuple[ModelLocation, dict[str, Any]]:
    """Find a pipeline's folder or Hub id, and return it with its model_index.json."""
    if (folder := local_path(place)) is None:
        location, snapshot = _on_hub(str(place), INDEX, revision)
        return location, model_files.read_index(snapshot)
    folder = folder.parent if folder.name == INDEX else folder
    index, folders = model_files.read_index(folder), set(model_files.component_folders(folder).values())
    return _in_folder(folder, folders, [folder / INDEX, *folder.glob("*.py")], allow_pickle, hash_file), index


def _controlnet(place: str | Path, allow_pickle: bool, hash_file: _FileHasher) -> ModelLocation:
    if (folder := local_path(place)) is None:
        location, folder = _on_hub(str(place), CONFIG, None)
    elif (folder / CONFIG).is_file():
        location = _in_folder(folder, [folder], [], allow_pickle, hash_file)
    else:
        raise InputError(f"--controlnet is {place}, but must be a Hub id or a folder with a {CONFIG}.")
    if "ControlNet" not in str(class_name := read_json(folder / CONFIG).get("_class_name")):
        raise InputError(f"--controlnet: {place} holds a {class_name}, which is not a ControlNet.")
    return location


def _ip_adapter(
    place: str | Path | None, encoder: str | Path | None, components: Collection[str], hash_file: _FileHasher
) -> tuple[ModelLocation | None, ModelLocation | None]:
    """Find an IP-Adapter, and its image encoder unless that is among the pipeline's `components`."""
    if not place:
        if encoder:
            raise InputError("--image-encoder would have no effect without --ip-adapter.")
        return None, None
    if (path := local_path(place)) is None or path.suffix != ".safetensors" or not path.is_file():
        raise InputError(
            f"--ip-adapter is {place}, but must be a .safetensors file. Fetch one with `hf download`."
        )
    adapter = ModelLocation(model=str(path), kind="file", digest=hash_file(path))
    if not encoder and "image_encoder" in components:
        return adapter, None
    folder = Path(encoder or path.with_name("image_encoder")).expanduser().resolve()
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}. Give --image-encoder the folder of the adapter's CLIP.")
    return adapter, _in_folder(folder, [folder], [], False, hash_file)


def _on_hub(repo: str, marker: str, revision: str | None) -> tuple[ModelLocation, Path]:
    """Pin a Hub id to its commit by fetching the file `marker`, and return it with its snapshot's folder."""
    snapshot = hub_file(repo, marker, revision).parent
    commit = snapshot.name
    return ModelLocation(model=repo, kind="hub", revision=commit, digest=digest(repo, commit)), snapshot


def _in_folder(
    root: Path, folders: Iterable[Path], files: list[Path], allow_pickle: bool, hash_file: _FileHasher
) -> ModelLocation:
    """Hash `files` and the contents of `folders`. Pickled weights are refused unless they are allowed."""
    for folder in sorted(folders):
        loaded = model_files.loaded_files(folder)
        if not any(file.suffix == ".safetensors" for file in loaded):
            for file in (file for file in loaded if file.suffix == ".bin" and "model" in file.name):
                model_files.check_file(file, allow_pickle)
        files += loaded
    hashes = {str(file.relative_to(root)): hash_file(file) for file in files}
    return ModelLocation(model=str(root), kind="folder", digest=digest(hashes))


def _inferred_config(path: Path) -> str:
    """Return the Hub id of the pipeline that describes a single file.

    The answer is cached, since it comes from diffusers, which takes seconds to import.
    """
    key = sha256(path) if model_files.is_pickle(path) else digest(model_files.read_header(path))
    remembered = cache_dir("configs") / key
    if not remembered.exists():
        write_text(remembered, infer_config(path))
    return remembered.read_text()
