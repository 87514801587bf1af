"""Glob patterns that name a model's modules, as --ignored-layers takes them."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from trtcmp._util.errors import InputError, suggest


def within(name: str, pattern: str) -> bool:
    """Return whether the pattern matches this module, or a module that contains it."""
    return fnmatchcase(f"{name}.", f"{pattern}.*")


def matching(pattern: str, names: Collection[str], what: str) -> set[str]:
    """Return the names that the pattern selects, or refuse it. `what` starts the error message.

    The pattern is matched from the top of the model first, and at any depth if that selects nothing.
    """
    for candidate in (pattern, f"*.{pattern}"):
        if selected := {name for name in names if within(name, candidate)}:
            return selected
    known = dict.fromkeys([*names, *(piece for name in names for piece in name.split("."))])
    raise InputError(f"{what} {pattern!r} matches no layer. {suggest(pattern, known)}")
