"""The store of stages' results, and the worker that runs them."""

import errno
import os
import random
import signal
import threading
from functools import partial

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


def test_eviction_spares_the_new_entry_and_work_in_progress(tmp_path):
    stage = Stage("square", int, max_bytes=1)
    (abandoned := tmp_path / "square/.partial-killed").mkdir(parents=True)
    os.utime(abandoned, (0, 0))

    def outlast_another_process(folder):
        run(Store(tmp_path), 2, [], stage)
        (folder / "note.txt").write_text("mine")
        return 9

    entry = Store(tmp_path).run(stage, 3, outlast_another_process)
    assert list(tmp_path.glob("square/*")) == [entry.folder]
    assert (entry.folder / "note.txt").read_text() == "mine"


@pytest.mark.parametrize(("refresh", "expected"), [(False, (9, "3")), (True, (-9, "late"))])
def test_the_first_of_two_processes_keeps_its_entry_unless_the_second_refreshes(tmp_path, refresh, expected):
    def lose_the_race(folder):
        run(Store(tmp_path), 3, [])
        (folder / "note.txt").write_text("late")
        return -9

    entry = Store(tmp_path, refresh=refresh).run(SQUARE, 3, lose_the_race)
    assert (entry.result, (entry.folder / "note.txt").read_text()) == expected
    assert list(tmp_path.glob("square/*")) == [entry.folder]


def test_a_cache_that_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path))
    (tmp_path / "square").touch()
    ran = []
    with pytest.raises(InputError, match="Choose another place with TRTCMP_CACHE"):
        run(Store(), 3, ran)
    assert not ran


def test_an_entry_that_a_full_disk_refuses_is_not_returned(tmp_path, monkeypatch):
    def full(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "rename", full)
    with pytest.raises(OSError, match="No space left"):
        run(Store(tmp_path), 3, [])
    assert not list(tmp_path.glob("square/*"))


def test_a_worker_outlives_what_cannot_be_pickled_and_a_question():
    with Worker() as worker:
        pid = worker.call("Asking", os.getpid)
        with pytest.raises(StageError, match=r"Sending failed: .*pickle"):
            worker.call("Sending", print, bytes(1 << 20), threading.Lock())
        with pytest.raises(StageError, match=r"Returning failed: .*pickle"):
            worker.call("Returning", threading.Lock)
        with pytest.raises(StageError, match="Prompting failed: EOFError"):
            worker.call("Prompting", input)
        assert worker.call("Asking", os.getpid) == pid


def test_a_worker_starts_again_after_a_crash_or_an_interrupt(request):
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with Worker() as worker:
        with pytest.raises(StageError, match="ended with status 7"):
            worker.call("Exiting", os._exit, 7)
        assert worker.call("Negating", abs, -1) == 1
        with pytest.raises(KeyboardInterrupt):
            worker.call("Interrupting", exec, f"import os, time; os.kill({os.getpid()}, 2); time.sleep(60)")
        assert worker.call("Negating", abs, -2) == 2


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
