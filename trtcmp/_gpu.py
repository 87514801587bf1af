"""What GPU and compilers this machine has, found without importing torch or TensorRT."""

import os
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import pynvml

CLASSIC = "tensorrt"
RTX = "tensorrt_rtx"  # both are also the names of the compilers' Python modules
RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)  # all that TensorRT-RTX compiles for


@dataclass(frozen=True)
class Gpu:
    name: str
    target: str  # "sm89"
    memory_bytes: int
    driver: str


def nvml_handle() -> Any | None:
    """NVML's handle of the first visible GPU. NVML itself ignores CUDA_VISIBLE_DEVICES."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not first or first.startswith("-"):
        return None
    try:
        pynvml.nvmlInit()
        if first.isdigit():
            return pynvml.nvmlDeviceGetHandleByIndex(int(first))
        return pynvml.nvmlDeviceGetHandleByUUID(first)
    except pynvml.NVMLError:
        return None


def find_gpu() -> Gpu | None:
    if (handle := nvml_handle()) is None:
        return None
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(
        pynvml.nvmlDeviceGetName(handle), f"sm{major}{minor}", memory, pynvml.nvmlSystemGetDriverVersion()
    )


def installed_compilers() -> dict[str, str]:
    """The version of each compiler that is installed."""
    found = {}
    for module in (CLASSIC, RTX):
        if find_spec(module) is None:
            continue
        for distribution in (module, f"{module}_cu13", f"{module}_cu12"):
            try:
                found[module] = metadata.version(distribution)
                break
            except metadata.PackageNotFoundError:
                continue
    return found
