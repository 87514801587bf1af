"""The classes of the stand-in TensorRT. Use them through fake_tensorrt."""

import json
import weakref
from enum import Enum
from functools import partial

import torch

from tests.support.fake_graph import alive, as_tensor, plain_torch

SCRATCH_BYTES = 4096

DataType = Enum("DataType", "FLOAT HALF BF16 INT64 INT32 INT8 UINT8 BOOL FP8")
TensorIOMode = Enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = Enum("TensorLocation", "DEVICE HOST")
TensorFormat = Enum("TensorFormat", "LINEAR CHW4 HWC8 HWC16")
SeekPosition = Enum("SeekPosition", "SET CUR END")
EngineStat = Enum("EngineStat", "TOTAL_WEIGHTS_SIZE")
ProfilingVerbosity = Enum("ProfilingVerbosity", "NONE DETAILED")
LayerInformationFormat = Enum("LayerInformationFormat", "JSON")
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
DynamicShapesKernelSpecializationStrategy = Enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER")

_DTYPE_NAMES = ["float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool", "float8_e4m3fn"]
_DTYPES = dict(zip(_DTYPE_NAMES, DataType, strict=True))

# What classic TensorRT lacks.
RTX_ONLY = {
    "DynamicShapesKernelSpecializationStrategy",
    "IRuntimeCache",
    "create_runtime_cache",
    "set_runtime_cache",
    "dynamic_shapes_kernel_specialization_strategy",
    "is_stream_capturable",
}


class _Native:
    """Like a bound C++ object, it takes no attributes but its own."""

    def __getattribute__(self, name):
        if name in RTX_ONLY and not self._state.rtx:
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            getattr(self, name)
        super().__setattr__(name, value)


class ILogger:
    Severity = Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")

    def __init__(self):
        self._constructed = True

    def log(self, severity, msg):
        raise NotImplementedError


class IProfiler:
    def __init__(self):
        self._constructed = True

    def report_layer_time(self, layer_name, ms):
        raise NotImplementedError


class IStreamReaderV2:
    """A subclass has `read(num_bytes, stream)` and `seek(offset, where)`."""


def _read_whole(reader):
    """As TensorRT may: a look at the header, and then the whole plan, asked for until it is all there."""
    assert len(reader.read(4, 0)) == 4 and reader.seek(-4, SeekPosition.CUR)
    return b"".join(iter(partial(reader.read, 1 << 40, 0), b""))


class Runtime(_Native):
    engine_host_code_allowed = False

    def __init__(self, state, logger):
        assert isinstance(logger, ILogger) and logger._constructed
        assert state.logger in (None, logger), "TensorRT keeps the first logger, and warns of any other"
        self._state, state.logger = state, logger
        if state.refuses("Runtime"):
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def deserialize_cuda_engine(self, serialized_engine):
        state, streamed = self._state, isinstance(serialized_engine, IStreamReaderV2)
        blob = _read_whole(serialized_engine) if streamed else bytes(serialized_engine)
        if state.refuses("deserialize_cuda_engine"):
            return None
        if blob not in state.plans:
            return state.error("Serialization assertion failed: the magic tag does not match", None)
        if state.plans[blob].host_code and not self.engine_host_code_allowed:
            return state.error("Cannot deserialize an engine with a lean runtime: host code is off", None)
        assert streamed or not state.plans[blob].weight_streaming, "a buffer doubles the host's memory"
        try:
            return ICudaEngine(state, state.plans[blob], len(blob))
        except torch.OutOfMemoryError:
            return state.error("Cuda Runtime (out of memory)", None)


class _Allocation:
    pass


