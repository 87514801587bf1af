"""Choices that trade accuracy against speed. Each is decided by a trial on held-out calls.

A speed-up may add a little error:

- "scales": layers that read one tensor share one weight scale, so that their merged product needs no
  pass to rescale it.
- "attention": long self-attention runs in FP8.
- "outputs": a large FP8 product that an activation follows writes its output in FP8.
- "static": a layer keeps its static scale where per-token scales would cost a kernel or a wider tensor.

Two corrections can cost time, so they must remove a good deal of error:

- "tokens": Linear layers scale each token by its own largest magnitude.
- "smoothing": with those, INT8 layers move part of each input channel's magnitude into their weights.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.nn import functional

from trtcmp._bundle.calls import Tensors
from trtcmp._bundle.manifest import Trial
from trtcmp._config.precisions import FP8, PRECISIONS
from trtcmp._core.graph.editing import operand, readers
from trtcmp._core.graph.epilogue import Offsets
from trtcmp._core.graph.layers import (
    ATTENTION,
    LAYER,
    WIDEST_FUSED_HEAD,
    Shapes,
    all_direct_projections,
    direct_projections,
    layer_span,
    tagged,
    weight_dtype,
)
from trtcmp._core.quantization.corrections import (
    Candidates,
    Denoiser,
    Layers,
    held_out_error,
    trial,
    uncorrected,
)
from trtcmp._core.quantization.modules import observing_inputs
from trtcmp._core.quantization.quantizers import Scales, to_scale, with_token_scales
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._core.quantization.simulation import AttentionScales
from trtcmp._core.quantization.statistics import spread
from trtcmp._core.quantization.workload import MEAN_CALLS, MIN_WORK_SHARE
from trtcmp._util.console import say

LayerCandidates = dict[str, Candidates]

_SHORT_TOKENS = 1024  # At this length, FP8 attention's copies of Q, K and V move as many bytes as it saves.
_FEW_KEYS = 512
_LARGE_OUTPUT = 1 << 20  # values. A pass over fewer takes about as long as its launch.
_ACTIVATION_OPS = ("Gelu", "Erf", "Tanh", "Sigmoid", "Relu")
_LAYOUT_OPS = ("Transpose", "Reshape", "Cast", "Slice", "Split")

_MIN_GAIN_DB = 1.0  # for "tokens" and "smoothing"; more than the noise of any trial
_MAX_SMOOTHING = 32  # up or down, so that a channel which calibration hardly saw cannot dominate


class SpeedupTrials:
    """Runs the speed-up trials of one graph and records them. With no limit or no held-out call, all pass."""

    def __init__(self, denoiser: Denoiser, limit_db: float | None) -> None:
        self.denoiser, self._limit_db = denoiser, limit_db if denoiser.speedup_calls else None
        self.trials: dict[str, Trial] = {}

    def against(
        self, baseline: Layers, offsets: Offsets | None = None
    ) -> Callable[[str, Layers, AttentionScales], bool]:
        """Return `allows(speedup, layers, attentions)`, which holds their error to that of `baseline`."""
        error = partial(held_out_error, self.denoiser, offsets=offsets)
        baseline_error = cache(partial(error, baseline))

        def allows(speedup: str, layers: Layers, attentions: AttentionScales) -> bool:
            return self._limit_db is None or self.decide(speedup, baseline_error(), error(layers, attentions))

        return allows

    def decide(self, speedup: str, before: float, after: float) -> bool:
        """Tell whether a speed-up that takes the error from `before` to `after` is within the limit."""
        if self._limit_db is None:
            return True
        self.trials[speedup] = trial(before, after, self.denoiser.speedup_calls, self._limit_db)
        if not (kept := self.trials[speedup].kept):
            say(f"Leaving out the speed-up {speedup!r}: it takes the error from {before:.3g} to {after:.3g}")
        return kept


def with_shared_scales(graph: ir.Graph, candidates: LayerCandidates, judge: SpeedupTrials) -> LayerCandidates:
    """Apply "scales": give the Linear layers that read one input the largest of their weight scales.

    In FP8 that loses nothing, since its steps are relative. In INT8 it replaces a scale for each channel, so
    it needs a trial, and is only for where no other kernel could apply those scales: large projections with
    no bias that go straight into an attention.
    """
    denoiser, into_attention = judge.denoiser, all_direct_projections(graph)
    scales = {name: layer.base for name, layer in candidates.items()}
    groups = defaultdict(list)
    for name, (node, *later_runs) in tagged(graph, LAYER).items():
        if name not in scales or later_runs or node.op_type == "Conv" or scales[name].smoothing is not None:
            continue
        precision = PRECISIONS[scales[name].precision]
        if precision == FP8 and not scales[name].weight.ndim:
            groups[operand(node), ""].append(name)
        elif precision.integer and node in into_attention and _is_large(denoiser, name):
            groups[operand(node), into_attention[node]].append(name)
    shared = dict(candidates)
    for names in groups.values():
        if largest := torch.stack([_largest_weight_scale(denoiser, n, scales[n]) for n in names]).max():
            shared |= {name: candidates[name].map(partial(replace, weight=largest)) for name in names}
    coarser = any(scales[name].weight.ndim for names in groups.values() for name in names)
    if coarser and not judge.against(uncorrected(candidates))("scales", uncorrected(shared), {}):
        return candidates
    return shared


def _largest_weight_scale(denoiser: Denoiser, name: str, scales: Scales) -> Tensor:
    """Return a layer's largest weight scale, ignoring rows of zeros, whose scale is an arbitrary 1."""
    nonzero_rows = denoiser.module(name).weight.detach().ne(0).any(1).cpu()
    return (scales.weight * nonzero_rows).max()


