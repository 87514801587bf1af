"""Graphs in PyTorch and on ONNX Runtime: the same values, in bounded memory."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch

from tests.support.fake_cuda import fake_cuda
from trtcmp._core.device import cuda
from trtcmp._core.graph import evaluation, session
from trtcmp._core.graph.editing import add_constant
from trtcmp._core.graph.evaluation import Evaluator
from trtcmp._core.graph.layers import ATTENTION
from trtcmp._core.graph.qdq import quantize_attention
from trtcmp._core.graph.session import open_session

CPU = torch.device("cpu")
FLOAT = ir.DataType.FLOAT
FP8_ZERO = np.zeros((), ir.DataType.FLOAT8E4M3FN.numpy())

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def empty_graph(*inputs):
    values = [ir.val(name, FLOAT) for name in inputs]
    return ir.Graph(values, [], nodes=[], opset_imports={"": 20}, name="test")


def add(graph, op, *inputs, outputs=1, **attributes):
    """Append a node and return its first output. Inputs that are arrays become constants."""
    values = [
        add_constant(graph, f"{len(graph)}.{place}", np.asarray(value))
        if isinstance(value, np.ndarray | np.generic)
        else value
        for place, value in enumerate(inputs)
    ]
    graph.append(ir.node(op, values, attributes, num_outputs=outputs))
    return graph[-1].outputs[0]


def model_of(graph, *outputs):
    graph.outputs.extend(outputs)
    return ir.Model(graph, ir_version=10)


def evaluated(model, feeds, device=CPU, **options):
    actual = Evaluator(model, device, **options).run({name: torch.from_numpy(a) for name, a in feeds.items()})
    return [tensor.cpu().numpy() for tensor in actual.values()]


X = normal(2, 4, 5, 6)
TIES = np.arange(-2000, 2000, dtype=np.float32).reshape(2, 4, -1) / 4
# The operator, its inputs, its attributes, and whether it is left to ONNX Runtime.
NODES = [
    (
        "Conv",
        [X, normal(6, 2, 3, 2), normal(6)],
        {"group": 2, "pads": [1, 2, 1, 2], "strides": [2, 1]},
        False,
    ),
    ("Conv", [X[0], normal(3, 5, 2)], {"dilations": [2], "kernel_shape": [2]}, False),
    ("Conv", [X, normal(3, 4, 3, 3)], {"pads": [0, 0, 1, 1]}, True),
    ("Conv", [X, normal(3, 4, 3, 3)], {"auto_pad": "SAME_UPPER"}, True),
    ("Gemm", [normal(3, 2), normal(4, 3), normal(4)], {"transA": 1, "transB": 1, "beta": 0.5}, False),
    ("Gemm", [normal(2, 3), normal(3, 4)], {"alpha": 2.0}, False),
    ("LayerNormalization", [X, normal(5, 6), normal(5, 6)], {"axis": 2, "epsilon": 0.5}, False),
    ("InstanceNormalization", [X, normal(4), normal(4) + 1], {"epsilon": 0.5}, False),
    ("Softmax", [X], {"axis": 1}, False),
    ("Gelu", [X], {"approximate": "tanh"}, False),
    ("ReduceMean", [X, ints(1, -1)], {"keepdims": 0}, False),
    ("ReduceMax", [X], {}, False),
    ("ReduceSum", [X, ints(2)], {}, False),
    ("ReduceMean", [ints(1, 2)], {}, True),
    ("Div", [ints(7, -7), ints(2)], {}, False),
    ("Pow", [ints(2, 3), np.float32(2)], {}, False),
    ("Max", [X, normal(6), np.float32(0)], {}, False),
    *((op, [np.abs(X) if op == "Sqrt" else X], {}, False) for op in ("Erf", "Reciprocal", "Relu", "Sqrt")),
    ("Cast", [X * 9], {"to": int(ir.DataType.INT64)}, False),
    ("Cast", [X], {"to": int(ir.DataType.FLOAT16)}, False),
    ("ConstantOfShape", [ints(2, 3)], {"value": ir.tensor(ints(7))}, False),
    ("Constant", [], {"value": ir.tensor(ints())}, False),
    ("Constant", [], {"value_ints": [1, 2]}, True),
    ("Shape", [X], {"start": 1, "end": -1}, False),
    ("Reshape", [X, ints(0, -1, 3)], {}, False),
    ("Unsqueeze", [X, ints(-1, 1)], {}, False),
    ("Transpose", [X], {}, False),
    ("Expand", [normal(3, 1), ints(2, 1, 4)], {}, False),
    ("Slice", [X, ints(-3, 1), ints(2**63 - 1, 9), ints(-1, 1), ints(1, 2)], {}, False),
    ("Slice", [X, ints(1), ints(2)], {}, False),
    ("Slice", [X, ints(-1), ints(-9), ints(2), ints(-1)], {}, True),
    ("Split", [X], {"axis": 2, "num_outputs": 2, "outputs": 2}, False),
    ("Split", [X, ints(1, 5)], {"axis": -1, "outputs": 2}, False),
    ("Gather", [X, ints([0, -1], [2, 1])], {"axis": -2}, False),
    ("Gather", [X, np.int64(-1)], {"axis": 1}, False),
    ("QuantizeLinear", [TIES, np.float32([0.5, 1, 2, 3]), np.int8([0, 1, -2, 0])], {}, False),
    ("QuantizeLinear", [TIES, np.float32(2)], {}, True),
    ("DequantizeLinear", [TIES.astype(np.int8), np.float32([0.5, 2]), np.int8([0, 3])], {"axis": 0}, False),
    ("Tile", [X, ints(1, 2, 1, 1)], {}, True),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "falls_back"), NODES, ids=[node[0] for node in NODES])
def test_an_operator_gives_what_onnx_runtime_does(op, inputs, attributes, falls_back, tmp_path, monkeypatch):
    graph, opened = empty_graph(), []
    add(graph, op, *inputs, **attributes)
    model = model_of(graph, *graph[-1].outputs)
    monkeypatch.setattr(evaluation, "open_session", lambda *a, **k: opened.append(a) or open_session(*a, **k))
    with fake_cuda():
        actual = evaluated(model, {}, cuda.device())
    assert bool(opened) == falls_back
    for by_torch, by_ort in zip(
        actual, open_session(model, tmp_path, optimize=False).run(None, {}), strict=True
    ):
        np.testing.assert_allclose(by_torch, by_ort, rtol=1e-5, atol=1e-5, strict=True)


def test_fp8_rounds_ties_and_saturates_as_onnx_runtime_does(tmp_path):
    graph, scale = empty_graph("x"), np.float32(0.5)
    codes = add(graph, "QuantizeLinear", graph.inputs[0], scale, FP8_ZERO)
    model = model_of(graph, add(graph, "DequantizeLinear", codes, scale, FP8_ZERO))
    (actual,) = evaluated(model, {"x": TIES})
    assert actual.max() == 224
    np.testing.assert_array_equal(
        actual, open_session(model, tmp_path, optimize=False).run(None, {"x": TIES})[0]
    )


def test_an_index_out_of_range_never_reaches_the_device():
    graph = empty_graph()
    with pytest.raises(IndexError, match="outside an axis of 2"):
        evaluated(model_of(graph, add(graph, "Gather", X, ints(0, 2))), {})


def test_a_branch_reads_the_values_around_it():
    graph = empty_graph("x")
    negated, branches = add(graph, "Neg", graph.inputs[0]), {}
    for name, op in (("then_branch", "Abs"), ("else_branch", "Exp")):
        node = ir.node(op, [negated], outputs=[ir.val(name, FLOAT)])
        branches[name] = ir.Graph([], node.outputs, nodes=[node], name=name)
    (actual,) = evaluated(model_of(graph, add(graph, "If", np.array(False), **branches)), {"x": X})
    np.testing.assert_allclose(actual, np.exp(-X), rtol=1e-5)


def attention(*, masked=False, fp8=False):
    graph = empty_graph("query", "key", "value", *(["mask"] if masked else []))
    query, key, value, *mask = graph.inputs
    logits = add(graph, "MatMul", query, key)
    logits = add(graph, "Add", logits, *mask) if masked else logits
    result = add(graph, "MatMul", add(graph, "Softmax", logits, axis=-1), value)
    result.type, graph[-1].metadata_props[ATTENTION] = ir.TensorType(FLOAT), "attention"
    model = model_of(graph, result)
    if fp8:
        scales = dict.fromkeys(("query", "key", "value"), np.array(0.01)) | {"softmax": np.array(1 / 448)}
        quantize_attention(graph, "attention", [graph[-1]], scales)
    return model


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("mask", [None, (1,), (9,), (2, 1, 1, 9), (7, 9), (2, 3, 7, 9)], ids=str)
@pytest.mark.parametrize("rows", [0, 3, 7])
def test_attention_in_pieces_has_the_values_of_one_piece(rows, mask, fp8, tmp_path, monkeypatch):
    feeds = {"query": normal(2, 3, 7, 4), "key": normal(2, 3, 4, 9), "value": normal(2, 3, 9, 5)}
    feeds |= {"mask": normal(*mask)} if mask else {}
    untagged, model = (attention(masked=bool(mask), fp8=fp8) for _ in range(2))
    for node in untagged.graph:
        node.metadata_props.clear()
    (expected,) = open_session(untagged, tmp_path, optimize=False).run(None, feeds)

    piece_bytes = rows * 2 * 3 * 9 * 4
    monkeypatch.setattr(session, "PIECE_BYTES", piece_bytes)
    np.testing.assert_allclose(evaluated(model, feeds, piece_bytes=piece_bytes)[0], expected, atol=1e-5)
    np.testing.assert_allclose(
        open_session(model, tmp_path, optimize=True).run(None, feeds)[0], expected, atol=1e-5
    )


MEASURED = """
import sys
from pathlib import Path
import torch
from trtcmp._core.graph.evaluation import Evaluator
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.session import open_session

