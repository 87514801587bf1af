"""An engine that is open on several ranks: rank 0's handle on it, and the other ranks' work.

When N ranks share a sample's tokens or weights, ranks 0 to N-1 are one team. If guidance is split too, the
next N are a second team. The first rank of each team holds that team's outputs. For a tiled decoder, each
rank is a team of its own.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from os.path import relpath
from typing import Any, Self

import torch

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import MAIN_DENOISERS, Component
from trtcmp._bundle.signature import RANK, noisy_input
from trtcmp._core.device import cuda
from trtcmp._core.metrics.schema import RankMemory, Ranks
from trtcmp._leaves.ranks.process_group import ProcessGroup, Subgroup
from trtcmp._leaves.ranks.tiles import Tile, cut_into_tiles, decode_tile, join_tiles
from trtcmp._leaves.tensor_parallel.weights import share_of
from trtcmp._runtime.backends import TENSORRT, open_engine
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Engines, Tensors
from trtcmp._runtime.engine_weights import stored_weights
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step
from trtcmp._util.errors import TrtcmpError

# Rank 0's messages are (one of these commands, the engine's key, a detail).
_OPEN, _RUN, _WEIGHTS, _TILE, _CLOSE, END = "open", "run", "weights", "tile", "close", "end"
_keys = count()


@dataclass(frozen=True)
class OpenRequest:
    """What each rank needs to open its engine."""

    bundle: int  # its index among the command's bundles, whose folders may differ from rank to rank
    component: Component
    runtime: str
    leave_bytes: int | None
    teams: int
    preview: Bundle | None = None  # rank 0's view of the bundle, if it has files that await a commit

    def bundle_among(self, bundles: Sequence[Bundle]) -> Bundle:
        """Return the bundle to open, in the folder that this rank has it in."""
        local = bundles[self.bundle]
        if self.preview is None:
            return local
        staged = {
            name: local.root / relpath(path, self.preview.root) for name, path in self.preview.staged.items()
        }
        return replace(self.preview, root=local.root, staged=staged)

    @property
    def ranks(self) -> int:
        return self.teams * self.component.ranks


class _Member:
    """The engine of one rank."""

    def __init__(self, group: ProcessGroup, bundle: Bundle, request: OpenRequest) -> None:
        self.component, self._watch, self._on_gpu = (
            request.component,
            group.watch,
            request.runtime == TENSORRT,
        )
        self._team = _team_for(group, self.component)
        own = self.component.on_rank(self._team.place if self._team else 0)
        with ExitStack() as stack:
            self._peak = stack.enter_context(cuda.peak_memory()) if self._on_gpu else cuda.PeakMemory()
            self.engines = {
                graph.onnx: open_engine(bundle, graph, request.runtime, request.leave_bytes, self._team)
                for graph in own.graphs_of_one_rank
            }
            self.engine = self.engines[own.onnx]
            self._closing = stack.pop_all()

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        if self._team is None:
            return self.engine.run(inputs)
        # A plan's collectives wait on the GPU, where only the host's own wait can be timed.
        with self._watch.together(), self._watch.waiting() if self._on_gpu else nullcontext():
            given = {**inputs, RANK: torch.tensor([self._team.place // self.component.tensor_ranks])}
            outputs = self.engine.run({spec.name: given[spec.name] for spec in self.engine.signature.inputs})
            if self._on_gpu:
                cuda.synchronize()
        return outputs

    def close(self) -> RankMemory:
        """Close the engine, and return its memory use. The host's peak is that of the whole process."""
        import resource  # Windows has none, and there `load` must still import this module

        for engine in self.engines.values():
            engine.close()
        self._closing.close()
        return RankMemory(
            engine_memory_bytes=sum(engine.memory_bytes or 0 for engine in self.engines.values()) or None,
            peak_device_bytes=self._peak.peak_bytes,
            peak_host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        )


def _connect(group: ProcessGroup, request: OpenRequest) -> None:
    """Create the groups that an engine needs. Every rank must, even one that the engine leaves idle."""
    group.connect(on_gpu=request.runtime == TENSORRT)
    _team_for(group, request.component)


def _team_for(group: ProcessGroup, component: Component) -> Subgroup | None:
    return group.team(component.ranks, component.tensor_ranks) if component.split else None


