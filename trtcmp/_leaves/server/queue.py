"""The images or videos that wait for the engines, and which of them share the next batch."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from trtcmp._config.sampling import Sample
from trtcmp._leaves.server.loras import LoraFile, LoraMix
from trtcmp._leaves.server.refusals import Notice
from trtcmp._leaves.server.requests import Settings

MAX_OVERTAKING = 4  # batches in a row that may pass the oldest image, to save swapping adapters


@dataclass(eq=False)
class SampleRequest:
    """One image or video to make. Cancelling `pixels` withdraws it, unless its batch has started."""

    settings: Settings
    sample: Sample
    pixels: Future[np.ndarray] = field(default_factory=Future)
    notices: list[Notice] = field(default_factory=list)  # complete once `pixels` is
    queued_at: float = field(default_factory=time.monotonic)
    # These two are for a video, which takes long enough for its client to watch it, or to give up.
    progress: float = 0  # the share of its steps that are done
    abandoned: bool = False  # if all in a batch are, it stops after the current step


@dataclass(frozen=True, eq=False)
class LoraCheck:
    """The question whether an adapter can be served, which only the engines' thread can answer."""

    file: LoraFile
    passed: Future[bool]


def batch_sizes(least: int, most: int) -> list[int]:
    """Choose at most four batch sizes, since each one takes a CUDA graph and buffers of its own."""
    return sorted({max(size, least) for size in (least, most // 4, most // 2, most)})


class RequestQueue:
    """Passes images from the HTTP thread to the engines' thread, in batches of the allowed `sizes`."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._images: list[SampleRequest] = []  # the oldest first
        self._checks: list[LoraCheck] = []
        self._checked_last = (
            False  # checks and batches take turns, so that neither waits for all of the other
        )
        self._changed = threading.Condition()
        self._closed = False
        self._last_loras: LoraMix = ()
        self._overtaking = 0  # batches in a row that have passed the oldest image

    def add(self, images: Sequence[SampleRequest]) -> None:
        with self._changed:
            self._images = [image for image in (*self._images, *images) if not image.pixels.cancelled()]
            self._changed.notify()

    def add_check(self, check: LoraCheck) -> None:
        with self._changed:
            self._checks.append(check)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[SampleRequest] | LoraCheck:
        """Wait for a check, or for an image and those that can share its batch. Return [] once closed."""
        with self._changed:
            while not self._closed:
                self._images = [image for image in self._images if not image.pixels.cancelled()]
                self._checked_last = bool(self._checks) and not (self._images and self._checked_last)
                if self._checked_last:
                    return self._checks.pop(0)
                if not self._images:
                    self._changed.wait()
                elif batch := self._start_batch():
                    return batch
            return []

    def _start_batch(self) -> list[SampleRequest]:
        """Take the next batch off the queue. It is empty if all of its images were cancelled just now."""
        oldest = self._images[0]
        without_swap = (image for image in self._images if image.settings.loras == self._last_loras)
        first = next(without_swap, oldest) if self._overtaking < MAX_OVERTAKING else oldest
        self._overtaking = 0 if first is oldest else self._overtaking + 1
        self._last_loras = first.settings.loras
        alike = [image for image in self._images if image.settings == first.settings]
        batch = alike[: max((size for size in self.sizes if size <= len(alike)), default=len(alike))]
        self._images = [image for image in self._images if image not in batch]
        return [image for image in batch if image.pixels.set_running_or_notify_cancel()]
