"""`compare --layers` on ONNX Runtime."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from diffusers import DiffusionPipeline
from polygraphy.comparator import RunResults
from safetensors.torch import load_file

import trtcmp
from harness.building import build, stages_in_process
from miniatures import planted, unets
from miniatures.adapters import random_lora
from tests.support.fake_cuda import fake_cuda
from tests.support.products import products
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.calls import golden_calls, load_group, save_groups
from trtcmp._core.graph import evaluation
from trtcmp._core.graph.evaluation import Evaluator, Walk
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.layers import LAYER
from trtcmp._leaves.diagnosis import layers
from trtcmp._leaves.diagnosis.findings import GraphFile, GraphPair, ranked, rows, starting_nan
from trtcmp._leaves.diagnosis.spans import SpannedGraph
from trtcmp._runtime.onnx_engine import OnnxEngine

ROOMY = 1 << 30
CPU = torch.device("cpu")
ON_CPU = {"runtime": "onnxruntime", "samples": 1, "loop": "pipeline"}


def compare(bundle, run, **options):
    with stages_in_process():
        return trtcmp.compare(bundle, run, **ON_CPU, **options)


@pytest.fixture(scope="module")
def bundle(built):
    return built(planted.unet, **planted.OPTIONS)


@pytest.fixture(scope="module")
def diagnosed(bundle, tmp_path_factory):
    """Through the real child process."""
    run = tmp_path_factory.mktemp("run")
    return run, trtcmp.compare(bundle, run, layers=True, **ON_CPU).candidates["int8"]


def test_own_error_is_apart_from_the_error_that_arrives(diagnosed, bundle):
    run, actual = diagnosed
    by_name = {row.name: row for row in actual.layers}
    assert by_name.keys() == open_bundle(bundle).manifest.recorded["unet"].layers.keys()
    assert (actual.layer_summary.matched, actual.layer_summary.calls) == (len(by_name), (0, 1, 2))
    bad, first, last = by_name[planted.UNET_LAYER], by_name["conv_in"], by_name["conv_out"]
    assert bad.own_sqnr_db < 10 < 25 < bad.accumulated_sqnr_db
    assert (first.own_relative_l2, first.accumulated_sqnr_db, first.clipped_share) == (0, 100, None)
    assert (last.precision, last.own_relative_l2) == ("fp16", 0) and last.accumulated_sqnr_db < 25
    listed = json.loads((run / "report.json").read_text())["candidates"]["int8"]["layers"]
    assert listed[0]["name"] == planted.UNET_LAYER and listed[0]["error_share"] > 0.9
    ranked_rows = [row for row in actual.layers if row.precision == "int8"]
    assert sum(row.error_share for row in ranked_rows) == pytest.approx(1)
    assert sum(row.saving_share for row in ranked_rows) == pytest.approx(1)
    costs = [row.error_share / row.saving_share for row in ranked_rows[1:]]
    assert costs == sorted(costs, reverse=True) and last.error_share is None


def test_drift_starts_at_nothing_and_follows_the_denoisers_error(diagnosed):
    steps = diagnosed[1].drift
    assert [(step.step, step.timestep) for step in steps] == [(1, 666), (2, 333), (3, 0)]
    assert steps[0].latent_drift == 0 < min(step.latent_drift for step in steps[1:])
    assert all(0.01 < step.denoiser_error < 1 and step.plan_vs_onnx is None for step in steps)


def test_polygraphy_opens_the_results(diagnosed):
    run, actual = diagnosed
    own_file, accumulated = (run / file for file in actual.layer_summary.results_files)
    tool = Path(sys.executable).with_name("polygraphy")
    shown = subprocess.run([tool, "inspect", "data", accumulated], capture_output=True, text=True, check=True)
    assert planted.UNET_LAYER in shown.stdout
    results = RunResults.load(str(own_file))
    pairs = zip(results["reference"], results["candidate"], strict=True)
    sampled = [[call[planted.UNET_LAYER] for call in pair] for pair in pairs]
    errors = [np.linalg.norm(ours - theirs) / np.linalg.norm(ours) for ours, theirs in sampled]
    assert len(errors) == 3 and np.mean(errors) == pytest.approx(actual.layers[0].own_relative_l2, rel=0.1)


def diff(bundle, folder, *, budget_bytes=ROOMY, candidate=None, gain=1, variant="int8"):
    """The first control call, straight through the worker."""
    opened = open_bundle(bundle)
    ours, theirs = (opened.manifest.variants[name].components["unet"] for name in ("reference", variant))
    inputs = golden_calls(opened, "unet")[0].inputs
    call = save_groups(folder / "call.safetensors", {"input": inputs | {"sample": inputs["sample"] * gain}})
    sides = GraphFile(bundle / ours.onnx, ours), GraphFile(candidate or bundle / theirs.onnx, theirs)
    pair = GraphPair(*sides, opened.manifest.recorded["unet"].layers, budget_bytes)
    findings = layers.diff_layers(pair, {7: call}, folder / "own.json", folder / "reaching.json")
    return findings, ranked(rows("unet", theirs, findings))


def edited(bundle, folder, name, change):
    model = load_graph(bundle / "int8/unet.onnx")
    value = model.graph.initializers[name]
    value.const_value = ir.Tensor(np.asarray(change(value.const_value.numpy()), np.float16))
    save_graph(model, folder / "edited.onnx")
    return folder / "edited.onnx"


def test_the_figures_are_those_of_pytorch(bundle, tmp_path):
    name = "down_blocks.0.resnets.0.conv1"
    narrow = edited(bundle, tmp_path, f"{name}.input_scale", lambda scale: scale / 4)
    row = next(row for row in diff(bundle, tmp_path, candidate=narrow)[1] if row.name == name)

    unet, seen = planted.unet().unet.half().float(), []
    conv = unet.get_submodule(name)
    conv.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0], output]))
    scales = load_file(bundle / "int8/unet.scales.safetensors")
    step, weight_step = scales[f"{name}.input_scale"] / 4, scales[f"{name}.weight_scale"].view(-1, 1, 1, 1)
    with torch.no_grad():
        unet(**load_group(tmp_path / "call.safetensors", "input"))
        x, expected = seen
        weight = (planted.unet().unet.get_submodule(name).weight / weight_step).round() * weight_step
        actual = torch.conv2d((x / step).round().clamp(-128, 127) * step, weight, conv.bias, padding=1)
    relative_l2 = float((actual - expected).norm() / expected.norm())
    assert row.own_relative_l2 == pytest.approx(relative_l2, rel=1e-2)
    assert row.own_sqnr_db == pytest.approx(-20 * np.log10(relative_l2), abs=0.1)
    assert row.own_max_abs == pytest.approx((actual - expected).abs().max().item(), rel=1e-2)
    assert row.own_cosine == pytest.approx(
        torch.cosine_similarity(actual.flatten(), expected.flatten(), 0).item(), 1e-3
    )
    assert 0.01 < row.clipped_share == pytest.approx((x.abs() > 127 * step).float().mean().item(), abs=1e-3)


def same_figures(actual, expected):
    by_name = {row.name: row for row in expected}
    assert {row.name for row in actual} == by_name.keys()
    for row in actual:
        assert row.own_relative_l2 == pytest.approx(by_name[row.name].own_relative_l2, abs=1e-4)
        assert row.accumulated_sqnr_db == pytest.approx(by_name[row.name].accumulated_sqnr_db, abs=0.5)


def test_a_small_budget_holds_less_and_finds_the_same(bundle, tmp_path, monkeypatch):
    held, logits, take, compute = [], [], Walk.take, evaluation.compute

    def watched(self, values):
        actual = take(self, values)
        held.append(sum({id(tensor): tensor.nbytes for tensor in (*self._held.values(), *actual)}.values()))
        return actual

    def computed(node, inputs, device):
        logits.extend([inputs[0].nbytes] if node.op_type == "Softmax" else [])
        return compute(node, inputs, device)

    monkeypatch.setattr(Walk, "take", watched)
    monkeypatch.setattr(evaluation, "compute", computed)
    whole, budget_bytes = diff(bundle, tmp_path)[1], 128 << 10
    assert max(held) < budget_bytes
    at_once = max(logits)
    logits.clear()
    same_figures(diff(bundle, tmp_path, budget_bytes=4 * at_once)[1], whole)
    assert max(logits) <= at_once / 4


def test_a_walk_with_attention_in_pieces_gives_the_graphs_output(built, tmp_path):
    opened = open_bundle(built(planted.transformer, **planted.OPTIONS))
    component = opened.manifest.variants["reference"].components["transformer"]
    inputs = golden_calls(opened, "transformer")[1].inputs
    feeds = load_group(save_groups(tmp_path / "call.safetensors", {"input": inputs}), "input")
    actual = Evaluator(load_graph(opened.root / component.onnx), CPU, 1 << 18).run(feeds)["output"]
    expected = OnnxEngine(opened.root / component.onnx, component.signature).run(inputs)["output"]
    np.testing.assert_allclose(actual, expected.float().numpy(), atol=5e-3)


def test_a_gpu_does_every_product_and_finds_the_same(bundle, tmp_path):
    on_cpu = diff(bundle, tmp_path)[1]
    with fake_cuda(), products() as counted:
        same_figures(diff(bundle, tmp_path)[1], on_cpu)
    assert counted.keys() == {"gpu"}


def test_the_cpu_takes_over_from_a_gpu_that_fills_up(bundle, tmp_path, capsys):
    on_cpu = diff(bundle, tmp_path)[1]
    with fake_cuda(memory_bytes=128 << 10), products() as counted:
        assert diff(bundle, tmp_path)[1] == on_cpu
    assert counted.keys() == {"gpu", "cpu"} and "no room for the layer diffs" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "fault"), [(np.nan, "NaN"), (65504, "FP16 overflow")])
def test_the_layer_that_starts_a_fault_is_named_and_ranks_first(bundle, tmp_path, value, fault):
    name = "mid_block.resnets.0.conv1"
    broken = edited(bundle, tmp_path, f"{name}.bias", lambda bias: np.full_like(bias, value))
    findings, actual = diff(bundle, tmp_path, candidate=broken)
    assert findings.first_fault == f"{fault} at the output of {name}, in call 7"
    assert [row.name for row in actual if row.fault] == [name] == [actual[0].name]
    assert starting_nan(actual) == ([("unet", name)] if fault == "NaN" else [])


def test_an_overflow_in_the_reference_is_not_blamed_on_the_candidate(bundle, tmp_path):
    findings, _ = diff(bundle, tmp_path, gain=1e5)
    assert findings.first_fault == "FP16 overflow at the input of the reference's conv_in, in call 7"


@pytest.mark.slow
def test_layers_are_diffed_with_a_swapped_lora_merged(built, tmp_path):
    bundle = built(unets.sd15, swap_lora=True, scheduler="pndm", precision="fp8,int8", recipe="dynamic")
    lora = random_lora(unets.sd15(), ["unet"], tmp_path / "style.safetensors")
    name = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"  # its input is the prompt's embedding
    outputs = {}
    for label, options in (("stored", {}), ("merged", {"lora": lora})):
        report = compare(bundle, tmp_path / label, candidate="fp8", layers=True, **options)
        summary = report.candidates["fp8"].layer_summary
        results = RunResults.load(str(tmp_path / label / summary.results_files[0]))
        outputs[label] = [results[variant][0][name] for variant in ("reference", "candidate")]
    (stored, _), (merged, quantized) = outputs.values()
    assert summary.sample == 0
    assert 0 < 2 * np.linalg.norm(quantized - merged) < np.linalg.norm(stored - merged)


def test_no_matched_layer_is_an_error(bundle, built, tmp_path):
    other = built(planted.transformer, **planted.OPTIONS)
    with pytest.raises(trtcmp.InputError, match="matched no layer"):
        compare(bundle, tmp_path / "run", layers=True, candidate=f"{other}:int8")
    assert not (tmp_path / "run").exists()
    with pytest.raises(trtcmp.InputError, match="matched no layer"):
        diff(bundle, tmp_path, candidate=other / "int8/transformer.onnx")


@pytest.mark.parametrize(
    "options", [{"layers_budget": 1}, *({"layers": True, "layers_budget": b} for b in (0, float("nan")))]
)
def test_a_useless_budget_is_refused(bundle, tmp_path, options):
    with pytest.raises(trtcmp.InputError, match="--layers-budget"):
        compare(bundle, tmp_path, **options)


def test_a_damaged_graph_is_refused_before_any_sample_on_tensorrt_too(bundle, stand_in, tmp_path):
    bundle = shutil.copytree(bundle, tmp_path / "bundle")
    with stand_in(bundle), pytest.raises(trtcmp.InputError, match=r"unet\.onnx is missing"):
        (bundle / "int8/unet.onnx").unlink()
        trtcmp.compare(bundle, tmp_path / "run", layers=True)
    assert not (tmp_path / "run").exists()


def test_nvfp4_layers_are_computed_as_modelopt_rounds_them(bundle, saved, tmp_path):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def rounded(x, scale):
        packed, blocks, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=scale)
        return packed.dequantize(torch.float32, scale=blocks, double_scale=scale, block_sizes={-1: 16})

    bundle, name = shutil.copytree(bundle, tmp_path / "bundle"), "mid_block.attentions.0.to_out.0"
    build(saved(planted.unet), bundle, recipe="stock", precision="nvfp4", target="sm120")
    scales, module = (
        load_file(bundle / "nvfp4/unet.scales.safetensors"),
        planted.unet().unet.get_submodule(name),
    )
    x = torch.randn(1, 16, 32, generator=torch.Generator().manual_seed(0))
    weight = rounded(module.weight.detach(), scales[f"{name}.weight_scale"])
    expected = rounded(x, scales[f"{name}.input_scale"]) @ weight.T + module.bias.detach()
    graph = SpannedGraph.load(bundle / "nvfp4/unet.onnx")
    span = graph.spans[LAYER, name, 0]
    (actual,) = Walk(Evaluator(graph.model, CPU), {span.inputs[0]: x}, [span.output]).take([span.output])
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-3)

    by_name = {row.name: row for row in diff(bundle, tmp_path, variant="nvfp4")[1]}
    assert by_name[name].precision == "nvfp4" and 10 < by_name[name].own_sqnr_db < 25
    assert by_name[name].clipped_share < 0.01 and 5 < by_name["conv_out"].accumulated_sqnr_db < 60


@pytest.mark.slow
def test_no_pipeline_is_loaded_beside_open_engines(built, tmp_path, monkeypatch):
    bundle = built(unets.sd15, precision="int8", recipe="stock")
    other = shutil.copytree(bundle, tmp_path / "other")
    engines, open_at_load = [], []
    open_engine, load = OnnxEngine.__init__, DiffusionPipeline.to

    def opening(engine, *args):
        open_engine(engine, *args)
        engines.append(engine)

    def loading(pipeline, *args):
        open_at_load.append(sum(engine._session is not None for engine in engines))
        return load(pipeline, *args)

    monkeypatch.setattr(OnnxEngine, "__init__", opening)
    monkeypatch.setattr(DiffusionPipeline, "to", loading)
    compare(bundle, tmp_path / "run", candidate=f"{other}:int8", layers=True)
    assert len(open_at_load) > 2 and not any(open_at_load)
