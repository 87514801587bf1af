"""Build FP8 and INT8 TensorRT engines from diffusion models, and judge them.

The names in `__all__` are the public interface. Every module is private.
"""

from typing import TYPE_CHECKING

from trtcmp._core.pipelines.model import Model
from trtcmp._util.errors import InputError, StageError, TrtcmpError
from trtcmp._util.version import __version__

__all__ = [
    "InputError",
    "Model",
    "StageError",
    "TrtcmpError",
    "__version__",
    "build",
    "compare",
    "generate",
    "inspect",
    "load",
    "pack",
    "score",
    "tune",
    "verify",
]

if TYPE_CHECKING:
    from trtcmp._signatures import build, compare, generate, inspect, load, pack, score, tune, verify
else:

    def __getattr__(name: str) -> object:
        """The functions need pydantic, so they are imported on first use, and `trtcmp --help` is instant."""
        if name not in __all__:
            raise AttributeError(f"module 'trtcmp' has no attribute {name!r}")
        from trtcmp import _api

        return getattr(_api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
