"""A run's folder: who may write it, which files are the run's, and which of those are whole.

Each sample has a record under .trtcmp-run. It is written before the sample's files and removed after
them, so that at whatever point a run is killed, every file of its own is claimed by one.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trtcmp._compare.sample_files import FILE_ENDINGS, Encoded, Outcome, Sealed, is_ending
from trtcmp._core.errors import InputError
from trtcmp._core.files import require_writable, write_text
from trtcmp._report.files import REPORT_FILES

_WORK = ".trtcmp-run"
_RECORDS, _SCRATCH, _EXTRAS = (f"{_WORK}/{name}" for name in ("samples", "scratch", "extras.txt"))


def check_run_folder(run: Path) -> None:
    require_writable(run, "--out")
    if run.exists() and not (run / _WORK).is_dir() and (not run.is_dir() or any(run.iterdir())):
        raise InputError(f"{run} holds files that are not a run's. Give --out a new or empty folder.")


@contextmanager
def writing_run(run: Path) -> Iterator[None]:
    """Hold the folder's lock. An earlier report goes first, since its images may be about to."""
    check_run_folder(run)
    (run / _WORK).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / _WORK / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another trtcmp is writing {run}. Give --out another folder.") from None
    with lock:
        for name in REPORT_FILES:
            for path in (run / name, *run.glob(f".partial-????????-{name}")):
                path.unlink(missing_ok=True)
        _remove_extras(run)
        shutil.rmtree(run / _SCRATCH, ignore_errors=True)
        yield


def claim_extras(run: Path, files: Iterable[str]) -> None:
    """Files beside the samples and reports, which the next run into this folder is to remove."""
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
    """The place of one sample of one side."""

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
        if foreign := sorted(self._present() - self._claimed()):
            raise InputError(
                f"{self._path(foreign[0])} is not this run's file, but is where sample {self.index} goes. "
                "Move it, or give --out another folder."
            )

    def read(self, key: str) -> Encoded | None:
        """The sample, if it was made under this key and is whole and unaltered."""
        try:
            stored = Sealed.model_validate_json(self._record.read_bytes())
            files = {ending: self._path(ending).read_bytes() for ending in self._present()}
        except (OSError, ValueError):
            return None
        encoded = Encoded(stored.outcome, files)
        return encoded if encoded.sealed(key) == stored else None

    def write(self, key: str, encoded: Encoded) -> None:
        """The slot must be empty."""
        scratch = self.run / _SCRATCH
        scratch.mkdir(exist_ok=True)
        (scratch / "record").write_text(encoded.sealed(key).model_dump_json(), encoding="utf-8")
        for ending, data in encoded.files.items():
            (path := scratch / f"sample{ending}").parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        for folder in (self._record.parent, self.run / self.label):
            folder.mkdir(parents=True, exist_ok=True)
        (scratch / "record").replace(self._record)
        # A video's frames move in as one folder, and last, so that whoever finds it finds the rest.
        for ending in sorted({ending.partition("/")[0] for ending in encoded.files}, reverse=True):
            (scratch / f"sample{ending}").replace(self._path(ending))

    def clear(self) -> None:
        for ending in self._present() & self._claimed():
            self._path(ending).unlink()
        _remove_if_empty(self._path(""))
        self._record.unlink(missing_ok=True)

    def judged_file(self, outcome: Outcome) -> str | None:
        """The image, or the folder of a video's frames."""
        if not outcome.endings:
            return None
        return f"{self.stem}.png" if ".png" in outcome.endings else self.stem

    def _path(self, ending: str) -> Path:
        return self.run / f"{self.stem}{ending}"

    def _present(self) -> set[str]:
        found = {ending for ending in FILE_ENDINGS if self._path(ending).exists()}
        if (frames := self._path("")).is_dir():
            found |= {f"/{path.name}" for path in frames.iterdir() if not path.name.startswith(".")}
        return found

    def _claimed(self) -> set[str]:
        try:
            return set(Sealed.model_validate_json(self._record.read_bytes()).outcome.endings)
        except FileNotFoundError:
            return set()
        except ValueError:  # a damaged record still shows that the sample was the run's
            return set(filter(is_ending, self._present()))


def clear_other_slots(run: Path, labels: Iterable[str], count: int) -> None:
    """Remove what earlier runs made of other sides, or of samples from `count` on."""
    wanted = dict.fromkeys(labels, count)
    for folder in sorted((run / _RECORDS).glob("*/")):
        for record in list(folder.glob("*.json")):
            if record.stem.isdecimal() and int(record.stem) >= wanted.get(folder.name, 0):
                Slot(run, folder.name, int(record.stem)).clear()
        _remove_if_empty(run / folder.name)
        _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
