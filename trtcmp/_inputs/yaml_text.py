"""YAML for files of prose: `no` and `1984` stay text, and what YAML would drop or join is not lost unseen."""

import re
from typing import Any

import yaml

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError

_HASHTAG = re.compile(r" +(#[^\s#].{0,30})")
_INDENTED_ITEM = re.compile(r"\n +- ")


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
