"""The operators that exports may hold, each with the types that classic TensorRT's parser takes for it.

Before adding one, read its row in docs/operators.md of onnx/onnx-tensorrt, at the oldest release that
pyproject.toml allows. A type is that of the data operand, or of the result where there is none.
"""

import onnx

_FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16"}
_NUMBERS = _FLOATS | {"INT32", "INT64"}
_GROUPS = {
    "Clip Conv Cos CumSum Einsum Erf Exp Gelu Gemm InstanceNormalization IsInf LayerNormalization Log "
    "MatMul QuantizeLinear Reciprocal Resize Sigmoid Sin Softmax Sqrt Tanh TRT_FP4DynamicQuantize": _FLOATS,
    "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Pow Range "
    "ReduceL2 ReduceMean ReduceSum Relu ScatterND Sub": _NUMBERS,
    "Cast Concat Constant ConstantOfShape Expand Flatten Gather Identity Reshape Shape Slice Split Squeeze "
    "Tile Transpose Trilu Unsqueeze Where": _NUMBERS | {"BOOL"},
    "And Not": {"BOOL"},
    "DequantizeLinear": {"INT8", "FLOAT8E4M3FN", "FLOAT4E2M1"},
}
CHECKED = {operator: types for names, types in _GROUPS.items() for operator in names.split()}
NEWEST_OPSET = 24
_CONSTANT_AXES = ("ReduceL2", "ReduceMean", "ReduceSum", "Squeeze", "Unsqueeze")


def unchecked_operators(bundle):
    """What the graphs under a folder hold that the parser is not known to take."""
    paths = sorted(bundle.rglob("*.onnx"))
    assert paths
    return {fault for path in paths for fault in _faults(onnx.load(path, load_external_data=False))}


def _faults(model):
    yield from (f"opset {each.version}" for each in model.opset_import if each.version > NEWEST_OPSET)
    graph = onnx.shape_inference.infer_shapes(model).graph
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values} | stored
    constants = stored.keys() | {node.output[0] for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        typed = node.output if node.op_type in ("Constant", "ConstantOfShape", "Where") else node.input
        dtype = onnx.TensorProto.DataType.Name(types.get(typed[0], 0))
        if dtype not in CHECKED.get(node.op_type, ()):
            yield f"{node.op_type} of {dtype}"
        if node.op_type in _CONSTANT_AXES and not constants.issuperset(node.input[1:]):
            yield f"{node.op_type} along computed axes"
