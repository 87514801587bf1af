"""The inputs and results of the layer diff's child process, and the ranking made of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from trtcmp._bundle.manifest import Component, Layer
from trtcmp._config.precisions import FLOAT_DTYPES, NAMES
from trtcmp._core.metrics.schema import LayerDiff

MAX_SQNR_DB = 100.0
_SUGGESTED_SHARE = 0.5  # of the quantized layers' summed squared error
_MOST_SUGGESTED = 8


@dataclass(frozen=True)
class Error:
    relative_l2: float  # infinite where the candidate's tensor is not finite
    cosine: float
    max_abs: float


@dataclass(frozen=True)
class GraphFile:
    path: Path
    component: Component


@dataclass(frozen=True)
class GraphPair:
    """One component of the reference and of a candidate."""

    reference: GraphFile
    candidate: GraphFile
    layers: Mapping[str, Layer]
    budget_bytes: int


@dataclass
class Tally:
    """The errors of one module, over all its runs in all the calls."""

    own: list[Error] = field(default_factory=list)  # at its output, given the reference's input
    accumulated: list[Error] = field(default_factory=list)  # that the candidate has made before it
    accumulated_at: str | None = None  # where those were measured: "input", or a block's name
    clipped: int = 0
    quantized_values: int = 0
    fault: str | None = None  # one that starts in it


@dataclass
class Findings:
    tallies: dict[str, Tally] = field(default_factory=dict)  # in the graph's order
    first_fault: str | None = None
    block_shapes: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)


def _pooled(errors: Sequence[Error]) -> float | None:
    """Return the RMS of relative errors, so that each call counts the same, however large its activations."""
    return math.sqrt(fmean(error.relative_l2**2 for error in errors)) if errors else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _sqnr_db(relative_l2: float | None) -> float | None:
    if relative_l2 is None or not math.isfinite(relative_l2):
        return None
    return min(MAX_SQNR_DB, -20 * math.log10(relative_l2)) if relative_l2 else MAX_SQNR_DB


def rows(component_name: str, component: Component, findings: Findings) -> list[LayerDiff]:
    unquantized = NAMES[component.dtype]
    return [
        LayerDiff(
            name=name,
            component=component_name,
            precision=component.quantized.get(name, unquantized),
            own_sqnr_db=_sqnr_db(_pooled(tally.own)),
            own_cosine=_finite(fmean(error.cosine for error in tally.own)) if tally.own else None,
            own_relative_l2=_finite(_pooled(tally.own)),
            own_max_abs=_finite(max((error.max_abs for error in tally.own), default=None)),
            clipped_share=tally.clipped / tally.quantized_values if tally.quantized_values else None,
            accumulated_sqnr_db=_sqnr_db(_pooled(tally.accumulated)),
            accumulated_at=tally.accumulated_at,
            fault=tally.fault,
        )
        for name, tally in findings.tallies.items()
    ]


def ranked(layers: Iterable[LayerDiff]) -> list[LayerDiff]:
    """Sort the layers by their own error, the largest first, but after any layer that starts a fault."""
    return sorted(
        layers, key=lambda row: (not row.fault, row.own_relative_l2 is None, -(row.own_relative_l2 or 0))
    )


def suggestion(layers: Sequence[LayerDiff], already_ignored: Sequence[str]) -> str | None:
    """Suggest a value for --ignored-layers.

    It names the quantized layers that turn a finite input into NaN, or else the fewest that make half of the
    error. An overflow is no reason, since the layer would be kept in FP16. One layer always stays
    quantized.
    """
    quantized = [row for row in layers if row.precision not in FLOAT_DTYPES]
    chosen = [row.name for row in quantized if row.fault and row.own_relative_l2 is None]
    if not chosen:
        squares = [((row.own_relative_l2 or 0) ** 2, row.name) for row in quantized]
        left = _SUGGESTED_SHARE * sum(square for square, _ in squares)
        for square, name in sorted(squares, key=lambda pair: -pair[0]):
            if left > 0:
                chosen.append(name)
            left -= square
    chosen = chosen[: min(_MOST_SUGGESTED, len(quantized) - 1)]
    # A build does not remember the last one's --ignored-layers.
    return ",".join(dict.fromkeys([*chosen, *already_ignored])) if chosen else None
