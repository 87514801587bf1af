"""The base of every command's config: one frozen, checked record of its options.

A value comes from the first of these that has one: a flag or a Python argument, the project file, an
environment variable, the bundle, and the default. An option that the bundle can supply is None until then.
"""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from trtcmp._config.options import Option, Text, options_of
from trtcmp._config.sampling import FILE_FIELDS, Sampling
from trtcmp._util.errors import InputError, suggest
from trtcmp._util.records import Record, require_finite

# These have no defaults here, since a sampling option that is not given stays as the bundle has it.
SAMPLING = tuple(replace(option, default=None) for option in options_of(Sampling))

TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false"}

_Model = TypeVar("_Model", bound=BaseModel)


class Config(Record):
    """A command's options. Subclasses declare them as fields, with `option`."""

    model_config = ConfigDict(defer_build=True)  # a process uses one command's at most

    command: ClassVar[str]
    sampling_options: ClassVar[tuple[Option, ...]] = ()  # those that this command takes
    sampling: Mapping[str, object] = {}  # the ones that were given, by name

    @classmethod
    @cache
    def options(cls) -> tuple[Option, ...]:
        """List the positional arguments, then the command's own options, then those that it shares."""
        declared = sorted(
            options_of(cls),
            key=lambda option: (not option.positional, option.name not in cls.__annotations__),
        )
        return (*declared, *cls.sampling_options)

    @classmethod
    def read(cls, /, **values: object) -> Self:
        """Check the values, and complete them from the environment. None is the same as leaving one out."""
        options = {option.name: option for option in cls.options()}
        if unknown := [name for name in values if name not in options]:
            raise InputError(f"{cls.command} has no option {unknown[0]!r}. {suggest(unknown[0], options)}")
        variables = {name: option.from_environment for name, option in options.items() if option.variable}
        values = {name: value for name, value in (*variables.items(), *values.items()) if value is not None}
        sampling = {
            option.name: values.pop(option.name) for option in cls.sampling_options if option.name in values
        }
        return _validated(cls, values | {"sampling": _checked_sampling(sampling, options)}, options)

    @classmethod
    def command_line(cls, *arguments: object, values: Mapping[str, object]) -> str:
        """Return the shell command with these arguments, and with the flags that give `values`."""
        flags = [word for option in cls.options() for word in option.as_words(values.get(option.name))]
        return shlex.join(["trtcmp", cls.command, *map(str, arguments), *flags])

    def flags_given(self, *prefixes: str) -> list[str]:
        """Return the flags of the options that start with a prefix and are not at their defaults."""
        options = (option for option in self.options() if option.name.startswith(prefixes))
        return [
            option.flag for option in options if getattr(self, option.name) not in (option.default, "", ())
        ]

    def flat(self) -> dict[str, object]:
        """Return each option's value by its name, with the sampling options among the rest."""
        return dict(self) | dict(self.sampling)


def _checked_sampling(values: dict[str, object], options: Mapping[str, Option]) -> dict[str, object]:
    """Validate the sampling options. File names stay as given, since an empty one drops the bundle's file."""
    plain = {name: value for name, value in values.items() if name not in FILE_FIELDS}
    sampling = _validated(Sampling, plain, options)
    for name in plain:
        require_finite(getattr(sampling, name), options[name].flag)
    sampling.updated(values)  # which refuses what is not a path
    return values | {name: getattr(sampling, name) for name in plain}


def _validated(model: type[_Model], values: Mapping[str, object], options: Mapping[str, Option]) -> _Model:
    """Validate `values`, and word the first problem in terms of the option's flag."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    option = options[str(problem["loc"][0])]
    spelt = option.name.upper() if option.positional else option.flag
    if option.name not in values:
        raise InputError(f"{spelt} is required.")
    raise InputError(f"{spelt} is {values[option.name]!r:.80}, but {_requirement(option, problem)}.")


def _requirement(option: Option, problem: ErrorDetails) -> str:
    """Return the end of the sentence "--flag is VALUE, but ..."."""
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    if option.bounds and problem["type"] in (
        "greater_than",
        "greater_than_equal",
        "less_than_equal",
        "finite_number",
    ):
        return f"must be {option.bounds}"
    if isinstance(option.kind, type):
        return f"must be {TYPE_NAMES.get(option.kind, 'text')}" + (
            ", or a list of those" if option.many else ""
        )
    if option.kind is Text.JSON_PAIR:
        return "must be a dict"
    return f"must be of the form {option.kind.value}"
