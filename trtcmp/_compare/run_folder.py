"""A run's folder: who may write it, and what an earlier run left there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trtcmp._errors import InputError
from trtcmp._report.files import REPORT_FILES

_WORK = ".trtcmp-run"


def check_run_folder(run: Path) -> None:
    if run.exists() and not (run / _WORK).is_dir() and (not run.is_dir() or any(run.iterdir())):
        raise InputError(f"{run} holds files that are not a run's. Give --out a new or empty folder.")


@contextmanager
def writing_run(run: Path) -> Iterator[None]:
    """Hold the folder's lock. An earlier report goes first, since its images are about to."""
    check_run_folder(run)
    (run / _WORK).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / _WORK / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another trtcmp is writing {run}. Give --out another folder.") from None
    with lock:
        for name in REPORT_FILES:
            (run / name).unlink(missing_ok=True)
        yield
