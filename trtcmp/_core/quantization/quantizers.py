"""Choosing one layer's scales, and rounding tensors with them, in each number format.

A "code" is a value that the format holds, and a "step" is what a code is multiplied by. `fake_quantize` is
ModelOpt's rounding, which graphs are checked against. `pack` and `round_trip` are the faster equivalents
that produce the stored weights.
"""

import contextlib
import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.calib import MseCalibrator
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torch import Tensor

from trtcmp._config.precisions import FP8, LEAST_BLOCK_SCALE, NVFP4, PRECISIONS, TOKEN_FLOOR
from trtcmp._core.graph.operators import nearest_fp4
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._core.quantization.statistics import bin_magnitudes

Packed = dict[str, Tensor]  # the codes under "weight", and in NVFP4 the block scales under "blocks"

# The codes that an NVFP4 block's largest value is tried at. Near 4, the codes below it are more even.
_LARGEST_CODES = (6, 7, 6.5, 5.5, 5, 4.5, 4, 3.7)
# The amax values to try, as multiples of the largest magnitude. FP8 can gain from a grid shifted upwards.
_MSE_SEARCH = {"step_size": 0.02, "start_multiplier": 0.3, "stop_multiplier": 1.3}
_DEAD_AMAX = 2**-24  # ModelOpt and TensorRT both treat a smaller amax as zero
_LEAST_FP8_RANGE_GAIN = 0.2  # the share of an input's squared error that another amax must remove
_UNCLIPPED_SHARE = 0.8  # of a trajectory's calls, counted from its start


def fake_quantize(x: Tensor, scale: Tensor, precision: str) -> Tensor:
    """Quantize and dequantize `x` with ModelOpt. `scale` is a scalar, or runs along the first axis."""
    number = PRECISIONS[precision]
    if number.block:
        codes, blocks, _ = NVFP4QTensor.quantize(x, NVFP4.block, weights_scaling_factor_2=scale)
        return codes.dequantize(
            torch.float32, scale=blocks, double_scale=scale, block_sizes={-1: NVFP4.block}
        )
    quantizer = TensorQuantizer(
        QuantizerAttributeConfig(num_bits=number.bits, axis=0 if scale.ndim else None)
    )
    quantizer.amax = _along_rows(scale.to(x.device), x) * number.largest
    return quantizer(x)


def nearest(x: Tensor, precision: str) -> Tensor:
    """Round `x`, which is in units of the step and may be overwritten, to codes. FP4's are held in FP8."""
    number = PRECISIONS[precision]
    if number.block:
        return nearest_fp4(x).to(torch.float8_e4m3fn)
    x, smallest = (x.round_(), -number.largest - 1) if number.integer else (x, -number.largest)
    return x.clamp_(smallest, number.largest).to(getattr(torch, number.dtype))


def pack(weight: Tensor, scale: Tensor, precision: str) -> Packed:
    blocks = {"blocks": _block_scales(weight, scale)} if PRECISIONS[precision].block else {}
    return {"weight": nearest(weight / _steps(blocks, scale, weight), precision), **blocks}


def unpack(packed: Packed, scale: Tensor) -> Tensor:
    return packed["weight"].float().mul_(_steps(packed, scale, packed["weight"]))


def round_trip(x: Tensor, scale: Tensor, precision: str) -> Tensor:
    return unpack(pack(x, scale, precision), scale)


def _steps(packed: Packed, scale: Tensor, x: Tensor) -> Tensor:
    return block_steps(packed["blocks"], scale) if "blocks" in packed else _along_rows(scale, x)


def _along_rows(scale: Tensor, x: Tensor) -> Tensor:
    return scale.reshape(-1, *[1] * (x.ndim - 1)) if scale.ndim else scale


def block_steps(block_scales: Tensor, scale: Tensor) -> Tensor:
    """Return the step of each value in an NVFP4 tensor."""
    return (block_scales.float() * scale).repeat_interleave(NVFP4.block, -1)


def search_block_scales(weight: Tensor, scale: Tensor, energy: Tensor) -> Tensor:
    """Find the NVFP4 block scales with the least error, weighting each column by its input's `energy`."""

    def attempt(largest_code: float) -> tuple[Tensor, Tensor]:
        scales = _block_scales(weight, scale, largest_code).float()
        steps = block_steps(scales, scale)
        errors = (nearest_fp4(weight / steps).mul_(steps) - weight).square_().mul_(energy)
        return scales, errors.unflatten(-1, (-1, NVFP4.block)).sum(-1)

    best, least_error = attempt(_LARGEST_CODES[0])
    for scales, error in map(attempt, _LARGEST_CODES[1:]):
        best, least_error = torch.where(error < least_error, scales, best), torch.minimum(error, least_error)
    return best.to(torch.float8_e4m3fn)


