"""Measuring something over a pipeline's denoising loop."""

from collections.abc import Callable
from dataclasses import dataclass

from trtcmp._runtime.steps import Hook


@dataclass
class AroundLoops(Hook):
    """Calls `begin(steps)` and `end()` for each loop."""

    begin: Callable[[int], object]
    end: Callable[[], object]
    capturable = True

    def loop_started(self, steps: int) -> None:
        self.begin(steps)

    def loop_ended(self) -> None:
        self.end()
