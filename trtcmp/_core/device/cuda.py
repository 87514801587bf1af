"""CUDA streams, graphs, events and memory. The runtime reaches torch.cuda only through this module."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pynvml
import torch
from torch import cuda as torch_cuda

from trtcmp._util.errors import StageError
from trtcmp._util.hardware import nvml_handle

_SAMPLE_EVERY_S = 0.005
_DEVICE = torch.device("cuda", 0)  # the first visible GPU, as in nvml_handle

Result = TypeVar("Result")
Event = torch_cuda.Event
Stream = torch_cuda.Stream


class CaptureError(StageError):
    """Work that runs without an error could not be captured as a CUDA graph."""


class CudaGraph(Generic[Result]):
    """Captured GPU work. Every tensor that it uses and did not allocate must outlive it."""

    result: Result  # what the function returned under capture; holds values only after a replay

    def __init__(self) -> None:
        self._graph = torch_cuda.CUDAGraph()

    def replay(self) -> None:
        """Launch the graph on the current stream, without waiting for it."""
        self._graph.replay()


_capturing: ContextVar[CudaGraph[Any] | None] = ContextVar("capturing", default=None)


def available() -> bool:
    return torch_cuda.is_available()


def device() -> torch.device:
    return _DEVICE


def device_is_current() -> bool:
    """Return whether `device()` is still the thread's current GPU, which streams and TensorRT follow."""
    return torch_cuda.current_device() == 0


def on_gpu(device: torch.device | str) -> bool:
    device = torch.device(device)
    return device.type == "cuda" or device == _DEVICE


def new_stream() -> Stream:
    return torch_cuda.Stream()


@contextmanager
def _ordered_on(stream: Stream) -> Iterator[None]:
    """Run the block on `stream`, after the current stream's earlier work and before its later work."""
    caller = torch_cuda.current_stream()
    stream.wait_stream(caller)
    try:
        with torch_cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


@contextmanager
def non_default_stream(spare: Stream) -> Iterator[int]:
    """Yield the handle of the current stream, or of `spare` in place of the default one.

    On the default stream, TensorRT synchronizes the whole device around every call.
    """
    current = torch_cuda.current_stream()
    if current != torch_cuda.default_stream():
        yield current.cuda_stream
    else:
        with _ordered_on(spare):
            yield spare.cuda_stream


def capturing() -> CudaGraph[Any] | None:
    """Return the graph that `capture` is recording at this moment, if any."""
    return _capturing.get()


def capture(fn: Callable[[], Result], stream: Stream | None = None) -> CudaGraph[Result]:
    """Capture `fn` as a CUDA graph. It is called twice: as a warm-up, then under capture, which runs nothing.

    An error in the warm-up is raised as it is. One under capture becomes a CaptureError, after which
    the GPU is usable. Whatever the warm-up changed in place stays changed. cuBLAS keeps a workspace for
    each stream that it has seen, so a caller that captures often gives the same `stream` each time.
    """
    stream = new_stream() if stream is None else stream
    with _ordered_on(stream):
        fn()
    release()  # the graph allocates from a pool of its own, and nothing can be freed meanwhile
    graph: CudaGraph[Result] = CudaGraph()
    collecting = gc.isenabled()
    gc.disable()  # collecting an old graph or engine frees device memory, which voids a capture
    token = _capturing.set(graph)
    try:
        # torch.cuda.graph is avoided, because it leaves its stream current when a capture fails.
        with torch_cuda.stream(stream):
            graph._graph.capture_begin(capture_error_mode="thread_local")
            try:
                graph.result = fn()
            except BaseException:
                with suppress(RuntimeError):  # it only says that an earlier call failed
                    graph._graph.capture_end()
                raise
            graph._graph.capture_end()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CaptureError(f"CUDA graph capture failed: {reason}") from error
    finally:
        _capturing.reset(token)
        if collecting:
            gc.enable()
    return graph


def mark() -> Event:
    """Record a timing event on the current stream."""
    event = torch_cuda.Event(enable_timing=True)
    event.record()
    return event


def elapsed_ms(start: Event, end: Event) -> float:
    """Wait for the second event, and return the GPU's time between the two."""
    end.synchronize()
    return start.elapsed_time(end)


def synchronize() -> None:
    torch_cuda.synchronize()


def release() -> None:
    """Hand torch's cached memory back to the driver, where TensorRT can have it. Safe without a GPU."""
    if available():
        synchronize()
        torch_cuda.empty_cache()


def free_bytes() -> int:
    """Return the driver's free memory. Call `release` first to count torch's cache as free."""
    return torch_cuda.mem_get_info()[0]


@dataclass
class PeakMemory:
    """The memory in use on the device, by all processes. The values are None if NVML cannot report them."""

    before_bytes: int | None = None
    peak_bytes: int | None = None


@contextmanager
def peak_memory() -> Iterator[PeakMemory]:
    """Sample NVML while the block runs, because torch's counters miss what TensorRT allocates."""
    usage = PeakMemory()
    if (handle := nvml_handle()) is None:
        yield usage
        return
    done = threading.Event()

    def sample() -> None:
        with suppress(pynvml.NVMLError):  # not supported on unified memory, or without rights under MIG
            usage.peak_bytes = max(usage.peak_bytes or 0, pynvml.nvmlDeviceGetMemoryInfo(handle).used)

    def watch() -> None:
        while not done.wait(_SAMPLE_EVERY_S):
            sample()

    sample()
    usage.before_bytes = usage.peak_bytes
    watcher = threading.Thread(target=watch, name="trtcmp-nvml", daemon=True)
    watcher.start()
    try:
        yield usage
    finally:
        done.set()
        watcher.join()
        sample()