class SharedEngine:
    """An `Engine` on rank 0. `run` uses rank 0's team, while `start` and `finish` use the second team."""

    uncapturable: str | None = "it runs on several ranks"

    def __init__(self, group: ProcessGroup, bundle: Bundle, request: OpenRequest) -> None:
        self._group, self._request, self._key = group, request, next(_keys)
        self._team_size = request.component.ranks
        with group.watch.together():
            for rank in range(1, group.size):
                group.send(rank, (_OPEN, self._key, request))
            _connect(group, request)
            self._member = _Member(group, bundle, request)
            for rank in range(1, request.ranks):
                group.receive(rank)
        local = self._member.engine
        self.signature, self.device, self.weights = local.signature, local.device, local.weights
        self.memory_bytes, self.streamed_bytes = local.memory_bytes, local.streamed_bytes
        self.memory: list[RankMemory] = []  # of each rank, once it is closed
        self.exchanged_bytes: int | None = 0  # between all ranks so far; None if a call's are not known
        if self.weights and request.component.whole:  # a LoRA is merged on the host, and then cut up
            stored = stored_weights(bundle, request.component.whole)
            with torch.inference_mode(False):
                self.weights = {name: stored[name] for name in self.weights}
            self._all_weights: Tensors = ChainMap(self.weights, stored)  # type: ignore[arg-type]
        self._versions = self._weight_versions()

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        self._send_call(range(1, self._team_size), inputs)
        return self._member.run(inputs)

    enqueue = run

    def start(self, inputs: Tensors) -> None:
        self._send_call(range(self._team_size, 2 * self._team_size), inputs)

    def finish(self) -> Tensors:
        with self._messaging():
            refusal, outputs = self._group.receive(self._team_size)
            if cuda.on_gpu(self.device):  # or the wait would come later, where it is not timed
                cuda.synchronize()
        if refusal:
            raise refusal
        self._count(sum(tensor.nbytes for tensor in outputs.values()))
        return outputs

    def close(self) -> None:
        others = range(1, self._request.ranks)
        with self._group.watch.together():
            for rank in others:
                self._group.send(rank, (_CLOSE, self._key, None))
            self.memory = [self._member.close(), *(self._group.receive(rank)[0] for rank in others)]
        self.weights = self._all_weights = {}

    def _weight_versions(self) -> dict[str, int]:
        """Read PyTorch's count of the writes to each buffer, which shows that a LoRA has been swapped."""
        return {name: buffer._version for name, buffer in self.weights.items()}

    def _send_call(self, ranks: Sequence[int], inputs: Tensors) -> None:
        """Send the weights that have changed to every rank, and then the inputs to `ranks`."""
        specs = self.signature.arguments
        tensors = {spec.name: inputs[spec.name].to(getattr(torch, spec.dtype)) for spec in specs}
        sent, self._versions = self._versions, self._weight_versions()
        changed = [name for name in sent if sent[name] != self._versions[name]]
        with self._messaging():
            for name in changed:  # one at a time, so that they take little memory
                self._send_weight(name)
            self._count(sum(self._group.send(rank, (_RUN, self._key, None), tensors) for rank in ranks))
        if split := self._request.component.split:  # its collectives were counted at the built size
            noisy = noisy_input(list(tensors))
            built, actual = next(spec.shape for spec in specs if spec.name == noisy), tensors[noisy].shape
            self._count(split.exchanged_bytes * actual[0] // built[0] if built[1:] == actual[1:] else None)

    def _send_weight(self, name: str) -> None:
        component = self._request.component
        for rank in range(self._request.ranks):
            weight = self.weights[name]
            if component.whole:
                weight = share_of(name, self._all_weights, component.on_rank(rank % self._team_size).slices)
            if rank:
                self._group.send(rank, (_WEIGHTS, self._key, None), {name: weight})
            elif component.whole:
                self._member.engine.weights[name].copy_(weight)

    def _count(self, size: int | None) -> None:
        total = self.exchanged_bytes
        self.exchanged_bytes = None if total is None or size is None else total + size

    @contextmanager
    def _messaging(self) -> Iterator[None]:
        with self._group.watch.together(), self._group.watch.waiting():
            yield


class SharedDecoder(SharedEngine):
    """An `Engine` for the whole of a VAE's `decode`, which deals its tiles out to the ranks."""

    def __init__(self, group: ProcessGroup, bundle: Bundle, request: OpenRequest, vae: object) -> None:
        super().__init__(group, bundle, request)
        self._vae, self.signature = vae, request.component.call_signature
        self.memory_bytes = sum(engine.memory_bytes or 0 for engine in self._member.engines.values()) or None

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        component, ranks, frames = self._request.component, self._request.ranks, list[Tensors]()
        tiles = cut_into_tiles(self._vae, component, inputs)
        for start in range(0, len(tiles), ranks):
            own, *others = tiles[start : start + ranks]
            with self._messaging():
                for rank, tile in enumerate(others, start=1):
                    self._group.send(rank, (_TILE, self._key, [graph for graph, _ in tile]))
                    for _, tensors in tile:
                        self._group.send(rank, None, tensors)
            with self._group.watch.together():
                frames += decode_tile(component, self._member.engines, own)
            with self._messaging():
                frames += (
                    self._group.receive(rank)[1] for rank, tile in enumerate(others, start=1) for _ in tile
                )
        return join_tiles(self._vae, component, inputs, frames)

    enqueue = run


@dataclass(frozen=True)
class Driver:
    """Rank 0's means of opening engines on the other ranks."""

    group: ProcessGroup
    bundles: Sequence[Bundle]  # of the command

    def open_engine(
        self, run_config: RunConfig, name: str, leave_bytes: int | None, vae: object
    ) -> SharedEngine | None:
        bundle, component = run_config.bundle, run_config.variant.components[name]
        is_tiled = component.pieces and component.pieces.settings.get("use_tiling")
        if name not in MAIN_DENOISERS and not is_tiled:
            return None
        index = [other.root.resolve() for other in self.bundles].index(bundle.root.resolve())
        teams, preview = run_config.ranks // component.ranks, bundle if bundle.staged else None
        request = OpenRequest(index, component, run_config.runtime, leave_bytes, teams, preview)
        return (
            SharedDecoder(self.group, bundle, request, vae)
            if is_tiled
            else SharedEngine(self.group, bundle, request)
        )


def follow(group: ProcessGroup, bundles: Sequence[Bundle]) -> Any:
    """Carry out rank 0's commands, and return the detail of its last: the command's result and error."""
    members: dict[int, _Member] = {}
    with group.watch.together(), torch.no_grad():
        while True:
            (command, key, detail), tensors = group.receive(0)
            if command == END:
                return detail
            if command == _OPEN:
                _connect(group, detail)
                if group.rank < detail.ranks:
                    members[key] = _Member(group, detail.bundle_among(bundles), detail)
                    group.send(0, None)
            elif command == _CLOSE:
                group.send(0, members.pop(key).close())
            elif command == _WEIGHTS:
                for name, tensor in tensors.items():
                    members[key].engine.weights[name].copy_(tensor)
            elif command == _TILE:
                tile: Tile = [(graph, group.receive(0)[1]) for graph in detail]
                for frames in list(decode_tile(members[key].component, members[key].engines, tile)):
                    group.send(0, None, frames)
            else:
                _answer(group, members[key], tensors)


def _answer(group: ProcessGroup, member: _Member, inputs: Tensors) -> None:
    """Run one call. An unsharded engine may refuse it, and still serve the next."""
    try:
        refusal, outputs = None, member.run(inputs)
    except TrtcmpError as error:
        refusal, outputs = error, {}
    if group.rank == member.component.ranks:  # the first of the second team
        with group.watch.waiting():
            group.send(0, refusal, outputs)


class RankUsage(Hook):
    """Counts the steps that a variant computes on several ranks, to report their traffic and memory."""

    def __init__(self, run_config: RunConfig, engines: Engines) -> None:
        self._run_config, self._steps = run_config, 0
        self._engines = [engine for engine in engines.values() if isinstance(engine, SharedEngine)]

    def for_batch(self) -> Self:
        self._last_index: int | None = None
        if not self._steps:  # golden calls come before the first batch, and belong to no step
            for engine in self._engines:
                engine.exchanged_bytes = 0
        return self

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        if call.engine in self._engines and step.index != self._last_index:
            self._steps, self._last_index = self._steps + 1, step.index
        return proceed(call)

    def summary(self) -> Ranks:
        """Describe the run. The engines must be closed, since only then do the ranks send their memory."""
        sizes = [engine.exchanged_bytes for engine in self._engines]
        counted = self._steps and None not in sizes
        memory = tuple(
            RankMemory(
                engine_memory_bytes=sum(use.engine_memory_bytes or 0 for use in of_rank) or None,
                peak_device_bytes=max(use.peak_device_bytes or 0 for use in of_rank) or None,
                peak_host_bytes=max(use.peak_host_bytes for use in of_rank),
            )
            for of_rank in zip(*(engine.memory for engine in self._engines), strict=True)
        )
        return Ranks(
            count=self._run_config.ranks,
            context_parallel=self._run_config.variant.context_ranks,
            tensor_parallel=self._run_config.variant.tensor_ranks,
            cfg_parallel=self._run_config.cfg_parallel,
            exchanged_bytes_per_step=sum(filter(None, sizes)) // self._steps if counted else None,
            exchanged_reason=None if counted else "the collectives are counted only at the bundle's own size",
            memory=memory,
        )
