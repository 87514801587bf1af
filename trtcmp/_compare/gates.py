"""The limits, the gates that hold a run's figures to them, and the verdict."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from pydantic import Field

from trtcmp._compare.scoring import choose_all
from trtcmp._config.options import flag
from trtcmp._core.metrics.perceptual import NETWORKS
from trtcmp._core.metrics.pixels import PSNR_CAP_DB
from trtcmp._core.metrics.schema import (
    NOTHING_COMPARED,
    Candidate,
    Gate,
    GoldenCallCheck,
    Performance,
    Ratios,
    Reference,
    SampleResult,
    Summary,
)
from trtcmp._util.errors import choose
from trtcmp._util.records import Record

REQUIREMENTS = ("plan", "latency", "memory", "baseline")
COST_GATES = ("latency", "memory", "baseline_speedup", "baseline_memory")
_NAMED_SAMPLES = 5
_SAME_IMAGE_DB = 15.0  # low, since 16-bit rounding alone can move a single sample far
_STRAY_BLANKS = 0.1  # of the samples: near its threshold, any rounding tips a safety checker either way


class Thresholds(Record):
    """The limit of each gate. None turns a gate off."""

    gate: str = "none"  # the named set that these started from
    min_psnr: float | None = Field(default=None, ge=0, le=PSNR_CAP_DB)
    max_mae: float | None = Field(default=None, ge=0)
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    max_relative_l2: float | None = Field(default=None, ge=0)
    min_worst_psnr: float | None = Field(default=None, ge=0, le=PSNR_CAP_DB)
    min_ssim: float | None = Field(default=None, ge=-1, le=1)
    max_lpips: float | None = Field(default=None, ge=0)
    max_dinov2: float | None = Field(default=None, ge=0, le=2)
    max_latency_ratio: float | None = Field(default=None, gt=0)
    max_memory_ratio: float | None = Field(default=None, gt=0)
    always_ruin: bool = False  # look for ruined samples even under the gate none, as a baseline needs

    @property
    def is_auto(self) -> bool:
        return self.gate == "auto"

    @property
    def checks_ruin(self) -> bool:
        return self.gate != "none" or self.always_ruin

    @property
    def networks(self) -> tuple[str, ...]:
        """The perceptual metrics that these limits need."""
        return tuple(name for name in NETWORKS if getattr(self, f"max_{name}") is not None)

    @property
    def name(self) -> str:
        """The gate's name as a verdict may claim it. If a limit was loosened, it is called custom."""
        loosened = [
            f"{flag(field)} {limit:g}"
            for field, named in GATES[self.gate].items()
            if (limit := getattr(self, field)) != named and (limit < named) == field.startswith("min_")
        ]
        return f"custom ({', '.join(loosened)})" if loosened else self.gate


_COST = {"max_latency_ratio": 1.10, "max_memory_ratio": 1.00}
GATES: dict[str, dict[str, float]] = {
    "auto": _COST,
    "recommended": {"min_psnr": 20, "max_mae": 12, "min_cosine": 0.98, "max_relative_l2": 0.20, **_COST},
    "good": {"min_psnr": 25, "max_mae": 6, "min_cosine": 0.98, "max_relative_l2": 0.20, **_COST},
    "strict": {"min_psnr": 30, "max_mae": 3, "min_cosine": 0.995, "max_relative_l2": 0.08, **_COST},
    "none": {},
}


def thresholds(gate: str = "auto", **overrides: float | None) -> Thresholds:
    """Return a named gate's limits, replaced by those of `overrides` that are not None."""
    name = choose("gate", gate, GATES)
    explicit = {key: value for key, value in overrides.items() if value is not None}
    return Thresholds.parse({**GATES[name], **explicit, "gate": name}, "Thresholds")


def threshold_gates(metrics: Mapping[str, Summary | None], limits: Thresholds) -> list[Gate]:
    """Apply each limit on a metric. A limit on a metric that these samples do not have fails."""
    means = {name: summary.mean for name, summary in metrics.items() if summary}
    psnr = metrics["psnr_db"]
    worst = f"PSNR of the worst sample ({psnr.worst_sample})" if psnr else ""
    checks = [
        ("psnr_db", "mean PSNR", means.get("psnr_db"), "at least", limits.min_psnr),
        ("mae", "mean MAE", means.get("mae"), "at most", limits.max_mae),
        ("cosine_similarity", "mean cosine", means.get("cosine_similarity"), "at least", limits.min_cosine),
        ("relative_l2", "mean relative L2", means.get("relative_l2"), "at most", limits.max_relative_l2),
        ("worst_psnr_db", worst, psnr.min if psnr else None, "at least", limits.min_worst_psnr),
        ("ssim", "mean SSIM", means.get("ssim"), "at least", limits.min_ssim),
        ("lpips", "mean LPIPS", means.get("lpips"), "at most", limits.max_lpips),
        ("dinov2", "mean DINOv2 distance", means.get("dinov2"), "at most", limits.max_dinov2),
    ]
    if views := [name for name in means if name.startswith("view_") and name.endswith(".psnr_db")]:
        view = min(views, key=means.__getitem__)  # good cameras must not cover for a broken one
        what = f"mean PSNR of {view.partition('.')[0].replace('_', ' ')}"
        checks.append(("worst_view_psnr_db", what, means[view], "at least", limits.min_psnr))
    gates = [
        _hold(name, what, value, bound, limit, f"these samples have no {what}" if psnr else NOTHING_COMPARED)
        for name, what, value, bound, limit in checks
        if limit is not None
    ]
    return [gate.with_(status="fail") if psnr and gate.value is None else gate for gate in gates]


