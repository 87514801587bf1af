"""Rounding weights so that their errors cancel (GPTQ), from the covariance of each layer's inputs.

ModelOpt's GPTQ takes only Linear layers, and a full second-moment matrix for each. Here a
convolution's is the product of one over channels and one over kernel taps, which is 81 times smaller
for a 3x3 kernel, and needs far fewer calls to estimate.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from math import prod
from typing import Any

import torch
from torch.nn import functional

from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.offload import spare_bytes
from trtcmp._core.quantization import quantizers
from trtcmp._core.quantization.quantizers import Packed, Scales, nearest

CHANNEL_GROUP = 2048  # channels make up for each other within groups of this size, which bounds memory
_DAMPING = 0.01
_BLOCK = 64
_LEAST_REPLAYS = 4  # a capture costs about three blocks

Rounder = Callable[..., torch.Tensor]  # takes values and, where it differs among them, the step of each
BlockRounder = Callable[..., torch.Tensor]
StreamSource = Callable[[], cuda.Stream]

BUDGET_BYTES = 2 << 30  # on the host. A GPU gives what it can spare.
_ROWS_PER_CALL = 1024  # for the covariance over channels
_TAP_CHANNELS = 32  # for the one over taps


def round_weight(
    weight: torch.Tensor,
    scales: Scales,
    channels: Sequence[torch.Tensor],
    taps: torch.Tensor,
    stream: StreamSource = cuda.new_stream,
) -> Packed:
    """`channels` are the input's covariances by group, and `taps` over the kernel."""
    device, precision = taps.device, scales.precision
    weight, scale = weight.to(device), scales.weight.to(device)
    steps = weight.reshape(*weight.shape[:2], -1) / scale.reshape(-1, 1, 1)
    columns, blocks, grids = steps.permute(1, 2, 0), {}, []  # channel, tap, output
    if PRECISIONS[precision].block:
        blocks["blocks"] = quantizers.searched_block_scales(
            weight, scale, torch.cat([*map(torch.diag, channels)])
        )
        grids.append(quantizers.steps_of(blocks["blocks"], torch.ones_like(scale)).T[:, None])

    def round_one(values: torch.Tensor, *grid: torch.Tensor) -> torch.Tensor:
        if grid:
            return nearest(values / grid[0], precision).float() * grid[0]
        return nearest(values.clone(), precision).float()

    across_taps = _compensating(taps, round_one) if len(taps) > 1 else round_one
    groups = zip(channels, *(each.split(CHANNEL_GROUP) for each in (columns, *grids)), strict=True)
    replaying = stream if device == cuda.device() and cuda.device_is_current() else None
    rounded = torch.cat([_compensating(each, across_taps, replaying)(*group) for each, *group in groups])
    codes = nearest(
        (rounded / grids[0] if grids else rounded).permute(2, 0, 1).reshape(weight.shape), precision
    )
    return {key: each.contiguous().cpu() for key, each in {"weight": codes, **blocks}.items()}


def _compensating(
    covariance: torch.Tensor, round_one: Rounder, stream: StreamSource | None = None
) -> Rounder:
    """Rounds along the first axis, whose entries meet inputs of this covariance."""
    # The weightiest go first, while there is most freedom.
    order = covariance.diagonal().argsort(descending=True, stable=True)
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + 1e-20)
    lower, indefinite = torch.linalg.cholesky_ex(damped)
    if indefinite:  # an input that never varies leaves only rounding noise, and nothing to make up for
        lower = torch.eye(len(order)).to(damped)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True)
    shares = (upper / upper.diagonal()[:, None]).float()  # of row i's error that each later row takes
    restore = order.argsort()

    def round_all(values: torch.Tensor, *grids: torch.Tensor) -> torch.Tensor:
        rows, steps = values[order].reshape(len(order), -1), [grid[order] for grid in grids]
        round_block: BlockRounder = partial(_round_block, round_one, values.shape[1:])
        if stream and len(rows) >= _LEAST_REPLAYS * _BLOCK:
            round_block = _replayed(round_block, [rows, shares[:, :_BLOCK], *steps], stream())
        for start in range(0, len(rows), _BLOCK):
            end = start + _BLOCK
            errors = round_block(
                rows[start:end], shares[start:end, start:end], *(s[start:end] for s in steps)
            )
            if end < len(rows):
                rows[end:].addmm_(shares[start:end, end:].T, errors, alpha=-1)
        return rows[restore].view(values.shape)

    return round_all


def _round_block(
    round_one: Rounder, shape: torch.Size, block: torch.Tensor, shares: torch.Tensor, *steps: torch.Tensor
) -> torch.Tensor:
    """Rounds the rows in place, and returns their errors."""
    errors = torch.zeros_like(block)
    for row, error, share, *step in zip(block, errors, shares.T, *steps, strict=True):
        row.addmv_(errors.T, share, alpha=-1)  # errors that are still to come are zero
        rounded = round_one(row.view(shape), *step).reshape(-1)
        torch.sub(row, rounded, out=error)
        row.copy_(rounded)
    return errors


