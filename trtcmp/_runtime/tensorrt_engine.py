"""The `tensorrt` runtime: a plan, its buffers, and one CUDA graph for each input shape."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.signature import Signature, WeightInput
from trtcmp._core.device import cuda
from trtcmp._runtime.engine import Tensors, unserved
from trtcmp._runtime.engine_weights import by_initializer
from trtcmp._runtime.tensorrt_plan import LoadedPlan
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, StageError

MAX_SHAPES = 8  # kept ready, besides those that a caller's graph holds
_ALIGNMENT_BYTES = 256

Shapes = tuple[tuple[int, ...], ...]  # one for each input, in the signature's order


@dataclass
class Binding:
    """A context fixed to one set of shapes and buffers. A graph freezes all three, so none changes."""

    graph: cuda.CudaGraph[None] | None
    context: Any  # TensorRT's IExecutionContext, whose module is chosen at run time
    plan: LoadedPlan  # after `context`, which must be dropped first
    inputs: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]
    warm: bool = False
    holders: WeakSet[cuda.CudaGraph[Any]] = field(default_factory=WeakSet)  # callers' graphs that use it


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate zeros on the GPU, at the alignment that TensorRT requires."""
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):  # or it could not be written outside that mode
        block = torch.zeros(size + _ALIGNMENT_BYTES, dtype=torch.uint8, device=cuda.device())
        start = -block.data_ptr() % _ALIGNMENT_BYTES
        return block[start : start + size].view(dtype).view(shape)