def cost_gates(
    reference: Performance, candidate: Performance, ratios: Ratios, limits: Thresholds
) -> list[Gate]:
    """Apply the limits on latency and memory, which only a GPU's measurements can meet."""
    checks = [
        ("latency", "latency over the reference's", ratios.latency, limits.max_latency_ratio),
        ("memory", "engine memory over the reference's", ratios.engine_memory, limits.max_memory_ratio),
    ]
    return [
        _hold(name, what, value, "at most", limit, why_unmeasured(reference, candidate))
        for name, what, value, limit in checks
        if limit is not None
    ]


def why_unmeasured(reference: Performance, candidate: Performance) -> str:
    """Say why two variants have no ratio of latency or memory."""
    if reason := candidate.reason or reference.reason:
        return reason
    if candidate.gpu is None or reference.gpu is None:
        return "it did not run on a GPU"
    if candidate.gpu != reference.gpu:
        return f"the reference ran on {reference.gpu} and the candidate on {candidate.gpu}"
    if _streams(reference, candidate):
        return "memory was not compared, since a plan that streams its weights takes whatever is free"
    return "the run gave no figure"


def _streams(reference: Performance, candidate: Performance) -> bool:
    """Tell whether either variant streamed its weights, on a GPU that both ran on."""
    on_one_gpu = candidate.gpu is not None and candidate.gpu == reference.gpu
    return on_one_gpu and bool(reference.streamed_bytes or candidate.streamed_bytes)


def golden_call_gate(golden_calls: Sequence[GoldenCallCheck], end_to_end_db: float | None = None) -> Gate:
    """Hold the reference to PyTorch's golden calls, so that a wrong one cannot vouch for a candidate."""
    name = "reference_vs_pytorch"
    if not golden_calls:
        return Gate(name=name, status="not measured", detail="there are no stored PyTorch calls to replay")
    for call in golden_calls:
        if call.relative_l2 is None:
            detail = f"{call.component}'s output is not finite on call {call.call}"
            return Gate(name=name, status="fail", limit=call.tolerance, detail=detail)
    worst = max(golden_calls, key=lambda call: (call.relative_l2 or 0) / (call.tolerance or 1e-30))
    what = (
        f"{worst.component}'s relative L2 from PyTorch (call {worst.call}, the worst of {len(golden_calls)})"
    )
    call_gate = _hold(name, what, worst.relative_l2, "at most", worst.tolerance, "")
    image_gate = _hold(
        name, "a whole sample's PSNR from PyTorch's", end_to_end_db, "at least", _SAME_IMAGE_DB, ""
    )
    return image_gate if image_gate.status == "fail" and call_gate.status == "pass" else call_gate


