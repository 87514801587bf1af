"""How diffusers lays a model out on disk. Imports no torch."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trtcmp._bundle.model_ref import ModelLocation
from trtcmp._util.errors import InputError, some
from trtcmp._util.records import read_json

INDEX = "model_index.json"
CONFIG = "config.json"
PICKLES = (".bin", ".ckpt", ".pt", ".pth")
WEIGHTS = (".safetensors", ".sft", *PICKLES)
_LOADED = {".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".py"}
_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")

PLAIN_REMEDY = "Use the model's weights in FP32, FP16, BF16 or FP8."
# A tensor that each packed format adds.
_PACKED = {
    "bitsandbytes": r"\.(quant_state\.bitsandbytes__\w+|absmax|SCB)$",
    "nunchaku (SVDQuant)": r"\.(wscales|wcscales|wtscale|smooth_factor)$",
    "GPTQ or AWQ": r"\.qzeros$",
    "NVFP4": r"\.weight_scale_2$",
    "optimum-quanto": r"\.weight\._data$",
}


def present(stored: ModelLocation, option: str | None = None) -> Path:
    """`option` is the one that named it, unless it is the model itself."""
    assert stored.model is not None
    if Path(stored.model).exists():
        return Path(stored.model)
    if option:
        raise InputError(f"The bundle's {option}, {stored.model}, is gone. Put it back, or build again.")
    raise InputError(f"The source model {stored.model} is gone. Give its new place with --model.")


def read_index(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        inside = next(folder.glob("*.safetensors"), None) if not (folder / CONFIG).exists() else None
        hint = f" For a single-file checkpoint, give the file: {inside}" if inside else ""
        raise InputError(f"{folder} is not a diffusers pipeline: it has no {INDEX}.{hint}")
    index = read_json(folder / INDEX)
    match index.get("_class_name"):
        case str() | [str(), str()]:  # the pair is a file of code and a class in it
            return index
    raise InputError(f"{folder / INDEX} does not name one of diffusers' pipelines in _class_name.")


def component_classes(folder: Path) -> dict[str, tuple[str, str]]:
    return components_in(read_index(folder))


def components_in(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each of the pipeline's components."""
    return {
        name: (value[0], value[1])
        for name, value in index.items()
        if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and name[:1] != "_"
    }


def component_folders(folder: Path) -> dict[str, Path]:
    """Old pipelines keep their components' files at the top."""
    return {name: folder / name if (folder / name).is_dir() else folder for name in component_classes(folder)}


def loaded_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.suffix in _LOADED and file.is_file()]


def weight_files(folder: Path, weight_variant: str | None) -> list[Path]:
    """The ones that diffusers or transformers would choose, or else the folder's one other file."""
    if not folder.is_dir():
        return []
    names = {file.name for file in folder.iterdir()}
    tag = f".{weight_variant}" if any(f".{weight_variant}" in name for name in names) else ""
    for suffix in (".safetensors", ".bin"):
        for stem in _STEMS:
            for index in (f"{stem}{suffix}.index{tag}.json", f"{stem}{suffix}{tag}.index.json"):
                if index in names:
                    return _shards(folder / index)
            if f"{stem}{tag}{suffix}" in names:
                return [folder / f"{stem}{tag}{suffix}"]
    for file in folder.glob("*.gguf"):
        refuse_gguf(file)
    if len(others := other_weight_files(folder)) > 1:
        raise InputError(f"{folder} holds {some([file.name for file in others])}. Keep one of them there.")
    return others


def safetensors_files(folder: Path, weight_variant: str | None) -> list[Path]:
    return [file for file in weight_files(folder, weight_variant) if file.suffix not in PICKLES]


def other_weight_files(folder: Path) -> list[Path]:
    """Those under a name that no library looks for. A pipeline's own folder often has whole checkpoints."""
    files = () if (folder / INDEX).exists() else sorted(folder.glob("*.safetensors"))
    return [file for file in files if re.split(r"[.-]", file.name)[0] not in _STEMS]


def _shards(index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise InputError(f"{index} is damaged: it has no weight_map. Download or copy it again.")
    files = [index.parent / name for name in sorted(set(places.values()))]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing, though {index.name} lists it. Download or copy it again.")
        listed = {key for key, name in places.items() if index.parent / name == file}
        if file.suffix == ".safetensors" and (odd := listed ^ read_header(file).keys()):
            raise InputError(
                f"{file} and {index.name} disagree on whether it holds {some(sorted(odd))}. "
                "Download or copy both again."
            )
    return files


def check_file(path: Path, allow_pickle: bool) -> None:
    refuse_gguf(path)
    if path.suffix.lower() not in WEIGHTS:
        raise InputError(f"{path} is not a checkpoint. Expected a .safetensors file.")
    if path.suffix.lower() in PICKLES and not allow_pickle:
        raise InputError(
            f"{path} is pickled, and loading a pickle can run code. Convert it to safetensors, "
            "or pass --allow-pickle if you trust it."
        )


def refuse_gguf(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf":
            raise InputError(f"{path} is in the format GGUF, which is not read. {PLAIN_REMEDY}")


def refuse_packed(path: Path, keys: Iterable[str]) -> None:
    for name, mark in _PACKED.items():
        if key := next(filter(re.compile(mark).search, keys), None):
            raise InputError(
                f"{path} is in the format {name}, which is not read: it has {key}. {PLAIN_REMEDY}"
            )


def read_metadata(path: Path) -> dict[str, str]:
    """The notes in the header of a file that has been checked. A pickle has none."""
    if path.suffix.lower() in PICKLES:
        return {}
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def read_header(path: Path) -> dict[str, dict[str, Any]]:
    """Each tensor's "dtype", "shape" and "offset_bytes", in the order of the safetensors file."""
    try:
        with safe_open(path, "numpy") as checked:  # checks the header against the file, but tells no offsets
            names = checked.offset_keys()
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file: it is damaged or unreadable ({error}). "
            "Download or copy it again."
        ) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {n: header[n] | {"offset_bytes": file.tell() + header[n]["data_offsets"][0]} for n in names}
