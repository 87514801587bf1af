"""`trtcmp doctor`: whether this machine can build and run plans, and what to do if it cannot."""

import os
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import pynvml

from trtcmp._bundle.manifest import Plan
from trtcmp._config.precisions import FP8, FP16, INT8, PRECISIONS, TOLERANCES
from trtcmp._core.compiler import plans
from trtcmp._core.compiler.compatibility import COMPILER_NAMES
from trtcmp._core.compiler.targets import Toolchain, choose_toolchain
from trtcmp._leaves.doctor import miniature
from trtcmp._util import hardware
from trtcmp._util.errors import TrtcmpError
from trtcmp._util.files import cache_dir, digest
from trtcmp._util.worker import Worker

_OLDEST_DRIVER = {13: 580, 12: 525}  # by CUDA's major version
_REPLAY_TOLERANCE = 1e-3  # both run the same kernels
_REINSTALL = "Reinstall the compiler for this driver's CUDA version. TRTCMP_DEBUG=1 shows its log."


class Check(NamedTuple):
    """The result of one check, with what to do about it if it is not ok."""

    name: str
    status: Literal["ok", "problem", "not checked"]
    detail: str
    remedy: str | None = None


def examine() -> Iterator[Check]:
    """Yield each check as it finishes. Having no GPU is not a problem: building and judging need none."""
    gpu, installed = hardware.find_gpu(), hardware.installed_compilers()
    yield _check_driver(gpu, installed)
    if gpu:
        yield _check_device(gpu)
    torch = _check_torch(gpu)
    yield torch
    yield (cache := _check_cache())
    listed = ", ".join(f"{COMPILER_NAMES[name]} {version}" for name, version in installed.items()) or "none"
    try:
        toolchain = choose_toolchain()
    except TrtcmpError as error:
        yield Check("compilers", "problem", f"{listed} installed", str(error))
        yield Check("miniature", "not checked", "there is no compiler for it")
        return
    chosen = f"{COMPILER_NAMES[toolchain.compiler]} compiles for {toolchain.target}"
    yield Check("compilers", "ok", f"{listed}; {chosen}{'' if gpu else ' by default'}")
    usable = ["fp16", "bf16"] if toolchain.supports("bfloat16") else ["fp16"]
    usable += filter(toolchain.supports, PRECISIONS)
    lacking = [
        f"; {name} needs sm{precision.oldest_gpu}"
        for name, precision in PRECISIONS.items()
        if not toolchain.supports(name)
    ]
    yield Check("precisions", "ok", f"{', '.join(usable)} on {toolchain.target}{''.join(lacking)}")

    can_run = torch.status == "ok" and cache.status == "ok"
    with (
        tempfile.TemporaryDirectory(prefix="trtcmp-doctor-") as folder,
        Worker() as worker,
    ):
        tried = [fmt.name for fmt in (FP16, INT8, FP8) if fmt.name in usable]
        for precision in tried if can_run else tried[-1:]:
            yield from _check_miniature(precision, toolchain, Path(folder), worker, can_run=can_run)
    if not can_run:
        why = "needs the problems above solved" if gpu else "needs a GPU"
        for name in ("plan against ONNX", "replay against a plain call"):
            yield Check(name, "not checked", why)


def _check_driver(gpu: hardware.Gpu | None, installed: dict[str, str]) -> Check:
    if gpu is None:
        return _explain_no_gpu()
    if gpu.driver is None:
        detail = "NVML does not answer, so the GPU's peak memory cannot be measured"
        remedy = "See that `nvidia-smi` works. Under Docker, NVIDIA_DRIVER_CAPABILITIES needs `utility`."
        return Check("driver", "problem", detail, remedy)
    for name in installed:
        builds = [major for major in _OLDEST_DRIVER if any(metadata.distributions(name=f"{name}_cu{major}"))]
        if builds and int(gpu.driver.split(".")[0]) < (oldest := _OLDEST_DRIVER[min(builds)]):
            detail = f"{gpu.driver} is too old for {COMPILER_NAMES[name]}'s CUDA {min(builds)} build"
            remedy = f"Install driver {oldest} or later, or a build of the compiler for an older CUDA."
            return Check("driver", "problem", detail, remedy)
    return Check("driver", "ok", gpu.driver)


