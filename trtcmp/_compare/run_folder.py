"""A run's folder: who may write it, which files are the run's, and which of those are complete.

Each sample has a record under .trtcmp-run. It is written before the sample's files and removed after them, so
that wherever a run is killed, a record claims every file that the run wrote.

A finished run stays intact until the next one has finished too. Until then, the next one is a draft: a run
folder of its own, inside .trtcmp-run.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trtcmp._compare.sample_files import FILE_ENDINGS, ChecksummedRecord, Encoded, Outcome, is_ending
from trtcmp._core.metrics.schema import FORMAT_VERSION, Report
from trtcmp._leaves.report.files import mark_unfinished, write_presentations
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, require_writable, write_text
from trtcmp._util.records import read_stored

REPORT = "report.json"
REPORT_FILES = (REPORT, "junit.xml", "report.html", "summary.md", "contact-sheet.png")
MAX_REPORT_BYTES = 2**30
_WORK = ".trtcmp-run"
MEASUREMENT = f"{_WORK}/measurement.json"
_RECORDS, _SCRATCH, _EXTRAS, _DRAFT = (
    f"{_WORK}/{name}" for name in ("samples", "scratch", "extras.txt", "draft")
)


def read_report(run: Path | str) -> Report:
    """Read a run's report, given its folder or its report.json."""
    run = Path(run).expanduser()
    path = run if run.is_file() else run / REPORT
    if not path.is_file():
        raise InputError(f"{run} holds no report.json. Give the --out folder of a finished `trtcmp compare`.")
    return read_stored(Report, path, FORMAT_VERSION, MAX_REPORT_BYTES)


def write_reports(report: Report, run: Path, *, json_only: bool = False) -> None:
    """Write report.json first, so that a failure to draw the other files from it does not lose it."""
    write_text(run / REPORT, report.model_dump_json(indent=1) + "\n")
    if not json_only:
        write_presentations(report, run)


def run_folder(bundle: str | Path, out: str | Path | None) -> Path:
    """Return the folder for a comparison's run: `out`, or by default runs/<bundle>."""

    def bundles_of(run: Path) -> list[str]:
        report = read_report(run)
        return [variant.bundle for variant in (report.reference, *report.candidates.values())]

    return Path(out).expanduser() if out else default_folder(Path(bundle), "", bundles_of)


def default_folder(bundle: Path, ending: str, owners: Callable[[Path], list[str]]) -> Path:
    """Return runs/<bundle><ending>, with a suffix if another bundle of that name has results there.

    `owners` returns the paths of the bundles whose results a folder holds.
    """
    root = bundle.expanduser().resolve()
    usual = Path("runs", root.name + ending)
    suffixed = Path(f"{usual}-{digest(os.path.relpath(root))[:8]}")
    with suppress(InputError, OSError):  # there are no results to lose
        if suffixed.exists() or root not in {Path(owner).resolve() for owner in owners(usual)}:
            return suffixed
    return usual


def check_run_folder(run: Path) -> None:
    """Refuse a folder that cannot be written, or that holds anything but a run."""
    require_writable(run, "--out")
    if run.exists() and not (run / _WORK).is_dir() and (not run.is_dir() or any(run.iterdir())):
        raise InputError(f"{run} holds files that are not a run's. Give --out a new or empty folder.")


def mark_as_run(run: Path) -> None:
    """Create a run's folder, marked so that later comparisons may write in it whatever else it holds."""
    (run / _WORK).mkdir(parents=True, exist_ok=True)


def withdraw_verdict(run: Path) -> None:
    """Make sure that CI cannot publish an earlier run's verdict as that of a run which does not finish."""
    with suppress(OSError):  # which covers a folder that another trtcmp is writing
        if (run / _WORK).is_dir():
            with FileLock(run / _WORK / "lock").acquire(timeout=0):
                mark_unfinished(run)


@contextmanager
def writing_run(run: Path) -> Iterator[Path]:
    """Hold the run's lock, and yield the folder to write it in: a draft, if `run` has a report already."""
    check_run_folder(run)
    mark_as_run(run)
    try:
        lock = FileLock(run / _WORK / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another trtcmp is writing {run}. Give --out another folder.") from None
    with lock:
        _publish_draft(run)  # in case the last run was killed while it did so
        mark_unfinished(run)
        folder = run / _DRAFT if (run / REPORT).exists() else run
        mark_as_run(folder)
        for name in REPORT_FILES:
            for path in folder.glob(f".partial-????????-{name}"):
                path.unlink()
        _remove_extras(folder)
        shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        try:
            yield folder
        finally:
            _publish_draft(run)


def _publish_draft(run: Path) -> None:
    """Put a draft that has its report in place of the finished run. If interrupted, it can be done again.

    The old report.json is the last of the old files to go, and the new one is the last to arrive.
    """
    draft = run / _DRAFT
    if not (draft / REPORT).exists():
        return
    if (run / REPORT).exists():
        clear_other_slots(run, {})
        _remove_extras(run)
        for name in reversed(REPORT_FILES):
            (run / name).unlink(missing_ok=True)
    shutil.rmtree(draft / _SCRATCH, ignore_errors=True)
    files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: (file == Path(REPORT), file.parts[0] != _WORK)):
        (run / file).parent.mkdir(parents=True, exist_ok=True)
        (draft / file).replace(run / file)
    shutil.rmtree(draft)


