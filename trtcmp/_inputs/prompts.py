"""Prompt files: text, CSV, TSV, JSON, JSON Lines and YAML."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from trtcmp._core.console import say
from trtcmp._core.errors import InputError
from trtcmp._inputs.prompt_fields import Prompt, Reading
from trtcmp._inputs.prompt_tables import from_table, starts_with_header
from trtcmp._inputs.prompt_trees import from_json, from_tree
from trtcmp._inputs.text import numbered_lines, read_text
from trtcmp._inputs.yaml_text import parse_yaml

# COCO's largest file of captions is within both.
MAX_FILE_BYTES = 128 * 2**20
MAX_PROMPTS = 1_000_000

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*["{\]]|\{\s*")')
_LOOKS_LIKE_YAML = re.compile(r"\s*+(---\s++)?prompts:\s++- ")


def builtin_prompts(name: Literal["calibration", "evaluation", "tuning"]) -> list[Prompt]:
    from trtcmp._core.files import data_dir  # which imports pydantic's core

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
