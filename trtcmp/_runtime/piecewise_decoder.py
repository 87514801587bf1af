"""A VAE's decoder whose graphs take one frame or tile at a time. _core/pipelines/pieces.py explains why."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from trtcmp._bundle.manifest import FIRST_FRAME, Component
from trtcmp._bundle.signature import Signature
from trtcmp._core.graph.layers import FRAME_AXIS
from trtcmp._core.pipelines.calls import Call, join_result, split_result
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.pieces import RESULT, decode_with, form_of
from trtcmp._runtime.engine import Engine, Tensors

RunGraph = Callable[[Component, Tensors], Tensors]  # runs one of a component's graphs


def decode_in_pieces(
    vae: Any, component: Component, run_graph: RunGraph, inputs: Tensors
) -> dict[str, torch.Tensor]:
    """Answer a call of the VAE's `decode`. The VAE cuts the latents as it did in the build."""
    assert component.pieces is not None
    whole, first = component.pieces.whole, component.parts.get(FIRST_FRAME)
    first_form = first and form_of({spec.name: spec.shape for spec in first.signature.inputs})

    def answer(piece: Call) -> Mapping[str, object]:
        graph = first if first and form_of(piece.shapes()) == first_form else component
        outputs = run_graph(graph, with_full_caches(graph.signature, piece.tensors))
        answered = join_result(outputs, graph.signature.result)
        # The caches go straight into the next call, but that call overwrites the frames, which the VAE keeps.
        latents = next(iter(piece.tensors.values()))
        frames = tree_map_only(torch.Tensor, lambda t: t.to(latents, copy=True), answered[RESULT])
        return {**answered, RESULT: frames}

    with ExitStack() as stack:
        for name, value in component.pieces.settings.items():
            stack.enter_context(replaced(vae, name, value))
        tensors = {name: tensor.to(vae.device, vae.dtype) for name, tensor in inputs.items()}
        stack.enter_context(torch.no_grad())
        return split_result(decode_with(vae, Call(tensors, whole.constants, whole.scalars), answer))[0]


def with_full_caches(signature: Signature, tensors: Tensors) -> Tensors:
    """Put frames of zeros before each cache that is too short, or in the place of one that is missing."""
    latents_spec, *other_specs = signature.inputs
    latents, full = tensors[latents_spec.name], dict(tensors)
    for spec in other_specs:
        if spec.name not in tensors:  # its batch, height and width follow those of the latents
            sizes = zip(spec.shape, latents.shape, latents_spec.shape, strict=True)
            full[spec.name] = latents.new_zeros([size * actual // built for size, actual, built in sizes])
        elif len(spec.shape) == 5 and (missing := spec.shape[FRAME_AXIS] - full[spec.name].shape[FRAME_AXIS]):
            full[spec.name] = functional.pad(full[spec.name], (0, 0, 0, 0, missing, 0))
    return full


class PiecewiseDecoder:
    """An `Engine` for the whole of `decode`, made of the engines of a component's graphs, by their paths."""

    uncapturable: str | None = "the VAE's own code runs between its pieces"

    def __init__(self, vae: torch.nn.Module, component: Component, engines: Mapping[str, Engine]) -> None:
        self._vae, self._component, self._engines = vae, component, engines
        self.signature, self.device = component.call_signature, engines[component.onnx].device
        self.weights: Tensors = {}
        sizes = [engine.memory_bytes for engine in engines.values()]
        self.memory_bytes = None if None in sizes else sum(filter(None, sizes))
        self.streamed_bytes = sum(engine.streamed_bytes for engine in engines.values())

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        return decode_in_pieces(
            self._vae, self._component, lambda graph, piece: self._engines[graph.onnx].run(piece), inputs
        )

    enqueue = run

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
