"""How many denoiser calls each correction and speed-up takes. Imports no torch.

Together they stay within the calls of a default calibration.
"""

from typing import NamedTuple

from trtcmp._config.precisions import FP8, PRECISIONS
from trtcmp._core.quantization.recipes import Recipe

MIN_WORK_SHARE = 0.1  # of the quantized multiply-adds, for layers to be worth a trial of their own

# The most calls that each job uses.
MOMENT_CALLS = 48  # for the statistics that "rounding" and "bias" are fitted to
MEAN_CALLS = 16  # for those of "smoothing" and "centring"
HELD_OUT_CALLS = 128  # for one side of a correction's trial
SPEEDUP_CALLS = 32  # for one side of any other trial
_OFFSET_CALLS = (16, 128)  # the least and the most, for fitting "output"


class KeptCalls(NamedTuple):
    """How many of a denoiser's calls calibration has kept."""

    fitting: int
    held_out: int

    @property
    def for_offsets(self) -> int:
        """A mean by channel settles quickly, so a third of the fitting calls is enough."""
        return min(max(self.fitting // 3, _OFFSET_CALLS[0]), _OFFSET_CALLS[1], self.fitting)


def planned_calls(recipe: Recipe, precision: str, kept: KeptCalls, *, linear: bool) -> int:
    """Return about how many calls quantizing takes, and more if a trial does not apply to the model.

    `linear` tells whether Linear layers do at least `MIN_WORK_SHARE` of the work.
    """
    if not (kept.fitting and kept.held_out and precision in PRECISIONS):
        return 0
    long, short = min(kept.held_out, HELD_OUT_CALLS), min(kept.held_out, SPEEDUP_CALLS)
    means, corrections = min(kept.fitting, MEAN_CALLS), set(recipe.corrections)
    calls = {
        "tokens": 2 * short * linear,
        "smoothing": (means + short) * (linear and PRECISIONS[precision].integer),
        "centring": (means + 2 * short) * (linear and precision == FP8.name),
        "ranges": long,
        "output": kept.for_offsets,
    }
    total = sum(calls.get(name, 0) for name in corrections)
    if corrections & {"rounding", "bias"}:
        total += min(kept.fitting, MOMENT_CALLS) + long
    if corrections & {"ranges", "rounding", "bias", "output"}:
        total += long  # for the layers as they are
    return total + (short * (len(recipe.speedups) + 1) if recipe.speedups and linear else 0)
