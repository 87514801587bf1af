"""Reading prompt files: plain text, tables (CSV and TSV) and trees (JSON, JSON Lines and YAML).

This module finds a file's format and its entries. `prompt_fields` turns each entry into a prompt.
"""

import csv
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from trtcmp._core.inputs.prompt_fields import (
    FALLBACK_PROMPTS,
    FIELDS,
    FieldReader,
    Prompt,
    closest_field,
    is_prompt_name,
    normalized,
)
from trtcmp._core.inputs.text import check_json_size, numbered_lines, parse_json, read_text, split_lines
from trtcmp._core.inputs.yaml_text import parse_yaml
from trtcmp._util.console import say
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import data_dir

# COCO's largest file of captions is within both limits.
MAX_FILE_BYTES = 128 * 2**20
MAX_PROMPTS = 1_000_000

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*["{\]]|\{\s*")')
_LOOKS_LIKE_YAML = re.compile(r"\s*+(---\s++)?prompts:\s++- ")

_HEADER_WITHIN_LINES = 30
_MAX_ROW_CHARACTERS = 1_000_000
# The first is for a table of one column: `read_text` lets no such character through, so it splits nothing.
_DELIMITERS = ("\x1f", "\t", ",", ";", "|")
_SPACES_AFTER_QUOTE = re.compile(r'(?<!")" ++$', re.MULTILINE)


def builtin_prompts(name: Literal["calibration", "evaluation", "tuning"]) -> list[Prompt]:
    """Read one of the sets of prompts that come with trtcmp."""
    return read_prompts(data_dir("prompts") / f"{name}.txt")


def read_prompts(path: Path | str) -> list[Prompt]:
    """Return the file's prompts in order. A file with none, or with a mistake, raises an InputError."""
    path = Path(path)
    text, reader = read_text(path, "Prompt file", MAX_FILE_BYTES), FieldReader(f"Prompt file {path}")
    is_blank = not text or text.isspace()
    prompts = [] if is_blank else list(islice(_parse(text, path.suffix.lower(), reader), MAX_PROMPTS + 1))
    if not prompts:
        raise InputError(f"{reader.source} holds no prompts. Write one on each line.")
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"{reader.source} holds more than the limit of {MAX_PROMPTS:,} prompts. Split it.")
    if summary := reader.summary(prompts):
        say(summary)
    return prompts


def _parse(text: str, suffix: str, reader: FieldReader) -> Iterator[Prompt]:
    """Choose the format by the suffix or else by the content. By default, each line is a prompt."""
    if suffix in (".csv", ".tsv"):
        return _from_table(text, reader)
    if suffix in (".yaml", ".yml") or _LOOKS_LIKE_YAML.match(text):
        # YAML joins bare lines into one string. Such a file is read line by line instead.
        if not isinstance(tree := parse_yaml(text, reader.source), str):
            return _from_tree(tree or [], reader)
    elif suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return _from_json(text, reader)
    elif _looks_like_table(text):  # such as a spreadsheet's "Unicode text", or a pipe, which has no suffix
        return _from_table(text, reader)
    lines = numbered_lines(text)
    return (reader.prompt({"prompt": line}, f"{reader.source}, line {number}") for number, line in lines)


# Tables


class _Header(NamedTuple):
    """A line that names a column of prompts."""

    line: int
    delimiter: str
    names: list[str]


def _possible_headers(lines: Mapping[int, str]) -> Iterator[_Header]:
    """Yield each of these numbered lines that names a column of prompts under one of the delimiters."""
    for number, line in lines.items():
        for delimiter in _DELIMITERS:
            rows = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
            if any(map(is_prompt_name, cells := next(rows, []))):
                yield _Header(number, delimiter, [cell.strip() for cell in cells])
                break


def _top_lines(text: str) -> dict[int, str]:
    """Return the start of each line in which a header may be, by number."""
    return {number: line[:10_000] for number, line in islice(numbered_lines(text), _HEADER_WITHIN_LINES)}


def _looks_like_table(text: str) -> bool:
    """Return whether a file that is not named as a table has a header all the same.

    This is stricter than `_find_header`, since "text, caption, speech bubble" and "text, seed, soil" are
    prompts.
    """
    lines = _top_lines(text)
    headers, first_line = list(_possible_headers(lines)), lines[min(lines)]
    if any(header.delimiter == "\t" for header in headers) or normalized(first_line) in ("prompt", "caption"):
        return True
    if not headers or headers[0].line != min(lines):
        return False
    _, delimiter, names = headers[0]
    fields = [FIELDS.get(normalized(name)) for name in names]
    if len(set(fields) - {None}) < 2:
        return False
    widths = {len(next(csv.reader([line], delimiter=delimiter))) for line in lines.values()}
    is_grid = len(widths) == 1 and f"{delimiter} " not in first_line
    return all(fields) or "prompt" in first_line.lower() or is_grid


