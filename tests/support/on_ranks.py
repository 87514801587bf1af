"""Calls of trtcmp's functions under one torchrun, as a user's script makes them, with faults to plant."""

import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import trtcmp
from harness import torchrun


def calls(ranks, folder, wanted, **environment):
    """By label, each rank's result as JSON, or its error as text. `wanted` has (function, arguments).

    In an argument, {rank} stands for the rank. `plant` names one of the patches below.
    """
    finished = started(ranks, folder, wanted, **environment)
    assert finished.returncode == 0, finished.stderr
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {label: [results[label] for results in results] for label in wanted}


def started(ranks, folder, wanted, **environment):
    (folder / "calls.json").write_text(json.dumps(wanted, default=str))
    return torchrun.run(ranks, "-m", __name__, folder, **environment)


def swapped_blocks():
    from trtcmp._leaves.ranks.process_group import Subgroup

    real = Subgroup.collective

    def collective(team, operation, sent):
        result = real(team, operation, sent)
        return result.roll(1, 0) if operation == "all_to_all" else result

    return mock.patch.object(Subgroup, "collective", collective)


def wrong_shard():
    """Every rank opens the first one's graph."""
    from trtcmp._bundle.manifest import Component

    return mock.patch.object(Component, "on_rank", lambda component, rank: component)


def counted_tiles(path):
    """Writes a character for each tile that this rank decodes."""
    from trtcmp._leaves.ranks import engine

    real = engine.decode_tile

    def decode_tile(*arguments):
        with Path(path).open("a") as file:
            file.write(".")
        return real(*arguments)

    return mock.patch.object(engine, "decode_tile", decode_tile)


def guardrail():
    from miniatures.video_transformers import stand_in_guardrail

    return stand_in_guardrail()


def in_call(rank, number, fault):
    """In that call of an engine on that rank."""
    from trtcmp._leaves.ranks.engine import _Member

    real, calls = _Member.run, []

    def run(member, inputs):
        calls.append(None)
        if os.environ["RANK"] == str(rank) and len(calls) == number:
            print(f"planted at {time.time()}", file=sys.stderr, flush=True)
            FAULTS[fault]()
        return real(member, inputs)

    return mock.patch.object(_Member, "run", run)


FAULTS = {
    "die": lambda: signal.raise_signal(signal.SIGKILL),
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),
    "hang": lambda: time.sleep(3600),
    "raise": lambda: 1 / 0,
}

if __name__ == "__main__":
    folder, this_rank, results = Path(sys.argv[1]), os.environ["RANK"], {}
    text = (folder / "calls.json").read_text().replace("{rank}", this_rank)
    for label, (function, arguments) in json.loads(text).items():
        plant, *details = arguments.pop("plant", [None])
        with globals()[plant](*details) if plant else nullcontext():
            try:
                results[label] = getattr(trtcmp, function)(**arguments).model_dump(mode="json")
            except trtcmp.InputError as error:
                results[label] = str(error)
    (folder / f"rank{this_rank}.json").write_text(json.dumps(results))
