"""The failures that users see, each with its exit status."""

import difflib
import errno
from collections.abc import Iterable, Sequence

UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class TrtcmpError(Exception):
    """A failure whose message is written for the user."""

    exit_status = 3


class InputError(TrtcmpError):
    """Bad input, or an environment that cannot do what was asked."""

    exit_status = 2


class StageError(TrtcmpError):
    """A stage started and failed."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the choices."""
    choices = list(known)
    if near := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """The known name that `name` spells in any letter case."""
    by_case = {choice.lower(): choice for choice in known}
    if (found := by_case.get(name.strip().lower())) is None:
        raise InputError(f"Unknown {what} {name!r}. {suggest(name.lower(), by_case.values())}")
    return found


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
