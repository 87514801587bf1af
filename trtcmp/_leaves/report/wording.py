"""The sentences, figures and tables that the terminal, the page and the Markdown share."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from shlex import quote

from trtcmp._compare.gates import why_unmeasured
from trtcmp._core.compiler.kernels import KernelSummary
from trtcmp._core.metrics.schema import Candidate, Gate, LayerDiff, Reference, Report, Side, Summary
from trtcmp._util.errors import some

MISSING = "-"
# Control codes drive terminals and are not valid XML; direction overrides reorder what follows them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

# Gates whose findings are shown even when they pass.
_ALWAYS_SHOWN = ("ruin", "damage", "same_picture", "baseline", "baseline_speedup", "baseline_memory")

Rows = list[list[str]]  # the first is the header


def plain(text: str) -> str:
    """On one line, with control codes spelled out."""
    return _UNSAFE.sub(lambda found: " " if found[0] in "\t\n\r" else ascii(found[0])[1:-1], text)


def lines(text: str) -> str:
    """As `plain`, for a command, whose quoted line breaks matter."""
    return "\n".join(map(plain, text.split("\n")))


def number(value: float | None, spec: str = ".4g") -> str:
    return MISSING if value is None else format(value, spec)


def size(count_bytes: int | None) -> str:
    if count_bytes is None:
        return MISSING
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count_bytes >= 2**power:
            return f"{count_bytes / 2**power:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count_bytes} B"


def duration(time_ms: float | None) -> str:
    if time_ms is None:
        return MISSING
    return f"{time_ms / 1000:.1f} s" if time_ms >= 10_000 else f"{time_ms:.4g} ms"


def mean_and_spread(summary: Summary | None) -> str:
    if summary is None or summary.ci95 is None:
        return number(summary.mean if summary else None, ".2f")
    return f"{summary.mean:.2f} +/- {max(abs(end - summary.mean) for end in summary.ci95):.2f}"


def interval(summary: Summary) -> str:
    return MISSING if summary.ci95 is None else f"{summary.ci95[0]:.5g} to {summary.ci95[1]:.5g}"


def status(gates: Sequence[Gate]) -> str:
    statuses = {gate.status for gate in gates}
    return next((outcome for outcome in ("fail", "pass") if outcome in statuses), "not measured")


def sides(report: Report) -> list[tuple[str, Reference | Candidate]]:
    return [(report.reference.variant, report.reference), *report.candidates.items()]


def all_gates(report: Report) -> list[tuple[str, Gate]]:
    return [(name, gate) for name, side in sides(report) for gate in side.gates]


def what_was_judged(report: Report) -> str:
    count = max((len(candidate.samples) for candidate in report.candidates.values()), default=0)
    scope = f"{count:,} sample{'s' * (count != 1)} against {report.reference.variant}, gate {report.gate}"
    gpu = report.reference.performance.gpu
    if report.judged == "plan":
        return f"Judged the TensorRT plans{f' on {gpu}' if gpu else ''}: {scope}."
    where = f"with {report.runtime} on {gpu or 'the CPU'}"
    return f"Judged the ONNX graphs {where}, not the TensorRT plans: {scope}."


def not_measured(report: Report) -> list[str]:
    """One sentence per reason. Latency and memory count even with their gates off."""
    by_reason: dict[str, dict[str, None]] = {}
    for _, gate in all_gates(report):
        if gate.status == "not measured" and gate.name not in ("latency", "memory"):
            by_reason.setdefault(gate.detail, {})[gate.name] = None
    for candidate in report.candidates.values():
        reason = why_unmeasured(report.reference.performance, candidate.performance)
        ratios = {"latency": candidate.ratios.latency, "memory": candidate.ratios.engine_memory}
        for name, ratio in ratios.items():
            if ratio is None:
                by_reason.setdefault(reason, {})[name] = None
    return [f"Not measured: {', '.join(names)} ({why.rstrip('.')})." for why, names in by_reason.items()]


def quality_rows(report: Report) -> Rows:
    rows = [["variant", "gates", "PSNR dB", "worst", "SSIM", "MAE", "cosine", "rel. L2"]]
    for name, candidate in report.candidates.items():
        metrics = candidate.metrics
        psnr = metrics.get("psnr_db")
        specs = (("ssim", ".4f"), ("mae", ".2f"), ("cosine_similarity", ".4f"), ("relative_l2", ".4f"))
        means = [format(one.mean, spec) if (one := metrics.get(key)) else MISSING for key, spec in specs]
        worst = number(psnr.min if psnr else None, ".2f")
        rows.append([name, status(candidate.gates), mean_and_spread(psnr), worst, *means])
    return rows


def cost_rows(report: Report) -> Rows:
    """Each figure with its ratio to the reference. What no GPU measured is never shown."""
    rows = [["variant", "latency", "engine memory", "device peak", "plan size"]]
    for name, side in sides(report):
        found = side.performance
        cells = [MISSING, MISSING, MISSING, size(found.plan_bytes)]
        if found.gpu:
            latency = duration(found.latency.mean_ms if found.latency else None)
            cells[:3] = latency, size(found.engine_memory_bytes), size(found.peak_device_bytes)
        if isinstance(side, Candidate):
            to = side.ratios
            for column, ratio in enumerate((to.latency, to.engine_memory, to.peak_device, to.plan_size)):
                cells[column] += "" if ratio is None else f" {ratio:.2f}x"
        rows.append([name, *cells])
    return rows


def call_rows(report: Report) -> Rows:
    """Nothing unless some variant skips steps."""
    rows = [["variant", "engine calls", "fewer by", "measured speed-up", "PSNR dB"]]
    full = report.reference.engine_calls

    def row(name: str, calls: int | None, speedup: float | None, psnr: Summary | None) -> list[str]:
        ratios = (full / calls if full and calls else None, speedup)
        return [
            name,
            number(calls, "d"),
            *(f"{r:.2f}x" if r else MISSING for r in ratios),
            mean_and_spread(psnr),
        ]

    rows.append(row(report.reference.variant, full, None, None))
    for name, each in report.candidates.items():
        rows.append(row(name, each.engine_calls, each.ratios.speedup, each.metrics.get("psnr_db")))
        if plain := each.control:
            rows.append(row(f"control: {plain.steps} plain steps", plain.engine_calls, None, plain.psnr_db))
    return rows if any(each.control for each in report.candidates.values()) else []


def layer_rows(layers: Sequence[LayerDiff]) -> Rows:
    rows = [["layer", "own SQNR dB", "rel. L2", "clipped"]]
    for layer in layers:
        own = layer.fault or number(layer.own_sqnr_db, ".1f")
        rows.append(
            [layer.name, own, number(layer.own_relative_l2, ".4f"), number(layer.clipped_share, ".2%")]
        )
    return rows


def findings(candidate: Candidate) -> Iterator[str]:
    """What the tables leave out."""
    if any(sample.blanked for sample in candidate.samples):
        yield from (
            gate.detail for gate in candidate.gates if gate.name == "outputs" and gate.status == "pass"
        )
    yield from (
        gate.detail for gate in candidate.gates if gate.name in _ALWAYS_SHOWN and gate.status == "pass"
    )
    extras = {
        "worst_frame.psnr_db": "worst frame's PSNR",
        "temporal_mae": "error in frame-to-frame change",
        "dinov2": "DINOv2 distance",
        "lpips": "LPIPS",
    }
    means = [(label, candidate.metrics.get(name)) for name, label in extras.items()]
    if shown := [f"{label} {summary.mean:.4g}" for label, summary in means if summary]:
        yield ", ".join(shown)
    if (speedup := candidate.ratios.speedup) is not None:
        ends = candidate.ratios.speedup_ci95
        spread = f"95% interval {ends[0]:.2f} to {ends[1]:.2f}" if ends else "too few runs for an interval"
        yield f"speed-up {speedup:.2f}x ({spread})"
    if candidate.control and not candidate.control.beaten:
        yield f"skipping does NOT beat its control, plain sampling with {candidate.control.steps} steps"
    for cause in candidate.slow_causes:
        yield f"why it may be slow: {cause}"


def attention_runs(kernels: KernelSummary) -> str:
    runs = Counter((run.fused, run.precision) for run in kernels.attention.values())
    return ", ".join(f"{n} {'' if fused else 'not '}fused in {kind}" for (fused, kind), n in runs.items())


def compiled(candidate: Candidate, reference: Side) -> Iterator[str]:
    """What the compiler made of each graph that is the candidate's own."""
    for part, own in candidate.kernels.items():
        if own == (theirs := reference.kernels.get(part)):
            continue
        facts = [f"{own.count} kernels" + (f" against {theirs.count}" if theirs else "")]
        if own.activation_bytes and theirs and theirs.activation_bytes:
            facts.append(f"{own.activation_bytes / theirs.activation_bytes:.2f}x the activation bytes")
        if own.quantized_share is not None:
            facts.append(f"{own.quantized_share:.0%} of the multiply-adds quantized")
        if own.attention:
            facts.append(f"attention {attention_runs(own)}")
        if own.fallbacks:
            facts.append(f"{some(own.fallbacks)} left in 16 or 32 bits")
        yield f"the compiler lists, for {part}: {'; '.join(facts)}"


