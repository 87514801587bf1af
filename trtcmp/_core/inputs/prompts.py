"""Reading prompt files: plain text, CSV, TSV, JSON, JSON Lines and YAML."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import yaml

from trtcmp._core.inputs.prompt_fields import (
    FIELDS,
    SECOND_CHOICES,
    Prompt,
    Reading,
    meant,
    names_prompt,
    plain,
)
from trtcmp._core.inputs.text import numbered_lines, parse_json, read_text
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError, some

_HASHTAG = re.compile(r" +(#[^\s#].{0,30})")
_INDENTED_ITEM = re.compile(r"\n +- ")

_HEADER_WITHIN_LINES = 30
_NO_DELIMITER = "\x1f"  # read_text lets no such character through
_PADDED_QUOTE = re.compile(r'(?<!")" ++$', re.MULTILINE)

Rows = list[tuple[int, list[str]]]  # each with the line that it starts on

# COCO's largest file of captions is within both.
MAX_FILE_BYTES = 128 * 2**20
MAX_PROMPTS = 1_000_000

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*["{\]]|\{\s*")')
_LOOKS_LIKE_YAML = re.compile(r"\s*+(---\s++)?prompts:\s++- ")


def parse_yaml(text: str, what: str) -> Any:
    """Keys are text, and none may be given twice. A scalar is text or None."""

    class Loader(yaml.SafeLoader):
        def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
            node = super().compose_scalar_node(anchor)
            if node.tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp", "value"):
                node.tag = self.DEFAULT_SCALAR_TAG
            if node.style is None and node.end_mark and node.start_mark:
                where, end = f"{what}, line {node.end_mark.line + 1}", node.end_mark.index
                if comment := _HASHTAG.match(text, end):
                    warn(f"{where}: {comment[1]!r} is a comment in YAML. To keep it, use quotes.")
                if _INDENTED_ITEM.search(text, node.start_mark.index, end):
                    warn(f"{where}: an indented '- ' continues the text above it, and starts no new entry.")
            return node

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                    problem = (
                        f"{key.value!r:.60} is given twice" if key.id == "scalar" else "a key is no text"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = key.tag if key.value == "<<" else self.DEFAULT_SCALAR_TAG
            return node

    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{what}{f', line {mark.line + 1},' if mark else ''} is not valid YAML: "
            f"{getattr(error, 'problem', None) or error!s:.200}. A prompt with punctuation may need quotes."
        ) from None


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


def from_json(text: str, reading: Reading) -> Iterator[Prompt]:
    head = [line.strip() for _, line in islice(numbered_lines(text), 2)]
    if len(head) == 2 and head[0][0] + head[0][-1] in ("{}", '""') and head[1][0] in '{"':  # JSON Lines
        for number, line in numbered_lines(text):
            entry = parse_json(line.rstrip(), reading.what, number)
            yield from _from_entry(entry, reading, f"{reading.what}, line {number}")
    else:
        yield from from_tree(parse_json(text, reading.what), reading)


def from_tree(data: Any, reading: Reading) -> Iterator[Prompt]:
    within = ""
    if isinstance(data, dict) and (key := _key_of_list(data, reading.what)) is not None:
        reading.passed_over |= dict.fromkeys(other for other in data if other != key)
        if not any(isinstance(entry, dict) for entry in data[key]):
            reading.read[key] = None
        data, within = data[key], f"{key}[]."
    elif isinstance(data, dict) and _is_by_id(data, reading.what):
        reading.remarks.append(f"The keys were taken as ids: {some([key[:40] for key in data], 3)}.")
        for key, value in data.items():
            entries = value if isinstance(value, list) else [value]
            if len(entries) > 1:
                reading.remarks[1:] = ["Where an id has several captions, each is a prompt of its own."]
            for entry in entries:
                yield from _from_entry(entry, reading, f"{reading.what}, id {key!r:.60}")
        return
    for number, entry in enumerate(data if isinstance(data, list) else [data], 1):
        yield from _from_entry(entry, reading, f"{reading.what}, entry {number}", within)


def _key_of_list(data: dict[str, Any], what: str) -> str | None:
    """One that is named for prompts, or else the one list of objects that have them, as in COCO."""
    lists = [key for key, value in data.items() if isinstance(value, list)]
    found = [key for key in lists if names_prompt(key)]
    if not found and not any(map(names_prompt, data)):
        found = [key for key in lists if data[key] and _has_prompt(data[key][0])]
        if len(found) > 1 and len(lists) == len(data):
            return None  # groups, each under its name
    if not found:
        return None
    if others := [key for key in data if key != found[0] and (key in found or plain(key) in FIELDS)]:
        remedy = "Keep one list." if others[0] in found else "Put it in each entry."
        raise InputError(f"{what}: {others[0]!r} stands beside the list {found[0]!r}. {remedy}")
    return found[0]


def _has_prompt(entry: Any) -> bool:
    return isinstance(entry, dict) and any(names_prompt(key) or plain(key) == "sentences" for key in entry)


def _is_by_id(data: dict[str, Any], what: str) -> bool:
    """Otherwise it is one entry, whose keys are or look like fields."""
    if all(map(_has_prompt, data.values())):
        return True
    words = [key for key in data if len(key) < 20 and not any(map(str.isdigit, key))]
    if any(meant(key) or plain(key) in SECOND_CHOICES for key in words):
        return False
    if len({isinstance(value, list) for value in data.values()}) > 1:
        raise InputError(
            f"{what}: cannot tell which of {some([key[:40] for key in data], 6)} holds the prompts. Name "
            "their list prompts, or give each entry a key named prompt, caption or text."
        )
    return True


def _from_entry(
    entry: Any, reading: Reading, where: str, within: str = "", around: dict[str, Any] | None = None
) -> Iterator[Prompt]:
    """`around` has the fields of an entry that lists this one among its captions."""
    values = {"prompt": entry}
    if isinstance(entry, dict):
        names = list(entry)
        positions = reading.locate(names, "key", where, within)
        values = {field: entry[names[at]] for field, at in positions.items()}
        if isinstance(captions := values["prompt"], list) and captions and around is None:
            within += f"{names[positions['prompt']]}[]."
            for caption in captions:
                yield from _from_entry(caption, reading, where, within, {"picture": where} | values)
            return
    yield reading.prompt((around or {}) | values, where)


def builtin_prompts(name: Literal["calibration", "evaluation", "tuning"]) -> list[Prompt]:
    from trtcmp._util.files import data_dir

    return read_prompts(data_dir("prompts") / f"{name}.txt")


def read_prompts(path: Path | str) -> list[Prompt]:
    """The file's prompts in order: at least one, or an InputError that names the place."""
    path = Path(path)
    text, reading = read_text(path, "Prompt file", MAX_FILE_BYTES), Reading(f"Prompt file {path}")
    prompts = list(islice(_prompts(text, path.suffix.lower(), reading), MAX_PROMPTS + 1))
    if not prompts:
        raise InputError(f"{reading.what} holds no prompts. Write one on each line.")
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"{reading.what} holds more than the limit of {MAX_PROMPTS:,} prompts. Split it.")
    if account := reading.account(prompts):
        say(account)
    return prompts


def _prompts(text: str, suffix: str, reading: Reading) -> Iterator[Prompt]:
    if not text.strip():
        return iter(())
    if suffix in (".csv", ".tsv"):
        return from_table(text, reading)
    if suffix in (".yaml", ".yml") or _LOOKS_LIKE_YAML.match(text):
        if not isinstance(data := parse_yaml(text, reading.what), str):  # which would join bare lines
            return from_tree(data or [], reading)
    elif suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return from_json(text, reading)
    elif starts_with_header(text):  # a spreadsheet's "Unicode text", or a pipe
        return from_table(text, reading)
    lines = numbered_lines(text)
    return (reading.prompt({"prompt": line}, f"{reading.what}, line {number}") for number, line in lines)
