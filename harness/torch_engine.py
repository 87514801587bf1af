"""A component of the source model behind the same seam as a plan."""

from collections.abc import Callable
from typing import Any

import torch

from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.calls import Call, split_result
from trtcmp._core.pipelines.components import PipelineComponent, find_components
from trtcmp._core.pipelines.family import run_module
from trtcmp._core.pipelines.probing import probe
from trtcmp._runtime.engine import Engines, Tensors


class TorchEngine:
    """Computes in the module's own type, on its device."""

    memory_bytes = None
    streamed_bytes = 0
    uncapturable = None

    def __init__(self, module: Any, signature: Signature, method: str = "forward") -> None:
        self._module, self.signature = module, signature
        self._method: Callable[..., Any] = getattr(type(module), method)  # the instance's gets intercepted

    @property
    def device(self) -> torch.device:
        return self._module.device

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        tensors, device, module_dtype = {}, self.device, self._module.dtype
        for spec in self.signature.inputs:
            dtype = module_dtype if spec.dtype in ("float16", "bfloat16") else getattr(torch, spec.dtype)
            tensors[spec.name] = inputs[spec.name].to(device, dtype)
        with torch.no_grad():
            arguments = Call(tensors, self.signature.constants, self.signature.scalars).arguments()
            result = run_module(self._module, self._method.__get__(self._module), **arguments)
        return split_result(result)[0]

    enqueue = run

    def close(self) -> None:
        """The module stays its owner's."""


def torch_engines(pipeline: Any, sampling: Sampling, sample: Sample) -> Engines:
    """A pipeline's own denoisers as engines for this sampling, with no bundle."""

    def specs(tensors: Tensors) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(name=name, dtype=str(t.dtype).removeprefix("torch."), shape=tuple(t.shape))
            for name, t in tensors.items()
        )

    signatures = {
        name: Signature(
            inputs=specs(probed.call.tensors),
            outputs=specs(probed.outputs),
            constants=probed.call.frozen(),
            scalars=probed.call.scalars,
            result=probed.nesting,
        )
        for name, probed in probe(
            pipeline, find_components(pipeline), sampling, sample, for_shapes=True
        ).items()
    }
    return {
        name: TorchEngine(PipelineComponent(name).module(pipeline), one) for name, one in signatures.items()
    }