def claim_extras(run: Path, files: Iterable[str]) -> None:
    """Record the run's files other than samples and reports, so that the next run removes them."""
    write_text(run / _EXTRAS, "".join(f"{file}\n" for file in files))


def _remove_extras(run: Path) -> None:
    if not (run / _EXTRAS).exists():
        return
    for line in (run / _EXTRAS).read_text(encoding="utf-8", errors="replace").splitlines():
        if (path := run / line).is_file() and path.resolve().is_relative_to(run.resolve()):
            path.unlink()
            _remove_if_empty(path.parent)
    (run / _EXTRAS).unlink()


@dataclass(frozen=True)
class Slot:
    """The place in a run's folder of one sample of one variant."""

    run: Path
    label: str
    index: int

    @property
    def stem(self) -> str:
        return f"{self.label}/{self.index:04}"

    @property
    def _record(self) -> Path:
        return self.run / _RECORDS / f"{self.stem}.json"

    def check_free(self) -> None:
        """Refuse to go on if a file that no run wrote is where this sample goes."""
        if foreign := sorted(self._present() - self._claimed()):
            raise InputError(
                f"{self._path(foreign[0])} is not this run's file, but is where sample {self.index} goes. "
                "Move it, or give --out another folder."
            )

    def read(self, key: str) -> Encoded | None:
        """Return the sample, if it was made under this key and is complete and unaltered."""
        try:
            stored = ChecksummedRecord.model_validate_json(self._record.read_bytes())
            files = {ending: self._path(ending).read_bytes() for ending in self._present()}
        except (OSError, ValueError):
            return None
        encoded = Encoded(stored.outcome, files)
        return encoded if encoded.sealed(key) == stored else None

    def write(self, key: str, encoded: Encoded) -> None:
        """Write the sample and its record. The slot must be empty."""
        scratch = self.run / _SCRATCH
        scratch.mkdir(exist_ok=True)
        (scratch / "record").write_text(encoded.sealed(key).model_dump_json(), encoding="utf-8")
        encoded.write(scratch)
        for folder in (self._record.parent, self.run / self.label):
            folder.mkdir(parents=True, exist_ok=True)
        (scratch / "record").replace(self._record)
        # A video's frames move in as one folder, and last, so that whoever finds it finds the rest.
        for ending in sorted({ending.partition("/")[0] for ending in encoded.files}, reverse=True):
            (scratch / f"sample{ending}").replace(self._path(ending))

    def clear(self) -> None:
        """Remove the files that the record claims, and then the record."""
        for ending in self._present() & self._claimed():
            self._path(ending).unlink()
        _remove_if_empty(self._path(""))
        self._record.unlink(missing_ok=True)

    def judged_file(self, outcome: Outcome) -> str | None:
        """Return the path within the run of the image, or of the folder of a video's frames."""
        if not outcome.endings:
            return None
        return f"{self.stem}.png" if ".png" in outcome.endings else self.stem

    def _path(self, ending: str) -> Path:
        return self.run / f"{self.stem}{ending}"

    def _present(self) -> set[str]:
        """Return the endings of the files that are in this slot."""
        endings = {ending for ending in FILE_ENDINGS if self._path(ending).exists()}
        if (frames := self._path("")).is_dir():
            endings |= {f"/{path.name}" for path in frames.iterdir() if not path.name.startswith(".")}
        return endings

    def _claimed(self) -> set[str]:
        """Return the endings of the files that the slot's record lists."""
        try:
            return set(ChecksummedRecord.model_validate_json(self._record.read_bytes()).outcome.endings)
        except FileNotFoundError:
            return set()
        except ValueError:  # a damaged record still shows that the sample was the run's
            return set(filter(is_ending, self._present()))


def clear_other_slots(run: Path, counts: Mapping[str, int]) -> None:
    """Remove earlier runs' samples, except for the first `counts[label]` of each label."""
    for folder in sorted((run / _RECORDS).glob("*/")):
        for record in list(folder.glob("*.json")):
            if record.stem.isdecimal() and int(record.stem) >= counts.get(folder.name, 0):
                Slot(run, folder.name, int(record.stem)).clear()
        _remove_if_empty(run / folder.name)
        _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
