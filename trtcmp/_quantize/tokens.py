"""Scales by token for Linear layers, and the smoothing that goes with them. Each must win a trial."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch.nn import functional

from trtcmp._bundle.calls import Tensors
from trtcmp._bundle.manifest import Trial
from trtcmp._formats.precisions import PRECISIONS
from trtcmp._graph.editing import operand
from trtcmp._graph.layers import LAYER, tagged, weight_dtype
from trtcmp._quantize.corrections import Candidates, Denoiser, held_out_error
from trtcmp._quantize.kept_calls import is_held_out, spread
from trtcmp._quantize.quantizers import to_scale, with_token_scales
from trtcmp._quantize.recipes import Recipe
from trtcmp._quantize.simulation import QuantizedLayer
from trtcmp._quantize.speedups import Judge, faster_when_static

Choice = dict[str, Candidates]

_WORTH_DB = 1.0  # they can cost a kernel, so their bar is higher than the noise of any trial
_SMOOTHING_CALLS = 16
_MOST_SMOOTHING = 32  # either way, so that a channel that calibration hardly saw cannot take over


def choose_token_scales(
    graph: ir.Graph, static: Choice, recipe: Recipe, statistics: Tensors, judge: Judge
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
