"""Estimates the disk and memory that a build needs, and whether its engines fit the GPU. Imports no torch."""

import math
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
from trtcmp._util.store import GIB

_COMPILER_PEAK = 3  # times the largest graph's 16-bit weights
_FITTING_SHARE = 0.8  # of a GPU's memory. The rest is for its context and the engines' scratch.


def warn_if_short(
    recorded: Mapping[str, ComponentInfo], variant_count: int, config: CalibrationConfig, out: Path
) -> None:
    """Say how much disk and memory the build needs, and warn if this machine has less."""
    weight_bytes = {name: 2 * info.parameters for name, info in recorded.items()}
    denoiser_bytes = sum(weight_bytes[name] for name, info in recorded.items() if info.role == "denoiser")
    # A graph and a plan each: 16-bit for the reference, and a little over half that for a variant.
    disk_bytes = 2 * (sum(weight_bytes.values()) + 0.55 * variant_count * denoiser_bytes)
    memory_bytes = _COMPILER_PEAK * max(weight_bytes.values())
    say(f"This build needs about {_size(disk_bytes)} of disk and {_size(memory_bytes)} of memory")
    cache, cache_bytes = cache_dir(), min(config.calibration.budget_bytes, denoiser_bytes)
    for resource, needed, available in (
        (f"free disk in {out}", disk_bytes, shutil.disk_usage(out).free),
        (f"free disk in {cache}", cache_bytes, shutil.disk_usage(cache).free),
        ("memory", memory_bytes, _memory_bytes()),
    ):
        if needed > available:
            warn(
                f"It may not fit: it needs about {_size(needed)} of {resource}, "
                f"and there is {_size(available)}."
            )


def _size(size_bytes: float) -> str:
    """Format a size in GiB, or in whole MiB if it is less than one GiB."""
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{math.ceil(size_bytes / 2**20)} MiB"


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

    needed_bytes = sum(file.stat().st_size for file in weights) + working_bytes(served)
    if needed_bytes > _FITTING_SHARE * gpu.memory_bytes:
        return toolchain
    say(
        f"{variant} fits the {gpu.name}, so it is compiled without --weight-streaming and keeps its CUDA "
        "graph. For a smaller GPU, give that flag to `trtcmp compile`."
    )
    return toolchain.with_(weight_streaming=False)


def _memory_bytes() -> int:
    """Return this machine's memory, or the container's limit if that is less."""
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's share
    text = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().total, int(text)) if text.isdigit() else psutil.virtual_memory().total
