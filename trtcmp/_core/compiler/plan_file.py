"""Hands a plan's file to TensorRT without a second copy of it in the host's memory."""

import mmap
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tensorrt

_READ_BYTES = 256 << 20


def deserialize(
    trt: ModuleType, runtime: "tensorrt.Runtime", path: Path, weight_streaming: bool
) -> "tensorrt.ICudaEngine | None":
    """Return the engine, or None if TensorRT cannot load it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        # Mapped, so that the plan is in the page cache and never on our heap as well. TensorRT copies
        # the weights that it will stream, and asks to read those piece by piece.
        return runtime.deserialize_cuda_engine(_reader(trt, mapped) if weight_streaming else mapped)


def _reader(trt: ModuleType, mapped: mmap.mmap) -> "tensorrt.IStreamReaderV2":
    """Wrap the mapped file in the interface through which TensorRT reads a plan in pieces."""
    origins = {trt.SeekPosition.SET: 0, trt.SeekPosition.CUR: 1, trt.SeekPosition.END: 2}

    class Reader(trt.IStreamReaderV2):  # type: ignore[name-defined]
        def read(self, num_bytes: int, stream: int) -> bytes:
            return mapped.read(min(num_bytes, _READ_BYTES))  # TensorRT asks again for the rest

        def seek(self, offset: int, where: "tensorrt.SeekPosition") -> bool:
            mapped.seek(offset, origins[where])  # type: ignore[arg-type]
            return True

    return Reader()
