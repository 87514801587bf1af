"""The stand-in's CUDA graph: it records the device's operations and replays them with Python frozen."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_DATA_DEPENDENT = ("nonzero", "masked_select", "unique", "_unique")


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_fake_gpu", False)


@contextmanager
def plain_torch():
    """The stand-in's own work, to which its rules do not apply."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def as_tensor(storage, dtype=torch.uint8, *layout):
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


def alive(reference):
    if (storage := reference()) is None:
        raise AssertionError("use after free: a buffer was freed or reallocated while its address was in use")
    return storage


class Address:
    """What a graph keeps of a tensor: where it was. That keeps nothing alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self._start = tensor.untyped_storage().data_ptr()
        self._layout = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def read(self):
        storage = alive(self.storage)
        if storage.data_ptr() != self._start:
            raise AssertionError("use after free: a buffer was reallocated by resizing")
        return as_tensor(storage, *self._layout)


class FakeGraph(TorchDispatchMode):
    """Has the methods of torch.cuda.CUDAGraph."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self._steps = []  # (function, weak storages that it touches, cost in ms)
        self._pool = []  # storages made under capture, which the graph owns
        self._before = {}  # id -> (storage, its bytes), for those that were written under capture
        self._failed = False
        self._ready = False

    def fail(self, what):
        self._failed = True
        raise RuntimeError(f"CUDA error: {what} is not permitted when a stream is capturing")

    def add(self, step, storages, cost_ms=0.001):
        self._steps.append((step, storages, cost_ms))

    def capture_begin(self, capture_error_mode="global"):
        gpu = self._gpu
        gpu.forbid_in_capture("another capture")
        if gpu.current is gpu.streams[0]:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.stream, gpu.recording = gpu.current, self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self._gpu.recording = None
        # The operations ran, to give their results shapes. A real capture computes nothing, so undo them.
        with plain_torch():
            for storage, saved in self._before.values():
                as_tensor(storage).copy_(saved)
            for storage in self._pool:
                as_tensor(storage).fill_(0xFF)  # NaN in every floating type
        self._before.clear()
        if self._failed:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        if self._gpu.current is not self.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._ready = True
        self._gpu.captures += 1

    def replay(self):
        self._gpu.forbid_in_capture("a replay")
        if not self._ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._gpu.replays += 1
        with plain_torch():
            for step, storages, cost_ms in self._steps:
                self._gpu.launch([alive(storage) for storage in storages], cost_ms=cost_ms)
                step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self._gpu.launching:  # the host's work happens now, and never again
            return func(*args, **kwargs)
        with plain_torch():
            return self._record(func, args, kwargs)

    def _record(self, func, args, kwargs):
        name = func.overloadpacket.__name__
        input_tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_host = [tensor for tensor in input_tensors if not on_device(tensor)]
        if any(tensor.ndim for tensor in on_host):
            self.fail(f"a host-to-device copy ({name})")
        if input_tensors and len(on_host) == len(input_tensors) and "device" not in kwargs:
            return func(*args, **kwargs)  # on numbers, which the kernel then takes as arguments
        by_mask = name == "index" and any(tensor.dtype == torch.bool for tensor in input_tensors[1:])
        if name.startswith(_DATA_DEPENDENT) or by_mask:
            self.fail(f"a host read ({name})")
        if kwargs.get("generator") is not None:
            self.fail("drawing from a CPU generator")
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        values = (
            dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        )
        written = [one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write]
        for tensor in tree_leaves([values[name] for name in written]):
            if not on_device(tensor):
                self.fail(f"a host read ({name})")
            if id(storage := tensor.untyped_storage()) not in self._before:
                self._before[id(storage)] = (storage, as_tensor(storage).clone())

        def freeze(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return Address(leaf) if on_device(leaf) else leaf.clone()

        frozen = tree_map(freeze, (args, kwargs))
        result = func(*args, **kwargs)
        results = tree_leaves(result)
        if any(isinstance(one, int | float | complex) for one in results):
            self.fail(f"a host read ({name})")
        old = {id(tensor.untyped_storage()) for tensor in input_tensors}
        made = {}
        for index, tensor in enumerate(results):
            if isinstance(tensor, torch.Tensor) and id(tensor.untyped_storage()) not in old:
                self._gpu.place(tensor)
                self._pool.append(tensor.untyped_storage())
                made[index] = Address(tensor)

        def step():
            args, kwargs = tree_map(lambda leaf: leaf.read() if isinstance(leaf, Address) else leaf, frozen)
            computed = tree_leaves(func(*args, **kwargs))
            for index, address in made.items():
                address.read().copy_(computed[index])

        if made or written:  # otherwise a view, which is no work
            touched = [leaf for leaf in (*tree_leaves(frozen), *made.values()) if isinstance(leaf, Address)]
            self.add(step, [address.storage for address in touched])
        return result
