"""Ending every rank when one dies, fails or hangs, and saying which.

A rank that waits in a collective cannot be interrupted, so a thread watches, and ends the process. Ranks
tell each other that they are alive, and how long they have waited, through torchrun's store.
"""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from trtcmp._core import launch
from trtcmp._core.errors import StageError

_BEAT_S = 0.5
_ROLL_CALL_S = 4.0  # of silence, once a signal or a broken connection has shown that something is wrong
_VERDICT = "verdict"
_KEPT = "Finished samples are kept, and the same `trtcmp compare` continues from them."


def _deferred(number: int, frame: Any) -> None:
    """torchrun sends SIGTERM when a rank dies. The watching thread first finds out which."""


class Watch:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size, self._limit_s = store, rank, size, launch.timeout_s()
        self._waiting_since: float | None = None
        self._alarm: tuple[float, str | None] | None = None  # when, and the cause if no rank proves lost
        self._signals, self._signalled = socket.socketpair()
        store.set_timeout(timedelta(seconds=self._limit_s))

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._signals)
            if threading.current_thread() is threading.main_thread():
                self._signalled.setblocking(False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._signalled.fileno()))
                for number in (signal.SIGTERM, signal.SIGINT) if self._rank else (signal.SIGTERM,):
                    stack.callback(signal.signal, number, signal.signal(number, _deferred))
            thread = threading.Thread(target=self._watch, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.enter_context(self._signalled)  # closing it ends the thread
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For another rank, within an engine's call."""
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """The other ranks count on this block's messages, so a failure in it ends them all."""
        try:
            yield
        except BaseException as error:
            self._alarm = time.monotonic(), f"Rank {self._rank} failed: {str(error) or type(error).__name__}"
            time.sleep(2 * _ROLL_CALL_S + self._limit_s)  # the thread ends the process long before
            raise

    def _watch(self) -> None:
        try:
            verdict = self._verdict()
        except RuntimeError as error:
            self._end(
                f"Rank {self._rank} lost torchrun's store, which is on rank 0's machine: {error}", self._rank
            )
        if verdict:
            speaker, _, message = verdict.partition(" ")
            self._end(message, int(speaker))

    def _verdict(self) -> str | None:
        """The first that any rank reaches, after the rank that is to print it. None at a normal end."""
        keys = [f"beat/{rank}" for rank in range(self._size)]
        for key in keys:
            self._store.compare_set(key, "", "0 0")
        # Some may still be importing.
        first = time.monotonic() + max(launch.USUAL_TIMEOUT_S - self._limit_s, 0)
        heard, last = [first] * self._size, [b"0 0"] * self._size
        while not self._store.check([_VERDICT]):
            now, since = time.monotonic(), self._waiting_since
            self._store.set(keys[self._rank], f"{now} {max(now - since, 0) if since else 0}")
            beats = self._store.multi_get(keys)
            heard = [now if new != old else at for new, old, at in zip(beats, last, heard, strict=True)]
            last = beats
            if found := self._fault(now, heard, [float(beat.split()[1]) for beat in beats]):
                self._store.compare_set(_VERDICT, "", found)
            elif select.select([self._signals], [], [], _BEAT_S)[0]:
                if not (numbers := self._signals.recv(64)):
                    return None
                if signal.SIGTERM in numbers and not self._alarm:  # `serve` finishes its work first
                    ends = self._rank == 0 and signal.getsignal(signal.SIGTERM) is _deferred
                    self._alarm = time.monotonic(), "Stopped by SIGTERM." if ends else None
        return self._store.get(_VERDICT).decode()

    def _fault(self, now: float, heard: list[float], waited_s: list[float]) -> str | None:
        ranks, alarm = range(self._size), self._alarm
        limit = f"{self._limit_s:g} s ({launch.TIMEOUT_VARIABLE})"
        called = alarm and now - alarm[0] > _ROLL_CALL_S + 2 * _BEAT_S
        if called and (lost := [r for r in ranks if now - heard[r] > _ROLL_CALL_S or heard[r] > now]):
            return _blame(lost, "died")
        if lost := [rank for rank in ranks if now - heard[rank] > self._limit_s]:
            return _blame(lost, f"gave no sign of life for {limit}")
        if alarm and called and alarm[1]:
            return f"0 {alarm[1]}"
        if max(waited_s) > self._limit_s + 2 * _BEAT_S and not alarm:
            if late := [rank for rank in ranks if not waited_s[rank]]:
                return f"0 {_named(late)} hung, and kept the others waiting for {limit}. {_KEPT}"
            return f"0 {_named(list(ranks))} spent {limit} in one call, all waiting. {_KEPT}"
        return None

    def _end(self, message: str, speaker: int) -> NoReturn:
        if speaker == self._rank:
            with suppress(OSError):
                print(f"error: {message}", file=sys.stderr, flush=True)
        time.sleep(2 * _BEAT_S)  # so that the others read the verdict
        os._exit(StageError.exit_status)


def _named(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _blame(lost: list[int], what: str) -> str:
    speaker = min({*range(len(lost) + 1)} - {*lost})
    return f"{speaker} {_named(lost)} {what}, so every rank stops. {_KEPT}"
