"""Rewrites that make a VAE's decoder faster without changing what it computes.

A layer whose weight is rewritten has that under another name, and so is never quantized.
"""

from collections.abc import Callable, Container
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcmp._core.graph.editing import (
    add_constant,
    before,
    between,
    compute_in_fp32,
    dtype_of,
    operand,
    produced_by,
    tensor_of,
    values_read,
    writer,
)
from trtcmp._core.graph.evaluation import Evaluator, Walk
from trtcmp._core.graph.layers import (
    ATTENTION,
    FRAME_AXIS,
    LAYER,
    WIDEST_FUSED_HEAD,
    Shapes,
    attention_of,
    tagged,
)

# After a 2x nearest upsample, two of a 3x3 convolution's taps along an axis read copies of one pixel. So each
# output pixel needs two taps, which are these sums of the three. Even and odd pixels have different ones.
_TAP_SUMS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)
_PLAIN_3X3 = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1], "group": 1}


def rewrite_decoder(model: ir.Model, shapes: Shapes, on_one_frame: Container[str]) -> dict[str, Fraction]:
    """Rewrite a decoder's graph, and return the share of its multiply-adds that each changed layer keeps.

    `on_one_frame` are the layers whose input is a single frame in every call.
    """
    graph, shares = model.graph, {}
    for layer, (conv, *later_runs) in tagged(graph, LAYER).items():
        if later_runs or conv.op_type != "Conv":
            continue
        if set(conv.attributes["kernel_shape"].as_ints()) == {1}:
            _run_early(conv)
        elif share := _fold_upsample(model, conv) or (layer in on_one_frame and _skip_padding(model, conv)):
            shares[layer] = share
    for name, runs in tagged(graph, ATTENTION).items():
        for last in runs if shapes[name][-1] > WIDEST_FUSED_HEAD else ():
            _widen_softmax(last)
    for output in graph.outputs:
        _cut_cache_from_joined_frames(model, output)
    RemoveUnusedNodesPass()(model)
    graph.sort()
    return shares


def _fold_upsample(model: ir.Model, conv: ir.Node) -> Fraction | None:
    """Fold a 2x nearest upsample into the 3x3 convolution after it, which then works at the small size."""
    resize = produced_by(before(operand(conv), "Cast"), "Resize")
    attributes = {name: np.array(conv.attributes[name].value).tolist() for name in _PLAIN_3X3}
    if not resize or attributes != _PLAIN_3X3 or resize.attributes.get_string("mode") != "nearest":
        return None
    small, dtype = before(operand(resize), "Cast"), operand(conv, 1).dtype
    if _constant(model, resize.inputs[2]) != [1, 1, 2, 2] or small.dtype != dtype:
        return None
    # TensorRT-RTX has no transposed convolution in BF16.
    (_as_four_convolutions if dtype == ir.DataType.BFLOAT16 else _as_transposed_convolution)(conv, small)
    return Fraction(4, 9)


def _as_transposed_convolution(conv: ir.Node, small: ir.Value) -> None:
    taps = _TAP_SUMS[[1, 0, 1, 0], [1, 1, 0, 0]]  # it walks its input backwards, and alternates the two kinds
    outputs, inputs, _, _ = tensor_of(operand(conv, 1)).shape.numpy()
    weight = _new_weight(
        conv, "folded", [inputs, outputs, 4, 4], lambda old: taps @ old.swapaxes(0, 1) @ taps.T
    )
    conv.op_type = "ConvTranspose"
    _rewire(conv, small, weight, kernel_shape=[4, 4], strides=[2, 2])


def _as_four_convolutions(conv: ir.Node, small: ir.Value) -> None:
    """Compute each of the four pixels of a 2x2 square with a convolution of its own, and interleave them."""
    write, (outputs, inputs, _, _) = writer(conv, str(conv.name)), tensor_of(operand(conv, 1)).shape.numpy()

    def summed(row: int, column: int, old: np.ndarray) -> np.ndarray:
        return _TAP_SUMS[row] @ old @ _TAP_SUMS[column].T

    def pixels(row: int, column: int) -> ir.Value:
        weight = _new_weight(
            conv, f"folded_{row}{column}", [outputs, inputs, 2, 2], partial(summed, row, column)
        )
        pads = [1 - row, 1 - column, row, column]
        result = write("Conv", small, weight, *conv.inputs[2:], kernel_shape=[2, 2], pads=pads)
        result.producer().metadata_props.update(conv.metadata_props)  # type: ignore[union-attr]
        return write("Transpose", result, perm=[0, 2, 3, 1])  # to the layout of TensorRT's kernels

    rows = [write("Concat", pixels(row, 0), pixels(row, 1), axis=3) for row in (0, 1)]
    shape = write("Concat", [0], write("Mul", write("Shape", small, start=2), [2, 2]), [outputs], axis=0)
    joined = write("Transpose", write("Reshape", write("Concat", *rows, axis=2), shape), perm=[0, 3, 1, 2])
    joined.type = conv.outputs[0].type
    conv.outputs[0].replace_all_uses_with(joined)


