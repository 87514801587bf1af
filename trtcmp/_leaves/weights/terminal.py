"""Weight statistics as text. Lines are never cut to the terminal's width, so names can be copied."""

from collections.abc import Sequence
from typing import Any

from trtcmp._leaves.report.wording import plain
from trtcmp._util.console import table

_FIGURES = {"rmse": "RMSE", "max_abs": "Largest", "p95": "95th pct", "median": "Median"}
_BAR_CHARACTERS = 40
_OCTAVES_SHOWN = 14


def render(result: dict[str, Any], top: int) -> str:
    """Lay out the result of `measure_weights`, with the `top` worst layers of each format."""
    formats = result["formats"]
    layers = next(iter(formats.values()))["layers"]
    several_components = len({layer["component"] for layer in layers}) > 1
    excluded = f"{result['excluded_weights']:,} excluded weights, " if result["excluded_weights"] else ""
    sections = [
        f"{result['model']}: {result['weights']:,} weights in {len(layers):,} layer(s)\n"
        f"Not measured: {excluded}{result['other_values']:,} other values (biases, norms, tables)",
        _table("Format", [(f"{name} ({entry['scaling']})", entry) for name, entry in formats.items()]),
    ]
    for name, entry in formats.items():
        if worst := entry["layers"][:top]:
            rows = [
                (f"{row['component']}.{row['name']}" if several_components else row["name"], row)
                for row in worst
            ]
            sections.append(_table(f"{name}: worst {len(worst)} of {len(layers)} layers", rows))
        if "histogram" in entry:
            sections.append(_histogram(name, entry["histogram"]))
    return "\n\n".join(sections)


def _table(title: str, rows: Sequence[tuple[str, dict[str, Any]]]) -> str:
    cells = [
        [plain(label), *(f"{entry[key]:.3e}" for key in _FIGURES), f"{entry['relative_l2']:.2%}"]
        for label, entry in rows
    ]
    return table([[title, *_FIGURES.values(), "Rel. L2"], *cells])


def _histogram(name: str, bins: list[dict[str, Any]]) -> str:
    """Draw a bar for each of the largest octaves, and one for all the smaller errors together."""
    tail, shown = bins[:-_OCTAVES_SHOWN], bins[-_OCTAVES_SHOWN:]
    if tail:
        shown = [{"low": 0, "high": shown[0]["low"], "count": sum(row["count"] for row in tail)}, *shown]
    tallest = max(row["count"] for row in shown)
    lines = [f"{name}: weights by absolute error"]
    for row in shown:
        bar = "#" * round(_BAR_CHARACTERS * row["count"] / tallest)
        lines.append(f"{row['low']:.1e} to {row['high']:.1e} {row['count']:>15,} {bar}".rstrip())
    return "\n".join(lines)
