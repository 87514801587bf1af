"""Resolving each --lora argument, NAME[:SCALE][@COMPONENTS], to files. Imports no torch."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from trtcmp._bundle.model_ref import Lora
from trtcmp._config.options import GivenLora
from trtcmp._core.loaders.hub import hub_errors, hub_file, local_path
from trtcmp._core.loaders.model_files import PICKLES, check_file
from trtcmp._core.loaders.single_file import named_denoiser
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import sha256

_PEFT_CONFIG = "adapter_config.json"
_PEFT_STEM = "adapter_model"
_COMPONENT = r"(?:unet|transformer|text_encoder)(?:_\d)?"
_WITH_COMPONENTS = re.compile(rf"(.+)@({_COMPONENT}(?:,{_COMPONENT})*)")
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(?P<file>/.+)?")


def find_loras(
    loras: Sequence[GivenLora], components: Collection[str], allow_pickle: bool
) -> tuple[Lora, ...]:
    """Find, download and hash the files of each --lora argument, for a pipeline with these `components`."""
    return tuple(lora for argument in loras for lora in _resolve(argument, components, allow_pickle))


def as_argument(lora: Lora) -> str:
    """Spell a LoRA as the value of --lora."""
    return f"{lora.path}:{lora.scale}" + (f"@{','.join(lora.into)}" if lora.into else "")


def peft_config_file(path: Path) -> Path | None:
    """Return the config beside a file that PEFT saved, or None for any other file."""
    config = path.with_name(_PEFT_CONFIG)
    return config if path.stem == _PEFT_STEM and config.is_file() else None


def verified_file(lora: Lora) -> Path:
    """Return the LoRA's file, after checking it and its config against their recorded hashes."""
    path = _download(lora.path, lora.revision)[0] if lora.revision else Path(lora.path)
    for file, recorded in ((path, lora.sha256), (path.with_name(_PEFT_CONFIG), lora.config_sha256)):
        if recorded and (not file.is_file() or sha256(file) != recorded):
            raise InputError(
                f"The LoRA {file} {'has changed' if file.is_file() else 'is gone'} since the build. "
                "Put it back, or build again."
            )
    return path


def _resolve(argument: GivenLora, components: Collection[str], allow_pickle: bool) -> Iterator[Lora]:
    """Yield one LoRA for each file that an argument names. PEFT saves a file for each component."""
    name, scale, into = _parse(argument)
    if absent := [component for component in into if component not in components]:
        raise InputError(f"--lora is {argument!r}, but this model has no {absent[0]}.")
    for recorded_name, path, commit in _locate(name):
        check_file(path, allow_pickle)
        if (config := peft_config_file(path)) is None and path.stem == _PEFT_STEM:
            raise InputError(
                f"--lora: {recorded_name} needs PEFT's {_PEFT_CONFIG} beside it, which has its alpha."
            )
        label = path.parent.name if config else path.name  # PEFT gives all of its files one name
        implied = label if config and label in components else named_denoiser(label, components)
        yield Lora(
            path=recorded_name,
            revision=commit,
            scale=scale,
            sha256=sha256(path),
            config_sha256=sha256(config) if config else None,
            into=into or ((implied,) if implied else ()),
        )


def _parse(argument: GivenLora) -> tuple[str | Path, float, tuple[str, ...]]:
    """Split an argument into its name, scale and components. A path that exists may contain : and @."""
    name, scale = (argument, None) if isinstance(argument, str | Path) else argument
    into: tuple[str, ...] = ()
    if not _exists(name) and (match := _WITH_COMPONENTS.fullmatch(str(name))):
        name, into = match[1], tuple(match[2].split(","))
    if scale is None and not _exists(name) and re.search(":(?!/)", str(name)):
        name, _, text = str(name).rpartition(":")
        try:
            scale = float(text)
        except ValueError:
            scale = math.nan
    if scale is not None and not math.isfinite(scale):
        raise InputError(f"--lora is {argument!r}, but its scale must be a number, as in {name}:0.8.")
    return name, 1.0 if scale is None else scale, into


def _exists(name: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises on some names)


def _locate(name: str | Path) -> list[tuple[str, Path, str | None]]:
    """Return, for each file, its name in the manifest, its local path, and its commit if it is on the Hub."""
    on_hub = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if on_hub and on_hub["file"] and not _exists(on_hub["owner"]):
        return [(on_hub[0], *_download(on_hub[0], None))]
    if (path := local_path(name)) is None:
        if not on_hub or on_hub["file"]:
            raise InputError(f"--lora: there is no file or folder {name}, and a Hub id is OWNER/NAME.")
        from huggingface_hub import model_info

        with hub_errors(on_hub[0]):
            info = model_info(on_hub[0])
        files = _adapter_files(name, [file.rfilename for file in info.siblings or ()])
        return [(f"{name}/{file}", *_download(f"{name}/{file}", info.sha)) for file in files]
    if path.is_dir():
        listing = [file.relative_to(path).as_posix() for depth in ("*", "*/*") for file in path.glob(depth)]
        return [(str(path / file), path / file, None) for file in _adapter_files(path, listing)]
    return [(str(path), path, None)]


def _adapter_files(folder: str | Path, listing: list[str]) -> list[str]:
    """Choose the one weight file at the top of a folder, or else PEFT's file in each component's folder."""
    for suffixes in ((".safetensors",), PICKLES, (".gguf",)):  # the last, so that it is refused by name
        files = sorted(file for file in map(PurePosixPath, listing) if file.suffix in suffixes)
        if len(top := [str(file) for file in files if len(file.parts) == 1]) > 1:
            raise InputError(f"--lora: {folder} holds {some(top)}. Name one, as in {folder}/{top[0]}.")
        nested = [str(f) for f in files if f.stem == _PEFT_STEM and re.fullmatch(_COMPONENT, str(f.parent))]
        if top or nested:
            return top or nested
    raise InputError(f"--lora: {folder} holds no .safetensors file. Name the adapter's own folder or file.")


def _download(hub_path: str, revision: str | None) -> tuple[Path, str]:
    """Fetch OWNER/NAME/FILE and, if PEFT saved it, its config. Return its local path and its commit."""
    owner, name, file = hub_path.split("/", 2)
    path = hub_file(f"{owner}/{name}", file, revision)
    commit = path.parents[file.count("/")].name  # the cache names a snapshot's folder after its commit
    if path.stem == _PEFT_STEM:
        hub_file(f"{owner}/{name}", str(PurePosixPath(file).with_name(_PEFT_CONFIG)), commit)
    return path, commit
