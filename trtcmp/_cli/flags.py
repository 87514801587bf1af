"""A config's options as Typer's flags, and the config that the flags and a project file give."""

import re
from collections.abc import Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import typer

from trtcmp._config.base import Config
from trtcmp._config.commands import PROJECT_CONFIGS, PROJECT_FILE
from trtcmp._config.options import Option, Text
from trtcmp._util.errors import InputError

_UNDECODED = re.compile("[\ud800-\udfff]")  # how Python hands over bytes that are not text
_NAMING_FILES = (Text.PATH, Text.SOURCE, Text.LORA, Text.VARIANT)  # whose names may be any bytes


def parameters_of(config: type[Config]) -> list[Any]:
    """As Typer makes them from a function's signature. They only parse: the config checks the values."""

    def template() -> None: ...

    in_project = config in PROJECT_CONFIGS
    options = [*config.options(), *[PROJECT_FILE] * in_project]
    vars(template)["__signature__"] = Signature([_parameter(option, in_project) for option in options])
    (app := typer.Typer(add_completion=False, rich_markup_mode=None)).command()(template)
    return typer.main.get_command(app).params


def read_flags(config: type[Config], flags: Mapping[str, Any]) -> Config:
    """`flags` holds those that were typed, and nothing of the rest."""
    values: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()
    }
    if (project := values.pop(PROJECT_FILE.name, None)) is not None:
        from trtcmp._cli.project_file import overridden, read_project

        values = overridden(read_project(Path(project))[config.command], values)
    for option in config.options():
        if option.name not in values:
            if option.positional:
                raise InputError(f"Give {option.name.upper()}, or a --config file that sets {option.name}.")
            continue
        if option.kind not in _NAMING_FILES:
            _check_text(option, values[option.name])
        if option.kind is Text.JSON_PAIR:
            values[option.name] = _json_pairs(option.flag, values[option.name])
    return config.read(**values)


def _parameter(option: Option, in_project: bool) -> Parameter:
    """A project file can give the argument, and a switch that it turns on needs a flag that turns it off."""
    metavar = option.metavar or (option.kind.value if isinstance(option.kind, Text) else None)
    if option.positional:
        declared = typer.Argument(
            None if in_project else ..., help=option.help, metavar=option.metavar or None
        )
    else:
        negated = option.kind is bool and (in_project or option.default is not False)
        notes = [option.help, "Repeatable." * option.many, option.bounds and f"{option.bounds.capitalize()}."]
        notes.append(option.variable and f"${option.variable} sets it too.")
        declared = typer.Option(
            None if option.default == () else option.default,
            option.flag + f"/{option.negated_flag}" * negated,
            help=" ".join(filter(None, notes)),
            metavar=metavar,
            show_default=option.default is not False,
        )
    annotation = list[str] if option.many else option.value_type
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=declared, annotation=annotation)


def _check_text(option: Option, value: Any) -> None:
    if _UNDECODED.search("".join(value) if option.many and value else str(value)):
        raise InputError(f"{option.flag} is {value!a:.80}, which is not valid Unicode. Give it in UTF-8.")


def _json_pairs(option: str, given: list[str] | None) -> dict[str, Any] | None:
    from trtcmp._core.inputs.text import parse_json

    found = {}
    for item in given or ():
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} is {item!r}, but must be KEY=JSON, such as eta=0.5.")
        # A shell strips the quotes from a word, and Python's constants are an easy slip.
        words = {"True": "true", "False": "false", "None": "null"}
        text = words.get(text, text)
        is_word = text[:1].isalpha() and text not in words.values()
        found[key.strip()] = text if is_word else parse_json(text, f"{option} {key}")
    return found or None
