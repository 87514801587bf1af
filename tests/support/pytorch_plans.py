"""A real GPU with no TensorRT: trtcmp's own engine and graphs, on plans that the source modules compute.

    with pytorch_plans(folder):
        bundle = build(folder, out)
        trtcmp.compare(bundle, run)

Every variant computes as the reference does, so this says nothing about quality or TensorRT's speed.
"""

from contextlib import contextmanager
from functools import cache
from math import prod
from types import SimpleNamespace
from unittest import mock

import torch

from harness.torch_engine import TorchEngine
from trtcmp._compare import compare
from trtcmp._core.device import cuda
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import resolve
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._runtime import tensorrt_engine
from trtcmp._util import hardware


class Context:
    """Serves the signature's own shapes, and computes through the addresses that it is given."""

    def __init__(self, engine, signature):
        self._engine, self._signature, self._tensors = engine, signature, {}
        self._specs = {spec.name: spec for spec in (*signature.inputs, *signature.outputs)}

    def set_device_memory(self, address, size):
        pass

    def set_input_shape(self, name, shape):
        return shape == self._specs[name].shape

    def infer_shapes(self):
        return []

    def get_tensor_shape(self, name):
        return self._specs[name].shape

    def set_tensor_address(self, name, address):
        shape, dtype = self._specs[name].shape, getattr(torch, self._specs[name].dtype)
        layout = {"shape": (prod(shape) * dtype.itemsize,), "typestr": "|u1", "data": (address, False)}
        memory = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
        self._tensors[name] = torch.as_tensor(memory, device=cuda.device()).view(dtype).view(shape)
        return True

    def execute_async_v3(self, stream):
        assert stream == torch.cuda.current_stream().cuda_stream != 0
        inputs = {spec.name: self._tensors[spec.name] for spec in self._signature.inputs}
        for name, result in self._engine.run(inputs).items():
            self._tensors[name].copy_(result)
        return True


@contextmanager
def pytorch_plans(model):
    @cache
    def pipeline(dtype):
        return load_pipeline(resolve(model), getattr(torch, dtype)).to(cuda.device())

    class LoadedPlan:
        is_rtx = False
        streamed_bytes = 0
        engine = SimpleNamespace(device_memory_size_v2=256)
        trt = SimpleNamespace(ProfilingVerbosity=SimpleNamespace(NONE=None))

        def __init__(self, path, plan, signature, leave_bytes):
            module = PipelineComponent(path.stem).module(pipeline(signature.outputs[0].dtype))
            self.weights_bytes = sum(weight.nbytes for weight in module.parameters())
            self.new_context = lambda: Context(TorchEngine(module, signature), signature)

        def check(self, result, action):
            assert result, action

        def save_kernels(self):
            pass

    installed = {hardware.CLASSIC: "10.16.0.0"}
    with (
        mock.patch.object(hardware, "installed_compilers", lambda: installed),
        mock.patch.object(tensorrt_engine, "LoadedPlan", LoadedPlan),
        mock.patch.object(compare, "slow_causes", lambda *_: ()),  # only TensorRT can profile a plan
    ):
        yield
