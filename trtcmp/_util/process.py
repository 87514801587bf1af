"""Settings for a process that trtcmp has to itself: the command line's, and a worker's."""

import atexit
import gc
import math
import os

from trtcmp._util.cgroup import limit_numbers

_OPENMP_SPINS, _OPENBLAS_SPINS_LOG2 = "1000", "12"  # a few microseconds each
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's own 700 has it search torch's modules again and again


def tune_process() -> None:
    """Make the libraries start and end sooner, and share the CPU. Call it before importing torch or NumPy.

    By default they start a thread for each core, whatever a container's quota is, and an idle thread spins
    for milliseconds on a core that the others are waiting for.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", _OPENMP_SPINS)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _OPENBLAS_SPINS_LOG2)
    match limit_numbers("cpu.max"):
        case [quota, period] if (cores := math.ceil(quota / period)) < (os.cpu_count() or 1):
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or the interpreter spends a second on searching what it is about to drop
