"""Reading an ONNX file that another tool wrote, and putting it in the form that a bundle's graphs have."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass, ShapeInferencePass

from trtcmp._bundle.signature import Port
from trtcmp._config.precisions import NAMES, PRECISIONS
from trtcmp._core.graph.editing import DTYPES, add_constant, retype, tensor_of
from trtcmp._core.graph.files import stored_bytes, tensors_of
from trtcmp._core.graph.layers import COMPUTE_OPS, QUANTIZING_OPS, quantized_nodes
from trtcmp._util.errors import InputError, some

_OPSET = 20  # an older graph is converted to it, since FP8 and trtcmp's own nodes need it
_IR_VERSION = 10  # the first with metadata on nodes
_MAX_BYTES = 2**31  # protobuf's limit
# ModelOpt's names for FP8's quantization. TensorRT reads them as the standard operators.
_FP8_OPERATORS = {"TRT_FP8QuantizeLinear": "QuantizeLinear", "TRT_FP8DequantizeLinear": "DequantizeLinear"}
_OF_ONE_TYPE = (*COMPUTE_OPS, "Add", "Sub", "Mul", "Div", "Concat", "LayerNormalization")
_FP8 = ir.DataType.FLOAT8E4M3FN
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {ir.DataType.DOUBLE: "float32"}


def read_onnx(path: Path) -> ir.Model:
    """Load a graph without its weights. Refuse one whose weights are missing or outside its folder."""
    if not path.is_file():
        advice = "Give the .onnx file in it" if path.is_dir() else "Check the path"
        raise InputError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. {advice}.")
    try:
        model = ir.load(path, format="protobuf") if path.stat().st_size < _MAX_BYTES else None
    except (DecodeError, ValueError):
        model = None
    if model is None or not len(model.graph):
        raise InputError(
            f"{path} is not an ONNX graph, or is cut short. Give a plan as --plan. If the file is a pointer "
            "of Git LFS, run `git lfs pull`."
        )
    data_files(model, path)
    return model


def data_files(model: ir.Model, path: Path) -> list[Path]:
    """Return the files that hold the graph's weights, after checking that each is whole and may be read."""
    # In the Hub's cache, every file is a link into one folder of blobs.
    folders, sizes = (path.parent.resolve(), path.resolve().parent), dict[Path, int]()
    for tensor in (tensor for tensor in tensors_of(model) if isinstance(tensor, ir.ExternalTensor)):
        location = Path(tensor.location)
        if (file := path.parent / location) not in sizes:
            is_plain = not location.is_absolute() and ".." not in location.parts and "\0" not in str(location)
            if not (is_plain and any(map(file.resolve().is_relative_to, folders))):
                raise InputError(
                    f"{path} looks for weights in {str(location)!r}, which is outside its folder."
                )
            if not file.is_file():
                raise InputError(
                    f"{path} keeps weights in {location}, which is missing. Copy that beside it."
                )
            sizes[file] = file.stat().st_size
        if not 0 <= (tensor.offset or 0) <= sizes[file] - tensor.nbytes:
            raise InputError(f"{file} is cut short: it ends before {tensor.name}. Copy it again.")
    return sorted(sizes)


def custom_operators(model: ir.Model) -> list[str]:
    """Name the operators that are neither ONNX's own, nor among TensorRT's that trtcmp can run anywhere."""
    functions = {(function.domain, function.name) for function in model.functions.values()}

    def is_known(node: ir.Node) -> bool:
        if node.domain == "trt":
            return node.op_type in (*_FP8_OPERATORS, *QUANTIZING_OPS)
        return (node.domain, node.op_type) in functions or (not node.domain and onnx.defs.has(node.op_type))

    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = (node for body in bodies for node in body.all_nodes() if not is_known(node))
    return sorted({f"{node.domain}::{node.op_type}".lstrip(":") for node in nodes})


def refuse_custom_operators(model: ir.Model, path: Path) -> None:
    if operators := custom_operators(model):
        raise InputError(
            f"{path} has the custom operators {some(operators)}, which need a plugin or a particular "
            "runtime. Export it without them, as Optimum does with no --optimize."
        )


