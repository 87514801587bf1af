"""The operators that exports may hold, each with the types that classic TensorRT's parser takes for it.

Before adding one, read its row in docs/operators.md of onnx/onnx-tensorrt, at the oldest release that
pyproject.toml allows. A type is that of the data operand, or of the result where there is none.
"""

import onnx
import onnx_ir

from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.weight_inputs import lift

_FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16"}
_NUMBERS = _FLOATS | {"INT32", "INT64"}
_GROUPS = {
    "Clip Conv ConvTranspose Cos CumSum Einsum Erf Exp Gelu Gemm InstanceNormalization IsInf "
    "LayerNormalization Log MatMul QuantizeLinear Reciprocal Resize Sigmoid Sin Softmax Sqrt Tanh "
    "TRT_FP4DynamicQuantize": _FLOATS,
    "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Pow Range "
    "ReduceL2 ReduceMax ReduceMin ReduceMean ReduceSum Relu ScatterND Sub": _NUMBERS,
    "Cast Concat Constant ConstantOfShape Expand Flatten Gather Identity Reshape Shape Slice Split Squeeze "
    "Tile Transpose Trilu Unsqueeze Where": _NUMBERS | {"BOOL"},
    "DistCollective": _FLOATS,  # from TensorRT 11, which a split graph needs
    "And Not": {"BOOL"},
    "DequantizeLinear": {"INT8", "FLOAT8E4M3FN", "FLOAT4E2M1"},
}
CHECKED = {operator: types for names, types in _GROUPS.items() for operator in names.split()}
NEWEST_OPSET = 24
_CONSTANT_AXES = ("ReduceL2", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "Squeeze", "Unsqueeze")


def unchecked_operators(bundle):
    """What the graphs under a folder hold that the parser is not known to take."""
    paths = sorted(bundle.rglob("*.onnx"))
    assert paths
    models = [onnx.load(path, load_external_data=False) for path in paths]
    return {fault for model in (*models, *_with_weight_inputs(bundle)) for fault in _faults(model)}


def _with_weight_inputs(bundle):
    """The swappable graphs as the compiler gets them."""
    variants = open_bundle(bundle).manifest.variants.values() if (bundle / "manifest.json").exists() else ()
    for component in (component for variant in variants for component in variant.components.values()):
        if component.signature.weights:
            lift(model := load_graph(bundle / component.onnx), component.signature.weights)
            yield onnx_ir.to_proto(model)


def _faults(model):
    yield from (f"opset {opset.version}" for opset in model.opset_import if opset.version > NEWEST_OPSET)
    collectives = {node.name for node in model.graph.node if node.op_type == "DistCollective"}
    for node in (node for node in model.graph.node if node.name in collectives):  # which keep their type
        node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
    graph = onnx.shape_inference.infer_shapes(model).graph
    inputs = {value.name for value in graph.input}
    by_channel = {tensor.name for tensor in graph.initializer if tensor.dims}
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values} | stored
    constants = stored.keys() | {node.output[0] for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        typed = node.output if node.op_type in ("Constant", "ConstantOfShape", "Where") else node.input
        dtype = onnx.TensorProto.DataType.Name(types.get(typed[0], 0))
        operator = "DistCollective" if node.name in collectives else node.op_type
        if dtype not in CHECKED.get(operator, ()):
            yield f"{operator} of {dtype}"
        # NvInfer.h: dequantizing by channel is only for what is rooted at a constant.
        if operator == "DequantizeLinear" and node.input[0] in inputs and node.input[1] in by_channel:
            yield "DequantizeLinear of an input, by channel"
        if node.op_type in _CONSTANT_AXES and not constants.issuperset(node.input[1:]):
            yield f"{node.op_type} along computed axes"