def _is_large(denoiser: Denoiser, name: str) -> bool:
    return prod(denoiser.shapes[name][:-1]) * len(denoiser.module(name).weight) >= _LARGE_OUTPUT


def with_common_step(scales: Mapping[str, Tensor], sqrt_scale: Tensor) -> dict[str, Tensor]:
    """Adjust an attention's scales so that a merged product can round Q, K and V alike as it writes them.

    Otherwise TensorRT rounds all three unscaled, and then again. `sqrt_scale` multiplies Q and K first.
    """
    step = 2 ** max(scales["query"] / sqrt_scale, scales["key"] / sqrt_scale, scales["value"]).log2().ceil()
    return {**scales, "query": step * sqrt_scale, "key": step * sqrt_scale, "value": step}


def long_attentions(runs: Mapping[str, Sequence[ir.Node]], shapes: Shapes) -> list[str]:
    """Return the attentions that TensorRT fuses in FP8, and that are long enough to gain by it.

    Fewer keys will do if the operands are copied in 16 bits too, as they are after a norm.
    """

    def gains(last: ir.Node, queries: int, keys: int, head_size: int) -> bool:
        enough_keys = keys > _SHORT_TOKENS or (keys >= _FEW_KEYS and not direct_projections(last))
        return queries > _SHORT_TOKENS and enough_keys and head_size <= WIDEST_FUSED_HEAD

    return [name for name, (last, *_) in runs.items() if gains(last, *shapes[name][-3:])]


def with_rounded_outputs(graph: ir.Graph, layers: Layers, denoiser: Denoiser, statistics: Tensors) -> Layers:
    """Apply "outputs", and return only the layers that change.

    An output's amax is the most that inputs within their calibrated activation ranges could give.
    """
    changed = {}
    for name, (node, *later_runs) in tagged(graph, LAYER).items():
        if (layer := layers.get(name)) and not later_runs and _can_output_fp8(denoiser, node, layer.scales):
            reach = statistics[f"amax/{name}"] + (
                0 if layer.scales.centre is None else layer.scales.centre.abs()
            )
            amax = (layer.unrounded(denoiser.module(name)).abs() @ reach).max()
            scale = to_scale(amax, FP8.name, to_torch_dtype(weight_dtype(graph, name)))
            changed[name] = replace(layer, scales=replace(layer.scales, output=scale))
    return changed


