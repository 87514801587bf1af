"""Renders report.html, which is one file that opens offline."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trtcmp._core.metrics.schema import Candidate, Performance, Report, SampleResult, Timing
from trtcmp._leaves.report import charts, pictures, tables, wording
from trtcmp._leaves.report.column_help import HELP
from trtcmp._util.console import printable

EMBEDDED_SAMPLES = 24  # of each candidate
EMBEDDED_ROW_SAMPLES = 2  # of each other size and adapter
_TEMPLATES = Path(__file__).with_name("templates")


class _Card(NamedTuple):
    """An embedded sample. Its images are data URIs, or None where there is nothing to show."""

    sample: SampleResult
    exact: bool  # whether the images are embedded without loss
    reference: str | None
    candidate: str | None
    heat: str | None


def render(template: str, shared: Mapping[str, object], **values: object) -> str:
    """Render a page. The template sees `values` and `shared`, and its macros see only `shared`."""
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # not Markup
    )
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        shared, wording=wording, charts=charts, HELP=HELP, script=script, script_hash=script_hash
    )
    return environment.get_template(template).render(**values)


def report_html(report: Report, run: Path) -> str:
    def link(file: str) -> str:
        """Link to a sample, or to a video's MP4. It is quoted and relative, so no name becomes an address."""
        if not file.endswith(".png") and (run / f"{file}.mp4").is_file():
            file += ".mp4"
        return f"./{quote(file)}"

    colours = {name: f"c{place % 5}" for place, name in enumerate(report.candidates)}
    ordered = {name: pictures.worst_first(report.candidates[name].samples) for name in _reading_order(report)}
    comparable = (sample for sample in pictures.worst_samples(report) if sample.metrics)
    worst = next(comparable, None)
    return render(
        "page.html",
        {"pictures": pictures, "link": link, "colours": colours},
        report=report,
        tables=tables,
        lineup=pictures.across_variants(report, run, worst) if worst else None,
        cards={
            name: [_card(run, s) for s in samples[:EMBEDDED_SAMPLES]] for name, samples in ordered.items()
        },
        linked={name: samples[EMBEDDED_SAMPLES:] for name, samples in ordered.items()},
        row_galleries=[
            (name, row, [_card(run, s) for s in worst[:EMBEDDED_ROW_SAMPLES]], worst[EMBEDDED_ROW_SAMPLES:])
            for name in ordered
            for row in report.candidates[name].rows
            for worst in [pictures.worst_first(row.samples)]
        ],
        psnr_chart=_psnr_chart(report, ordered),
        drift_charts=_drift_charts(report.candidates),
        stages=_stages(report),
    )


def _reading_order(report: Report) -> list[str]:
    """Put first the candidates that a reader came to see: those that failed, and then the recommended one."""
    chosen = report.recommendation.variant if report.recommendation else None
    return sorted(
        report.candidates,
        key=lambda name: (wording.status(report.candidates[name].gates) != "fail", name != chosen),
    )


def _card(run: Path, sample: SampleResult) -> _Card:
    reference = pictures.load(run, sample.reference_file, sample.worst_frame)
    candidate = pictures.load(run, sample.file, sample.worst_frame)
    heat = pictures.heat_map(reference, candidate) if sample.metrics else None
    exact = all(pictures.is_exact(pixels) for pixels in (reference, candidate) if pixels is not None)
    return _Card(sample, exact, *map(pictures.data_uri, (reference, candidate, heat)))


def _psnr_chart(report: Report, ordered: dict[str, list[SampleResult]]) -> charts.Chart | None:
    series = {
        name: list(enumerate((sample.metrics["psnr_db"] for sample in samples if sample.metrics), 1))
        for name, samples in ordered.items()
    }
    gates = (gate for _, gate in wording.all_gates(report) if gate.name == "psnr_db")
    limit = next(((gate.limit, "gate on the mean") for gate in gates if gate.limit is not None), None)
    return charts.line_chart(
        "PSNR of each sample, dB", "samples, worst first", series, limit, from_zero=False
    )


def _drift_charts(candidates: dict[str, Candidate]) -> list[charts.Chart]:
    titles = {
        "denoiser_error": "Error of one denoiser call",
        "latent_drift": "Drift of the latents so far",
        "plan_vs_onnx": "Plan against its own ONNX graph",
    }
    drawn = []
    for field, title in titles.items():
        series = {
            name: [(point.step, getattr(point, field)) for point in c.drift] for name, c in candidates.items()
        }
        if chart := charts.line_chart(title, "step", series):
            drawn.append(chart)
    return drawn


def _stages(report: Report) -> dict[str, list[Timing | None]]:
    """Return each variant's time for each stage, the reference's first. Only what a GPU measured counts."""
    timed = [_times(variant.performance) if variant.performance.gpu else {} for _, variant in report.variants]
    names = dict.fromkeys(name for stages in timed for name in stages)
    return {name: [stages.get(name) for stages in timed] for name in names}


def _times(performance: Performance) -> dict[str, Timing]:
    return performance.stages or ({"loop": performance.latency} if performance.latency else {})
