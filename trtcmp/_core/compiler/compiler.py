"""Compiling one graph to a plan through Polygraphy, and listing its kernels by the model's layer names.

Polygraphy chooses between TensorRT and TensorRT-RTX when it is first imported.
"""

import importlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtcmp._bundle.manifest import Signature, WeightInput
from trtcmp._core.compiler.kernels import INPUTS, Kernel, Listing
from trtcmp._core.compiler.plan_file import deserialize
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.compiler.tensorrt_layers import EngineLayer, EngineProfile, read_inspector, read_log
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.layers import QUANTIZING_OPS, products
from trtcmp._core.graph.weight_inputs import lift, stacked_nodes
from trtcmp._util.console import warn
from trtcmp._util.errors import StageError
from trtcmp._util.hardware import RTX, RTX_CAPABILITIES

_NOT_KERNELS = ("wait", "signal", "shape_call", "NoOp", "Constant")
_GENERATED = "kgen"


def listing_of(
    profile: EngineProfile, graph: ir.Graph | None, weights: Sequence[WeightInput] = ()
) -> Listing:
    """Without the graph, which a slim bundle lacks, no kernel has a module."""
    stacked = stacked_nodes(graph, weights) if graph else {}
    layers = [
        layer.with_(onnx_nodes=tuple(own for node in layer.onnx_nodes for own in stacked.get(node, [node])))
        for layer in profile.layers
        if layer.type not in _NOT_KERNELS
    ]
    modules = products(graph) if graph else {}
    multiplied = _multiplied(layers, {str(node.name): name for node, name in modules.items()})
    follows, rounds_for = _owners(graph, modules) if graph else ({}, {})
    kernels = []
    owners: tuple[str, ...] = (INPUTS,)
    for at, layer in enumerate(layers):
        followed = [follows[node] for node in layer.onnx_nodes if node in follows]
        rounded = [rounds_for[node] for node in layer.onnx_nodes if node in rounds_for]
        # A kernel that only changes a layout names no node, and goes with the one before it.
        owners = tuple(dict.fromkeys(multiplied[at] or followed or rounded or owners))
        kernels.append(
            Kernel(
                **layer.model_dump(
                    include={"name", "precision", "activation_bytes", "weight_bytes", "time_ms"}
                ),
                multiplies=tuple(dict.fromkeys(multiplied[at])),
                fused_attention=layer.role == "fused attention",
                modules=owners,
            )
        )
    return Listing(kernels=tuple(kernels), scratch_bytes=profile.scratch_bytes)


def _multiplied(layers: list[EngineLayer], modules: dict[str, str]) -> dict[int, list[str]]:
    """Kernels that round a product's input or scale its result name it too. They are generated ones."""
    naming = defaultdict(list)
    for at, layer in enumerate(layers):
        for node in layer.onnx_nodes:
            if node in modules and layer.role != "reformat":
                naming[node].append(at)
    found = defaultdict(list)
    for node, places in naming.items():
        sure = [at for at in places if layers[at].type != _GENERATED or layers[at].role == "fused attention"]
        for at in sure or [max(places, key=lambda at: layers[at].weight_bytes or 0)]:
            found[at].append(modules[node])
    return found


def _owners(graph: ir.Graph, modules: dict[ir.Node, str]) -> tuple[dict[str, str], dict[str, str]]:
    """For Q/DQ, the module that it rounds for. For any other node, the last module that it depends on.

    A quantize that fuses into a norm costs nothing, while a bias that no longer fuses into its product does.
    """
    latest: dict[ir.Node | None, tuple[int, str]] = {None: (-1, INPUTS)}
    for place, node in enumerate(graph):
        sources = [value.producer() for value in node.inputs if value and node.op_type != "Shape"]
        inherited = max(latest[source] for source in (None, *sources))
        latest[node] = (place, modules[node]) if node in modules else inherited
    served = dict(modules)
    for node in reversed(graph):
        if user := next((user for user in node.successors() if user in served), None):
            served.setdefault(node, served[user])
    return (
        {str(node.name): latest[node][1] for node in graph if node.op_type not in QUANTIZING_OPS},
        {str(node.name): name for node, name in served.items() if node.op_type in QUANTIZING_OPS},
    )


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
