"""All that is printed on the terminal: results on stdout, and progress, warnings and errors on stderr.

Messages quote names from downloaded files, so none is read as markup, and control codes are spelled out.
"""

import io
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

_LOG_EVERY_S = 30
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
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work. A terminal shows a bar, and a log gets a line at times."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    bar = Progress(*columns, TimeRemainingColumn(), console=stderr, disable=not stderr.is_terminal)
    task = bar.add_task(printable(title), total=total)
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
