"""Reading text and JSON files as editors and spreadsheets save them, in any Unicode encoding."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import chardet
import jiter

from trtcmp._util.errors import InputError

# A parsed value takes many times its size in the file. COCO's largest file of captions has about 6 million.
MAX_JSON_VALUES = 8_000_000

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_REMEDY = "Save the file as plain text in UTF-8, not as a workbook, a document or an archive."
_FENCE = re.compile(r"(\s*+)```\w* *(?=\n)")
_LINE = re.compile(r".*\n|.+")
_JSON_VALUE = re.compile(r""""(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s"\[\]{},:]++""")


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """Return the file's text, without byte-order marks and with LF line ends.

    Errors start with `what` and the path, as in "Prompt file p.csv, line 3: ...".
    """
    where = f"{what[:1].upper()}{what[1:]} {path}"
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(max_bytes + 1)  # a pipe has no size to ask for
    except FileNotFoundError:
        raise InputError(f"{where} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{where} is a folder. Name a file.") from None
    except (OSError, RuntimeError) as error:  # RuntimeError: ~name is nobody's home
        raise InputError(f"{where} cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(data) > max_bytes:
        raise InputError(f"{where} is larger than the limit of {max_bytes:,} bytes. Use a smaller file.")
    encoding = chardet.detect(data, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"]
    try:
        text = _normalized(data.decode(encoding or "utf-8"))  # chardet names none for binary data
    except UnicodeDecodeError as error:  # code pages cannot be told apart, so none is guessed
        line = _normalized(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        raise InputError(
            f"{where}, line {line}: byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}. "
            f"{_REMEDY}"
        ) from None
    if character := CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, character.start()) + 1
        raise InputError(f"{where}, line {line}: {character[0]!r} is a control character. {_REMEDY}")
    # Text copied from a chat or a page keeps its Markdown fence. Line numbers stay as they were.
    if (opening := _FENCE.match(text)) and (body := text[opening.end() :].rstrip()).endswith("\n```"):
        return opening[1] + body.removesuffix("```")
    return text


def _normalized(text: str) -> str:
    """Convert line ends to LF, and remove byte-order marks and a final Ctrl-Z.

    Concatenated files have marks at the starts of lines, and DOS tools end a file with Ctrl-Z.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def split_lines(text: str) -> Iterator[str]:
    """Yield the lines with their ends, one at a time, so that a large text is not held twice."""
    return (line[0] for line in _LINE.finditer(text))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    return ((number, line) for number, line in enumerate(split_lines(text), 1) if not line.isspace())


def check_json_size(text: str, what: str) -> None:
    """Refuse JSON or JSON Lines with too many keys and values, without parsing it."""
    may_be_over = sum(map(text.count, ",:[{\n")) >= MAX_JSON_VALUES  # quick, but it counts in strings too
    if may_be_over and next(islice(_JSON_VALUE.finditer(text), MAX_JSON_VALUES, None), None):
        raise InputError(
            f"{what} holds more than the limit of {MAX_JSON_VALUES:,} keys and values. Split it."
        )


def parse_json(text: str, what: str, first_line: int = 1) -> Any:
    """Parse JSON, refusing duplicate keys, NaN and infinity. `what` starts the error message.

    If `text` is one line of a file, `first_line` is the line number to report.
    """
    try:
        return jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True)
    except ValueError as error:
        problem = str(error).replace(" at line 1 ", f" at line {first_line} ").replace(" column", ", column")
        raise InputError(f"{what} is not valid JSON: {problem:.200}.") from None
