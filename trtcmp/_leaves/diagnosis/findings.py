"""What the layer diff's process is asked and what it answers, and the ranking made of that."""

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
    """One module, over all its runs in all the calls."""

    own: list[Error] = field(default_factory=list)
    reaching: list[Error] = field(default_factory=list)
    reaching_at: str | None = None
    clipped: int = 0
    quantized_values: int = 0
    fault: str | None = None  # one that starts in it


@dataclass
class Findings:
    tallies: dict[str, Tally] = field(default_factory=dict)  # in the graph's order
    first_fault: str | None = None
    block_shapes: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)


def _pooled(errors: Sequence[Error]) -> float | None:
    """Each call counts the same, however large its activations."""
    return math.sqrt(fmean(error.relative_l2**2 for error in errors)) if errors else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _sqnr_db(relative_l2: float | None) -> float | None:
    if relative_l2 is None or not math.isfinite(relative_l2):
        return None
    return min(MAX_SQNR_DB, -20 * math.log10(relative_l2)) if relative_l2 else MAX_SQNR_DB


def rows(part: str, component: Component, findings: Findings) -> list[LayerDiff]:
    unquantized = NAMES[component.dtype]
    return [
        LayerDiff(
            name=name,
            component=part,
            precision=component.quantized.get(name, unquantized),
            own_sqnr_db=_sqnr_db(_pooled(tally.own)),
            own_cosine=_finite(fmean(error.cosine for error in tally.own)) if tally.own else None,
            own_relative_l2=_finite(_pooled(tally.own)),
            own_max_abs=_finite(max((error.max_abs for error in tally.own), default=None)),
            clipped_share=tally.clipped / tally.quantized_values if tally.quantized_values else None,
            accumulated_sqnr_db=_sqnr_db(_pooled(tally.reaching)),
            accumulated_at=tally.reaching_at,
            fault=tally.fault,
        )
        for name, tally in findings.tallies.items()
    ]


def ranked(layers: Iterable[LayerDiff]) -> list[LayerDiff]:
    """Most error of its own first. A layer that starts a fault outdoes any error."""
    return sorted(
        layers, key=lambda row: (not row.fault, row.own_relative_l2 is None, -(row.own_relative_l2 or 0))
    )


def suggestion(layers: Sequence[LayerDiff], already_ignored: Sequence[str]) -> str | None:
    """The quantized layers that turn a finite input into NaN, or else the fewest that make half of the error.

    An overflow is no reason, since the layer would stay in FP16. One layer always stays quantized.
    """
    quantized = [row for row in layers if row.precision not in FLOAT_DTYPES]
    chosen = [row.name for row in quantized if row.fault and row.own_relative_l2 is None]
    if not chosen:
        squares = sorted(
            (((row.own_relative_l2 or 0) ** 2, row.name) for row in quantized), key=lambda s: -s[0]
        )
        left = _SUGGESTED_SHARE * sum(square for square, _ in squares)
        for square, name in squares:
            chosen += [name] * (left > 0)
            left -= square
    chosen = chosen[: min(_MOST_SUGGESTED, len(quantized) - 1)]
    # A build does not remember the last one's --ignored-layers.
    return ",".join(dict.fromkeys([*chosen, *already_ignored])) if chosen else None
