"""The errors that users see, each with its exit status, and helpers that word their advice."""

import difflib
import errno
import shlex
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata

from packaging.requirements import Requirement

UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class TrtcmpError(Exception):
    """A failure whose message is written for the user."""

    exit_status = 3


class InputError(TrtcmpError):
    """Bad input, or an environment that cannot do what was asked.

    The other two are for a front end that cannot show the message, with its flags and paths, such as `serve`.
    `option` is the Python name of the option at fault, such as "guidance_scale". `reason` gives the cause in
    whole sentences, with no flag, path or command.
    """

    exit_status = 2

    def __init__(self, message: str, *, option: str | None = None, reason: str | None = None) -> None:
        super().__init__(message)
        self.option, self.reason = option, reason


class StageError(TrtcmpError):
    """A stage started and failed."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists the choices."""
    choices = list(known)
    if near := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."


def choose(what: str, name: str, known: Iterable[str]) -> str:
    """Return the known name that `name` spells in any letter case, or refuse it as an unknown `what`."""
    by_case = {choice.lower(): choice for choice in known}
    if (match := by_case.get(name.strip().lower())) is None:
        raise InputError(f"Unknown {what} {name!r}. {suggest(name.lower(), by_case.values())}")
    return match


def some(names: Sequence[str], most: int = 3) -> str:
    """List the first few names, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def install_command(extra: str) -> str:
    """Return the pip command that installs an extra.

    It names the extra's packages, because trtcmp is not on PyPI and its user may have no checkout.
    """
    requirements = map(Requirement, metadata.requires("trtcmp") or ())
    packages = [
        f"{requirement.name}{requirement.specifier}"
        for requirement in requirements
        if requirement.marker and requirement.marker.evaluate({"extra": extra})
    ]
    return f"`{shlex.join([sys.executable, '-m', 'pip', 'install', *packages])}`"
