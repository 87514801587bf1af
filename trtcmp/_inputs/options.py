"""What an option is, and its value as a flag, an environment variable or a Python argument gives it."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trtcmp._core.errors import InputError


class Text(Enum):
    """Text with a structure, each as --help shows it."""

    PATH = "PATH"
    SOURCE = "PATH|HUB_ID"
    LORA = "LORA[:SCALE][@INTO]"
    RECIPE = "RECIPE"
    VARIANT = "[BUNDLE:]V"
    RANGE = "LEAST:MOST"
    PAIR = "KEY=VALUE"
    JSON_PAIR = "KEY=JSON"


@dataclass(frozen=True)
class Option:
    name: str  # the Python keyword
    kind: type | Text
    help: str
    default: Any = None  # ... if it is required
    many: bool = False  # a list, to which each use of the flag adds
    metavar: str | None = None
    variable: str = ""  # in the environment: replaces the default
    least: int | None = None
    most: int | None = None
    runs_code: bool = False  # a project file may have come with a checkout, so it cannot set this

    @property
    def value_type(self) -> type:
        return str if isinstance(self.kind, Text) else self.kind

    @property
    def flag(self) -> str:
        return flag(self.name.removesuffix("s") if self.kind is Text.JSON_PAIR else self.name)

    @property
    def fallback(self) -> Any:
        """Its value when it is not given."""
        return os.environ.get(self.variable) or self.default


@dataclass(frozen=True)
class Argument(Option):
    default: Any = ...


class Default(str):
    """A signature's default that a variable replaces. The same text from a caller wins over the variable."""


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def completed(options: Iterable[Option], given: Mapping[str, Any]) -> SimpleNamespace:
    """`given`, with the options that it leaves unset. Numbers are checked against their bounds."""
    values = dict(given)
    for option in options:
        value = values.setdefault(option.name, option.fallback)
        if option.variable and (value is None or isinstance(value, Default)):
            values[option.name] = option.fallback
        least, most = option.least, option.most
        if least is not None and value is not None and not least <= value <= (most or sys.float_info.max):
            allowed = f"from {least} to {most}" if most else f"{least} or more"
            raise InputError(f"{option.flag} is {value}, but must be {allowed}.")
    return SimpleNamespace(**values)


def picked(given: SimpleNamespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(given, name) for name in names if hasattr(given, name)}


def as_command(words: Sequence[str], options: Iterable[Option], values: Mapping[str, Any]) -> str:
    """`trtcmp WORDS` with the flags that give `values`, but for objects, which only Python can give."""
    line = ["trtcmp", *words]
    for option in options:
        value = values.get(option.name)
        if isinstance(option, Argument) or value == option.default == option.fallback:
            continue
        if isinstance(value, Mapping):
            line += [word for key in value for word in (option.flag, f"{key}={json.dumps(value[key])}")]
        elif isinstance(value, list | tuple):
            line += [word for item in value or [""] for word in (option.flag, str(item))]
        elif isinstance(value, bool):
            line.append(flag(option.name if value else f"no_{option.name}"))
        elif isinstance(value, str | int | float | Path):
            line += [option.flag, str(value)]
    return shlex.join(line)


def listed(given: str | Sequence[str] | None) -> list[str]:
    """The items of "a,b", ["a", "b"] or a mix of the two."""
    texts = [given] if isinstance(given, str) else given or []
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def pairs(given: str | Sequence[str] | Mapping[str, str] | None, option: str, example: str) -> dict[str, str]:
    if isinstance(given, Mapping):
        return dict(given)
    found = {}
    for item in listed(given):
        key, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"{option} is {item!r}, but must be like {example}.")
        found[key.strip()] = value.strip()
    return found
