"""Refusing options that the engines cannot serve, before any is opened: they answer with zeros."""

from contextlib import nullcontext
from typing import Any

import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS, Signature, TensorSpec
from trtcmp._engines.engine import Tensors
from trtcmp._inputs.sampling import Sample
from trtcmp._pipelines.parts import DENOISERS
from trtcmp._pipelines.probing import Stop, try_out
from trtcmp._runner.branches import Branches, Outputs
from trtcmp._runner.spec import Spec
from trtcmp._runner.swap import prediction_shape, swapped_in


def check_requests(pipeline: Any, spec: Spec, sample: Sample) -> None:
    """The pipeline runs until it calls a denoiser, or until both guidance branches are at work."""
    branches, last = (Branches(spec.bundle), MAIN_DENOISERS) if spec.cfg_parallel else (None, DENOISERS)
    engines: Any = {
        name: _Blank(each.signature, denoises=name in DENOISERS, stops=name in last)
        for name, each in spec.variant.components.items()
    }
    with (
        swapped_in(pipeline, engines, branches=branches),
        branches.batch(spec.sampling.batch_size) if branches else nullcontext(),
    ):
        try_out(pipeline, spec.sampling, sample)


class _Blank:
    def __init__(self, signature: Signature, *, denoises: bool, stops: bool) -> None:
        self.signature, self._denoises, self._stops = signature, denoises, stops

    def run(self, inputs: Tensors) -> Outputs:
        if self._stops:
            raise Stop
        self.start(inputs)
        return self.finish()

    def start(self, inputs: Tensors) -> None:
        self._inputs = inputs

    def finish(self) -> Outputs:
        return {spec.name: torch.zeros(self._shape(spec)) for spec in self.signature.outputs}

    def _shape(self, output: TensorSpec) -> list[int]:
        """Where a text encoder's batch or length is free, it is that of its input."""
        if self._denoises:
            return prediction_shape(self.signature, output, self._inputs)
        tokens = next(iter(self._inputs.values()))
        ends = zip(output.min_shape or output.shape, output.max_shape or output.shape, strict=True)
        return [
            tokens.shape[min(axis, 1)] if least < most else least for axis, (least, most) in enumerate(ends)
        ]
