"""TensorRT's DistCollective nodes, through which the ranks of a split graph exchange tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

DOMAIN, OPERATOR = "trt", "DistCollective"
ALL_TO_ALL = "all_to_all"  # block j of rank i's first axis becomes block i on rank j
ALL_GATHER = "all_gather"  # every rank gets all ranks' tensors, joined along the first axis
ALL_REDUCE = "all_reduce"  # every rank gets the sum of all ranks' tensors


def attributes(operation: str, ranks: int | range) -> dict[str, str | int | list[int]]:
    """Return the attributes of a collective among all of this many ranks, or among a range of them.

    TensorRT's parser requires the first three. Without `nb_rank` it silently compiles for one rank.
    """
    reduction = "sum" if operation == ALL_REDUCE else "none"
    always: dict[str, str | int | list[int]] = {
        "collective_operation": operation,
        "reduce_op": reduction,
        "root": -1,
    }
    if isinstance(ranks, int):
        return always | {"nb_rank": ranks}
    return always | {"nb_rank": len(ranks), "groups": list(ranks), "group_size": len(ranks)}


def collectives(graph: "ir.Graph") -> list["ir.Node"]:
    return [node for node in graph if node.op_type == OPERATOR]


def operation_of(node: "ir.Node") -> str:
    return node.attributes["collective_operation"].as_string()


def simulate_collective(operation: str, sent: Sequence["Tensor"]) -> list["Tensor"]:
    """Compute, in one process, the tensor that each rank receives from the tensors that they all send."""
    import torch

    if operation == ALL_REDUCE:
        return [torch.stack(list(sent)).sum(0)] * len(sent)
    if operation == ALL_GATHER:
        return [torch.cat(list(sent))] * len(sent)
    blocks = (tensor.chunk(len(sent)) for tensor in sent)
    return [torch.cat(received) for received in zip(*blocks, strict=True)]
