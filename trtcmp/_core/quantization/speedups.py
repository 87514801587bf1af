"""Choices that trade accuracy against speed, such as per-token scales. Each one must win a held-out trial.

- "scales": layers that read one tensor share one weight scale, so that their merged product needs no
  pass to rescale it.
- "static": a layer keeps its static scale where one by token would cost a kernel or a wider tensor.
- "attention": long self-attention runs in FP8.
- "outputs": a large FP8 product that an activation follows answers in FP8.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from math import prod

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch.nn import functional

from trtcmp._bundle.calls import Tensors
from trtcmp._bundle.manifest import Trial
from trtcmp._config.precisions import FP8, PRECISIONS
from trtcmp._core.graph.editing import operand, readers
from trtcmp._core.graph.epilogue import Offsets
from trtcmp._core.graph.layers import (
    ATTENTION,
    LAYER,
    Shapes,
    bare_projections,
    layer_span,
    tagged,
    weight_dtype,
)
from trtcmp._core.graph.qdq import comes_from_attention
from trtcmp._core.quantization.corrections import Candidates, Denoiser, Layers, held_out_error, trial
from trtcmp._core.quantization.quantizers import Scales, to_scale, with_token_scales
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._core.quantization.simulation import Attentions, QuantizedLayer
from trtcmp._core.quantization.statistics import is_held_out, spread
from trtcmp._util.console import say

# At this length, FP8 attention's copies of Q, K and V move as many bytes as it saves.
_SHORT_TOKENS = 1024
_WIDEST_FUSED_HEAD = 256
_LARGE_OUTPUT = 1 << 20  # values. A pass over fewer takes about as long as its launch.
_ACTIVATIONS = ("Gelu", "Erf", "Tanh", "Sigmoid", "Relu")

Choice = dict[str, Candidates]

_WORTH_DB = 1.0  # they can cost a kernel, so their bar is higher than the noise of any trial
_SMOOTHING_CALLS = 16
_MOST_SMOOTHING = 32  # either way, so that a channel that calibration hardly saw cannot take over


class SpeedupTrials:
    """Runs the trials of one graph, and keeps their results."""

    def __init__(self, denoiser: Denoiser, limit_db: float | None) -> None:
        self.denoiser, self._limit_db = denoiser, limit_db
        self.trials: dict[str, Trial] = {}

    def against(
        self, plain: Layers, offsets: Offsets | None = None
    ) -> Callable[[str, Layers, Attentions], bool]:
        """Tests whether a speed-up, with those kept before it, is within the limit of `plain`'s error."""
        error = partial(held_out_error, self.denoiser, offsets=offsets)
        plain_error = cache(partial(error, plain, {}))

        def allows(name: str, layers: Layers, attentions: Attentions) -> bool:
            if self._limit_db is None or (before := plain_error()) is None:
                return True
            return self.decide(name, before, error(layers, attentions))

        return allows

    def decide(self, name: str, before: float, after: float | None) -> bool:
        if self._limit_db is None or after is None:
            return True
        self.trials[name] = trial(before, after, self.denoiser.speedup_calls, self._limit_db)
        if not (kept := self.trials[name].kept):
            say(f"Leaving out the speed-up {name!r}: it takes the error from {before:.3g} to {after:.3g}")
        return kept


def faster_when_static(
    graph: ir.Graph, candidates: Mapping[str, Candidates], recipe: Recipe, denoiser: Denoiser
) -> set[str]:
    """The layers that a fused attention writes to or reads from directly, and those that answer in FP8."""
    bare = {node for runs in tagged(graph, ATTENTION).values() for node in bare_projections(runs[0])}
    found = set()
    for name, (node, *_) in tagged(graph, LAYER).items():
        if name not in candidates:
            continue
        own = candidates[name].own
        in_fp8 = own.precision == FP8.name
        if (
            comes_from_attention(operand(node), ["Concat"] * in_fp8)
            or (node in bare and not own.weight.ndim)  # by channel, its product has a pass after it anyway
            or ("outputs" in recipe.speedups and _can_answer_in_fp8(denoiser, node, own))
        ):
            found.add(name)
    return found


def long_attentions(names: Iterable[str], shapes: Shapes) -> list[str]:
    """Those that the compiler fuses in FP8, and that gain by it."""
    sizes = {name: shapes[name][-3:] for name in names}
    return [
        name
        for name, (queries, keys, head) in sizes.items()
        if min(queries, keys) > _SHORT_TOKENS and head <= _WIDEST_FUSED_HEAD
    ]


