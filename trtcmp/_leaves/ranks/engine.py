"""A denoiser's engine that is open on several ranks: rank 0's handle on it, and the others' part.

With N ranks to a sample's tokens, ranks 0 to N-1 are one team. With guidance split too, the next N are
the other. Each team's first rank has its answer.
"""

import resource
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import RANK, Component
from trtcmp._core.device import cuda
from trtcmp._core.metrics.schema import RankMemory, Ranks
from trtcmp._core.pipelines.calls import noisy_input
from trtcmp._leaves.ranks.process_group import ProcessGroup
from trtcmp._runtime.backends import TENSORRT, open_engine
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.runner import Runner
from trtcmp._util.errors import TrtcmpError

_OPEN, _RUN, _WEIGHTS, _CLOSE, END = "open", "run", "weights", "close", "end"
_COMPARED = 64
_keys = count()


@dataclass(frozen=True)
class Opening:
    bundle: int  # its place among the command's bundles, whose folders may differ from rank to rank
    component: Component
    runtime: str
    leave_bytes: int | None
    teams: int

    @property
    def ranks(self) -> int:
        return self.teams * self.component.ranks


@dataclass(frozen=True)
class Memory:
    engine_bytes: int | None
    peak_device_bytes: int | None
    peak_host_bytes: int  # of the process, since it started


class _Member:
    """One rank's own engine."""

    def __init__(self, group: ProcessGroup, bundle: Bundle, asked: Opening) -> None:
        self._watch, self._on_gpu = group.watch, asked.runtime == TENSORRT
        self._team = group.team(asked.component.ranks) if asked.component.split else None
        with ExitStack() as stack:
            self._peak = stack.enter_context(cuda.peak_memory()) if self._on_gpu else cuda.PeakMemory()
            self.engine = open_engine(bundle, asked.component, asked.runtime, asked.leave_bytes, self._team)
            self._closing = stack.pop_all()

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        if self._team is None:
            return self.engine.run(inputs)
        # A plan's collectives wait on the GPU, where only the host's own wait can be timed.
        with self._watch.together(), self._watch.waiting() if self._on_gpu else nullcontext():
            outputs = self.engine.run({**inputs, RANK: torch.tensor([self._team.place])})
            if self._on_gpu:
                cuda.synchronize()
        return outputs

    def close(self) -> Memory:
        self.engine.close()
        self._closing.close()
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Memory(self.engine.memory_bytes, self._peak.peak_bytes, peak_kib * 1024)


def _prepare(group: ProcessGroup, asked: Opening) -> None:
    """Also on the ranks that this engine leaves idle."""
    group.connect(on_gpu=asked.runtime == TENSORRT)
    if asked.component.split:
        group.team(asked.component.ranks)


