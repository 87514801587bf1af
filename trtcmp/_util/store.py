"""Stages, and the store that keeps their results so that no finished work is done twice.

An entry is a folder, STAGE/KEY, with the files that the stage wrote and a receipt that holds its result and
their hashes. An entry that is incomplete or altered counts as missing. Processes share a store without locks:
an entry is written elsewhere and then renamed into place, and the first valid one to arrive stays.
"""

import errno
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

from trtcmp._util.files import PARTIAL, cache_dir, digest, require_writable, sha256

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
        """The adapter that reads and writes a result together with the hashes of its files."""
        return TypeAdapter(tuple[self.output, dict[str, str]])  # type: ignore[name-defined]


@dataclass(frozen=True)
class Entry(Generic[Out]):
    """A stage's result, and the folder that holds the files that it wrote."""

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
        # For each stage, how much may be added before its folder is measured again.
        self._room_bytes: dict[str, float] = {}

    def find(self, stage: Stage[In, Out], args: In) -> Entry[Out] | None:
        """Return the entry for `args`, or None if it is missing, damaged or unreadable."""
        with suppress(OSError, ValueError):
            folder = self._folder(stage) / stage.key(args)
            if self._refresh and folder not in self._made:
                return None
            result, hashes = stage.receipt.validate_json((folder / _RECEIPT).read_bytes())
            with suppress(OSError):  # a read-only store can still be read
                os.utime(folder)  # before the slow hashing, so that no process evicts it meanwhile
            if hashes == _hashes(stage, folder, result):
                return Entry(result, folder)
        return None

    def run(self, stage: Stage[In, Out], args: In, compute: Callable[[Path], Out]) -> Entry[Out]:
        """Return the stored entry, or else store the result of `compute` and the files that it writes."""
        return self.find(stage, args) or self.add(stage, args, compute)

    def add(self, stage: Stage[In, Out], args: In, compute: Callable[[Path], Out]) -> Entry[Out]:
        """Call `compute` with an empty folder, and store its result and the files that it writes there.

        If another process has stored a valid entry meanwhile, return that one, since it may be in use.
        A store that cannot be written raises an OSError before `compute` is called.
        """
        folder = self._folder(stage) / stage.key(args)
        require_writable(folder.parent, "--out" if self._root else "TRTCMP_CACHE")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as scratch:
            (partial := Path(scratch, folder.name)).mkdir()
            result = compute(partial)
            (partial / _RECEIPT).write_bytes(
                stage.receipt.dump_json((result, _hashes(stage, partial, result)))
            )
            size_bytes = _size_bytes(partial)
            while not _move_if_free(partial, folder):
                if entry := self.find(stage, args):
                    return entry
                with suppress(FileNotFoundError):  # another process has removed it first
                    folder.rename(Path(tempfile.mkdtemp(dir=scratch), "stale"))
        self._made.add(folder)
        self._evict(stage, folder, size_bytes)
        return Entry(result, folder)

    def remove_others(self, stage: Stage[In, Out], keep: Collection[Path]) -> None:
        """Remove all of a stage's entries but those in the folders `keep`."""
        for folder in set(self._folder(stage).glob("*")).difference(keep):
            shutil.rmtree(folder)

    def _folder(self, stage: Stage[In, Out]) -> Path:
        return (self._root or cache_dir()) / stage.name

    def _evict(self, stage: Stage[In, Out], added: Path, added_bytes: int) -> None:
        """Remove the least recently used entries beyond the limit, but never the one that was just added.

        A tenth of the limit is freed at a time, so that the folder is seldom measured. A half-written entry
        is another process's work in progress, until it has gone a day without a change.
        """
        self._room_bytes[stage.name] = self._room_bytes.get(stage.name, 0) - added_bytes
        if self._room_bytes[stage.name] >= 0 or stage.max_bytes == math.inf:
            return
        self._room_bytes[stage.name] = stage.max_bytes / 10
        entries = []
        for folder in self._folder(stage).glob("*"):
            with suppress(OSError):  # another process is evicting too
                if not folder.name.startswith(PARTIAL):
                    entries.append((folder.stat().st_mtime, _size_bytes(folder), folder))
                elif all(time.time() - path.stat().st_mtime > DAY_S for path in (folder, *folder.rglob("*"))):
                    shutil.rmtree(folder)
        total_bytes = 0
        for used_at, size_bytes, folder in sorted(entries, reverse=True):
            total_bytes += size_bytes
            in_use = folder == added or time.time() - used_at < stage.in_use_s
            if total_bytes > 0.9 * stage.max_bytes and not in_use:
                shutil.rmtree(folder, ignore_errors=True)


def _move_if_free(source: Path, target: Path) -> bool:
    """Rename a folder, or return False if something is in its place. Any other failure is raised."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY) or target.is_file():
            return False
        raise
    return True


def _hashes(stage: Stage[In, Out], folder: Path, result: Out) -> dict[str, str]:
    """Hash each file, and the result with its key, so that an edited or misplaced receipt is noticed."""
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / _RECEIPT)
    hashes = {path.relative_to(folder).as_posix(): sha256(path) for path in files}
    return hashes | {_RECEIPT: digest(folder.name, stage.receipt.dump_json((result, {})).decode())}


def _size_bytes(folder: Path) -> int:
    """Measure a folder as the disk holds it, in whole blocks."""
    sizes = (path.stat().st_size for path in (folder, *folder.rglob("*")))
    return sum(math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES for size in sizes)
