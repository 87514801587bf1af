"""Exports one component's unquantized graph, with PyTorch's outputs to check it against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from trtcmp._build.stages import GraphInfo
from trtcmp._bundle.calls import EXPECTED, Tensors, save_groups
from trtcmp._bundle.manifest import FIRST_FRAME, Pieces, Split
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.exporter.tracing import trace
from trtcmp._core.graph.decoder_rewrites import rewrite_decoder
from trtcmp._core.graph.files import save_graph
from trtcmp._core.graph.layers import FRAME_AXIS
from trtcmp._core.pipelines.calls import AS_REAL, TIMESTEP
from trtcmp._core.pipelines.components import PipelineComponent, run_call
from trtcmp._core.pipelines.family import family_of, run_module
from trtcmp._core.pipelines.offload import kept_on_host
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.pieces import PieceProbes, cutting_settings, probe_pieces, with_caches
from trtcmp._core.pipelines.probing import Probe, counted_layers, shapes_only
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.context_parallel import Forward, OneRank, survey, with_rank
from trtcmp._util.console import say
from trtcmp._util.errors import InputError


@dataclass(frozen=True)
class Export:
    """Traces a component at the bundle's shapes, and writes its graph in `folder`."""

    pipeline: Pipeline
    component: PipelineComponent
    dtype: str
    traced: Probe
    others: Mapping[str, Probe]  # real calls at other shapes: "small", or "least" and "most" of the ranges
    golden_call: Tensors  # a real call at the traced shapes, as "input/NAME" and "output/NAME"
    folder: Path

    def unsharded(self) -> GraphInfo:
        """Export the graph that one process runs."""
        self._save_expected()
        if self.component.role == "vae_decoder" and (in_pieces := self._in_pieces()):
            return in_pieces
        return self._write(self._method)

    def _in_pieces(self) -> GraphInfo | None:
        """Export a VAE's `decoder` alone, if `decode` calls it on several frames or tiles."""
        vae: Any = self.component.module(self.pipeline)
        with kept_on_host(self.pipeline, vae):
            forms = probe_pieces(vae, self.traced.call, {label: p.call for label, p in self.others.items()})
        if not forms:
            return None
        forward = partial(with_caches, partial(type(vae.decoder).forward, vae.decoder))

        def write(probes: PieceProbes, ending: str) -> GraphInfo:
            piece = replace(self, traced=probes.traced, others=probes.others)
            pieces = Pieces(whole=self.signature, settings=cutting_settings(vae), calls=probes.calls)
            return piece._write(forward, ending).with_(pieces=pieces)

        parts = {FIRST_FRAME: write(forms[1], f".{FIRST_FRAME}")} if forms[1:] else {}
        return write(forms[0], "").with_(parts=parts)

    def split(self, ranks: int, tensor_ranks: int) -> GraphInfo:
        """Export the graph that each of several ranks runs on its share of the tokens."""
        pipeline, component, module = self.pipeline, self.component, self.component.module(self.pipeline)
        split_points = survey(pipeline, component, [probe.call for probe in (self.traced, *self._ends)])
        traced, counted = with_rank(self.traced), OneRank(module, module, split_points, ranks, tensor_ranks)
        with shapes_only(), counted_layers(module) as (layers, shapes):
            run_call(pipeline, component, traced.call, counted)
        others = {label: with_rank(other) for label, other in self.others.items()}
        rank_export = replace(self, traced=replace(traced, shapes=shapes), others=others)
        rank_export._save_expected()
        signature = rank_export._write(
            OneRank(module, self._method, split_points, ranks, tensor_ranks)
        ).signature
        figures = Split(
            ranks=ranks,
            attention_exchange=" or ".join(sorted(counted.exchanges)) or None,
            exchanged_bytes=ranks * counted.sent_values * getattr(torch, self.dtype).itemsize,
            input_bytes=signature.input_bytes,
        )
        say(f"For each attention of the {component.name}, the ranks exchange {figures.attention_exchange}")
        macs = {name: layer.macs for name, layer in layers.items()}
        return GraphInfo(signature=signature, split=figures, macs=macs)

    @property
    def _ends(self) -> list[Probe]:
        """The probes at the two ends of the shape ranges, if there are any."""
        return [self.others[end] for end in ("least", "most") if end in self.others]

    @property
    def _method(self) -> Forward:
        """The class's own method, without the wrapper that offloading puts on the module."""
        module = self.component.module(self.pipeline)
        return partial(getattr(type(module), self.component.method), module)

    @property
    def _matching(self) -> dict[str, Probe]:
        """The other probes that the same graph can serve. Both ends of the ranges must be among them."""
        matching = {
            label: other for label, other in self.others.items() if _same_but_for_shapes(self.traced, other)
        }
        if self._ends and not {"least", "most"} <= matching.keys():
            raise InputError(
                f"{self.component.name} takes arguments that are fixed for one size, so it cannot have these "
                "ranges. Leave the shape ranges out, and build a bundle for each size."
            )
        return matching

    @property
    def signature(self) -> Signature:
        call, ends, fp32_inputs = self.traced.call, self._ends, family_of(self.pipeline).fp32_inputs
        return Signature(
            inputs=_specs(call.tensors, [end.call.tensors for end in ends], self.dtype, fp32_inputs),
            outputs=_specs(self.traced.outputs, [end.outputs for end in ends], self.dtype),
            constants=call.frozen(),
            scalars=call.scalars,
            result=self.traced.nesting,
        )

    def _write(self, forward: Forward, ending: str = "") -> GraphInfo:
        """Trace `forward`, write the graph with `ending` after its name, and describe it."""
        pipeline, component, module = self.pipeline, self.component, self.component.module(self.pipeline)
        calls = [probe.call.shapes() for probe in (self.traced, *self._matching.values())]
        sizes = {name: zip(*(shapes[name] for shapes in calls), strict=True) for name in calls[0]}
        free_axes = {
            name: [i for i, seen in enumerate(axes) if len({*seen}) > 1] for name, axes in sizes.items()
        }
        with (
            kept_on_host(pipeline, module),
            replaced(module, component.method, partial(run_module, module, forward)),
            family_of(pipeline).exporting(module),
        ):
            model = trace(module, component, self.traced, self.signature, self.dtype, free_axes)
        macs = self._rewrite_decoder(model) if component.role == "vae_decoder" else {}
        save_graph(model, self.folder / f"{component.name}{ending}.onnx")
        return GraphInfo(signature=self.signature, macs=macs)

    def _rewrite_decoder(self, model: ir.Model) -> dict[str, int]:
        """Make a decoder's graph faster, and return the multiply-adds that are left in each layer."""
        probes = [self.traced, *self._matching.values()]
        inputs = [tensor.shape for probe in probes for tensor in probe.call.tensors.values()]
        one_frame = all(len(shape) != 5 or shape[FRAME_AXIS] == 1 for shape in inputs)
        shapes = self.traced.shapes
        on_one_frame = {name for name in shapes if one_frame and shapes[name][FRAME_AXIS:][:1] == (1,)}
        shares = rewrite_decoder(model, shapes, on_one_frame)
        return {name: int(layer.macs * shares.get(name, 1)) for name, layer in self.traced.layers.items()}

    def _save_expected(self) -> None:
        """Write PyTorch's outputs, which the graph is checked against."""
        expected = {"own": self.golden_call}
        for label, other in self._matching.items():
            expected |= {f"{label}/input": other.call.tensors, f"{label}/output": other.outputs}
        save_groups(self.folder / EXPECTED, expected)


