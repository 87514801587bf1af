"""`trtcmp inspect` of an ONNX file that belongs to no bundle."""

import tempfile
from math import prod
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from trtcmp._bundle.manifest import Layer
from trtcmp._bundle.signature import Port, Signature, TensorSpec
from trtcmp._config.precisions import NAMES
from trtcmp._core.compiler.kernels import Listing, module_kernels, summarize
from trtcmp._core.compiler.plans import compile_in_worker, timing_cache_for
from trtcmp._core.compiler.targets import choose_toolchain, default_target
from trtcmp._core.graph.editing import before, operand
from trtcmp._core.graph.files import save_graph
from trtcmp._core.graph.layers import COMPUTE_OPS, LAYER, is_stored
from trtcmp._leaves.foreign import onnx_file
from trtcmp._leaves.inspection.inspection import (
    InspectedComponent,
    InspectedLayer,
    InspectedVariant,
    Inspection,
    shares,
    slow_layers,
)
from trtcmp._util.console import announced
from trtcmp._util.errors import TrtcmpError, some


def inspect_graph(path: Path) -> Inspection:
    """Describe a graph's tensors and layers, and its kernels too if it compiles as it is."""
    model = onnx_file.read_onnx(path)
    inputs, outputs = (tuple(map(_spec, side)) for side in onnx_file.ports(model, path))
    custom = onnx_file.custom_operators(model)
    model = onnx_file.standardized(model, path)
    layers = _tag_layers(model)
    quantized = onnx_file.quantized_layers(model)
    dtype, precision = onnx_file.main_dtype(model), onnx_file.narrowest(quantized.values())
    listing, reason = None, None
    if custom:
        reason = f"it has the custom operators {some(custom)}"
    elif any(-1 in spec.shape for spec in inputs):
        reason = "its inputs have no fixed size, which `trtcmp build --onnx` gives them"
    else:
        try:
            listing = _compiled(
                model, Signature(inputs=inputs, outputs=outputs, constants={}, result=None), precision
            )
        except TrtcmpError as error:
            reason = str(error).rstrip(".")
    component = InspectedComponent(
        onnx=path.name,
        dtype=dtype,
        precision=precision,
        ranks=1,
        plan=None,
        plan_bytes=None,
        inputs=inputs,
        outputs=outputs,
        shares=shares(layers, quantized),
        slow=slow_layers(layers, quantized),
        layers=tuple(
            InspectedLayer(
                **dict(layer), name=name, precision=quantized.get(name, NAMES[dtype]), scales={}, ran=None
            )
            for name, layer in layers.items()
        ),
        profile=None,
        profile_reason="a graph must be in a bundle to be timed",
        kernels=summarize(listing, layers, quantized) if listing else None,
        kernels_reason=None if listing else reason or "the compiler listed none",
        kernels_by_module=module_kernels(listing) if listing else {},
    )
    variant = InspectedVariant(
        precision=precision or NAMES[dtype],
        quantized_share=component.shares.quantized_macs,
        components={path.stem: component},
    )
    return Inspection(
        bundle=str(path), model=None, gpu=None, origins={}, notes=(), variants={path.stem: variant}
    )


def _spec(port: Port) -> TensorSpec:
    """Describe an input or output, with -1 for each axis that has no fixed size."""
    limits = ((1, 2),) if port.limits is None else port.limits
    return TensorSpec(name=port.name, dtype=port.dtype, shape=tuple(a if a == b else -1 for a, b in limits))


def _tag_layers(model: ir.Model) -> dict[str, Layer]:
    """Tag each product that has stored weights with its node's name, and describe it.

    The multiply-adds of all are 0 unless the size of every one's result can be inferred.
    """
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    layers = {}
    for node in (node for node in model.graph if node.op_type in COMPUTE_OPS):
        weight = before(
            operand(node, 1), "DequantizeLinear", "QuantizeLinear", "Cast", "Transpose", "Identity"
        )
        result, shape = node.outputs[0].shape, operand(node, 1).shape or weight.shape
        if not (is_stored(weight) and shape and shape.is_static()):
            continue
        is_transposed = node.op_type == "MatMul" or (
            node.op_type == "Gemm" and not node.attributes.get_int("transB")
        )
        weight_shape = shape.numpy()[:: -1 if is_transposed else 1]
        layers[node.metadata_props.setdefault(LAYER, str(node.name))] = Layer(
            kind="conv" if node.op_type == "Conv" else "linear",
            macs=prod(result.numpy()) * prod(weight_shape[1:]) if result and result.is_static() else 0,
            weight_shape=weight_shape,
            groups=node.attributes.get_int("group", 1) or 1,
        )
    all_known = all(layer.macs for layer in layers.values())
    return layers if all_known else {name: layer.with_(macs=0) for name, layer in layers.items()}


def _compiled(model: ir.Model, signature: Signature, precision: str | None) -> Listing | None:
    toolchain = choose_toolchain(default_target([precision] if precision else []))
    title = f"Compiling it for {toolchain.target} with {toolchain.compiler}"
    with tempfile.TemporaryDirectory(prefix="trtcmp-") as scratch, announced(title):
        save_graph(model, onnx := Path(scratch, "graph.onnx"))
        cache = timing_cache_for(toolchain, None)
        return compile_in_worker(title, onnx, onnx.with_suffix(".plan"), signature, toolchain, cache)
