"""Estimates the time, disk and memory that a build needs, and whether its engines fit the GPU."""

import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trtcmp._build.request import VariantConfig
from trtcmp._build.stages import CalibrationConfig, Pace
from trtcmp._bundle.manifest import ComponentInfo
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.quantization.workload import MIN_WORK_SHARE, KeptCalls, planned_calls
from trtcmp._util import hardware
from trtcmp._util.console import duration, format_bytes, say, warn
from trtcmp._util.files import cache_dir
from trtcmp._util.store import GIB

_COMPILER_PEAK = 3  # times the largest graph's 16-bit weights
_GRAPH_S, _GRAPH_S_PER_GIB = (
    5,
    45,
)  # to export, check and compile one graph, as benchmarks/full_size_build.py finds
_FITTING_SHARE = 0.8  # of a GPU's memory. The rest is for its context and the engines' scratch.


def announce_needs(
    recorded: Mapping[str, ComponentInfo],
    variants: Sequence[VariantConfig],
    pace: Pace,
    config: CalibrationConfig,
    out: Path,
) -> None:
    """Say how much time, disk and memory the build needs, and warn if this machine has less."""
    weight_bytes = {name: 2 * info.parameters for name, info in recorded.items()}
    denoiser_bytes = sum(weight_bytes[name] for name, info in recorded.items() if info.role == "denoiser")
    # A graph and a plan each: 16-bit for the reference, and a little over half that for a variant.
    disk_bytes = 2 * (sum(weight_bytes.values()) + 0.55 * len(variants) * denoiser_bytes)
    memory_bytes = _COMPILER_PEAK * max(weight_bytes.values())
    batches = math.ceil(config.calibration.size / config.sampling.batch_size)
    held_out = (batches + 2) // 4  # one batch in four, starting with the second
    kept = KeptCalls((batches - held_out) * pace.calls_per_batch, held_out * pace.calls_per_batch)
    layers = [
        layer for info in recorded.values() if info.role == "denoiser" for layer in info.layers.values()
    ]
    linear_macs = sum(layer.macs for layer in layers if layer.kind == "linear")
    linear = linear_macs >= MIN_WORK_SHARE * sum(layer.macs for layer in layers)
    calls = sum(kept) + sum(planned_calls(v.recipe, v.precision, kept, linear=linear) for v in variants)
    graphs_gib = (sum(weight_bytes.values()) + len(variants) * denoiser_bytes) / GIB
    seconds = calls * pace.call_s + (len(recorded) + len(variants)) * _GRAPH_S + graphs_gib * _GRAPH_S_PER_GIB
    say(
        f"This build needs roughly {duration(seconds)}, and about {format_bytes(disk_bytes)} of disk and "
        f"{format_bytes(memory_bytes)} of memory"
    )
    cache, cache_bytes = cache_dir(), min(config.calibration.budget_bytes, denoiser_bytes)
    for resource, needed, available in (
        (f"free disk in {out}", disk_bytes, shutil.disk_usage(out).free),
        (f"free disk in {cache}", cache_bytes, shutil.disk_usage(cache).free),
        ("memory", memory_bytes, hardware.host_memory_bytes()),
    ):
        if needed > available:
            warn(
                f"It may not fit: it needs about {format_bytes(needed)} of {resource}, "
                f"and there is {format_bytes(available)}."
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

    needed_bytes = sum(file.stat().st_size for file in weights) + working_bytes(served)
    if needed_bytes > _FITTING_SHARE * gpu.memory_bytes:
        return toolchain
    say(
        f"{variant} fits the {gpu.name}, so it is compiled without --weight-streaming and keeps its CUDA "
        "graph. For a smaller GPU, give that flag to `trtcmp compile`."
    )
    return toolchain.with_(weight_streaming=False)
