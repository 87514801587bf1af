"""Whole comparisons on TensorRT: on the stand-in, whose clock counts launches, and on a real GPU."""

import pytest

import trtcmp
from harness.building import build
from harness.loops import AroundLoops
from miniatures import unets
from tests.support.fake_tensorrt import FakePlan, fake_tensorrt
from trtcmp._bundle.bundle import open_bundle
from trtcmp._compare import timing
from trtcmp._core.metrics.schema import Performance
from trtcmp._runtime.backends import open_engine
from trtcmp._runtime.steps import hooked
from trtcmp._util.errors import InputError

GIB = 1 << 30
QUICK = {"samples": 2, "runtime": "tensorrt", "warmup_runs": 1, "measure_runs": 2}
STAGES = ["text_encoding", "loop", "step", "decoding", "total"]


@pytest.fixture(scope="module")
def bundle(built):
    return built(unets.sd21, precision="fp8", recipe="stock", target="sm89")


@pytest.fixture(scope="module")
def plans(bundle):
    """They compute their ONNX graphs. A call of the reference's takes 100 ms on the stand-in's clock."""
    opened = open_bundle(bundle)
    components = {name: variant.components["unet"] for name, variant in opened.manifest.variants.items()}
    engines = {name: open_engine(opened, one, "onnxruntime") for name, one in components.items()}

    def make(fp8_ms, fp8_bytes=GIB):
        costs = {"reference": (100.0, 2 * GIB), "fp8": (fp8_ms, fp8_bytes)}
        return {
            (bundle / one.plan).read_bytes(): FakePlan(engines[name].run, one.signature, False, *costs[name])
            for name, one in components.items()
        }

    return make


def statuses(report):
    return {gate.name: gate.status for gate in report.candidates["fp8"].gates}


def test_a_comparison_times_each_stage_in_turns(bundle, plans, tmp_path, monkeypatch):
    loops, time_stages = [], timing.time_stages

    def counted(pipeline, make_batch):
        spans = []

        def note(*_):
            spans.append((gpu.replays, gpu.synchronizations))

        with hooked(pipeline, AroundLoops(note, note)):
            stages = time_stages(pipeline, make_batch)
        loops.append((spans[-1][0] - spans[-2][0], spans[-1][1] - spans[-2][1]))
        return stages

    monkeypatch.setattr(timing, "time_stages", counted)
    with fake_tensorrt(plans(50.0)) as gpu:
        report = trtcmp.compare(bundle, tmp_path, require="plan,latency,memory", loop="fused", **QUICK)
    fp8 = report.candidates["fp8"]
    assert (report.verdict, report.judged) == ("pass", "plan"), report.reason
    assert loops == [(1, 1)] * 6  # one replay; the one wait is to read the timesteps, before it
    for variant, call_ms, engine_gib in ((report.reference, 100, 2), (fp8, 50, 1)):
        performance = variant.performance
        assert (variant.loop, variant.loop_reason, performance.gpu, performance.alternated) == (
            "fused",
            None,
            "Stand-in GPU",
            True,
        )
        assert list(performance.stages) == STAGES and performance.latency == performance.stages["loop"]
        means = {name: stage.mean_ms for name, stage in performance.stages.items()}
        assert len(performance.latency.runs_ms) == 2 and means["step"] == pytest.approx(call_ms, rel=0.01)
        assert means["loop"] == pytest.approx(3 * means["step"]) and min(means.values()) > 0
        assert means["text_encoding"] + means["loop"] + means["decoding"] == pytest.approx(means["total"])
        assert performance.warmup_ms > 2 * means["total"]  # it holds the capture
        assert performance.peak_device_bytes / GIB == pytest.approx(engine_gib, abs=0.1)  # not both at once
    assert fp8.ratios.speedup == pytest.approx(2, rel=0.01)
    assert fp8.ratios.speedup_ci95 == pytest.approx((2, 2), rel=0.01)
    assert fp8.ratios.engine_memory == pytest.approx(0.5, rel=0.01)