class ICudaEngine(_Native):
    def __init__(self, state, plan, plan_bytes):
        self._state, self._plan = state, plan
        signature = plan.signature
        self._specs = {
            spec.name: spec for spec in (*signature.outputs, *signature.inputs, *signature.weights)
        }
        self._weights_bytes = self._budget = plan.weights_bytes or plan_bytes
        self._contexts = weakref.WeakSet()
        self._weights = _Allocation()
        if not plan.weight_streaming:
            state.gpu.reserve(self._weights, self._weights_bytes)

    num_io_tensors = property(lambda self: len(self._specs))
    weight_streaming_scratch_memory_size = property(lambda self: self._plan.scratch_bytes * self._streams)
    device_memory_size_v2 = property(lambda self: self._plan.scratch_bytes * (2 if self._streams else 1))
    streamable_weights_size = property(lambda self: self._weights_bytes * self._plan.weight_streaming)
    _streams = property(lambda self: self._budget < self._weights_bytes)

    @property
    def weight_streaming_budget_v2(self):
        return self._budget

    @weight_streaming_budget_v2.setter
    def weight_streaming_budget_v2(self, budget):
        if self._state.refuses("weight_streaming_budget_v2"):
            return
        if self._contexts or budget < 0 or not self._plan.weight_streaming:
            self._state.error("The weight streaming budget cannot be set")
            return
        self._weights, self._budget = _Allocation(), min(budget, self._weights_bytes)
        self._state.gpu.reserve(self._weights, self._budget)

    def get_tensor_name(self, index):
        return list(self._specs)[index]

    def get_tensor_mode(self, name):
        return (
            TensorIOMode.OUTPUT if self._specs[name] in self._plan.signature.outputs else TensorIOMode.INPUT
        )

    def get_tensor_dtype(self, name):
        return _DTYPES[self._specs[name].dtype]

    def get_tensor_shape(self, name):
        return [least if least == most else -1 for least, most in self._specs[name].limits]

    def get_tensor_profile_shape(self, name, profile_index):
        spec = self._specs[name]
        assert profile_index == 0 and spec in self._plan.signature.inputs
        return [spec.min_shape or spec.shape, spec.shape, spec.max_shape or spec.shape]

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self._state.refuses("get_tensor_location") else TensorLocation.DEVICE

    def get_tensor_format(self, name):
        tensor_format = TensorFormat[getattr(self._specs[name], "layout", "LINEAR")]
        return TensorFormat.CHW4 if self._state.refuses("get_tensor_format") else tensor_format

    def get_engine_stat(self, stat):
        return -1 if self._state.refuses("get_engine_stat") else self._weights_bytes

    def create_runtime_config(self):
        return None if self._state.refuses("create_runtime_config") else IRuntimeConfig(self._state)

    def create_execution_context(self, runtime_config):
        self._state.gpu.forbid_in_capture("creating a context")
        return (
            None
            if self._state.refuses("create_execution_context")
            else IExecutionContext(self, runtime_config)
        )

    def create_engine_inspector(self):
        return None if self._state.refuses("create_engine_inspector") else EngineInspector(self)


class IRuntimeCache(_Native):
    def __init__(self, state):
        self._state, self._compiled = state, set()

    def serialize(self):
        refused = self._state.refuses("serialize")
        return None if refused else memoryview(json.dumps(sorted(self._compiled)).encode())

    def deserialize(self, blob):
        try:
            self._compiled |= set(json.loads(bytes(blob)))
        except ValueError:
            return self._state.error("The runtime cache is corrupt")
        return True


class IRuntimeConfig(_Native):
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

    def __init__(self, state):
        self._state, self._cache = state, None
        self._strategy = ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = ExecutionContextAllocationStrategy(strategy)

    def create_runtime_cache(self):
        return None if self._state.refuses("create_runtime_cache") else IRuntimeCache(self._state)

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)  # the bindings do not keep it alive
        return not self._state.refuses("set_runtime_cache")


class EngineInspector(_Native):
    execution_context = None

    def __init__(self, engine):
        self._state, self._engine = engine._state, engine

    def get_engine_information(self, format):
        assert format is LayerInformationFormat.JSON
        refused = self._state.refuses("get_engine_information")
        return None if refused else json.dumps({"Layers": self._engine._plan.layers})


