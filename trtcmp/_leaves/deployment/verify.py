"""Whether the files that are deployed are the ones that a comparison passed. Hashes decide, not names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtcmp._bundle.bundle import MANIFEST, Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.gates import REQUIREMENTS
from trtcmp._compare.run_folder import read_report
from trtcmp._core.compiler.compatibility import fitting_plan
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.schema import Candidate, Reference, Report
from trtcmp._leaves.deployment.triton import schedule_beside
from trtcmp._util.errors import InputError
from trtcmp._util.files import sha256

_MODEL = "the rest of the model"
_REMEDY = "Run `trtcmp compare` on this bundle"


@dataclass(frozen=True)
class Finding:
    file: str
    ok: bool
    detail: str


def verify(deployed: str | Path, runs: Sequence[str], variant: str | None, graphs: bool) -> list[Finding]:
    """`deployed` is a bundle, a plan, or a folder of plans. With `graphs`, ONNX files stand in for plans."""
    path = Path(deployed).expanduser()
    reports = {run: read_report(run) for run in runs}
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a bundle, a plan, or a Triton repository.")
    if not reports and (variant or graphs):
        raise InputError("--variant and --graphs would have no effect without --report.")
    if (path / MANIFEST).exists():
        return _verify_bundle(open_bundle(path), reports, variant, graphs)
    if not reports or graphs:
        raise InputError(f"{path} is not a bundle, so it needs --report, and cannot take --graphs.")
    plans = [path] if path.is_file() else sorted(file for file in path.rglob("*.plan") if file.is_file())
    if not plans:
        raise InputError(f"{path} is not a bundle, and holds no .plan file.")
    return [
        _judged(str(plan), sha256(plan), reports, variant, "plan", schedule_beside(plan)) for plan in plans
    ]


def _verify_bundle(
    bundle: Bundle, reports: dict[str, Report], variant: str | None, graphs: bool
) -> list[Finding]:
    manifest = bundle.manifest
    faults = {path: fault for path in sorted(manifest.paths()) if (fault := bundle.fault(path))}
    findings = [Finding(path, False, fault) for path, fault in faults.items()] or [
        Finding(MANIFEST, True, f"all {len(manifest.paths())} files have the hashes that it lists")
    ]
    if not reports:
        return findings
    quantized = [name for name in manifest.variants if name != REFERENCE]
    names = [bundle.variant(variant)[0]] if variant else quantized or [REFERENCE]
    components = {
        (c.onnx, manifest.files[own.skipping.path].sha256 if own.skipping else None): (c, own.skipping)
        for own in (manifest.variants[name] for name in names)
        for c in own.components.values()
    }
    judged: set[str] = set()
    for (_, schedule), (component, skipping) in components.items():
        # The plan that this machine would load. If it would load none, any of them may be deployed.
        plans = [fitting] if (fitting := fitting_plan(component)) else component.plans
        paths = [component.onnx, component.data] if graphs else [plan.path for plan in plans]
        if not paths:
            findings.append(Finding(component.onnx, False, "has no plan"))
        paths += component.weight_paths()
        hashes = {path: sha256(bundle.file(path)) for path in paths if path not in faults}
        for path, value in hashes.items():
            shown = f"{path} with {skipping.path}" if skipping else path
            findings.append(_judged(shown, value, reports, None, "onnx" if graphs else "plan", schedule))
        judged.update(hashes.values())
    if faults.keys() & manifest.packed.pipeline:
        return findings
    return [*findings, *dict.fromkeys(_same_model(bundle, reports, judged))]


def _same_model(bundle: Bundle, reports: dict[str, Report], judged: set[str]) -> Iterator[Finding]:
    """Whether the files with these hashes were judged in the model that they would now go into."""
    try:
        own = fingerprint(bundle)
    except InputError:  # the source is elsewhere, or was an object
        own = bundle.manifest.source.fingerprint
    for run, report in reports.items():
        for side in (side for side in _sides(report) if judged & set(side.files.values())):
            if changed := own.differences(side.fingerprint):
                detail = f"differs from the one judged in {run}, in: {changed}. {_REMEDY}"
                yield Finding(_MODEL, False, detail)
            elif changed is not None:
                yield Finding(_MODEL, True, f"is the one judged in {run}")
            else:
                # A pack ships its model, so there a doubt fails, unless a fingerprint was never recorded.
                fails = bundle.manifest.packed.pipeline and side.fingerprint.known and own.known
                detail = f"not checked against {run}: {own.why_unchecked(side.fingerprint)}. {_REMEDY}"
                yield Finding(_MODEL, not fails, detail)


def _sides(report: Report) -> list[Reference | Candidate]:
    return [*report.candidates.values(), report.reference]


def _judged(
    file: str, value: str, reports: dict[str, Report], variant: str | None, kind: str, schedule: str | None
) -> Finding:
    """A file that several variants share has passed if one of them has, and a failure in any run counts.

    With other skipped steps than those of the hash `schedule`, it makes other images, and counts as another.
    """
    by_run = [list(_findings(file, value, run, each, variant, schedule)) for run, each in reports.items()]
    if found := [max(each, key=lambda finding: finding.ok) for each in by_run if each]:
        return min(found, key=lambda finding: finding.ok)
    if all(report.judged != kind for report in reports.values()):
        if kind == "onnx":
            return Finding(file, False, "was never run: plans were judged. Leave out --graphs")
        remedy = "Compare on a GPU, or check those with --graphs"
        return Finding(file, False, f"was never run: only ONNX graphs were judged. {remedy}")
    return Finding(file, False, f"is not a file that was judged{f' as {variant}' if variant else ''}")


def _findings(
    file: str, value: str, run: str, report: Report, variant: str | None, schedule: str | None
) -> Iterator[Finding]:
    for side in (side for side in _sides(report) if side.schedule == schedule):
        if value in side.files.values() and (variant is None or side.variant == variant.lower()):
            where = f"as {side.variant} in {run}, on {side.performance.gpu or report.runtime}"
            if problem := _problem(report, side):
                yield Finding(file, False, f"did not pass {where}: {problem}")
            else:
                yield Finding(file, True, f"passed {where}, with the gate {report.gate}")


def _problem(report: Report, side: Reference | Candidate) -> str | None:
    """A failed run clears a variant if another is to blame, and all that can be required was measured."""
    if report.verdict == "pass":
        return None
    gates = (*report.reference.gates, *side.gates)
    if failed := [gate.detail for gate in gates if gate.status == "fail"]:
        return failed[0]
    blamed = any(gate.status == "fail" for other in report.candidates.values() for gate in other.gates)
    blamed |= bool(report.unscored)
    unmeasured = [gate for gate in gates if gate.status != "pass" and gate.name in REQUIREMENTS]
    return None if blamed and not unmeasured else report.reason
