"""Where and when the reference is held to PyTorch."""

import numpy as np
import onnx_ir as ir
import pytest

from harness.building import build
from miniatures import unets
from tests.support.fake_cuda import fake_cuda
from tests.support.products import products
from trtcmp import StageError
from trtcmp._build import checks, export
from trtcmp._core.graph.editing import add_constant, operand
from trtcmp._core.graph.files import save_graph

STOCK = {"precision": "int8", "recipe": "stock"}


def test_a_gpu_runs_both_ends_of_the_ranges_and_the_cpu_only_if_it_is_full(
    saved, tmp_path, monkeypatch, capsys
):
    check, results = checks.check_reference, {}

    def everywhere(*args):
        for label, memory_bytes in (("roomy", 1 << 30), ("full", 1 << 10)):
            with fake_cuda(memory_bytes=memory_bytes), products() as counted:
                results[label] = check(*args)["relative_l2"], set(counted), capsys.readouterr().err
        return {}

    monkeypatch.setattr(checks, "check_reference", everywhere)
    build(saved(unets.sd15), tmp_path / "bundle", batch_range="1:2", **STOCK)
    (errors, where, said), (cpu_errors, cpu_where, cpu_said) = results["roomy"], results["full"]
    assert list(errors) == ["least", "most"] and errors == pytest.approx(cpu_errors, rel=1e-2)
    assert where == {"gpu"} and "no room" not in said
    assert cpu_where == {"cpu"} and "no room for the largest call" in cpu_said


def doubled_output(graph):
    weight = graph.initializers["conv_out.weight"]
    weight.const_value = ir.Tensor(weight.const_value.numpy() * 2)


def mixed_types(graph):
    """PyTorch would add these without a word."""
    add = next(node for node in graph if node.op_type == "Add" and operand(node).dtype.is_floating_point())
    add.replace_input_with(1, add_constant(graph, "whole", np.zeros(1, np.int64)))


@pytest.mark.parametrize(
    ("plant", "message"), [(doubled_output, "differs from PyTorch"), (mixed_types, "Type")]
)
def test_a_wrong_reference_is_refused_before_any_variant_is_made(
    saved, tmp_path, monkeypatch, capsys, plant, message
):
    def planted(model, path):
        plant(model.graph)
        save_graph(model, path)

    monkeypatch.setattr(export, "save_graph", planted)
    with pytest.raises(StageError, match=message):
        build(saved(unets.ddpm), tmp_path / "bundle", **STOCK)
    assert "Exporting int8" not in capsys.readouterr().err
