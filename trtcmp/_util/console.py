"""All that is printed on the terminal: results on stdout, and progress, warnings and errors on stderr.

Messages quote names from downloaded files, so none is read as markup, and control codes are spelled out.
"""

import io
import math
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

Item = TypeVar("Item")

_FIRST_LOG_S, _LOG_EVERY_S = 5, 30
# Control codes drive terminals and are not valid XML; direction overrides reorder what follows them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out the text's control codes, apart from tabs and line breaks. JSON stays valid."""
    return _UNSAFE.sub(lambda code: repr(code[0])[1:-1] if code[0] < " " else f"\\u{ord(code[0]):04x}", text)


def show(result: object) -> None:
    """Print a command's result on stdout."""
    print(printable(str(result)), flush=True)


def say(message: str) -> None:
    stderr.print(_indented(message))


def warn(message: str) -> None:
    stderr.print(_indented(f"warning: {message}"), style="yellow")


def print_error(message: str) -> None:
    print(_indented(f"error: {message}"), file=sys.stderr, flush=True)


def _indented(message: str) -> str:
    """Indent a message's later lines, so that a line break in a name cannot start a message of its own."""
    return printable(message).replace("\n", "\n  ")


def quiet_libraries() -> None:
    """Keep advice that is meant for programmers off the screen. Call it before importing them."""
    if not os.environ.get("TRTCMP_DEBUG"):
        warnings.simplefilter("ignore")
        for library in ("DIFFUSERS", "TRANSFORMERS", "HF_HUB"):
            os.environ.setdefault(f"{library}_VERBOSITY", "error")


@contextmanager
def progress(title: str, total: int, *, only_if_slow: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work. A terminal shows a bar, and a log gets a line at times.

    With `only_if_slow`, nothing stays on the screen or in the log unless the work takes a while.
    """
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        console=stderr,
        transient=only_if_slow,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task(printable(title), total=total)
    next_line_at = time.monotonic() + _FIRST_LOG_S
    first: tuple[float, float] | None = None  # the count and the time after the first piece, which warms up

    def advance(count: int) -> None:
        nonlocal next_line_at, first
        bar.advance(task, count)
        done, now = bar.tasks[0].completed, time.monotonic()
        first = first or (done, now)
        if bar.disable and done >= total and not only_if_slow:
            say(f"{title}: {done:.0f}/{total}")
        elif bar.disable and first[0] < done < total and now > next_line_at:
            left_s = (total - done) * (now - first[1]) / (done - first[0])
            say(f"{title}: {done:.0f}/{total}, about {duration(left_s)} left")
            next_line_at = now + _LOG_EVERY_S

    with bar:
        yield advance


def counted(title: str, items: Collection[Item]) -> Iterator[Item]:
    """Yield the items, and show the progress through them if it is slow."""
    with progress(title, len(items), only_if_slow=True) as advance:
        for item in items:
            yield item
            advance(1)


def duration(seconds: float) -> str:
    """Word a time that is only roughly known."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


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
    rows = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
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


def format_bytes(size_bytes: float) -> str:
    """Format a size in GiB. One below 1 GiB is given in MiB, rounded up so that only nothing reads as 0."""
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{math.ceil(size_bytes / 2**20)} MiB"


@contextmanager
def expecting(title: str, expected_s: float) -> Iterator[None]:
    """Report at times how long the block has run, for work that tells nothing of its own progress."""
    start, ended = time.monotonic(), threading.Event()

    def report() -> None:
        wait_s = _FIRST_LOG_S * 2
        while not ended.wait(wait_s):
            spent_s, wait_s = time.monotonic() - start, _LOG_EVERY_S
            left = (
                f"roughly {duration(expected_s - spent_s)} left"
                if spent_s < expected_s
                else "longer than expected"
            )
            say(f"{title}: {duration(spent_s)} so far, {left}")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
