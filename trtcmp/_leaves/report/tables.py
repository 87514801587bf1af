"""The tables that the terminal, the page and the Markdown share. column_help.py explains their columns."""

from collections.abc import Sequence

from trtcmp._core.metrics.schema import Candidate, Gate, LayerDiff, Ratios, Report, Row, Summary
from trtcmp._leaves.report import wording
from trtcmp._leaves.report.column_help import HELP
from trtcmp._leaves.report.wording import MISSING, duration, mean_and_spread, number, size

Rows = list[list[str]]  # the first is the header; a table with nothing to show has no rows at all


def summary_tables(report: Report) -> list[tuple[Rows, list[str]]]:
    """Return the tables of a text summary, each with the notes that go under it."""
    perceptual = perceptual_rows(report)
    sections = [
        (quality_rows(report), []),
        (coverage_rows(report), wording.coverage_notes(report)),
        (perceptual, scales(perceptual)),
        (difference_rows(report), []),
        (cost_rows(report), wording.speed_notes(report)),
        (call_rows(report), []),
    ]
    return [(rows, notes) for rows, notes in sections if rows or notes]


def scales(rows: Rows) -> list[str]:
    """Return a sentence for each column whose figures mean nothing without a scale."""
    return [f"{title}: {HELP[title].scale}" for title in (rows[0][1:] if rows else ())]


def without_empty_columns(rows: Rows) -> Rows:
    """Drop the columns that hold no figure, and the table itself if only its names are left."""
    names, *columns = zip(*rows, strict=True)
    filled = [column for column in columns if set(column[1:]) - {MISSING}]
    return [list(row) for row in zip(names, *filled, strict=True)] if filled else []


def joined(left: Rows, right: Rows) -> Rows:
    """Append the figures of one table to another that has the same names."""
    return [row + more[1:] for row, more in zip(left, right, strict=True)] if right else left


def quality_rows(report: Report) -> Rows:
    rows = [["variant", "gates", "PSNR dB", "worst", "SSIM", "MAE", "cosine", "rel. L2"]]
    formats = {"ssim": ".4f", "mae": ".2f", "cosine_similarity": ".4f", "relative_l2": ".4f"}
    for name, candidate in report.candidates.items():
        psnr = candidate.metrics.get("psnr_db")
        means = [_mean(candidate, metric, digits) for metric, digits in formats.items()]
        worst = number(psnr.min if psnr else None, ".2f")
        rows.append([name, wording.status(candidate.gates), mean_and_spread(psnr), worst, *means])
    return without_empty_columns(rows)


def coverage_rows(report: Report) -> Rows:
    """Tabulate each candidate's quality at each size and with each adapter, if there is more than one row."""
    if not any(candidate.rows for candidate in report.candidates.values()):
        return []
    rows = [["variant", "size", "adapter", "samples", "gates", "PSNR dB", "worst"]]
    for name, candidate in report.candidates.items():
        results: list[tuple[str | None, str | None, Candidate | Row, Sequence[Gate]]] = [
            (report.size, None, candidate, candidate.main_gates),
            *((wording.row_size(row), row.lora, row, row.gates) for row in candidate.rows),
        ]
        for row_size, adapter, result, gates in results:
            psnr = result.metrics.get("psnr_db")
            figures = [mean_and_spread(psnr), number(psnr.min if psnr else None, ".2f")]
            scope = [row_size or MISSING, adapter or MISSING, str(len(result.samples))]
            rows.append([name, *scope, wording.status(gates), *figures])
    return without_empty_columns(rows)


def perceptual_rows(report: Report) -> Rows:
    """Tabulate the perceptual distances that were asked for, or that the default gate needed."""
    rows = [["variant", "LPIPS", "DINOv2", "way to unrelated"]]
    samples = (sample for candidate in report.candidates.values() for sample in candidate.samples)
    gate_used_dinov2 = any(sample.likeness and sample.likeness.dinov2 is not None for sample in samples)
    for name, candidate in report.candidates.items():
        shares = (gate.value for gate in candidate.gates if gate.name == "same_picture" and gate_used_dinov2)
        distances = [_mean(candidate, metric, ".3f") for metric in ("lpips", "dinov2")]
        rows.append([name, *distances, number(next(shares, None), ".1%")])
    return without_empty_columns(rows)


