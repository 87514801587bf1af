"""Reading a project file: the options of `build`, `compare` and `tune`, in TOML."""

import json
import os
import sys
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtcmp._compare.gates import GATES, Thresholds
from trtcmp._config.base import SAMPLING, TYPE_NAMES
from trtcmp._config.commands import PROJECT_CONFIGS, RESET_ALL, GateOptions
from trtcmp._config.options import Option, Text, flag
from trtcmp._core.inputs.text import read_text
from trtcmp._util.errors import InputError, suggest

_MAX_BYTES = 1 << 20
_COMMANDS = {config.command: config.options() for config in PROJECT_CONFIGS}
_GROUPS = _COMMANDS | {"sampling": SAMPLING, "gates": GateOptions.options()}
_TABLES = {
    table: {option.name: option for option in options if option.name != "reset"}
    for table, options in _GROUPS.items()
}
_NAMES = {option.flag: option.name for options in _TABLES.values() for option in options.values()}
_EXPECTED = TYPE_NAMES | {str: "text in quotes"}


def read_project(path: Path) -> dict[str, dict[str, Any]]:
    """Return each command's options, in the form that its flags would give them.

    A value in a command's table, such as [build], overrides the same option elsewhere in the file.
    """
    text = read_text(path, "project file", _MAX_BYTES)
    folder = path.expanduser().parent
    commands: dict[str, dict[str, Any]] = {command: {} for command in _COMMANDS}
    places: dict[tuple[str, str, bool], str] = {}
    try:
        for place, command, name, value, in_command_table in _entries(tomllib.loads(text)):
            if (command, name, in_command_table) in places:
                raise InputError(
                    f"{places[command, name, in_command_table]} and {place} set the same thing. Keep one."
                )
            places[command, name, in_command_table] = place
            flag_value = _as_flagged(place, _TABLES[command][name], value, folder)
            if in_command_table or name not in commands[command]:
                commands[command][name] = flag_value
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, and single ones if it has backslashes."
        if "\xa0" in text:
            hint += " The file has no-break spaces: retype them as plain ones."
        raise InputError(f"Project file {path} is not valid TOML: {error}. {hint}") from None
    except (RecursionError, ValueError):
        raise InputError(f"Project file {path} has a value that is too long or nested too deeply.") from None
    except InputError as error:
        raise InputError(f"Project file {path}: {error}") from None
    if not places:
        raise InputError(f'Project file {path} sets nothing. Start with a line such as model = "OWNER/NAME".')
    # The file is the whole truth, so a key that is deleted from it must not live on in the bundle.
    commands["build"]["reset"] = [RESET_ALL]
    return commands


