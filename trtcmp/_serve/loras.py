"""The adapters in --lora-dir. A request's text is only ever compared with their names."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trtcmp._core.errors import some
from trtcmp._serve.errors import Refusal

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Chosen:
    path: Path
    version: tuple[int, ...]  # so that a file which is replaced is read again
    scale: float


def offered(folder: Path | None) -> dict[str, Path]:
    """Its safetensors files, and its folders as PEFT and diffusers save them. Listed anew each time."""
    paths = sorted(folder.glob("[!.]*")) if folder else []
    named = [path for path in paths if path.name.isprintable()]
    return {
        path.name.removesuffix(_SUFFIX): path for path in named if path.suffix == _SUFFIX or path.is_dir()
    }


def choose_lora(folder: Path | None, name: str, scale: float | None) -> Chosen:
    known = offered(folder)
    if path := known.get(name) or known.get(name.removesuffix(_SUFFIX)):
        with suppress(OSError):  # it was removed just now
            files = (path, *sorted(path.rglob("*")))
            version = tuple(file.stat().st_ctime_ns for file in files)
            return Chosen(path, version, 1.0 if scale is None else scale)
    allowed = f"must be one of: {some(list(known), 20)}" if known else "this server has no adapters"
    raise Refusal(400, f"lora is {name!r:.80}, but {allowed}.", "lora")
