import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest

from trtcmp._graph.editing import add_constant
from trtcmp._graph.layers import LAYER

WIDTH, DEPTH = 4096, 33  # 2.06 GiB in FP32

WALK = f"""
import sys
from pathlib import Path
import numpy as np
from trtcmp._bundle.manifest import Layer
from trtcmp._diagnose.walk import Graph, run_whole

layer = Layer(kind="linear", macs={WIDTH**2}, weight_shape=({WIDTH}, {WIDTH}))
layers, feeds = {{str(n): layer for n in range({DEPTH})}}, {{"x": np.zeros((1, {WIDTH}), np.float32)}}
(output,) = run_whole(Graph.load(Path(sys.argv[1])), feeds, layers, 1, 256 << 20).values()
print(output[0, 0], Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_a_graph_of_over_2_gb_runs_in_a_fraction_of_that(tmp_path):
    """Each layer adds 1 to its first channel. Its other weights are holes in a sparse file."""
    weight_bytes, shape = 4 * WIDTH**2, ir.Shape([WIDTH, WIDTH])
    value = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT))
    graph = ir.Graph([value], [], nodes=[], opset_imports={"": 20}, name="large")
    bias = add_constant(graph, "bias", np.ones(1, np.float32))
    with (tmp_path / "large.onnx.data").open("wb") as data:
        data.truncate(DEPTH * weight_bytes)
        for n in range(DEPTH):
            data.seek(n * weight_bytes)
            data.write(np.float32(1).tobytes())
            place = ("large.onnx.data", n * weight_bytes, weight_bytes, ir.DataType.FLOAT)
            weight = add_constant(graph, f"{n}.weight", ir.ExternalTensor(*place, shape=shape, name=f"{n}"))
            graph.append(
                ir.node("Gemm", [value, weight, bias], {"transB": 1}, metadata_props={LAYER: str(n)})
            )
            value = graph[-1].outputs[0]
    graph.outputs.append(value)
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "large.onnx")
    shown = subprocess.check_output([sys.executable, "-c", WALK, tmp_path / "large.onnx"], text=True)
    first_channel, peak_kib = map(float, shown.split())
    assert first_channel == DEPTH and peak_kib < 768 << 10
