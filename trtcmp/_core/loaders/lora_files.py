"""From what --lora was given to the adapters' files. Imports no torch."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from trtcmp._bundle.model_ref import Lora
from trtcmp._config.options import GivenLora
from trtcmp._core.loaders.hub import hub_errors, hub_file, local_path
from trtcmp._core.loaders.model_files import PICKLES, check_file
from trtcmp._core.loaders.single_file import named_denoiser
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import sha256

_CONFIG = "adapter_config.json"
_PEFT_STEM = "adapter_model"
_COMPONENT = r"(?:unet|transformer|text_encoder)(?:_\d)?"
_INTO = re.compile(rf"(.+)@({_COMPONENT}(?:,{_COMPONENT})*)")
_ON_HUB = re.compile(r"(\w[\w.-]*)/[\w.-]+(/.+)?")


def find_loras(
    loras: Sequence[GivenLora], components: Collection[str], allow_pickle: bool
) -> tuple[Lora, ...]:
    """`components` are the names of the pipeline's."""
    return tuple(lora for one in loras for lora in _loras(one, components, allow_pickle))


def as_argument(lora: Lora) -> str:
    return f"{lora.path}:{lora.scale}" + f"@{','.join(lora.into)}" * bool(lora.into)


def config_beside(path: Path) -> Path | None:
    config = path.with_name(_CONFIG)
    return config if path.stem == _PEFT_STEM and config.is_file() else None


def unchanged_file(lora: Lora) -> Path:
    path = _download(lora.path, lora.revision)[0] if lora.revision else Path(lora.path)
    for file, then in ((path, lora.sha256), (path.with_name(_CONFIG), lora.config_sha256)):
        if then and (not file.is_file() or sha256(file) != then):
            raise InputError(
                f"The LoRA {file} {'has changed' if file.is_file() else 'is gone'} since the build. "
                "Put it back, or build again."
            )
    return path


def _loras(given: GivenLora, components: Collection[str], allow_pickle: bool) -> Iterator[Lora]:
    name, scale = (given, None) if isinstance(given, str | Path) else given
    into: tuple[str, ...] = ()
    if not _exists(name) and (found := _INTO.fullmatch(str(name))):
        name, into = found[1], tuple(found[2].split(","))
        if absent := [each for each in into if each not in components]:
            raise InputError(f"--lora is {given!r}, but this model has no {absent[0]}.")
    written: Any = 1.0 if scale is None else scale
    if scale is None and not _exists(name) and re.search(":(?!/)", str(name)):
        name, _, written = str(name).rpartition(":")
    try:
        scale = float(written)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"--lora is {given!r}, but its scale must be a number, as in {name}:0.8.")
    for called, path, revision in _files(name):
        check_file(path, allow_pickle)
        if (config := config_beside(path)) is None and path.stem == _PEFT_STEM:
            raise InputError(f"--lora: {called} needs PEFT's {_CONFIG} beside it, which has its alpha.")
        by_name = path.parent.name if config and path.parent.name in components else None
        by_name = by_name or named_denoiser(path.parent.name if config else path.name, components)
        yield Lora(
            path=called,
            revision=revision,
            scale=scale,
            sha256=sha256(path),
            config_sha256=sha256(config) if config else None,
            into=into or tuple(filter(None, [by_name])),
        )


def _exists(name: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (which survive any name)


def _files(name: str | Path) -> list[tuple[str, Path, str | None]]:
    """Each as the manifest names it, its place on this machine, and its commit on the Hub."""
    found = _ON_HUB.fullmatch(name) if isinstance(name, str) else None
    if found and found[2] and not _exists(found[1]):
        return [(found[0], *_download(found[0], None))]
    if (path := local_path(name)) is None:
        if not found or found[2]:
            raise InputError(f"--lora: there is no file or folder {name}, and a Hub id is OWNER/NAME.")
        from huggingface_hub import model_info

        with hub_errors(found[0]):
            info = model_info(found[0])
        names = [f"{name}/{each}" for each in _chosen(name, [file.rfilename for file in info.siblings or ()])]
        return [(each, *_download(each, info.sha)) for each in names]
    if path.is_dir():
        inside = [file.relative_to(path).as_posix() for depth in ("*", "*/*") for file in path.glob(depth)]
        return [(str(path / each), path / each, None) for each in _chosen(path, inside)]
    return [(str(path), path, None)]


def _chosen(folder: str | Path, names: list[str]) -> list[str]:
    """The one file at the top, or else those of PEFT's folder for each component."""
    for suffixes in ((".safetensors",), PICKLES, (".gguf",)):
        files = sorted(file for file in map(PurePosixPath, names) if file.suffix in suffixes)
        if len(top := [str(file) for file in files if len(file.parts) == 1]) > 1:
            raise InputError(f"--lora: {folder} holds {some(top)}. Name one, as in {folder}/{top[0]}.")
        parts = [str(f) for f in files if f.stem == _PEFT_STEM and re.fullmatch(_COMPONENT, str(f.parent))]
        if top or parts:
            return top or parts
    raise InputError(f"--lora: {folder} holds no .safetensors file. Name the adapter's own folder or file.")


def _download(called: str, revision: str | None) -> tuple[Path, str]:
    owner, name, file = called.split("/", 2)
    path = hub_file(f"{owner}/{name}", file, revision)
    commit = path.parents[file.count("/")].name
    if path.stem == _PEFT_STEM:
        hub_file(f"{owner}/{name}", str(PurePosixPath(file).with_name(_CONFIG)), commit)
    return path, commit
