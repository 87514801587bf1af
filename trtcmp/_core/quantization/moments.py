"""The means and covariances of layers' inputs, which "rounding" and "bias" are fitted to.

They are those of the unquantized model, so one pass over the kept calls serves every precision and recipe.
A convolution's covariance is the product of one over its channels and one over its taps (the positions in its
kernel). For a 3x3 kernel that is 81 times smaller than the full matrix, and needs far fewer calls.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from trtcmp._core.pipelines.offload import spare_bytes
from trtcmp._core.quantization.modules import LayerModule, layer_module, observing_inputs
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._util.hardware import spare_host_bytes

CHANNEL_GROUP = 2048  # Channels compensate for each other only within groups of this size, to bound memory.
_ROWS_PER_CALL = 1024  # sampled for the covariance over channels
_TAP_CHANNELS = 32  # sampled for the covariance over taps


class Moments:
    """Accumulates the means and covariances of one layer's input.

    With `on_host`, the covariances are added up in the host's memory, wherever the layer runs.
    """

    def __init__(self, module: LayerModule, *, on_host: bool = False) -> None:
        self._module, self._on_host = module, on_host
        self._random = torch.Generator().manual_seed(0)
        self._positions = self._sampled_rows = 0
        # These sums take their shapes and their device from the first input.
        self._sum = torch.zeros(())  # [channels, taps], over all output positions
        self._sampled_sum = torch.zeros(())  # [channels]
        self._channel_products: list[Tensor] = []  # [channels, channels] for each group of channels
        self.taps = torch.zeros(())  # the covariance over taps

    def add(self, x: Tensor) -> None:
        x = x.float()
        if isinstance(self._module, torch.nn.Linear):
            x = x.reshape(-1, x.shape[-1])
        by_tap = self._tap_views(x.sum(0, keepdim=True))
        self._sum = self._sum + torch.stack([view.reshape(x.shape[1], -1).sum(1) for view in by_tap], 1)
        self._positions += len(x) * prod(by_tap[0].shape[2:])

        rows = self._sample(x.movedim(1, -1).reshape(-1, x.shape[1]), _ROWS_PER_CALL)
        for index, group in enumerate(rows.split(CHANNEL_GROUP, 1)):
            products = (group.T @ group).to("cpu" if self._on_host else x.device)
            if index < len(self._channel_products):
                self._channel_products[index] += products
            else:
                self._channel_products.append(products)
        self._sampled_sum = self._sampled_sum + rows.sum(0)
        self._sampled_rows += len(rows)

        views = self._tap_views(self._sample(x[:1].transpose(0, 1), _TAP_CHANNELS).transpose(0, 1))
        taps = torch.stack([view.flatten() for view in views])
        taps = taps - taps.mean()
        self.taps = self.taps + taps @ taps.T

    @property
    def seen(self) -> bool:
        """Whether the layer ran at all."""
        return self._positions > 0

    def move_to_host(self) -> None:
        self._channel_products = [products.cpu() for products in self._channel_products]

    def channels(self, scales: Scales) -> list[Tensor]:
        """Return the covariance of each group of channels after any smoothing, where the layer runs.

        The bias correction takes up the mean error. A layer with no bias must round for that too, so its
        matrices keep the mean.
        """
        sums = self._sampled_sum * (self._module.bias is not None)
        factors = torch.ones_like(sums) if scales.smoothing is None else scales.smoothing.to(sums.device)
        groups = zip(
            self._channel_products, sums.split(CHANNEL_GROUP), factors.split(CHANNEL_GROUP), strict=True
        )
        return [
            (products.to(sums.device) - torch.outer(total, total) / self._sampled_rows) * torch.outer(by, by)
            for products, total, by in groups
        ]

    def mean_output(self, weight: Tensor, scales: Scales) -> Tensor:
        """Return the mean of each output channel, without bias, once the input is centred and smoothed."""
        mean = scales.prepare_input((self._sum / self._positions).cpu().T).T
        groups = getattr(self._module, "groups", 1)
        return (weight.reshape(groups, len(weight) // groups, -1) @ mean.reshape(groups, -1, 1)).flatten()

    def _sample(self, rows: Tensor, count: int) -> Tensor:
        if len(rows) <= count:
            return rows
        return rows[torch.randperm(len(rows), generator=self._random)[:count].to(rows.device)]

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
    root: torch.nn.Module, names: Sequence[str], replay: Callable[[], object], known: dict[str, Moments]
) -> Iterator[tuple[str, Moments]]:
    """Yield the moments of these layers. `known` has those of earlier calls, and receives the new ones.

    `replay` runs the module on the kept calls. The covariances that the GPU has no room for are added up on
    the host, so one pass is enough at any GPU size. Only if the host has no room either are there more
    passes, and then nothing is kept.
    """
    yield from ((name, known[name]) for name in names if name in known)
    passes = _within_host_memory(root, [name for name in names if name not in known])
    for names_of_pass in passes:
        free_bytes, moments = spare_bytes(root) or 0, {}
        for name in names_of_pass:
            free_bytes -= _covariance_bytes(module := layer_module(root, name))
            moments[name] = Moments(module, on_host=free_bytes < 0)
        with observing_inputs(root, {name: moments[name].add for name in names_of_pass}):
            replay()
        for layer_moments in moments.values():
            layer_moments.move_to_host()
        if len(passes) == 1:
            known |= moments
        for name in names_of_pass:
            yield name, moments.pop(name)


def _within_host_memory(root: torch.nn.Module, names: Sequence[str]) -> list[list[str]]:
    """Divide the layers into as few lists as the host can hold the covariances of."""
    passes: list[list[str]] = []
    budget_bytes, free_bytes = spare_host_bytes(), 0
    for name in names:
        if (size := _covariance_bytes(layer_module(root, name))) > free_bytes:
            passes.append([])
            free_bytes = budget_bytes
        passes[-1].append(name)
        free_bytes -= size
    return passes


def _covariance_bytes(module: LayerModule) -> int:
    channels = module.weight.shape[1] * getattr(module, "groups", 1)
    return 4 * channels * min(channels, CHANNEL_GROUP)
