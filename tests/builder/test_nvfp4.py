"""NVFP4 graphs, held to ModelOpt's rounding, and the commands that take them."""

import json
import shutil

import onnx
import pytest
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from onnx_ir.tensor_adapters import TorchTensor
from safetensors.torch import load_file
from typer.testing import CliRunner

import trtcmp
from harness.building import build, stages_in_process
from miniatures import unets
from trtcmp._bundle.bundle import open_bundle
from trtcmp._cli.main import app
from trtcmp._core.compiler.targets import default_target
from trtcmp._core.graph.editing import subgraph
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import LAYER, layer_span, tagged
from trtcmp._core.graph.session import open_session
from trtcmp._core.quantization import quantize
from trtcmp._util import hardware
from trtcmp._util.errors import InputError, StageError

pytestmark = pytest.mark.slow

BLOCK = "down_blocks.1.attentions.0.transformer_blocks.0"
LINEAR = f"{BLOCK}.ff.net.2"


def narrow_text():
    """Its cross-attention reads 24 channels: a block and a half."""
    return unets.sd15(cross_attention_dim=24, encoder_hid_dim=unets.TEXT_WIDTH)


@pytest.fixture(scope="module")
def bundle(saved, tmp_path_factory):
    out = tmp_path_factory.mktemp("nvfp4") / "bundle"
    recipe = {"base": "max", "family_skip_list": False}
    return build(saved(narrow_text), out, precision="nvfp4,fp8", recipe=recipe, target="sm120")


def component(bundle, variant="nvfp4"):
    return open_bundle(bundle).manifest.variants[variant].components["unet"]


def test_linear_layers_of_whole_blocks_are_nvfp4_and_the_rest_fp8(bundle):
    quantized = component(bundle).quantized
    assert quantized.keys() == component(bundle, "fp8").quantized.keys()
    assert quantized[LINEAR] == quantized[f"{BLOCK}.attn2.to_q"] == "nvfp4"
    assert quantized[f"{BLOCK}.attn2.to_k"] == quantized["mid_block.resnets.0.conv1"] == "fp8"


def test_every_layer_is_checked_against_modelopt(bundle):
    assert component(bundle).checks["layers"] == len(component(bundle).quantized)


def test_onnx_runtime_rounds_an_input_to_modelopts_very_values(bundle):
    model = load_graph(bundle / "nvfp4/unet.onnx")
    (product,) = tagged(model.graph, LAYER)[LINEAR]
    x, rounded = layer_span(product).inputs[0], product.inputs[0]
    scale = load_file(bundle / "nvfp4/unet.scales.safetensors")[f"{LINEAR}.input_scale"]
    width, random = narrow_text().unet.get_submodule(LINEAR).in_features, torch.Generator().manual_seed(0)
    values = torch.randn(2, 64, width, generator=random) * torch.logspace(-3, 2.5, 64)[:, None] * scale
    values[0, 0] = 0
    values[1, 0, :16] = scale * torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2)  # ties
    session = open_session(subgraph(model, [x], [rounded]), bundle / "nvfp4", optimize=False)
    (actual,) = session.run(None, {session.get_inputs()[0].name: values.numpy()})
    packed, blocks, _ = NVFP4QTensor.quantize(values, 16, weights_scaling_factor_2=scale)
    expected = packed.dequantize(torch.float32, scale=blocks, double_scale=scale, block_sizes={-1: 16})
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-6, atol=0)


def test_the_stored_weights_are_modelopts(bundle):
    packed, block_scales, scale = NVFP4QTensor.quantize(
        narrow_text().unet.get_submodule(LINEAR).weight.data, 16
    )
    by_modelopt = {
        "packed": packed._quantized_data,
        "block_scales": block_scales.view(torch.uint8),
        "scale": scale,
    }
    initializers = load_graph(bundle / "nvfp4/unet.onnx").graph.initializers
    for name, tensor in by_modelopt.items():
        assert initializers[f"{LINEAR}.weight_{name}"].const_value.tobytes() == tensor.numpy().tobytes()
    assert f"{LINEAR}.weight" not in initializers


def test_an_inputs_scale_spans_the_calibrated_range(bundle):
    in_fp4, in_fp8 = (load_file(bundle / f"{name}/unet.scales.safetensors") for name in ("nvfp4", "fp8"))
    key = f"{LINEAR}.input_scale"
    assert float(in_fp4[key]) * 6 == pytest.approx(float(in_fp8[key]), rel=2e-3)
    onnx.checker.check_model(bundle / "nvfp4/unet.onnx")


