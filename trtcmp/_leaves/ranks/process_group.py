"""The processes that torchrun started: their messages, and the watchdog that ends them if one fails.

A rank that waits in a collective cannot be interrupted, so a thread watches, and ends the process. Ranks
tell each other that they are alive, and how long they have waited, through torchrun's store.
"""

import ctypes
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from trtcmp._core.device import cuda
from trtcmp._core.graph.collectives import ALL_GATHER, ALL_REDUCE
from trtcmp._runtime.engine import Tensors
from trtcmp._util import torchrun
from trtcmp._util.console import print_error
from trtcmp._util.errors import StageError

_BEAT_S = 0.5
_ROLL_CALL_S = 4.0  # of silence, once a signal or a broken connection has shown that something is wrong
_VERDICT = "verdict"
_KEPT = "Finished samples are kept, and the same `trtcmp compare` continues from them."

_FOREVER = timedelta(days=3650)  # a server's ranks idle between requests, and the watchdog keeps the time
_CAPSULE_NAME = b"ncclComm_t"  # a capsule keeps the pointer, and no copy
_joins = count()
_Value = TypeVar("_Value")


def _deferred(number: int, frame: object) -> None:
    """Ignore a signal. torchrun sends SIGTERM when a rank dies, and the watchdog first finds out which."""


class Watchdog:
    """Ends this process, with a message that names the cause, once any rank dies, hangs or fails."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size, self._limit_s = store, rank, size, torchrun.timeout_s()
        self._waiting_since: float | None = None
        self._alarm: tuple[float, str | None] | None = None  # when, and the cause if no rank proves lost
        self._signals, self._signalled = socket.socketpair()
        store.set_timeout(timedelta(seconds=self._limit_s))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the watching thread for one block, and send it the signals that would end the process."""
        with ExitStack() as stack:
            stack.enter_context(self._signals)
            if threading.current_thread() is threading.main_thread():
                self._signalled.setblocking(False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._signalled.fileno()))
                for number in (signal.SIGTERM, signal.SIGINT) if self._rank else (signal.SIGTERM,):
                    stack.callback(signal.signal, number, signal.signal(number, _deferred))
            thread = threading.Thread(target=self._watch, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.enter_context(self._signalled)  # closing it ends the thread
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a block in which this rank waits for another, so that a hang can be timed and blamed."""
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Mark a block whose messages the other ranks count on, so that a failure in it ends them all."""
        try:
            yield
        except BaseException as error:
            self._alarm = time.monotonic(), f"Rank {self._rank} failed: {str(error) or type(error).__name__}"
            time.sleep(2 * _ROLL_CALL_S + self._limit_s)  # the thread ends the process long before
            raise

    def _watch(self) -> None:
        try:
            verdict = self._verdict()
        except RuntimeError as error:
            self._end(
                f"Rank {self._rank} lost torchrun's store, which is on rank 0's machine: {error}", self._rank
            )
        if verdict:
            speaker, _, message = verdict.partition(" ")
            self._end(message, int(speaker))

    def _verdict(self) -> str | None:
        """Exchange heartbeats until some rank finds a fault, or return None at a normal end.

        A verdict is the number of the rank that is to print it, a space, and the message.
        """
        keys = [f"beat/{rank}" for rank in range(self._size)]
        for key in keys:
            self._store.compare_set(key, "", "0 0")
        # Some ranks may still be importing, so each gets at least the usual timeout for its first beat.
        first = time.monotonic() + max(torchrun.USUAL_TIMEOUT_S - self._limit_s, 0)
        heard, last = [first] * self._size, [b"0 0"] * self._size
        while not self._store.check([_VERDICT]):
            now, since = time.monotonic(), self._waiting_since
            self._store.set(keys[self._rank], f"{now} {max(now - since, 0) if since else 0}")
            beats = self._store.multi_get(keys)
            heard = [now if new != old else at for new, old, at in zip(beats, last, heard, strict=True)]
            last = beats
            if verdict := self._fault(now, heard, [float(beat.split()[1]) for beat in beats]):
                self._store.compare_set(_VERDICT, "", verdict)
            elif select.select([self._signals], [], [], _BEAT_S)[0]:
                if not (numbers := self._signals.recv(64)):
                    return None
                if signal.SIGTERM in numbers and not self._alarm:  # `serve` finishes its work first
                    ends = self._rank == 0 and signal.getsignal(signal.SIGTERM) is _deferred
                    self._alarm = time.monotonic(), "Stopped by SIGTERM." if ends else None
        return self._store.get(_VERDICT).decode()

    def _fault(self, now: float, heard: list[float], waited_s: list[float]) -> str | None:
        """Reach a verdict from when each rank was last heard and how long it has waited, or return None."""
        ranks, alarm = range(self._size), self._alarm
        limit = f"{self._limit_s:g} s ({torchrun.TIMEOUT_VARIABLE})"
        roll_call_over = alarm and now - alarm[0] > _ROLL_CALL_S + 2 * _BEAT_S
        if roll_call_over and (lost := [r for r in ranks if now - heard[r] > _ROLL_CALL_S or heard[r] > now]):
            return _blame(lost, "died")
        if lost := [rank for rank in ranks if now - heard[rank] > self._limit_s]:
            return _blame(lost, f"gave no sign of life for {limit}")
        if alarm and roll_call_over and alarm[1]:
            return f"0 {alarm[1]}"
        if max(waited_s) > self._limit_s + 2 * _BEAT_S and not alarm:
            if late := [rank for rank in ranks if not waited_s[rank]]:
                return f"0 {_named(late)} hung, and kept the others waiting for {limit}. {_KEPT}"
            return f"0 {_named(list(ranks))} spent {limit} in one call, all waiting. {_KEPT}"
        return None

    def _end(self, message: str, speaker: int) -> NoReturn:
        if speaker == self._rank:
            with suppress(OSError):
                print_error(message)
        time.sleep(2 * _BEAT_S)  # so that the others read the verdict
        os._exit(StageError.exit_status)


def _named(ranks: list[int]) -> str:
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(map(str, ranks))}"


