"""A plan on the GPU: checked, deserialized, and able to make execution contexts."""

import importlib
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.signature import Signature
from trtcmp._config.precisions import FP8
from trtcmp._core.compiler.compatibility import COMPILER_NAMES, plan_mismatch, require_trust
from trtcmp._core.compiler.plan_file import deserialize
from trtcmp._core.device import cuda
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import atomic, cache_dir, digest
from trtcmp._util.hardware import RTX, Gpu, find_gpu, installed_compilers

_Result = TypeVar("_Result")

# TensorRT's other dtypes have the same names as torch's.
_FLOAT_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", FP8.name.upper(): FP8.dtype}


@cache
def _logger(trt: ModuleType) -> Any:
    """Make one logger for the process, since TensorRT keeps the first. The default prints to stdout."""

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: object, msg: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(msg.strip())
            elif severity == trt.ILogger.Severity.WARNING:
                warn(f"TensorRT: {msg.strip()}")

    return Logger()


def _gpu_for(path: Path, plan: Plan) -> Gpu:
    """Return this machine's GPU, after checking that the plan exists and may run on it."""
    if (gpu := find_gpu()) is None:
        raise InputError(f"{path} needs an NVIDIA GPU, and none was found. Run `trtcmp doctor`.")
    if mismatch := plan_mismatch(plan, gpu, installed_compilers()):
        raise InputError(
            f"{path} cannot run here: {mismatch}. Run `trtcmp compile BUNDLE --target {gpu.target}`."
        )
    require_trust(plan)
    if not cuda.available():
        raise InputError(f"This build of PyTorch cannot use the {gpu.name}. Install one with CUDA support.")
    if not cuda.device_is_current():
        raise InputError("Engines run on the first visible GPU. Choose it with CUDA_VISIBLE_DEVICES alone.")
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} is missing or empty. Run `trtcmp compile BUNDLE`.")
    return gpu


