"""The base of every record that is stored as JSON or typed by a user."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from trtcmp._util.errors import InputError, suggest

Stored = TypeVar("Stored", bound="Record")
Migration = Callable[[dict[str, Any]], None]  # changes a file's JSON, in place, into the next format


class Record(BaseModel):
    """A frozen pydantic model that refuses unknown keys, infinity and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, data: object, what: str) -> Self:
        """Validate `data`; an error names `what`, the field and its value."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = []
            for problem in error.errors()[:3]:
                field = ".".join(map(str, problem["loc"]))
                reason = problem["msg"].removeprefix("Value error, ")
                if problem["type"] == "extra_forbidden":
                    hint = suggest(field, cls.model_fields) if len(problem["loc"]) == 1 else ""
                    problems.append(f"unknown key {field!r}. {hint}".strip())
                elif problem["type"] == "missing":
                    problems.append(f"{field} is missing")
                else:
                    problems.append(f"{field} is {problem['input']!r:.80}: {reason}" if field else reason)
            raise InputError(f"{what}: {'; '.join(problems)}") from None

    def with_(self, **changes: object) -> Self:
        """Return a copy with these fields changed. The new values are not validated."""
        return self.model_copy(update=changes)


def require_finite(value: object, what: str) -> None:
    """Refuse inf or nan anywhere in `value`, since a stored record would hold null in its place."""
    try:
        json.dumps(value, allow_nan=False, default=str)
    except ValueError:
        raise InputError(f"{what} has inf or nan, or a number out of range. Give a finite one.") from None


def read_json(path: Path, max_bytes: int = 64 * 2**20) -> dict[str, Any]:
    """Read a JSON object from a file that a program wrote, and so is damaged if it holds anything else."""
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(f"{path} is damaged: it has {size:,} bytes, and the limit is {max_bytes:,}.")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} is damaged: it must hold a JSON object.")
    return data


def read_stored(
    record_type: type[Stored], path: Path, newest: int, max_bytes: int, migrations: Sequence[Migration] = ()
) -> Stored:
    """Read one of trtcmp's own files, in the format `newest` or an older one.

    `migrations[0]` turns format 1 into format 2, and so on. They work in memory, and the file stays as it is.
    """
    data = read_json(path, max_bytes)
    version = data.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged, or is not trtcmp's: it has no valid format_version.")
    if version > newest:
        raise InputError(
            f"{path} has the newer format {version}; this one reads up to {newest}. Upgrade trtcmp."
        )
    try:
        for migrate in migrations[version - 1 :]:
            migrate(data)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is damaged: it is not valid in format {version} ({error!r}).") from None
    return record_type.parse(data | {"format_version": newest}, f"{path} is damaged")