def _blame(lost: list[int], what: str) -> str:
    """Word a verdict on lost ranks, for the lowest surviving rank to print."""
    speaker = min({*range(len(lost) + 1)} - {*lost})
    return f"{speaker} {_named(lost)} {what}, so every rank stops. {_KEPT}"


class Subgroup:
    """The ranks that run one call of a split graph."""

    def __init__(
        self, group: dist.ProcessGroup, watch: Watchdog, partners: Sequence[dist.ProcessGroup] = ()
    ) -> None:
        """If both weights and tokens are split, `partners` are those that this rank shares each with."""
        self._group, self._watch = group, watch
        self._sharing_weights, self._sharing_tokens = partners or (group, group)
        self.place = dist.get_rank(group)

    def collective(self, operation: str, tensor: torch.Tensor) -> torch.Tensor:
        copies = self._sharing_tokens.size() if operation == ALL_GATHER else 1
        result = tensor.new_empty((copies * len(tensor), *tensor.shape[1:]))
        with self._watch.waiting():
            if operation == ALL_REDUCE:
                dist.all_reduce(result.copy_(tensor), group=self._sharing_weights)
            elif operation == ALL_GATHER:
                dist.all_gather(list(result.chunk(copies)), tensor.contiguous(), self._sharing_tokens)
            else:
                dist.all_to_all_single(result, tensor.contiguous(), group=self._sharing_tokens)
        return result

    def exchange(self, operation: str, array: np.ndarray) -> np.ndarray:
        return self.collective(operation, torch.from_numpy(array)).numpy()

    def communicator(self) -> object:
        """Return PyTorch's NCCL communicator as TensorRT takes it. It exists once a collective has run."""
        Subgroup(self._group, self._watch).collective(ALL_GATHER, torch.zeros(1, device=cuda.device()))
        cuda.synchronize()
        capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        backend: Any = self._group._get_backend(cuda.device())  # only NCCL's has the pointer
        return capsule(("PyCapsule_New", ctypes.pythonapi))(backend._comm_ptr(), _CAPSULE_NAME, None)


