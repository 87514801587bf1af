"""`compare --layers` on TensorRT."""

import pytest

import trtcmp
from miniatures import planted
from tests.support.products import products
from trtcmp._core.graph.editing import operand
from trtcmp._core.graph.layers import ATTENTION, BLOCK, Span
from trtcmp._leaves.diagnosis import probes
from trtcmp._leaves.diagnosis.spans import SpannedGraph

QUICK = {"samples": 1, "layers": True, "warmup_runs": 0, "measure_runs": 1, "loop": "pipeline"}

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def bundle(built):
    return built(planted.unet, **planted.OPTIONS)


def check(report):
    candidate = report.candidates["int8"]
    by_name = {row.name: row for row in candidate.layers}
    assert report.judged == "plan" and not report.notes
    assert candidate.layers[0].name == planted.UNET_LAYER and candidate.layer_summary.probe_agrees
    before, after = by_name[planted.UNET_LAYER], by_name["up_blocks.1.resnets.1.conv1"]
    assert (before.accumulated_at, after.accumulated_at) == ("up_blocks.0", "up_blocks.1.resnets.0")
    assert after.accumulated_sqnr_db < before.accumulated_sqnr_db - 6
    assert by_name["conv_in"].accumulated_sqnr_db is None
    assert all(step.plan_vs_onnx < step.denoiser_error / 2 for step in candidate.drift)


@pytest.mark.slow
def test_probes_are_compiled_once_and_never_timed(bundle, stand_in, tmp_path):
    with stand_in(bundle, really_compile=True) as gpu:
        report = trtcmp.compare(bundle, tmp_path / "run", **QUICK)
        check(report)
        assert len(gpu.compiled) == 2 and all(b"probe/up_blocks.0/0" in plan for plan in gpu.compiled)
        for plan in gpu.compiled:
            gpu.tensorrt.plans[plan] = gpu.tensorrt.plans[plan]._replace(cost_ms=1e6)
        again = trtcmp.compare(bundle, tmp_path / "run", **QUICK).candidates["int8"]
    assert len(gpu.compiled) == 2 and again.layers == report.candidates["int8"].layers
    assert again.performance.latency.mean_ms < 1e3 < 1e6 < gpu.clock_ms


@pytest.mark.gpu(tensorrt=True)
def test_on_a_gpu(saved, tmp_path):
    bundle = trtcmp.build(saved(planted.unet), tmp_path / "bundle", num_inference_steps=3, **planted.OPTIONS)
    check(trtcmp.compare(bundle, tmp_path / "run", **QUICK))


def scaling(path, name, factor):
    """An `alter` that scales the outputs whose names start so, in the graphs whose paths hold `path`."""

    def alter(onnx, function):
        def scaled(inputs):
            return {key: t * factor if key.startswith(name) else t for key, t in function(inputs).items()}

        return scaled if path in str(onnx) else function

    return alter


def test_a_wrong_plan_is_told_from_quantization_and_from_its_probe(bundle, stand_in, tmp_path):
    with stand_in(bundle, alter=scaling("int8/unet.onnx", "output", -1)), products() as counted:
        report = trtcmp.compare(bundle, tmp_path / "run", **QUICK)
    assert counted.keys() == {"gpu"}
    candidate = report.candidates["int8"]
    assert [step.plan_vs_onnx for step in candidate.drift] == pytest.approx([2] * 3, abs=0.05)
    assert "Suspect the compiler" in report.notes[0]
    assert candidate.layer_summary.probe_agrees is False
    assert candidate.layer_summary.probe_relative_l2 == pytest.approx(2, abs=0.01)


def test_a_fault_that_only_the_gpu_has_is_traced_to_its_block(bundle, stand_in, tmp_path):
    with stand_in(bundle, alter=scaling("/probes/", "probe/up_blocks.0.resnets", 1e9)):
        candidate = trtcmp.compare(bundle, tmp_path / "run", **QUICK).candidates["int8"]
    assert candidate.layer_summary.first_fault == "infinity at the output of up_blocks.0.resnets.0, in call 0"


def test_a_probe_that_fails_costs_only_its_own_figures(bundle, stand_in, tmp_path, monkeypatch):
    with stand_in(bundle) as gpu:
        run_probe = probes.run_probe

        def refused(*arguments):
            gpu.tensorrt.plans.pop(gpu.compiled[-1])
            return run_probe(*arguments)

        monkeypatch.setattr(probes, "run_probe", refused)
        report = trtcmp.compare(bundle, tmp_path / "run", **QUICK)
    candidate = report.candidates["int8"]
    assert "probe engine failed" in report.notes[0] and candidate.layer_summary.probe_agrees is None
    assert candidate.layers[0].name == planted.UNET_LAYER and candidate.layers[0].accumulated_sqnr_db is None
    assert all((tmp_path / "run" / file).exists() for file in candidate.layer_summary.results_files)


def test_boundaries_avoid_quantizers_and_attention_and_fit_the_budget(bundle):
    graph = SpannedGraph.load(bundle / "int8/unet.onnx")
    shapes = {(name, run): (256,) for tag, name, run in graph.spans if tag == BLOCK}
    assert probes.choose_boundaries([graph], shapes, 1 << 30) == shapes
    thinned = list(probes.choose_boundaries([graph], shapes, 3 << 10))
    assert len(thinned) in (2, 3) and list(shapes).index(thinned[-1]) > len(shapes) / 2
    assert not probes.choose_boundaries([graph], shapes, 1000)

    attention = next(span for key, span in graph.spans.items() if key[0] == ATTENTION)
    layer = next(span for key, span in graph.spans.items() if key[1] == planted.UNET_LAYER)
    for name, span in (("softmax", attention), ("dequantized", layer)):
        graph.spans[BLOCK, name, 0] = Span([], operand(span.output.producer()))
    assert (
        probes.choose_boundaries([graph], shapes | {("softmax", 0): (1,), ("dequantized", 0): (1,)}, 1 << 30)
        == shapes
    )