def _import_compiler(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise InputError(f"{COMPILER_NAMES[name]} does not load: {error}. Run `trtcmp doctor`.") from error


class LoadedPlan:
    """The weights of one plan. Contexts point into it, so whoever holds one must hold this too."""

    def __init__(
        self, path: Path, plan: Plan, signature: Signature | None, leave_bytes: int | None = None
    ) -> None:
        """A plan that can stream leaves `leave_bytes` free, or else a quarter of the free memory.

        Without a `signature` the plan is only to be described, and cannot make contexts.
        """
        gpu = _gpu_for(path, plan)
        self.path = path
        self.is_rtx = plan.compiler == RTX
        self.trt = trt = _import_compiler(plan.compiler)
        # Attributes are dropped in the order in which they were first set, and TensorRT needs this order.
        self._config: Any = None
        self._kernels: Any = None
        self.engine: Any = None

        cuda.release()
        _logger(trt).errors.clear()
        try:
            runtime = trt.Runtime(_logger(trt))  # the engine keeps it alive
        except TypeError:  # how the bindings report a null runtime
            raise self.failure("start") from None
        if plan.version_compatible:
            runtime.engine_host_code_allowed = True
        self.engine = self.check(deserialize(trt, runtime, path, plan.weight_streaming), "load the plan")
        if signature is None:
            return
        self._check_tensors(signature)
        self.streamed_bytes = self._budget_weights(leave_bytes) if plan.weight_streaming else 0

        config = self._config = self.check(self.engine.create_runtime_config(), "configure the engine")
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernels_name = digest(plan.key, plan.compiler_version, gpu.name, gpu.driver)
        if self.is_rtx:
            self._configure_rtx()

    def failure(self, action: str) -> StageError:
        """Make the error for a failed action, out of the messages that TensorRT has logged."""
        errors = _logger(self.trt).errors
        logged = " ".join(errors) or "It logged no reason."
        errors.clear()
        return StageError(f"{self.path}: TensorRT could not {action}. {logged}")

    def check(self, result: _Result | None, action: str) -> _Result:
        """Return a result, or raise for False or None, which is how TensorRT reports a failure."""
        if result is None or result is False:
            raise self.failure(action)
        return result

    @property
    def weights_bytes(self) -> int | None:
        """The size of the weights that stay on the GPU, if TensorRT reports it."""
        total = self.engine.get_engine_stat(self.trt.EngineStat.TOTAL_WEIGHTS_SIZE)
        return total - self.streamed_bytes if total >= self.streamed_bytes else None

    def dtype_of(self, tensor: str) -> str:
        kind = self.engine.get_tensor_dtype(tensor).name
        return _FLOAT_NAMES.get(kind, kind.lower())

    def new_context(self) -> Any:
        """Create an execution context with no scratch memory of its own."""
        return self.check(self.engine.create_execution_context(self._config), "create an execution context")

    def save_kernels(self) -> None:
        """Keep what TensorRT-RTX has compiled just in time, for the next process."""
        if self._kernels is None:
            return
        try:
            blob = self.check(self._kernels.serialize(), "serialize its runtime cache")
            with atomic(cache_dir("rtx-kernels") / self._kernels_name) as partial:
                partial.write_bytes(blob)
        except (OSError, StageError) as error:
            warn(f"The next start will compile its kernels again: {error}")

    def _configure_rtx(self) -> None:
        trt, config = self.trt, self._config
        # By default a new shape runs on fallback kernels at first. Those would be timed and captured.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._kernels = self.check(config.create_runtime_cache(), "create a runtime cache")
        with suppress(OSError):
            saved = (cache_dir("rtx-kernels") / self._kernels_name).read_bytes()
            if not self._kernels.deserialize(saved):  # leaves the cache empty and usable
                _logger(trt).errors.clear()
                warn(f"{self.path}: its saved kernels do not match this machine, and are compiled again.")
        self.check(config.set_runtime_cache(self._kernels), "attach the runtime cache")

    def _budget_weights(self, leave_bytes: int | None) -> int:
        """Keep on the GPU as many weights as fit, and return the bytes that stay on the host."""
        # Not get_weight_streaming_automatic_budget: the Python binding cuts its answer to 32 bits.
        self._set_budget(0)  # scratch is at its largest now
        engine, free = self.engine, cuda.free_bytes()
        room = free - (free // 4 if leave_bytes is None else leave_bytes) - engine.device_memory_size_v2
        # With all of its weights there, TensorRT stops streaming, and needs no scratch for that.
        all_fit = engine.streamable_weights_size <= room + engine.weight_streaming_scratch_memory_size
        budget = engine.streamable_weights_size if all_fit else max(0, room)
        self._set_budget(budget)
        return self.engine.streamable_weights_size - budget

    def _set_budget(self, budget_bytes: int) -> None:
        self.engine.weight_streaming_budget_v2 = budget_bytes  # the setter drops TensorRT's False
        accepted = self.engine.weight_streaming_budget_v2 == budget_bytes
        self.check(accepted, f"keep {budget_bytes} bytes of weights on the GPU")

    def _check_tensors(self, signature: Signature) -> None:
        """Refuse a plan whose tensors differ from the signature's, since it would silently give garbage."""
        if problem := next(iter(self._differences(signature)), None):
            raise InputError(
                f"{self.path} does not match its manifest: {problem}. Rebuild it with `trtcmp build --force`."
            )

    def _differences(self, signature: Signature) -> list[str]:
        trt, engine = self.trt, self.engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        groups = {
            "inputs": (trt.TensorIOMode.INPUT, (*signature.inputs, *signature.weights)),
            "outputs": (trt.TensorIOMode.OUTPUT, signature.outputs),
        }
        for group, (mode, specs) in groups.items():
            actual = sorted(name for name in names if engine.get_tensor_mode(name) == mode)
            if actual != (expected := sorted(spec.name for spec in specs)):
                return [f"its {group} are {actual}, not {expected}"]
        problems = []
        layouts = {spec.name: spec.layout for spec in signature.weights}
        for spec in (*signature.inputs, *signature.weights, *signature.outputs):
            shape = tuple(engine.get_tensor_shape(spec.name))
            if (dtype := self.dtype_of(spec.name)) != spec.dtype:
                problems.append(f"{spec.name} is {dtype}, not {spec.dtype}")
            if len(shape) != len(spec.shape) or any(
                size not in (-1, expected_size) for size, expected_size in zip(shape, spec.shape, strict=True)
            ):
                problems.append(f"{spec.name} has shape {shape}, not {spec.shape}")
            if engine.get_tensor_location(spec.name) != trt.TensorLocation.DEVICE:
                problems.append(f"{spec.name} is a shape tensor on the host, not data on the GPU")
            if engine.get_tensor_format(spec.name).name != (layout := layouts.get(spec.name, "LINEAR")):
                problems.append(
                    f"{spec.name} is not in {'row-major' if layout == 'LINEAR' else layout} order"
                )
        return problems