def _skip_padding(model: ir.Model, conv: ir.Node) -> Fraction | None:
    """Keep only the last frame of a causal convolution's kernel, since its others would read zeros."""
    pad, (frames, *sides) = produced_by(operand(conv), "Pad"), conv.attributes["kernel_shape"].as_ints()
    if (
        not pad
        or len(sides) != 2
        or frames == 1
        or pad.attributes.get_string("mode", "constant") != "constant"
    ):
        return None
    amounts, filler = (_constant(model, value) for value in (*pad.inputs, None)[1:3])
    starts, ends = (amounts or [])[:5], (amounts or [])[5:]
    if filler or starts[:3] != [0, 0, frames - 1] or any(ends[:3]) or any(conv.attributes["pads"].as_ints()):
        return None
    shape = [*tensor_of(operand(conv, 1)).shape.numpy()[:FRAME_AXIS], 1, *sides]
    weight = _new_weight(conv, "last_frame", shape, lambda old: old[:, :, -1:])
    _rewire(conv, operand(pad), weight, kernel_shape=[1, *sides], pads=[0, *starts[3:], 0, *ends[3:]])
    return Fraction(1, frames)


def _run_early(conv: ir.Node) -> None:
    """Move a 1x1 convolution up to its input, if it is a shortcut around other layers.

    TensorRT fuses the residual Add into whichever convolution comes last. A 1x1 one only waits for memory,
    while a 3x3 one has time to spare for reading the other operand.
    """
    if (source := operand(conv).producer()) and all(
        value.is_initializer() for value in conv.inputs[1:] if value
    ):
        source.append(conv)


def _widen_softmax(last: ir.Node) -> None:
    """Give an attention that cannot be fused an FP32 softmax. A 16-bit one stores the logits twice."""
    dtype = operand(last, 1).dtype
    if dtype and dtype != ir.DataType.FLOAT:
        compute_in_fp32(next(n for n in attention_of(last).nodes if n.op_type == "Softmax"), 1, dtype)


def _cut_cache_from_joined_frames(model: ir.Model, output: ir.Value) -> None:
    """Take a layer's new cache from its old cache and input as they are joined, not from its input alone.

    The frames are the same, and one kernel then writes both. Otherwise the input is stored a second time.
    """
    if not (cut := produced_by(before(output, "Cast", "Identity"), "Slice")) or len(output.shape or ()) != 5:
        return
    frames = output.shape[FRAME_AXIS]  # type: ignore[index]
    starts, _, axes, *_ = (_constant(model, value) for value in cut.inputs[1:])
    for join in operand(cut).consumers():
        appends = join.op_type == "Concat" and join.inputs[-1] is operand(cut)
        if appends and join.attributes["axis"].value == FRAME_AXIS and axes == [FRAME_AXIS]:
            if isinstance(frames, int) and starts == [-frames]:
                cut.replace_input_with(0, join.outputs[0])
            return


def _new_weight(
    conv: ir.Node, ending: str, shape: list[int], change: Callable[[np.ndarray], np.ndarray]
) -> ir.Value:
    """Add a weight that is computed from the node's own, in FP32, once the graph is saved."""
    old, dtype = tensor_of(weight := operand(conv, 1)), dtype_of(weight)

    def computed() -> ir.Tensor:
        return ir.Tensor(np.ascontiguousarray(change(old.numpy().astype(np.float32)), dtype.numpy()))

    assert conv.graph is not None
    return add_constant(
        conv.graph, f"{weight.name}.{ending}", ir.LazyTensor(computed, dtype, ir.Shape(shape))
    )


def _rewire(conv: ir.Node, source: ir.Value, weight: ir.Value, **attributes: list[int]) -> None:
    conv.replace_input_with(0, source)
    conv.replace_input_with(1, weight)
    for name, values in attributes.items():
        conv.attributes.add(ir.AttrInt64s(name, values))


def _constant(model: ir.Model, value: ir.Value | None) -> Any:
    """Compute a value as a Python number or list. Return None if it is absent, or depends on an input."""
    if value is None or any(v.is_graph_input() for node in between((), [value]) for v in values_read(node)):
        return None
    return Walk(Evaluator(model, torch.device("cpu")), {}, [value]).take([value])[0].tolist()