def ports(model: ir.Model, path: Path) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Return the graph's inputs and its outputs. An input that has a stored value is a weight."""

    def port(value: ir.Value) -> Port:
        if value.dtype not in _DTYPE_NAMES:
            raise InputError(f"{path}'s {value.name} is of the type {value.type}, which no pipeline passes.")
        sizes = [size if isinstance(size, int) and size > 0 else None for size in value.shape or ()]
        limits = tuple((size, size) if size else (1, sys.maxsize) for size in sizes)
        symbol = getattr(value.shape[0], "value", None) if value.shape else None
        return Port(
            name=str(value.name),
            dtype=_DTYPE_NAMES[value.dtype],
            limits=None if value.shape is None else limits,
            first_axis=symbol,
        )

    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return tuple(map(port, inputs)), tuple(map(port, model.graph.outputs))


def standardized(model: ir.Model, path: Path) -> ir.Model:
    """Return a graph that computes the same, in the standard operators of one opset, with typed values."""
    if model.functions:
        InlinePass()(model)
    _hold_small_tensors(model)
    if model.opset_imports.get("", _OPSET) < _OPSET:
        model = _converted(model, path)
    graph, model.ir_version = model.graph, max(model.ir_version, _IR_VERSION)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    graph.sort()
    NameFixPass()(model)
    for node in graph.all_nodes():
        node.doc_string = None  # an exporter notes the paths of the source files here, and in the metadata
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
        if node.op_type in _FP8_OPERATORS:
            node.resize_inputs(3)
            node.replace_input_with(2, add_constant(graph, "trtcmp.fp8_zero", np.zeros((), _FP8.numpy())))
            node.op_type = _FP8_OPERATORS[node.op_type]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.domain = ""
        for value in node.outputs:
            value.shape = None
            value.type = value.type if value.is_graph_output() or node.domain else None
    if not any(node.domain for node in graph.all_nodes()):
        model.opset_imports.pop("trt", None)
    retype(graph, (ir.DataType.DOUBLE,), ir.DataType.FLOAT)  # TensorRT has no FP64
    RemoveUnusedNodesPass()(model)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    return model


def refuse_mixed_types(model: ir.Model, path: Path) -> None:
    """Refuse a `standardized` graph that only a weakly typed compiler would take."""
    for node in (node for node in model.graph if node.op_type in _OF_ONE_TYPE):
        if len(types := {value.dtype.name for value in node.inputs if value and value.dtype}) > 1:
            raise InputError(
                f"{path} mixes {' and '.join(sorted(types))} in {node.name}, and plans are strongly "
                "typed. With ModelOpt, set the quantizers' trt_high_precision_dtype to the model's type."
            )


def _hold_small_tensors(model: ir.Model) -> None:
    """Read into memory the tensors that a bundle does not keep in a data file: all but the main weights."""

    def held(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        content = stored_bytes(tensor).tobytes()
        proto = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=int(tensor.dtype), raw_data=content)
        return ir.serde.deserialize_tensor(proto)

    for graph in model.graphs():
        for value in graph.initializers.values():
            is_small = graph is not model.graph or tensor_of(value).nbytes <= 1024
            if is_small and isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = held(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, held(attribute.value))


def _converted(model: ir.Model, path: Path) -> ir.Model:
    """Convert a graph to a newer opset. ONNX's converter does not get the weights, which may be large."""
    weights = {
        name: tensor_of(value)
        for name, value in model.graph.initializers.items()
        if tensor_of(value).nbytes > 1024
    }
    for name, tensor in weights.items():
        shape = ir.Shape(tensor.shape.numpy())
        model.graph.initializers[name].const_value = ir.ExternalTensor(
            "absent", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
        )
    try:
        model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"{path} cannot be converted to opset {_OPSET}: {error}. Export it in that one."
        ) from None
    for name in weights.keys() & model.graph.initializers.keys():
        model.graph.initializers[name].const_value = weights[name]
    return model


def main_dtype(model: ir.Model) -> str:
    """Return the floating-point type that holds most of the graph's weights."""
    sizes = Counter({"float32": 0})
    for tensor in tensors_of(model):
        if (name := _DTYPE_NAMES.get(tensor.dtype)) in NAMES:
            sizes[str(name)] += tensor.size
    return sizes.most_common(1)[0][0]


def quantized_layers(model: ir.Model) -> dict[str, str]:
    """Return the precision of each product whose operands are quantized alike."""
    return {name: kind for name, kind in quantized_nodes(model.graph).items() if kind in PRECISIONS}


def narrowest(precisions: Iterable[str]) -> str | None:
    """Return the precision that stands for a graph whose layers have these."""
    present = set(precisions)
    return next((name for name in reversed(PRECISIONS) if name in present), None)
