"""From the compiler's kernels, which name ONNX nodes, to a listing that names the model's modules."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from trtcmp._bundle.manifest import WeightInput
from trtcmp._compiler.kernels import INPUTS, Kernel, Listing
from trtcmp._compiler.tensorrt_layers import EngineLayer, EngineProfile
from trtcmp._graph.layers import QUANTIZING_OPS, products
from trtcmp._graph.weight_inputs import stacked_nodes

_NOT_KERNELS = ("wait", "signal", "shape_call", "NoOp", "Constant")
_GENERATED = "kgen"


def listing_of(
    profile: EngineProfile, graph: ir.Graph | None, weights: Sequence[WeightInput] = ()
) -> Listing:
    """Without the graph, which a slim bundle lacks, no kernel has a module."""
    stacked = stacked_nodes(graph, weights) if graph else {}
    layers = [
        layer.with_(onnx_nodes=tuple(own for node in layer.onnx_nodes for own in stacked.get(node, [node])))
        for layer in profile.layers
        if layer.type not in _NOT_KERNELS
    ]
    modules = products(graph) if graph else {}
    multiplied = _multiplied(layers, {str(node.name): name for node, name in modules.items()})
    follows, rounds_for = _owners(graph, modules) if graph else ({}, {})
    kernels = []
    owners: tuple[str, ...] = (INPUTS,)
    for at, layer in enumerate(layers):
        followed = [follows[node] for node in layer.onnx_nodes if node in follows]
        rounded = [rounds_for[node] for node in layer.onnx_nodes if node in rounds_for]
        # A kernel that only changes a layout names no node, and goes with the one before it.
        owners = tuple(dict.fromkeys(multiplied[at] or followed or rounded or owners))
        kernels.append(
            Kernel(
                **layer.model_dump(
                    include={"name", "precision", "activation_bytes", "weight_bytes", "time_ms"}
                ),
                multiplies=tuple(dict.fromkeys(multiplied[at])),
                fused_attention=layer.role == "fused attention",
                modules=owners,
            )
        )
    return Listing(kernels=tuple(kernels), scratch_bytes=profile.scratch_bytes)


def _multiplied(layers: list[EngineLayer], modules: dict[str, str]) -> dict[int, list[str]]:
    """Kernels that round a product's input or scale its result name it too. They are generated ones."""
    naming = defaultdict(list)
    for at, layer in enumerate(layers):
        for node in layer.onnx_nodes:
            if node in modules and layer.role != "reformat":
                naming[node].append(at)
    found = defaultdict(list)
    for node, places in naming.items():
        sure = [at for at in places if layers[at].type != _GENERATED or layers[at].role == "fused attention"]
        for at in sure or [max(places, key=lambda at: layers[at].weight_bytes or 0)]:
            found[at].append(modules[node])
    return found


def _owners(graph: ir.Graph, modules: dict[ir.Node, str]) -> tuple[dict[str, str], dict[str, str]]:
    """For Q/DQ, the module that it rounds for. For any other node, the last module that it depends on.

    A quantize that fuses into a norm costs nothing, while a bias that no longer fuses into its product does.
    """
    latest: dict[ir.Node | None, tuple[int, str]] = {None: (-1, INPUTS)}
    for place, node in enumerate(graph):
        sources = [value.producer() for value in node.inputs if value and node.op_type != "Shape"]
        inherited = max(latest[source] for source in (None, *sources))
        latest[node] = (place, modules[node]) if node in modules else inherited
    served = dict(modules)
    for node in reversed(graph):
        if user := next((user for user in node.successors() if user in served), None):
            served.setdefault(node, served[user])
    return (
        {str(node.name): latest[node][1] for node in graph if node.op_type not in QUANTIZING_OPS},
        {str(node.name): name for node, name in served.items() if node.op_type in QUANTIZING_OPS},
    )