def peak_mib():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10

path, runtime, before = Path(sys.argv[1]), sys.argv[2], peak_mib()
model = load_graph(path)
feeds = {value.name: torch.ones(value.shape.numpy()) for value in model.graph.inputs}
if runtime == "torch":
    (output,) = Evaluator(model, torch.device("cpu")).run(feeds).values()
else:
    session = open_session(model, path.parent, optimize=True)
    (output,) = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})
print(float(output.max()), peak_mib() - before)
"""


def measured(model, folder, runtime):
    """Run it on ones in a new process. Return its largest output, and the growth of peak memory in MiB."""
    ir.save(model, folder / "large.onnx")
    command = [sys.executable, "-c", MEASURED, folder / "large.onnx", runtime]
    return map(float, subprocess.check_output(command, text=True).split())


@linux_only
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
@pytest.mark.slow
def test_2_gib_of_logits_take_a_fraction_of_that(runtime, tmp_path):
    model = attention()
    for value, shape in zip(model.graph.inputs, [(8192, 2), (2, 8192), (8192, 2)], strict=True):
        value.shape = ir.Shape([2, 4, *shape])
    largest, grown_mib = measured(model, tmp_path, runtime)
    assert largest == pytest.approx(1, abs=1e-3) and grown_mib < 512


@linux_only
@pytest.mark.slow
def test_a_graph_of_over_2_gb_runs_in_a_fraction_of_that(tmp_path):
    """Each layer adds 1 to its first channel. Its other weights are holes in a sparse file."""
    width, depth = 4096, 33  # 2.06 GiB in FP32
    weight_bytes, shape, graph = 4 * width**2, ir.Shape([width, width]), empty_graph("x")
    (value,) = graph.inputs
    value.shape = ir.Shape([1, width])
    with (tmp_path / "large.onnx.data").open("wb") as data:
        data.truncate(depth * weight_bytes)
        for n in range(depth):
            data.seek(n * weight_bytes)
            data.write(np.float32(1).tobytes())
            place = ("large.onnx.data", n * weight_bytes, weight_bytes, FLOAT)
            weight = add_constant(graph, f"{n}.weight", ir.ExternalTensor(*place, shape=shape, name=f"{n}"))
            value = add(graph, "Gemm", value, weight, np.ones(1, np.float32), transB=1)
    largest, grown_mib = measured(model_of(graph, value), tmp_path, "torch")
    assert largest == depth + 1 and grown_mib < 256
