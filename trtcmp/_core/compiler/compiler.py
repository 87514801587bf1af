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
from types import ModuleType
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from trtcmp._bundle.signature import Signature, WeightInput
from trtcmp._core.compiler.kernels import INPUTS, Kernel, Listing
from trtcmp._core.compiler.plan_file import deserialize
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.compiler.tensorrt_layers import (
    EngineLayer,
    EngineProfile,
    dynamic_shapes,
    read_inspector,
    read_log,
)
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.layers import QUANTIZING_OPS, products
from trtcmp._core.graph.weight_inputs import lift, stacked_nodes
from trtcmp._util.console import warn
from trtcmp._util.errors import StageError
from trtcmp._util.hardware import RTX, RTX_CAPABILITIES

if TYPE_CHECKING:
    import tensorrt

_NOT_KERNELS = ("wait", "signal", "shape_call", "NoOp", "Constant")
_GENERATED = "kgen"  # the layer type of a kernel that TensorRT generates, and does not take from a library


def compile_plan(
    onnx: Path, plan: Path, signature: Signature, toolchain: Toolchain, timing_cache: Path | None
) -> Listing | None:
    """Write the plan, and return its kernels if the compiler reports them."""
    with tempfile.TemporaryDirectory(dir=plan.parent) as scratch:
        source = Path(scratch, onnx.name) if signature.weights else onnx
        if signature.weights:
            lift(model := load_graph(onnx), signature.weights)
            save_graph(model, source)
        read_kernels = _compile(source, plan, signature, toolchain, timing_cache)
    try:
        profile = read_kernels()
        return listing_of(profile, load_graph(onnx).graph, signature.weights) if profile.layers else None
    except Exception as error:  # the plan may have taken an hour, and runs without its listing
        warn(f"{onnx.name} has compiled, but its kernels cannot be listed: {type(error).__name__}: {error}")
        return None


def _compile(
    onnx: Path, plan: Path, signature: Signature, toolchain: Toolchain, timing_cache: Path | None
) -> Callable[[], EngineProfile]:
    """Write the plan, and return a function that reads its kernels."""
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
    options: dict[str, object] = {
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
            served = [capability for capability in RTX_CAPABILITIES if oldest and capability >= oldest]
            capabilities = [divmod(capability, 10) for capability in served or [toolchain.capability]]
            config = CreateConfigRTX(compute_capabilities=capabilities, **options)(builder, network)
            config.clear_flag(trt.BuilderFlag.TF32)  # as for classic: FP32 is asked for where 10 bits fail
            if not toolchain.weight_streaming:  # the two do not compile together
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # so that a CUDA graph can hold it
            if not _stream_plan(trt, builder, network, config, plan):
                raise PolygraphyException("its own message is above")
            return lambda: read_log(log, dynamic_shapes(network, signature.inputs), signature.inputs)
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
    trt: ModuleType, logger: "tensorrt.ILogger", plan: Path, weight_streaming: bool, signature: Signature
) -> EngineProfile:
    """Read a plan's layers at the bundle's shapes. There are none if the GPU has no room to open it now."""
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


def _stream_plan(
    trt: Any,
    builder: "tensorrt.Builder",
    network: "tensorrt.INetworkDefinition",
    config: "tensorrt.IBuilderConfig",
    plan: Path,
) -> bool:
    """Compile straight into the plan's file, and return whether that succeeded.

    Polygraphy's loader would hold one more copy of the weights. Classic TensorRT still uses that loader,
    because only it keeps a timing cache.
    """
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


def listing_of(
    profile: EngineProfile, graph: ir.Graph | None, weights: Sequence[WeightInput] = ()
) -> Listing:
    """Return the engine's kernels, each with the model's modules that it works for.

    Without the graph, which a slim bundle lacks, no kernel has a module.
    """
    stacked = stacked_nodes(graph, weights) if graph else {}
    layers = [
        layer.with_(
            onnx_nodes=tuple(original for node in layer.onnx_nodes for original in stacked.get(node, [node]))
        )
        for layer in profile.layers
        if layer.type not in _NOT_KERNELS
    ]
    modules = products(graph) if graph else {}
    multiplied = _multiplied_modules(layers, {str(node.name): name for node, name in modules.items()})
    upstream, quantized_for = _owners(graph, modules) if graph else ({}, {})
    listed = []
    owners: tuple[str, ...] = (INPUTS,)
    for index, layer in enumerate(layers):
        followed = [upstream[node] for node in layer.onnx_nodes if node in upstream]
        rounded = [quantized_for[node] for node in layer.onnx_nodes if node in quantized_for]
        # A kernel that only changes a layout names no node, and goes with the one before it.
        owners = tuple(dict.fromkeys(multiplied[index] or followed or rounded or owners))
        listed.append(
            Kernel(
                **layer.model_dump(
                    include={"name", "precision", "activation_bytes", "weight_bytes", "time_ms"}
                ),
                multiplies=tuple(dict.fromkeys(multiplied[index])),
                fused_attention=layer.role == "fused attention",
                modules=owners,
            )
        )
    return Listing(kernels=tuple(listed), scratch_bytes=profile.scratch_bytes)


def _multiplied_modules(layers: list[EngineLayer], modules: dict[str, str]) -> dict[int, list[str]]:
    """Return the modules whose matrix product or convolution each kernel computes, by kernel index.

    A generated kernel that only quantizes a product's input or scales its result names the product's node
    too, so it counts only if no other kernel does.
    """
    kernels_by_node = defaultdict(list)
    for index, layer in enumerate(layers):
        for node in layer.onnx_nodes:
            if node in modules and layer.role != "reformat":
                kernels_by_node[node].append(index)
    by_kernel = defaultdict(list)
    for node, indices in kernels_by_node.items():
        certain = [
            index
            for index in indices
            if layers[index].type != _GENERATED or layers[index].role == "fused attention"
        ]
        for index in certain or [max(indices, key=lambda index: layers[index].weight_bytes or 0)]:
            by_kernel[index].append(modules[node])
    return by_kernel


def _owners(graph: ir.Graph, modules: dict[ir.Node, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Assign each node to a module, and return two maps by node name.

    The first gives each ordinary node the last module that it depends on. The second gives each Q/DQ node the
    module that it quantizes for. They are apart because a quantize that fuses into a norm costs nothing,
    while a bias that no longer fuses into its product does.
    """
    latest: dict[ir.Node | None, tuple[int, str]] = {None: (-1, INPUTS)}
    for index, node in enumerate(graph):
        sources = [value.producer() for value in node.inputs if value and node.op_type != "Shape"]
        inherited = max(latest[source] for source in (None, *sources))
        latest[node] = (index, modules[node]) if node in modules else inherited
    consumer_of = dict(modules)
    for node in reversed(graph):
        if user := next((user for user in node.successors() if user in consumer_of), None):
            consumer_of.setdefault(node, consumer_of[user])
    return (
        {str(node.name): latest[node][1] for node in graph if node.op_type not in QUANTIZING_OPS},
        {str(node.name): name for node, name in consumer_of.items() if node.op_type in QUANTIZING_OPS},
    )
