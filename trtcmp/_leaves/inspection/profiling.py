"""What TensorRT made of each of the model's layers. Needs a GPU, and imports torch only to use it."""

from contextlib import closing
from typing import TYPE_CHECKING

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Signature
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.kernels import Listing, precisions
from trtcmp._core.compiler.tensorrt_layers import EngineProfile
from trtcmp._util.errors import InputError
from trtcmp._util.records import Record

if TYPE_CHECKING:
    import torch


class Ran(Record):
    precision: str
    time_ms: float | None  # a kernel that holds several layers is shared equally among them


def profile_component(
    bundle: Bundle, variant: str, part: str
) -> tuple[EngineProfile, dict[str, Ran], Listing]:
    """The shipped plan on one of the bundle's stored calls: timed by kernel and by module, and listed."""
    from trtcmp._bundle.calls import control_calls
    from trtcmp._core.compiler.compiler import listing_of
    from trtcmp._core.graph.files import load_graph
    from trtcmp._runtime.tensorrt_engine import TensorRTEngine
    from trtcmp._runtime.tensorrt_profile import profile

    component = bundle.manifest.variants[variant].components[part]
    if component.split:
        raise InputError("a split plan cannot be timed in one process")
    plan = plan_for_this_machine(bundle, component)
    graph = None if bundle.manifest.packed.slim else load_graph(bundle.file(component.onnx)).graph
    calls = control_calls(bundle, part)
    with closing(TensorRTEngine(bundle.file(plan.path), plan, component.signature)) as engine:
        found = profile(engine, calls[0].inputs if calls else _zeros(component.signature))
    listing, times_ms = listing_of(found, graph, component.signature.weights), dict[str, float]()
    for kernel in listing.kernels:
        for name in kernel.multiplies if kernel.time_ms is not None else ():
            times_ms[name] = times_ms.get(name, 0) + (kernel.time_ms or 0) / len(kernel.multiplies)
    ran = {
        name: Ran(precision=each, time_ms=times_ms.get(name)) for name, each in precisions(listing).items()
    }
    return found, ran, listing


def _zeros(signature: Signature) -> "dict[str, torch.Tensor]":
    """The inputs for a pack that has no stored calls."""
    import torch

    return {spec.name: torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in signature.inputs}
