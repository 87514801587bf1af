"""report.html: one file that opens offline."""

import base64
import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trtcmp._core.metrics.schema import Candidate, Performance, Report, SampleResult, Timing
from trtcmp._leaves.report import charts, pictures, wording

EMBEDDED_SAMPLES = 24  # of each candidate
_TEMPLATES = Path(__file__).with_name("templates")


def render(template: str, shared: dict[str, Any], **values: Any) -> str:
    """The templates' macros see `shared` too."""
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.lines(value) if type(value) is str else value,  # not Markup
    )
    environment.globals |= {"wording": wording, "charts": charts} | shared
    return environment.get_template(template).render(**values)


def report_html(report: Report, run: Path) -> str:
    def link(file: str) -> str:
        """A video opens as its MP4. Quoted and relative, so that no name becomes an address."""
        if not file.endswith(".png") and (run / f"{file}.mp4").is_file():
            file += ".mp4"
        return f"./{quote(file)}"

    colours = {name: f"c{place % 5}" for place, name in enumerate(report.candidates)}
    ranked = {name: pictures.worst_first(side.samples) for name, side in report.candidates.items()}
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    return render(
        "page.html",
        {"pictures": pictures, "link": link, "colours": colours},
        report=report,
        cards={name: [_card(run, one) for one in each[:EMBEDDED_SAMPLES]] for name, each in ranked.items()},
        linked={name: samples[EMBEDDED_SAMPLES:] for name, samples in ranked.items()},
        psnr_chart=_psnr_chart(report, ranked),
        drift_charts=_drift_charts(report.candidates),
        stages=_stages(report),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _card(run: Path, sample: SampleResult) -> dict[str, Any]:
    """An embedded sample, with its pictures as data URIs."""
    ours, theirs = (
        pictures.load(run, file, sample.worst_frame) for file in (sample.reference_file, sample.file)
    )
    heat = pictures.heat_map(ours, theirs) if sample.metrics else None
    exact = all(pictures.is_exact(pixels) for pixels in (ours, theirs) if pixels is not None)
    shown = {"reference": ours, "candidate": theirs, "heat": heat}
    return {"sample": sample, "exact": exact} | {name: pictures.data_uri(one) for name, one in shown.items()}


def _psnr_chart(report: Report, ranked: dict[str, list[SampleResult]]) -> charts.Chart | None:
    series = {
        name: list(enumerate((one.metrics["psnr_db"] for one in samples if one.metrics), 1))
        for name, samples in ranked.items()
    }
    gates = (gate for _, gate in wording.all_gates(report) if gate.name == "psnr_db")
    limit = next(((gate.limit, "gate on the mean") for gate in gates if gate.limit is not None), None)
    return charts.line_chart(
        "PSNR of each sample, dB", "samples, worst first", series, limit, from_zero=False
    )


def _drift_charts(candidates: dict[str, Candidate]) -> list[charts.Chart]:
    titles = {
        "denoiser_error": "Denoiser's error on the reference's input",
        "latent_drift": "Distance that the latents have drifted",
        "plan_vs_onnx": "Plan against its own ONNX graph",
    }
    found = []
    for field, title in titles.items():
        series = {name: [(at.step, getattr(at, field)) for at in c.drift] for name, c in candidates.items()}
        if chart := charts.line_chart(title, "step", series):
            found.append(chart)
    return found


def _stages(report: Report) -> dict[str, list[Timing | None]]:
    """Stage -> each side's time, the reference's first. Only what a GPU measured."""
    sides = [side.performance for _, side in wording.sides(report)]
    timed = [_times(side) if side.gpu else {} for side in sides]
    names = dict.fromkeys(name for stages in timed for name in stages)
    return {name: [stages.get(name) for stages in timed] for name in names}


def _times(side: Performance) -> dict[str, Timing]:
    return side.stages or ({"loop": side.latency} if side.latency else {})