def test_variants_that_do_not_fit_together_are_timed_alone_and_gated(bundle, plans, tmp_path):
    with fake_tensorrt(plans(120.0, 3 * GIB), memory_bytes=4 * GIB):
        report = trtcmp.compare(bundle, tmp_path, **QUICK)
    fp8 = report.candidates["fp8"]
    assert (fp8.loop, fp8.loop_reason) == ("pipeline", "a fused loop was not asked for")
    assert not fp8.performance.alternated and list(fp8.performance.stages) == STAGES
    assert fp8.ratios.latency == pytest.approx(1.2, rel=0.01)
    assert (report.verdict, statuses(report)["latency"], statuses(report)["memory"]) == ("fail",) * 3


def test_by_default_a_new_step_count_runs_the_loop_once_and_captures_nothing(bundle, plans):
    with fake_tensorrt(plans(50.0)) as gpu:
        pipeline = trtcmp.load(bundle)
        pipeline("a")
        enqueued, replays = gpu.tensorrt.calls["execute_async_v3"], gpu.replays
        for steps in (2, 4, 5):
            pipeline("a", num_inference_steps=steps)
        assert (gpu.tensorrt.calls["execute_async_v3"], gpu.replays) == (enqueued, replays + 2 + 4 + 5)
        pipeline.trtcmp.close()


def test_running_out_of_memory_side_by_side_falls_back(bundle, plans, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trtcmp._compare.measuring.fit_together", lambda *_: True)
    with fake_tensorrt(plans(50.0), memory_bytes=5 * GIB // 2):
        report = trtcmp.compare(bundle, tmp_path, **QUICK | {"samples": 1, "measure_runs": 1})
    assert report.verdict == "pass" and not report.reference.performance.alternated
    assert "Timing one variant at a time" in capsys.readouterr().err


def test_room_is_left_for_what_a_run_needs_besides_its_engines():
    def alone(peak_gib):
        return [Performance(engine_memory_bytes=GIB, peak_device_bytes=peak_gib * GIB)] * 2

    with fake_tensorrt({}, memory_bytes=4 * GIB):
        assert timing.fit_together(alone(3), GIB)
        assert not timing.fit_together(alone(4), GIB)
        assert not timing.fit_together(alone(3), None)


def test_on_a_cpu_both_loops_give_the_same_files_and_no_times(bundle, tmp_path):
    for loop in ("fused", "pipeline"):
        report = trtcmp.compare(bundle, tmp_path / loop, samples=2, runtime="onnxruntime", loop=loop)
        side = report.candidates["fp8"]
        assert (side.loop, side.performance.latency, side.performance.stages) == (loop, None, {})
    for sample in side.samples:
        assert (tmp_path / "fused" / sample.file).read_bytes() == (
            tmp_path / "pipeline" / sample.file
        ).read_bytes()


def test_a_loop_that_cannot_be_fused_is_refused_with_the_reason(bundle, tmp_path):
    options = {"samples": 1, "runtime": "onnxruntime", "pipeline_args": {"guidance_rescale": 0.5}}
    report = trtcmp.compare(bundle, tmp_path, **options)
    assert report.reference.loop == "pipeline"
    with pytest.raises(InputError, match=r"--loop fused cannot be had: .*guidance_rescale"):
        trtcmp.compare(bundle, tmp_path, loop="fused", **options)
    with pytest.raises(InputError, match="Unknown loop 'fuse'"):
        trtcmp.compare(bundle, tmp_path, loop="fuse")


@pytest.mark.gpu(tensorrt=True)
def test_on_a_real_gpu(saved, tmp_path):
    bundle = build(saved(unets.sd21), tmp_path / "bundle", real_plans=True, precision="int8")
    # A miniature is too small to gain from 8 bits, so its ratios are measured and not held to a limit.
    options = QUICK | {"require": "plan,latency,memory", "max_latency_ratio": 100, "max_memory_ratio": 100}
    fused, stock = (
        trtcmp.compare(bundle, tmp_path / loop, loop=loop, **options) for loop in ("fused", "pipeline")
    )
    assert (fused.verdict, stock.verdict, fused.reference.loop) == ("pass", "pass", "fused")
    int8 = fused.candidates["int8"]
    assert (
        list(int8.performance.stages) == STAGES and int8.performance.alternated and int8.ratios.speedup_ci95
    )
    assert int8.metrics["psnr_db"].mean == pytest.approx(
        stock.candidates["int8"].metrics["psnr_db"].mean, abs=1
    )
