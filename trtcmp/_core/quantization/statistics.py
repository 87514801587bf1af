"""What calibration keeps of a component: its activation statistics, and a bounded sample of its calls.

A trajectory is the series of calls that produces one batch of samples.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from modelopt.torch.quantization.calib import MaxCalibrator
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.calls import Tensors, load_group, storable
from trtcmp._bundle.signature import noisy_input
from trtcmp._config.precisions import FP16_MAX
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.pipelines.patching import intercepted_attention
from trtcmp._core.quantization.modules import Convolution, LayerModule
from trtcmp._util.errors import StageError

CALLS = "calls"  # the folder of the kept calls, inside a calibration's folder

# Half of FP16's limit, since other prompts and seeds reach larger values than calibration's did.
_NEAR_FP16_LIMIT = FP16_MAX / 2

# A magnitude's histogram bin is its BF16 bit pattern. That gives 128 bins an octave, whatever the amax is.
_LOWEST_BIN, _BINS = (127 - 20) << 7, 44 << 7  # 2**-20 to 2**24
_COUNTED_PER_CALL = 16384
_EXAMPLE_ROWS = 16

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_KEPT_CALLS = 2048
_HEADER_BYTES = 256  # allowed for each tensor in a safetensors file


def is_held_out(trajectory: int) -> bool:
    """Tell whether a trajectory is kept for testing corrections. One in four is, starting with the second."""
    return trajectory % 4 == 1


def bin_magnitudes() -> Tensor:
    """Return the magnitude that each histogram bin stands for."""
    return (torch.arange(_BINS) + _LOWEST_BIN).to(torch.int16).view(torch.bfloat16).float()


class Statistics:
    """Gathers the activation statistics of one component while it runs, and stops at a NaN or an overflow."""

    def __init__(self, part: str) -> None:
        self._component = part
        self._calibrators: dict[str, MaxCalibrator] = {}
        self._amax_by_call: dict[str, dict[int, float]] = defaultdict(dict)
        self._histograms: dict[str, Tensor] = {}
        self._examples: dict[str, Tensor] = {}
        self._peaks: dict[str, float] = defaultdict(float)  # the largest magnitude seen in each module
        self._random = torch.Generator()

    @contextmanager
    def watching(self, root: torch.nn.Module, *, call: int = 0, counting: bool = True) -> Iterator[None]:
        """Record what `root` computes within the block.

        `call` is the call's index in its trajectory. Pass `counting=False` for a held-out call, which then
        stays out of the statistics that corrections are fitted on.
        """
        with ExitStack() as stack:
            for name, module in root.named_modules():
                if isinstance(module, LayerModule):
                    hook = partial(self._on_layer_input, name, call, counting)
                    stack.enter_context(module.register_forward_pre_hook(hook))
                if name and not isinstance(module, torch.nn.Dropout | torch.nn.SiLU | torch.nn.GELU):
                    stack.enter_context(module.register_forward_hook(partial(self._on_output, name)))
            stack.enter_context(intercepted_attention(root, self._on_attention))
            yield

    def overflows(self) -> dict[str, float]:
        """Return the peak of each module whose values come near FP16's limit, in the order that they ran."""
        return {name: peak for name, peak in self._peaks.items() if peak >= _NEAR_FP16_LIMIT}

    def tensors(self) -> Tensors:
        """Return the statistics under these keys, where ROLE is query, key or value.

        amax/LAYER               the input's largest magnitude in each channel
        fitting_by_call/LAYER    its largest magnitude at each call, without the held-out trajectories
        histogram/LAYER          counts of the input's magnitudes, without the held-out trajectories
        example/LAYER            a small piece of one input, for checking the quantized layer
        example/LAYER/odd_rank   present if a Linear's input has neither 2 nor 3 axes
        amax/ATTENTION/ROLE      the operand's largest magnitude, after scaling
        example/ATTENTION/ROLE   a few rows of the operand
        example/ATTENTION/root   the square root of the attention's scale
        """
        tensors = {
            **{f"amax/{name}": c.compute_amax().flatten().float() for name, c in self._calibrators.items()},
            **{key: torch.tensor([*map(amax.get, sorted(amax))]) for key, amax in self._amax_by_call.items()},
            **{f"histogram/{name}": histogram for name, histogram in self._histograms.items()},
            **{f"example/{name}": example for name, example in self._examples.items()},
        }
        return {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}

    def _on_output(self, name: str, module: torch.nn.Module, inputs: object, output: object) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
                self._record_peak(name, tensor)

    def _on_layer_input(
        self, name: str, call: int, counting: bool, module: LayerModule, inputs: tuple[Tensor, ...]
    ) -> None:
        x, linear = inputs[0], isinstance(module, torch.nn.Linear)
        if not x.numel():
            return
        # Reducing to one row of channels first is several times quicker than ModelOpt's own reduction.
        rows, axes = (x.reshape(-1, x.shape[-1]), (0,)) if linear else (x.flatten(2), (0, 2))
        channel_amax = torch.maximum(rows.amax(axes), -rows.amin(axes))
        peak = self._record_peak(name, channel_amax)
        if linear and x.ndim not in (2, 3):  # NVFP4 must flatten such an input
            self._examples[f"{name}/odd_rank"] = torch.tensor([x.ndim])
        self._calibrators.setdefault(name, MaxCalibrator(axis=1)).collect(channel_amax[None])
        if counting or name not in self._histograms:  # every layer that runs needs a histogram
            by_call = self._amax_by_call[f"fitting_by_call/{name}"]
            by_call[call] = max(by_call.get(call, 0), peak)
            self._add_to_histogram(name, x)
        if name not in self._examples:
            self._record_peak(name, module.weight)
            example = _corner(x, module) if isinstance(module, Convolution) else rows[:_EXAMPLE_ROWS]
            self._examples[name] = example.float().clone()

    def _on_attention(
        self,
        name: str,
        original: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        sqrt_scale = options["scale"] ** 0.5  # the graph multiplies both query and key by this
        self._examples[f"{name}/root"] = torch.tensor([sqrt_scale])
        for role, tensor in (("query", query * sqrt_scale), ("key", key * sqrt_scale), ("value", value)):
            self._record_peak(name, tensor)
            self._calibrators.setdefault(f"{name}/{role}", MaxCalibrator()).collect(tensor)
            if f"{name}/{role}" not in self._examples:
                rows = tensor.reshape(-1, tensor.shape[-1])[torch.arange(_EXAMPLE_ROWS) % tensor.shape[-2]]
                self._examples[f"{name}/{role}"] = rows.float()
        # PyTorch's fused attention never stores its logits, but the graph does, so they could overflow there.
        # They are computed only if a cheap upper bound comes near the limit.
        bound = query.float().norm(dim=-1).amax() * key.float().norm(dim=-1).amax() * options["scale"]
        if bound >= _NEAR_FP16_LIMIT and query.shape[:-2] == key.shape[:-2]:
            for rows in query.split(256, dim=-2):
                self._record_peak(name, (rows.float() * options["scale"]) @ key.float().transpose(-1, -2))
        return original(query, key, value, **options)

    def _record_peak(self, name: str, tensor: Tensor) -> float:
        """Note the tensor's largest magnitude for this module and return it. Raise if it is not finite."""
        peak = torch.maximum(tensor.amax(), -tensor.amin()).item()
        if not math.isfinite(peak):
            where = f"{self._component}'s {name}"
            if tensor.dtype == torch.float16:
                raise StageError(
                    f"FP16 overflow in {where} while calibrating. Use BF16: --dtype bf16 for a denoiser, "
                    f"or else --component-precision {self._component}=bf16."
                )
            raise StageError(f"NaN or infinity in {where} while calibrating. Check the model's weights.")
        self._peaks[name] = max(self._peaks[name], peak)
        return peak

    def _add_to_histogram(self, name: str, x: Tensor) -> None:
        values = x.reshape(-1)
        if len(values) > _COUNTED_PER_CALL:
            # The seed depends only on the count so far, so that layers with one input sample the same values.
            # They must get the same activation range, or TensorRT cannot fuse query, key and value.
            seed = int(self._histograms[name].sum()) // _COUNTED_PER_CALL if name in self._histograms else 0
            picks = torch.randint(len(values), (_COUNTED_PER_CALL,), generator=self._random.manual_seed(seed))
            values = values[picks.to(x.device)]
        bins = (values.abs().bfloat16().view(torch.int16).long() - _LOWEST_BIN).clamp(0, _BINS - 1)
        self._histograms[name] = torch.bincount(bins, minlength=_BINS) + self._histograms.get(name, 0)


def _corner(x: Tensor, conv: Convolution) -> Tensor:
    """Cut a piece of a convolution's input that is a little larger than its kernel.

    A smaller input, which a subclass would have padded, is repeated.
    """
    piece = x[:1]
    for axis, (kernel, dilation) in enumerate(zip(conv.kernel_size, conv.dilation, strict=True), start=2):
        piece = piece.index_select(axis, torch.arange(kernel * dilation + 2, device=x.device) % x.shape[axis])
    return piece


@dataclass(frozen=True)
class CalibrationInput:
    """One call that calibration kept on disk."""

    path: Path
    trajectory: int
    step: int
    branch: int = 0  # 1 for the second of guidance's two calls, which is the unconditional one

    def load(self) -> tuple[Tensors, Tensors]:
        """Read the call's inputs and its outputs."""
        return load_group(self.path, "input"), load_group(self.path, "output")


class InputReservoir:
    """Keeps on disk an even sample of the calls that it is offered, as many as fit in a budget."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self._folder, self._free_bytes = folder, budget_bytes
        self._kept: list[tuple[float, Path, int]] = []  # a heap of negated sampling keys, files and sizes
        # By component, its last call: the trajectory, the step, and the latents and timestep.
        self._previous: dict[str, tuple[int, int, list[Tensor]]] = {}
        folder.mkdir()

    def offer(self, part: str, trajectory: int, inputs: Tensors, outputs: Tensors) -> None:
        """Keep a call of this component if there is room, or if evicting calls with larger keys makes it."""
        step, branch = self._step_and_branch(part, trajectory, inputs)
        key = _sampling_key(trajectory, step)
        size = sum(tensor.nbytes + _HEADER_BYTES for tensor in (*inputs.values(), *outputs.values()))
        while size > self._free_bytes or len(self._kept) >= _MAX_KEPT_CALLS:
            if not self._kept or -self._kept[0][0] <= key:
                return
            _, path, freed = heapq.heappop(self._kept)
            path.unlink()
            self._free_bytes += freed
        path = self._folder / f"{part}-{trajectory:04}-{step:04}-{branch}.safetensors"
        save_file(storable({"input": inputs, "output": outputs}), path)
        heapq.heappush(self._kept, (-key, path, size))
        self._free_bytes -= size

    def _step_and_branch(self, component: str, trajectory: int, inputs: Tensors) -> tuple[int, int]:
        """Place a call in its trajectory. Guidance's second call repeats the first's latents and timestep."""
        state = [inputs[name].clone() for name in (noisy_input(list(inputs)), TIMESTEP) if name in inputs]
        last_trajectory, step, last_state = self._previous.get(component, (None, 0, []))
        continues = last_trajectory == trajectory
        second = continues and len(last_state) == 2 and all(map(torch.equal, state, last_state))
        if not second:
            step = step + 1 if continues else 0
        self._previous[component] = trajectory, step, [] if second else state
        return step, int(second)


def kept_calls(folder: Path, part: str) -> list[CalibrationInput]:
    """List a component's kept calls, without any step that lost one of its two guidance branches."""
    paths = sorted(folder.glob(f"{part}-*.safetensors"))
    calls = [CalibrationInput(path, *map(int, path.stem.split("-")[1:])) for path in paths]
    branches = Counter((call.trajectory, call.step) for call in calls)
    complete = max(branches.values(), default=0)
    return [call for call in calls if branches[call.trajectory, call.step] == complete]


def spread(calls: Sequence[CalibrationInput], count: int) -> list[CalibrationInput]:
    """Pick at most `count` calls, evenly over steps and trajectories."""
    return sorted(calls, key=lambda call: _sampling_key(call.trajectory, call.step))[:count]


def _sampling_key(trajectory: int, step: int) -> float:
    """Return a number in [0, 1), such that the calls below any threshold lie evenly over the steps."""
    return (step * _GOLDEN_RATIO + trajectory * 2**0.5) % 1
