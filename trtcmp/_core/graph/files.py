"""Loading and saving a graph as two files: NAME.onnx, and its weights in NAME.onnx.data."""

from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import TensorProto

from trtcmp._core.graph.editing import tensor_of
from trtcmp._util.console import counted
from trtcmp._util.errors import InputError

# Smaller tensors stay in NAME.onnx, because parsers read shapes, axes and scales before they open the data.
_INLINE_BYTES = 1024
_ALIGNMENT_BYTES = 64


def load_graph(path: Path) -> ir.Model:
    """Load a graph, leaving its weights on disk. Refuse one that refers to any file but its own data."""
    try:
        model = ir.load(path)
    except DecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    for tensor in tensors_of(model):
        if isinstance(tensor, ir.ExternalTensor) and str(tensor.location) != f"{path.name}.data":
            raise InputError(
                f"{path} looks for {tensor.name} in {tensor.location}, outside its own data file."
            )
    return model


def tensors_of(model: ir.Model) -> list[ir.TensorProtocol]:
    """Return every tensor that a model holds: in initializers and attributes, in subgraphs and functions."""
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    graphs = [model.graph, *(graph for body in bodies for graph in body.subgraphs())]
    tensors = [tensor_of(value) for graph in graphs for value in graph.initializers.values()]
    for node in chain.from_iterable(body.all_nodes() for body in bodies):
        for attribute in (attribute for attribute in node.attributes.values() if not attribute.is_ref()):
            if attribute.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS):
                tensors += (
                    attribute.value if attribute.type == ir.AttributeType.TENSORS else [attribute.value]
                )
    return tensors


def save_graph(model: ir.Model, path: Path) -> None:
    """Write a graph one weight at a time, so that lazy weights are never all in memory.

    Afterwards the model's weights refer to the new files.
    """
    data_path = path.with_name(f"{path.name}.data")
    with data_path.open("wb") as file:
        for name, value in counted(f"Writing {path.name}", model.graph.initializers.items()):
            tensor = tensor_of(value)
            content, shape = stored_bytes(tensor).data, ir.Shape(tensor.shape.numpy())
            if len(content) <= _INLINE_BYTES:
                proto = TensorProto(dims=shape.numpy(), data_type=int(tensor.dtype), raw_data=bytes(content))
                value.const_value = ir.serde.deserialize_tensor(proto)
            else:
                file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
                location = data_path.name, file.tell(), len(content)
                value.const_value = ir.ExternalTensor(
                    *location, tensor.dtype, shape=shape, name=name, base_dir=path.parent
                )
                file.write(content)
    ir.save(model, path)


def stored_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return a tensor's raw bytes. An external one is read, because a memory map would stay resident."""
    if isinstance(tensor, ir.ExternalTensor):
        return np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    return np.frombuffer(tensor.tobytes(), np.uint8)
