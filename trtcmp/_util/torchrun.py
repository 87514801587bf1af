"""This process's place among those that torchrun started. Imports no torch."""

import os
import shlex
import sys
from pathlib import Path

from trtcmp._util.errors import InputError

TIMEOUT_VARIABLE = "TRTCMP_RANK_TIMEOUT"
USUAL_TIMEOUT_S = 120.0


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def timeout_s() -> float:
    """How long a rank may be silent, or keep another waiting in an engine's call."""
    given = os.environ.get(TIMEOUT_VARIABLE) or str(USUAL_TIMEOUT_S)
    if not given.replace(".", "", 1).isdecimal() or float(given) < 5:
        raise InputError(f"{TIMEOUT_VARIABLE} is {given!r}, but must be 5 or more seconds.")
    return float(given)


def take_own_gpu() -> None:
    """Make this rank's GPU the only one that CUDA shows. It must not have started yet."""
    place, visible = int(os.environ["LOCAL_RANK"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(place)
    elif "," in visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(visible.split(",")[place : place + 1])


def under_torchrun(command: str, ranks: int) -> str:
    """`command` starts with trtcmp, or with a script."""
    module = "-m " * command.startswith("trtcmp ")
    return f"torchrun --nproc-per-node {ranks} {module}{command}" if ranks > 1 else command


def wrong_count(what: str, ranks: int) -> str:
    """Why `what`, which needs that many ranks, cannot run."""
    started = f"torchrun started {world_size()}" if world_size() > 1 else "this is a single process"
    ours = "trtcmp" in Path(sys.argv[0]).parts[-2:]
    command = shlex.join(["trtcmp", *sys.argv[1:]] if ours else sys.argv)
    launcher = under_torchrun(command, ranks) if ranks > 1 else "it without torchrun."
    return f"{what} runs on {ranks} rank{'s' * (ranks > 1)}, and {started}. Run {launcher}"