def _replayed(round_block: BlockRounder, likes: Sequence[torch.Tensor], stream: cuda.Stream) -> BlockRounder:
    """The same from a CUDA graph. SDXL has over a million rows, each of a few tiny kernels."""
    own = [like[:_BLOCK].clone(memory_format=torch.contiguous_format) for like in likes]
    graph = cuda.capture(partial(round_block, *own), stream)

    def replay(block: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if len(block) < _BLOCK:
            return round_block(block, *others)
        for buffer, given in zip(own, (block, *others), strict=True):
            buffer.copy_(given)
        graph.replay()
        block.copy_(own[0])
        return graph.result

    return replay


class Moments:
    """Of one layer's input, after any smoothing. Means are by channel and tap, as the weight is."""

    def __init__(self, module: Any, scales: Scales) -> None:
        self._module, self._scales = module, scales
        self._random = torch.Generator().manual_seed(0)
        self._count = self._rows = 0
        self._sums: list[Any] = [0, 0]  # exact, and rounded
        self._row_sum: Any = 0
        self._channels: list[torch.Tensor] = []
        self.taps: Any = 0

    def add(self, module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        x = inputs[0].float()
        if module.weight.ndim == 2:
            x = x.reshape(-1, x.shape[-1])
        exact = self._scales.smooth_input(x)
        for position, version in enumerate([exact, self._scales.round_input(x)]):
            views = self._tap_views(version.sum(0, keepdim=True))
            self._sums[position] += torch.stack([view.reshape(x.shape[1], -1).sum(1) for view in views], 1)
        self._count += len(x) * prod(views[0].shape[2:])

        rows = self._some(exact.movedim(1, -1).reshape(-1, x.shape[1]), _ROWS_PER_CALL)
        groups = rows.split(CHANNEL_GROUP, 1)
        self._channels = self._channels or [
            rows.new_zeros(group.shape[1], group.shape[1]) for group in groups
        ]
        for total, group in zip(self._channels, groups, strict=True):
            total.addmm_(group.T, group)
        self._row_sum, self._rows = self._row_sum + rows.sum(0), self._rows + len(rows)

        few = self._some(exact[:1].transpose(0, 1), _TAP_CHANNELS).transpose(0, 1)
        taps = torch.stack([view.flatten() for view in self._tap_views(few)])
        taps = taps - taps.mean()
        self.taps = self.taps + taps @ taps.T

    @property
    def seen(self) -> bool:
        return self._count > 0

    def channels(self) -> list[torch.Tensor]:
        # A bias makes up for the mean, so only a layer without one spends its rounding on it.
        if self._module.bias is None:
            return self._channels
        sums = self._row_sum.split(CHANNEL_GROUP)
        return [total - torch.outer(s, s) / self._rows for total, s in zip(self._channels, sums, strict=True)]

    def mean_output(self, weight: torch.Tensor, *, rounded: bool = False) -> torch.Tensor:
        """By output channel, without bias: of the exact input, or of the rounded one."""
        mean = (self._sums[rounded] / self._count).cpu()
        groups = getattr(self._module, "groups", 1)
        return (weight.reshape(groups, len(weight) // groups, -1) @ mean.reshape(groups, -1, 1)).flatten()

    def _some(self, rows: torch.Tensor, count: int) -> torch.Tensor:
        if len(rows) <= count:
            return rows
        return rows[torch.randperm(len(rows), generator=self._random)[:count].to(rows.device)]

    def _tap_views(self, x: torch.Tensor) -> list[torch.Tensor]:
        """What each tap of the kernel meets, over all output positions."""
        module = self._module
        if module.weight.ndim == 2:
            return [x]
        # A causal convolution pads by itself, in ways that its attributes do not tell.
        reach = [gap * (size - 1) + 1 for gap, size in zip(module.dilation, module.kernel_size, strict=True)]
        x = functional.pad(x, module._reversed_padding_repeated_twice)
        lacking = [max(r - n, 0) for r, n in zip(reach, x.shape[2:], strict=True)]
        x = functional.pad(x, [pad for count in reversed(lacking) for pad in (count, 0)])
        axes = [
            [slice(start, size - r + start + 1, stride) for start in range(0, r, gap)]
            for size, r, gap, stride in zip(x.shape[2:], reach, module.dilation, module.stride, strict=True)
        ]
        return [x[(slice(None), slice(None), *window)] for window in product(*axes)]


def gather_moments(
    root: torch.nn.Module, scales: Mapping[str, Scales], replay: Callable[[], Any]
) -> Iterator[tuple[str, Moments]]:
    """`replay` runs the module on the kept calls, once for each block of layers."""
    blocks: list[list[str]] = [[]]
    room = budget = spare_bytes(root) or BUDGET_BYTES
    for name in scales:
        module: Any = root.get_submodule(name)
        channels = module.weight.shape[1] * getattr(module, "groups", 1)
        size = 4 * channels * min(channels, CHANNEL_GROUP)
        if size > room and blocks[-1]:
            blocks.append([])
            room = budget
        blocks[-1].append(name)
        room -= size
    for block in blocks:
        moments = {name: Moments(root.get_submodule(name), scales[name]) for name in block}
        with ExitStack() as stack:
            for name in block:
                stack.enter_context(root.get_submodule(name).register_forward_pre_hook(moments[name].add))
            replay()
        for name in block:
            yield name, moments.pop(name)
