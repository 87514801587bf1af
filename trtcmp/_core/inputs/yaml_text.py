"""Parsing a YAML file of prompts, in which every scalar is text."""

import re
from typing import Any

import yaml

from trtcmp._util.errors import InputError

# The parser is slow, and takes about a kilobyte for each value.
MAX_CHARACTERS = 16 * 2**20
MAX_VALUES = 250_000

# Two slips by which YAML silently changes a prompt that is not in quotes.
_HASHTAG = re.compile(r" +(#[^\s#].{0,30})")
_INDENTED_ITEM = re.compile(r"\n +- ")


def parse_yaml(text: str, source: str) -> object:
    """Parse YAML so that every scalar is text or None, and refuse duplicate keys. `source` starts an error.

    YAML would otherwise turn prompts such as "no", "1984" and "12:30" into booleans and numbers.
    """
    if len(text) > MAX_CHARACTERS:
        raise _too_large(source, f"{MAX_CHARACTERS:,} characters")
    try:
        return _Loader(text, source).get_single_data()
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{source}{f', line {mark.line + 1},' if mark else ''} is not valid YAML: "
            f"{getattr(error, 'problem', None) or error!s:.200}. A prompt with punctuation may need quotes."
        ) from None


def _too_large(source: str, limit: str) -> InputError:
    return InputError(f"{source} holds more than YAML's limit of {limit}. Split it, or use JSON Lines.")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._text, self._source = text, source
        self._values = 0  # so far. An alias counts as all that it stands for.
        self._values_by_anchor: dict[str, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
        anchor, before = self.peek_event().anchor, self._values
        is_alias = self.check_event(yaml.AliasEvent)
        self._values += self._values_by_anchor.get(anchor, 1) if is_alias else 1
        if self._values > MAX_VALUES:
            raise _too_large(self._source, f"{MAX_VALUES:,} keys and values")
        node = super().compose_node(parent, index)
        if anchor and not is_alias:
            self._values_by_anchor[anchor] = self._values - before
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp", "value"):
            node.tag = self.DEFAULT_SCALAR_TAG
        if node.style is None and node.end_mark and node.start_mark:  # it is not in quotes
            where, end = f"{self._source}, line {node.end_mark.line + 1}", node.end_mark.index
            if comment := _HASHTAG.match(self._text, end):
                raise InputError(
                    f"{where}: YAML would drop {comment[1]!r} as a comment. Put the prompt in quotes, or if "
                    "it is a comment, put a space after the '#'."
                )
            if _INDENTED_ITEM.search(self._text, node.start_mark.index, end):
                raise InputError(
                    f"{where}: an indented '- ' would continue the text above it. Line it up with the other "
                    "entries, or put the prompt in quotes."
                )
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"{key.value!r:.60} is given twice" if key.id == "scalar" else "a key is not text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = key.tag if key.value == "<<" else self.DEFAULT_SCALAR_TAG  # "<<" merges mappings
        return node