def overridden(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the flags over the file's values, and drop those of the file that would contradict a flag."""
    dropped = {_spelled(name) for text in flags.get("reset", ()) for name in text.split(",")}
    if flags.keys() & {"prompt", "prompts"}:
        dropped |= {"prompt", "prompts"}
    if "scheduler" in flags and flags["scheduler"].lower() != file.get("scheduler", "").lower():
        dropped.add("scheduler_args")
    if "gate" in flags and flags["gate"].lower() != file.get("gate", "").lower():
        dropped |= set(GATES.get(flags["gate"].lower()) or Thresholds.model_fields)
    from_file = {name: value for name, value in file.items() if name not in dropped}
    # KEY=JSON items are joined. Of two with the same key the later wins, which is the flag's.
    by_key = {option.name for option in SAMPLING if option.kind is Text.JSON_PAIR}
    joined = {name: from_file[name] + flags[name] for name in by_key & from_file.keys() & set(flags)}
    if "reset" in file:  # it holds for a build with any flags
        joined["reset"] = [*file["reset"], *flags.get("reset", ())]
    return {**from_file, **flags} | joined


def _entries(data: Mapping[str, object]) -> Iterator[tuple[str, str, str, object, bool]]:
    """Yield (place in the file, command, option, value, whether it is in that command's table)."""
    for table, content in data.items():
        group = _spelled(table)
        if group in _TABLES:
            if not isinstance(content, dict):
                raise InputError(f"{table} must be a table, which starts with the line [{group}].")
            known = list(_TABLES[group])
            values = {f"{table}.{key}": (_spelled(key), value) for key, value in content.items()}
        else:
            known, values = [*_NAMES.values(), *_TABLES], {table: (group, content)}
        for place, (name, value) in values.items():
            if name not in known:
                misplaced = name in _NAMES.values()
                hint = f"It does not belong under [{group}]." if misplaced else suggest(name, known)
                raise InputError(f"unknown key {place!r}. {hint}")
            for command, option in [(group, name)] if group in _COMMANDS else _shared(name):
                yield place, command, option, value, group in _COMMANDS


def _shared(name: str) -> list[tuple[str, str]]:
    """Return the (command, option) pairs that a key sets when it is outside any command's table."""
    if name == "out":
        raise InputError(
            "out is ambiguous. Write bundle for build's, and put a run's under [compare] or [tune]."
        )
    if name == "bundle":
        return [("build", "out"), ("compare", "bundle"), ("tune", "bundle")]
    if name == "model":  # the other commands find it through the bundle, which pins its revision
        return [("build", "model")]
    if name in ("name", "precision"):  # these describe what is built, and not what a search may add to it
        return [("build", name)]
    if name == "lora":  # build fuses it into the engines, so compare must not add it again
        return [("build", "lora")]
    return [(command, name) for command in _COMMANDS if name in _TABLES[command]]


def _spelled(key: str) -> str:
    """Return the option's name for a key, which may be spelt as a flag or in any letter case."""
    name = key.strip().lower().removeprefix("--").replace("-", "_")
    return _NAMES.get(flag(name), name)


def _as_flagged(place: str, option: Option, value: object, folder: Path) -> object:
    """Convert a TOML value to what the option's flag would have given."""
    if option.runs_code:
        raise InputError(f"{place} lets a model run code, so it needs the flag {option.flag}.")
    match option.kind, value:
        case Text.RECIPE, dict():
            return _json(place, value)
        case Text.JSON_PAIR, dict():
            return [f"{key}={_json(place, item)}" for key, item in value.items()]
        case Text.PAIR, dict():
            return [f"{key}={item}" for key, item in value.items()]
        case Text.FILE_PAIR, dict():
            return [_anchored(option.kind, f"{key}={item}", folder) for key, item in value.items()]
        case Text.RANGE, list():
            return ":".join(str(_typed(place, int, item)) for item in value)
    items = value if option.many and isinstance(value, list) else [value]
    items = [_anchored(option.kind, _typed(place, option.value_type, item), folder) for item in items]
    return items if option.many else items[0]


def _typed(place: str, kind: type, value: object) -> object:
    """Return `value` as a `kind`, or refuse it. A number may be written in quotes."""
    if kind in (int, float) and isinstance(value, str):
        with suppress(ValueError):  # a number in quotes
            value = kind(value)
    if (
        kind is float
        and isinstance(value, int | float)
        and not isinstance(value, bool)
        and abs(value) <= sys.float_info.max
    ):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise InputError(f"{place} is {value!r:.80}, but must be {_EXPECTED[kind]}.")


def _json(place: str, value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError(f"{place} holds a date, inf or nan. Write a finite number, or quote it.") from None


def _anchored(kind: type | Text, value: object, folder: Path) -> object:
    """Make a path relative to the project file's folder. A name, such as a Hub id, stays as it is."""
    if not isinstance(value, str) or not value or value.startswith("~"):
        return value
    if kind is Text.VARIANT:
        variants = (
            _anchored(Text.PATH, variant.strip(), folder) if ":" in variant else variant
            for variant in value.split(",")
        )
        return ",".join(map(str, variants))
    if kind is Text.FILE_PAIR:
        component, equals, path = value.partition("=")
        return f"{component}{equals}{_anchored(Text.PATH, path, folder)}"
    if kind is Text.RECIPE:
        is_path = not value.lstrip().startswith("{") and bool(Path(value).suffix or "/" in value)
    elif kind is Text.SOURCE:
        is_path = value.startswith(".") or os.path.exists(folder / value)  # noqa: PTH110 (survives a long name)
    elif kind is Text.LORA:
        is_path = "/" not in value or os.path.exists(folder / value.partition("/")[0])  # noqa: PTH110
    else:
        is_path = kind is Text.PATH
    # With the dot, a missing folder is not then looked for on the Hub.
    return os.path.join(os.curdir, folder / value) if is_path else value  # noqa: PTH118
