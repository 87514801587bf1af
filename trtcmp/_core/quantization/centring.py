"""The "centring" correction: subtracting each input channel's mean before an FP8 layer rounds it.

FP8's rounding error grows with each value, so a channel's mean adds error although it carries no information.
The layer's bias adds the mean's product back, computed once with the exact weights. The subtraction fuses
into the kernel that writes the input.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from trtcmp._bundle.calls import Tensors
from trtcmp._bundle.manifest import Trial
from trtcmp._config.precisions import FP8
from trtcmp._core.graph.editing import operand
from trtcmp._core.graph.layers import LAYER, tagged, weight_dtype
from trtcmp._core.quantization.corrections import Candidates, Denoiser, held_out_error, trial, uncorrected
from trtcmp._core.quantization.modules import observing_inputs
from trtcmp._core.quantization.quantizers import to_scale
from trtcmp._core.quantization.speedups import LayerCandidates, comes_from_attention, worth_a_trial
from trtcmp._core.quantization.statistics import spread
from trtcmp._core.quantization.workload import MEAN_CALLS


def try_centring(
    graph: ir.Graph, candidates: LayerCandidates, denoiser: Denoiser, statistics: Tensors
) -> tuple[LayerCandidates, dict[str, Trial]]:
    """Return the layers, centred if that wins its trial, and the trial if there was one."""
    groups = _groups(graph, candidates, denoiser)
    can_be_tried = groups and denoiser.speedup_calls and denoiser.fitting_calls
    if not (can_be_tried and worth_a_trial(denoiser, chain(*groups), candidates)):
        return candidates, {}
    means, centred = _input_means(denoiser, [names[0] for names in groups]), dict(candidates)
    for names in (names for names in groups if names[0] in means):
        dtype = to_torch_dtype(weight_dtype(graph, names[0]))
        centre = means[names[0]].to(dtype).float()
        scale = to_scale((statistics[f"amax/{names[0]}"] + centre.abs()).max(), FP8.name, dtype)
        centred |= {n: Candidates(replace(candidates[n].base, input=scale, centre=centre)) for n in names}
    before, after = (held_out_error(denoiser, uncorrected(layers)) for layers in (candidates, centred))
    result = trial(before, after, denoiser.speedup_calls)
    return centred if result.kept else candidates, {"centring": result}


def _groups(graph: ir.Graph, candidates: LayerCandidates, denoiser: Denoiser) -> list[list[str]]:
    """Return the layers that can be centred at no cost, grouped by the input that they share.

    A group is centred whole or not at all, so that its input is still quantized only once.
    """
    runs = tagged(graph, LAYER)

    def can_be_centred(name: str) -> bool:
        (node, *later_runs), scales = runs[name], candidates[name].base
        return (
            scales.precision == FP8.name
            and not (scales.per_token or later_runs)
            and node.op_type != "Conv"  # its zero padding would have to be shifted too
            and denoiser.module(name).bias is not None
            and not comes_from_attention(operand(node), through_concat=True)  # which writes FP8 itself
        )

    by_input = defaultdict(list)
    for name in candidates:
        by_input[operand(runs[name][0])].append(name)
    return [names for names in by_input.values() if all(map(can_be_centred, names))]


def _input_means(denoiser: Denoiser, names: Sequence[str]) -> Tensors:
    """Average each layer's input by channel.

    A few tokens can be a thousand times as large as the rest. Their share of a plain mean would swamp the
    others, so a token that is larger than the median counts for less.
    """
    sums: Tensors = {}
    weights: Tensors = {}

    def add(name: str, x: Tensor) -> None:
        tokens = x.float().reshape(-1, x.shape[-1])
        energy = tokens.square().mean(1).clamp_(1e-30)
        weight = (energy.median() / energy).clamp_(max=1)
        sums[name], weights[name] = weight @ tokens + sums.get(name, 0), weight.sum() + weights.get(name, 0)

    with observing_inputs(denoiser.root, {name: partial(add, name) for name in names}):
        denoiser.replay(spread(denoiser.fitting_calls, MEAN_CALLS))
    return {name: (total / weights[name].clamp(1e-30)).cpu() for name, total in sums.items()}
