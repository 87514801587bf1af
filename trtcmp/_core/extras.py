"""Advice on installing an optional dependency, which works however trtcmp itself was installed."""

import shlex
import sys
from importlib import metadata

from packaging.requirements import Requirement


def install_command(extra: str) -> str:
    """It names the extra's own packages. trtcmp is not on PyPI, and its user may have no checkout."""
    requirements = map(Requirement, metadata.requires("trtcmp") or ())
    packages = [
        f"{requirement.name}{requirement.specifier}"
        for requirement in requirements
        if requirement.marker and requirement.marker.evaluate({"extra": extra})
    ]
    return f"`{shlex.join([sys.executable, '-m', 'pip', 'install', *packages])}`"
