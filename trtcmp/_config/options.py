"""How a command's option is declared, as a field of its config, and how its value is spelt as a flag."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue

MAX_PROMPT_CHARACTERS = 20_000


class Text(Enum):
    """The kinds of option whose text has a structure. Each value is how --help shows it."""

    PATH = "PATH"
    SOURCE = "PATH|HUB_ID"
    LORA = "LORA[:SCALE][@INTO]"
    RECIPE = "RECIPE"
    VARIANT = "[BUNDLE:]V"
    RANGE = "LEAST:MOST"
    PAIR = "KEY=VALUE"
    FILE_PAIR = "COMPONENT=FILE"
    JSON_PAIR = "KEY=JSON"


def _several(value: object) -> object:
    """Wrap a lone item in a list, where a list is expected."""
    return [value] if isinstance(value, str | Path) else value


def _names(value: object) -> object:
    """Split "a,b", ["a", "b"], or a mix of the two, into a list of names."""
    texts = _several(value)
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        return texts  # for pydantic to refuse
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _loras(value: object) -> object:
    """Wrap a lone LoRA in a list. A (path, scale) pair is one LoRA, and not two."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], int | float)
    return [value] if is_pair else _several(value)


def _range(value: object) -> tuple[int, int]:
    """Parse "1:4", "1-4", "1..4", "1,4" or a pair of numbers."""
    ends = re.split(r"[:,-]|\.\.", value) if isinstance(value, str) else value
    texts = [str(end).strip() for end in ends] if isinstance(ends, Sequence) else []
    if len(texts) != 2 or not all(map(str.isdecimal, texts)) or int(texts[0]) > int(texts[1]):
        raise ValueError("must be LEAST:MOST, such as 1:4")
    return int(texts[0]), int(texts[1])


def _pairs(value: object) -> object:
    """Parse KEY=VALUE items into a dict."""
    if not isinstance(names := _names(value), list):
        return value
    pairs = [str(name).partition("=") for name in names]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("must be like KEY=VALUE")
    return {key.strip(): text.strip() for key, _, text in pairs}


def _file_pairs(value: object) -> object:
    """Parse COMPONENT=FILE items into a dict. A file's name may have commas in it."""
    if not isinstance(items := _several(value), list | tuple):
        return value
    pairs = [str(item).partition("=") for item in items]
    if not all(name and path for name, _, path in pairs) or len({name for name, _, _ in pairs}) < len(pairs):
        raise ValueError("must be like unet=model.onnx, with one file for each component")
    return {name.strip(): path for name, _, path in pairs}


