"""Declared options as Typer's flags, and what the flags and a project file give as keyword arguments."""

import re
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import typer

from trtcmp._core.errors import InputError
from trtcmp._inputs.commands import CONFIG, OPTIONS, PROJECT_COMMANDS
from trtcmp._inputs.options import Argument, Option, Text, flag

_UNDECODED = re.compile("[\ud800-\udfff]")  # how Python hands over bytes that are not text
_NAMING_FILES = (Text.PATH, Text.SOURCE, Text.LORA, Text.VARIANT)  # whose names may be any bytes


def with_flags(name: str, run: Callable[[SimpleNamespace], None]) -> Callable[..., None]:
    """The command as Typer takes it. `run` is called with every option's value."""
    options, in_project = OPTIONS[name], name in PROJECT_COMMANDS

    def call(context: typer.Context, config: str | None = None, **values: Any) -> None:
        if config is not None:
            from trtcmp._cli.project_file import overridden, read_project

            source: Any = context.get_parameter_source
            flags = {key: value for key, value in values.items() if source(key).name == "COMMANDLINE"}
            values |= overridden(read_project(Path(config))[name], flags)
        for option in options:
            if isinstance(option, Argument) and values[option.name] is None:
                raise InputError(f"Give {option.name.upper()}, or a --config file that sets {option.name}.")
            if option.kind not in _NAMING_FILES:
                _check_text(option, values[option.name])
            if option.kind is Text.JSON_PAIR:
                values[option.name] = _json_pairs(option.flag, values[option.name])
        run(SimpleNamespace(**values))

    context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
    shown = [_parameter(each, in_project) for each in [*options, *[CONFIG] * in_project]]
    call.__signature__ = Signature([context, *shown])  # type: ignore[attr-defined]
    call.__doc__ = run.__doc__
    return call


def _parameter(option: Option, in_project: bool) -> Parameter:
    """A project file can give the argument, and a switch that it turns on needs a flag that turns it off."""
    if isinstance(option, Argument):
        declared = typer.Argument(None if in_project else ..., help=option.help, metavar=option.metavar)
    else:
        negated = option.kind is bool and (in_project or option.default is not False)
        declared = typer.Option(
            option.default,
            option.flag + f"/{flag('no_' + option.name)}" * negated,
            help=option.help + " Repeatable." * option.many,
            metavar=option.metavar or (option.kind.value if isinstance(option.kind, Text) else None),
            envvar=option.variable or None,
            min=option.least,
            max=option.most,
            show_default=option.default is not False,
        )
    annotation = list[str] if option.many else option.value_type
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=declared, annotation=annotation)


def _check_text(option: Option, value: Any) -> None:
    if _UNDECODED.search("".join(value) if option.many and value else str(value)):
        raise InputError(f"{option.flag} is {value!a:.80}, which is not valid Unicode. Give it in UTF-8.")


def _json_pairs(option: str, given: list[str] | None) -> dict[str, Any] | None:
    from trtcmp._core.records import require_finite
    from trtcmp._inputs.text import parse_json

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
        require_finite(found[key.strip()], f"{option} {key}")
    return found or None
