"""The store of stages' results, and the worker that runs them."""

import os
import random

import pytest

from trtcmp import InputError, StageError
from trtcmp._util.store import Stage, Store
from trtcmp._util.worker import Worker, in_worker

SQUARE = Stage("square", int)


def run(store, number, ran, stage=SQUARE):
    def square(folder):
        ran.append(number)
        (folder / "note.txt").write_text(str(number))
        return number * number

    return store.run(stage, number, square)


def test_a_stage_runs_once_for_each_input_and_revision(tmp_path):
    ran = []
    assert [run(Store(tmp_path), number, ran).result for number in (3, 4, 3)] == [9, 16, 9]
    run(Store(tmp_path), 3, ran, Stage("square", int, revision=2))
    assert ran == [3, 4, 3]


def test_a_refreshed_store_finds_only_its_own_entries(tmp_path):
    ran, refreshed = [], Store(tmp_path, refresh=True)
    for store in (Store(tmp_path), refreshed, refreshed):
        run(store, 3, ran)
    assert ran == [3, 3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "note.txt").write_text("4"),
        lambda folder: (folder / "note.txt").unlink(),
        lambda folder: (folder / "receipt.json").write_text("["),
        lambda folder: (path := folder / "receipt.json").write_text(path.read_text().replace("[9,", "[8,")),
    ],
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    ran = []
    damage(run(Store(tmp_path), 3, ran).folder)
    entry = run(Store(tmp_path), 3, ran)
    assert (ran, entry.result, (entry.folder / "note.txt").read_text()) == ([3, 3], 9, "3")


def test_a_stage_that_fails_leaves_nothing(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise InputError("no")

    with pytest.raises(InputError):
        Store(tmp_path).run(SQUARE, 3, fail)
    assert not list(tmp_path.glob("square/*"))


def test_eviction_spares_entries_that_may_be_in_use(tmp_path):
    stage = Stage("square", int, max_bytes=1, in_use_s=3600)
    old, recent = (run(Store(tmp_path), number, [], stage).folder for number in (1, 2))
    os.utime(old, (0, 0))
    newest = run(Store(tmp_path), 3, [], stage).folder
    assert set(tmp_path.glob("square/*")) == {recent, newest}


@pytest.mark.parametrize("in_process", [False, True])
def test_a_worker_holds_an_object_until_it_is_closed(in_process):
    expected, generator = random.Random(7), in_worker(random.Random, 7)
    first, second = expected.random(), expected.random()
    with Worker(in_process=in_process) as worker:
        assert (worker.call("Asking", os.getpid) == os.getpid()) == in_process
        assert [worker.call("Drawing", generator.random) for _ in range(2)] == [first, second]
        with pytest.raises(StageError, match="Drawing failed: IndexError"):
            worker.call("Drawing", generator.choice, [])
        worker.close()
        assert worker.call("Drawing", generator.random) == first
