"""The doctor's model, a convolution and a linear layer, and the function that a worker runs its plan with."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.graph.editing import add_constant
from trtcmp._core.graph.files import save_graph
from trtcmp._core.graph.qdq import PackedLayer, quantize_layer

_WIDTH = 32  # channels, height and width: enough for the 8-bit kernels
_SHAPE = (1, _WIDTH, _WIDTH, _WIDTH)
_INPUT_AMAX = 6.0

SIGNATURE = Signature(
    inputs=(TensorSpec(name="sample", dtype="float16", shape=_SHAPE),),
    outputs=(TensorSpec(name="output", dtype="float16", shape=_SHAPE),),
    constants={},
    result={"tensor": "output"},
)


def write_graph(path: Path, precision: str) -> None:
    """Write the model in FP16, INT8 or FP8, with the Q/DQ nodes that a build would add."""
    half, random = ir.TensorType(ir.DataType.FLOAT16), np.random.default_rng(0)
    sample = ir.Value(name="sample", type=half, shape=ir.Shape(_SHAPE))
    graph = ir.Graph([sample], [], nodes=[], opset_imports={"": 20}, name="miniature")
    shapes = {"conv": (_WIDTH, _WIDTH, 3, 3), "linear": (_WIDTH, _WIDTH)}
    weights = {name: random.normal(size=shape) / np.prod(shape[1:]) ** 0.5 for name, shape in shapes.items()}
    stored = {
        name: add_constant(graph, f"{name}.weight", weight.astype(np.float16))
        for name, weight in weights.items()
    }
    conv = ir.node("Conv", [sample, stored["conv"]], {"pads": [1] * 4}, name="conv")
    relu = ir.node("Relu", [conv.outputs[0]], name="relu")
    transpose = ir.node("Transpose", [stored["linear"]], {"perm": [1, 0]}, name="transpose")
    linear = ir.node("MatMul", [relu.outputs[0], transpose.outputs[0]], name="linear")
    graph.extend([conv, relu, transpose, linear])
    output = linear.outputs[0]
    output.name, output.type, output.shape = "output", half, ir.Shape(_SHAPE)
    graph.outputs.append(output)
    for name, node in {"conv": conv, "linear": linear}.items() if precision in PRECISIONS else ():
        fmt = PRECISIONS[precision]
        weight_scale, input_scale = (
            np.array(np.float16(amax / fmt.largest), np.float32)
            for amax in (np.abs(weights[name]).max(), _INPUT_AMAX)
        )
        steps = np.clip(weights[name] / weight_scale, -fmt.largest, fmt.largest)
        packed = (steps.round() if fmt.integer else steps).astype(fmt.dtype)
        quantize_layer(graph, name, [node], PackedLayer(ir.Tensor(packed), weight_scale, input_scale))
    model = ir.Model(graph, ir_version=10)
    RemoveUnusedNodesPass()(model)
    save_graph(model, path)


def run_plan(onnx: Path, path: Path, plan: Plan) -> tuple[float, float | str]:
    """Return two relative L2 errors: the plan against its graph, and a replay against a plain call.

    If no CUDA graph could be captured, the second is the reason.
    """
    import torch

    from trtcmp._runtime.engine import relative_l2
    from trtcmp._runtime.onnx_engine import OnnxEngine
    from trtcmp._runtime.tensorrt_engine import TensorRTEngine

    generator = torch.Generator().manual_seed(0)
    first, second = ({"sample": torch.randn(_SHAPE, generator=generator)} for _ in range(2))
    with closing(TensorRTEngine(path, plan, SIGNATURE)) as engine:
        plain = {"output": engine.enqueue(second)["output"].cpu()}
        engine.run(first)  # captures, and overwrites the output, so that an empty graph would show
        replay = relative_l2(engine.run(second), plain)
        return relative_l2(plain, OnnxEngine(onnx, SIGNATURE).run(second)), engine.uncapturable or replay
