"""Records in a bundle which variants failed a comparison, so that no command picks one of them unasked."""

import shutil
import stat
from collections.abc import Sequence

from filelock import FileLock, Timeout

from trtcmp._bundle.bundle import MANIFEST, WORK, open_bundle
from trtcmp._bundle.manifest import REFERENCE, Manifest
from trtcmp._compare.gates import has_limits, quality_gates
from trtcmp._core.metrics.schema import Candidate, Report
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic

_LOCK_WAIT_S = 1  # enough for another comparison to record its outcome, and not for a build


def record_outcomes(variants: Sequence[RunConfig], report: Report) -> None:
    """Mark the candidates that failed a gate, and clear the mark of those that passed one on quality.

    A bundle that cannot be written now is left as it is. A wrong reference says nothing of any candidate.
    """
    if any(gate.status == "fail" for gate in report.reference.gates):
        return
    for variant in variants:
        candidate = report.candidates[variant.label]
        if variant.name == REFERENCE or not has_limits(candidate):
            continue
        try:
            _record(variant, candidate, report.gate)
        except (OSError, InputError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            if isinstance(error, Timeout):
                cause = "another trtcmp is changing it"
            warn(f"{variant.bundle.root} does not record how {variant.name} did in this comparison: {cause}.")


def _record(variant: RunConfig, candidate: Candidate, gate: str) -> None:
    """Replace manifest.json in one step and without a journal, so that no reader of the bundle must wait."""
    root = variant.bundle.root

    def changed_manifest() -> Manifest | None:
        stored = open_bundle(root).manifest
        updated = _with_outcome(stored, variant.name, candidate, gate)
        return None if updated == stored else updated

    if not changed_manifest():
        return
    if not (path := root / MANIFEST).stat().st_mode & stat.S_IWUSR:
        raise InputError(f"its {MANIFEST} is read-only")
    (root / WORK).mkdir(exist_ok=True)
    with FileLock(root / WORK / "lock", timeout=_LOCK_WAIT_S):
        if manifest := changed_manifest():  # another process may have changed it before the lock was free
            with atomic(path) as partial:
                partial.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
                shutil.copymode(path, partial)


def _with_outcome(manifest: Manifest, name: str, candidate: Candidate, gate: str) -> Manifest:
    """Return the manifest with the candidate's outcome, unless it was rebuilt while it was being judged."""
    hashes = {path: file.sha256 for path, file in manifest.files.items()}
    if name not in manifest.variants or not candidate.files.items() <= hashes.items():
        return manifest
    if manifest.why_failed(name) and manifest.failures[name].command == "tune":
        return manifest  # only another tuning can reach the target that this one missed
    failed = [gate.name for gate in candidate.main_gates if gate.status == "fail"]
    if any(gate.status == "fail" for row in candidate.rows for gate in row.gates):
        failed.append("another size or an adapter")  # an adapter's name is the user's, and a pack is shared
    if failed:
        reason = f"It failed its last comparison under the gate {gate}, on: {', '.join(failed)}."
        return manifest.with_outcome(name, reason, "compare")
    return manifest.with_outcome(name, None) if quality_gates(candidate) else manifest