@pytest.mark.parametrize("spoil", [lambda scales: scales.flip(0), torch.zeros_like])
def test_wrong_block_scales_fail_the_build(bundle, saved, tmp_path, monkeypatch, spoil):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    write = quantize.quantize_linear

    def spoilt(model, name, runs, layer, blocks, flatten):
        write(model, name, runs, layer, TorchTensor(spoil(blocks.raw.float()).to(blocks.raw.dtype)), flatten)

    monkeypatch.setattr(quantize, "quantize_linear", spoilt)
    with pytest.raises(StageError, match=r"ModelOpt|not positive"):
        build(
            saved(narrow_text),
            copy,
            precision="nvfp4",
            target="sm120",
            name="spoilt",
            recipe="stock",
            ignored_layers="*conv*,*proj_*",
        )


class ChannelsLast(torch.nn.Module):
    """Its first layer takes an input with 4 axes, and its second has a width that is no multiple of 16."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 20), torch.nn.Linear(20, 3)

    def forward(self, x):
        return self.second(self.first(x).relu())


def test_tensorrt_takes_a_layer_whose_input_has_four_axes(tmp_path):
    def sample(denoiser, generators):
        noise = torch.stack([torch.randn(8, 8, 16, generator=random) for random in generators])
        return denoiser(noise).sigmoid().movedim(-1, 1)

    with stages_in_process():
        model = trtcmp.Model(ChannelsLast().eval(), sample)
        bundle = trtcmp.build(
            model, tmp_path / "bundle", precision="nvfp4", calibration_size=1, target="sm120"
        )
    built = open_bundle(bundle).manifest.variants["nvfp4"].components["denoiser"]
    assert built.quantized == {"first": "nvfp4", "second": "fp8"}
    assert (bundle / built.plan).stat().st_size


def test_the_command_compiles_a_plan_for_blackwell(bundle, saved, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")  # whose reference is exported already
    words = f"build {saved(narrow_text)} --out {copy} --precision nvfp4 --calibration-size 2 --target sm120"
    words += " --reset recipe"
    with stages_in_process():
        result = CliRunner().invoke(app, words.split())
    assert result.exit_code == 0, result.exception
    assert "do not apply to nvfp4" in result.stderr
    built = component(copy)
    assert [plan.target for plan in built.plans] == ["sm120"]
    assert (copy / built.plan).stat().st_size > (copy / built.data).stat().st_size
    assert f"{BLOCK}.attn1.to_q" not in built.quantized  # as in ModelOpt's preset
    assert built.corrections.keys() == {"rounding", "bias", "output"}


def test_with_no_gpu_nvfp4_is_compiled_for_sm120(monkeypatch):
    monkeypatch.setattr(hardware, "find_gpu", lambda: None)
    assert default_target(["fp8", "NVFP4"]) == "sm120"
    assert default_target(["fp8"]) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm89"}, "sm89 has no NVFP4"),
        ({"recipe": "mse"}, "is for fp8 and int8"),
        ({"recipe": "smoothquant"}, "no effect on nvfp4"),
        ({"ignored_layers": "*attentions*,encoder_hid_proj"}, "Nothing in unet would be in nvfp4"),
    ],
)
def test_what_nvfp4_cannot_do_is_refused(bundle, saved, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build(saved(narrow_text), tmp_path / "bundle", **{"precision": "nvfp4", "target": "sm120"} | options)


def test_compare_judges_it_and_says_that_it_was_emulated(bundle, tmp_path):
    with stages_in_process():
        report = trtcmp.compare(bundle, tmp_path, runtime="onnxruntime", samples=1, gate="none", layers=True)
    in_fp4, in_fp8 = (report.candidates[name].samples[0].metrics["psnr_db"] for name in ("nvfp4", "fp8"))
    assert 10 < in_fp4 < in_fp8
    assert "NVFP4 is emulated" in json.loads((tmp_path / "report.json").read_text())["notes"][0]
    assert "NVFP4 is emulated" in (tmp_path / "report.html").read_text()


def test_generate_runs_it_and_says_so(bundle, tmp_path):
    words = f"generate {bundle} --variant nvfp4 --runtime onnxruntime --prompt cat --out {tmp_path}"
    result = CliRunner().invoke(app, words.split())
    assert result.exit_code == 0, result.exception
    assert "NVFP4 is emulated" in result.stderr and list(tmp_path.glob("*.png"))


def test_tune_moves_layers_to_fp8_before_16_bits(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    few = {"groups": 12, "rank_samples": 1, "confirm_samples": 1, "runtime": "onnxruntime"}
    before = component(copy).quantized
    with stages_in_process(real_plans=False):
        tuning = trtcmp.tune(copy, "nvfp4", min_quantized=0.001, out=tmp_path / "out", **few)
    after = component(copy, tuning.variant).quantized
    moved = {name for at in tuning.returned for name in tuning.ranking[at].layers}
    assert moved and {before[name] for name in moved} == {"nvfp4"}
    assert after == before | dict.fromkeys(moved, "fp8")
    steps = [group.to_bits for group in tuning.ranking if moved.issuperset(group.layers)]
    assert steps[0] == 8 and steps[-1] == 16 and tuning.result.quantized_share >= 0.001
