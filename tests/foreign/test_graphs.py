"""Graphs that ModelOpt and Optimum really exported, as variants of a bundle."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtcmp
from harness import building
from harness.calling import image
from harness.serving import serving
from miniatures import image_transformers, unets
from trtcmp._bundle.bundle import open_bundle


def build(*arguments, **options):
    return open_bundle(building.build(*arguments, **options))


@pytest.fixture
def add(saved, bundle):
    def add(file, name="theirs", **options):
        return build(saved(unets.sd15), bundle, name=name, onnx={"unet": file}, **options)

    return add


def edited(source, target, change):
    model = onnx.load(source)
    change(model)
    onnx.save(model, target)
    return target


def scale_weights(factor, part):
    def change(model):
        for tensor in (tensor for tensor in model.graph.initializer if part in tensor.name):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * factor, tensor.name))

    return change


def compare(bundle, run, *candidates, **options):
    return trtcmp.compare(bundle, run, candidate=candidates, samples=2, runtime="onnxruntime", **options)


def psnr(report, name):
    return report.candidates[name].metrics["psnr_db"].mean


def test_a_sound_graph_passes_and_a_damaged_one_scores_low(add, bundle, modelopt, tmp_path):
    add(modelopt(None), "sound")
    add(edited(modelopt(None), tmp_path / "m.onnx", scale_weights(0.8, "conv_out")), "damaged")
    report = compare(bundle, tmp_path / "run", "sound", "damaged", "fp8", min_psnr=45)
    assert psnr(report, "sound") > 50 > 40 > psnr(report, "damaged")
    assert "damaged" in report.reason and "sound" not in report.reason and report.verdict == "fail"


@pytest.mark.parametrize("precision, algorithm", [("fp8", "max"), ("int8", "max"), ("int8", "smoothquant")])
def test_modelopts_layers_are_found_and_diagnosed(add, bundle, modelopt, tmp_path, precision, algorithm):
    variants = add(modelopt(precision, algorithm=algorithm)).manifest.variants
    theirs = variants["theirs"].components["unet"]
    assert variants["theirs"].precision == precision
    assert theirs.quantized.keys() >= variants["fp8"].components["unet"].quantized.keys()
    assert "conv_in" not in theirs.quantized and theirs.foreign.traced_share > 0.99
    report = compare(bundle, tmp_path / "run", "theirs", layers=True, gate="none")
    assert 20 < psnr(report, "theirs") < 60
    assert "resnets" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_layers_says_why_it_cannot_trace_a_graph(add, bundle, modelopt, tmp_path):
    def number_everything(model):
        names = {tensor.name: f"w{index}" for index, tensor in enumerate(model.graph.initializer)}
        for tensor in model.graph.initializer:
            tensor.name = names[tensor.name]
        for index, node in enumerate(model.graph.node):
            node.name, node.input[:] = f"n{index}", [names.get(name, name) for name in node.input]

    add(edited(modelopt(None), tmp_path / "m.onnx", number_everything))
    with pytest.raises(trtcmp.InputError, match="do not say which modules"):
        compare(bundle, tmp_path / "run", "theirs", layers=True)


def test_every_component_that_optimum_exports_gives_stocks_image(saved, optimum, tmp_path):
    parts = ["text_encoder", "text_encoder_2", "vae_decoder"]
    files = {name: optimum(name) for name in ("unet", *parts)}
    build(saved(unets.sdxl), tmp_path / "b", name="theirs", onnx=files, components=parts)
    ours = image(trtcmp.load(tmp_path / "b", variant="theirs", runtime="onnxruntime"), "a kite")
    assert np.abs(ours - image(unets.sdxl(), "a kite", num_inference_steps=3)).mean() < 0.5


def test_a_timestep_of_another_scale_is_found(saved, modelopt, tmp_path, capsys):
    def in_thousands(model):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(1000), "thousand"))
        model.graph.node.insert(0, onnx.helper.make_node("Div", ["sigma", "thousand"], ["timestep"]))
        next(value for value in model.graph.input if value.name == "timestep").name = "sigma"

    file = edited(modelopt(None, image_transformers.flux_schnell), tmp_path / "m.onnx", in_thousands)
    made = build(
        saved(image_transformers.flux_schnell), tmp_path / "b", name="theirs", onnx={"transformer": file}
    )
    assert (
        max(made.manifest.variants["theirs"].components["transformer"].checks["relative_l2"].values()) < 0.01
    )
    assert "--io sigma=timestep*1000" in capsys.readouterr().err


def test_tensors_with_other_names_are_matched_by_shape(add, modelopt, capsys):
    add(modelopt(None, names={"sample": "x", "timestep": "t", "encoder_hidden_states": "context"}))
    said = capsys.readouterr().err
    assert all(pair in said for pair in ("x=sample", "t=timestep", "context=encoder_hidden_states"))


def test_an_ambiguous_match_is_refused_with_the_flag_that_settles_it(saved, modelopt, tmp_path):
    file = modelopt(None, image_transformers.flux, names={"timestep": "a", "guidance": "b"})
    options = {"name": "theirs", "onnx": {"transformer": file}}
    with pytest.raises(trtcmp.InputError, match=r"ambiguous. Give --io a=timestep or --io a=guidance"):
        build(saved(image_transformers.flux), tmp_path / "b", **options)
    build(saved(image_transformers.flux), tmp_path / "b", io={"a": "timestep"}, **options)
    assert "theirs" in open_bundle(tmp_path / "b").manifest.variants


def test_other_weights_are_refused_as_a_wrong_match(add, bundle, modelopt, tmp_path):
    before = (bundle / "manifest.json").read_bytes()
    with pytest.raises(trtcmp.InputError, match=r"relative L2.*over 0\.3 means a wrong match"):
        add(edited(modelopt(None), tmp_path / "m.onnx", scale_weights(-1, "conv_out")))
    assert (bundle / "manifest.json").read_bytes() == before


def test_a_graph_that_mixes_types_is_refused_with_the_node(add, modelopt, tmp_path):
    def narrow_a_bias(model):
        bias = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("conv_out.bias"))
        bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias).astype("f2"), bias.name))

    with pytest.raises(trtcmp.InputError, match="mixes FLOAT and FLOAT16 in /backbone/conv_out/Conv"):
        add(edited(modelopt(None), tmp_path / "m.onnx", narrow_a_bias))


def test_fixed_shapes_work_if_they_fit(add, modelopt):
    add(file := modelopt(None, free=False))
    with pytest.raises(trtcmp.InputError, match=r"takes sample as \[2, 4, 8, 8\].*\[2, 4, 16, 16\]"):
        add(file, height=32, width=32)


def test_external_weights_are_copied_into_the_bundle(add, bundle, modelopt, tmp_path):
    (folder := tmp_path / "theirs").mkdir()
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(onnx.load(modelopt("fp8")), folder / "model.onnx", save_as_external_data=True, **options)
    add(folder / "model.onnx")
    shutil.rmtree(folder)
    assert psnr(compare(bundle, tmp_path / "run", "theirs", gate="none"), "theirs") > 20


def test_a_rebuild_keeps_it_or_says_why_not(add, bundle, saved, modelopt, tmp_path):
    add(file := shutil.copyfile(modelopt(None, free=False), tmp_path / "m.onnx"))
    file.unlink()
    assert "theirs" in build(saved(unets.sd15), bundle).manifest.variants
    assert "theirs" in build(saved(unets.sd15), bundle, calibration_seed=77).manifest.variants
    with pytest.raises(trtcmp.InputError, match=r"theirs cannot be kept.*takes sample as.*--reset onnx"):
        build(saved(unets.sd15), bundle, height=32, width=32)
    with pytest.raises(trtcmp.InputError, match=r"theirs cannot be kept.*--swap-lora"):
        build(saved(unets.sd15), bundle, swap_lora=True)
    assert (
        "theirs" not in build(saved(unets.sd15), bundle, height=32, width=32, reset="onnx").manifest.variants
    )
    assert not (bundle / "theirs/unet.onnx").exists()


def test_a_free_batch_follows_the_bundle_into_a_range(add, bundle, saved, modelopt):
    add(modelopt(None))
    build(saved(unets.sd15), bundle, batch_range="1:2")
    pipeline = trtcmp.load(bundle, variant="theirs", runtime="onnxruntime")
    stock = image(unets.sd15(), ["a kite", "a boat"], num_inference_steps=3)
    assert np.abs(image(pipeline, ["a kite", "a boat"]) - stock).mean() < 0.5


@pytest.mark.slow
def test_it_is_compiled_skipped_packed_verified_and_served(add, bundle, saved, modelopt, tmp_path):
    build(saved(unets.sd15), bundle, scheduler="ddim", num_inference_steps=8)
    made = add(modelopt("fp8"), num_inference_steps=8, real_plans=True)
    assert (bundle / made.manifest.variants["theirs"].components["unet"].plan).stat().st_size > 100_000
    assert trtcmp.inspect(bundle, variant="theirs", gpu="L40S").variants["theirs"].components["unet"].kernels
    samples = {"fit_samples": 2, "search_samples": 2, "confirm_samples": 2}
    trtcmp.tune(
        bundle, "theirs", out=tmp_path / "tune", name="fast", computed_steps=5, gate="none", **samples
    )
    build(saved(unets.sd15), bundle, num_inference_steps=8, calibration_seed=77)
    fast = open_bundle(bundle).manifest.variants["fast"]
    assert fast.skipping and fast.components["unet"].onnx == "theirs/unet.onnx"
    assert compare(bundle, tmp_path / "run", "fast", gate="none").candidates["fast"].engine_calls == 5
    trtcmp.pack(bundle, tmp_path / "pack", variant="fast")
    assert trtcmp.verify(tmp_path / "pack", report=tmp_path / "run", graphs=True).verdict == "pass"
    expected = image(trtcmp.load(tmp_path / "pack", runtime="onnxruntime"), "a kite", seed=3)
    with serving(tmp_path / "pack", tmp_path / "log") as server:
        assert np.array_equal(server.images(prompt="a kite", seed=3)[0], expected)
