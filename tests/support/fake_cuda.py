"""A strict stand-in for a GPU, placed under `trtcmp._core.device.cuda` so that that module's own code runs.

    with fake_cuda() as gpu:
        x = torch.zeros(4, device=cuda.device())
        graph = cuda.capture(lambda: x + 1)
        graph.replay()
    assert gpu.replays == 1

The device is called "cpu:1". Its tensors are CPU tensors whose storage carries a mark, and they obey
CUDA's rules: they do not mix with host tensors, streams must be ordered, and reading one waits.
Time is a count of launches. It says nothing about a real GPU. A tensor that went through
`count_as` takes as much memory as a larger one would, and so do its copies.
"""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support.fake_driver import Card, fake_driver
from tests.support.fake_graph import FakeGraph, on_device
from trtcmp._core.device import cuda

DEVICE = torch.device("cpu", 1)

_READS = {"item", "tolist", "equal", "allclose", "nonzero", "masked_select", "unique", "is_nonzero"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__contains__"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}  # these take indices on the host
_SHAPE_ONLY = {"expand_as", "view_as", "reshape_as"}
_COPIES = {"to", "cpu", "clone", "empty_like"}


def count_as(tensor, times):
    tensor.untyped_storage().times = times


def _times(tensor):
    return getattr(tensor.untyped_storage(), "times", 1)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Stream:
    def __init__(self, gpu):
        self.cuda_stream = len(gpu.streams)
        self.seen = {self: 0}  # for each stream, how many of its launches come before this one's next
        gpu.streams.append(self)

    def wait_stream(self, other):
        _merge(self.seen, other.seen)


def _merge(seen, other):
    for stream, count in other.items():
        seen[stream] = max(seen.get(stream, 0), count)


class Event:
    def __init__(self, gpu, enable_timing):
        self._gpu, self._timed, self._done = gpu, enable_timing, False

    def record(self):
        self._gpu.forbid_in_capture("a timing event")
        self._time_ms, self._seen = self._gpu.clock_ms, dict(self._gpu.current.seen)

    def synchronize(self):
        self._gpu.wait("waiting for an event", self._seen)
        self._done = True

    def elapsed_time(self, end):
        if not (self._timed and end._timed and end._done):
            raise RuntimeError("Both events must be timed and completed")
        return end._time_ms - self._time_ms


class FakeGpu(TorchFunctionMode):
    def __init__(self, memory_bytes):
        super().__init__()
        self.captures = 0  # that succeeded
        self.replays = 0
        self.synchronizations = 0  # every wait of the host: explicit ones, reads and blocking uploads
        self.uploads = 0
        self.clock_ms = 0.0
        self.copy_ms_per_gib = 0.0  # what moving a tensor between host and device adds to the clock
        self.memory_bytes, self.used_bytes = memory_bytes, 0
        self.peak_bytes = 0
        self.streams = []
        self.current = Stream(self)
        self.recording = None  # the graph under capture
        self.launching = False  # whether the torch function now running is the device's work
        self.addresses = {}  # what data_ptr() returned -> (weak storage, dtype)
        self._host_seen = {}

    def forbid_in_capture(self, what):
        if self.recording:
            self.recording.fail(what)

    def wait(self, what, *seen):
        self.forbid_in_capture(what)
        self.synchronizations += 1
        for one in seen:
            _merge(self._host_seen, one)

    def launch(self, storages, stream=None, cost_ms=0.001):
        """Note work on `storages`, which must be ordered after the last work on each."""
        stream = stream or self.current
        if self.recording:
            if stream is not self.recording.stream:
                self.recording.fail("work on another stream, which the graph would leave out,")
            return
        self.clock_ms += cost_ms
        stream.seen[stream] += 1
        for storage in storages:
            other, count = getattr(storage, "last_use", (stream, 0))
            ordered = max(stream.seen.get(other, 0), self._host_seen.get(other, 0)) >= count
            if other in self.streams and not ordered:
                raise AssertionError(
                    f"race: stream {stream.cuda_stream} never waited for {other.cuda_stream}"
                )
            storage.last_use = (stream, stream.seen[stream])

    def reserve(self, owner, size):
        """Take device memory for as long as `owner` lives."""
        if self.used_bytes + size > self.memory_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        weakref.finalize(owner, lambda: setattr(self, "used_bytes", self.used_bytes - size))

    def place(self, tensor):
        if not on_device(tensor) and not tensor.is_meta:
            storage = tensor.untyped_storage()
            self.reserve(storage, storage.nbytes() * _times(tensor))
            storage.on_fake_gpu = True

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            if func == torch.Tensor.nbytes.__get__:
                return func(*args) * _times(args[0])
            is_device = func == torch.Tensor.device.__get__ and on_device(args[0])
            return DEVICE if is_device else func(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        resident = [tensor for tensor in tensors if on_device(tensor)]
        target = _target(name, args, kwargs)
        if not resident and target != DEVICE:
            return func(*args, **kwargs)
        if name == "data_ptr":
            self.addresses[func(*args)] = (weakref.ref(args[0].untyped_storage()), args[0].dtype)
        if name in ("numpy", "__array__"):
            self.forbid_in_capture("a host read (numpy)")
            raise TypeError("can't convert a device tensor to numpy. Use Tensor.cpu() first.")
        if name in _SHAPE_ONLY:
            return func(*args, **kwargs)

        to_device = target in (None, DEVICE)
        crosses = self._check_transfer(name, args, kwargs, to_device)
        if name in _READS or (crosses and not to_device):
            self.launch([tensor.untyped_storage() for tensor in resident])
            self.wait(f"a host read ({name})", self.current.seen)
        self.launching = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.launching = False
        if crosses and name != "copy_":
            result = result.clone()  # to the CPU, nothing had to move
            self.clock_ms += (
                self.copy_ms_per_gib * result.nbytes * _times(tensors[0] if tensors else result) / 2**30
            )
        if name in _COPIES and _times(args[0]) > 1:
            count_as(result, _times(args[0]))
        if not to_device:
            return result

        input_storages = {id(tensor.untyped_storage()) for tensor in tensors}
        made = [tensor for tensor in _tensors(result) if id(tensor.untyped_storage()) not in input_storages]
        writes = name == "__setitem__" or "out" in kwargs or (bool(tensors) and result is tensors[0])
        writes = writes and name not in ("to", "contiguous", "float", "half", "type_as", "as_tensor")
        if made or writes:
            on_host = [tensor for tensor in tensors if tensor.ndim and not on_device(tensor)]
            excused = target is not None or (name in _INDEXING and on_device(args[0]))
            if on_host and not excused:
                raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
            for tensor in made:
                self.place(tensor)
            self.launch([tensor.untyped_storage() for tensor in (*resident, *made)])
        return result

    def _check_transfer(self, name, args, kwargs, to_device):
        """Whether the call moves data between host and device."""
        if name in _FROM_DATA:
            position = 1 if name == "new_tensor" else 0
            source = args[position] if len(args) > position else kwargs.get("data")
        elif name in ("to", "cpu", "type_as", "copy_"):
            source = args[1 if name == "copy_" else 0]
        else:
            return False
        if to_device == (isinstance(source, torch.Tensor) and on_device(source)):
            return False
        if to_device:
            self.forbid_in_capture(f"a host-to-device copy ({name})")
            self.uploads += 1
            if not kwargs.get("non_blocking"):
                self.wait("an upload", self.current.seen)
        return True

    def as_torch_cuda(self):
        """Every part of torch.cuda that trtcmp may use."""

        @contextmanager
        def stream(chosen):
            previous, self.current = self.current, chosen
            try:
                yield
            finally:
                self.current = previous

        return SimpleNamespace(
            is_available=lambda: True,
            current_device=lambda: 0,
            Stream=lambda: Stream(self),
            Event=lambda enable_timing=False: Event(self, enable_timing),
            CUDAGraph=lambda: FakeGraph(self),
            stream=stream,
            current_stream=lambda: self.current,
            default_stream=lambda: self.streams[0],
            synchronize=lambda: self.wait("a synchronization", *(one.seen for one in self.streams)),
            empty_cache=lambda: self.forbid_in_capture("freeing memory"),
            mem_get_info=lambda: (self.memory_bytes - self.used_bytes, self.memory_bytes),
        )


def _target(name, args, kwargs):
    """The device that a call asks for, if it names one."""
    asked = [kwargs.get("device")]
    if name == "cpu":
        asked = ["cpu"]
    elif name in ("to", "type_as"):
        asked += args[1:2]
    elif name == "copy_":
        asked = args[:1]
    for one in asked:
        if isinstance(one, torch.Tensor):
            return DEVICE if on_device(one) else one.device
        if isinstance(one, str | torch.device):
            return torch.device(one)
    return None


@contextmanager
def fake_cuda(*, name="Stand-in GPU", capability=(8, 9), memory_bytes=24 << 30):
    """Within the block, and in this thread, trtcmp finds a GPU through the driver and through torch."""
    gpu = FakeGpu(memory_bytes)
    with (
        mock.patch.multiple(cuda, torch_cuda=gpu.as_torch_cuda(), _DEVICE=DEVICE),
        fake_driver(Card(name, capability, memory_bytes, used_bytes=lambda: gpu.used_bytes)),
        gpu,
    ):
        yield gpu
