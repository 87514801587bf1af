"""Progress, warnings and tables for the terminal. Messages go to stderr, and are never read as markup."""

import io
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

_LOG_EVERY_S = 30

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    stderr.print(message)


def warn(message: str) -> None:
    stderr.print(f"warning: {message}", style="yellow")


def quiet_libraries() -> None:
    """Keep advice that is meant for programmers off the screen. Call it before importing them."""
    if not os.environ.get("TRTCMP_DEBUG"):
        warnings.simplefilter("ignore")
        for library in ("DIFFUSERS", "TRANSFORMERS", "HF_HUB"):
            os.environ.setdefault(f"{library}_VERBOSITY", "error")


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work. A terminal shows a bar, and a log gets a line at times."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    bar = Progress(*columns, TimeRemainingColumn(), console=stderr, disable=not stderr.is_terminal)
    task = bar.add_task(title, total=total)
    logged = time.monotonic()

    def advance(count: int) -> None:
        nonlocal logged
        bar.advance(task, count)
        if bar.disable and (bar.finished or time.monotonic() - logged > _LOG_EVERY_S):
            say(f"{title}: {bar.tasks[0].completed:.0f}/{total}")
            logged = time.monotonic()

    with bar:
        yield advance


@contextmanager
def announced(title: str) -> Iterator[None]:
    """Print `title` when the block starts, and again with the time that it took when it ends."""
    say(f"{title} ...")
    start = time.monotonic()
    yield
    say(f"{title}: {time.monotonic() - start:.1f} s")


def table(rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """Lay out rows under the first, which is the header. No line is ever cut.

    The first `names` columns are aligned left, and the rest, which hold figures, are aligned right.
    """
    grid = Table(box=None, pad_edge=False)
    for column, title in enumerate(rows[0]):
        grid.add_column(title, justify="left" if column < names else "right")
    for row in rows[1:]:
        grid.add_row(*row)
    console = Console(
        file=(text := io.StringIO()), width=1 << 20, color_system=None, markup=False, emoji=False
    )
    console.print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
