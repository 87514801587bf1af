"""The images that wait for the engines, and which of them share the next batch."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from trtcmp._inputs.sampling import Sample
from trtcmp._serve.fields import Settings


@dataclass(frozen=True, eq=False)
class Wanted:
    """One image. Cancelling `pixels` withdraws it, unless it is being made."""

    settings: Settings
    sample: Sample
    pixels: Future[np.ndarray] = field(default_factory=Future)


def batch_sizes(least: int, most: int) -> list[int]:
    """At most four, since each size takes a captured loop and a runner keeps four of those."""
    return sorted({max(size, least) for size in (least, most // 4, most // 2, most)})


class Waiting:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._images: list[Wanted] = []  # the oldest first
        self._changed = threading.Condition()
        self._closed = False

    def add(self, images: Sequence[Wanted]) -> None:
        with self._changed:
            self._images = [each for each in (*self._images, *images) if not each.pixels.cancelled()]
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[Wanted]:
        """The oldest image, with those that can join it now. Waits for one, and is empty once closed."""
        with self._changed:
            while True:
                self._images = [each for each in self._images if not each.pixels.cancelled()]
                if self._closed:
                    return []
                if not self._images:
                    self._changed.wait()
                    continue
                alike = [each for each in self._images if each.settings == self._images[0].settings]
                batch = alike[: max((size for size in self.sizes if size <= len(alike)), default=len(alike))]
                self._images = [each for each in self._images if each not in batch]
                if batch := [each for each in batch if each.pixels.set_running_or_notify_cancel()]:
                    return batch
