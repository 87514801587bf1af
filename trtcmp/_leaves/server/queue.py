"""The images that wait for the engines, and which of them share the next batch."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from trtcmp._config.sampling import Sample
from trtcmp._leaves.server.requests import Chosen, Settings

MAX_OVERTAKING = 4  # batches in a row that may pass the oldest image, to save swapping adapters


@dataclass(frozen=True, eq=False)
class ImageRequest:
    """One image. Cancelling `pixels` withdraws it, unless it is being made."""

    settings: Settings
    sample: Sample
    pixels: Future[np.ndarray] = field(default_factory=Future)


def batch_sizes(least: int, most: int) -> list[int]:
    """At most four, since each size takes a CUDA graph and buffers of its own."""
    return sorted({max(size, least) for size in (least, most // 4, most // 2, most)})


class RequestQueue:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._images: list[ImageRequest] = []  # the oldest first
        self._changed = threading.Condition()
        self._closed = False
        self._lora: Chosen | None = None  # of the last batch
        self._overtaking = 0

    def add(self, images: Sequence[ImageRequest]) -> None:
        with self._changed:
            self._images = [each for each in (*self._images, *images) if not each.pixels.cancelled()]
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[ImageRequest]:
        """The next image, with those that can join it now. Waits for one, and is empty once closed."""
        with self._changed:
            while True:
                self._images = [each for each in self._images if not each.pixels.cancelled()]
                if self._closed:
                    return []
                if not self._images:
                    self._changed.wait()
                    continue
                settings = self._next_settings()
                alike = [each for each in self._images if each.settings == settings]
                batch = alike[: max((size for size in self.sizes if size <= len(alike)), default=len(alike))]
                self._images = [each for each in self._images if each not in batch]
                if batch := [each for each in batch if each.pixels.set_running_or_notify_cancel()]:
                    return batch

    def _next_settings(self) -> Settings:
        oldest = self._images[0]
        unswapped = next((each for each in self._images if each.settings.lora == self._lora), oldest)
        chosen = unswapped if self._overtaking < MAX_OVERTAKING else oldest
        self._overtaking = 0 if chosen is oldest else self._overtaking + 1
        self._lora = chosen.settings.lora
        return chosen.settings
