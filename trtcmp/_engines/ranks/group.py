"""The ranks that torchrun started, and what they send each other: by NCCL between GPUs, or else by gloo."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trtcmp._engines import cuda
from trtcmp._engines.engine import Tensors
from trtcmp._engines.ranks.watch import Watch
from trtcmp._graph.collectives import ALL_GATHER

_FOREVER = timedelta(days=3650)  # a server's ranks idle between requests, and the watch keeps the time
_CAPSULE_NAME = b"ncclComm_t"  # a capsule keeps the pointer, and no copy
_joins = count()


class Team:
    """The ranks that share one sample's tokens."""

    def __init__(self, group: Any, watch: Watch) -> None:
        self._group, self._watch = group, watch
        self.place = dist.get_rank(group)

    def collective(self, operation: str, given: torch.Tensor) -> torch.Tensor:
        copies = self._group.size() if operation == ALL_GATHER else 1
        result = given.new_empty((copies * len(given), *given.shape[1:]))
        with self._watch.waiting():
            if operation == ALL_GATHER:
                dist.all_gather(list(result.chunk(copies)), given.contiguous(), self._group)
            else:
                dist.all_to_all_single(result, given.contiguous(), group=self._group)
        return result

    def exchange(self, operation: str, given: np.ndarray) -> np.ndarray:
        return self.collective(operation, torch.from_numpy(given)).numpy()

    def communicator(self) -> Any:
        """PyTorch's own for this team, as TensorRT takes it. It exists once a collective has run."""
        self.collective(ALL_GATHER, torch.zeros(1, device=cuda.device()))
        cuda.synchronize()
        capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        address = self._group._get_backend(cuda.device())._comm_ptr()
        return capsule(("PyCapsule_New", ctypes.pythonapi))(address, _CAPSULE_NAME, None)


class Group:
    """Every rank must make the same calls of `team` and `connect`, in the same order."""

    def __init__(self, rank: int, size: int, watch: Watch, closing: ExitStack) -> None:
        self.rank, self.size, self.watch, self._closing = rank, size, watch, closing
        self._orders = self._data = self._new(range(size), "gloo")
        self._backend, self._device = "gloo", torch.device("cpu")
        self._teams: dict[int, Team | None] = {}

    def connect(self, *, on_gpu: bool) -> None:
        if on_gpu and self._backend != "nccl":
            self._backend, self._device, self._teams = "nccl", cuda.device(), {}
            self._data = self._new(range(self.size), self._backend)

    def team(self, size: int) -> Team | None:
        """This rank's, where each `size` neighbours form one."""
        if size not in self._teams:
            starts = range(0, self.size - size + 1, size)
            groups = [self._new(range(start, start + size), self._backend) for start in starts]
            own = self.rank // size
            self._teams[size] = Team(groups[own], self.watch) if own < len(groups) else None
        return self._teams[size]

    def everyones(self, own: Any) -> list[Any]:
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, own, self._orders)
        return gathered

    def send(self, rank: int, message: Any, tensors: Tensors | None = None) -> int:
        """Returns the bytes of the tensors."""
        moved = {
            name: tensor.detach().to(self._device).contiguous() for name, tensor in (tensors or {}).items()
        }
        kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in moved.items()}
        dist.send_object_list([(message, kinds)], rank, self._orders)
        for tensor in moved.values():
            dist.send(_bytes(tensor), rank, self._data)
        return sum(tensor.nbytes for tensor in moved.values())

    def receive(self, rank: int) -> tuple[Any, Mapping[str, torch.Tensor]]:
        box: list[Any] = [None]
        dist.recv_object_list(box, rank, self._orders)
        message, kinds = box[0]
        tensors = {
            n: torch.empty(shape, dtype=dtype, device=self._device) for n, (shape, dtype) in kinds.items()
        }
        for tensor in tensors.values():
            dist.recv(_bytes(tensor), rank, self._data)
        return message, tensors

    def _new(self, ranks: Sequence[int], backend: str) -> Any:
        group = dist.new_group(list(ranks), _FOREVER, backend)
        if self.rank in ranks:
            self._closing.callback(dist.destroy_process_group, group)
        return group


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Neither backend takes every type. A contiguous tensor of one value may have any stride."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@contextmanager
def joined() -> Iterator[Group]:
    """A default process group that the caller's program has made is left as it is."""
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, rank, size = next(dist.rendezvous("env://"))
    prefix = f"trtcmp/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_joins)}"
    watch = Watch(dist.PrefixStore(f"{prefix}/watch", store.clone()), rank, size)
    with ExitStack() as stack, watch.running():
        with watch.together():
            if not dist.is_initialized():
                own = dist.PrefixStore(prefix, store)
                dist.init_process_group("gloo", timeout=_FOREVER, store=own, rank=rank, world_size=size)
                stack.callback(dist.destroy_process_group)
            group = Group(rank, size, watch, stack)
        yield group