def _find_header(text: str, source: str) -> _Header:
    """Find a table's header. Any lines above it are taken as a title."""
    lines = _top_lines(text)
    if headers := list(_possible_headers(lines)):
        return headers[1] if len(headers) > 1 and _is_title_above(*headers[:2]) else headers[0]
    for number, line in islice(lines.items(), 5):
        for cell in re.split(r"[\t,;|]", line[:1000]):
            if closest_field(name := cell.strip().strip('"')) == "prompt":
                raise InputError(f"{source}, line {number}: unknown column {name!r}. Did you mean 'prompt'?")
    raise InputError(
        f"{source}, line {min(lines)}: expected a header with a column named prompt, caption or text, and "
        f"found {lines[min(lines)].strip()!r:.80}. Add one, or name the file .txt if each line is a prompt."
    )


def _is_title_above(first: _Header, second: _Header) -> bool:
    """Return whether `first` is only a title such as "Prompts", and `second` is the real header.

    It is not if `second` repeats it, or may be a prompt with the word "text" in it.
    """
    is_one_cell = sum(map(bool, first.names)) == 1
    field_names = {normalized(name) for name in second.names} & FIELDS.keys()
    may_be_prompt = field_names == {"text"} and second.delimiter != "\t"
    return is_one_cell and second.line <= first.line + 4 and second.names != first.names and not may_be_prompt


def _from_table(text: str, reader: FieldReader) -> Iterator[Prompt]:
    """Yield the prompt of each row, and refuse rows whose cells may have been split in the wrong place."""
    header_line, delimiter, names = _find_header(text, reader.source)
    positions = reader.locate(names, "column", f"{reader.source}, line {header_line}")
    while not names[-1]:
        names.pop()
    top = _top_lines(text)
    if header_line != min(top):
        reader.remarks.append(f"The text above the header on line {header_line} was taken as a title.")
    # Unless the header has spaces after its delimiters, one in a row suggests punctuation within a prompt.
    spaces_are_suspect = delimiter != "\t" and f"{delimiter} " not in top[header_line]
    spellings = [normalized(name) for name in names]
    for number, written, cells in _rows(text, header_line, delimiter, reader):
        if not any(map(str.strip, cells)):
            continue
        where = f"{reader.source}, line {number}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{where}: {len(cells)} cells under {len(names)} column names. "
                f"Put double quotes around a prompt that holds {delimiter!r}."
            )
        if [normalized(cell) for cell in cells[: len(names)]] == spellings:
            continue  # concatenated files repeat the header
        if len(names) > 1 and cells[0].strip() in ("Total", "TOTAL", "Grand Total"):
            raise InputError(f"{where}: {cells[0]!r} looks like a spreadsheet's sum. Remove the row.")
        values = {field: cells[position] for field, position in positions.items() if position < len(cells)}
        prompt = reader.prompt(values, where)
        next_cell = next(iter(cells[positions["prompt"] + 1 :]), "")
        reads_as_one = f"{prompt.text}{delimiter} {next_cell}" in written
        if spaces_are_suspect and reads_as_one and any(map(str.isalpha, next_cell)):
            raise InputError(
                f"{where}: {next_cell!r:.60} may be part of the prompt or the next cell. "
                "Put double quotes around the prompt."
            )
        yield prompt


class _Row(NamedTuple):
    line: int  # the first, if a cell in quotes spans several
    written: str
    cells: list[str]


class _StrayQuote(InputError):
    """A table's quotes do not pair up."""

    def __init__(self, source: str, line: int, cause: object) -> None:
        super().__init__(
            f"{source}, line {line}: cannot read the row ({cause}). "
            'Put a cell that holds quotes inside quotes, and double its own: "a ""red"" sign".'
        )
        self.line = line


def _rows(text: str, header_line: int, delimiter: str, reader: FieldReader) -> Iterator[_Row]:
    """Split the rows below the header into cells, one at a time.

    Many tools write TSV with no quoting. So if a TSV file's quotes do not pair up, they are read as text.
    """
    quoted = partial(_parsed_rows, text, header_line, delimiter, reader.source)
    multiline_rows = []
    try:
        for row in islice(quoted(), MAX_PROMPTS + 1) if '"' in text else ():
            if more_lines := row.written.rstrip("\n").count("\n"):
                multiline_rows.append(f"{row.line} to {row.line + more_lines}")
    except _StrayQuote as stray:
        if delimiter != "\t" or multiline_rows:
            raise
        reader.remarks.append(
            f"Each line is a row and quotes are kept, since line {stray.line} has a stray one."
        )
        return quoted(quotes=False)
    if multiline_rows:
        reader.remarks.append(f"A cell in quotes makes one row of lines {some(multiline_rows)}.")
    return quoted()


