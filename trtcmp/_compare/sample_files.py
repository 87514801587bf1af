"""A finished sample as bytes: what a worker sends back, the cache keeps and a run's folder takes in."""

import hashlib
import math
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtcmp._core.inputs.media import KEY_FRAMES_SUFFIX, save_output
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest
from trtcmp._util.records import Record
from trtcmp._util.store import GIB, Stage, Store

if TYPE_CHECKING:
    from trtcmp._core.pipelines.generation import Generated

# A sample's files are named by what follows its number: one of these, or a video's "/0000.png".
FILE_ENDINGS = (".png", ".mp4", KEY_FRAMES_SUFFIX)
_FRAME = re.compile(r"/[0-9]{4}\.png")
_LIMIT_VARIABLE, _DEFAULT_LIMIT_GIB = "TRTCMP_REFERENCE_CACHE_GIB", "20"


class Outcome(Record):
    """How a sample turned out, and the endings of its files' names."""

    endings: tuple[str, ...]
    failure: str | None = None
    blanked: bool = False
    loop_reason: str | None = None  # never read or set, but stored records have it, and their seals cover it
    engine_calls: int | None = None


class ChecksummedRecord(Record):
    """An outcome as it is stored. The seal breaks if it, its key or any of its files changes."""

    outcome: Outcome
    seal: str


@dataclass(frozen=True)
class Encoded:
    """A sample's outcome and the contents of its files."""

    outcome: Outcome
    files: Mapping[str, bytes]  # by ending

    def sealed(self, key: str) -> ChecksummedRecord:
        """Return the record to store for this sample under `key`."""
        hashes = {ending: hashlib.sha256(data).hexdigest() for ending, data in self.files.items()}
        return ChecksummedRecord(outcome=self.outcome, seal=digest(key, self.outcome, hashes))

    def write(self, folder: Path) -> Outcome:
        """Write the files as sample.png, sample/0000.png and so on."""
        for ending, data in self.files.items():
            (path := folder / f"sample{ending}").parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        return self.outcome


class ReferenceSamples:
    """The reference's samples, shared by all runs on this machine. A read-only cache only costs time."""

    def __init__(self) -> None:
        self._store = Store()
        self._stage: Stage[str, Outcome] = Stage("references", Outcome, max_bytes=_limit_bytes())

    def read(self, key: str) -> Encoded | None:
        with suppress(OSError):  # another run may have evicted it
            if self._stage.max_bytes and (entry := self._store.find(self._stage, key)):
                endings = filter(is_ending, entry.result.endings)
                return Encoded(
                    entry.result,
                    {ending: (entry.folder / f"sample{ending}").read_bytes() for ending in endings},
                )
        return None

    def write(self, key: str, encoded: Encoded) -> None:
        if self._stage.max_bytes:
            with suppress(OSError):
                self._store.add(self._stage, key, encoded.write)


def _limit_bytes() -> float:
    """Return the size limit of the cache of reference samples. 0 turns the cache off."""
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GIB
    with suppress(ValueError):
        if 0 <= (size := float(text) * GIB) < math.inf:
            return size
    raise InputError(f"{_LIMIT_VARIABLE} is {text!r}, but must be a number of GiB, or 0 for no cache.")


def is_ending(text: str) -> bool:
    """Return whether a sample's file can have this ending. No such ending leads out of the run's folder."""
    return text in FILE_ENDINGS or _FRAME.fullmatch(text) is not None


def encode(generated: "Generated", fps: int | None) -> Encoded:
    """Encode a generated sample as PNG or video files. One with inf or NaN in it gets no files."""
    files = _as_files(generated.frames, fps) if generated.finite else {}
    outcome = Outcome(
        endings=tuple(files),
        failure=generated.failure,
        blanked=generated.blanked,
        engine_calls=generated.engine_calls,
    )
    return Encoded(outcome, files)


def _as_files(frames: np.ndarray, fps: int | None) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="trtcmp-") as folder:
        stem = Path(folder, "sample")
        save_output(frames, stem, fps)
        paths = sorted(path for path in stem.parent.rglob("*") if path.is_file())
        return {path.as_posix().removeprefix(stem.as_posix()): path.read_bytes() for path in paths}