def _mean(candidate: Candidate, metric: str, digits: str) -> str:
    summary = candidate.metrics.get(metric)
    return number(summary.mean if summary else None, digits)


def difference_rows(report: Report) -> Rows:
    rows = [["pair", "lead dB", "95% interval", "wins", "clear"]]
    for difference in report.differences:
        gain = difference.psnr_db
        rows.append(
            [
                f"{difference.first} over {difference.second}",
                f"{gain.mean:+.2f}",
                "{:+.2f} to {:+.2f}".format(*gain.ci95) if gain.ci95 else MISSING,
                f"{difference.wins} of {difference.samples}",
                "yes" if difference.is_clear else "no",
            ]
        )
    return without_empty_columns(rows)


def cost_rows(report: Report) -> Rows:
    """Tabulate speed and size, with ratios to the reference. Only a GPU's times are shown as measured."""
    titles = ["latency", "request speed-up", "engine memory", "device peak"]
    titles += ["estimated call", "estimated speed-up", "estimated request speed-up", "plan size"]
    rows = [["variant", *titles]]
    for name, variant in report.variants:
        performance, estimate = variant.performance, variant.estimate
        ratios = variant.ratios if isinstance(variant, Candidate) else Ratios()
        measured, estimated = [MISSING] * 4, [MISSING] * 3
        if performance.gpu:
            latency = duration(performance.latency.mean_ms if performance.latency else None)
            measured = [
                _with_ratio(latency, ratios.latency),
                _times(ratios.request_speedup),
                _with_ratio(size(performance.engine_memory_bytes), ratios.engine_memory),
                _with_ratio(size(performance.peak_device_bytes), ratios.peak_device),
            ]
        if estimate:
            digits = ".2f" if estimate.low_ms < 10 else ",.0f"
            estimated = [
                f"{estimate.low_ms:{digits}} to {estimate.high_ms:{digits}} ms",
                _times(estimate.speedup),
                _times(estimate.request_speedup),
            ]
        rows.append(
            [name, *measured, *estimated, _with_ratio(size(performance.plan_bytes), ratios.plan_size)]
        )
    return without_empty_columns(rows)


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else MISSING


def _with_ratio(figure: str, ratio: float | None) -> str:
    return figure if ratio is None else f"{figure} {ratio:.2f}x"


def call_rows(report: Report) -> Rows:
    """Tabulate the denoiser calls that skipping saves, beside equal-cost sampling, if any variant skips."""
    if not any(candidate.control for candidate in report.candidates.values()):
        return []
    all_calls = report.reference.engine_calls

    def row(name: str, calls: int | None, speedup: float | None, psnr: Summary | None) -> list[str]:
        fewer_by = all_calls / calls if all_calls and calls else None
        return [name, number(calls, "d"), _times(fewer_by), _times(speedup), mean_and_spread(psnr)]

    rows = [
        ["variant", "engine calls", "fewer by", "measured speed-up", "PSNR dB"],
        row(report.reference.variant, all_calls, None, None),
    ]
    for name, candidate in report.candidates.items():
        rows.append(
            row(name, candidate.engine_calls, candidate.ratios.speedup, candidate.metrics.get("psnr_db"))
        )
        if plain := candidate.control:
            rows.append(row(f"control: {plain.steps} plain steps", plain.engine_calls, None, plain.psnr_db))
    return without_empty_columns(rows)


def layer_rows(layers: Sequence[LayerDiff]) -> Rows:
    rows = [["layer", "picture error", "saving", "own SQNR dB", "own rel. L2", "clipped"]]
    for layer in layers:
        sqnr = layer.fault or number(layer.own_sqnr_db, ".1f")
        shares = number(layer.error_share, ".1%"), number(layer.saving_share, ".1%")
        errors = sqnr, number(layer.own_relative_l2, ".4f"), number(layer.clipped_share, ".2%")
        rows.append([layer.name, *shares, *errors])
    return without_empty_columns(rows) or rows
