"""This process's place among those that torchrun started. Imports no torch."""

import os
import shlex
import sys
from pathlib import Path

from trtcmp._util.errors import InputError

TIMEOUT_VARIABLE = "TRTCMP_RANK_TIMEOUT"
USUAL_TIMEOUT_S = 120.0


def world_size() -> int:
    """Return how many ranks torchrun started, or 1 without torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def timeout_s() -> float:
    """Return how long a rank may be silent, or keep another waiting in an engine's call."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(USUAL_TIMEOUT_S)
    if not text.replace(".", "", 1).isdecimal() or float(text) < 5:
        raise InputError(f"{TIMEOUT_VARIABLE} is {text!r}, but must be 5 or more seconds.")
    return float(text)


def take_own_gpu() -> None:
    """Make this rank's GPU the only one that CUDA shows. Call it before CUDA starts."""
    local_rank, visible = int(os.environ["LOCAL_RANK"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(local_rank)
    elif "," in visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(visible.split(",")[local_rank : local_rank + 1])


def under_torchrun(command: str, ranks: int) -> str:
    """Return the line that runs `command`, which starts with trtcmp or a script, on that many ranks."""
    module = "-m " if command.startswith("trtcmp ") else ""
    return f"torchrun --nproc-per-node {ranks} {module}{command}" if ranks > 1 else command


def wrong_count(what: str, ranks: int) -> str:
    """Explain that `what` needs another number of ranks, with the command that starts them."""
    started = f"torchrun started {world_size()}" if world_size() > 1 else "this is a single process"
    is_trtcmp = "trtcmp" in Path(sys.argv[0]).parts[-2:]
    command = shlex.join(["trtcmp", *sys.argv[1:]] if is_trtcmp else sys.argv)
    launcher = under_torchrun(command, ranks) if ranks > 1 else "it without torchrun."
    return f"{what} runs on {ranks} {'ranks' if ranks > 1 else 'rank'}, and {started}. Run {launcher}"
