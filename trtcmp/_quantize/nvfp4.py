"""NVFP4's blocks in PyTorch. Codes and block scales are both held as FP8, which has every code."""

import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from trtcmp._formats.precisions import FP8, LEAST_BLOCK_SCALE, NVFP4
from trtcmp._graph.operators import nearest_fp4

# The code that a block's largest value may take. Towards 4 the steps below it are more even.
_LARGEST_CODES = (6, 7, 6.5, 5.5, 5, 4.5, 4, 3.7)


def block_scales(x: torch.Tensor, scale: torch.Tensor, largest: float = NVFP4.largest) -> torch.Tensor:
    wanted = _blocks(x).abs().amax(-1) / (largest * scale)
    return wanted.masked_fill_(wanted == 0, 1).clamp_(LEAST_BLOCK_SCALE, FP8.largest).to(torch.float8_e4m3fn)


def steps_of(blocks: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """What each code is multiplied by."""
    return (blocks.float() * scale).repeat_interleave(NVFP4.block, -1)


def searched_block_scales(weight: torch.Tensor, scale: torch.Tensor, energy: torch.Tensor) -> torch.Tensor:
    """Those with the least error, where each column counts by the `energy` of its input."""
    best = least = None
    for largest in _LARGEST_CODES:
        tried = block_scales(weight, scale, largest).float()
        steps = steps_of(tried, scale)
        error = _blocks((nearest_fp4(weight / steps).mul_(steps) - weight).square_().mul_(energy)).sum(-1)
        best = tried if best is None or least is None else torch.where(error < least, tried, best)
        least = error if least is None else torch.minimum(error, least)
    assert best is not None
    return best.to(torch.float8_e4m3fn)


def as_modelopt_rounds(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    packed, blocks, _ = NVFP4QTensor.quantize(x, NVFP4.block, weights_scaling_factor_2=scale)
    return packed.dequantize(torch.float32, scale=blocks, double_scale=scale, block_sizes={-1: NVFP4.block})


def _blocks(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, NVFP4.block))