def with_shared_scales(
    graph: ir.Graph, candidates: Mapping[str, Candidates], judge: SpeedupTrials
) -> dict[str, Candidates]:
    """In FP8, for all Linear layers with one input: its steps are relative, so a larger scale loses nothing.

    In INT8 it replaces a scale by channel, so it is only for where nothing else could take that scale in:
    large projections with no bias that go straight into an attention.
    """
    denoiser, scales = judge.denoiser, {name: each.own for name, each in candidates.items()}
    into = {
        node: name for name, runs in tagged(graph, ATTENTION).items() for node in bare_projections(runs[0])
    }
    groups = defaultdict(list)
    for name, (node, *others) in tagged(graph, LAYER).items():
        own = scales.get(name)
        if own is None or others or node.op_type == "Conv" or own.smoothing is not None:
            continue
        if own.precision == FP8.name and not own.weight.ndim:
            groups[operand(node), ""].append(name)
        elif PRECISIONS[own.precision].integer and node in into and _is_large(denoiser, name):
            groups[operand(node), into[node]].append(name)
    shared = dict(candidates)
    for names in groups.values():
        largest = torch.stack([_of_whole_weight(denoiser, name, scales[name]) for name in names]).max()
        shared |= {name: candidates[name].with_weight_scale(largest) for name in names if largest}
    without, layers = (
        {name: QuantizedLayer(c.own) for name, c in each.items()} for each in (candidates, shared)
    )
    coarser = any(scales[name].weight.ndim for names in groups.values() for name in names)
    return shared if not coarser or judge.against(without)("scales", layers, {}) else dict(candidates)


def _of_whole_weight(denoiser: Denoiser, name: str, scales: Scales) -> torch.Tensor:
    """A row of zeros has a scale of 1, which says nothing of the others."""
    live = denoiser.module(name).weight.detach().ne(0).any(1).cpu()
    return (scales.weight * live).max()


def with_one_step(scales: Mapping[str, torch.Tensor], root: torch.Tensor) -> dict[str, torch.Tensor]:
    """An attention's scales, such that a merged product can round Q, K and V alike as it writes them.

    Otherwise the compiler rounds all three unscaled, and then again. `root` multiplies Q and K first.
    """
    step = 2 ** max(scales["query"] / root, scales["key"] / root, scales["value"]).log2().ceil()
    return {**scales, "query": step * root, "key": step * root, "value": step}


def with_rounded_outputs(graph: ir.Graph, layers: Layers, denoiser: Denoiser, statistics: Tensors) -> Layers:
    """The layers that change. Their range is the most that inputs within their own ranges can give."""
    changed = {}
    for name, (node, *others) in tagged(graph, LAYER).items():
        layer = layers.get(name)
        if layer and not others and _can_answer_in_fp8(denoiser, node, layer.scales):
            amax = (layer.unrounded(denoiser.module(name)).abs() @ statistics[f"amax/{name}"]).max()
            scale = to_scale(amax, FP8.name, to_torch_dtype(weight_dtype(graph, name)))
            changed[name] = replace(layer, scales=replace(layer.scales, output=scale))
    return changed


def _can_answer_in_fp8(denoiser: Denoiser, node: ir.Node, scales: Scales) -> bool:
    if scales.precision != FP8.name or scales.weight.ndim or scales.per_token:
        return False
    merged = sum(LAYER in each.metadata_props for each in readers(operand(node))) > 1
    alone = node.op_type == "MatMul" and not merged  # a Gemm's result has its bias already
    return (
        alone and _is_large(denoiser, node.metadata_props[LAYER]) and _is_activated(layer_span(node).output)
    )


def _is_large(denoiser: Denoiser, name: str) -> bool:
    return prod(denoiser.shapes[name][:-1]) * len(denoiser.module(name).weight) >= _LARGE_OUTPUT


def _is_activated(value: ir.Value) -> bool:
    """Directly, or as the gate of two halves."""
    halves = [half for node in readers(value) if node.op_type in ("Slice", "Split") for half in node.outputs]
    users = [node for each in (value, *halves) for node in readers(each)]
    return len(halves) <= 2 and any(node.op_type in _ACTIVATIONS for node in users)


