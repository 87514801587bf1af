"""A finished sample as bytes: what a worker sends back, the cache keeps and a run's folder takes in."""

import hashlib
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtcmp._core.inputs.media import KEY_FRAMES_SUFFIX, save_output
from trtcmp._util.files import digest
from trtcmp._util.records import Record

if TYPE_CHECKING:
    from trtcmp._core.pipelines.generation import Generated

# A sample's files are named by what follows its number: one of these, or a video's "/0000.png".
FILE_ENDINGS = (".png", ".mp4", KEY_FRAMES_SUFFIX)
_FRAME = re.compile(r"/[0-9]{4}\.png")


class Outcome(Record):
    endings: tuple[str, ...]
    failure: str | None = None
    blanked: bool = False
    loop_reason: str | None = None  # why its loop was not fused
    engine_calls: int | None = None


class ChecksummedRecord(Record):
    """An outcome as it is stored. The seal breaks if it, its key or any of its files changes."""

    outcome: Outcome
    seal: str


@dataclass(frozen=True)
class Encoded:
    outcome: Outcome
    files: Mapping[str, bytes]  # by ending

    def sealed(self, key: str) -> ChecksummedRecord:
        hashes = {ending: hashlib.sha256(data).hexdigest() for ending, data in self.files.items()}
        return ChecksummedRecord(outcome=self.outcome, seal=digest(key, self.outcome, hashes))


def is_ending(text: str) -> bool:
    return text in FILE_ENDINGS or _FRAME.fullmatch(text) is not None


def encode(generated: "Generated", fps: int | None, loop_reason: str | None = None) -> Encoded:
    files = _as_files(generated.frames, fps) if generated.finite else {}
    outcome = Outcome(
        endings=tuple(files),
        failure=generated.failure,
        blanked=generated.blanked,
        loop_reason=loop_reason,
        engine_calls=generated.engine_calls,
    )
    return Encoded(outcome, files)


def _as_files(frames: np.ndarray, fps: int | None) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="trtcmp-") as folder:
        stem = Path(folder, "sample")
        save_output(frames, stem, fps)
        paths = sorted(path for path in stem.parent.rglob("*") if path.is_file())
        return {path.as_posix().removeprefix(stem.as_posix()): path.read_bytes() for path in paths}
