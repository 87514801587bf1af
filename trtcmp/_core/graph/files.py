"""A graph on disk: NAME.onnx, and its weights in NAME.onnx.data beside it."""

from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import TensorProto

from trtcmp._util.errors import InputError

_INLINE_BYTES = 1024  # parsers read shapes, axes and scales before they open the data file


def load_graph(path: Path) -> ir.Model:
    """The graph, with its weights left on disk until they are read."""
    try:
        model = ir.load(path)
    except DecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    nodes = chain(model.graph.all_nodes(), *(function.all_nodes() for function in model.functions.values()))
    for attribute in (attribute for node in nodes for attribute in node.attributes.values()):
        tensors += attribute.value if attribute.type == ir.AttributeType.TENSORS else [attribute.value]
    for tensor in tensors:
        if isinstance(tensor, ir.ExternalTensor) and str(tensor.location) != f"{path.name}.data":
            raise InputError(
                f"{path} looks for {tensor.name} in {tensor.location}, outside its own data file."
            )
    return model


def save_graph(model: ir.Model, path: Path) -> None:
    """Write the graph one weight at a time, so that lazy weights are never all in memory."""
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as file:
        for value in model.graph.initializers.values():
            tensor = value.const_value
            assert tensor is not None
            content, shape = stored_bytes(tensor).data, ir.Shape(tensor.shape.numpy())
            if len(content) <= _INLINE_BYTES:
                proto = TensorProto(dims=shape.numpy(), data_type=int(tensor.dtype), raw_data=bytes(content))
                value.const_value = ir.serde.deserialize_tensor(proto)
                continue
            file.write(bytes(-file.tell() % 64))
            place = data.name, file.tell(), len(content)
            value.const_value = ir.ExternalTensor(
                *place, tensor.dtype, shape=shape, name=value.name or "", base_dir=path.parent
            )
            file.write(content)
    ir.save(model, path)


def stored_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    """Read from its file, since a mapping would stay resident."""
    if isinstance(tensor, ir.ExternalTensor):
        return np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    return np.frombuffer(tensor.tobytes(), np.uint8)
