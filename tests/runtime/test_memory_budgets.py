"""Whole commands at FLUX's sizes, on the stand-in GPU."""

import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trtcmp
from miniatures import unets
from tests.support.fake_tensorrt import bundle_plans, fake_tensorrt
from tests.support.flux_sizes import CONTEXT_BYTES, GIB, build_flux, flux_on_a_gpu, miniature
from tests.support.stock import command, saved_image
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.device import cuda, memory
from trtcmp._runtime.backends import open_engines

pytestmark = pytest.mark.slow

QUICK = {"samples": 2, "warmup_runs": 1, "measure_runs": 1}


@pytest.fixture(scope="module")
def builds(saved, tmp_path_factory):
    """By the GPU's size: the bundle, and what the stand-in saw. The small one's plans can stream."""
    by_memory = {}
    for memory_gib, small in ((24, True), (48, False)):
        with pytest.MonkeyPatch.context() as patch, flux_on_a_gpu(memory_gib) as gpu:
            patch.setenv("TRTCMP_CACHE", str(tmp_path_factory.mktemp("cache")))
            out = tmp_path_factory.mktemp("flux") / "bundle"
            by_memory[memory_gib] = (
                build_flux(saved(miniature), out, offload=small, weight_streaming=small),
                gpu,
            )
    return by_memory


def gates(report):
    return {gate.name: gate for gate in report.candidates["fp8"].gates}


def test_a_build_on_24_gib_gives_the_graph_that_one_on_48_does(builds):
    small, large = (builds[size][0] / "fp8" for size in (24, 48))
    assert load_file(small / "transformer.scales.safetensors")
    for name in ("transformer.scales.safetensors", "transformer.onnx.data"):
        assert (small / name).read_bytes() == (large / name).read_bytes()


def test_calibration_encodes_first_and_then_keeps_the_denoiser_there(builds):
    calls = [name for name in builds[24][1].calls if name != "text_encoder"]
    encode, denoise = "text_encoder_2", "transformer"
    probes = [encode, denoise] * 3  # with the first sample's prompt, the shortest and the longest
    assert calls[:13] == [*probes, encode, encode, denoise, denoise, "vae", denoise, denoise]
    assert calls.count("vae") == 2  # once more for the whole sample that the reference is held to


def test_corrections_take_what_is_free_once_the_encoders_have_left(builds):
    (small,), (large,) = (builds[size][1].covariance_budgets for size in (24, 48))
    assert 0.5 < small / GIB < 2
    assert large / GIB > 48 - 22.2 - 8.9  # more than there would be beside T5


def test_a_build_that_cannot_fit_is_refused_before_anything_moves(saved, tmp_path):
    with (
        flux_on_a_gpu(24) as gpu,
        pytest.raises(InputError, match=r"31\.4 GiB.* 23\.5 GiB are free.*--offload.*--weight-streaming"),
    ):
        build_flux(saved(miniature), tmp_path / "bundle")
    assert gpu.peak_bytes == CONTEXT_BYTES


@pytest.mark.parametrize(
    ("memory_gib", "run", "message"),
    [
        (
            24,
            lambda b, out: trtcmp.compare(b, out),
            "reference needs 31.4 GiB.*--offload, and .*--weight-str",
        ),
        (
            16,
            lambda b, out: trtcmp.compare(b, out, offload=True),
            "22.2 GiB.*room, first run `trtcmp compile .* --variant reference --weight-streaming`",
        ),
        (
            24,
            lambda b, out: trtcmp.compare(b, out, reference="fp8", candidate="fp8", noise_floor=True),
            "PyTorch",
        ),
        (16, lambda b, out: trtcmp.generate(b, out), r"fp8 needs 20.8 GiB.*pass --offload\.$"),
        (16, lambda b, out: trtcmp.load(b), "fp8 needs 20.8 GiB"),
        (
            16,
            lambda b, out: trtcmp.tune(b, "fp8", min_psnr=30, out=out, offload=True),
            "reference needs 22.2.*With 2 such GPUs.*--tensor-parallel 2",
        ),
    ],
)
def test_a_later_stage_that_cannot_fit_is_refused_at_the_start(builds, tmp_path, memory_gib, run, message):
    with flux_on_a_gpu(memory_gib) as gpu, pytest.raises(InputError, match=message):
        run(shutil.copytree(builds[48][0], tmp_path / "bundle"), tmp_path / "out")
    assert gpu.peak_bytes == CONTEXT_BYTES


def test_swappable_weights_are_not_told_to_stream(built, monkeypatch):
    folder = built(unets.sd15, precision="none", swap_lora=True)
    with fake_tensorrt({}):
        monkeypatch.setattr(cuda, "free_bytes", lambda: 1000)
        with pytest.raises(InputError, match="To make room, build again with --no-swap-lora"):
            memory.check_room({}, 0, eager=False, bundle=open_bundle(folder), variants=["reference"])


def test_a_tight_fit_is_tried_with_a_warning(builds, tmp_path, capsys):
    for memory_gib in (24, 48):
        with flux_on_a_gpu(memory_gib):
            trtcmp.generate(builds[48][0], tmp_path / str(memory_gib))
        assert ("To make room, pass --offload." in capsys.readouterr().err) == (memory_gib == 24)


