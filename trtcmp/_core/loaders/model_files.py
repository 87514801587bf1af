"""How diffusers lays out a model on disk, and what a weight file's header says. Imports no torch."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from safetensors import SafetensorError, safe_open

from trtcmp._bundle.model_ref import ModelLocation
from trtcmp._util.errors import InputError, some
from trtcmp._util.records import read_json

INDEX = "model_index.json"
CONFIG = "config.json"
PICKLES = (".bin", ".ckpt", ".pt", ".pth")
WEIGHTS = (".safetensors", ".sft", *PICKLES)
DIFFUSERS_STEM = "diffusion_pytorch_model"
PLAIN_REMEDY = "Use the model's weights in FP32, FP16, BF16 or FP8."

_LOADED_SUFFIXES = {".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".py"}
_LIBRARY_STEMS = (DIFFUSERS_STEM, "model", "pytorch_model")  # the names that the libraries look for

# Each packed format is recognized by the name of a tensor that it adds.
_PACKED_FORMATS = {
    "bitsandbytes": r"\.(quant_state\.bitsandbytes__\w+|absmax|SCB)$",
    "nunchaku (SVDQuant)": r"\.(wscales|wcscales|wtscale|smooth_factor)$",
    "GPTQ or AWQ": r"\.qzeros$",
    "NVFP4": r"\.weight_scale_2$",
    "optimum-quanto": r"\.weight\._data$",
}


class HeaderEntry(TypedDict):
    """One tensor in the header of a safetensors file."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]  # its start and end, counted from the end of the header
    offset_bytes: int  # its start, counted from the start of the file


def require_present(location: ModelLocation, option: str | None = None) -> Path:
    """Return the path that a bundle recorded, or refuse if nothing is there any more.

    `option` is the flag that named the path at build time. It is None for the model itself.
    """
    assert location.model is not None
    if Path(location.model).exists():
        return Path(location.model)
    if option:
        raise InputError(f"The bundle's {option}, {location.model}, is gone. Put it back, or build again.")
    raise InputError(f"The source model {location.model} is gone. Give its new place with --model.")


def read_index(folder: Path) -> dict[str, Any]:
    """Read a pipeline's model_index.json, and check that it names a class."""
    if not (folder / INDEX).is_file():
        checkpoint = None if (folder / CONFIG).exists() else next(folder.glob("*.safetensors"), None)
        hint = f" For a single-file checkpoint, give the file: {checkpoint}" if checkpoint else ""
        raise InputError(f"{folder} is not a diffusers pipeline: it has no {INDEX}.{hint}")
    index = read_json(folder / INDEX)
    match index.get("_class_name"):
        case str() | [str(), str()]:  # the pair is a Python file and a class in it
            return index
    raise InputError(f"{folder / INDEX} does not name one of diffusers' pipelines in _class_name.")