def _prompt(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
    return text


# The types of options. Each takes what a flag gives, and what a Python caller would write.
File = Annotated[str | Path, Text.PATH]
Files = Annotated[tuple[File, ...], BeforeValidator(_several)]
Location = Annotated[str | Path, Text.SOURCE]  # a path or a Hub id
Locations = Annotated[tuple[Location, ...], BeforeValidator(_several)]
ModelOrLocation = Annotated[object, Text.SOURCE]  # from Python, it may be a pipeline or a trtcmp.Model
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
PromptText = Annotated[str, AfterValidator(_prompt)]
Texts = Annotated[tuple[PromptText, ...], BeforeValidator(_several)]
GivenLora = str | Path | tuple[str | Path, float]
Loras = Annotated[tuple[GivenLora, ...], Text.LORA, BeforeValidator(_loras)]
RecipeOrName = Annotated[str | Path | Mapping[str, object], Text.RECIPE]
Range = Annotated[tuple[int, int], Text.RANGE, BeforeValidator(_range)]
Pairs = Annotated[dict[str, str], Text.PAIR, BeforeValidator(_pairs)]
FilePairs = Annotated[dict[str, str | Path], Text.FILE_PAIR, BeforeValidator(_file_pairs)]


def option(
    help: str,
    default: object = None,
    *,
    least: int | None = None,
    above: int | None = None,
    most: int | None = None,
    metavar: str = "",
    variable: str = "",
    runs_code: bool = False,
    positional: bool = False,
) -> Any:
    """Declare a field as an option. A `default` of ... makes it required. See `Option` for the rest."""
    extra: dict[str, JsonValue] = {
        "least": least,
        "above": above,
        "most": most,
        "metavar": metavar,
        "variable": variable,
        "runs_code": runs_code,
        "positional": positional,
    }
    return Field(default, description=help, ge=least, gt=above, le=most, json_schema_extra=extra)


@dataclass(frozen=True)
class Option:
    """What flags, project files and the manual need to know of a field."""

    name: str  # the Python keyword
    kind: type | Text
    help: str
    default: object = None  # ... if it is required
    many: bool = False  # a list, to which each use of the flag adds
    least: int | None = None
    above: int | None = None  # a lower bound that is not itself allowed
    most: int | None = None
    metavar: str = ""
    variable: str = ""  # an environment variable that replaces the default
    runs_code: bool = False  # a project file may have come with a checkout, so it cannot set this
    positional: bool = False  # an argument of the command, with no flag

    @property
    def value_type(self) -> type:
        return str if isinstance(self.kind, Text) else self.kind

    @property
    def flag(self) -> str:
        return flag(self.name)

    @property
    def negated_flag(self) -> str:
        return flag(f"no_{self.name}")

    @property
    def bounds(self) -> str:
        """The allowed values in words, such as "from 1 to 64". Empty if any value is allowed."""
        if self.above is not None:
            return f"above {self.above} and at most {self.most}" if self.most else f"above {self.above}"
        if self.least is None:
            return ""
        return f"from {self.least} to {self.most}" if self.most else f"{self.least} or more"

    @property
    def from_environment(self) -> str | None:
        return os.environ.get(self.variable) or None

    def as_words(self, value: object) -> list[str]:
        """Return the flags that give this value. An object has none, since only Python can give one."""
        if self.positional or (value == self.default and self.from_environment in (None, value)):
            return []
        if isinstance(value, Mapping):
            spell = json.dumps if self.kind is Text.JSON_PAIR else str
            return [word for key in value for word in (self.flag, f"{key}={spell(value[key])}")]
        if self.kind is Text.RANGE and isinstance(value, list | tuple):
            return [self.flag, ":".join(map(str, value))]
        if isinstance(value, list | tuple):
            # A pair is a LoRA and its scale.
            items = (":".join(map(str, item)) if isinstance(item, tuple) else item for item in value or [""])
            return [word for item in items for word in (self.flag, str(item))]
        if isinstance(value, bool):
            return [self.flag if value else self.negated_flag]
        return [self.flag, str(value)] if isinstance(value, str | int | float | Path) else []


def options_of(model: type[BaseModel]) -> Iterator[Option]:
    """Describe the fields of a model that were declared with `option`."""
    for name, field in model.model_fields.items():
        if not isinstance(extra := field.json_schema_extra, dict):
            continue
        parts = [*field.metadata, *_parts(field.annotation)]
        kinds: list[type | Text] = [part for part in parts if isinstance(part, Text)]
        kind = next(iter(kinds or [plain for plain in (bool, int, float) if plain in parts]), str)
        yield Option(
            name,
            kind,
            str(field.description),
            ... if field.is_required() else field.default,
            ... in parts or kind in (Text.PAIR, Text.FILE_PAIR, Text.JSON_PAIR),
            **extra,  # type: ignore[arg-type]
        )


def _parts(annotation: object) -> Iterator[object]:
    """Yield a type and all that it is made of: a union's members, a tuple's items, and any annotations."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def flag(field: str) -> str:
    """Return an option's flag, which is its name with two exceptions.

    `pipeline_args` is --pipeline-arg, since each use gives one. `as_json` is --json, since pydantic has taken
    the name `json`.
    """
    return "--" + re.sub(r"^as_|(?<=_arg)s$", "", field).replace("_", "-")
