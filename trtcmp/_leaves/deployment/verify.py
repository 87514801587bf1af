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
    """The result of checking one file."""

    file: str
    ok: bool
    detail: str


def verify(deployed: str | Path, runs: Sequence[str], variant: str | None, graphs: bool) -> list[Finding]:
    """Check the hashes of a bundle, a plan or a folder of plans, and that `runs` passed those files.

    With `graphs`, the ONNX files are checked in place of the plans.
    """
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
        _check_file(str(plan), sha256(plan), reports, variant, "plan", schedule_beside(plan))
        for plan in plans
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
        (
            component.onnx,
            manifest.files[variant_info.skipping.path].sha256 if variant_info.skipping else None,
        ): (component, variant_info.skipping)
        for variant_info in (manifest.variants[name] for name in names)
        for component in variant_info.components.values()
    }
    judged_hashes: set[str] = set()
    for (_, schedule), (component, skipping) in components.items():
        # The plan that this machine would load. If it would load none, any of them may be deployed.
        plans = [runnable] if (runnable := fitting_plan(component)) else component.plans
        paths = [component.onnx, component.data] if graphs else [plan.path for plan in plans]
        if not paths:
            findings.append(Finding(component.onnx, False, "has no plan"))
        paths += component.weight_paths()
        hashes = {path: sha256(bundle.file(path)) for path in paths if path not in faults}
        for path, file_hash in hashes.items():
            shown = f"{path} with {skipping.path}" if skipping else path
            findings.append(
                _check_file(shown, file_hash, reports, None, "onnx" if graphs else "plan", schedule)
            )
        judged_hashes.update(hashes.values())
    if faults.keys() & manifest.packed.pipeline:
        return findings
    return [*findings, *dict.fromkeys(_check_model(bundle, reports, judged_hashes))]


def _check_model(bundle: Bundle, reports: dict[str, Report], judged_hashes: set[str]) -> Iterator[Finding]:
    """Check that the files with these hashes were judged in the model that they would now go into."""
    try:
        current = fingerprint(bundle)
    except InputError:  # the source is elsewhere, or was an object
        current = bundle.manifest.source.fingerprint
    for run, report in reports.items():
        for result in (
            result for result in _variant_results(report) if judged_hashes & set(result.files.values())
        ):
            if changed := current.differences(result.fingerprint):
                detail = f"differs from the one judged in {run}, in: {changed}. {_REMEDY}"
                yield Finding(_MODEL, False, detail)
            elif changed is not None:
                yield Finding(_MODEL, True, f"is the one judged in {run}")
            else:
                # A pack ships its model, so there a doubt fails, unless a fingerprint was never recorded.
                fails = bundle.manifest.packed.pipeline and result.fingerprint.known and current.known
                detail = f"not checked against {run}: {current.why_unchecked(result.fingerprint)}. {_REMEDY}"
                yield Finding(_MODEL, not fails, detail)


def _variant_results(report: Report) -> list[Reference | Candidate]:
    return [*report.candidates.values(), report.reference]


def _check_file(
    file: str,
    file_hash: str,
    reports: dict[str, Report],
    variant: str | None,
    kind: str,
    schedule: str | None,
) -> Finding:
    """Check whether the file with this hash passed.

    Within a run, a file that several variants share has passed if one of them has. A failure in any run
    counts. `schedule` is the hash of its skip schedule: with another schedule the file makes other images, so
    a result for that one does not count.
    """
    by_run = [
        list(_findings_in_run(file, file_hash, run, report, variant, schedule))
        for run, report in reports.items()
    ]
    if best_by_run := [max(findings, key=lambda finding: finding.ok) for findings in by_run if findings]:
        return min(best_by_run, key=lambda finding: finding.ok)
    if all(report.judged != kind for report in reports.values()):
        if kind == "onnx":
            return Finding(file, False, "was never run: plans were judged. Leave out --graphs")
        remedy = "Compare on a GPU, or check those with --graphs"
        return Finding(file, False, f"was never run: only ONNX graphs were judged. {remedy}")
    return Finding(file, False, f"is not a file that was judged{f' as {variant}' if variant else ''}")


def _findings_in_run(
    file: str, file_hash: str, run: str, report: Report, variant: str | None, schedule: str | None
) -> Iterator[Finding]:
    """Yield a finding for each variant of the run that used this file and this skip schedule."""
    for result in (result for result in _variant_results(report) if result.schedule == schedule):
        if file_hash in result.files.values() and (variant is None or result.variant == variant.lower()):
            where = f"as {result.variant} in {run}, on {result.performance.gpu or report.runtime}"
            if problem := _why_not_passed(report, result):
                yield Finding(file, False, f"did not pass {where}: {problem}")
            else:
                yield Finding(file, True, f"passed {where}, with the gate {report.gate}")


def _why_not_passed(report: Report, result: Reference | Candidate) -> str | None:
    """Return why a variant did not pass, or None if it did.

    A variant passes in a failed run if another is to blame, and all that can be required of it was measured.
    """
    if report.verdict == "pass":
        return None
    gates = (*report.reference.gates, *result.gates)
    if failed := [gate.detail for gate in gates if gate.status == "fail"]:
        return failed[0]
    blamed = any(gate.status == "fail" for other in report.candidates.values() for gate in other.gates)
    blamed |= bool(report.unscored)
    unmeasured = [gate for gate in gates if gate.status != "pass" and gate.name in REQUIREMENTS]
    return None if blamed and not unmeasured else report.reason
