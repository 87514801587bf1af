"""Giving another tool's graph the inputs and outputs of the pipeline's call, so that it runs as any other."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcmp._bundle.signature import Binding, Foreign, TensorSpec, noisy_input
from trtcmp._core.graph.editing import DTYPES, Write, writer
from trtcmp._core.graph.tidy import declare_signature


def wrap(model: ir.Model, foreign: Foreign) -> None:
    """Put the nodes that convert each tensor around the graph. Outputs that the call lacks are dropped."""
    graph, signature = model.graph, foreign.typed_call
    their_inputs, their_outputs = (
        {str(value.name): value for value in side} for side in (graph.inputs, graph.outputs)
    )
    ours = {spec.name: ir.Value(name=spec.name) for spec in signature.inputs}
    taken = {*ours, *(spec.name for spec in signature.outputs)}
    for value in (
        *graph.inputs,
        *list(graph.initializers.values()),
        *(v for node in graph for v in node.outputs),
    ):
        if value.name in taken:
            value.name = f"trtcmp.theirs/{value.name}"

    write = writer(graph[0], "trtcmp.inputs")
    for binding in foreign.inputs:
        converted = _converted_input(write, binding, ours[binding.ours], ours[noisy_input(list(ours))])
        their_inputs[binding.theirs].replace_all_uses_with(
            _in_axes(write, converted, binding, signature.inputs)
        )
    outputs, bindings = [], {binding.ours: binding for binding in foreign.outputs}
    for spec in signature.outputs:
        binding = bindings[spec.name]
        graph.append(last := ir.node("Identity", [their_outputs[binding.theirs]], name=f"trtcmp.{spec.name}"))
        their_rank = next(
            len(port.limits or spec.shape) for port in foreign.output_ports if port.name == binding.theirs
        )
        if binding.axes != tuple(range(their_rank)):
            last.replace_input_with(
                0, _reshaped(writer(last, str(last.name)), their_outputs[binding.theirs], binding)
            )
        last.outputs[0].name = spec.name
        outputs.append(last.outputs[0])
    graph.inputs[:], graph.outputs[:] = list(ours.values()), outputs
    RemoveUnusedNodesPass()(model)
    declare_signature(graph, signature)


def _converted_input(write: Write, binding: Binding, value: ir.Value, latents: ir.Value) -> ir.Value:
    if binding.rows == "first":
        value = write("Slice", value, [0], [1], [0])
    if binding.rows == "repeated":
        value = write("Expand", value, write("Shape", latents, end=1))
    if binding.scale != 1:
        value = write("Mul", value, binding.scale)
        value = write(
            "Cast",
            value if "float" in binding.dtype else write("Round", value),
            to=int(DTYPES[binding.dtype]),
        )
    return value


def _in_axes(write: Write, value: ir.Value, binding: Binding, specs: Sequence[TensorSpec]) -> ir.Value:
    rank = next(len(spec.shape) for spec in specs if spec.name == binding.ours)
    return value if binding.axes == tuple(range(rank)) else _reshaped(write, value, binding)


def _reshaped(write: Write, value: ir.Value, binding: Binding) -> ir.Value:
    if not binding.axes:
        return write("Squeeze", value)
    sizes = (
        [1] if axis is None else write("Shape", value, start=axis, end=axis + 1) for axis in binding.axes
    )
    return write("Reshape", value, write("Concat", *sizes, axis=0))
