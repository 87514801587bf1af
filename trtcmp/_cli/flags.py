"""Turns a config's options into Typer's flags, and the typed flags and a project file into a config."""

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
_NAMING_FILES = (
    Text.PATH,
    Text.SOURCE,
    Text.LORA,
    Text.VARIANT,
    Text.FILE_PAIR,
)  # a file's name may be any bytes


def parameters_of(config: type[Config]) -> list[Any]:
    """Return the command's parameters, which Typer makes from the signature of a template function.

    They only parse. The config checks the values.
    """

    def template() -> None: ...

    in_project = config in PROJECT_CONFIGS
    options = [*config.options(), *([PROJECT_FILE] if in_project else [])]
    vars(template)["__signature__"] = Signature([_parameter(option, in_project) for option in options])
    (app := typer.Typer(add_completion=False, rich_markup_mode=None)).command()(template)
    return typer.main.get_command(app).params


def read_flags(config: type[Config], flags: Mapping[str, object]) -> Config:
    """Return the config for `flags`, which holds only the flags that the user typed."""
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
    """Declare one option to Typer.

    If the command takes a project file, the file may supply its argument, so that is optional here. Each
    switch then also gets a --no- flag, to turn off what the file turns on.
    """
    if option.positional:
        declaration = typer.Argument(
            None if in_project else ..., help=option.help, metavar=option.metavar or None
        )
    else:
        negatable = option.kind is bool and (in_project or option.default is not False)
        sentences = [
            option.help,
            "Repeatable." if option.many else "",
            f"{option.bounds.capitalize()}." if option.bounds else "",
            f"${option.variable} sets it too." if option.variable else "",
        ]
        declaration = typer.Option(
            None if option.default == () else option.default,
            f"{option.flag}/{option.negated_flag}" if negatable else option.flag,
            help=" ".join(filter(None, sentences)),
            metavar=option.metavar or (option.kind.value if isinstance(option.kind, Text) else None),
            show_default=option.default is not False,
        )
    annotation = list[str] if option.many else option.value_type
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=declaration, annotation=annotation)


def _check_text(option: Option, value: object) -> None:
    if _UNDECODED.search("".join(value) if isinstance(value, list) else str(value)):
        raise InputError(f"{option.flag} is {value!a:.80}, which is not valid Unicode. Give it in UTF-8.")


def _json_pairs(option: str, items: list[str] | None) -> dict[str, object] | None:
    """Parse KEY=JSON items. A bare word is taken as a string."""
    from trtcmp._core.inputs.text import parse_json

    pairs = {}
    for item in items or ():
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} is {item!r}, but must be KEY=JSON, such as eta=0.5.")
        # A shell strips the quotes from a word, and Python's constants are an easy slip.
        words = {"True": "true", "False": "false", "None": "null"}
        text = words.get(text, text)
        is_word = text[:1].isalpha() and text not in words.values()
        pairs[key.strip()] = text if is_word else parse_json(text, f"{option} {key}")
    return pairs or None
