"""Rounding a weight so that each error is made up for by the values that are rounded after it (GPTQ).

ModelOpt's GPTQ takes only Linear layers, and a full second-moment matrix for each. Here a
convolution's is the product of one over channels and one over kernel taps, which is 81 times smaller
for a 3x3 kernel, and needs far fewer calls to estimate.
"""

from collections.abc import Callable, Sequence

import torch

from trtcmp._builder.quantizers import Scales, pack

CHANNEL_GROUP = 2048  # channels make up for each other within groups of this size, which bounds memory
_DAMPING = 0.01
_BLOCK = 64

Rounder = Callable[[torch.Tensor], torch.Tensor]


def round_weight(
    weight: torch.Tensor, scales: Scales, channels: Sequence[torch.Tensor], taps: torch.Tensor
) -> torch.Tensor:
    """The packed weight. `channels` are the input's covariances by group, and `taps` over the kernel."""
    device, one = taps.device, torch.ones((), device=taps.device)
    scale = scales.weight.reshape(-1, 1, 1).to(device)
    steps = weight.to(device).reshape(*weight.shape[:2], -1) / scale
    columns = steps.permute(1, 2, 0)  # channel, tap, output

    def nearest(values: torch.Tensor) -> torch.Tensor:
        return pack(values, one, scales.precision).float()

    across_taps = _compensating(taps, nearest) if len(taps) > 1 else nearest
    groups = zip(columns.split(CHANNEL_GROUP), channels, strict=True)
    rounded = torch.cat([_compensating(covariance, across_taps)(group) for group, covariance in groups])
    return pack(rounded.permute(2, 0, 1).reshape(weight.shape), one, scales.precision).contiguous().cpu()


def _compensating(covariance: torch.Tensor, round_one: Rounder) -> Rounder:
    """Rounds along the first axis, whose entries meet inputs of this covariance."""
    order = covariance.diagonal().argsort(
        descending=True, stable=True
    )  # the weightiest while there is most freedom
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + 1e-20)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    shares = (upper / upper.diagonal()[:, None]).float()  # of row i's error that each later row takes
    restore = order.argsort()

    def round_all(values: torch.Tensor) -> torch.Tensor:
        rows = values[order].reshape(len(order), -1)
        for start in range(0, len(rows), _BLOCK):
            block, end = rows[start : start + _BLOCK], start + _BLOCK
            errors = torch.zeros_like(block)
            for row, error, share in zip(block, errors, shares[start:end, start:end].T, strict=True):
                row.addmv_(errors.T, share, alpha=-1)  # errors that are still to come are zero
                rounded = round_one(row.view(values.shape[1:])).reshape(-1)
                torch.sub(row, rounded, out=error)
                row.copy_(rounded)
            if end < len(rows):
                rows[end:].addmm_(shares[start:end, end:].T, errors, alpha=-1)
        return rows[restore].view(values.shape)

    return round_all