def _check_device(gpu: hardware.Gpu) -> Check:
    description = f"{gpu.name}, {gpu.target}"
    if gpu.memory_bytes is not None:
        return Check("GPU", "ok", f"{description}, {gpu.memory_bytes / 2**30:.0f} GiB")
    remedy = (
        "Reload or update the driver. A GPU in MIG mode needs an instance. "
        "Under Docker, NVIDIA_DRIVER_CAPABILITIES needs `compute`."
    )
    return Check("GPU", "problem", f"{description}; CUDA cannot open it", remedy)


def _explain_no_gpu() -> Check:
    name = "driver and GPU"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            detail = "no NVIDIA driver was found, so `compare` will judge the ONNX graphs on the CPU"
            remedy = "To run plans, install NVIDIA's driver. Under Docker, pass `--gpus all`."
            return Check(name, "not checked", detail, remedy)
        remedy = "Reboot if the driver was just updated, and see that `nvidia-smi` works for this user."
        return Check(name, "problem", f"the driver does not answer: {error}", remedy)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    detail = "the driver shows no GPU" + (
        "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
    )
    remedy = "To run plans, set CUDA_VISIBLE_DEVICES to a GPU that `nvidia-smi -L` lists, or unset it."
    return Check(name, "not checked", detail, remedy)


def _check_torch(gpu: hardware.Gpu | None) -> Check:
    version = metadata.version("torch")
    if gpu is None:
        return Check("PyTorch", "not checked", f"{version}; its CUDA support needs a GPU")
    from trtcmp._core.device import cuda

    if cuda.available():
        return Check("PyTorch", "ok", f"{version} can use the GPU")
    remedy = "Install a CUDA build of torch that the driver supports."
    return Check("PyTorch", "problem", f"{version} cannot use the GPU", remedy)


def _check_cache() -> Check:
    try:
        return Check("cache", "ok", str(cache_dir(to_write=True)))
    except OSError as error:
        remedy = "Set TRTCMP_CACHE to a folder that you can write."
        return Check("cache", "problem", str(error), remedy)


def _check_miniature(
    precision: str, toolchain: Toolchain, folder: Path, worker: Worker, *, can_run: bool
) -> Iterator[Check]:
    """Compile the miniature model, and with `can_run` check its plan's outputs and its CUDA graph."""
    onnx, path, name = folder / f"{precision}.onnx", folder / f"{precision}.plan", f"{precision} compile"
    miniature.write_graph(onnx, precision)
    try:
        worker.call(
            "Compiling", plans.compiler.compile_plan, onnx, path, miniature.SIGNATURE, toolchain, None
        )
        yield Check(name, "ok", f"a miniature model, for {toolchain.target}")
        if not can_run:
            return
        name = f"{precision} plan against ONNX"
        plan = Plan(path=path.name, key=digest("doctor", precision, toolchain), **dict(toolchain))
        with Worker() as runner:
            distance, replay = runner.call("Running", miniature.run_plan, onnx, path, plan)
    except TrtcmpError as error:
        yield Check(name, "problem", str(error), _REINSTALL)
        return
    remedy = (
        f"Do not trust {precision} plans here. Update the driver and the compiler, or try the other compiler."
    )
    yield _check_distance(name, distance, TOLERANCES["float16"], remedy)
    name = f"{precision} replay against a plain call"
    remedy = "Update the driver and the compiler, and detach any profiler or debugger."
    if isinstance(replay, str):
        yield Check(name, "problem", f"no CUDA graph: {replay}", remedy)
    else:
        yield _check_distance(name, replay, _REPLAY_TOLERANCE, remedy)


def _check_distance(name: str, distance: float, tolerance: float, remedy: str) -> Check:
    detail = f"relative L2 {distance:.2g}, of {tolerance:g} allowed"
    return Check(name, "ok", detail) if distance <= tolerance else Check(name, "problem", detail, remedy)
