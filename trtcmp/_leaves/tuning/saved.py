"""Finished measurements, so that a search resumes and later searches share them."""

import json
from contextlib import suppress
from typing import Any

from trtcmp._util.files import cache_dir, write_text


def recall(key: str) -> Any:
    """None if it was never measured, or if its file is damaged."""
    with suppress(OSError, ValueError):
        return json.loads((cache_dir("tune") / f"{key}.json").read_text())
    return None


def remember(key: str, value: Any) -> None:
    write_text(cache_dir("tune") / f"{key}.json", json.dumps(value))
