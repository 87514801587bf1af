"""Profiles a plan, layer by layer. It needs a GPU, and imports torch only to use it."""

from collections import defaultdict
from contextlib import closing
from typing import TYPE_CHECKING

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component
from trtcmp._bundle.signature import Signature
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.kernels import Listing, precisions
from trtcmp._core.compiler.tensorrt_layers import EngineProfile
from trtcmp._util.errors import InputError
from trtcmp._util.records import Record

if TYPE_CHECKING:
    import torch


class Ran(Record):
    """How one layer ran on the GPU."""

    precision: str
    time_ms: float | None  # a kernel that holds several layers is shared equally among them


def profile_component(
    bundle: Bundle, variant: str, component_name: str, part: Component | None = None
) -> tuple[EngineProfile, dict[str, Ran], Listing]:
    """Run a graph's plan on a golden call. Return its times by kernel and by module, and its listing."""
    from trtcmp._bundle.calls import golden_calls
    from trtcmp._core.compiler.compiler import listing_of
    from trtcmp._core.graph.files import load_graph
    from trtcmp._runtime.tensorrt_engine import TensorRTEngine
    from trtcmp._runtime.tensorrt_profile import profile

    component = part or bundle.manifest.variants[variant].components[component_name]
    if component.split:
        raise InputError("a split plan cannot be timed in one process")
    plan = plan_for_this_machine(bundle, component)
    graph = None if bundle.manifest.packed.slim else load_graph(bundle.file(component.onnx)).graph
    calls = [] if component.pieces else golden_calls(bundle, component_name)
    with closing(TensorRTEngine(bundle.file(plan.path), plan, component.signature)) as engine:
        engine_profile = profile(engine, calls[0].inputs if calls else _zeros(component.signature))
    listing, times_ms = (
        listing_of(engine_profile, graph, component.signature.weights),
        defaultdict[str, float](float),
    )
    for kernel in listing.kernels:
        for name in kernel.multiplies if kernel.time_ms is not None else ():
            times_ms[name] += (kernel.time_ms or 0) / len(kernel.multiplies)
    ran = {
        name: Ran(precision=precision, time_ms=times_ms.get(name))
        for name, precision in precisions(listing).items()
    }
    return engine_profile, ran, listing


def _zeros(signature: Signature) -> "dict[str, torch.Tensor]":
    """Make inputs for a graph that has no golden calls: one in a pack, or one for a piece of a decode."""
    import torch

    return {
        tensor.name: torch.zeros(tensor.shape, dtype=getattr(torch, tensor.dtype))
        for tensor in signature.inputs
    }