def parse_require(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return choose_all("--require item", names, REQUIREMENTS)


def verdict(
    reference: Reference,
    candidates: Mapping[str, Candidate],
    judged: str,
    require: Iterable[str] = (),
    unscored: Iterable[str] = (),
) -> tuple[Literal["pass", "fail"], str]:
    """Return the verdict and its reason.

    A run fails if a gate failed, a variant was not scored, or something required was not measured. The reason
    for a pass names what was not measured.
    """
    require = parse_require(require)
    gates = [(reference.variant, gate) for gate in reference.gates or [golden_call_gate(reference.controls)]]
    gates += [(name, gate) for name, candidate in candidates.items() for gate in candidate.gates]
    failed: dict[str, list[str]] = {}
    for name, gate in gates:
        if gate.status == "fail":
            failed.setdefault(name, []).append(gate.detail)
    problems = [
        f"{name}: {first}" + (f" (and {len(rest)} more of its gates failed)" if rest else "")
        for name, (first, *rest) in failed.items()
    ]
    problems += [f"{name} was not scored, and --candidate did not leave it out" for name in unscored]
    if not candidates:
        problems.append("No candidate was judged")
    if "plan" in require and judged != "plan":
        problems.append("Required but not measured: plan (the ONNX graph was judged in its place)")
    unmet: dict[str, list[str]] = {}  # reason -> what it kept from being measured
    for name, candidate in candidates.items():
        for item, reason in _unmeasured(reference, candidate):
            if item in require:
                unmet.setdefault(reason, []).append(f"{name} {item}")
    problems += [f"Required but not measured: {', '.join(items)} ({why})" for why, items in unmet.items()]
    if problems:
        return "fail", " ".join(f"{problem.rstrip('.')}." for problem in problems)
    passed = f"{', '.join(candidates)} passed every measured gate."
    return "pass", passed + left_open(gate for _, gate in gates)


def has_limits(candidate: Candidate) -> bool:
    """Tell whether a candidate was held to anything more than having outputs, as under --gate none."""
    return any(gate.name != "outputs" for gate in candidate.main_gates)


def quality_gates(candidate: Candidate) -> list[Gate]:
    """Return the gates that measured how good a candidate's images are."""
    measured = (gate for gate in candidate.main_gates if gate.status != "not measured")
    return [gate for gate in measured if gate.name not in ("outputs", *COST_GATES)]


def left_open(gates: Iterable[Gate]) -> str:
    """Return the sentence that follows a pass if some gates were not measured, or else nothing."""
    names = ", ".join(dict.fromkeys(gate.name for gate in gates if gate.status == "not measured"))
    return f" Not measured: {names}." if names else ""


def _unmeasured(reference: Reference, candidate: Candidate) -> Iterator[tuple[str, str]]:
    """Yield what --require can ask for and this candidate lacks, each with the reason."""
    performances = reference.performance, candidate.performance
    if candidate.ratios.latency is None:
        yield "latency", why_unmeasured(*performances)
    if candidate.ratios.engine_memory is None and not _streams(
        *performances
    ):  # streamed plans have no such figure
        yield "memory", why_unmeasured(*performances)
    baseline = next((gate for gate in candidate.gates if gate.name == "baseline"), None)
    if baseline is None or baseline.status == "not measured":
        yield "baseline", baseline.detail if baseline else "no --baseline was given"


def too_often_blanked(extra_blanks: int, samples: int) -> bool:
    """Tell whether a safety checker blanked too many more samples of a candidate than of the reference."""
    return extra_blanks > _STRAY_BLANKS * samples


def outputs_gate(samples: Sequence[SampleResult], extra_blanks: int) -> Gate:
    """Check that every output exists, is finite and shows something. This gate cannot be turned off."""
    failed = [sample for sample in samples if sample.failure]
    blanked = [sample for sample in samples if sample.blanked and not sample.failure]
    compared = len(samples) - len(failed) - len(blanked)
    detail = f"{compared} of {len(samples)} samples compared"
    if failed:
        detail += (
            f"; {len(failed)} failed ({_sample_numbers(failed)}){', the first' if len(failed) > 1 else ''}: "
        )
        detail += (failed[0].failure or "").rstrip(".")
    if blanked:
        detail += (
            f"; {len(blanked)} not comparable, blanked by the safety checker ({_sample_numbers(blanked)})"
        )
    if withheld := too_often_blanked(extra_blanks, len(samples)):
        detail += f", {extra_blanks} more than the reference, but at most {_STRAY_BLANKS:.0%} of all may be"
    status: Literal["pass", "fail"] = "pass" if compared and not failed and not withheld else "fail"
    return Gate(name="outputs", status=status, value=len(failed), limit=0, detail=detail)


def _sample_numbers(samples: Sequence[SampleResult]) -> str:
    shown = ", ".join(str(sample.index) for sample in samples[:_NAMED_SAMPLES])
    more = ", ..." if len(samples) > _NAMED_SAMPLES else ""
    return f"samples {shown}{more}" if len(samples) > 1 else f"sample {shown}"


def _hold(name: str, what: str, value: float | None, bound: str, limit: float, why_none: str) -> Gate:
    """Make the gate that holds `value` "at least" or "at most" to `limit`. `what` names it in the message."""
    if value is None:
        return Gate(name=name, status="not measured", limit=limit, detail=why_none)
    holds = value >= limit if bound == "at least" else value <= limit
    # Enough digits that a near miss does not print as the limit itself.
    digits = next((n for n in range(4, 17) if f"{value:.{n}g}" != f"{limit:.{n}g}"), 4)
    outcome = f"{bound} {limit:g} as required" if holds else f"but must be {bound} {limit:g}"
    detail = f"{what} is {value:.{digits}g}, {outcome}"
    return Gate(name=name, status="pass" if holds else "fail", value=value, limit=limit, detail=detail)
