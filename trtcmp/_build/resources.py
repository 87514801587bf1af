"""Disk and memory: what a build will need, and what old ones have left in the cache."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from trtcmp._build.stages import CalibrationConfig
from trtcmp._bundle.manifest import ComponentInfo
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._util import hardware
from trtcmp._util.console import say, warn
from trtcmp._util.files import cache_dir

_GIB = 2**30
_COMPILER_PEAK = 3  # times the largest graph's 16-bit weights
_FITTING_SHARE = 0.8  # of a GPU's memory. The rest is for its context and the engines' scratch.


def warn_if_short(
    recorded: Mapping[str, ComponentInfo], variants: int, job: CalibrationConfig, out: Path
) -> None:
    weights = {name: 2 * part.parameters for name, part in recorded.items()}
    denoisers = sum(weights[name] for name, part in recorded.items() if part.role == "denoiser")
    # A graph and a plan each: 16-bit for the reference, and a little over half that for a variant.
    disk = 2 * (sum(weights.values()) + 0.55 * variants * denoisers)
    memory = _COMPILER_PEAK * max(weights.values())
    say(f"This build needs about {disk / _GIB:.1f} GiB of disk and {memory / _GIB:.1f} GiB of memory")
    cache, kept = cache_dir(), min(job.calibration.budget_bytes, denoisers)
    for what, needed, there in (
        (f"free disk in {out}", disk, shutil.disk_usage(out).free),
        (f"free disk in {cache}", kept, shutil.disk_usage(cache).free),
        ("memory", memory, _memory_bytes()),
    ):
        if needed > there:
            warn(
                f"It may not fit: it needs about {needed / _GIB:.1f} GiB of {what}, "
                f"and there is {there / _GIB:.1f}."
            )


def streaming_only_if_needed(
    toolchain: Toolchain, variant: str, weights: Iterable[Path], served: Mapping[str, tuple[int, int]]
) -> Toolchain:
    """Leave --weight-streaming out for a variant that fits the GPU which it is being built on and for.

    A TensorRT-RTX plan that can stream cannot be compiled to take all its memory from the caller, and a CUDA
    graph may need that.
    """
    gpu = hardware.find_gpu() if toolchain.weight_streaming and toolchain.compiler == hardware.RTX else None
    if gpu is None or gpu.target != toolchain.target or gpu.memory_bytes is None:
        return toolchain
    from trtcmp._core.device.memory import working_bytes

    if (
        sum(file.stat().st_size for file in weights) + working_bytes(served)
        > _FITTING_SHARE * gpu.memory_bytes
    ):
        return toolchain
    say(
        f"{variant} fits the {gpu.name}, so it is compiled without --weight-streaming and keeps its CUDA "
        "graph. For a smaller GPU, give that flag to `trtcmp compile`."
    )
    return toolchain.with_(weight_streaming=False)


def _memory_bytes() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's share
    text = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().total, int(text)) if text.isdigit() else psutil.virtual_memory().total