def _can_output_fp8(denoiser: Denoiser, node: ir.Node, scales: Scales) -> bool:
    return (
        scales.precision == FP8.name
        and not (scales.weight.ndim or scales.per_token)
        and node.op_type == "MatMul"  # a Gemm's output has its bias already
        and sum(LAYER in user.metadata_props for user in readers(operand(node))) <= 1  # it is not merged
        and _is_large(denoiser, node.metadata_props[LAYER])
        and _feeds_activation(layer_span(node).output)
    )


def _feeds_activation(value: ir.Value) -> bool:
    """Tell whether an activation reads the value, or one half of it as a gate."""
    halves = [half for node in readers(value) if node.op_type in ("Slice", "Split") for half in node.outputs]
    users = [node for tensor in (value, *halves) for node in readers(tensor)]
    return len(halves) <= 2 and any(node.op_type in _ACTIVATION_OPS for node in users)


def choose_token_scales(
    graph: ir.Graph, static: LayerCandidates, recipe: Recipe, statistics: Tensors, judge: SpeedupTrials
) -> tuple[LayerCandidates, dict[str, Trial]]:
    """Decide on "tokens", "smoothing" and "static". Return the layers, and the trials of the first two."""
    denoiser, runs = judge.denoiser, tagged(graph, LAYER)
    dtypes = {  # of the layers that can take per-token scales
        name: to_torch_dtype(weight_dtype(graph, name))
        for name, layer in static.items()
        if runs[name][0].op_type != "Conv" and not PRECISIONS[layer.base.precision].block
    }
    chosen = static | {n: Candidates(with_token_scales(static[n].base, dtype)) for n, dtype in dtypes.items()}
    try_tokens = "tokens" in recipe.corrections and not recipe.per_token
    try_tokens = try_tokens and worth_a_trial(denoiser, dtypes, static)
    try_smoothing = "smoothing" in recipe.corrections
    if not (dtypes and denoiser.speedup_calls and (try_tokens or (recipe.per_token and try_smoothing))):
        return chosen if recipe.per_token else static, {}

    def error(candidates: LayerCandidates) -> float:
        return held_out_error(denoiser, uncorrected(candidates))

    def gains_enough(before: float, after: float) -> Trial:
        return Trial(kept=after < before * 10 ** (-_MIN_GAIN_DB / 20), error_before=before, error_after=after)

    chosen_error = error(chosen)
    trials = {"tokens": gains_enough(error(static), chosen_error)} if try_tokens else {}
    if try_tokens and not trials["tokens"].kept:
        return static, trials

    by_input = defaultdict(list)
    for name in dtypes:
        if PRECISIONS[chosen[name].base.precision].integer and chosen[name].base.smoothing is None:
            by_input[operand(runs[name][0])].append(name)
    if try_smoothing and by_input:
        smoothed = chosen | _smooth(denoiser, chosen, list(by_input.values()), statistics, dtypes)
        trials["smoothing"] = gains_enough(chosen_error, error(smoothed))
        if trials["smoothing"].kept:
            chosen, chosen_error = smoothed, trials["smoothing"].error_after

    if try_tokens and "static" in recipe.speedups:
        costly = dtypes.keys() & _faster_when_static(graph, static, recipe, denoiser)
        mixed = chosen | {name: static[name] for name in costly}
        if costly and judge.decide("static", chosen_error, mixed_error := error(mixed)):
            # The layers that still have per-token scales must be worth it by themselves.
            tokens = {"tokens": gains_enough(trials["tokens"].error_before, mixed_error)}
            return (mixed, trials | tokens) if tokens["tokens"].kept else (static, tokens)
    return chosen, trials


