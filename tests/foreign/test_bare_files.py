"""`inspect` of a graph that belongs to no bundle."""

import pytest

import trtcmp


def inspected(file):
    return trtcmp.inspect(file).variants["model"].components["model"]


def test_a_graph_with_free_axes_shows_its_tensors_and_layers(modelopt):
    graph = inspected(modelopt("int8"))
    assert {spec.name: spec.shape for spec in graph.inputs}["sample"] == (-1, 4, 8, 8)
    precisions = {layer.name: layer.precision for layer in graph.layers}
    assert precisions["/backbone/conv_in/Conv"] == "fp32"
    assert precisions["/backbone/mid_block/resnets.0/conv1/Conv"] == "int8"
    assert "no fixed size" in graph.kernels_reason


@pytest.mark.slow
def test_a_graph_of_fixed_size_shows_its_kernels(modelopt):
    graph = inspected(modelopt("fp8", free=False))
    assert graph.precision == "fp8" and graph.kernels