def check_split(
    pipeline: Pipeline, component: PipelineComponent, probe: Probe, ranks: int, tensor_ranks: int
) -> None:
    """Refuse a denoiser whose tokens cannot be split over `ranks`, or its weights over `tensor_ranks`."""
    if ranks > 1:
        survey(pipeline, component, [probe.call])
    heads = [probe.shapes[name][1] for name, layer in probe.layers.items() if layer.kind == "attention"]
    if heads and max(heads) < tensor_ranks:
        raise InputError(
            f"--tensor-parallel {tensor_ranks} gives each rank some attention heads, and the "
            f"{component.name} has only {max(heads)}. Give at most that, and use --context-parallel or "
            "--cfg-parallel for more GPUs."
        )


def _same_but_for_shapes(traced: Probe, other: Probe) -> bool:
    """Return whether one graph can serve both calls."""
    ndims = [{name: len(shape) for name, shape in probe.call.shapes().items()} for probe in (traced, other)]
    return (
        ndims[0] == ndims[1]
        and traced.call.frozen() == other.call.frozen()
        and traced.nesting == other.nesting
    )


def _specs(
    tensors: Tensors, ends: Sequence[Tensors], dtype: str, fp32: Sequence[str] = ()
) -> tuple[TensorSpec, ...]:
    """Describe a graph's inputs or outputs. `ends` holds the same tensors at the ends of the shape ranges."""
    specs = []
    for name, tensor in tensors.items():
        spec_dtype = dtype if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
        spec_dtype = "float32" if name in (TIMESTEP, *fp32) or name.endswith(AS_REAL) else spec_dtype
        spec = TensorSpec(name=name, dtype=spec_dtype, shape=tuple(tensor.shape))
        if ends and ends[0][name].shape != ends[1][name].shape:
            spec = spec.with_(min_shape=tuple(ends[0][name].shape), max_shape=tuple(ends[1][name].shape))
        specs.append(spec)
    return tuple(specs)
