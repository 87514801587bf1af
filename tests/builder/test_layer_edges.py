"""Layers at the edges of what the speed-ups take."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from trtcmp._core.graph.editing import add_constant
from trtcmp._core.graph.layers import LAYER
from trtcmp._core.graph.qdq import PackedLayer, quantize_layer
from trtcmp._core.quantization.corrections import Denoiser
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._core.quantization.simulation import QuantizedLayer
from trtcmp._core.quantization.speedups import with_rounded_outputs


def activated(op, weight_shape, **attributes):
    x = ir.val("x", ir.DataType.FLOAT16)
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 20})
    weight = add_constant(graph, "0.weight", np.ones(weight_shape, np.float16))
    layer = ir.node(op, [x, weight], attributes, name="layer", metadata_props={LAYER: "0"})
    graph.extend([layer, ir.node("Relu", layer.outputs)])
    return graph, layer


def test_a_dead_channel_among_tiny_ones_gets_a_finite_factor():
    graph, conv = activated("Conv", (3, 1, 1, 1), kernel_shape=[1, 1])
    packed = ir.Tensor(np.array([127, 127, 0], np.int8).reshape(3, 1, 1, 1))
    scales = np.array([2**-17, 2**-17, 1], np.float32)
    quantize_layer(graph, "0", [conv], PackedLayer(packed, scales, np.array(1.0), channels_after=True))
    assert np.isfinite(graph.initializers["0.channel_factors"].const_value.numpy()).all()


@pytest.mark.parametrize(("op", "rounded"), [("MatMul", ["0"]), ("Gemm", [])])
def test_only_a_product_that_lacks_its_bias_is_rounded(op, rounded):
    graph, _ = activated(op, (4, 4))
    denoiser = Denoiser(torch.nn.Sequential(torch.nn.Linear(4, 4)), None, [], shapes={"0": (1 << 20, 4)})
    layers = {"0": QuantizedLayer(Scales("fp8", torch.tensor(1.0), torch.tensor(1.0), None))}
    assert list(with_rounded_outputs(graph, layers, denoiser, {"amax/0": torch.ones(4)})) == rounded
