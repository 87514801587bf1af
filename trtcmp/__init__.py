"""Build FP8 and INT8 TensorRT engines from diffusion models, and judge them.

The names in `__all__` are the public interface. Every module is private.
"""

from trtcmp._api import build, compare, generate, load, pack, tune
from trtcmp._errors import InputError, StageError, TrtcmpError
from trtcmp._models.model import Model
from trtcmp._version import __version__

__all__ = [
    "InputError",
    "Model",
    "StageError",
    "TrtcmpError",
    "__version__",
    "build",
    "compare",
    "generate",
    "load",
    "pack",
    "tune",
]
