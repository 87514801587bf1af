"""What calibration keeps of a component: its activation statistics, and a bounded sample of its calls."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from modelopt.torch.quantization.calib import MaxCalibrator
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.calls import Tensors, load_group, storable
from trtcmp._config.precisions import FP16_MAX
from trtcmp._core.pipelines.calls import TIMESTEP, noisy_input
from trtcmp._core.pipelines.patching import intercepted_attention
from trtcmp._core.pipelines.probing import LAYER_TYPES
from trtcmp._util.errors import StageError

# Half of FP16's limit, since other prompts and seeds go further than calibration's did.
NEAR_FP16_LIMIT = FP16_MAX / 2

# A magnitude's bin is its BF16 bit pattern: 128 bins an octave, whatever the range turns out to be.
_LOWEST_BIN, _BINS = (127 - 20) << 7, 44 << 7  # 2**-20 to 2**24
_COUNTED_PER_CALL = 16384
_EXAMPLE_ROWS = 16

CALLS = "calls"  # their folder, in a calibration's

_GOLDEN = (5**0.5 - 1) / 2
_MOST_CALLS = 2048


def bin_magnitudes() -> torch.Tensor:
    return (torch.arange(_BINS) + _LOWEST_BIN).to(torch.int16).view(torch.bfloat16).float()


class Statistics:
    def __init__(self, part: str) -> None:
        self._part = part
        self._ranges: dict[str, MaxCalibrator] = {}  # of layer inputs by channel; of query, key and value
        self._by_call: dict[str, dict[int, float]] = defaultdict(dict)  # of layer inputs, along a trajectory
        self._histograms: dict[str, torch.Tensor] = {}
        self._examples: dict[str, torch.Tensor] = {}
        self._peaks: dict[str, float] = defaultdict(float)
        self._random = torch.Generator()

    @contextmanager
    def watching(self, root: torch.nn.Module, *, call: int = 0, counting: bool = True) -> Iterator[None]:
        """`call` is the place in its trajectory. Without `counting`, it is held out from corrections."""
        with ExitStack() as stack:
            for name, module in root.named_modules():
                if isinstance(module, LAYER_TYPES):
                    hook = partial(self._layer_input, name, call, counting)
                    stack.enter_context(module.register_forward_pre_hook(hook))
                if name and not isinstance(module, torch.nn.Dropout | torch.nn.SiLU | torch.nn.GELU):
                    stack.enter_context(module.register_forward_hook(partial(self._output, name)))
            stack.enter_context(intercepted_attention(root, self._attention))
            yield

    def overflows(self) -> dict[str, float]:
        """The modules whose values come near FP16's limit, first to last."""
        return {name: peak for name, peak in self._peaks.items() if peak >= NEAR_FP16_LIMIT}

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {f"amax/{name}": each.compute_amax().flatten().float() for name, each in self._ranges.items()}
        found |= {key: torch.tensor([*map(peaks.get, sorted(peaks))]) for key, peaks in self._by_call.items()}
        found |= {f"histogram/{name}": histogram for name, histogram in self._histograms.items()}
        found |= {f"example/{name}": example for name, example in self._examples.items()}
        return {name: tensor.cpu().contiguous() for name, tensor in found.items()}

    def _output(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
                self._peak(name, tensor)

    def _peak(self, name: str, tensor: torch.Tensor) -> float:
        peak = torch.maximum(tensor.amax(), -tensor.amin()).item()
        if not math.isfinite(peak):
            where = f"{self._part}'s {name}"
            if tensor.dtype == torch.float16:
                raise StageError(
                    f"FP16 overflow in {where} while calibrating. Widen it: --dtype bf16 for a denoiser, "
                    f"or else --component-precision {self._part}=bf16."
                )
            raise StageError(f"NaN or infinity in {where} while calibrating. Check the model's weights.")
        self._peaks[name] = max(self._peaks[name], peak)
        return peak

    def _layer_input(
        self, name: str, call: int, counting: bool, module: Any, inputs: tuple[torch.Tensor, ...]
    ) -> None:
        x = inputs[0]
        linear = isinstance(module, torch.nn.Linear)
        if not x.numel():
            return
        # Reducing to one row of channels first is several times quicker than ModelOpt's own reduction.
        rows = x.reshape(-1, x.shape[-1]) if linear else x.flatten(2)
        axes = (0,) if linear else (0, 2)
        channels = torch.maximum(rows.amax(axes), -rows.amin(axes))
        peak = self._peak(name, channels)
        if linear and x.ndim not in (2, 3):  # which NVFP4 must reshape
            self._examples[f"{name}/odd_rank"] = torch.tensor([x.ndim])
        self._ranges.setdefault(name, MaxCalibrator(axis=1)).collect(channels[None])
        fitting = counting or name not in self._histograms
        for key in [f"by_call/{name}", *[f"fitting_by_call/{name}"] * fitting]:
            self._by_call[key][call] = max(self._by_call[key].get(call, 0), peak)
        if fitting:
            self._count(name, x)
        if name not in self._examples:
            self._peak(name, module.weight)
            self._examples[name] = (rows[:_EXAMPLE_ROWS] if linear else _corner(x, module)).float().clone()

    def _count(self, name: str, x: torch.Tensor) -> None:
        picked = x.reshape(-1)
        if len(picked) > _COUNTED_PER_CALL:
            # Layers with one input must get one range, or TensorRT cannot fuse query, key and value.
            seed = int(self._histograms[name].sum()) // _COUNTED_PER_CALL if name in self._histograms else 0
            places = torch.randint(
                len(picked), (_COUNTED_PER_CALL,), generator=self._random.manual_seed(seed)
            )
            picked = picked[places.to(x.device)]
        bins = (picked.abs().bfloat16().view(torch.int16).long() - _LOWEST_BIN).clamp(0, _BINS - 1)
        self._histograms[name] = torch.bincount(bins, minlength=_BINS) + self._histograms.get(name, 0)

    def _attention(
        self, name: str, original: Any, query: Any, key: Any, value: Any, **options: Any
    ) -> torch.Tensor:
        root = options["scale"] ** 0.5  # the graph scales both sides by this before it multiplies them
        self._examples[f"{name}/root"] = torch.tensor([root])
        for role, tensor in (("query", query * root), ("key", key * root), ("value", value)):
            self._peak(name, tensor)
            self._ranges.setdefault(f"{name}/{role}", MaxCalibrator()).collect(tensor)
            if f"{name}/{role}" not in self._examples:
                rows = tensor.reshape(-1, tensor.shape[-1])[torch.arange(_EXAMPLE_ROWS) % tensor.shape[-2]]
                self._examples[f"{name}/{role}"] = rows.float()
        # PyTorch's fused attention never stores its logits, but the graph does. This bounds them.
        bound = query.float().norm(dim=-1).amax() * key.float().norm(dim=-1).amax() * options["scale"]
        if bound >= NEAR_FP16_LIMIT and query.shape[:-2] == key.shape[:-2]:
            for rows in query.split(256, dim=-2):
                self._peak(name, (rows.float() * options["scale"]) @ key.float().transpose(-1, -2))
        return original(query, key, value, **options)


def _corner(x: torch.Tensor, conv: Any) -> torch.Tensor:
    """A small piece of a convolution's input, repeated if a subclass would have padded it."""
    piece = x[:1]
    for axis, (kernel, dilation) in enumerate(zip(conv.kernel_size, conv.dilation, strict=True), start=2):
        piece = piece.index_select(axis, torch.arange(kernel * dilation + 2, device=x.device) % x.shape[axis])
    return piece


def is_held_out(trajectory: int) -> bool:
    """One in four is for testing corrections, which never see it. The second is the first such."""
    return trajectory % 4 == 1


def rank(trajectory: int, index: int) -> float:
    """Steps round a circle by the golden ratio, so that the lowest ranks lie evenly over the steps."""
    return (index * _GOLDEN + trajectory * 2**0.5) % 1


class InputReservoir:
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
class CalibrationInput:
    path: Path
    trajectory: int
    index: int  # of its step
    branch: int = 0  # 1 for the second of guidance's two calls, which is the unconditional one

    def load(self) -> tuple[Tensors, Tensors]:
        """Its inputs and its outputs."""
        return load_group(self.path, "input"), load_group(self.path, "output")


def kept_calls(folder: Path, part: str) -> list[CalibrationInput]:
    paths = sorted(folder.glob(f"{part}-*.safetensors"))
    calls = [CalibrationInput(path, *map(int, path.stem.split("-")[1:])) for path in paths]
    counts = Counter((call.trajectory, call.index) for call in calls)
    whole = max(counts.values(), default=0)  # half a step's guidance cannot be judged
    return [call for call in calls if counts[call.trajectory, call.index] == whole]


def spread(calls: Sequence[CalibrationInput], count: int) -> list[CalibrationInput]:
    """At most `count` of them, evenly over steps and trajectories."""
    return sorted(calls, key=lambda call: rank(call.trajectory, call.index))[:count]
