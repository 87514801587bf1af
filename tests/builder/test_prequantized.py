import copy
import fractions
import json
import shutil

import modelopt.torch.opt as mto
import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import torch
from modelopt.torch.quantization.nn import TensorQuantizer
from safetensors.torch import load_file
from typer.testing import CliRunner

import trtcmp
from harness.building import stages_in_process
from miniatures import unets
from trtcmp._build import calibration
from trtcmp._bundle.bundle import open_bundle
from trtcmp._cli.main import app
from trtcmp._core.graph.files import load_graph
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.modelopt_files import with_checkpoint
from trtcmp._core.loaders.objects import describe
from trtcmp._core.loaders.source import resolve
from trtcmp._core.quantization.modelopt_scales import survey
from trtcmp._util.errors import InputError

ATTENTION = "mid_block.attentions.0"
LINEAR, CONV = f"{ATTENTION}.to_out.0", "mid_block.resnets.0.conv1"
FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}


def config(formats):
    entries = [{"quantizer_name": pattern, "cfg": cfg} for pattern, cfg in formats.items()]
    return {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *entries], "algorithm": "max"}


def quantized(settings):
    """Calibrated on inputs that no sampler makes, so that ranges found again would differ."""
    pipeline = unets.ddpm()
    mtq.quantize(pipeline.unet, copy.deepcopy(settings), lambda unet: unet(9 * torch.randn(2, 3, 8, 8), 5))
    return pipeline


def build(model, out, **options):
    with stages_in_process(real_plans=False):
        return trtcmp.build(model, out, num_inference_steps=2, **options)


def load(model, checkpoint=None, **options):
    return load_pipeline(with_checkpoint(resolve(model, **options), checkpoint), torch.float32)


@pytest.fixture(scope="module")
def smoothed():
    pipeline = quantized(mtq.INT8_SMOOTHQUANT_CFG)
    # As in ModelOpt's example. These layers keep their smoothing.
    mtq.disable_quantizer(pipeline.unet, lambda name: "time_emb" in name or "conv_in" in name)
    return pipeline


