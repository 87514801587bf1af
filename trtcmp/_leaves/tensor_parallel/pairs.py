"""Finding the Linear layers that may be split by columns, from the structure of a graph alone."""

from math import inf

import onnx_ir as ir

from trtcmp._core.graph.layers import LAYER, TOKENS


def is_linear(node: ir.Node) -> bool:
    return LAYER in node.metadata_props and node.op_type != "Conv"


def finds_token_scale(node: ir.Node) -> bool:
    """Tell whether a node finds the range of each token. A rank may do so for its own share alone."""
    return node.op_type in ("ReduceMax", "ReduceMin") and TOKENS in str(node.name)


def layer_depths(graph: ir.Graph) -> dict[ir.Value, int]:
    """Count the layers on the longest path to each value. One that reads only their shapes has none."""
    depths: dict[ir.Value, int] = {}
    for node in graph:
        deepest = max((depths.get(value, 0) for value in node.inputs if value), default=0)
        depth = 0 if node.op_type == "Shape" else deepest + (LAYER in node.metadata_props)
        depths |= dict.fromkeys(node.outputs, depth)
    return depths


def first_of_pairs(graph: ir.Graph, depths: dict[ir.Value, int]) -> set[str]:
    """Return the layers whose outputs go to nothing but further layers, all of one depth.

    Such are an attention's Q, K and V, and a feed-forward network's first layer. An output that joins the
    residual stream reaches layers of many depths.
    """
    reached: dict[ir.Value, tuple[float, float]] = dict.fromkeys(graph.outputs, (-inf, inf))
    found, ruled_out = set[str](), set[str]()
    for node in reversed(graph):
        ends = [end for value in node.outputs for end in reached.get(value, ())]
        if LAYER in node.metadata_props:
            (found if len({*ends}) == 1 else ruled_out).add(node.metadata_props[LAYER])
            ends = [depths[node.outputs[0]]]
        only_measures = node.op_type == "Shape" or finds_token_scale(node)
        for value in filter(None, node.inputs) if ends and not only_measures else ():
            both = [*ends, *reached.get(value, ())]
            reached[value] = min(both), max(both)
    return found - ruled_out
