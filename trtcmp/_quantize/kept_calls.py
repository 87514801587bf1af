"""The sample of a denoiser's calls that calibration keeps on disk, with PyTorch's outputs."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from trtcmp._bundle.calls import Tensors, load_group, storable
from trtcmp._pipelines.calls import TIMESTEP, noisy_input

CALLS = "calls"  # their folder, in a calibration's

_GOLDEN = (5**0.5 - 1) / 2
_MOST_CALLS = 2048


def is_held_out(trajectory: int) -> bool:
    """One in four is for testing corrections, which never see it. The second is the first such."""
    return trajectory % 4 == 1


def rank(trajectory: int, index: int) -> float:
    """Steps round a circle by the golden ratio, so that the lowest ranks lie evenly over the steps."""
    return (index * _GOLDEN + trajectory * 2**0.5) % 1


class Keeper:
    """Keeps the calls of lowest rank that fit in a budget, however many turn out to be offered."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self._folder, self._free_bytes = folder, budget_bytes
        self._kept: list[tuple[float, Path, int]] = []  # a heap with the highest rank on top
        self._last: dict[str, tuple[int, int, list[torch.Tensor]]] = {}  # by part: trajectory, step, inputs
        folder.mkdir()

    def _place(self, part: str, trajectory: int, inputs: Tensors) -> tuple[int, int]:
        """Its step, and 1 if it is guidance's second call: one on the latents and timestep of the last."""
        now = [inputs[name].clone() for name in (noisy_input(list(inputs)), TIMESTEP) if name in inputs]
        then, step, before = self._last.get(part, (None, 0, []))
        second = then == trajectory and len(before) == 2 and all(map(torch.equal, now, before))
        step = step + (not second) if then == trajectory else 0
        self._last[part] = trajectory, step, [] if second else now
        return step, int(second)

    def offer(self, part: str, trajectory: int, inputs: Tensors, outputs: Tensors) -> None:
        index, branch = self._place(part, trajectory, inputs)
        own = rank(trajectory, index)
        size = sum(tensor.nbytes + 256 for tensor in (*inputs.values(), *outputs.values()))  # with the header
        while size > self._free_bytes or len(self._kept) >= _MOST_CALLS:
            if not self._kept or -self._kept[0][0] <= own:
                return
            _, path, freed = heapq.heappop(self._kept)
            path.unlink()
            self._free_bytes += freed
        path = self._folder / f"{part}-{trajectory:04}-{index:04}-{branch}.safetensors"
        save_file(storable({"input": inputs, "output": outputs}), path)
        heapq.heappush(self._kept, (-own, path, size))
        self._free_bytes -= size


@dataclass(frozen=True)
class KeptCall:
    path: Path
    trajectory: int
    index: int  # of its step
    branch: int = 0  # 1 for the second of guidance's two calls, which is the unconditional one

    def load(self) -> tuple[Tensors, Tensors]:
        """Its inputs and its outputs."""
        return load_group(self.path, "input"), load_group(self.path, "output")


def kept_calls(folder: Path, part: str) -> list[KeptCall]:
    paths = sorted(folder.glob(f"{part}-*.safetensors"))
    calls = [KeptCall(path, *map(int, path.stem.split("-")[1:])) for path in paths]
    counts = Counter((call.trajectory, call.index) for call in calls)
    whole = max(counts.values(), default=0)  # half a step's guidance cannot be judged
    return [call for call in calls if counts[call.trajectory, call.index] == whole]


def spread(calls: Sequence[KeptCall], count: int) -> list[KeptCall]:
    """At most `count` of them, evenly over steps and trajectories."""
    return sorted(calls, key=lambda call: rank(call.trajectory, call.index))[:count]
