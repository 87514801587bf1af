"""Rounding weights so that their errors cancel (GPTQ).

ModelOpt's GPTQ takes only Linear layers, and a full second-moment matrix for each. This one also takes a
convolution, with the factored covariance of moments.py.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.device import cuda
from trtcmp._core.quantization.moments import CHANNEL_GROUP
from trtcmp._core.quantization.quantizers import Packed, Scales, block_steps, nearest, search_block_scales

_DAMPING = 0.01
_BATCH_ROWS = 64  # rounded before their errors are passed on to all later rows
_MIN_REPLAYS = 4  # capturing a CUDA graph costs as much as about three batches

_Rounder = Callable[..., Tensor]  # takes values and, in NVFP4, the step of each
_BatchRounder = Callable[..., Tensor]  # `_round_batch` without its first two arguments
_StreamSource = Callable[[], cuda.Stream]


def round_weight(
    weight: Tensor,
    scales: Scales,
    channels: Sequence[Tensor],
    taps: Tensor,
    stream: _StreamSource = cuda.new_stream,
) -> Packed:
    """Round a weight with GPTQ, from its input's covariances by group of `channels` and over `taps`."""
    device, precision = taps.device, scales.precision
    weight, scale = weight.to(device), scales.weight.to(device)
    scaled = weight.reshape(*weight.shape[:2], -1) / scale.reshape(-1, 1, 1)
    columns = scaled.permute(1, 2, 0)  # [input channels, taps, output channels]
    packed, steps = {}, []  # `steps` is empty, or in NVFP4 holds the block scale of each value in `columns`
    if PRECISIONS[precision].block:
        packed["blocks"] = search_block_scales(weight, scale, torch.cat([*map(torch.diag, channels)]))
        steps.append(block_steps(packed["blocks"], torch.ones_like(scale)).T[:, None])

    def round_nearest(values: Tensor, step: Tensor | None = None) -> Tensor:
        if step is None:
            return nearest(values.clone(), precision).float()
        return nearest(values / step, precision).float() * step

    round_channel = _compensating(taps, round_nearest) if len(taps) > 1 else round_nearest
    groups = zip(channels, *(tensor.split(CHANNEL_GROUP) for tensor in (columns, *steps)), strict=True)
    capture_on = stream if device == cuda.device() and cuda.device_is_current() else None
    rounded = torch.cat(
        [_compensating(covariance, round_channel, capture_on)(*group) for covariance, *group in groups]
    )
    codes = (rounded / steps[0] if steps else rounded).permute(2, 0, 1).reshape(weight.shape)
    packed["weight"] = nearest(codes, precision)
    return {key: tensor.contiguous().cpu() for key, tensor in packed.items()}


def _compensating(covariance: Tensor, round_row: _Rounder, stream: _StreamSource | None = None) -> _Rounder:
    """Return a rounder that goes along the first axis, and lets later rows make up for each row's error.

    `covariance` is that of the inputs which the rows multiply. With a `stream`, it uses a CUDA graph.
    """
    # The rows with the largest inputs go first, while the most rows are left to compensate.
    order = covariance.diagonal().argsort(descending=True, stable=True)
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + 1e-20)
    lower, indefinite = torch.linalg.cholesky_ex(damped)
    if indefinite:  # An input that never varies leaves only rounding noise here, so nothing is compensated.
        lower = torch.eye(len(order)).to(damped)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True)
    shares = (upper / upper.diagonal()[:, None]).float()  # [i, j]: the share of row i's error for row j
    inverse_order = order.argsort()

    def round_rows(values: Tensor, *steps: Tensor) -> Tensor:
        rows, row_steps = values[order].reshape(len(order), -1), [step[order] for step in steps]
        round_batch: _BatchRounder = partial(_round_batch, round_row, values.shape[1:])
        if stream and len(rows) >= _MIN_REPLAYS * _BATCH_ROWS:
            round_batch = _captured(round_batch, [rows, shares[:, :_BATCH_ROWS], *row_steps], stream())
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = slice(start, end := start + _BATCH_ROWS)
            errors = round_batch(rows[batch], shares[batch, batch], *(step[batch] for step in row_steps))
            if end < len(rows):
                rows[end:].addmm_(shares[batch, end:].T, errors, alpha=-1)
        return rows[inverse_order].view(values.shape)

    return round_rows


def _round_batch(
    round_row: _Rounder, row_shape: torch.Size, rows: Tensor, shares: Tensor, *steps: Tensor
) -> Tensor:
    """Round a batch of rows in place, and return their errors."""
    errors = torch.zeros_like(rows)
    for row, error, share, *step in zip(rows, errors, shares.T, *steps, strict=True):
        row.addmv_(errors.T, share, alpha=-1)  # the errors of later rows are still zero
        rounded = round_row(row.view(row_shape), *step).reshape(-1)
        torch.sub(row, rounded, out=error)
        row.copy_(rounded)
    return errors


def _captured(round_batch: _BatchRounder, examples: Sequence[Tensor], stream: cuda.Stream) -> _BatchRounder:
    """Capture `round_batch` as a CUDA graph. SDXL has over a million rows, each of a few tiny kernels."""
    buffers = [example[:_BATCH_ROWS].clone(memory_format=torch.contiguous_format) for example in examples]
    graph = cuda.capture(partial(round_batch, *buffers), stream)

    def replay(rows: Tensor, *others: Tensor) -> Tensor:
        if len(rows) < _BATCH_ROWS:
            return round_batch(rows, *others)
        for buffer, tensor in zip(buffers, (rows, *others), strict=True):
            buffer.copy_(tensor)
        graph.replay()
        rows.copy_(buffers[0])
        return graph.result

    return replay