@pytest.fixture(scope="module")
def checkpoint(smoothed, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "backbone.pt"
    mto.save(smoothed.unet, path)
    return path


@pytest.fixture(scope="module")
def hf_folder(smoothed, tmp_path_factory):
    """What enable_huggingface_checkpointing writes, without patching diffusers for every other test."""
    folder = tmp_path_factory.mktemp("hf")
    smoothed.save_pretrained(folder)
    torch.save(mto.modelopt_state(smoothed.unet), folder / "unet/modelopt_state.pth")
    return folder


@pytest.fixture
def samples_run(monkeypatch):
    counts, generate = [], calibration.generate
    monkeypatch.setattr(calibration, "generate", lambda *a: counts.append(len(a[2])) or generate(*a))
    return counts


def assert_is_the_checkpoint(bundle, unet):
    variant = open_bundle(bundle).manifest.variants["int8"]
    layers = {
        name: layer
        for name, layer in unet.named_modules()
        if hasattr(layer, "weight_quantizer") and layer.weight_quantizer.is_enabled
    }
    assert variant.components["unet"].quantized == dict.fromkeys(layers, "int8")
    assert variant.calibration is None
    scales = load_file(bundle / "int8/unet.scales.safetensors")
    stored = load_graph(bundle / "int8/unet.onnx").graph.initializers
    for name, layer in layers.items():
        for role in ("input", "weight"):
            modelopt_scale = getattr(layer, f"{role}_quantizer").amax.squeeze() / 127
            assert torch.equal(scales[f"{name}.{role}_scale"], modelopt_scale.half().float())
            assert np.array_equal(stored[f"{name}.{role}_scale"].const_value.numpy(), modelopt_scale.half())
    factors = layers[LINEAR].input_quantizer.pre_quant_scale
    assert np.array_equal(stored[f"{LINEAR}.smoothing"].const_value.numpy(), factors.half())
    codes = (layers[LINEAR].weight.detach() / scales[f"{LINEAR}.weight_scale"][:, None]).round()
    assert np.array_equal(stored[f"{LINEAR}.weight_packed"].const_value.numpy(), codes)


def test_the_command_builds_a_saved_checkpoint_from_one_sample(
    smoothed, checkpoint, saved, tmp_path, samples_run
):
    words = f"build {saved(unets.ddpm)} --modelopt-checkpoint {checkpoint.parent} --num-inference-steps 2"
    with stages_in_process(real_plans=False):
        result = CliRunner().invoke(app, [*words.split(), "--out", str(tmp_path / "bundle")])
    assert result.exit_code == 0, result.exception
    assert samples_run == [1]
    assert_is_the_checkpoint(tmp_path / "bundle", smoothed.unet)
    report = trtcmp.compare(
        tmp_path / "bundle", tmp_path / "run", runtime="onnxruntime", samples=1, gate="none"
    )
    assert report.verdict == "pass"
    assert report.candidates["int8"].metrics["psnr_db"].mean < 100

    files = open_bundle(tmp_path / "bundle").manifest.files
    with stages_in_process(real_plans=False):
        assert open_bundle(trtcmp.build(saved(unets.ddpm), tmp_path / "bundle")).manifest.files == files
    with pytest.raises(InputError, match="Choose another --out"):
        build(saved(unets.ddpm), tmp_path / "bundle", precision="fp8", reset="modelopt_checkpoint")


def test_a_folder_from_hugging_face_checkpointing_builds(smoothed, hf_folder, tmp_path, samples_run):
    assert_is_the_checkpoint(build(hf_folder, tmp_path / "bundle"), smoothed.unet)
    assert samples_run == [1]


def test_the_reference_has_the_weights_from_before_smoothing(checkpoint, hf_folder, saved):
    original = unets.ddpm().unet.state_dict()
    for pipeline in (load(hf_folder), load(saved(unets.ddpm), checkpoint)):
        torch.testing.assert_close(pipeline.unet.state_dict(), original)


def test_a_quantized_object_keeps_its_mixture_and_is_left_as_it_was(tmp_path, samples_run):
    formats = {f"{CONV}.{role}_quantizer": FP8 for role in ("input", "weight")}
    formats |= {f"{LINEAR}.{role}_quantizer": NVFP4 for role in ("input", "weight")}
    pipeline = quantized(config(formats | {f"{ATTENTION}.[qkv]_bmm_quantizer": FP8}))
    before, unet = describe(pipeline), pipeline.unet

    bundle = build(pipeline, tmp_path / "bundle", name="mine", target="sm120")
    assert pipeline.unet is unet
    assert describe(pipeline) == before
    assert samples_run == [1]
    variant = open_bundle(bundle).manifest.variants["mine"]
    assert variant.precision == "nvfp4"
    assert variant.components["unet"].quantized == {CONV: "fp8", ATTENTION: "fp8", LINEAR: "nvfp4"}
    amax = {
        name: float(q.amax)
        for name, q in unet.named_modules()
        if isinstance(q, TensorQuantizer) and q.is_enabled
    }
    modelopt_scales = {
        **{f"{CONV}.{role}_scale": amax[f"{CONV}.{role}_quantizer"] / 448 for role in ("input", "weight")},
        **{
            f"{LINEAR}.{role}_scale": amax[f"{LINEAR}.{role}_quantizer"] / 2688
            for role in ("input", "weight")
        },
        # The graph multiplies both by 16 ** -0.25 first.
        f"{ATTENTION}.query_scale": amax[f"{ATTENTION}.q_bmm_quantizer"] / 2 / 448,
        f"{ATTENTION}.key_scale": amax[f"{ATTENTION}.k_bmm_quantizer"] / 2 / 448,
        f"{ATTENTION}.value_scale": amax[f"{ATTENTION}.v_bmm_quantizer"] / 448,
        f"{ATTENTION}.softmax_scale": 1 / 448,
    }
    bundle_scales = {
        name: float(scale) for name, scale in load_file(bundle / "mine/unet.scales.safetensors").items()
    }
    assert bundle_scales == pytest.approx(modelopt_scales, rel=2**-10)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "mse"},
        {"ignored_layers": CONV},
        {"calibration_size": 4},
        {"calibration_steps": 4},
        {"calibration_budget": 1},
        {"component_precision": "vae_decoder=int8"},
    ],
    ids=str,
)
def test_options_of_calibration_are_refused(smoothed, hf_folder, tmp_path, options):
    for model in (smoothed, hf_folder):
        with pytest.raises(InputError, match="would have no effect: ModelOpt quantized"):
            build(model, tmp_path / "bundle", **options)