class IExecutionContext(_Native):
    profiler = None
    nvtx_verbosity = ProfilingVerbosity.DETAILED

    def __init__(self, engine, config):
        assert config._strategy is ExecutionContextAllocationStrategy.USER_MANAGED, (
            "scratch would be held twice"
        )
        self._state, self._engine, self._config = engine._state, engine, weakref.ref(config)
        self._inputs = engine._plan.signature.inputs
        self._shapes = {s.name: s.shape for s in self._inputs if -1 not in engine.get_tensor_shape(s.name)}
        self._memory = {}  # tensor name, or None for scratch -> (weak storage, offset)
        self._output_shapes = None
        self._warm = False
        self._changes = 0  # of shapes or addresses
        engine._contexts.add(self)

    def set_device_memory(self, memory, size):
        assert memory % 256 == 0 and size >= self._engine.device_memory_size_v2
        self._point(None, memory)

    def set_communicator(self, communicator):
        self._communicator = communicator
        return not self._state.refuses("set_communicator")

    def set_input_shape(self, name, shape):
        spec = {spec.name: spec for spec in self._inputs}.get(name)
        if self._state.refuses("set_input_shape") or spec is None or len(shape) != len(spec.shape):
            return self._state.error(f"{name} is no input of rank {len(shape)}")
        bounds = zip(spec.min_shape or spec.shape, shape, spec.max_shape or spec.shape, strict=True)
        if not all(least <= size <= most for least, size, most in bounds):
            return self._state.error(f"{name}: {shape} does not satisfy any optimization profile")
        if self._shapes.get(name) != tuple(shape):
            self._shapes[name], self._warm, self._output_shapes = tuple(shape), False, None
            self._changes += 1
        return True

    def infer_shapes(self):
        if self._state.refuses("infer_shapes"):
            raise RuntimeError("inferShapes failed")
        return [spec.name for spec in self._inputs if spec.name not in self._shapes]

    def get_tensor_shape(self, name):
        if self._state.refuses("get_tensor_shape"):
            return [-1]
        if name in self._shapes or self.infer_shapes():
            return list(self._shapes.get(name) or self._engine.get_tensor_shape(name))
        as_built = all(self._shapes[spec.name] == spec.shape for spec in self._inputs)
        if as_built or self._engine._specs[name] in self._engine._plan.signature.weights:
            return list(self._engine._specs[name].shape)
        if self._output_shapes is None:
            with plain_torch():
                zeros = {
                    s.name: torch.zeros(self._shapes[s.name], dtype=getattr(torch, s.dtype))
                    for s in self._inputs
                }
                self._output_shapes = {
                    key: one.shape for key, one in self._engine._plan.function(zeros).items()
                }
        return list(self._output_shapes[name])

    def set_tensor_address(self, name, memory):
        if self._state.refuses("set_tensor_address") or name not in self._engine._specs or memory % 256:
            return self._state.error(f"{name} is unknown, or its address is not aligned to 256 bytes")
        dtype = self._point(name, memory)
        assert dtype == getattr(torch, self._engine._specs[name].dtype), f"{name} would be misread"
        return True

    def _point(self, name, address):
        assert address in self._state.gpu.addresses, f"{name} is not device memory"
        storage, dtype = self._state.gpu.addresses[address]
        self._memory[name] = (storage, address - alive(storage).data_ptr())
        self._changes += 1
        return dtype

    def is_stream_capturable(self, stream):
        return not self._state.refuses("is_stream_capturable") and not self._engine._streams

    def execute_async_v3(self, stream_handle):
        state, gpu, plan = self._state, self._state.gpu, self._engine._plan
        assert stream_handle != 0, "the default stream costs device synchronizations"
        config = alive(self._config)
        if state.refuses("execute_async_v3") or self.infer_shapes():
            return state.error("Not all shapes are specified")
        if unset := {None, *self._engine._specs} - self._memory.keys():
            return state.error(f"No address is set for {unset}")
        stream, storages = gpu.streams[stream_handle], [storage for storage, _ in self._memory.values()]
        gpu.launch([alive(storage) for storage in storages], stream, plan.cost_ms)
        if gpu.recording:
            if not self._warm or self._engine._streams or self.profiler or state.breaks_capture:
                try:
                    gpu.recording.fail("this enqueue")
                except RuntimeError as error:
                    return state.error(str(error))
            gpu.recording.add(partial(_replay, weakref.ref(self), self._changes), storages, plan.cost_ms)
            return True
        if state.rtx and not self._warm:
            self._compile(config)
        self._warm = True
        self._compute()
        if self.profiler:
            assert self.profiler._constructed
            gpu.wait("profiling", stream.seen)
            for layer in () if state.refuses("report_layer_time") else plan.layers:
                self.profiler.report_layer_time(layer["Name"], plan.cost_ms / len(plan.layers))
        return True

    def _compile(self, config):
        eager = config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
        assert eager or not any(spec.max_shape for spec in self._inputs), "fallback kernels would be timed"
        compiled = alive(config._cache)._compiled if config._cache else set()
        self._state.compilations += str(self._shapes) not in compiled
        compiled.add(str(self._shapes))

    def _view(self, name):
        """The memory at a tensor's address, read as the engine's own type and shape."""
        storage, offset = self._memory[name]
        shape, dtype = self.get_tensor_shape(name), getattr(torch, self._engine._specs[name].dtype)
        size = torch.Size(shape).numel() * dtype.itemsize
        assert offset + size <= alive(storage).nbytes(), f"{name} overruns its buffer"
        flat = as_tensor(storage())[offset : offset + size].view(dtype)
        if getattr(self._engine._specs[name], "layout", "LINEAR") == "LINEAR":
            return flat.view(shape)
        return flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)

    def _compute(self):
        plan = self._engine._plan
        with plain_torch():
            specs = (*self._inputs, *plan.signature.weights)
            results = plan.function({spec.name: self._view(spec.name).clone() for spec in specs})
            for spec in plan.signature.outputs:
                assert results[spec.name].shape == self._view(spec.name).shape
                self._view(spec.name).copy_(results[spec.name])


def _replay(reference, changes):
    context = reference()
    assert context is not None, "use after free: a graph outlived its context"
    assert context._changes == changes, "a context's shapes or addresses changed under a graph"
    context._compute()


def exports(state):
    """The module's namespace."""
    names = {name: value for name, value in globals().items() if getattr(value, "__module__", "") == __name__}
    public = {name: value for name, value in names.items() if name[0].isupper()}
    public["Runtime"] = partial(Runtime, state)
    return {name: value for name, value in public.items() if state.rtx or name not in RTX_ONLY}