class TensorRTEngine:
    """An `Engine` on classic TensorRT or TensorRT-RTX. Calls must not overlap: they share scratch memory."""

    def __init__(
        self,
        path: Path,
        plan: Plan,
        signature: Signature,
        leave_bytes: int | None = None,
        communicator: object = None,
    ) -> None:
        """Load the plan. A split one takes its ranks' NCCL `communicator`, and all must call it alike."""
        self._path, self._communicator = path, communicator
        self.signature, self.device = signature, cuda.device()
        self._bindings: dict[Shapes, Binding] = {}  # the least recently used first
        self._plan: LoadedPlan | None = LoadedPlan(path, plan, signature, leave_bytes)
        self.streamed_bytes = self._plan.streamed_bytes
        self.uncapturable = (
            "it streams its weights from the host, which a CUDA graph cannot do"
            if self.streamed_bytes
            else None
        )
        if communicator is not None:
            self.uncapturable = "it exchanges tensors with other ranks"
        try:
            self._stream = cuda.new_stream()
            self._scratch = self._buffer((self.plan.engine.device_memory_size_v2,), "uint8")
            self._weight_buffers = {spec.name: self._weight_buffer(spec) for spec in signature.weights}
            self.weights: Tensors = by_initializer(signature.weights, self._weight_buffers)
            binding = self._binding(tuple(spec.shape for spec in signature.inputs))
            # A call on zeros loads kernels, ends just-in-time work, and shows whether graphs are possible.
            self.execute(binding)
            cuda.synchronize()
        except BaseException:
            self.close()
            raise
        self.plan.save_kernels()
        buffers = (
            self._scratch,
            *self._weight_buffers.values(),
            *binding.inputs.values(),
            *binding.outputs.values(),
        )
        weights = self.plan.weights_bytes
        # Resident weights, scratch for the largest shape, and I/O at the signature's own shape.
        self.memory_bytes = None if weights is None else weights + sum(buffer.nbytes for buffer in buffers)

    @property
    def plan(self) -> LoadedPlan:
        if self._plan is None:
            raise StageError(f"{self._path}: the engine is closed.")
        return self._plan

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        if cuda.capturing():
            return self.enqueue(inputs)
        binding = self._binding(self.shapes(inputs))
        self.fill(binding, inputs)
        if binding.plan.is_rtx and not binding.warm and self.uncapturable is None:
            self.execute(binding)  # may show that this shape cannot be captured
        if binding.graph is None and self.uncapturable is None:
            try:
                binding.graph = cuda.capture(lambda: self.execute(binding))
            except cuda.CaptureError as error:
                self.uncapturable = str(error)
                warn(f"{self._path} runs without a graph. {error}")
        if binding.graph is None:
            self.execute(binding)
        else:
            binding.graph.replay()
        return dict(binding.outputs)

    def enqueue(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        shapes = self.shapes(inputs)
        if graph := cuda.capturing():
            self._check_capturable(shapes, inputs)
            self._bindings[shapes].holders.add(graph)
        binding = self._binding(shapes)
        self.fill(binding, inputs)
        self.execute(binding)
        return dict(binding.outputs)

    def close(self) -> None:
        """Graphs that hold this engine's calls must not be replayed afterwards."""
        if self._plan is None:
            return
        try:
            cuda.synchronize()  # nothing may be freed under a call in flight
            self._plan.save_kernels()
        finally:
            self._bindings.clear()
            self._plan = None
            self._scratch, self._weight_buffers, self.weights = torch.empty(0), {}, {}
        cuda.release()

    # These four make up a call. They are public for the profiler, which uses a binding of its own.

    def shapes(self, inputs: Tensors) -> Shapes:
        names = [spec.name for spec in self.signature.inputs]
        if inputs.keys() != set(names):
            raise InputError(f"{self._path} takes {', '.join(names)}, and was given {', '.join(inputs)}.")
        return tuple(tuple(inputs[name].shape) for name in names)

    def bind(self, shapes: Shapes) -> Binding:
        """Create an execution context and buffers for these input shapes."""
        plan, signature = self.plan, self.signature
        for spec, shape in zip(signature.inputs, shapes, strict=True):
            if served := unserved(spec, shape):
                raise InputError(
                    f"{spec.name} has shape {shape}, and the engine serves {served}. Build it for this size."
                )
        context = plan.new_context()
        context.set_device_memory(self._scratch.data_ptr(), self._scratch.nbytes)
        if self._communicator is not None:
            plan.check(context.set_communicator(self._communicator), "take the NCCL communicator")
        inputs, outputs = {}, {}
        for spec, shape in zip(signature.inputs, shapes, strict=True):
            plan.check(context.set_input_shape(spec.name, shape), f"take {spec.name} in shape {shape}")
            inputs[spec.name] = self._buffer(shape, spec.dtype)
        try:
            unspecified = context.infer_shapes()
        except RuntimeError:  # each is in its shape range, but together they make no sense
            raise plan.failure(f"run on shapes {shapes}") from None
        plan.check(not unspecified, f"infer the shapes of {unspecified}")
        for spec in signature.outputs:
            shape = tuple(context.get_tensor_shape(spec.name))
            plan.check(min(shape, default=0) >= 0, f"tell the shape of {spec.name} before running")
            outputs[spec.name] = self._buffer(shape, spec.dtype)
        for name, buffer in (inputs | outputs | self._weight_buffers).items():
            plan.check(context.set_tensor_address(name, buffer.data_ptr()), f"bind {name}")
        return Binding(None, context, plan, inputs, outputs)

    def fill(self, binding: Binding, inputs: Tensors) -> None:
        for name, buffer in binding.inputs.items():
            source = inputs[name].detach()
            # CUDA stages pageable memory before it returns, so the caller may change `source` at once
            # and we need not wait for the stream. Pinned memory is read later, so there we do wait.
            buffer.copy_(source, non_blocking=cuda.on_gpu(source.device) or not source.is_pinned())

    def execute(self, binding: Binding) -> None:
        plan, context = binding.plan, binding.context
        with cuda.non_default_stream(self._stream) as stream:
            plan.check(context.execute_async_v3(stream), "run the engine")
            if plan.is_rtx and not binding.warm and not context.is_stream_capturable(stream):
                self.uncapturable = self.uncapturable or "TensorRT-RTX says that it cannot be captured"
        binding.warm = True

    def _buffer(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        try:
            return _allocate(shape, getattr(torch, dtype))
        except torch.OutOfMemoryError as error:
            raise StageError(
                f"{self._path}: the GPU has no room for a {dtype} buffer of shape {shape}; "
                f"{cuda.free_bytes() >> 20} MiB are free. Build for a smaller size, or with weight streaming."
            ) from error

    def _weight_buffer(self, spec: WeightInput) -> torch.Tensor:
        """Allocate a buffer in the plan's layout, and view it with its axes in the graph's order."""
        if spec.layout == "LINEAR":
            return self._buffer(spec.shape, spec.dtype)
        rows, channels, *kernel = spec.shape
        return self._buffer((rows, *kernel, channels), spec.dtype).permute(0, 3, 1, 2)

    def _binding(self, shapes: Shapes) -> Binding:
        """Return the cached binding for these shapes, or make one and evict the least recently used."""
        if (binding := self._bindings.pop(shapes, None)) is not None:
            self._bindings[shapes] = binding
            return binding
        binding = self.bind(shapes)
        # Plans are built with detailed layer names, and by default every call would pay for them.
        binding.context.nvtx_verbosity = self.plan.trt.ProfilingVerbosity.NONE
        unheld = [key for key, other in self._bindings.items() if not other.holders]
        if len(unheld) >= MAX_SHAPES:
            cuda.synchronize()  # their last calls may be in flight
            for key in unheld[: len(unheld) - MAX_SHAPES + 1]:
                del self._bindings[key]
        self._bindings[shapes] = binding
        return binding

    def _check_capturable(self, shapes: Shapes, inputs: Tensors) -> None:
        if self.uncapturable:
            raise StageError(f"{self._path} cannot be captured: {self.uncapturable}.")
        if shapes not in self._bindings or not self._bindings[shapes].warm:
            raise StageError(f"{self._path} must run on shapes {shapes} once before they are captured.")
        if on_host := [name for name, tensor in inputs.items() if not cuda.on_gpu(tensor.device)]:
            raise StageError(f"A graph cannot copy {', '.join(on_host)} from the host.")