def spread(side: Side) -> Iterator[str]:
    if not (ranks := side.ranks):
        return
    ways = [f"tokens split in {ranks.context_parallel}"] * (ranks.context_parallel > 1)
    ways += ["guidance split in 2"] * ranks.cfg_parallel
    sent = ranks.exchanged_reason or f"{size(ranks.exchanged_bytes_per_step)} exchanged for each step"
    yield f"{ranks.count} ranks, with {' and '.join(ways)}; {sent}"
    where = "GPU" if side.performance.gpu else "host"
    peaks = (
        each.peak_device_bytes if side.performance.gpu else each.peak_host_bytes for each in ranks.memory
    )
    yield f"peak {where} memory of each rank: {', '.join(map(size, peaks))}"


def remarks(report: Report) -> list[str]:
    lines = [
        f"{name}: {line}"
        for name, side in report.candidates.items()
        for line in (*findings(side), *spread(side), *compiled(side, report.reference))
    ]
    if whole := report.reference.end_to_end:
        lines.append(
            f"End to end: {report.reference.variant} is at {whole.psnr_db:.1f} dB from the pipeline that it "
            "was built from, on one sample."
            if whole.psnr_db is not None
            else f"Not checked end to end: {whole.reason}."
        )
    if floor := (report.reference.noise_floor or {}).get("psnr_db"):
        lines.append(
            f"Noise floor: {report.reference.variant} is at {mean_and_spread(floor)} dB from PyTorch."
        )
    return [*lines, *not_measured(report), *report.notes]


def layer_findings(candidate: Candidate) -> Iterator[str]:
    if (summary := candidate.layer_summary) is None:
        return
    yield f"{summary.matched} layers matched, on {len(summary.calls)} calls."
    if summary.first_fault:
        yield f"First fault: {summary.first_fault}"
    if summary.probe_agrees is not None:
        outcome = "agrees" if summary.probe_agrees else "does NOT agree"
        distance = number(summary.probe_relative_l2)
        yield f"The probed engine {outcome} with the shipped one (relative L2 {distance})."


def suggestion(candidate: Candidate) -> str | None:
    """Ready to paste into a shell."""
    summary = candidate.layer_summary
    return f"--ignored-layers {quote(summary.suggestion)}" if summary and summary.suggestion else None
