"""One layer's scales and packed weights in each number format, by ModelOpt's quantizers and algorithms."""

import contextlib
import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.calib import MseCalibrator
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from trtcmp._config.precisions import FP8, LEAST_BLOCK_SCALE, NVFP4, PRECISIONS, TOKEN_FLOOR
from trtcmp._core.graph.operators import nearest_fp4
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._core.quantization.statistics import bin_magnitudes

# The code that a block's largest value may take. Towards 4 the steps below it are more even.
_LARGEST_CODES = (6, 7, 6.5, 5.5, 5, 4.5, 4, 3.7)

Packed = dict[str, torch.Tensor]  # a "weight" of codes; in NVFP4, also the scales of its "blocks"

# Ranges to try, as multiples of the largest value. FP8 can gain from a grid that is shifted upwards.
_MSE_SEARCH = {"step_size": 0.02, "start_multiplier": 0.3, "stop_multiplier": 1.3}
_DEAD = 2**-24  # ModelOpt and TensorRT both treat smaller ranges as nothing
_UNCLIPPED_CALLS = 0.8  # the share of a trajectory, from its start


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


@dataclass(frozen=True)
class Scales:
    """FP32 tensors whose values the graph's dtype holds exactly."""

    precision: str
    input: torch.Tensor
    weight: torch.Tensor  # of rank 0, or one for each output channel
    smoothing: torch.Tensor | None
    output: torch.Tensor | None = None  # of the product before its bias, where that is rounded too
    per_token: bool = False  # then `input` is for a token that was brought within -1 and 1

    def tensors(self) -> dict[str, torch.Tensor]:
        """As a bundle's scales file has them."""
        found = {"token_scale" if self.per_token else "input_scale": self.input, "weight_scale": self.weight}
        found_or_not = {"smoothing": self.smoothing, "output_scale": self.output}
        return found | {name: tensor for name, tensor in found_or_not.items() if tensor is not None}

    @classmethod
    def stored(cls, precision: str, tensors: Mapping[str, torch.Tensor], layer: str) -> "Scales":
        token, static, weight, smoothing, output = (
            tensors.get(f"{layer}.{field}")
            for field in ("token_scale", "input_scale", "weight_scale", "smoothing", "output_scale")
        )
        scale = static if token is None else token
        assert scale is not None and weight is not None
        return cls(precision, scale, weight, smoothing, output, per_token=token is not None)

    def arrays(self) -> dict[str, Any]:
        """As a PackedLayer has them."""
        arrays = {name: tensor.numpy() for name, tensor in replace(self, per_token=False).tensors().items()}
        return arrays | {"per_token": self.per_token}

    @property
    def centred(self) -> bool:
        """Even steps are wasted on the side that a token does not reach. FP8's are not."""
        return self.per_token and PRECISIONS[self.precision].integer

    def smoothed(self, weight: torch.Tensor) -> torch.Tensor:
        return weight if self.smoothing is None else weight / self.smoothing.to(weight.device)

    def smooth_input(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.smoothing is None else x * self.smoothing.to(x.device)

    def round_input(self, x: torch.Tensor, rounding: Callable[..., Any] | None = None) -> torch.Tensor:
        x, rounded = self.smooth_input(x), partial(rounding or round_trip, precision=self.precision)
        if not self.per_token:
            return rounded(x, self.input)
        scale, centre = self.of_tokens(x)
        return rounded((x / scale).sub_(centre), self.input).add_(centre).mul_(scale)

    def of_tokens(self, smoothed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each one's scale, and its centre in units of that."""
        least, most = smoothed.aminmax(dim=-1, keepdim=True)
        above, below = ((side / (1 + self.centred)).clamp_(TOKEN_FLOOR) for side in (most, -least))
        scale = above + below if self.centred else torch.maximum(above, below)
        return scale, (above - below) / scale * self.centred

    def round_output(self, y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.output is None:
            return y
        offset = 0 if bias is None else bias.float()
        return (round_trip(y.float() - offset, self.output, self.precision) + offset).to(y.dtype)


def fake_quantize(x: torch.Tensor, scale: torch.Tensor, precision: str) -> torch.Tensor:
    """`x` as ModelOpt rounds it. `scale` is of rank 0, or runs along the first axis."""
    number = PRECISIONS[precision]
    if number.block:
        return as_modelopt_rounds(x, scale)
    quantizer = TensorQuantizer(
        QuantizerAttributeConfig(num_bits=number.bits, axis=0 if scale.ndim else None)
    )
    quantizer.amax = _along_rows(scale.to(x.device), x) * number.largest
    return quantizer(x)


def nearest(steps: torch.Tensor, precision: str) -> torch.Tensor:
    """The codes, in the type that holds them. It may write into `steps`."""
    number = PRECISIONS[precision]
    if number.block:
        return nearest_fp4(steps).to(getattr(torch, FP8.dtype))
    steps = steps.round_() if number.integer else steps
    return steps.clamp_(-number.largest - number.integer, number.largest).to(getattr(torch, number.dtype))


def pack(weight: torch.Tensor, scale: torch.Tensor, precision: str) -> Packed:
    blocks = {"blocks": block_scales(weight, scale)} if PRECISIONS[precision].block else {}
    return {"weight": nearest(weight / _steps(blocks, scale, weight), precision), **blocks}


def unpack(packed: Packed, scale: torch.Tensor) -> torch.Tensor:
    return packed["weight"].float().mul_(_steps(packed, scale, packed["weight"]))


def round_trip(x: torch.Tensor, scale: torch.Tensor, precision: str) -> torch.Tensor:
    return unpack(pack(x, scale, precision), scale)


def with_token_scales(scales: Scales, dtype: torch.dtype) -> Scales:
    return replace(scales, input=to_scale(torch.tensor(1.0), scales.precision, dtype), per_token=True)


def with_tighter_input(
    scales: Scales, by_call: torch.Tensor, histogram: torch.Tensor, dtype: torch.dtype
) -> Scales:
    """`by_call` has the input's largest magnitude at each call of a trajectory.

    INT8's step grows with its range, which a few outliers of the last steps often set. Clipping those
    touches only details, while any clipping in the first steps changes the whole picture. FP8's step
    does not grow, so its range goes to where rounding and clipping together cost least.
    """
    if scales.smoothing is not None:  # the statistics are of the input before it
        return scales
    if PRECISIONS[scales.precision].integer:
        amax = by_call[: math.ceil(_UNCLIPPED_CALLS * len(by_call))].max()
    else:
        amax = _least_squares(bin_magnitudes(), by_call.max(), scales.precision, histogram.float())
    return replace(scales, input=to_scale(amax, scales.precision, dtype))


def to_scale(amax: torch.Tensor, precision: str, dtype: torch.dtype) -> torch.Tensor:
    """The nearest scale that `dtype` holds without cutting the range short. A dead range gets 1."""
    number = PRECISIONS[precision]
    if number.block:  # it stays in FP32, and under it the largest block takes the largest FP8 scale
        return torch.where(amax > _DEAD, amax.float() / (number.largest * FP8.largest), 1.0).reshape(())
    exact = amax.float() / number.largest
    scale = exact.to(dtype)
    # Below FP16's normal numbers the nearest scale can be far too small, or zero.
    larger = torch.nextafter(scale, torch.full_like(scale, torch.inf))
    return torch.where(amax > _DEAD, torch.where(scale < exact * 0.995, larger, scale).float(), 1.0)


def choose_scales(
    weight: torch.Tensor,
    amax: torch.Tensor,
    histogram: torch.Tensor,
    recipe: Recipe,
    precision: str,
    dtype: torch.dtype,
) -> Scales:
    """`amax` has the largest magnitude of each input channel, and `histogram` counts magnitudes."""
    smoothing = None
    if recipe.smoothquant_alpha is not None and weight.ndim == 2:
        smoothing = _smoothquant(weight, amax, recipe.smoothquant_alpha).to(dtype).float()
        weight, amax = weight / smoothing, amax * smoothing
    per_channel = PRECISIONS[precision].weight_scales == "channel" or recipe.fp8_per_channel
    weight_amax = weight.flatten(1).abs().amax(1) if per_channel else weight.abs().amax()
    input_amax = amax.max()
    if recipe.ranges == "percentile" and recipe.percentile < 100:
        reached = torch.searchsorted(histogram.cumsum(0), histogram.sum().double() * recipe.percentile / 100)
        input_amax = torch.minimum(bin_magnitudes()[reached], input_amax)
    elif recipe.ranges == "mse":
        input_amax = _least_squares(bin_magnitudes(), input_amax, precision, histogram.float())
        weight_amax = _least_squares(weight.flatten(1), weight_amax, precision, 1.0)
    input_scale, weight_scale = (to_scale(each, precision, dtype) for each in (input_amax, weight_amax))
    return Scales(precision, input_scale, weight_scale, smoothing)


def _steps(packed: Packed, scale: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return steps_of(packed["blocks"], scale) if "blocks" in packed else _along_rows(scale, x)


def _along_rows(scale: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return scale.reshape(-1, *[1] * (x.ndim - 1)) if scale.ndim else scale


def _least_squares(x: torch.Tensor, amax: torch.Tensor, precision: str, counts: Any) -> torch.Tensor:
    largest = PRECISIONS[precision].largest
    calibrator = MseCalibrator(
        amax,
        axis=0 if amax.ndim else None,
        quant_func=lambda values, tried: fake_quantize(values, tried / largest, precision),
        error_func=lambda values, rounded: (values - rounded) ** 2 * counts,
        **_MSE_SEARCH,
    )
    calibrator.collect(x)
    return calibrator.compute_amax()


def _smoothquant(weight: torch.Tensor, amax: torch.Tensor, alpha: float) -> torch.Tensor:
    """ModelOpt's factors for a copy of the layer, which it calibrates on the channels' ranges."""
    if len(amax) == 1:
        return torch.ones(1)
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone())
    config = {**mtq.INT8_SMOOTHQUANT_CFG, "algorithm": {"method": "smoothquant", "alpha": alpha}}
    with contextlib.redirect_stdout(io.StringIO()):
        smoothed = mtq.quantize(torch.nn.Sequential(layer), config, lambda model: model(amax[None]))
    return torch.where(amax > 0, smoothed[0].input_quantizer.pre_quant_scale.flatten(), 1.0)
