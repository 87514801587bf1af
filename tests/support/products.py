"""Where the convolutions and matrix products of an evaluated graph are computed."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from tests.support.fake_graph import on_device
from trtcmp._core.graph import evaluation
from trtcmp._core.graph.layers import COMPUTE_OPS


@contextmanager
def products():
    """Counts them under "gpu", the stand-in, and "cpu". One that is left to ONNX Runtime is the CPU's."""
    counted, compute = Counter(), evaluation.compute

    def counting(node, inputs, device):
        outputs = compute(node, inputs, device)
        if node.op_type in COMPUTE_OPS:
            counted["gpu" if outputs and on_device(inputs[0]) else "cpu"] += 1
        return outputs

    with mock.patch.object(evaluation, "compute", counting):
        yield counted
