"""Atomic writes, hashes, and the folders that trtcmp keeps."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.version import __version__

# File times tick coarsely, so a file this young could change again and keep its times.
_SETTLED_NS = 50_000_000
_WORTH_REMEMBERING_BYTES = 1 << 20  # a smaller file is hashed about as quickly as its note is read
PARTIAL = ".partial-"  # starts the name of a file or folder that is still being written
_NAME_CHARACTERS = 50  # of a file's name are kept in its partial's, which must stay within 255 bytes


class Unwritable(InputError, OSError):
    """A folder cannot be written. It is an OSError too, so code that can do without one catches both."""


def cache_dir(*parts: str, to_write: bool = False) -> Path:
    """Return a folder under $TRTCMP_CACHE, by default ~/.cache/trtcmp, and create it if need be.

    With `to_write`, a read-only folder is refused. Everything in the cache can be rebuilt.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtcmp"
    folder = Path(os.environ.get("TRTCMP_CACHE") or default).expanduser().joinpath(*parts)
    if to_write or not os.path.isdir(folder):  # noqa: PTH112 (which survives any name)
        by_default = os.environ.get("XDG_CACHE_HOME") and not os.environ.get("TRTCMP_CACHE")
        require_writable(folder, "XDG_CACHE_HOME or TRTCMP_CACHE" if by_default else "TRTCMP_CACHE")
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def require_writable(folder: Path, chosen_by: str) -> None:
    """Refuse a folder that cannot be written, by trying it or its nearest existing ancestor.

    `chosen_by` names the option or variable with which the user can choose another.
    """
    try:
        nearest = next(
            ancestor
            for ancestor in (folder, *folder.absolute().parents)
            if ancestor.exists() or ancestor.is_symlink()
        )
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise Unwritable(
            f"Cannot write in {folder}: {error.strerror}. Choose another place with {chosen_by}."
        ) from None


def data_dir(kind: str) -> Path:
    """Locate the shipped `prompts` or `recipes`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "_calibration"
    return (installed if installed.is_dir() else package.parent / "calibration") / kind


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name[-_NAME_CHARACTERS:]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a folder whose contents are at `path` once the block succeeds."""
    if not replace and is_taken(path):
        raise InputError(f"{path} exists and is not an empty folder. Give --out a new or empty one.")
    require_writable(path.parent if replace else path, "--out")
    # An empty folder is filled and not replaced: it may be a mount, or the working directory.
    filling = not replace and path.exists()
    (parent := path if filling else path.parent).mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    if filling and any(path.glob(f"{PARTIAL}*/new")):
        raise InputError(f"Another trtcmp is writing in {path}. Wait for it, or give --out another folder.")
    with (
        tempfile.TemporaryDirectory(prefix=PARTIAL, dir=parent, ignore_cleanup_errors=True) as scratch,
        FileLock(Path(scratch, "lock")),
    ):
        (partial := Path(scratch, "new")).mkdir()
        yield partial
        if filling:
            for item in sorted(partial.iterdir(), key=Path.is_file):  # a manifest or config comes last
                item.rename(path / item.name)
        else:
            if replace and path.exists():
                path.rename(Path(scratch, "old"))
            partial.rename(path)


def _remove_abandoned(parent: Path) -> None:
    """Remove the partial folders that a killed `atomic_folder` has left. A living one holds its lock."""
    for scratch in parent.glob(f"{PARTIAL}*/"):
        with suppress(OSError):  # which includes a Timeout
            if (scratch / "new").exists():  # it is made once the lock is held
                with FileLock(scratch / "lock", timeout=0):
                    shutil.rmtree(scratch)


def is_taken(path: Path) -> bool:
    """Return whether `path` is a file, or a folder with more than a killed command or a mount leaves."""
    if not path.is_dir():
        return path.exists()
    return any(not item.name.startswith((PARTIAL, "lost+found")) for item in path.iterdir())


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


@contextmanager
def locked(path: Path, waiting_for: str) -> Iterator[None]:
    """Hold a lock file. If another process has it, say that it is `waiting_for` and wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for another trtcmp that is {waiting_for}")
        held = lock.acquire()
    with held:
        yield


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, so that no reader sees half of it."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def digest(*parts: object) -> str:
    """Return a short hash of JSON-like values and records, for use as a key."""
    text = json.dumps(to_jsonable_python(parts), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def sha256(path: Path) -> str:
    """Return the file's hash, which is remembered while its size, times and inode stay the same."""
    stat = path.stat()
    if remembered := remembered_sha256(stat):
        return remembered
    settled = abs(time.time_ns() - stat.st_mtime_ns) > _SETTLED_NS
    with path.open("rb") as file:
        value = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        remember_sha256(stat, value)
    return value


def remembered_sha256(stat: os.stat_result) -> str | None:
    with suppress(OSError):
        entry, state = _hash_entry(stat)
        if (remembered := entry.read_text()).startswith(state):
            return remembered.removeprefix(state)
    return None


def remember_sha256(stat: os.stat_result, value: str) -> None:
    if stat.st_size >= _WORTH_REMEMBERING_BYTES:
        with suppress(OSError):  # a read-only cache only costs time
            entry, state = _hash_entry(stat)
            write_text(entry, state + value)


def _hash_entry(stat: os.stat_result) -> tuple[Path, str]:
    """Return the cache file that remembers a file's hash, and the text that must precede the hash."""
    entry = cache_dir("hashes") / f"{stat.st_dev}-{stat.st_ino}"
    return entry, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "


def versions(*packages: str) -> dict[str, str]:
    """Return the installed versions of trtcmp and of these packages."""
    return {"trtcmp": __version__} | {package: metadata.version(package) for package in packages}
