"""Choosing a runtime, and opening a variant's engines on it. Only the latter imports torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component, Variant
from trtcmp._config.precisions import NVFP4
from trtcmp._core.compiler.compatibility import lacking_precision, plan_for_this_machine
from trtcmp._util import hardware
from trtcmp._util.errors import InputError, choose

if TYPE_CHECKING:
    import torch

    from trtcmp._runtime.engine import Engine, Peers

TENSORRT, ONNXRUNTIME = "tensorrt", "onnxruntime"
RUNTIMES = ("auto", TENSORRT, ONNXRUNTIME)


def choose_runtime(name: str) -> str:
    """Resolve --runtime. "auto" is TensorRT wherever there is a GPU, with no fallback if that then fails."""
    runtime, gpu = choose("runtime", name, RUNTIMES), hardware.find_gpu()
    if runtime == TENSORRT and gpu is None:
        raise InputError(
            "--runtime tensorrt needs an NVIDIA GPU, and none was found. Check the driver (and `--gpus all` "
            "under Docker), or judge the ONNX graphs with --runtime onnxruntime."
        )
    return (TENSORRT if gpu else ONNXRUNTIME) if runtime == "auto" else runtime


def runtime_device(runtime: str) -> "torch.device":
    import torch

    from trtcmp._core.device import cuda

    if runtime == TENSORRT and not cuda.available():
        raise InputError(
            f"There is a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build "
            "of torch that suits the driver, or pass --runtime onnxruntime."
        )
    return cuda.device() if runtime == TENSORRT else torch.device("cpu")


def why_unrunnable(variant: Variant, runtime: str) -> str | None:
    """Say why no plan of this variant could run here, however it was compiled, or return None."""
    if runtime != TENSORRT and not all(graph.has_graph for graph in variant.graphs):
        return "it is a finished plan with no graph, so it runs only with TensorRT on a GPU."
    if runtime == TENSORRT and (gpu := hardware.find_gpu()) and (lacking := lacking_precision(variant, gpu)):
        return (
            f"this GPU ({gpu.target}) has no {lacking.name.upper()}, which needs sm{lacking.oldest_gpu} "
            "or later. Choose or build a variant in another precision."
        )
    return None


def is_emulated(variant: Variant, runtime: str) -> bool:
    """Tell whether NVFP4 is emulated: ONNX Runtime lacks it, and gets standard operators that round alike."""
    return runtime == ONNXRUNTIME and any(
        NVFP4.name in c.quantized.values() for c in variant.components.values()
    )


def files_to_run(bundle: Bundle, variant: str, runtime: str) -> dict[str, str]:
    """Check each file that the runtime would run, and return their hashes by path."""
    record = bundle.manifest.variants[variant]
    paths = [record.skipping.path] if record.skipping else []
    for component in record.graphs:
        on_gpu = runtime == TENSORRT
        paths += (
            [plan_for_this_machine(bundle, component).path] if on_gpu else [component.onnx, component.data]
        )
        paths += component.weight_paths()
    for path in paths:
        bundle.file(path)
    return {path: bundle.manifest.files[path].sha256 for path in paths}


def open_engine(
    bundle: Bundle,
    component: Component,
    runtime: str,
    leave_bytes: int | None = None,
    team: "Peers | None" = None,
) -> "Engine":
    """Open one component, and fill its weight buffers if it has any.

    A plan that streams its weights leaves `leave_bytes` of the GPU free. A split graph needs its `team`.
    """
    engine = _bare_engine(bundle, component, runtime, leave_bytes, team)
    if component.foreign and not component.has_graph:
        from trtcmp._runtime.bound_engine import BoundEngine

        return BoundEngine(engine, component.foreign)
    if component.signature.weights:
        from trtcmp._runtime.engine_weights import stored_weights

        stored = stored_weights(bundle, component)
        for name, buffer in engine.weights.items():
            buffer.copy_(stored[name])
    return engine


def _bare_engine(
    bundle: Bundle, component: Component, runtime: str, leave_bytes: int | None, team: "Peers | None"
) -> "Engine":
    if runtime == TENSORRT:
        from trtcmp._runtime.tensorrt_engine import TensorRTEngine

        plan = plan_for_this_machine(bundle, component)
        return TensorRTEngine(
            bundle.file(plan.path), plan, component.signature, leave_bytes, team and team.communicator()
        )
    from trtcmp._runtime.onnx_engine import OnnxEngine

    bundle.file(component.data)
    return OnnxEngine(bundle.file(component.onnx), component.signature, team.exchange if team else None)


@contextmanager
def open_engines(
    bundle: Bundle,
    variant: str,
    runtime: str,
    open_shared: Callable[..., "Engine | None"] | None = None,
    vae: "torch.nn.Module | None" = None,
) -> Iterator[dict[str, "Engine"]]:
    """Open all of a variant's engines. `open_shared` opens a component on several ranks, if it can be.

    A decoder that works in pieces needs the pipeline's `vae`, to cut and join them.
    """
    from trtcmp._core.device.memory import sharing_the_gpu
    from trtcmp._runtime.piecewise_decoder import PiecewiseDecoder

    with ExitStack() as stack:
        components = bundle.manifest.variants[variant].components
        order = (
            sharing_the_gpu(bundle, variant) if runtime == TENSORRT else ((name, 0) for name in components)
        )
        engines = {}
        for name, leave_bytes in order:
            component = components[name]
            if open_shared and (shared := open_shared(name, leave_bytes, vae)):
                engines[name] = stack.enter_context(closing(shared))
                continue
            opened = {
                graph.onnx: stack.enter_context(closing(open_engine(bundle, graph, runtime, leave_bytes)))
                for graph in component.graphs_of_one_rank
            }
            engines[name] = opened[component.onnx]
            if component.pieces:
                assert vae is not None
                engines[name] = PiecewiseDecoder(vae, component, opened)
        yield {name: engines[name] for name in components}
