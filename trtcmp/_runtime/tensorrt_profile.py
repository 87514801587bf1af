"""Where an engine's time goes, from TensorRT's profiler and inspector."""

from collections import defaultdict
from statistics import median

from trtcmp._core.compiler.tensorrt_layers import EngineProfile, read_inspector
from trtcmp._core.device import cuda
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.tensorrt_engine import TensorRTEngine
from trtcmp._util.errors import StageError


def profile(engine: TensorRTEngine, inputs: Tensors, runs: int = 5) -> EngineProfile:
    """Measure each layer's median time over `runs` calls that follow a warm-up."""
    plan = engine.plan
    trt = plan.trt
    calls: list[dict[str, float]] = []

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            calls[-1][layer_name] += ms

    # A context of its own, because one with a profiler waits for the GPU in every call.
    binding = engine.bind(engine.shapes(inputs))
    context = binding.context
    try:
        engine.fill(binding, inputs)
        engine.execute(binding)
        context.profiler = Profiler()
        for _ in range(runs):
            calls.append(defaultdict(float))
            engine.execute(binding)
    finally:
        cuda.synchronize()
    plan.check(all(calls), "time the layers")
    times_ms = {name: median(call[name] for call in calls) for name in list(calls[-1])}
    try:
        result = read_inspector(trt, plan.engine, context, times_ms)
    except ValueError as error:
        raise StageError(f"{plan.path}: the engine inspector's answer is not JSON: {error}") from error
    plan.check(bool(result.layers), "describe the layers")
    return result
