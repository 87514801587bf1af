"""Checks that the deployed files are the ones that a comparison passed. Hashes decide, and not names."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from trtcmp._bundle.bundle import MANIFEST, Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.gates import REQUIREMENTS, verdict
from trtcmp._compare.provenance import loras_digest
from trtcmp._compare.run_folder import read_report
from trtcmp._compare.scenarios import adapter_files, adapters_in
from trtcmp._config.commands import CompareConfig, VerifyConfig
from trtcmp._config.sampling import Sampling, flag
from trtcmp._core.compiler.compatibility import fitting_plan
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.schema import Candidate, Reference, Report
from trtcmp._leaves.deployment.coverage import Coverage, coverage_of, gaps
from trtcmp._leaves.deployment.triton import schedule_beside
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import sha256
from trtcmp._util.records import Record

_MODEL = "the rest of the model"
_REMEDY = "Run `trtcmp compare` on this bundle"
_LOOP_OPTIONS = ("num_inference_steps", "guidance_scale", "scheduler")


class Finding(Record):
    """The result of checking one file."""

    file: str
    ok: bool
    detail: str


class Verification(Record):
    """The result of `verify`."""

    verdict: Literal["pass", "fail"]
    quality_checked: bool  # whether the verdict is a pass, and every variant passed a gate on quality
    findings: tuple[Finding, ...]
    coverage: tuple[Coverage, ...]  # of each variant that passed, in each run that judged it
    notes: tuple[str, ...]  # the coverage in words, and what the engines serve beyond it


class _Judged(NamedTuple):
    """One variant as one run judged it."""

    run: str
    report: Report
    result: Reference | Candidate


class _Checked(NamedTuple):
    """The outcome for one variant, or for one plan outside a bundle."""

    findings: list[Finding]
    coverage: list[Coverage]  # empty unless every finding is ok
    gaps: list[str]

    @property
    def quality_checked(self) -> bool:
        return any(run.quality_checked for run in self.coverage)


def verify(config: VerifyConfig) -> Verification:
    """Check the hashes of a bundle, a plan or a folder of plans, and that the runs passed those files."""
    path, variant, graphs = Path(config.deployed).expanduser(), config.variant, config.graphs
    judged = _read_runs(config.report)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a bundle, a plan, or a Triton repository.")
    if not judged and (variant or graphs):
        raise InputError("--variant and --graphs would have no effect without --report.")
    findings: list[Finding] = []
    if (path / MANIFEST).exists():
        bundle = open_bundle(path)
        paths = sorted(bundle.manifest.paths())
        faults = {file: fault for file in paths if (fault := bundle.fault(file))}
        findings = [Finding(file=file, ok=False, detail=fault) for file, fault in faults.items()] or [
            Finding(file=MANIFEST, ok=True, detail=f"all {len(paths)} files have the hashes that it lists")
        ]
        quantized = [name for name in bundle.manifest.variants if name != REFERENCE]
        names = [bundle.variant(variant)[0]] if variant else quantized or [REFERENCE]
        checks = [_check_variant(bundle, name, judged, graphs, faults) for name in names] if judged else []
    elif not judged or graphs:
        raise InputError(f"{path} is not a bundle, so it needs --report, and cannot take --graphs.")
    else:
        checks = _check_plans(path, judged, variant)
    findings += dict.fromkeys(finding for check in checks for finding in check.findings)
    coverage = tuple(dict.fromkeys(run for check in checks for run in check.coverage))
    notes = [sentence for run in coverage for sentence in run.sentences()]
    notes += [gap for check in checks for gap in check.gaps]
    passed = all(finding.ok for finding in findings)
    return Verification(
        verdict="pass" if passed else "fail",
        quality_checked=passed and bool(checks) and all(check.quality_checked for check in checks),
        findings=tuple(findings),
        coverage=coverage,
        notes=tuple(notes) if judged else ("No quality was checked, since no --report was given.",),
    )


def require_passed(
    run_config: RunConfig, runs: Sequence[str | Path], lora_dir: Path | None = None
) -> list[str]:
    """Refuse a variant unless its files, as this runtime would run them, passed a gate on quality in `runs`.

    Returns sentences that say what was judged, and which sizes, adapters and sampling options were not.
    """
    bundle, name, judged = run_config.bundle, run_config.name, _read_runs(runs)
    check = _check_variant(bundle, name, judged, not run_config.on_gpu, (), run_config.model)
    options = {"candidate": None if name == REFERENCE else name, "runtime": run_config.runtime}
    remedy = f"To judge it: {CompareConfig.command_line(bundle.root, values=options)}"
    where = ", ".join(map(str, runs))
    if not any(item.report.runtime == run_config.runtime for item in judged):
        raise InputError(
            f"{name} would run with {run_config.runtime} here, but {where} judged with "
            f"{judged[0].report.runtime}, which runs other files. {remedy}"
        )
    if failed := next((finding for finding in check.findings if not finding.ok), None):
        raise InputError(
            f"{name} has not passed {where}: {failed.file} {failed.detail.rstrip('.')}. {remedy}"
        )
    if not check.quality_checked:
        raise InputError(f"{name} ran in {where}, but no gate checked its quality there. {remedy}")
    sentences = [*(sentence for run in check.coverage for sentence in run.sentences()), *check.gaps]
    if lora_dir and (adapters := _unjudged_adapters(run_config, lora_dir, check.coverage)):
        sentences.append(f"These adapters of --lora-dir were not judged as they are now: {some(adapters)}.")
    reports = {item.run: item.report for item in judged if item.run in {run.run for run in check.coverage}}
    if changed := min((_changed_options(run_config.sampling, r) for r in reports.values()), key=len):
        sentences.append(f"{name} was judged with another {' and '.join(changed)} than it is served with.")
    return sentences


def _unjudged_adapters(run_config: RunConfig, folder: Path, coverage: Sequence[Coverage]) -> list[str]:
    digests = {row.lora_digest for run in coverage for row in run.rows}

    def was_judged(path: Path) -> bool:
        try:
            return loras_digest(adapter_files(run_config, path)) in digests
        except InputError:  # the server does not offer such a file
            return False

    return [name for name, path in adapters_in(folder).items() if not was_judged(path)]


def _changed_options(sampling: Sampling, report: Report) -> list[str]:
    return [flag(name) for name in _LOOP_OPTIONS if getattr(sampling, name) != report.sampling.get(name)]


def _read_runs(runs: Sequence[str | Path]) -> list[_Judged]:
    reports = {str(run): read_report(run) for run in runs}
    return [
        _Judged(run, report, result)
        for run, report in reports.items()
        for _, result in reversed(report.variants)  # a file that a candidate shares is named for that one
    ]


def _check_plans(path: Path, judged: Sequence[_Judged], variant: str | None) -> list[_Checked]:
    """Check a plan, or each plan in a folder, with the skip schedule that lies beside it."""
    plans = [path] if path.is_file() else sorted(file for file in path.rglob("*.plan") if file.is_file())
    if not plans:
        raise InputError(f"{path} is not a bundle, and holds no .plan file.")
    named = [item for item in judged if variant is None or item.result.variant == variant.lower()]
    checks = []
    for plan in plans:
        file_hash, schedule = sha256(plan), schedule_beside(plan)
        matches = [item for item in named if item.result.schedule == schedule and _ran(item, file_hash)]
        absence = f"is not a file that was judged{f' as {variant}' if variant else ''}"
        finding = _finding(str(plan), matches, _why_never_run(judged, graphs=False) or absence)
        checks.append(_Checked([finding], _passed(matches) if finding.ok else [], []))
    return checks


def _check_variant(
    bundle: Bundle,
    name: str,
    judged: Sequence[_Judged],
    graphs: bool,
    faults: Collection[str],
    model: object = None,
) -> _Checked:
    """Check that a variant's plans, or with `graphs` its ONNX files, passed together and in this model.

    `faults` are the files that are known to be damaged, and `model` takes the place of the bundle's source.
    """
    manifest, variant = bundle.manifest, bundle.manifest.variants[name]
    schedule = manifest.files[variant.skipping.path].sha256 if variant.skipping else None
    paths = {path for component in variant.components.values() for path in component.paths()}
    hashes = {schedule, *(manifest.files[path].sha256 for path in paths & manifest.files.keys())}
    # Beside another skip schedule or another engine, a file makes other images.
    matches = [
        item
        for item in judged
        if item.result.schedule == schedule and {*item.result.files.values()} <= hashes
    ]
    findings = []
    for component in variant.graphs:
        # The plan that this machine would load. If it would load none, any of them may be deployed.
        plans = [runnable] if (runnable := fitting_plan(component)) else component.plans
        as_graph = graphs and component.has_graph
        files = [component.onnx, component.data] if as_graph else [plan.path for plan in plans]
        if not files:
            findings.append(Finding(file=component.onnx, ok=False, detail="has no plan"))
        for path in dict.fromkeys(path for path in (*files, *component.weight_paths()) if path not in faults):
            file_hash = sha256(bundle.file(path))
            absence = "is not a file that was judged"
            if any(_ran(item, file_hash) for item in judged):
                absence += f" with the other engines and the steps of {name}"
            shown = f"{path} with {variant.skipping.path}" if variant.skipping else path
            ran_it = [item for item in matches if _ran(item, file_hash)]
            findings.append(_finding(shown, ran_it, _why_never_run(judged, graphs) or absence))
    matches = [item for item in matches if item.report.judged == ("onnx" if graphs else "plan")]
    if not {*faults} & {*manifest.packed.pipeline}:
        findings += _check_model(bundle, model, matches)
    intact = not paths & {*faults} and all(finding.ok for finding in findings)
    coverage = _passed(matches) if intact else []
    notes = list(gaps(manifest, name, coverage))
    if coverage and (failure := manifest.why_failed(name)):
        notes.append(f"The bundle marks {name} as failed, so it is used only if it is named. {failure}")
    return _Checked(findings, coverage, notes)


def _check_model(bundle: Bundle, model: object, matches: Sequence[_Judged]) -> Iterator[Finding]:
    """Check that a variant was judged in the model that its engines would now go into."""
    try:
        current = fingerprint(bundle, model)
    except InputError:  # the source is elsewhere, or was an object
        current = bundle.manifest.source.fingerprint
    for run, _, result in matches:
        if changed := current.differences(result.fingerprint):
            detail = f"differs from the one judged in {run}, in: {changed}. {_REMEDY}"
            yield Finding(file=_MODEL, ok=False, detail=detail)
        elif changed is not None:
            yield Finding(file=_MODEL, ok=True, detail=f"is the one judged in {run}")
        else:
            # A pack ships its model, so there a doubt fails, unless a fingerprint was never recorded.
            fails = bundle.manifest.packed.pipeline and result.fingerprint.known and current.known
            detail = f"not checked against {run}: {current.why_unchecked(result.fingerprint)}. {_REMEDY}"
            yield Finding(file=_MODEL, ok=not fails, detail=detail)


def _ran(item: _Judged, file_hash: str) -> bool:
    return file_hash in item.result.files.values()


def _why_never_run(judged: Sequence[_Judged], graphs: bool) -> str | None:
    """Say so if no run judged the kind of file that is being checked."""
    if any(item.report.judged == ("onnx" if graphs else "plan") for item in judged):
        return None
    if graphs:
        return "was never run: plans were judged. Leave out --graphs"
    return "was never run: only ONNX graphs were judged. Compare on a GPU, or check those with --graphs"


def _finding(file: str, matches: Sequence[_Judged], absence: str) -> Finding:
    """Tell whether a file passed in the variants that ran it. `absence` is what to say if none did.

    Within a run, a file that several variants share has passed if one of them has. A failure in any run
    counts.
    """
    by_run: dict[str, Finding] = {}
    for run, report, result in matches:
        where = f"as {result.variant} in {run}, on {result.performance.gpu or report.runtime}"
        problem = _why_not_passed(report, result)
        detail = (
            f"did not pass {where}: {problem}" if problem else f"passed {where}, with the gate {report.gate}"
        )
        if run not in by_run or not (by_run[run].ok or problem):
            by_run[run] = Finding(file=file, ok=not problem, detail=detail)
    unjudged = Finding(file=file, ok=False, detail=absence)
    return min(by_run.values(), key=lambda finding: finding.ok, default=unjudged)


def _passed(matches: Sequence[_Judged]) -> list[Coverage]:
    return [coverage_of(*item) for item in matches if not _why_not_passed(item.report, item.result)]


def _why_not_passed(report: Report, result: Reference | Candidate) -> str | None:
    """Return why a variant would have failed this run by itself, or None if it would have passed."""
    if report.verdict == "pass":
        return None
    if failed := [gate.detail for gate in (*report.reference.gates, *result.gates) if gate.status == "fail"]:
        return failed[0]
    require = report.require
    if require is None:  # the run is of an earlier release, and tells only that something was required
        require = REQUIREMENTS if "Required but not measured" in report.reason else ()
    if isinstance(result, Reference):
        unmet = "plan" in require and report.judged != "plan"
        return "Required but not measured: plan" if unmet else None
    outcome, reason = verdict(report.reference, {result.variant: result}, report.judged, require)
    return reason if outcome == "fail" else None