def worth_a_trial(denoiser: Denoiser, names: Iterable[str], quantized: Iterable[str]) -> bool:
    """Tell whether these layers do enough of the quantized work. A plain UNet's few Linear layers do not."""

    def multiply_adds(name: str) -> float:
        module = denoiser.module(name)
        positions = prod(denoiser.shapes[name]) / (module.weight.shape[1] * getattr(module, "groups", 1))
        return positions / prod(getattr(module, "stride", ())) * module.weight.numel()

    return sum(map(multiply_adds, names)) >= MIN_WORK_SHARE * sum(map(multiply_adds, quantized))


def _faster_when_static(
    graph: ir.Graph, candidates: LayerCandidates, recipe: Recipe, denoiser: Denoiser
) -> set[str]:
    """Return the layers directly before or after a fused attention, and those that could output FP8."""
    into_attention, runs = all_direct_projections(graph), tagged(graph, LAYER)

    def is_faster(node: ir.Node, scales: Scales) -> bool:
        return (
            comes_from_attention(operand(node), through_concat=scales.precision == FP8.name)
            # With a weight scale for each channel, a pass follows the product anyway.
            or (node in into_attention and not scales.weight.ndim)
            or ("outputs" in recipe.speedups and _can_output_fp8(denoiser, node, scales))
        )

    return {name for name, layer in candidates.items() if is_faster(runs[name][0], layer.base)}


def comes_from_attention(value: ir.Value, through_concat: bool) -> bool:
    """Tell whether a fused attention could write this value in 8 bits itself, if its scale were static."""
    if (node := value.producer()) is None or ATTENTION in node.metadata_props:
        return node is not None
    if through_concat and node.op_type == "Concat":
        return any(comes_from_attention(piece, through_concat) for piece in filter(None, node.inputs))
    return node.op_type in _LAYOUT_OPS and comes_from_attention(operand(node), through_concat)


def _smooth(
    denoiser: Denoiser,
    candidates: LayerCandidates,
    groups: Sequence[Sequence[str]],
    statistics: Tensors,
    dtypes: Mapping[str, torch.dtype],
) -> LayerCandidates:
    """Share each channel's RMS evenly between an input and the weights that read it.

    The layers of a group have one input, and get the same factors so that their products can still be merged.
    """
    input_squares, smoothed = _input_squares(denoiser, [names[0] for names in groups]), {}
    for names in (names for names in groups if names[0] in input_squares):
        weights = {name: denoiser.module(name).weight.detach().float().cpu() for name in names}
        # Normalized, so that every row counts alike.
        weight_squares = functional.normalize(torch.cat([*weights.values()])).square().sum(0)
        logs = ((weight_squares + 1e-30).log() - (input_squares[names[0]] + 1e-30).log()) / 4
        factors = (logs - logs.median()).exp().clamp(1 / _MAX_SMOOTHING, _MAX_SMOOTHING)
        # The smoothed input must come no nearer to FP16's limit than the input did.
        amax = statistics[f"amax/{names[0]}"]
        factors /= ((amax * factors).max() / amax.max().clamp(1e-30)).clamp(1)
        for name, weight in weights.items():
            scales, smoothing = candidates[name].base, factors.to(dtypes[name]).float()
            weight_scale = to_scale((weight / smoothing).abs().amax(1), scales.precision, dtypes[name])
            smoothed[name] = Candidates(replace(scales, weight=weight_scale, smoothing=smoothing))
    return smoothed


def _input_squares(denoiser: Denoiser, names: Sequence[str]) -> Tensors:
    """Sum the squares of each layer's input by channel. Every token counts alike, as once it is scaled."""
    sums: Tensors = {}

    def add(name: str, x: Tensor) -> None:
        squares = x.float().reshape(-1, x.shape[-1]).square()
        sums[name] = (squares / squares.mean(1, keepdim=True).clamp(1e-30)).sum(0) + sums.get(name, 0)

    with observing_inputs(denoiser.root, {name: partial(add, name) for name in names}):
        denoiser.replay(spread(denoiser.fitting_calls, MEAN_CALLS))
    return {name: total.cpu() for name, total in sums.items()}
