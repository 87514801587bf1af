"""Rounding a weight so that each error is made up for by the values that are rounded after it (GPTQ).

ModelOpt's GPTQ takes only Linear layers, and a full second-moment matrix for each. Here a
convolution's is the product of one over channels and one over kernel taps, which is 81 times smaller
for a 3x3 kernel, and needs far fewer calls to estimate.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from trtcmp._engines import cuda
from trtcmp._formats.precisions import PRECISIONS
from trtcmp._quantize import nvfp4
from trtcmp._quantize.quantizers import Packed, Scales, nearest

CHANNEL_GROUP = 2048  # channels make up for each other within groups of this size, which bounds memory
_DAMPING = 0.01
_BLOCK = 64
_LEAST_REPLAYS = 4  # a capture costs about three blocks

Rounder = Callable[..., torch.Tensor]  # takes values and, where it differs among them, the step of each
BlockRounder = Callable[..., torch.Tensor]
StreamSource = Callable[[], cuda.Stream]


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
        blocks["blocks"] = nvfp4.searched_block_scales(weight, scale, torch.cat([*map(torch.diag, channels)]))
        grids.append(nvfp4.steps_of(blocks["blocks"], torch.ones_like(scale)).T[:, None])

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