def components_in(index: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    """Return the library and class name of each component that a model_index.json lists."""
    return {
        name: (value[0], value[1])
        for name, value in index.items()
        if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and name[:1] != "_"
    }


def component_classes(folder: Path) -> dict[str, tuple[str, str]]:
    """Return the library and class name of each component of the pipeline in `folder`."""
    return components_in(read_index(folder))


def component_folders(folder: Path) -> dict[str, Path]:
    """Return each component's folder. Old pipelines have no subfolders, and keep all files at the top."""
    return {name: folder / name if (folder / name).is_dir() else folder for name in component_classes(folder)}


def loaded_files(folder: Path) -> list[Path]:
    """List the files in a component's folder that loading may read."""
    return [file for file in folder.iterdir() if file.suffix in _LOADED_SUFFIXES and file.is_file()]


def weight_files(folder: Path, weight_variant: str | None) -> list[Path]:
    """List the weight files that diffusers or transformers would choose in a component's folder.

    If they would find none, a lone safetensors file of any other name is taken.
    """
    if not folder.is_dir():
        return []
    names = {file.name for file in folder.iterdir()}
    tag = f".{weight_variant}" if any(f".{weight_variant}" in name for name in names) else ""
    for suffix in (".safetensors", ".bin"):
        for stem in _LIBRARY_STEMS:
            for index in (f"{stem}{suffix}.index{tag}.json", f"{stem}{suffix}{tag}.index.json"):
                if index in names:
                    return _checked_shards(folder / index)
            if f"{stem}{tag}{suffix}" in names:
                return [folder / f"{stem}{tag}{suffix}"]
    for file in folder.glob("*.gguf"):
        _refuse_gguf(file)
    if len(others := custom_named_weights(folder)) > 1:
        raise InputError(f"{folder} holds {some([file.name for file in others])}. Keep one of them there.")
    return others


def safetensors_files(folder: Path, weight_variant: str | None) -> list[Path]:
    """List the `weight_files` that are not pickles."""
    return [file for file in weight_files(folder, weight_variant) if not is_pickle(file)]


def custom_named_weights(folder: Path) -> list[Path]:
    """List a component's safetensors files whose names no library looks for.

    A pipeline's top folder has none, because what lies there is usually a checkpoint of the entire model.
    """
    files = () if (folder / INDEX).exists() else sorted(folder.glob("*.safetensors"))
    return [file for file in files if re.split(r"[.-]", file.name)[0] not in _LIBRARY_STEMS]


def read_weight_map(index: Path) -> dict[str, str]:
    """Read a shard index, which gives the name of the file that holds each tensor."""
    weight_map = read_json(index).get("weight_map")
    if weight_map and isinstance(weight_map, dict) and all(isinstance(n, str) for n in weight_map.values()):
        return weight_map
    raise InputError(
        f"{index} is damaged, or is not a shard index: it has no weight_map from tensors to files. "
        "Check the path, or download it again."
    )


def _checked_shards(index: Path) -> list[Path]:
    """List an index's shards, and check that each holds exactly the tensors that the index says."""
    weight_map = read_weight_map(index)
    files = [index.parent / name for name in sorted(set(weight_map.values()))]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing, though {index.name} lists it. Download or copy it again.")
        listed = {key for key, name in weight_map.items() if index.parent / name == file}
        if file.suffix == ".safetensors" and (disputed := listed ^ read_header(file).keys()):
            raise InputError(
                f"{file} and {index.name} disagree on whether it holds {some(sorted(disputed))}. "
                "Download or copy both again."
            )
    return files


def is_pickle(path: Path) -> bool:
    return path.suffix.lower() in PICKLES


def check_file(path: Path, allow_pickle: bool) -> None:
    """Refuse a file that is neither safetensors nor a pickle that the user has allowed."""
    _refuse_gguf(path)
    if path.suffix.lower() not in WEIGHTS:
        raise InputError(f"{path} is not a checkpoint. Expected a .safetensors file.")
    if is_pickle(path) and not allow_pickle:
        raise InputError(
            f"{path} is pickled, and loading a pickle can run code. Convert it to safetensors, "
            "or pass --allow-pickle if you trust it."
        )


def _refuse_gguf(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf":
            raise InputError(f"{path} is in the format GGUF, which is not read. {PLAIN_REMEDY}")


def refuse_packed(path: Path, keys: Iterable[str]) -> None:
    """Refuse a file whose tensor names show that another tool has quantized and packed its weights."""
    for name, pattern in _PACKED_FORMATS.items():
        if key := next(filter(re.compile(pattern).search, keys), None):
            raise InputError(
                f"{path} is in the format {name}, which is not read: it has {key}. {PLAIN_REMEDY}"
            )


def read_header(path: Path) -> dict[str, HeaderEntry]:
    """Read the header of a safetensors file, with its tensors in the order in which they are stored."""
    try:
        with safe_open(path, "numpy") as checked:  # checks the header against the file, but hides the offsets
            keys = checked.offset_keys()
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file: it is damaged or unreadable ({error}). "
            "Download or copy it again."
        ) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {k: header[k] | {"offset_bytes": file.tell() + header[k]["data_offsets"][0]} for k in keys}


def read_metadata(path: Path) -> dict[str, str]:
    """Read the free-form metadata of a file that `read_header` has accepted. A pickle has none."""
    if is_pickle(path):
        return {}
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}
