"""Room in Q/DQ's constant scales for what an adapter will add to weights and activations.

FP8's steps are relative, so a scale that is a power of two larger rounds alike, but for the smallest values.
INT8's are not, so its weights by channel are scaled anew at each swap, outside Q/DQ.
"""

from collections.abc import Mapping
from dataclasses import replace

from trtcmp._formats.precisions import PRECISIONS
from trtcmp._quantize.corrections import Candidates
from trtcmp._quantize.quantizers import Scales
from trtcmp._quantize.simulation import Attentions

_FLOATING_WEIGHTS, _FLOATING_INPUTS = 8, 4
_INTEGER_WEIGHTS = 2  # of the few with one scale for all channels


def with_headroom(
    candidates: Mapping[str, Candidates], attentions: Attentions
) -> tuple[dict[str, Candidates], Attentions]:
    layers = {
        name: Candidates(_widened(each.own), *(s and _widened(s) for s in (each.ranges, each.on_trial)))
        for name, each in candidates.items()
    }
    return layers, {
        name: {role: scale * (1 if role == "softmax" else _FLOATING_INPUTS) for role, scale in scales.items()}
        for name, scales in attentions.items()
    }


def _widened(scales: Scales) -> Scales:
    integer = PRECISIONS[scales.precision].integer
    if not scales.weight.ndim:
        scales = replace(scales, weight=scales.weight * (_INTEGER_WEIGHTS if integer else _FLOATING_WEIGHTS))
    return scales if integer or scales.per_token else replace(scales, input=scales.input * _FLOATING_INPUTS)
