import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch
from PIL import Image

import trtcmp
from miniatures import unets
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import File
from trtcmp._core.graph.files import load_graph
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._util.files import sha256

STOCK = {"precision": "int8", "recipe": "stock"}


@pytest.fixture
def bundle(built):
    return built(unets.ddpm, **STOCK)


@pytest.fixture
def guided(built):
    return built(unets.sd15, batch_size=2, guidance_scale=5.0, negative_prompt="blurry", **STOCK)


def compare(bundle, run, **options):
    return trtcmp.compare(bundle, run, **{"samples": 2, "runtime": "onnxruntime"} | options)


def pixels(path):
    return np.asarray(Image.open(path)).astype(float)


def with_constant(bundle, folder, variants, name, value):
    """A copy in which these variants' graphs are wrong, and whose manifest vouches for them."""
    copy = shutil.copytree(bundle, folder)
    manifest = open_bundle(copy).manifest
    for variant in variants:
        path = copy / variant / "unet.onnx"
        model = load_graph(path)
        held = model.graph.initializers[name]
        held.const_value = ir.Tensor(np.full(held.shape.numpy(), value, np.float16))
        ir.save(model, path)
        manifest.files[f"{variant}/unet.onnx"] = File(sha256=sha256(path), bytes=path.stat().st_size)
    (copy / "manifest.json").write_text(manifest.model_dump_json())
    return copy


def test_the_report_says_what_was_and_was_not_measured(bundle, tmp_path):
    compare(bundle, tmp_path, seed=5, gate="none", max_latency_ratio=1.1)
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert [report[key] for key in ("verdict", "runtime", "judged")] == ["pass", "onnxruntime", "onnx"]
    candidate = report["candidates"]["int8"]
    assert set(candidate["files"]) == {"int8/unet.onnx", "int8/unet.onnx.data"}
    assert candidate["performance"]["latency"] is None and candidate["performance"]["reason"]
    assert {gate["name"]: gate["status"] for gate in candidate["gates"]}["latency"] == "not measured"
    sample = candidate["samples"][1]
    assert (sample["seed"], sample["prompt"], sample["file"]) == (6, None, "int8/0001.png")
    mse = np.mean((pixels(tmp_path / sample["file"]) - pixels(tmp_path / sample["reference_file"])) ** 2)
    assert sample["metrics"]["psnr_db"] == pytest.approx(10 * np.log10(255**2 / mse))


def test_both_sides_get_the_same_noise_under_a_stochastic_scheduler(bundle, tmp_path):
    report = compare(bundle, tmp_path, candidate="reference", scheduler="ddpm")
    (candidate,) = report.candidates.values()
    assert candidate.metrics["psnr_db"].min == 100
    assert not np.array_equal(
        pixels(tmp_path / "reference/0000.png"), pixels(tmp_path / "reference/0001.png")
    )


def test_the_reference_makes_the_stock_pipelines_images_whatever_the_batch(guided, tmp_path):
    prompts = ["a fox", "a lighthouse", "a teapot"]
    report = compare(
        guided, tmp_path, prompt=prompts, samples=None, seed=7, guidance_scale=3.0, noise_floor=True
    )
    stock = unets.sd15()
    for index, prompt in enumerate(prompts):
        options = {"negative_prompt": "blurry", "guidance_scale": 3.0, "num_inference_steps": 3}
        image = stock(prompt, generator=torch.Generator().manual_seed(7 + index), **options).images[0]
        assert np.abs(pixels(tmp_path / f"reference/{index:04}.png") - np.asarray(image)).max() <= 2
    assert 45 < report.reference.noise_floor["psnr_db"].mean < 100


def test_a_wrong_reference_fails_though_the_candidate_matches_it(bundle, tmp_path):
    wrong = with_constant(bundle, tmp_path / "wrong", ["reference", "int8"], "conv_out.bias", 0.1)
    report = compare(wrong, tmp_path / "run", gate="none")
    assert report.verdict == "fail"
    assert [control.call for control in report.reference.controls] == [0, 1, 2]
    assert [gate.status for gate in report.reference.gates] == ["fail"]
    assert "fail" not in [gate.status for gate in report.candidates["int8"].gates]


def test_blank_images_never_match(bundle, tmp_path):
    blank = with_constant(bundle, tmp_path / "blank", ["reference", "int8"], "conv_out.bias", 1000)
    report = compare(blank, tmp_path / "run", gate="none", scheduler="ddim", num_inference_steps=1)
    assert all("blank" in sample.failure for sample in report.candidates["int8"].samples)
    assert report.verdict == "fail"


@pytest.mark.parametrize("loop", ["pipeline", "auto"])
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (torch.inf, "infinity")])
def test_nan_or_infinity_fails_with_its_step(bundle, tmp_path, monkeypatch, loop, value, word):
    run = OnnxEngine.run

    def faulty(engine, inputs):
        outputs = run(engine, inputs)
        if engine._path.parent.name == "int8" and inputs["timestep"][0] == 333:
            outputs["output"][0, 0, 0, 0] = value  # the scheduler clips an infinity away
        return outputs

    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(OnnxEngine, "run", faulty)
    monkeypatch.setattr(OnnxEngine, "enqueue", faulty)
    report = compare(bundle, tmp_path / "run", gate="none", loop=loop)
    assert report.verdict == "fail"
    assert report.candidates["int8"].samples[0].failure.startswith(f"{word} in unet's output at step 2")


@pytest.mark.parametrize("item", ["plan", "latency", "memory"])
def test_what_is_required_and_cannot_be_measured_is_refused_at_once(bundle, tmp_path, item):
    with pytest.raises(InputError, match=f"--require {item} needs the plans to run on a GPU"):
        compare(bundle, tmp_path / "run", gate="none", require=item)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "--samples is 0"),
        ({"num_inference_steps": 0}, "--num-inference-steps is 0"),
        ({"height": 16}, "--height is 16, but .* serve only 8"),
        ({"batch_size": 2}, "--batch-size is 2"),
        ({"candidate": "int9"}, "Did you mean 'int8'"),
        ({"prompt": "a fox"}, "no effect"),
        ({"guidance_scale": 3.0}, "--guidance-scale would have no effect"),
        ({"pipeline_args": {"steps": 1}}, "takes no 'steps'"),
        ({"scheduler": "dimm"}, "Did you mean 'ddim'"),
        ({"scheduler": "euler"}, "needs its input scaled"),
        ({"scheduler_args": {"clip_smaple": False}}, "Did you mean 'clip_sample'"),
        ({"hieght": 8}, "Did you mean 'height'"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_anything_is_written(bundle, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compare(bundle, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_guidance_that_changes_the_engines_batch_is_refused(guided, tmp_path):
    with pytest.raises(InputError, match="--guidance-scale either side of 1"):
        compare(guided, tmp_path / "run", guidance_scale=1.0)


def test_an_explicit_tensorrt_never_falls_back(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        compare(bundle, tmp_path / "run", runtime="tensorrt")


def test_a_truncated_prompt_gets_a_warning(guided, tmp_path, capsys):
    compare(guided, tmp_path, prompt="fox " * 100, samples=1)
    assert "truncates 1 of the prompts" in capsys.readouterr().err


def test_someone_elses_folder_is_left_alone(bundle, tmp_path):
    (tmp_path / "report.json").write_text("mine")
    with pytest.raises(InputError, match="not a run's"):
        compare(bundle, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.json", "mine")]
