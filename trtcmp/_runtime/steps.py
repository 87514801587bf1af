"""Where a pipeline's denoising loop begins and ends. Diffusers puts each one in a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.protocol import Pipeline


@dataclass
class _Bar:
    bar: Any
    begin: Callable[[int], None]
    end: Callable[[], None]
    finished: Callable[[], bool]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.bar, name)

    def __enter__(self) -> "_Bar":
        self.bar.__enter__()
        self.begin(getattr(self.bar, "total", None) or 0)
        return self

    def __exit__(self, *error: Any) -> None:
        self.bar.__exit__(*error)
        if error[0] is None:
            self.end()

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.bar)
        self.begin(getattr(self.bar, "total", None) or 0)
        return self._until_finished(items)

    def _until_finished(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            if self.finished():
                self.close()
                return
        self.end()

    def close(self) -> None:
        self.bar.close()
        self.end()


def around_loops(
    pipeline: Pipeline,
    begin: Callable[[int], None],
    end: Callable[[], None],
    finished: Callable[[], bool] = lambda: False,
) -> AbstractContextManager[None]:
    """Call `begin(steps)` and `end()` for each loop. An iteration over the bar stops once `finished()`."""
    if not hasattr(pipeline, "progress_bar"):
        return nullcontext()
    return wrapped(pipeline, "progress_bar", lambda own, *a, **k: _Bar(own(*a, **k), begin, end, finished))
