"""The adapters in --lora-dir, and the ones that a request names."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trtcmp._compare.scenarios import adapters_in
from trtcmp._leaves.server.refusals import Refusal
from trtcmp._util.errors import some

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class LoraFile:
    """One adapter: a safetensors file, or a folder from PEFT or diffusers."""

    name: str
    path: Path
    version: tuple[int, ...]  # its files' change times, so that a file which is replaced is read again


LoraMix = tuple[tuple[LoraFile, float], ...]  # the adapters of one request, each with its scale


@dataclass
class LoraFolder:
    """The folder is listed anew each time, so that adapters can be added while the server runs."""

    path: Path | None
    checks: dict[LoraFile, Future[bool]] = field(default_factory=dict)  # whether each can be served

    def files(self) -> list[LoraFile]:
        """List the adapters, whether or not they can be served."""
        return [file for name, path in self._paths().items() if (file := _versioned(name, path))]

    def can_serve(self, file: LoraFile) -> bool | None:
        """Tell whether an adapter has passed its check, or return None if that has not finished."""
        check = self.checks.get(file)
        return check.result() if check and check.done() else None

    def choose(self, names: Sequence[str], scales: Sequence[float]) -> LoraMix:
        """Look names up among the folder's adapters. A name is never used as a path."""
        files = [self._find(name) for name in names]
        for file in files:
            if files.count(file) > 1:
                raise Refusal(400, f"lora names {file.name!r} twice. Name it once, with its scale.", "lora")
        return tuple(zip(files, scales, strict=True)) if files else ()

    def _find(self, requested: str) -> LoraFile:
        paths = self._paths()
        name = requested if requested in paths else requested.removesuffix(_SUFFIX)
        if name in paths and (file := _versioned(name, paths[name])):
            return file
        names = [file.name for file in self.files() if self.can_serve(file) is not False]
        allowed = f"must be one of: {some(names, 20)}" if names else "this server has no adapters"
        raise Refusal(400, f"lora is {requested!r:.80}, but {allowed}.", "lora")

    def _paths(self) -> dict[str, Path]:
        return adapters_in(self.path) if self.path else {}


def _versioned(name: str, path: Path) -> LoraFile | None:
    """Describe an adapter as it is now, or return None if it has just been removed."""
    with suppress(OSError):
        files = (path, *sorted(path.rglob("*")))
        return LoraFile(name, path, tuple(file.stat().st_ctime_ns for file in files))
    return None
