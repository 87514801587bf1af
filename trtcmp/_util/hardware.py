"""What GPU, compilers and memory this machine has, found without importing torch or TensorRT."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from typing import Final
from uuid import UUID

import psutil
import pynvml

from trtcmp._util.cgroup import limit_numbers

CLASSIC: Final = "tensorrt"
RTX: Final = "tensorrt_rtx"  # both are also the names of the compilers' Python modules
RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)  # all that TensorRT-RTX compiles for

_CUDA_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


@dataclass(frozen=True)
class Gpu:
    name: str  # under MIG, it ends with the instance's profile
    target: str  # "sm89"
    memory_bytes: int | None = None  # None if CUDA cannot open it
    driver: str | None = None  # None if NVML does not answer
    uuid: UUID | None = None


def find_gpu() -> Gpu | None:
    """Return CUDA's device 0, or else a GPU that only NVML sees, so that commands can stop and say why."""
    gpu = _cuda_gpu()
    with suppress(pynvml.NVMLError):
        if gpu is None and (handle := nvml_handle()) is not None:
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpu = Gpu(pynvml.nvmlDeviceGetName(handle), f"sm{major}{minor}")
        if gpu:
            pynvml.nvmlInit()
            gpu = replace(gpu, driver=pynvml.nvmlSystemGetDriverVersion())
    return gpu


def nvml_handle() -> "pynvml.c_nvmlDevice_t | None":
    """Return NVML's handle for the GPU in use.

    It is looked up by UUID if CUDA gives one, because NVML numbers GPUs in another order, and MIG instances
    not at all.
    """
    gpu = _cuda_gpu()
    for name in [f"GPU-{gpu.uuid}", f"MIG-{gpu.uuid}"] if gpu else _visible()[:1]:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            if name.isdecimal():
                return pynvml.nvmlDeviceGetHandleByIndex(int(name))
            return pynvml.nvmlDeviceGetHandleByUUID(name)
    return None


def _visible() -> list[str]:
    """List the entries of CUDA_VISIBLE_DEVICES.

    CUDA reads the variable only once, when it starts, but hiding every GPU later must still count.
    """
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")]
    return names if names[0] and not names[0].startswith("-") else []


def _cuda_gpu() -> Gpu | None:
    """Ask the driver's library for device 0. This makes no context, so it takes no GPU memory."""
    if not _visible():
        return None
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    try:
        cuda = ctypes.CDLL(_CUDA_LIBRARY)
        failed = (
            cuda.cuInit(0)
            or cuda.cuDeviceGet(ctypes.byref(device), 0)
            or cuda.cuDeviceGetName(name, len(name), device)
            or cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
            or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
            or cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
            or cuda.cuDeviceGetUuid_v2(uuid, device)  # without _v2, it gives a MIG instance's parent
        )
    except (OSError, AttributeError):  # no driver, or one from before CUDA 11.4
        return None
    if failed:
        return None
    return Gpu(name.value.decode(), f"sm{major.value}{minor.value}", memory.value, uuid=UUID(bytes=uuid.raw))


def host_platform() -> tuple[str, str]:
    """Return the operating system and the CPU architecture, spelt the same way on any system."""
    machine = platform.machine().lower()
    return platform.system().lower(), {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def card_label(name: str) -> str:
    """Spell a GPU's name as file names and `--target` do: "l40s", "geforce-rtx-4090"."""
    return "-".join(re.findall(r"[a-z0-9]+", name.lower())).removeprefix("nvidia-")


def installed_compilers() -> dict[str, str]:
    """Return the version of each installed compiler, by its module's name."""
    versions = {}
    for module in (CLASSIC, RTX):
        if find_spec(module) is None:
            continue
        for distribution in (module, f"{module}_cu13", f"{module}_cu12"):
            try:
                versions[module] = metadata.version(distribution)
                break
            except metadata.PackageNotFoundError:
                continue
    return versions


def host_memory_bytes() -> int:
    """Return this machine's memory, or the container's limit if that is less."""
    limit = limit_numbers("memory.max")
    return min([psutil.virtual_memory().total, *limit])


def spare_host_bytes() -> int:
    """Return how much more of the host's memory a stage may fill: half of what is free."""
    within_limit = host_memory_bytes() - psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available, within_limit), 0) // 2