def test_a_streamed_reference_gives_the_same_pictures_and_no_memory_ratio(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", "0")
    with flux_on_a_gpu(24):
        small = trtcmp.compare(builds[24][0], tmp_path / "small", offload=True, require="memory", **QUICK)
    with flux_on_a_gpu(80):
        large = trtcmp.compare(builds[24][0], tmp_path / "large", require="memory", **QUICK)
    for side in ("reference", "fp8"):
        assert np.array_equal(*(saved_image(tmp_path / run, 1, side) for run in ("small", "large")))

    fp8 = small.candidates["fp8"]
    assert fp8.performance.streamed_bytes == 0
    assert 1 < small.reference.performance.streamed_bytes / GIB < 4
    assert (fp8.ratios.engine_memory, fp8.ratios.peak_device) == (None, None)
    assert gates(small)["memory"].status == "not measured" and "streams" in gates(small)["memory"].detail
    assert small.verdict == "pass" and "Not measured: memory" in small.reason
    assert any(note.startswith("reference read") for note in small.notes)

    assert (large.verdict, large.notes) == ("pass", ())
    assert large.candidates["fp8"].ratios.engine_memory == pytest.approx(0.53, abs=0.01)


def test_only_what_does_not_fit_the_builds_gpu_is_compiled_to_stream(builds):
    variants = open_bundle(builds[24][0]).manifest.variants
    plans = {name: variant.components["transformer"].current_plan for name, variant in variants.items()}
    assert {name: plan.weight_streaming for name, plan in plans.items()} == {"reference": True, "fp8": False}


def test_the_advice_for_a_small_gpu_is_enough_and_its_plans_pass_no_memory_gate(builds, tmp_path):
    bundle = shutil.copytree(builds[48][0], tmp_path / "bundle")
    with flux_on_a_gpu(12):
        with pytest.raises(InputError, match="pass --offload, and first run") as refused:
            trtcmp.compare(bundle, tmp_path / "run", **QUICK)
        assert command(*shlex.split(str(refused.value).split("`")[1])[1:]) == 0
        report = trtcmp.compare(bundle, tmp_path / "run", offload=True, **QUICK)
    sides = (report.reference.performance, report.candidates["fp8"].performance)
    assert sides[0].engine_memory_bytes == pytest.approx(sides[1].engine_memory_bytes, rel=0.01)
    assert gates(report)["memory"].status == "not measured"


def test_variants_are_not_timed_together_if_one_would_stream_for_it(builds, tmp_path):
    bundle = shutil.copytree(builds[48][0], tmp_path / "bundle")
    with flux_on_a_gpu(38), pytest.MonkeyPatch.context() as patch:
        assert command("compile", bundle, "--weight-streaming") == 0
        patch.setattr("trtcmp._compare.measuring.fit_together", lambda *_: True)
        report = trtcmp.compare(bundle, tmp_path / "run", offload=True, **QUICK)
    assert not report.reference.performance.alternated


@pytest.mark.parametrize("loop", ["fused", "pipeline"])
def test_moving_an_encoder_is_not_timed_with_the_loop(builds, tmp_path, loop):
    with flux_on_a_gpu(80) as gpu:
        gpu.copy_ms_per_gib = 100.0
        report = trtcmp.compare(builds[48][0], tmp_path, offload=True, loop=loop, **QUICK)
    fp8 = report.candidates["fp8"]
    assert fp8.ratios.speedup == pytest.approx(1 / 0.52, rel=0.01)
    assert fp8.performance.stages["text_encoding"].mean_ms > 2 * 887  # T5 comes and goes


def test_generate_encodes_every_prompt_before_the_engine_opens(builds, tmp_path):
    with flux_on_a_gpu(24) as gpu:
        trtcmp.generate(builds[48][0], tmp_path, prompt=["a cat", "a dog"], offload=True)
    assert gpu.calls == ["text_encoder", "text_encoder_2"] * 3 + ["vae"] * 2  # once to check the options
    assert gpu.peak_bytes / GIB < 15


def test_a_loaded_pipeline_encodes_beside_an_engine_that_fills_the_gpu(builds):
    with flux_on_a_gpu(24) as gpu:
        pipeline = trtcmp.load(builds[24][0], "reference", offload=True)
        idle = gpu.used_bytes
        for prompt in ("a cat", "a dog"):
            pipeline(prompt)
        assert idle / GIB > 24 - 8.9 and gpu.used_bytes == pytest.approx(idle, abs=GIB // 100)
        pipeline.trtcmp.close()
    assert gpu.calls.count("text_encoder_2") == 2


def test_streaming_engines_share_the_gpu(built, monkeypatch):
    folder = built(unets.sd15, precision="none", components="all", weight_streaming=True, target="sm89")
    bundle, sizes = open_bundle(folder), {"unet": 8 * GIB, "text_encoder": 6 * GIB, "vae_decoder": GIB}
    components = bundle.manifest.variants["reference"].components
    by_path = {components[name].plan: size for name, size in sizes.items()}
    monkeypatch.setattr(memory, "plan_bytes", lambda bundle, path: by_path[path])
    monkeypatch.setattr(memory, "working_bytes", lambda served: GIB)

    def zeros(component):
        return lambda inputs: {spec.name: torch.zeros(spec.shape) for spec in component.signature.outputs}

    plans = bundle_plans(folder, zeros)
    for path, size in by_path.items():
        blob = (folder / path).read_bytes()
        plans[blob] = plans[blob]._replace(weights_bytes=size)
    with (
        fake_tensorrt(plans, memory_bytes=10 * GIB),
        open_engines(bundle, "reference", "tensorrt") as engines,
    ):
        streamed = {name: round(engine.streamed_bytes / GIB) for name, engine in engines.items()}
        assert cuda.free_bytes() == pytest.approx(GIB, rel=0.01)
    assert streamed == {"unet": 4, "text_encoder": 2, "vae_decoder": 0}