def _parsed_rows(
    text: str, header_line: int, delimiter: str, source: str, *, quotes: bool = True
) -> Iterator[_Row]:
    """Yield the rows below the header. Without `quotes`, a double quote is a character like any other."""
    lines = islice(split_lines(text), header_line - 1, None)
    header = next(lines)
    tabs = header.count("\t") if delimiter == "\t" else 0
    number, row_lines = header_line + 1, list[str]()  # of the row being parsed

    def recorded_lines() -> Iterator[str]:
        length = 0
        for line in lines:
            if (length := (length if row_lines else 0) + len(line)) > _MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{source}, line {number}: the row has more than {_MAX_ROW_CHARACTERS:,} characters. "
                    "Put each prompt in a row of its own."
                )
            row_lines.append(line)
            yield _SPACES_AFTER_QUOTE.sub('"', line) if quotes else line

    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    parser = csv.reader(
        recorded_lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    try:
        for cells in parser:
            complete_rows = tabs and all(line.count("\t") == tabs for line in row_lines if line.strip())
            if len(row_lines) > 1 and complete_rows:
                raise csv.Error("a stray quote has joined complete rows")
            yield _Row(number, "".join(row_lines), cells)
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise _StrayQuote(source, number, error) from None


# Trees


def _from_json(text: str, reader: FieldReader) -> Iterator[Prompt]:
    """Read JSON, or JSON Lines if the first line is a complete value and the second starts another."""
    check_json_size(text, reader.source)
    top = [line.strip() for _, line in islice(numbered_lines(text), 2)]
    if len(top) == 2 and top[0][0] + top[0][-1] in ("{}", '""') and top[1][0] in '{"':
        for number, line in numbered_lines(text):
            entry = parse_json(line.rstrip(), reader.source, number)
            yield from _from_entry(entry, reader, f"{reader.source}, line {number}")
    else:
        yield from _from_tree(parse_json(text, reader.source), reader)


def _from_tree(tree: object, reader: FieldReader) -> Iterator[Prompt]:
    """Read parsed JSON or YAML: a list of entries, an object that holds one, entries by id, or one entry."""
    prefix = ""
    if isinstance(tree, dict) and (list_key := _key_of_list(tree, reader.source)) is not None:
        reader.ignored |= dict.fromkeys(key for key in tree if key != list_key)
        if not any(isinstance(entry, dict) for entry in tree[list_key]):
            reader.used[list_key] = None
        tree, prefix = tree[list_key], f"{list_key}[]."
    elif isinstance(tree, dict) and _is_keyed_by_id(tree, reader.source):
        reader.remarks.append(f"The keys were taken as ids: {some([key[:40] for key in tree], 3)}.")
        if any(isinstance(value, list) and len(value) > 1 for value in tree.values()):
            reader.remarks.append("Where an id has several captions, each is a prompt of its own.")
        for key, value in tree.items():
            for entry in _as_list(value):
                yield from _from_entry(entry, reader, f"{reader.source}, id {key!r:.60}")
        return
    for number, entry in enumerate(_as_list(tree), 1):
        yield from _from_entry(entry, reader, f"{reader.source}, entry {number}", prefix)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _key_of_list(tree: Mapping[str, object], source: str) -> str | None:
    """Find the key of the list of entries in a top-level object, if it has one.

    That is a list with a name such as "prompts", or else the one list of objects with prompts, as in COCO.
    """
    lists = {key: value for key, value in tree.items() if isinstance(value, list)}
    candidates = [key for key in lists if is_prompt_name(key)]
    if not any(map(is_prompt_name, tree)):
        candidates = [key for key, entries in lists.items() if entries and _has_prompt(entries[0])]
        if len(candidates) > 1 and len(lists) == len(tree):
            return None  # they are groups of entries, and their names serve as ids
    if not candidates:
        return None
    for key in tree:
        if key != candidates[0] and (key in candidates or normalized(key) in FIELDS):
            remedy = "Keep one list." if key in candidates else "Put it in each entry."
            raise InputError(f"{source}: {key!r} stands beside the list {candidates[0]!r}. {remedy}")
    return candidates[0]


def _has_prompt(entry: object) -> bool:
    return isinstance(entry, dict) and any(
        is_prompt_name(key) or normalized(key) == "sentences" for key in entry
    )


def _is_keyed_by_id(tree: Mapping[str, object], source: str) -> bool:
    """Return whether a top-level object maps ids to entries, as opposed to being one entry itself."""
    if all(map(_has_prompt, tree.values())):
        return True
    words = [key for key in tree if len(key) < 20 and not any(map(str.isdigit, key))]
    if any(closest_field(key) or normalized(key) in FALLBACK_PROMPTS for key in words):
        return False
    if len({isinstance(value, list) for value in tree.values()}) > 1:
        raise InputError(
            f"{source}: cannot tell which of {some([key[:40] for key in tree], 6)} holds the prompts. Name "
            "their list prompts, or give each entry a key named prompt, caption or text."
        )
    return True


def _from_entry(
    entry: object, reader: FieldReader, where: str, prefix: str = "", parent: dict[str, object] | None = None
) -> Iterator[Prompt]:
    """Yield an entry's prompt, or one for each caption if it lists several.

    An entry is a string or an object. A caption is read as an entry too, and inherits the fields of `parent`.
    """
    values = {"prompt": entry}
    if isinstance(entry, dict):
        names = list(entry)
        positions = reader.locate(names, "key", where, prefix)
        values = {field: entry[names[position]] for field, position in positions.items()}
        if isinstance(captions := values["prompt"], list) and captions and parent is None:
            prefix += f"{names[positions['prompt']]}[]."
            for caption in captions:
                yield from _from_entry(caption, reader, where, prefix, {"image": where, **values})
            return
    yield reader.prompt((parent or {}) | values, where)
