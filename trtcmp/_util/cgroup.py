"""The limits that a container puts on this process."""

from pathlib import Path

FOLDER = Path("/sys/fs/cgroup")


def limit_numbers(name: str) -> list[int]:
    """Read the numbers in a limit, such as memory.max. One that is not set has the word max instead."""
    file = FOLDER / name
    return [int(word) for word in file.read_text().split() if word.isdigit()] if file.exists() else []
