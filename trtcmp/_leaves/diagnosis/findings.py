"""The inputs and results of the layer diff's child process, and the report's rows that are made of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from trtcmp._bundle.manifest import Component, Layer
from trtcmp._config.precisions import FLOAT_DTYPES, NAMES
from trtcmp._core.compiler.kernels import LayerId
from trtcmp._core.metrics.schema import LayerDiff

MAX_SQNR_DB = 100.0


@dataclass(frozen=True)
class Error:
    """How far one of the candidate's tensors is from the reference's."""

    relative_l2: float  # infinite where the candidate's tensor is not finite
    cosine: float
    max_abs: float


@dataclass(frozen=True)
class GraphFile:
    """A graph as it runs: the bundle's own file, or a copy with a LoRA merged into it."""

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

    added: list[Error] = field(default_factory=list)  # at its output, when it gets the reference's input
    accumulated: list[Error] = field(default_factory=list)  # made by the layers before it
    accumulated_at: str | None = None  # where those were measured: "input", or a block's name
    clipped: int = 0  # how many of the next lay beyond their activation range
    quantized_values: int = 0
    fault: str | None = None  # a NaN, an infinity or an overflow that starts in this module


@dataclass
class Findings:
    """What the layer diffs of one component show."""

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
    """Make the report's row for each layer."""
    unquantized = NAMES[component.dtype]
    return [
        LayerDiff(
            name=name,
            component=component_name,
            precision=component.quantized.get(name, unquantized),
            own_sqnr_db=_sqnr_db(_pooled(tally.added)),
            own_cosine=_finite(fmean(error.cosine for error in tally.added)) if tally.added else None,
            own_relative_l2=_finite(_pooled(tally.added)),
            own_max_abs=_finite(max((error.max_abs for error in tally.added), default=None)),
            clipped_share=tally.clipped / tally.quantized_values if tally.quantized_values else None,
            accumulated_sqnr_db=_sqnr_db(_pooled(tally.accumulated)),
            accumulated_at=tally.accumulated_at,
            fault=tally.fault,
        )
        for name, tally in findings.tallies.items()
    ]


def ranked(layers: Iterable[LayerDiff], order: Sequence[LayerId] = ()) -> list[LayerDiff]:
    """Sort the rows: layers that start a fault, then those in `order`, then the rest by their own error."""
    positions = {layer: position for position, layer in enumerate(dict.fromkeys(order))}

    def key(row: LayerDiff) -> tuple[bool, int, bool, float]:
        position = positions.get((row.component, row.name), len(positions))
        return not row.fault, position, row.own_relative_l2 is None, -(row.own_relative_l2 or 0)

    return sorted(layers, key=key)


def starting_nan(layers: Iterable[LayerDiff]) -> list[LayerId]:
    """Return the quantized layers that turn a finite input into NaN or infinity.

    An FP16 overflow does not count, since the layer would overflow in 16 bits as well.
    """
    return [
        (row.component, row.name)
        for row in layers
        if row.precision not in FLOAT_DTYPES and row.fault and row.own_relative_l2 is None
    ]
