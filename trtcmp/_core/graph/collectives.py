"""TensorRT's DistCollective nodes, by which the ranks of a split graph exchange tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

DOMAIN, OPERATOR = "trt", "DistCollective"
ALL_TO_ALL = "all_to_all"  # block j of axis 0 goes to rank j, and lands in the sender's place
ALL_GATHER = "all_gather"  # every rank gets all ranks' tensors, joined along axis 0


def attributes(operation: str, ranks: int) -> dict[str, str | int]:
    """The parser needs the first three. Without the last, it silently compiles for one rank."""
    return {"collective_operation": operation, "reduce_op": "none", "root": -1, "nb_rank": ranks}


def collectives(graph: "ir.Graph") -> list["ir.Node"]:
    return [node for node in graph if node.op_type == OPERATOR]


def operation_of(node: "ir.Node") -> str:
    return node.attributes["collective_operation"].as_string()


def results(operation: str, given: Sequence["Tensor"]) -> list["Tensor"]:
    """What each rank gets, from what each gives."""
    import torch

    if operation == ALL_GATHER:
        return [torch.cat(list(given))] * len(given)
    blocks = (each.chunk(len(given)) for each in given)
    return [torch.cat(received) for received in zip(*blocks, strict=True)]