class SharedEngine:
    """An `Engine` on rank 0. `run` uses its own team, while `start` and `finish` use the other."""

    uncapturable: str | None = "it runs on several ranks"

    def __init__(self, group: ProcessGroup, bundle: Bundle, asked: Opening) -> None:
        self._group, self._asked, self._key = group, asked, next(_keys)
        self._size = asked.component.ranks
        with group.watch.together():
            for rank in range(1, group.size):
                group.send(rank, (_OPEN, self._key, asked))
            _prepare(group, asked)
            self._own = _Member(group, bundle, asked)
            for rank in range(1, asked.ranks):
                group.receive(rank)
        own = self._own.engine
        self.signature, self.device, self.weights = own.signature, own.device, own.weights
        self.memory_bytes, self.streamed_bytes = own.memory_bytes, own.streamed_bytes
        self.memory: list[Memory] = []  # of each rank, once it is closed
        self.exchanged_bytes: int | None = 0  # between all ranks so far; None if a call's are not known
        self.steps = 0  # at which it has been called
        self._versions, self._latents = self._weight_versions(), torch.empty(0)

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        self._call(range(1, self._size), inputs)
        return self._own.run(inputs)

    enqueue = run

    def start(self, inputs: Tensors) -> None:
        self._call(range(self._size, 2 * self._size), inputs)

    def finish(self) -> dict[str, torch.Tensor]:
        with self._messaging():
            refusal, outputs = self._group.receive(self._size)
            if cuda.on_gpu(self.device):  # or the wait would come later, where it is not timed
                cuda.synchronize()
        if refusal:
            raise refusal
        self._count(sum(tensor.nbytes for tensor in outputs.values()))
        return dict(outputs)

    def close(self) -> None:
        others = range(1, self._asked.ranks)
        with self._group.watch.together():
            for rank in others:
                self._group.send(rank, (_CLOSE, self._key, None))
            self.memory = [self._own.close(), *(self._group.receive(rank)[0] for rank in others)]
        self.weights = {}

    def _weight_versions(self) -> dict[str, int]:
        """PyTorch counts the writes to a buffer, which is how a swapped LoRA reaches the other ranks."""
        return {name: buffer._version for name, buffer in self.weights.items()}

    def _call(self, ranks: Sequence[int], inputs: Tensors) -> None:
        specs = self.signature.arguments
        tensors = {spec.name: inputs[spec.name].to(getattr(torch, spec.dtype)) for spec in specs}
        sent, self._versions = self._versions, self._weight_versions()
        changed = {name: self.weights[name] for name in sent if sent[name] != self._versions[name]}
        with self._messaging():
            for rank in range(1, self._asked.ranks) if changed else ():
                for name, buffer in changed.items():  # one at a time, so that they take little memory
                    self._group.send(rank, (_WEIGHTS, self._key, None), {name: buffer})
            self._count(sum(self._group.send(rank, (_RUN, self._key, None), tensors) for rank in ranks))
        noisy = noisy_input(list(tensors))
        # The branches of one step start with the same latents.
        earlier, self._latents = self._latents, tensors[noisy].flatten()[:_COMPARED].cpu().clone()
        self.steps += not torch.equal(earlier.float(), self._latents.float())
        if split := self._asked.component.split:
            built, now = next(spec.shape for spec in specs if spec.name == noisy), tensors[noisy].shape
            self._count(split.exchanged_bytes * now[0] // built[0] if built[1:] == now[1:] else None)

    def _count(self, size: int | None) -> None:
        known = self.exchanged_bytes
        self.exchanged_bytes = None if known is None or size is None else known + size

    @contextmanager
    def _messaging(self) -> Iterator[None]:
        with self._group.watch.together(), self._group.watch.waiting():
            yield


def follow(group: ProcessGroup, bundles: Sequence[Bundle]) -> Any:
    """Do as rank 0 says, and return its last word."""
    members: dict[int, tuple[_Member, Opening]] = {}
    with group.watch.together(), torch.no_grad():
        while True:
            (order, key, detail), tensors = group.receive(0)
            if order == END:
                return detail
            if order == _OPEN:
                _prepare(group, detail)
                if group.rank < detail.ranks:
                    members[key] = _Member(group, bundles[detail.bundle], detail), detail
                    group.send(0, None)
            elif order == _CLOSE:
                group.send(0, members.pop(key)[0].close())
            elif order == _WEIGHTS:
                for name, tensor in tensors.items():
                    members[key][0].engine.weights[name].copy_(tensor)
            else:
                _answer(group, *members[key], tensors)


def _answer(group: ProcessGroup, member: _Member, asked: Opening, inputs: Tensors) -> None:
    """An engine that is not split may refuse a call, and serve the next."""
    try:
        refusal, outputs = None, member.run(inputs)
    except TrtcmpError as error:
        refusal, outputs = error, {}
    if group.rank == asked.component.ranks:
        with group.watch.waiting():
            group.send(0, refusal, outputs)


def ranks_of(side: RunConfig, closed: Runner) -> Ranks | None:
    if not (shared := [engine for engine in closed.engines.values() if isinstance(engine, SharedEngine)]):
        return None
    sizes, steps = [engine.exchanged_bytes for engine in shared], sum(engine.steps for engine in shared)
    known = steps and None not in sizes
    memory = [
        RankMemory(
            engine_memory_bytes=sum(each.engine_bytes or 0 for each in own) or None,
            peak_device_bytes=max(each.peak_device_bytes or 0 for each in own) or None,
            peak_host_bytes=max(each.peak_host_bytes for each in own),
        )
        for own in zip(*(engine.memory for engine in shared), strict=True)
    ]
    return Ranks(
        count=side.ranks,
        context_parallel=side.variant.ranks,
        cfg_parallel=side.cfg_parallel,
        exchanged_bytes_per_step=sum(filter(None, sizes)) // steps if known else None,
        exchanged_reason=None if known else "the collectives are counted only at the bundle's own size",
        memory=tuple(memory),
    )
