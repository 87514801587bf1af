"""Writes the reference of the commands, and the functions' signatures for editors, from the configs.

python docs/make_commands.py
"""

import inspect
from collections.abc import Iterable
from pathlib import Path

import trtcmp
from trtcmp._cli.commands import COMMANDS
from trtcmp._config.base import SAMPLING
from trtcmp._config.commands import CONFIGS, PROJECT_CONFIGS, PROJECT_FILE
from trtcmp._config.options import Option, Text

PAGE = Path(__file__).parent / "reference/commands.md"
STUBS = Path(__file__).parents[1] / "trtcmp/_signatures.pyi"
STUBS_HEAD = """\
# Written by docs/make_commands.py. Edit trtcmp/_config/commands.py and run it again.

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtcmp._config.options import GivenLora
from trtcmp._core.metrics.schema import Report
from trtcmp._leaves.deployment.generation import Generation
from trtcmp._leaves.deployment.verify import Verification
from trtcmp._leaves.inspection.inspection import Inspection
from trtcmp._leaves.score import Score
from trtcmp._leaves.tuning.report import Tuning

"""
INTRODUCTION = """\
# Commands

<!-- Written by docs/make_commands.py. Edit trtcmp/_config/commands.py and run it again. -->

A flag overrides the project file, which overrides the environment variable, which overrides what the bundle
stores, which overrides the default.
A flag marked `...` is a list, and each use adds to it. Any other flag keeps its last value.
"""


def page() -> str:
    sections = [INTRODUCTION]
    for name, config in CONFIGS.items():
        options = config.options()
        listed = [option for option in options if option not in SAMPLING]
        usage = " ".join(spelling(option) for option in options if option.default is ...)
        text = inspect.getdoc(COMMANDS[name]).replace("\n\n", " ")
        if config.sampling_options:
            text += " Also takes the [sampling options](#sampling-options)."
        if config in PROJECT_CONFIGS:
            listed.append(PROJECT_FILE)
            text += " `--no-X` turns off a switch that the project file turns on."
        line = f"trtcmp {name} {usage}".strip()
        sections.append(f"## {name}\n\n    {line}\n\n{text}\n\n{table(listed)}")
    unset = "A sampling option that is not given takes the bundle's value, or else the pipeline's default."
    return "\n".join([*sections, f"## Sampling options\n\n{unset}\n\n{table(SAMPLING)}"])


def stubs() -> str:
    functions = (getattr(trtcmp, name) for name in trtcmp.__all__)
    return STUBS_HEAD + "".join(stub(function) for function in functions if inspect.isfunction(function))


def stub(function) -> str:
    signature, lines = inspect.signature(function), []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in lines:
            lines.append("*")
        kind = inspect.formatannotation(parameter.annotation).strip("'")
        value = "" if parameter.default is parameter.empty else f" = {parameter.default!r}".replace("'", '"')
        stars = "**" if parameter.kind is parameter.VAR_KEYWORD else ""
        lines.append(f"{stars}{name}: {kind}{value}")
    parameters = "".join(f"    {line},\n" for line in lines)
    return f"def {function.__name__}(\n{parameters}) -> {signature.return_annotation}: ...\n"


def table(options: Iterable[Option]) -> str:
    rows = [("Option", "Meaning", "Default"), ("---",) * 3]
    for option in options:
        text, _, described = option.help.partition("Default: ")
        text += f" {option.bounds.capitalize()}." if option.bounds else ""
        defaults = [
            option.variable and f"`${option.variable}`",
            described.removesuffix(".") or default(option),
        ]
        cells = (f"`{spelling(option)}`", text.strip(), ", else ".join(filter(None, defaults)))
        rows.append(tuple(cell.replace("|", "\\|").replace("<", "\\<") for cell in cells))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def spelling(option: Option) -> str:
    if option.positional:
        return option.metavar or option.name.upper()
    if option.kind is bool:
        return option.flag if option.default is False else option.flag.replace("--", "--[no-]")
    plain = {int: "N", float: "X", str: "TEXT"}
    value = option.metavar or (option.kind.value if isinstance(option.kind, Text) else plain[option.kind])
    return f"{option.flag} {value}" + (" ..." if option.many else "")


def default(option: Option) -> str:
    if option.default in (None, ()) or option.default is False:
        return ""
    return "required" if option.default is ... else "on" if option.default is True else f"`{option.default}`"


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(page(), encoding="utf-8")
    STUBS.write_text(stubs(), encoding="utf-8")