class ProcessGroup:
    """Messages between ranks. All must make the same calls of `team` and `connect`, in the same order."""

    def __init__(self, rank: int, size: int, watch: Watchdog, closing: ExitStack) -> None:
        self.rank, self.size, self.watch, self._closing = rank, size, watch, closing
        self._messages = self._data = self._new(range(size), "gloo")
        self._backend, self._device = "gloo", torch.device("cpu")
        self._teams: dict[tuple[int, int], Subgroup | None] = {}

    def connect(self, *, on_gpu: bool) -> None:
        """Send tensors over NCCL from now on, if they are on GPUs. Messages always go over gloo."""
        if on_gpu and self._backend != "nccl":
            self._backend, self._device, self._teams = "nccl", cuda.device(), {}
            self._data = self._new(range(self.size), self._backend)

    def team(self, size: int, tensor_ranks: int = 1) -> Subgroup | None:
        """Divide the ranks into teams of `size` neighbours, and return this rank's, if it has one."""

        def own(sets: Sequence[range]) -> dist.ProcessGroup:
            groups = [(ranks, self._new(ranks, self._backend)) for ranks in sets]
            return next((group for ranks, group in groups if self.rank in ranks), groups[0][1])

        if (key := (size, tensor_ranks)) not in self._teams:
            teams = [range(start, start + size) for start in range(0, self.size - size + 1, size)]
            group, partners = own(teams), []
            if 1 < tensor_ranks < size:
                partners = [
                    own([team[i : i + tensor_ranks] for team in teams for i in range(0, size, tensor_ranks)]),
                    own([team[i::tensor_ranks] for team in teams for i in range(tensor_ranks)]),
                ]
            self._teams[key] = Subgroup(group, self.watch, partners) if self.rank < teams[-1].stop else None
        return self._teams[key]

    def everyones(self, value: _Value) -> list[_Value]:
        """Gather a value from every rank."""
        gathered = [value] * self.size
        dist.all_gather_object(gathered, value, self._messages)
        return gathered

    def send(self, rank: int, message: object, tensors: Tensors | None = None) -> int:
        """Send a picklable message and any tensors, and return the size of the tensors in bytes."""
        moved = {
            name: tensor.detach().to(self._device).contiguous() for name, tensor in (tensors or {}).items()
        }
        kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in moved.items()}
        dist.send_object_list([(message, kinds)], rank, self._messages)
        for tensor in moved.values():
            dist.send(_bytes(tensor), rank, self._data)
        return sum(tensor.nbytes for tensor in moved.values())

    def receive(self, rank: int) -> tuple[Any, Tensors]:
        box: list[Any] = [None]
        dist.recv_object_list(box, rank, self._messages)
        message, kinds = box[0]
        tensors = {
            n: torch.empty(shape, dtype=dtype, device=self._device) for n, (shape, dtype) in kinds.items()
        }
        for tensor in tensors.values():
            dist.recv(_bytes(tensor), rank, self._data)
        return message, tensors

    def _new(self, ranks: Sequence[int], backend: str) -> dist.ProcessGroup:
        group = dist.new_group(list(ranks), _FOREVER, backend)
        if self.rank in ranks:
            self._closing.callback(dist.destroy_process_group, group)
        return group


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as bytes, since neither backend takes every dtype.

    The stride is set by hand, because a contiguous tensor of one value may have any.
    """
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@contextmanager
def joined() -> Iterator[ProcessGroup]:
    """Join the other ranks. A default process group that the caller's program has made is left as it is."""
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, rank, size = next(dist.rendezvous("env://"))
    prefix = f"trtcmp/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_joins)}"
    watch = Watchdog(dist.PrefixStore(f"{prefix}/watch", store.clone()), rank, size)
    with ExitStack() as stack, watch.running():
        with watch.together():
            if not dist.is_initialized():
                prefixed = dist.PrefixStore(prefix, store)
                dist.init_process_group("gloo", timeout=_FOREVER, store=prefixed, rank=rank, world_size=size)
                stack.callback(dist.destroy_process_group)
            group = ProcessGroup(rank, size, watch, stack)
        yield group
