"""Finding the safetensors files that the MODEL of `trtcmp weights` stands for.

`build` takes exactly the files that diffusers would load. This takes any one copy of the denoiser's weights,
under any name, and chooses from a listing, so that nothing else is downloaded from the Hub.
"""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from trtcmp._core.loaders.hub import hub_errors, hub_file, local_path
from trtcmp._core.loaders.model_files import (
    CONFIG,
    DIFFUSERS_STEM,
    INDEX,
    PICKLES,
    component_classes,
    is_pickle,
    read_weight_map,
)
from trtcmp._util.errors import InputError, choose, some
from trtcmp._util.records import read_json

_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})")
_UNTAGGED = "default"  # the weight variant whose files carry no tag

Fetch = Callable[[str], Path]  # from a name inside the model to a file on this machine


def find_files(model: str, revision: str | None, variant: str | None) -> dict[str | None, list[Path]]:
    """Return each denoiser's files by its name in the pipeline, or under None if MODEL is no pipeline."""
    path = Path(model).expanduser()
    if local_path(path if path.suffix == ".json" else model) is None:
        names = _hub_names(model, revision)
        return _denoiser_files(
            model, names, lambda name: hub_file(model, name, revision), variant, remote=True
        )
    if revision:
        raise InputError(f"--revision is for a Hub id, but {path} is on this machine.")
    if path.name == INDEX:
        path = path.parent
    if path.is_dir():
        return _denoiser_files(model, _local_names(path), path.joinpath, variant, remote=False)
    if variant:
        raise InputError(f"--weight-variant chooses among a folder's files, but {path} is one file.")
    if is_pickle(path):
        raise InputError(f"{path} is a pickled checkpoint, which is never opened. Convert it to safetensors.")
    if path.suffix == ".json":
        return {None: _fetch_shards(path.name, _local_names(path.parent), path.parent.joinpath)}
    return {None: [path]}


def _local_names(folder: Path) -> list[str]:
    """List a folder and its subfolders as the Hub would, without hidden files."""
    files = (file for pattern in ("[!.]*", "*/[!.]*") for file in folder.glob(pattern))
    return sorted(file.relative_to(folder).as_posix() for file in files)


def _hub_names(repo: str, revision: str | None) -> list[str]:
    """List a repository's files on the Hub or, when offline, in the Hub's cache."""
    from huggingface_hub import errors, list_repo_files, snapshot_download

    with hub_errors(f"{repo} at revision {revision}" if revision else repo):
        try:
            return sorted(list_repo_files(repo, revision=revision))
        except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:  # offline, which each HTTP library reports in its own way: use the cache
            cached = snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[INDEX])
            return _local_names(Path(cached))


def _denoiser_files(
    model: str, names: list[str], fetch: Fetch, variant: str | None, remote: bool
) -> dict[str | None, list[Path]]:
    """Choose each denoiser's files among a model's `names`, and fetch them once all are chosen."""
    folders: dict[str | None, str] = {None: ""}
    if INDEX in names:
        denoisers = _denoisers(fetch(INDEX).parent, model)
        present = {name.partition("/")[0] for name in names}
        # Old pipelines keep their one network's files at the top.
        flat = len(denoisers) == 1 and any(name.startswith(DIFFUSERS_STEM) for name in names)
        folders = {name: "" if flat and name not in present else f"{name}/" for name in denoisers}

    chosen = {}
    for component, folder in folders.items():
        where = f"{model.rstrip('/')}/{folder}".rstrip("/")
        in_folder = [name for name in names if name.startswith(folder) and "/" not in name[len(folder) :]]
        if folder + CONFIG in in_folder and read_json(fetch(folder + CONFIG)).get("quantization_config"):
            raise InputError(
                f"{where} is already quantized: its config.json has a quantization_config. "
                "Give the original 16- or 32-bit weights."
            )
        chosen[component] = files = _choose_files(in_folder, variant, where)
        if remote and len({_SHARD.sub("", name) for name in files}) > 1:
            raise InputError(f"{where} holds several checkpoints: {some(files)}. Download one and name it.")
    return {
        component: _fetch_shards(files[0], names, fetch)
        if files[0].endswith(".json")
        else [*map(fetch, files)]
        for component, files in chosen.items()
    }


def _denoisers(folder: Path, model: str) -> list[str]:
    """Find a pipeline's denoisers by their names, or else by their classes."""
    classes = component_classes(folder)
    denoisers = [name for name in classes if re.search("unet|transformer", name)] or [
        name for name, (_, class_name) in classes.items() if re.search("UNet|Transformer", str(class_name))
    ]
    if not denoisers:
        raise InputError(f"{model} has no UNet or transformer among {some([*classes])}. Name a subfolder.")
    return denoisers


def _weight_variant(name: str) -> str:
    """Return a file's weight variant: the fp16 of `stem.fp16.safetensors`, or of such a shard or index."""
    words = _SHARD.sub("", PurePosixPath(name).name).split(".")
    stem, *tags = (word for word in words if word not in ("safetensors", "index", "json"))
    if tags and (stem == DIFFUSERS_STEM or re.fullmatch(r"(fp|bf)\d+|(non_?)?ema", tags[-1])):
        return tags[-1]
    return _UNTAGGED


def _choose_files(names: list[str], variant: str | None, where: str) -> list[str]:
    """Choose one copy of the weights in a folder: its shard index alone, or else its safetensors files."""
    files = [name for name in names if re.search(r".\.safetensors(\.index(\.\w+)?\.json)?$", name)]
    files = [name for name in files if PurePosixPath(name).name.startswith(DIFFUSERS_STEM)] or files
    if not files:
        if any(name.endswith(PICKLES) for name in names):
            raise InputError(f"{where} holds only pickled weights. Convert them to safetensors.")
        raise InputError(f"{where} holds no safetensors file. Give a pipeline, a checkpoint or its shards.")
    variants = sorted({_weight_variant(name) for name in files})
    if variant:
        variant = choose(f"weight variant of {where}:", variant, variants)
    else:
        variant = next((tag for tag in (_UNTAGGED, "fp32", "bf16", "fp16") if tag in variants), variants[0])
    files = [name for name in files if _weight_variant(name) == variant]

    if indexes := [name for name in files if name.endswith(".json")]:
        if len(indexes) > 1:
            raise InputError(f"{where} holds several shard indexes: {some(indexes)}. Name one.")
        return indexes
    for name in files:
        if shard := _SHARD.search(name):
            start, end = name[: shard.start()], name[shard.end(1) :]
            count = sum(other.startswith(start) and other.endswith(end) for other in files)
            if count < int(shard[2]):
                raise InputError(f"{where} holds {count} of {int(shard[2])} shards. Download the others.")
    return files


def _fetch_shards(index: str, names: list[str], fetch: Fetch) -> list[Path]:
    """Fetch the shards that an index lists."""
    path = fetch(index)
    shards = sorted({str(PurePosixPath(index).parent / name) for name in read_weight_map(path).values()})
    # `names` lie inside the model, so this also refuses a path that leaves it.
    if missing := [name for name in shards if name not in names]:
        raise InputError(f"{path} lists shards that are not in its folder: {some(missing)}. Download them.")
    return [fetch(name) for name in shards]
