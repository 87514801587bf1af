"""One graph to one plan, through Polygraphy. Runs in a process of its own.

Polygraphy chooses between TensorRT and TensorRT-RTX when it is first imported.
"""

import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trtcmp._bundle.manifest import Signature
from trtcmp._compiler.kernels import Listing
from trtcmp._compiler.listing import listing_of
from trtcmp._compiler.plan_file import deserialize
from trtcmp._compiler.targets import Toolchain
from trtcmp._compiler.tensorrt_layers import EngineProfile, read_inspector, read_log
from trtcmp._core.console import warn
from trtcmp._core.errors import StageError
from trtcmp._core.hardware import RTX, RTX_CAPABILITIES
from trtcmp._graph.files import load_graph, save_graph
from trtcmp._graph.weight_inputs import lift


def compile_plan(
    onnx: Path, plan: Path, signature: Signature, toolchain: Toolchain, timing_cache: Path | None
) -> Listing | None:
    """Write the plan, and return its kernels if the compiler told them."""
    with tempfile.TemporaryDirectory(dir=plan.parent) as scratch:
        source = Path(scratch, onnx.name) if signature.weights else onnx
        if signature.weights:
            lift(model := load_graph(onnx), signature.weights)
            save_graph(model, source)
        read_kernels = _compile(source, plan, signature, toolchain, timing_cache)
    try:
        chosen = read_kernels()
        return listing_of(chosen, load_graph(onnx).graph, signature.weights) if chosen.layers else None
    except Exception as error:  # the plan may have taken an hour, and runs without its listing
        warn(f"{onnx.name} has compiled, but its kernels cannot be listed: {type(error).__name__}: {error}")
        return None


def _compile(
    onnx: Path, plan: Path, signature: Signature, toolchain: Toolchain, timing_cache: Path | None
) -> Callable[[], EngineProfile]:
    """Write the plan, and return the way to read its kernels."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if toolchain.compiler == RTX else "0"
    from polygraphy.backend import trt as loaders
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    trt = importlib.import_module(toolchain.compiler)
    G_LOGGER.module_severity = G_LOGGER.INFO if os.environ.get("TRTCMP_DEBUG") else G_LOGGER.ERROR
    log: list[str] = []
    G_LOGGER.verbose = G_LOGGER.extra_verbose = log.append  # where Polygraphy sends TensorRT's messages
    profile = loaders.Profile()
    for spec in signature.inputs:
        least, tuned, most = (
            shape or spec.shape for shape in (spec.min_shape, spec.opt_shape, spec.max_shape)
        )
        profile.add(spec.name, least, tuned, most)
    cache = str(timing_cache) if timing_cache else None
    options: dict[str, Any] = {
        "profiles": [profile],
        "builder_optimization_level": toolchain.optimization_level,
        "profiling_verbosity": trt.ProfilingVerbosity.DETAILED,  # for `trtcmp inspect`
        "weight_streaming": toolchain.weight_streaming,
        "load_timing_cache": cache if timing_cache and timing_cache.exists() else None,
    }
    try:
        builder, network, parser = loaders.network_from_onnx_path(str(onnx), strongly_typed=True)
        layouts = {spec.name: getattr(trt.TensorFormat, spec.layout) for spec in signature.weights}
        for tensor in map(network.get_input, range(network.num_inputs)) if layouts else ():
            if tensor.name in layouts:
                tensor.allowed_formats = 1 << int(layouts[tensor.name])
        if toolchain.compiler == RTX:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            # It ignores a hardware compatibility level, and takes a list of GPUs instead.
            oldest = toolchain.oldest_gpu
            served = [each for each in RTX_CAPABILITIES if oldest and each >= oldest]
            capabilities = [divmod(each, 10) for each in served or [toolchain.capability]]
            config = CreateConfigRTX(compute_capabilities=capabilities, **options)(builder, network)
            config.clear_flag(trt.BuilderFlag.TF32)  # as for classic: FP32 is asked for where 10 bits fail
            if not toolchain.weight_streaming:  # the two do not compile together
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # so that a CUDA graph can hold it
            if not _stream_plan(trt, builder, network, config, plan):
                raise PolygraphyException("its own message is above")
            return partial(read_log, log)
        else:
            levels = {
                "same": trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY,
                "ampere-plus": trt.HardwareCompatibilityLevel.AMPERE_PLUS,
            }
            options["hardware_compatibility_level"] = levels.get(toolchain.hardware_compatible or "")
            options["version_compatible"] = toolchain.version_compatible
            config = loaders.CreateConfig(tf32=False, **options)(builder, network)
            parsed = (builder, network, parser)
            serialized = loaders.engine_bytes_from_network(parsed, config, save_timing_cache=cache)
            plan.write_bytes(serialized)
            return partial(
                _inspected, trt, loaders.get_trt_logger(), plan, toolchain.weight_streaming, signature
            )
    except PolygraphyException as error:
        raise StageError(
            f"{toolchain.compiler} could not compile {onnx.name} for {toolchain.target}: {error}"
        ) from None


def _inspected(
    trt: Any, logger: Any, plan: Path, weight_streaming: bool, signature: Signature
) -> EngineProfile:
    """At the bundle's own shapes. It has no layers if the GPU has no room to open the plan now."""
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = True  # this process has just compiled it
    if (engine := deserialize(trt, runtime, plan, weight_streaming)) is None:
        return read_log([])
    if engine.streamable_weights_size:
        engine.weight_streaming_budget_v2 = 0  # they may not fit, and nothing is run
    config = engine.create_runtime_config()
    config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    if context := engine.create_execution_context(config):
        for spec in signature.inputs:
            context.set_input_shape(spec.name, spec.shape)
    return read_inspector(trt, engine, context, {})


def _stream_plan(trt: Any, builder: Any, network: Any, config: Any, plan: Path) -> bool:
    """Polygraphy's loader would hold one more copy of the weights, but only it keeps a timing cache."""
    faults: list[OSError] = []

    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as fault:  # TensorRT would swallow it
                faults.append(fault)
                return -1

    with plan.open("wb") as file:
        built = builder.build_serialized_network_to_stream(network, config, Writer())
    if faults:
        raise faults[0]
    return built
