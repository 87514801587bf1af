"""Prompts in JSON, JSON Lines and YAML."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from trtcmp._core.errors import InputError, some
from trtcmp._inputs.prompt_fields import FIELDS, SECOND_CHOICES, Prompt, Reading, meant, names_prompt, plain
from trtcmp._inputs.text import numbered_lines, parse_json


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
