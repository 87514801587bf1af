"""Pipelines on cheap engines, for tests of the loop around them."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from harness.torch_engine import torch_engines
from tests.support.fake_cuda import fake_cuda
from tests.support.fake_graph import plain_torch
from trtcmp._config.sampling import Sample
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.components import find_components
from trtcmp._leaves.fused_loop.serving import FusedLoops
from trtcmp._runtime.runner import Runner


def toy_prediction(inputs, channels):
    """A few kernels whose result depends on every input, row by row where an input has rows."""
    noisy, *others = inputs.values()
    total = torch.cat([noisy, -noisy], dim=1)[:, :channels].float() + noisy.float().mean(1, keepdim=True)
    for tensor in others:
        rows = len(noisy) if len(tensor) == len(noisy) else 1
        summary = tensor.float().reshape(rows, -1)[:, :256].sin().mean(1) * 9
        total = total + summary.reshape(rows, *[1] * (noisy.ndim - 1))
    return total.sin() * 0.5


class ToyEngine:
    """Like a plan, it answers in one buffer that each call overwrites."""

    memory_bytes = uncapturable = None

    def __init__(self, signature, device):
        self.device, self.calls, self._spec = device, 0, signature.outputs[0]
        self.signature = signature
        self._names = [spec.name for spec in signature.inputs]
        self.output = torch.zeros(self._spec.shape, device=device)
        self.tamper = lambda inputs, prediction: prediction

    def run(self, inputs):
        self.calls += 1
        inputs = {name: inputs[name].to(self.device) for name in self._names}
        self.output.copy_(self.tamper(inputs, toy_prediction(inputs, self._spec.shape[1])))
        return {self._spec.name: self.output}

    enqueue = run


def runners(pipeline, sampling, *, prompt="a", toy=True, device="cpu"):
    """The runner under test, and one with the pipeline's own loop on the same engines."""
    engines = torch_engines(pipeline, sampling, Sample(0, 0, prompt))
    if toy:
        engines = {name: ToyEngine(one.signature, torch.device(device)) for name, one in engines.items()}
    return [Runner(pipeline, engines, sampling, FusedLoops(loop)) for loop in ("fused", "pipeline")]


def frames(runner, *samples, sampling=None):
    outputs = runner.generate(samples, sampling)
    assert not any(output.fault for output in outputs)
    return np.stack([output.frames for output in outputs])


@contextmanager
def on_stand_in(make):
    """The pipeline, on the stand-in GPU whose graphs replay with Python frozen."""
    pipeline = make()

    def unchecked(method):
        """The stand-in's checks would take most of a test's time in the encoders and the decoder."""

        def call(*args, **kwargs):
            with plain_torch():
                result = method(*args, **kwargs)
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    gpu.place(leaf)
            return result

        return call

    for part in find_components(pipeline, ["all"]):
        setattr(part.module(pipeline), part.method, unchecked(getattr(part.module(pipeline), part.method)))
    with fake_cuda() as gpu:
        yield pipeline.to(cuda.device()), gpu
