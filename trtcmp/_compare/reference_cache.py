"""Reference outputs that all runs on this machine share. The least recently used make room for new ones."""

import io
import math
import os
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from trtcmp._compare.sample_files import ChecksummedRecord, Encoded, is_ending
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic, cache_dir

_LIMIT_VARIABLE = "TRTCMP_REFERENCE_CACHE_GIB"
_DEFAULT_GIB = 20
_BLOCK_BYTES = 4096
_RECORD = "record.json"


def limit_bytes() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_GIB)
    with suppress(ValueError):
        if 0 <= (size := float(text) * 2**30) < math.inf:
            return int(size)
    raise InputError(f"{_LIMIT_VARIABLE} is {text!r}, but must be a number of GiB, or 0 for no cache.")


class ReferenceCache:
    """One archive for each sample. A cache that is damaged, full or read-only only costs time."""

    def __init__(self) -> None:
        self._limit_bytes = limit_bytes()
        self._room_bytes = 0  # that may be written before the folder is measured again

    def read(self, key: str) -> Encoded | None:
        if not self._limit_bytes:
            return None
        try:
            with zipfile.ZipFile(path := _entry(key)) as archive:
                stored = ChecksummedRecord.model_validate_json(archive.read(_RECORD))
                endings = filter(is_ending, stored.outcome.endings)
                encoded = Encoded(
                    stored.outcome, {ending: archive.read(f"sample{ending}") for ending in endings}
                )
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return None
        with suppress(OSError):
            os.utime(path)
        return encoded if encoded.sealed(key) == stored else None

    def write(self, key: str, encoded: Encoded) -> None:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr(_RECORD, encoded.sealed(key).model_dump_json())
            for ending, data in encoded.files.items():
                archive.writestr(f"sample{ending}", data)
        if (size := _on_disk(packed.tell())) > self._limit_bytes:
            return
        with suppress(OSError):
            if size > self._room_bytes:
                # A tenth at a time: seldom enough to cost nothing, and runs side by side overshoot little.
                room = max(size, self._limit_bytes // 10)
                _trim(self._limit_bytes - room)
                self._room_bytes = room
            self._room_bytes -= size
            with atomic(_entry(key)) as partial:
                partial.write_bytes(packed.getbuffer())


def _entry(key: str) -> Path:
    return cache_dir("references") / f"{key}.zip"


def _on_disk(size_bytes: int) -> int:
    return math.ceil(size_bytes / _BLOCK_BYTES) * _BLOCK_BYTES


def _trim(most_bytes: int) -> None:
    """What a killed run left half written ages out like any entry."""
    entries = []
    for entry in os.scandir(cache_dir("references")):
        with suppress(FileNotFoundError):  # another run is trimming too
            entries.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)