def choose_token_scales(
    graph: ir.Graph, static: Choice, recipe: Recipe, statistics: Tensors, judge: SpeedupTrials
) -> tuple[Choice, dict[str, Trial]]:
    denoiser, runs = judge.denoiser, tagged(graph, LAYER)
    dtypes = {
        name: to_torch_dtype(weight_dtype(graph, name))
        for name, each in static.items()
        if runs[name][0].op_type != "Conv" and not PRECISIONS[each.own.precision].block
    }
    chosen = static | {name: Candidates(with_token_scales(static[name].own, dtypes[name])) for name in dtypes}
    on_trial = "tokens" in recipe.corrections and not recipe.per_token
    plain = chosen if recipe.per_token else static
    if not (dtypes and (on_trial or (recipe.per_token and "smoothing" in recipe.corrections))):
        return plain, {}

    def error(choice: Choice) -> float | None:
        return held_out_error(denoiser, {n: QuantizedLayer(each.own) for n, each in choice.items()}, {}, None)

    def trial(before: float | None, after: float | None) -> Trial:
        assert before is not None and after is not None
        return Trial(kept=after < before * 10 ** (-_WORTH_DB / 20), error_before=before, error_after=after)

    if (least := error(chosen)) is None:
        return plain, {}
    trials = {"tokens": trial(error(static), least)} if on_trial else {}
    if on_trial and not trials["tokens"].kept:
        return static, trials

    groups = defaultdict(list)
    for name in dtypes if "smoothing" in recipe.corrections else ():
        if PRECISIONS[chosen[name].own.precision].integer and chosen[name].own.smoothing is None:
            groups[operand(runs[name][0])].append(name)
    if groups:
        smoothed = chosen | _smoothed(denoiser, chosen, list(groups.values()), statistics, dtypes)
        trials["smoothing"] = trial(least, error(smoothed))
        if trials["smoothing"].kept:
            chosen, least = smoothed, trials["smoothing"].error_after

    if on_trial and "static" in recipe.speedups:
        costly = dtypes.keys() & faster_when_static(graph, static, recipe, denoiser)
        fewer = chosen | {name: static[name] for name in costly}
        if costly and judge.decide("static", least, found := error(fewer)):
            trials["tokens"] = trial(trials["tokens"].error_before, found)
            chosen = fewer if trials["tokens"].kept else static
            trials = trials if trials["tokens"].kept else {"tokens": trials["tokens"]}
    return chosen, trials


def _smoothed(
    denoiser: Denoiser,
    chosen: Choice,
    groups: Sequence[Sequence[str]],
    statistics: Tensors,
    dtypes: Mapping[str, torch.dtype],
) -> Choice:
    """Each channel's RMS is shared evenly between an input and the weights that read it.

    A group has one input, and so gets one set of factors: its products can still be merged.
    """
    squares, changed = _input_squares(denoiser, [names[0] for names in groups]), {}
    for names in (names for names in groups if names[0] in squares):
        weights = {name: denoiser.module(name).weight.detach().float().cpu() for name in names}
        of_weights = functional.normalize(torch.cat([*weights.values()])).square().sum(0)  # rows count alike
        logs = ((of_weights + 1e-30).log() - (squares[names[0]] + 1e-30).log()) / 4
        factors = (logs - logs.median()).exp().clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)
        amax = statistics[f"amax/{names[0]}"]
        factors /= ((amax * factors).max() / amax.max().clamp(1e-30)).clamp(1)  # no nearer to FP16's limit
        for name, weight in weights.items():
            own, held = chosen[name].own, factors.to(dtypes[name]).float()
            scale = to_scale((weight / held).abs().amax(1), own.precision, dtypes[name])
            changed[name] = Candidates(replace(own, weight=scale, smoothing=held))
    return changed


def _input_squares(denoiser: Denoiser, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """By channel. Every token counts alike, as it does once it has its own scale."""
    sums: dict[str, torch.Tensor] = {}

    def add(name: str, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        squares = inputs[0].float().reshape(-1, inputs[0].shape[-1]).square()
        sums[name] = (squares / squares.mean(1, keepdim=True).clamp(1e-30)).sum(0) + sums.get(name, 0)

    fitting = [call for call in denoiser.calls if not is_held_out(call.trajectory)]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(denoiser.module(name).register_forward_pre_hook(partial(add, name)))
        for call in spread(fitting, _SMOOTHING_CALLS):
            denoiser.run(call.load()[0])
    return {name: total.cpu() for name, total in sums.items()}
