"""Patterns that name a model's modules, as --ignored-layers takes them."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from trtcmp._util.errors import InputError, suggest


def within(name: str, pattern: str) -> bool:
    """Whether the pattern names this module, or one that holds it."""
    return fnmatchcase(f"{name}.", f"{pattern}.*")


def matching(pattern: str, names: Collection[str], what: str) -> set[str]:
    """A pattern is read from the top of the model or, if it names nothing there, from any level."""
    for candidate in (pattern, f"*.{pattern}"):
        if found := {name for name in names if within(name, candidate)}:
            return found
    known = dict.fromkeys([*names, *(piece for name in names for piece in name.split("."))])
    raise InputError(f"{what} {pattern!r} matches no layer. {suggest(pattern, known)}")
