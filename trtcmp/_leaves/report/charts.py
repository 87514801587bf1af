"""The geometry of the page's line charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 480, 230
LEFT, RIGHT, TOP, BOTTOM = 56, 466, 12, 188

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """A line chart that is ready to draw. Positions are in the SVG's own units."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[Point]]
    limit: tuple[float, str] | None


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Sequence[tuple[float, float | None]]],
    limit: tuple[float, str] | None = None,
    from_zero: bool = True,
) -> Chart | None:
    """Lay out a chart, or return None if it has no point. `limit` is a labelled level, such as a gate's."""
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in series.items()}
    xs = [x for points in known.values() for x, _ in points]
    if not xs:
        return None
    ys = [y for points in known.values() for _, y in points]
    if from_zero:
        ys.append(0)
    if limit:
        ys.append(limit[0])
    first, last = min(xs), max(max(xs), min(xs) + 1)
    y_ticks = _ticks(min(ys), max(ys))

    def across(x: float) -> float:
        return round(LEFT + (x - first) / (last - first) * (RIGHT - LEFT), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (BOTTOM - TOP), 1)

    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=[(across(x), f"{x:g}") for x in _ticks(first, last, least_step=1) if first <= x <= last],
        y_ticks=[(up(y), f"{y:g}") for y in y_ticks],
        lines={name: [(across(x), up(y)) for x, y in points] for name, points in known.items() if points},
        limit=(up(limit[0]), limit[1]) if limit else None,
    )


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Return two or more round values that enclose `low` and `high`."""
    rough = max((high - low) / 5, abs(high) * 1e-4, least_step) or 1
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next((unit * factor for factor in (1, 2, 5) if unit * factor >= rough), unit * 10)
    start = math.floor(low / step)
    return [count * step for count in range(start, max(math.ceil(high / step), start + 1) + 1)]
