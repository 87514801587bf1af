"""Stages, and the store that keeps their results so that no finished work is done twice.

An entry is a folder, STAGE/KEY, with the files that the stage wrote and a receipt that holds its result and
their hashes. An entry that is incomplete or altered counts as missing.
"""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from trtcmp._util.files import cache_dir, digest, sha256

In = TypeVar("In")
Out = TypeVar("Out")

GIB = 2**30
DAY_S = 24 * 3600
_RECEIPT = "receipt.json"
_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Stage(Generic[In, Out]):
    """A kind of work whose result depends only on its input, a JSON-like value or record."""

    name: str
    output: type[Out]
    revision: int = 1  # raise it when the same input comes to give another result
    max_bytes: float = GIB  # beyond this, the entries that were used longest ago are removed
    in_use_s: float = 0  # an entry that was used this recently is never removed: a process may be reading it

    def key(self, args: In) -> str:
        return digest(self.name, self.revision, args)

    @cached_property
    def receipt(self) -> TypeAdapter[tuple[Out, dict[str, str]]]:
        """Reads and writes a result together with the hashes of its files."""
        return TypeAdapter(tuple[self.output, dict[str, str]])  # type: ignore[name-defined]


@dataclass(frozen=True)
class Entry(Generic[Out]):
    result: Out
    folder: Path


class Store:
    """The results of stages, by default in the user's cache.

    A bundle has a store of its own, so that a finished graph is moved into place and never copied. With
    `refresh`, only entries that this object has made are found.
    """

    def __init__(self, root: Path | None = None, *, refresh: bool = False) -> None:
        self._root, self._refresh = root, refresh
        self._made: set[Path] = set()
        self._room_bytes: dict[
            str, float
        ] = {}  # by stage: what may be added before its folder is measured again

    def find(self, stage: Stage[In, Out], args: In) -> Entry[Out] | None:
        with suppress(OSError, ValueError):
            folder = self._folder(stage) / stage.key(args)
            result, hashes = stage.receipt.validate_json((folder / _RECEIPT).read_bytes())
            if (folder in self._made or not self._refresh) and hashes == _hashes(
                folder, stage.receipt, result
            ):
                with suppress(OSError):  # a read-only store can still be read
                    os.utime(folder)
                return Entry(result, folder)
        return None

    def run(self, stage: Stage[In, Out], args: In, compute: Callable[[Path], Out]) -> Entry[Out]:
        """Return the stored entry, or else store the result of `compute` and the files that it writes."""
        return self.find(stage, args) or self.add(stage, args, compute)

    def add(self, stage: Stage[In, Out], args: In, compute: Callable[[Path], Out]) -> Entry[Out]:
        folder = self._folder(stage) / stage.key(args)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            (partial := Path(scratch, folder.name)).mkdir()
            result = compute(partial)
            (partial / _RECEIPT).write_bytes(
                stage.receipt.dump_json((result, _hashes(partial, stage.receipt, result)))
            )
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # another process has just stored the same entry
                partial.rename(folder)
        self._made.add(folder)
        self._evict(stage, _size_bytes(folder))
        return Entry(result, folder)

    def remove_others(self, stage: Stage[In, Out], keep: Collection[Path]) -> None:
        """Remove all of a stage's entries but those in the folders `keep`."""
        for folder in set(self._folder(stage).glob("*")).difference(keep):
            shutil.rmtree(folder)

    def _folder(self, stage: Stage[In, Out]) -> Path:
        return (self._root or cache_dir()) / stage.name

    def _evict(self, stage: Stage[In, Out], added_bytes: int) -> None:
        """Free a tenth of the limit at a time, so that the folder is seldom measured.

        What a killed process left half written ages out like any entry.
        """
        self._room_bytes[stage.name] = self._room_bytes.get(stage.name, 0) - added_bytes
        if self._room_bytes[stage.name] >= 0 or stage.max_bytes == math.inf:
            return
        self._room_bytes[stage.name] = stage.max_bytes / 10
        entries = []
        for folder in self._folder(stage).iterdir():
            with suppress(OSError):  # another process is evicting too
                entries.append((folder.stat().st_mtime, _size_bytes(folder), folder))
        total = 0
        for used, size, folder in sorted(entries, reverse=True):
            total += size
            if total > 0.9 * stage.max_bytes and time.time() - used >= stage.in_use_s:
                shutil.rmtree(folder, ignore_errors=True)


def _hashes(folder: Path, receipt: TypeAdapter[tuple[Out, dict[str, str]]], result: Out) -> dict[str, str]:
    """Hash each file, and the result with its key, so that an edited or misplaced receipt is noticed."""
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / _RECEIPT)
    hashes = {path.relative_to(folder).as_posix(): sha256(path) for path in files}
    return hashes | {_RECEIPT: digest(folder.name, receipt.dump_json((result, {})).decode())}


def _size_bytes(folder: Path) -> int:
    """Measure a folder as the disk holds it, in whole blocks."""
    sizes = (path.stat().st_size for path in (folder, *folder.rglob("*")))
    return sum(math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES for size in sizes)
