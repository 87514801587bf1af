"""Doing slow work on the host, such as encoding a PNG, while the GPU goes on with the next batch."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def in_background() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Yield a function that starts a job on another thread, once the one before has finished.

    So at most two batches are in memory. A job's error is raised by the next start, or at the block's end.
    """
    running: list[Future[object]] = []

    def finish() -> None:
        if running:
            running.pop().result()

    def start(job: Callable[[], object]) -> None:
        finish()
        running.append(thread.submit(job))

    with ThreadPoolExecutor(1) as thread:
        yield start
        finish()