def test_another_precision_is_refused(hf_folder, tmp_path):
    with pytest.raises(InputError, match="ModelOpt quantized this model to int8"):
        build(hf_folder, tmp_path / "bundle", precision="fp8")


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ({"weight": FP8}, "input_quantizer in 16 bits"),
        ({"input": FP8, "weight": {"num_bits": 4}}, "num_bits 4"),
        ({"input": {"num_bits": 8, "axis": -1}, "weight": {"num_bits": 8}}, "along axis -1"),
    ],
)
def test_formats_that_no_graph_holds_are_refused(formats, message):
    pipeline = quantized(config({f"{LINEAR}.{role}_quantizer": cfg for role, cfg in formats.items()}))
    with pytest.raises(InputError, match=message):
        survey(None, pipeline)


def test_a_compressed_model_is_refused():
    pipeline = quantized(config({f"{LINEAR}.{role}_quantizer": FP8 for role in ("input", "weight")}))
    mtq.compress(pipeline.unet)
    with pytest.raises(InputError, match=r"before mtq\.compress"):
        survey(None, pipeline)


def test_a_pickle_of_other_classes_needs_allow_pickle(checkpoint, saved, tmp_path):
    torch.save(torch.load(checkpoint) | {"extra": fractions.Fraction(1, 2)}, path := tmp_path / "other.pt")
    with pytest.raises(InputError, match=r"fractions\.Fraction.*--allow-pickle"):
        load(saved(unets.ddpm), path)
    assert load(saved(unets.ddpm), path, allow_pickle=True).unet


def test_a_calibrator_that_cannot_be_imported_is_not_needed(checkpoint, saved, tmp_path, monkeypatch):
    calibrator = type("Calibrator", (), {"__module__": "fractions"})
    with monkeypatch.context() as patch:
        patch.setattr(fractions, "Calibrator", calibrator, raising=False)
        torch.save(torch.load(checkpoint) | {"calibrator": calibrator}, path := tmp_path / "other.pt")
    assert load(saved(unets.ddpm), path, allow_pickle=True).unet


def test_wrong_files_are_refused(checkpoint, saved, tmp_path):
    torch.save(unets.ddpm().unet.state_dict(), tmp_path / "plain.pt")
    (tmp_path / "cut.pt").write_bytes(checkpoint.read_bytes()[:5000])
    for name, message in {"plain": "mto.save", "cut": "damaged", "none": "does not exist"}.items():
        with pytest.raises(InputError, match=message):
            load(saved(unets.ddpm), tmp_path / f"{name}.pt")
    with pytest.raises(InputError, match="is not of the unet"):
        load(saved(unets.sd15), checkpoint)


def test_a_folder_that_would_load_as_a_wrong_model_is_refused(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "model")
    (folder / "unet/modelopt_state.pth").unlink()
    with pytest.raises(InputError, match="enable_huggingface_checkpointing"):
        load(folder)
    settings = json.loads((path := folder / "unet/config.json").read_text())
    path.write_text(json.dumps(settings | {"quantization_config": {"quant_method": "modelopt"}}))
    with pytest.raises(InputError, match="packed weights"):
        load(folder)
