"""The figures and sentences that the terminal, the page and the Markdown share."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from shlex import quote

from pydantic import JsonValue

from trtcmp._compare.gates import why_unmeasured
from trtcmp._core.compiler.kernels import KernelSummary
from trtcmp._core.metrics.schema import Candidate, Gate, Recommendation, Report, Row, Summary, VariantRun
from trtcmp._util.console import printable
from trtcmp._util.errors import some

MISSING = "-"

# Gates whose findings are shown even when they pass.
_ALWAYS_SHOWN = ("ruin", "damage", "same_picture", "baseline", "baseline_speedup", "baseline_memory")


def plain(text: str) -> str:
    """Put text on one line, with its control codes spelled out."""
    return printable(re.sub("[\t\n\r]", " ", text))


def shell(command: str) -> str:
    """Return a command from `shlex.join` that is safe to show, and still gives a shell the same words.

    A control code can only be within single quotes there. It is replaced by a `printf` that writes it.
    """

    def spelled(code: str) -> str:
        errors = "surrogateescape" if "\udc80" <= code <= "\udcff" else "surrogatepass"
        octal = "".join(f"\\{byte:03o}" for byte in code.encode(errors=errors))
        return f"'\"$(printf '{octal}')\"'"

    return "".join(letter if printable(letter) == letter else spelled(letter) for letter in command)


def number(value: float | None, digits: str = ".4g") -> str:
    return MISSING if value is None else format(value, digits)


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
    """Format a mean with the longer half of its 95% interval."""
    if summary is None or summary.ci95 is None:
        return number(summary.mean if summary else None, ".2f")
    return f"{summary.mean:.2f} +/- {max(abs(end - summary.mean) for end in summary.ci95):.2f}"


def interval(summary: Summary) -> str:
    return MISSING if summary.ci95 is None else f"{summary.ci95[0]:.5g} to {summary.ci95[1]:.5g}"


def status(gates: Sequence[Gate]) -> str:
    """Sum up a variant's gates: any failure fails, and it takes a pass to pass."""
    statuses = {gate.status for gate in gates}
    return next((outcome for outcome in ("fail", "pass") if outcome in statuses), "not measured")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def all_gates(report: Report) -> list[tuple[str, Gate]]:
    return [(name, gate) for name, variant in report.variants for gate in variant.gates]


def further_failures(report: Report) -> list[str]:
    """Return the failed gates that the verdict's reason only counts."""
    lines = [f"{name}: {gate.detail}" for name, gate in all_gates(report) if gate.status == "fail"]
    return [line for line in lines if line.rstrip(".") not in report.reason]


def what_was_judged(report: Report) -> str:
    count = max((len(candidate.samples) for candidate in report.candidates.values()), default=0)
    scope = f"{counted(count, 'sample')} against {report.reference.variant}, gate {report.gate}"
    gpu = report.reference.performance.gpu
    if report.judged == "plan":
        return f"Judged the TensorRT plans{f' on {gpu}' if gpu else ''}: {scope}."
    where = f"with {report.runtime} on {gpu or 'the CPU'}"
    return f"Judged the ONNX graphs {where}, not the TensorRT plans: {scope}."


def row_size(row: Row) -> str | None:
    return f"{row.size}, {counted(row.num_frames, 'frame')}" if row.num_frames else row.size


def coverage_notes(report: Report) -> list[str]:
    """Say which gates could not be measured in the rows beside the main one."""
    rows_by_gate: dict[str, dict[str, None]] = defaultdict(dict)
    for row in (row for candidate in report.candidates.values() for row in candidate.rows):
        for gate in row.gates:
            if gate.status == "not measured":
                rows_by_gate[gate.name][row.name] = None
    return [f"Not measured {some(list(rows))}: {gate}." for gate, rows in rows_by_gate.items()]


def when_made(report: Report) -> str:
    return f"Made on {report.created:%Y-%m-%d at %H:%M %Z}." if report.created else ""


def advice(recommendation: Recommendation) -> str:
    """Return the headline of a recommendation."""
    if recommendation.variant is None:
        return "No variant to recommend"
    return f"Use {' or '.join([recommendation.variant, *recommendation.ties])}"


def speed_notes(report: Report) -> list[str]:
    """Say what the estimates are, and why a variant has none."""
    notes = []
    if estimate := next((variant.estimate for _, variant in report.variants if variant.estimate), None):
        notes.append(f"Times are for one {estimate.gpu}. {estimate.basis} No gate uses it.")
    names_by_reason = defaultdict(list)
    for name, variant in report.variants:
        if variant.estimate_reason:
            names_by_reason[variant.estimate_reason.rstrip(".")].append(name)
    return notes + [
        f"No estimate of speed for {', '.join(names)}: {why}." for why, names in names_by_reason.items()
    ]


