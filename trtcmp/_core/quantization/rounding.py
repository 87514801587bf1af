"""Rounding weights so that their errors cancel (GPTQ), and gathering the input moments which that needs.

ModelOpt's GPTQ takes only Linear layers, and a full second-moment matrix for each. Here a convolution's
matrix is the product of one over its channels and one over its taps (the positions in its kernel). For a
3x3 kernel that is 81 times smaller, and needs far fewer calls to estimate.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.offload import spare_bytes
from trtcmp._core.quantization.modules import LayerModule, layer_module, observing_inputs
from trtcmp._core.quantization.quantizers import Packed, Scales, block_steps, nearest, search_block_scales

CHANNEL_GROUP = 2048  # Channels compensate for each other only within groups of this size, to bound memory.
_HOST_BUDGET_BYTES = 2 << 30  # for the covariances that are gathered at once. A GPU gives what it can spare.
_ROWS_PER_CALL = 1024  # sampled for the covariance over channels
_TAP_CHANNELS = 32  # sampled for the covariance over taps

_DAMPING = 0.01
_BATCH_ROWS = 64  # rounded before their errors are passed on to all later rows
_MIN_REPLAYS = 4  # capturing a CUDA graph costs as much as about three batches

_Rounder = Callable[..., Tensor]  # takes values and, in NVFP4, the step of each
_BatchRounder = Callable[..., Tensor]  # `_round_batch` without its first two arguments
_StreamSource = Callable[[], cuda.Stream]


class Moments:
    """Accumulates the means and covariances of one layer's input, after any centring or smoothing."""

    def __init__(self, module: LayerModule, scales: Scales) -> None:
        self._module, self._scales = module, scales
        self._random = torch.Generator().manual_seed(0)
        self._positions = self._sampled_rows = 0
        # These sums take their shapes and their device from the first input.
        self._exact_sum = self._rounded_sum = torch.zeros(())  # [channels, taps], over all output positions
        self._sampled_sum = torch.zeros(())  # [channels]
        self._channel_products: list[Tensor] = []  # [channels, channels] for each group of channels
        self.taps = torch.zeros(())  # the covariance over taps

    def add(self, x: Tensor) -> None:
        x = x.float()
        if isinstance(self._module, torch.nn.Linear):
            x = x.reshape(-1, x.shape[-1])
        exact = self._scales.prepare_input(x)
        self._exact_sum = self._exact_sum + self._sum_by_tap(exact)
        self._rounded_sum = self._rounded_sum + self._sum_by_tap(self._scales.round_input(x))

        rows = self._sample(exact.movedim(1, -1).reshape(-1, x.shape[1]), _ROWS_PER_CALL)
        groups = rows.split(CHANNEL_GROUP, 1)
        if not self._channel_products:
            self._channel_products = [rows.new_zeros(group.shape[1], group.shape[1]) for group in groups]
        for total, group in zip(self._channel_products, groups, strict=True):
            total.addmm_(group.T, group)
        self._sampled_sum = self._sampled_sum + rows.sum(0)
        self._sampled_rows += len(rows)

        views = self._tap_views(self._sample(exact[:1].transpose(0, 1), _TAP_CHANNELS).transpose(0, 1))
        taps = torch.stack([view.flatten() for view in views])
        taps = taps - taps.mean()
        self.taps = self.taps + taps @ taps.T
        self._positions += len(x) * prod(views[0].shape[2:])

    @property
    def seen(self) -> bool:
        """Whether the layer ran at all."""
        return self._positions > 0

    def channels(self) -> list[Tensor]:
        """Return the covariance of each group of channels.

        The bias correction takes up the mean error. A layer with no bias must round for that too, so its
        matrices keep the mean.
        """
        if self._module.bias is None:
            return self._channel_products
        groups = zip(self._channel_products, self._sampled_sum.split(CHANNEL_GROUP), strict=True)
        return [products - torch.outer(sums, sums) / self._sampled_rows for products, sums in groups]

    def mean_output(self, weight: Tensor, *, rounded: bool = False) -> Tensor:
        """Return the mean of each output channel, without bias, for the exact or the `rounded` input."""
        mean = ((self._rounded_sum if rounded else self._exact_sum) / self._positions).cpu()
        groups = getattr(self._module, "groups", 1)
        return (weight.reshape(groups, len(weight) // groups, -1) @ mean.reshape(groups, -1, 1)).flatten()

    def _sample(self, rows: Tensor, count: int) -> Tensor:
        if len(rows) <= count:
            return rows
        return rows[torch.randperm(len(rows), generator=self._random)[:count].to(rows.device)]

    def _sum_by_tap(self, x: Tensor) -> Tensor:
        views = self._tap_views(x.sum(0, keepdim=True))
        return torch.stack([view.reshape(x.shape[1], -1).sum(1) for view in views], 1)

    def _tap_views(self, x: Tensor) -> list[Tensor]:
        """Return, for each tap of the kernel, the inputs that it multiplies over all output positions."""
        module = self._module
        if isinstance(module, torch.nn.Linear):
            return [x]
        reach = [gap * (size - 1) + 1 for gap, size in zip(module.dilation, module.kernel_size, strict=True)]
        x = functional.pad(x, module._reversed_padding_repeated_twice)
        # A causal convolution pads in its own forward, which its attributes do not show.
        missing = [max(r - size, 0) for r, size in zip(reach, x.shape[2:], strict=True)]
        x = functional.pad(x, [pad for count in reversed(missing) for pad in (count, 0)])
        axes = [
            [slice(start, size - r + start + 1, stride) for start in range(0, r, gap)]
            for size, r, gap, stride in zip(x.shape[2:], reach, module.dilation, module.stride, strict=True)
        ]
        return [x[(slice(None), slice(None), *window)] for window in product(*axes)]


def gather_moments(
    root: torch.nn.Module, scales: Mapping[str, Scales], replay: Callable[[], object]
) -> Iterator[tuple[str, Moments]]:
    """Yield the moments of each layer in `scales`.

    `replay` runs the module on the kept calls. It is called once for each group of layers whose covariances
    fit in memory together.
    """
    passes: list[list[str]] = [[]]
    free_bytes = budget_bytes = spare_bytes(root) or _HOST_BUDGET_BYTES
    for name in scales:
        module = layer_module(root, name)
        channels = module.weight.shape[1] * getattr(module, "groups", 1)
        size = 4 * channels * min(channels, CHANNEL_GROUP)
        if size > free_bytes and passes[-1]:
            passes.append([])
            free_bytes = budget_bytes
        passes[-1].append(name)
        free_bytes -= size
    for names in passes:
        moments = {name: Moments(layer_module(root, name), scales[name]) for name in names}
        with observing_inputs(root, {name: moments[name].add for name in names}):
            replay()
        for name in names:
            yield name, moments.pop(name)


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
