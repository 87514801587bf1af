"""The reference graph of one component, and PyTorch's answers to check it with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import torch

from trtcmp._build.stages import GraphInfo
from trtcmp._bundle.calls import EXPECTED, Tensors, save_groups
from trtcmp._bundle.manifest import Signature, Split, TensorSpec
from trtcmp._core.exporter.tracing import trace
from trtcmp._core.graph.files import save_graph
from trtcmp._core.pipelines.calls import AS_REAL, TIMESTEP
from trtcmp._core.pipelines.components import PipelineComponent, run_call
from trtcmp._core.pipelines.family import family_of, run_module
from trtcmp._core.pipelines.offload import kept_on_host
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.probing import Probe, counted_layers, shapes_only
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.context_parallel import Forward, OneRank, survey, with_rank
from trtcmp._util.errors import InputError


@dataclass(frozen=True)
class Export:
    """Traces at the bundle's own shapes. `whole` and `split` return what the manifest says of the graph."""

    pipeline: Pipeline
    part: PipelineComponent
    dtype: str
    own: Probe
    others: Mapping[str, Probe]  # real calls at other shapes: "small", or "least" and "most" of the ranges
    control: Tensors  # a real call at the bundle's own, as "input/NAME" and "output/NAME"
    folder: Path

    def whole(self) -> GraphInfo:
        return GraphInfo(signature=self._write(self._method))

    def split(self, ranks: int) -> GraphInfo:
        """The graph of one rank of several."""
        pipeline, part, module = self.pipeline, self.part, self.part.module(self.pipeline)
        found = survey(pipeline, part, [each.call for each in (self.own, *self._ends)], ranks)
        own, counted = with_rank(self.own), OneRank(module, module, found, ranks)
        with shapes_only(), counted_layers(module) as (layers, shapes):
            run_call(pipeline, part, own.call, counted)
        others = {label: with_rank(other) for label, other in self.others.items()}
        of_a_rank = replace(self, own=replace(own, shapes=shapes), others=others)
        signature = of_a_rank._write(OneRank(module, self._method, found, ranks))
        figures = Split(
            ranks=ranks,
            exchanged_bytes=ranks * counted.sent_values * getattr(torch, self.dtype).itemsize,
            input_bytes=sum(prod(s.shape) * getattr(torch, s.dtype).itemsize for s in signature.inputs),
            macs={name: layer.macs for name, layer in layers.items()},
        )
        return GraphInfo(signature=signature, split=figures)

    @property
    def _ends(self) -> list[Probe]:
        return [self.others[end] for end in ("least", "most") if end in self.others]

    @property
    def _method(self) -> Forward:
        """The class's own, without the wrapper that offloading puts on the module."""
        module = self.part.module(self.pipeline)
        return partial(getattr(type(module), self.part.method), module)

    def _write(self, forward: Forward) -> Signature:
        pipeline, part, dtype, own, ends = self.pipeline, self.part, self.dtype, self.own, self._ends
        fitting = {label: other for label, other in self.others.items() if _same_but_for_shapes(own, other)}
        if ends and len(fitting) < len(self.others):
            raise InputError(
                f"{part.name} takes arguments that are fixed for one size, so it cannot have these ranges."
            )
        family, module = family_of(pipeline), part.module(pipeline)
        signature = Signature(
            inputs=_specs(own.call.tensors, [end.call.tensors for end in ends], dtype, family.fp32_inputs),
            outputs=_specs(own.outputs, [end.outputs for end in ends], dtype),
            constants=own.call.frozen(),
            scalars=own.call.scalars,
            result=own.nesting,
        )
        calls = [each.call.shapes() for each in (own, *fitting.values())]
        sizes = {name: zip(*(shapes[name] for shapes in calls), strict=True) for name in calls[0]}
        free_axes = {
            name: [i for i, seen in enumerate(axes) if len({*seen}) > 1] for name, axes in sizes.items()
        }
        plain = partial(run_module, module, forward)
        with kept_on_host(pipeline, module), replaced(module, part.method, plain), family.exporting(module):
            model = trace(module, part, own, signature, dtype, free_axes)
        save_graph(model, self.folder / f"{part.name}.onnx")

        expected = {"own": self.control}
        for label, other in fitting.items():
            expected |= {f"{label}/input": other.call.tensors, f"{label}/output": other.outputs}
        save_groups(self.folder / EXPECTED, expected)
        return signature


def check_split(pipeline: Pipeline, part: PipelineComponent, probe: Probe, ranks: int) -> None:
    """Refuse a denoiser whose tokens cannot be split over this many ranks."""
    survey(pipeline, part, [probe.call], ranks)


def _same_but_for_shapes(own: Probe, other: Probe) -> bool:
    ranks = [{name: len(shape) for name, shape in each.call.shapes().items()} for each in (own, other)]
    return ranks[0] == ranks[1] and own.call.frozen() == other.call.frozen() and own.nesting == other.nesting


def _specs(
    tensors: Tensors, ends: Sequence[Tensors], dtype: str, fp32: Sequence[str] = ()
) -> tuple[TensorSpec, ...]:
    specs = []
    for name, tensor in tensors.items():
        kind = dtype if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
        kind = "float32" if name in (TIMESTEP, *fp32) or name.endswith(AS_REAL) else kind
        spec = TensorSpec(name=name, dtype=kind, shape=tuple(tensor.shape))
        if ends and ends[0][name].shape != ends[1][name].shape:
            spec = spec.with_(min_shape=tuple(ends[0][name].shape), max_shape=tuple(ends[1][name].shape))
        specs.append(spec)
    return tuple(specs)