def not_measured(report: Report) -> list[str]:
    """Return a sentence for each reason. Latency and memory are named even if their gates are off."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for _, gate in all_gates(report):
        if gate.status == "not measured" and gate.name not in ("latency", "memory"):
            by_reason[gate.detail][gate.name] = None
    for candidate in report.candidates.values():
        reason = why_unmeasured(report.reference.performance, candidate.performance)
        for name, ratio in (
            ("latency", candidate.ratios.latency),
            ("memory", candidate.ratios.engine_memory),
        ):
            if ratio is None:
                by_reason[reason][name] = None
    return [f"Not measured: {', '.join(names)} ({why.rstrip('.')})." for why, names in by_reason.items()]


def findings(candidate: Candidate, reference: VariantRun) -> Iterator[str]:
    """Yield what the tables leave out about a candidate."""
    shown = {*_ALWAYS_SHOWN, "outputs"} if any(s.blanked for s in candidate.samples) else _ALWAYS_SHOWN
    yield from (gate.detail for gate in candidate.gates if gate.name in shown and gate.status == "pass")
    if worst_frame := candidate.metrics.get("worst_frame.psnr_db"):
        yield f"each video's worst frame has a PSNR of {worst_frame.mean:.4g} dB, on average"
    if flicker := candidate.metrics.get("temporal_mae"):
        yield f"the error in frame-to-frame change is {flicker.mean:.4g} levels"
    if (speedup := candidate.ratios.speedup) is not None:
        ends = candidate.ratios.speedup_ci95
        spread = f"95% interval {ends[0]:.2f} to {ends[1]:.2f}" if ends else "too few runs for an interval"
        whole = candidate.ratios.request_speedup
        yield f"speed-up {speedup:.2f}x ({spread})" + (
            f", and {whole:.2f}x for a whole request" if whole else ""
        )
    if candidate.control and not candidate.control.beaten:
        yield f"skipping does NOT beat plain sampling with {candidate.control.steps} steps"
    yield from (f"why it may be slow: {cause}" for cause in candidate.slow_causes)
    yield from _across_ranks(candidate)
    if candidate.build and candidate.build.quantized_share:
        yield f"its quantized share is {candidate.build.quantized_share:.1%} of the multiply-adds"
    for name, kernels in candidate.kernels.items():
        if kernels != reference.kernels.get(name):
            yield from _compiled(name, kernels, reference.kernels.get(name))


def attention_runs(kernels: KernelSummary) -> str:
    """Say how a plan computes its attentions: "6 attentions run in FP16 without a fused kernel"."""
    runs = Counter((run.fused, run.precision) for run in kernels.attention.values())
    return ", and ".join(
        f"{counted(count, 'attention')} {'runs' if count == 1 else 'run'} in {precision.upper()} "
        f"{'with' if fused else 'without'} a fused kernel"
        for (fused, precision), count in runs.items()
    )


def _compiled(component: str, kernels: KernelSummary, reference: KernelSummary | None) -> Iterator[str]:
    """Yield what the compiler made of one of a candidate's graphs."""
    sentence = f"the {component} compiles to {counted(kernels.count, 'kernel')}"
    if reference:
        sentence += f" (the reference's to {reference.count:,})"
    if kernels.activation_bytes and reference and reference.activation_bytes:
        change = kernels.activation_bytes / reference.activation_bytes - 1
        sentence += (
            f", which read and write {abs(change):.0%} {'more' if change > 0 else 'less'} activation memory"
        )
    yield f"{sentence}; {attention_runs(kernels)}" if kernels.attention else sentence
    if names := some(kernels.fallbacks):
        yield f"the compiler left quantized layers of the {component} in 16 or 32 bits: {names}"


def _across_ranks(variant: VariantRun) -> Iterator[str]:
    if not (ranks := variant.ranks):
        return
    splits = [f"tokens split in {ranks.context_parallel}"] if ranks.context_parallel > 1 else []
    if ranks.tensor_parallel > 1:
        splits.append(f"weights split in {ranks.tensor_parallel}")
    if ranks.cfg_parallel:
        splits.append("guidance split in 2")
    sent = ranks.exchanged_reason or f"{size(ranks.exchanged_bytes_per_step)} exchanged for each step"
    yield f"{ranks.count} ranks, with {' and '.join(splits)}; {sent}"
    on_gpu = variant.performance.gpu
    peaks = (memory.peak_device_bytes if on_gpu else memory.peak_host_bytes for memory in ranks.memory)
    yield f"peak {'GPU' if on_gpu else 'host'} memory of each rank: {', '.join(map(size, peaks))}"


