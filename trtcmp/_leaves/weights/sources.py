"""Which safetensors files MODEL stands for."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from trtcmp._core.inputs.text import parse_json, read_text
from trtcmp._core.loaders.hub import hub_errors, hub_file, local_path
from trtcmp._core.loaders.model_files import CONFIG, INDEX, PICKLES, component_classes
from trtcmp._util.errors import InputError, choose, some
from trtcmp._util.records import read_json

_MAX_JSON_BYTES = 64 * 2**20
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})")
_PLAIN = "default"  # the variant whose files carry no tag

Fetch = Callable[[str], Path]  # from a name inside the model to a file on this machine


def find_files(model: str, revision: str | None, variant: str | None) -> dict[str | None, list[Path]]:
    """The files of each denoiser, by its name in the pipeline, or under None if MODEL is no pipeline."""
    path = Path(model).expanduser()
    if local_path(path if path.suffix == ".json" else model) is None:
        names = _hub_names(model, revision)
        return _in_model(model, names, lambda name: hub_file(model, name, revision), variant, remote=True)
    if revision:
        raise InputError(f"--revision is for a Hub id, but {path} is on this machine.")
    if path.name == INDEX:
        path = path.parent
    if path.is_dir():
        return _in_model(model, _local_names(path), path.joinpath, variant, remote=False)
    if variant:
        raise InputError(f"--weight-variant chooses among a folder's files, but {path} is one file.")
    if path.suffix in PICKLES:
        raise InputError(f"{path} is a pickled checkpoint, which is never opened. Convert it to safetensors.")
    if path.suffix == ".json":
        return {None: _from_index(path.name, _local_names(path.parent), path.parent.joinpath)}
    return {None: [path]}


def _local_names(folder: Path) -> list[str]:
    found = (file.relative_to(folder) for pattern in ("*", "*/*") for file in folder.glob(pattern))
    return sorted(file.as_posix() for file in found if not file.name.startswith("."))


def _hub_names(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import errors, list_repo_files, snapshot_download

    with hub_errors(f"{repo} at revision {revision}" if revision else repo):
        try:
            return sorted(list_repo_files(repo, revision=revision))
        except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:  # offline, which each HTTP library reports in its own way: use the cache
            cached = snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[INDEX])
            return _local_names(Path(cached))


def _in_model(
    model: str, names: list[str], fetch: Fetch, variant: str | None, remote: bool
) -> dict[str | None, list[Path]]:
    folders: dict[str | None, str] = {None: ""}
    if INDEX in names:
        denoisers = _denoisers(fetch(INDEX).parent, model)
        present = {name.partition("/")[0] for name in names}
        # Old pipelines keep their one network's files at the top.
        flat = len(denoisers) == 1 and any(name.startswith(_DIFFUSERS_STEM) for name in names)
        folders = {name: "" if flat and name not in present else f"{name}/" for name in denoisers}

    chosen = {}
    for component, folder in folders.items():
        where = f"{model.rstrip('/')}/{folder}".rstrip("/")
        inside = [name for name in names if name.startswith(folder) and "/" not in name[len(folder) :]]
        if folder + CONFIG in inside and read_json(fetch(folder + CONFIG)).get("quantization_config"):
            raise InputError(
                f"{where} is already quantized: its config.json has a quantization_config. "
                "Give the original 16- or 32-bit weights."
            )
        chosen[component] = files = _one_set(inside, variant, where)
        if remote and len({_SHARD.sub("", name) for name in files}) > 1:
            raise InputError(f"{where} holds several checkpoints: {some(files)}. Download one and name it.")
    return {
        component: _from_index(files[0], names, fetch) if files[0].endswith(".json") else [*map(fetch, files)]
        for component, files in chosen.items()
    }


def _denoisers(folder: Path, model: str) -> list[str]:
    classes = component_classes(folder)
    found = [name for name in classes if re.search("unet|transformer", name)] or [
        name for name, (_, kind) in classes.items() if re.search("UNet|Transformer", str(kind))
    ]
    if not found:
        raise InputError(f"{model} has no UNet or transformer among {some([*classes])}. Name a subfolder.")
    return found


def _variant(name: str) -> str:
    """The tag in `stem.fp16.safetensors`, also as diffusers writes it in shards and indexes."""
    parts = _SHARD.sub("", PurePosixPath(name).name).split(".")
    stem, *tags = (part for part in parts if part not in ("safetensors", "index", "json"))
    if tags and (stem == _DIFFUSERS_STEM or re.fullmatch(r"(fp|bf)\d+|(non_?)?ema", tags[-1])):
        return tags[-1]
    return _PLAIN


def _one_set(names: list[str], variant: str | None, where: str) -> list[str]:
    """One copy of the weights in a folder: its shard index alone, or else its safetensors files."""
    found = [name for name in names if re.search(r".\.safetensors(\.index(\.\w+)?\.json)?$", name)]
    found = [name for name in found if PurePosixPath(name).name.startswith(_DIFFUSERS_STEM)] or found
    if not found:
        if any(name.endswith(PICKLES) for name in names):
            raise InputError(f"{where} holds only pickled weights. Convert them to safetensors.")
        raise InputError(f"{where} holds no safetensors file. Give a pipeline, a checkpoint or its shards.")
    variants = sorted({_variant(name) for name in found})
    if variant:
        variant = choose(f"weight variant of {where}:", variant, variants)
    else:
        variant = next((tag for tag in (_PLAIN, "fp32", "bf16", "fp16") if tag in variants), variants[0])
    found = [name for name in found if _variant(name) == variant]

    if indexes := [name for name in found if name.endswith(".json")]:
        if len(indexes) > 1:
            raise InputError(f"{where} holds several shard indexes: {some(indexes)}. Name one.")
        return indexes
    for name in found:
        if shard := _SHARD.search(name):
            start, end = name[: shard.start()], name[shard.end(1) :]
            count = sum(other.startswith(start) and other.endswith(end) for other in found)
            if count < int(shard[2]):
                raise InputError(f"{where} holds {count} of {int(shard[2])} shards. Download the others.")
    return found


def _from_index(index: str, names: list[str], fetch: Fetch) -> list[Path]:
    path = fetch(index)
    data = parse_json(read_text(path, "File", _MAX_JSON_BYTES), str(path))
    shards = data.get("weight_map") if isinstance(data, dict) else None
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise InputError(f"{path} is not a shard index: it has no weight_map from tensors to files.")
    wanted = sorted({str(PurePosixPath(index).parent / name) for name in shards.values()})
    # `names` lie inside the model, so this also refuses a path that leaves it.
    if missing := [name for name in wanted if name not in names]:
        raise InputError(f"{path} lists shards that are not in its folder: {some(missing)}. Download them.")
    return [fetch(name) for name in wanted]