def _block_scales(x: Tensor, scale: Tensor, largest_code: float = NVFP4.largest) -> Tensor:
    exact = x.unflatten(-1, (-1, NVFP4.block)).abs().amax(-1) / (largest_code * scale)
    return exact.masked_fill_(exact == 0, 1).clamp_(LEAST_BLOCK_SCALE, FP8.largest).to(torch.float8_e4m3fn)


@dataclass(frozen=True)
class Scales:
    """One layer's scales, as FP32 tensors whose values the graph's dtype holds exactly."""

    precision: str
    input: Tensor
    weight: Tensor  # a scalar, or one for each output channel
    smoothing: Tensor | None  # multiplies each input channel; the weight is divided by it
    output: Tensor | None = None  # if the product is quantized too, before its bias
    per_token: bool = False  # each token is scaled into [-1, 1] before `input` applies
    centre: Tensor | None = None  # is subtracted from each input channel; the bias makes up for it

    def tensors(self) -> dict[str, Tensor]:
        """Return the scales by their field names in a bundle's scales file."""
        fields = {
            "token_scale" if self.per_token else "input_scale": self.input,
            "weight_scale": self.weight,
            "smoothing": self.smoothing,
            "centre": self.centre,
            "output_scale": self.output,
        }
        return {field: tensor for field, tensor in fields.items() if tensor is not None}

    @classmethod
    def stored(cls, precision: str, tensors: Mapping[str, Tensor], layer: str) -> "Scales":
        """Read a layer's scales from the tensors of a bundle's scales file."""
        per_token = f"{layer}.token_scale" in tensors
        return cls(
            precision,
            input=tensors[f"{layer}.token_scale" if per_token else f"{layer}.input_scale"],
            weight=tensors[f"{layer}.weight_scale"],
            smoothing=tensors.get(f"{layer}.smoothing"),
            output=tensors.get(f"{layer}.output_scale"),
            per_token=per_token,
            centre=tensors.get(f"{layer}.centre"),
        )

    @property
    def centres_tokens(self) -> bool:
        """Whether each token is centred too. INT8 would waste codes on a sign that a token hardly has."""
        return self.per_token and PRECISIONS[self.precision].integer

    def smooth_weight(self, weight: Tensor) -> Tensor:
        return weight if self.smoothing is None else weight / self.smoothing.to(weight.device)

    def prepare_input(self, x: Tensor) -> Tensor:
        """Centre and smooth an input, as the graph does before it quantizes it."""
        x = x if self.centre is None else x - self.centre.to(x.device)
        return x if self.smoothing is None else x * self.smoothing.to(x.device)

    def round_input(
        self, x: Tensor, rounding: Callable[[Tensor, Tensor, str], Tensor] = round_trip
    ) -> Tensor:
        """Prepare, quantize and dequantize an input as the graph does."""
        x = self.prepare_input(x)
        if not self.per_token:
            return rounding(x, self.input, self.precision)
        scale, centre = self.token_scales(x)
        return rounding((x / scale).sub_(centre), self.input, self.precision).add_(centre).mul_(scale)

    def token_scales(self, smoothed: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's scale, and its centre in units of that scale."""
        low, high = smoothed.aminmax(dim=-1, keepdim=True)
        above, below = (
            (reach / (2 if self.centres_tokens else 1)).clamp_(TOKEN_FLOOR) for reach in (high, -low)
        )
        scale = above + below if self.centres_tokens else torch.maximum(above, below)
        return scale, (above - below) / scale * self.centres_tokens

    def round_output(self, y: Tensor, bias: Tensor | None) -> Tensor:
        """Quantize and dequantize the product within a layer's output, if the layer has an output scale."""
        if self.output is None:
            return y
        offset = 0 if bias is None else bias.float()
        return (round_trip(y.float() - offset, self.output, self.precision) + offset).to(y.dtype)


def to_scale(amax: Tensor, precision: str, dtype: torch.dtype) -> Tensor:
    """Return the scale for an amax: the nearest that `dtype` holds without clipping, or 1 if amax is zero."""
    number = PRECISIONS[precision]
    if number.block:  # It stays in FP32, and gives the largest block the largest FP8 scale.
        return torch.where(amax > _DEAD_AMAX, amax.float() / (number.largest * FP8.largest), 1.0).reshape(())
    exact = amax.float() / number.largest
    scale = exact.to(dtype)
    # Below FP16's normal numbers the nearest scale can be far too small, or zero.
    larger = torch.nextafter(scale, torch.full_like(scale, torch.inf))
    return torch.where(amax > _DEAD_AMAX, torch.where(scale < exact * 0.995, larger, scale).float(), 1.0)


def choose_scales(
    weight: Tensor, amax: Tensor, histogram: Tensor, recipe: Recipe, precision: str, dtype: torch.dtype
) -> Scales:
    """Choose INT8 or FP8 scales by the recipe, from the input's `amax` by channel and its histogram."""
    smoothing = None
    if recipe.smoothquant_alpha is not None and weight.ndim == 2:
        smoothing = _smoothquant(weight, amax, recipe.smoothquant_alpha).to(dtype).float()
        weight, amax = weight / smoothing, amax * smoothing
    per_channel = PRECISIONS[precision].weight_scales == "channel" or recipe.fp8_per_channel
    weight_amax = weight.flatten(1).abs().amax(1) if per_channel else weight.abs().amax()
    input_amax = amax.max()
    if recipe.ranges == "percentile" and recipe.percentile < 100:
        last_bin = torch.searchsorted(histogram.cumsum(0), histogram.sum().double() * recipe.percentile / 100)
        input_amax = torch.minimum(bin_magnitudes()[last_bin], input_amax)
    elif recipe.ranges == "mse":
        input_amax = _mse_amax(bin_magnitudes(), input_amax, precision, histogram.float())
        weight_amax = _mse_amax(weight.flatten(1), weight_amax, precision)
    return Scales(
        precision, to_scale(input_amax, precision, dtype), to_scale(weight_amax, precision, dtype), smoothing
    )


def with_token_scales(scales: Scales, dtype: torch.dtype) -> Scales:
    return replace(scales, input=to_scale(torch.tensor(1.0), scales.precision, dtype), per_token=True)


def with_tighter_input(
    scales: Scales, amax_by_call: Tensor, histogram: Tensor, dtype: torch.dtype
) -> Scales | None:
    """Apply the "ranges" correction, which narrows the input's activation range. None means no change.

    INT8's step grows with the amax, which a few outliers in the last denoising steps often set. Clipping
    those changes only details, while any clipping in the first steps changes the entire image. FP8's step
    does not grow, so its amax goes to where rounding and clipping together cost least.
    """
    if scales.smoothing is not None:  # the statistics describe the input before smoothing
        return None
    if PRECISIONS[scales.precision].integer:
        amax = amax_by_call[: math.ceil(_UNCLIPPED_SHARE * len(amax_by_call))].max()
        return replace(scales, input=to_scale(amax, scales.precision, dtype))
    values, counts = bin_magnitudes(), histogram.float()
    scale = to_scale(_mse_amax(values, amax_by_call.max(), scales.precision, counts), scales.precision, dtype)
    before, after = (
        (round_trip(values, s, scales.precision) - values).square() @ counts for s in (scales.input, scale)
    )
    return replace(scales, input=scale) if after < (1 - _LEAST_FP8_RANGE_GAIN) * before else None


def _mse_amax(x: Tensor, amax: Tensor, precision: str, counts: Tensor | float = 1.0) -> Tensor:
    """Search around `amax` for the one with the least squared error, where `counts` weights each value."""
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


def _smoothquant(weight: Tensor, amax: Tensor, alpha: float) -> Tensor:
    """Get ModelOpt's SmoothQuant factors, by calibrating a copy of the layer on the channels' amax."""
    if len(amax) == 1:
        return torch.ones(1)
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone())
    config = {**mtq.INT8_SMOOTHQUANT_CFG, "algorithm": {"method": "smoothquant", "alpha": alpha}}
    with contextlib.redirect_stdout(io.StringIO()):
        smoothed = mtq.quantize(torch.nn.Sequential(layer), config, lambda model: model(amax[None]))
    return torch.where(amax > 0, smoothed[0].input_quantizer.pre_quant_scale.flatten(), 1.0)