def run_notes(report: Report) -> Iterator[str]:
    """Yield what holds for the run and not for one candidate."""
    reference = report.reference
    if (check := reference.end_to_end) and check.psnr_db is not None:
        yield (
            f"End to end: {reference.variant} is at {check.psnr_db:.1f} dB from the pipeline that it "
            "was built from, on one sample."
        )
    elif check:
        yield f"Not checked end to end: {check.reason}."
    if floor := (reference.noise_floor or {}).get("psnr_db"):
        yield f"Noise floor: {reference.variant} is at {mean_and_spread(floor)} dB from PyTorch."
    yield from not_measured(report)
    yield from report.notes


def remarks(report: Report) -> list[str]:
    """Return every candidate's findings and then the run's notes, as one list."""
    return [
        *(
            f"{name}: {line}"
            for name, c in report.candidates.items()
            for line in findings(c, report.reference)
        ),
        *run_notes(report),
    ]


def build_facts(variant: VariantRun) -> dict[str, str]:
    """Describe how a variant was built. What does not apply to it is left out."""
    if (build := variant.build) is None:
        return {}
    facts = {}
    if build.recipe:
        changes = "; ".join(f"{name} = {_setting(value)}" for name, value in build.recipe_changes.items())
        facts["recipe"] = f"{build.recipe}, but with {changes}" if changes else build.recipe
    elif build.foreign:
        facts["recipe"] = "none: another tool built it"
    elif build.quantized_share:
        facts["recipe"] = "none: its scales were imported"
    if calibration := build.calibration:
        steps = f" of {counted(calibration.steps, 'step')}" if calibration.steps else ""
        prompts = f", with {calibration.prompts} prompts" if calibration.prompts else ""
        facts["calibration"] = (
            f"{counted(calibration.samples, 'sample')}{steps}{prompts}, on {calibration.device}"
        )
    if build.parent:
        facts["parent"] = build.parent
    facts["target"] = (
        f"{build.target}, compiled by {build.compiler}" if build.target else "no plan was compiled"
    )
    return facts


def _setting(value: JsonValue) -> str:
    """Format a field of a recipe. A tuned recipe names hundreds of layers, so long lists are shortened."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_setting(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return some(list(map(_setting, value)), most=6) or "none"
    return value if isinstance(value, str) else json.dumps(value)


def diagnosed_sample(*candidates: Candidate) -> str:
    """Name the sample that these candidates' layers and drift were measured on."""
    names = {
        f"sample {sample.index} (seed {sample.seed})"
        for candidate in candidates
        for sample in candidate.samples
        if candidate.layer_summary and sample.index == candidate.layer_summary.sample
    }
    return "each variant's worst sample" if len(names) > 1 else next(iter(names), "one sample")


def layer_findings(candidate: Candidate) -> Iterator[str]:
    if (summary := candidate.layer_summary) is None:
        return
    calls = counted(len(summary.calls), "denoiser call")
    yield f"Compared {counted(summary.matched, 'layer')}, on {calls} of {diagnosed_sample(candidate)}."
    if summary.first_fault:
        yield f"First fault: {summary.first_fault}"
    if summary.probe_agrees is not None:
        outcome = "agrees" if summary.probe_agrees else "does NOT agree"
        distance = number(summary.probe_relative_l2)
        yield f"The probed engine {outcome} with the shipped one (relative L2 {distance})."


def layer_advice(candidate: Candidate) -> list[tuple[str, str | None]]:
    """Return what to do about a candidate's layers: sentences, each with the command that it leads to."""
    if (summary := candidate.layer_summary) is None:
        return []
    if not summary.suggestion:
        nothing = (
            "No layer stands out: keeping the worst in 16 bits would gain about as little as keeping any "
            "others. Try another precision or recipe, or `trtcmp tune`."
        )
        return [(nothing, None)] if summary.saving_unit else []
    layers = counted(summary.suggestion.count(",") + 1, "layer")
    text = f"Keep {layers} in 16 bits."
    if summary.expected_gain_db is not None:
        whole = f"the {summary.saving_unit} that quantization saves"
        if summary.saving_unit == "multiply-adds":
            whole = "the quantized multiply-adds"
        text += (
            f" Expected gain: {summary.expected_gain_db:.1f} dB of mean PSNR, simulated on "
            f"{summary.gain_samples} other samples. That gives up {summary.lost_saving:.0%} of {whole}."
        )
    if not summary.commands:
        return [(f"{text} Add this to the variant's build:", f"--ignored-layers {quote(summary.suggestion)}")]
    leads = (f"{text} To add that variant:", "Then, to skip as many of its steps:")
    return list(zip(leads, summary.commands, strict=False))
