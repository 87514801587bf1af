"""Prompts in CSV and TSV, under a header."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError, some
from trtcmp._inputs.prompt_fields import FIELDS, Prompt, Reading, meant, names_prompt, plain
from trtcmp._inputs.text import numbered_lines

_HEADER_WITHIN_LINES = 30
_NO_DELIMITER = "\x1f"  # read_text lets no such character through
_PADDED_QUOTE = re.compile(r'(?<!")" ++$', re.MULTILINE)

Rows = list[tuple[int, list[str]]]  # each with the line that it starts on


def _header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if `line` names a column of prompts."""
    for delimiter in (_NO_DELIMITER, "\t", ",", ";", "|"):
        cells = next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
        if any(map(names_prompt, cells)):
            return delimiter, [cell.strip() for cell in cells]
    return None


def starts_with_header(text: str) -> bool:
    """Stricter than for a table, since "text, caption, speech bubble" and "text, seed, soil" are prompts."""
    head = [line for _, line in islice(numbered_lines(text), _HEADER_WITHIN_LINES)]
    headers = [_header(line) for line in head]
    if any(header and header[0] == "\t" for header in headers) or plain(head[0]) in ("prompt", "caption"):
        return True
    if not headers[0]:
        return False
    delimiter, names = headers[0]
    fields = [FIELDS.get(plain(name)) for name in names]
    if len(set(fields) - {None}) < 2:
        return False
    widths = {len(next(csv.reader([line[:10_000]], delimiter=delimiter))) for line in head}
    return all(fields) or "prompt" in head[0].lower() or (len(widths) == 1 and f"{delimiter} " not in head[0])


def _find_header(text: str, what: str) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Lines above it are a title."""
    head = list(islice(numbered_lines(text), _HEADER_WITHIN_LINES))
    found = [(number, *header) for number, line in head if (header := _header(line))]
    # A title such as "Prompts" reads as a header too. Then the next line that reads as one is the header,
    # unless it is a prompt with the word "text" in it.
    if len(found) > 1 and sum(map(bool, found[0][2])) == 1 and found[1][0] <= found[0][0] + 4:
        number, delimiter, names = found[1]
        named = {plain(name) for name in names} & FIELDS.keys()
        if names != found[0][2] and (named != {"text"} or delimiter == "\t"):
            return found[1]
    if found:
        return found[0]
    for number, line in head[:5]:
        for name in re.split(r"[\t,;|]", line[:1000]):
            if meant(name := name.strip().strip('"')) == "prompt":
                raise InputError(f"{what}, line {number}: unknown column {name!r}. Did you mean 'prompt'?")
    raise InputError(
        f"{what}, line {head[0][0]}: expected a header with a column named prompt, caption or text, and "
        f"found {head[0][1].strip()!r:.80}. Add one, or name the file .txt if each line is a prompt."
    )


def _rows(text: str, header_line: int, delimiter: str, reading: Reading) -> Rows:
    """Those that are not blank. Many tools write TSV with no quoting, so that a quote is only a character."""
    header, *lines = islice(io.StringIO(_PADDED_QUOTE.sub('"', text)), header_line - 1, None)
    tabs = header.count("\t") if delimiter == "\t" else 0
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, joined, first = [], [], 0
    try:
        for cells in reader:
            if len(own := lines[first : reader.line_num]) > 1:
                if tabs and all(line.count("\t") == tabs for line in own if line.strip()):
                    raise csv.Error  # a stray quote has joined whole rows
                joined.append(f"{header_line + first + 1} to {header_line + reader.line_num}")
            rows.append((header_line + first + 1, cells))
            first = reader.line_num
    except csv.Error as error:
        number = header_line + first + 1
        if delimiter != "\t" or joined:
            raise InputError(
                f"{reading.what}, line {number}: cannot read the row ({str(error) or 'a stray quote'}). "
                'Put a cell that holds quotes inside quotes, and double its own: "a ""red"" sign".'
            ) from None
        reading.remarks.append(
            f"Each line is a row and quotes are kept, since line {number} has a stray one."
        )
        rows = [(at, line.rstrip("\n").split("\t")) for at, line in numbered_lines(text) if at > header_line]
    if joined:
        warn(f"{reading.what}: a cell in quotes makes one row of lines {some(joined)}.")
    return [(number, cells) for number, cells in rows if any(map(str.strip, cells))]


def from_table(text: str, reading: Reading) -> Iterator[Prompt]:
    what = reading.what
    header_line, delimiter, names = _find_header(text, what)
    positions = reading.locate(names, "column", f"{what}, line {header_line}")
    while not names[-1]:
        names.pop()
    lines = text.split("\n")
    if any(map(str.strip, lines[: header_line - 1])):
        reading.remarks.append(f"What stands above the header on line {header_line} was taken as a title.")
    spaced = f"{delimiter} " in lines[header_line - 1]
    plain_names = [plain(name) for name in names]
    for number, cells in _rows(text, header_line, delimiter, reading):
        where = f"{what}, line {number}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{where}: {len(cells)} cells under {len(names)} column names. "
                f"Put double quotes around a prompt that holds {delimiter!r}."
            )
        if [plain(cell) for cell in cells[: len(names)]] == plain_names:
            continue  # joined files repeat the header
        if len(names) > 1 and cells[0].strip() in ("Total", "TOTAL", "Grand Total"):
            raise InputError(f"{where}: {cells[0]!r} looks like a spreadsheet's sum. Remove the row.")
        prompt = reading.prompt(
            {field: cells[at] for field, at in positions.items() if at < len(cells)}, where
        )
        following = "".join(cells[positions["prompt"] + 1 :][:1])
        runs_on = delimiter != "\t" and f"{prompt.text}{delimiter} {following}" in lines[number - 1]
        if runs_on and not spaced and any(map(str.isalpha, following)):
            raise InputError(
                f"{where}: {following!r:.60} may be part of the prompt or the next cell. "
                "Put double quotes around the prompt."
            )
        yield prompt
