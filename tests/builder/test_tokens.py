"""A scale for each token, on a model whose tokens differ in size a thousandfold."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trtcmp
from harness.building import build, stages_in_process
from miniatures import image_transformers, unets
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.graph.files import load_graph
from trtcmp._runtime.backends import open_engine
from trtcmp._util.errors import InputError

TOKENS, WIDTH = 16, 64


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        y = self.second(self.first(x).relu())
        return y / y.abs().amax(-1, keepdim=True).clamp(1e-3)


def tokens(generator, spread):
    return (
        torch.randn(TOKENS, WIDTH, generator=generator)
        * torch.logspace(-spread / 2, spread / 2, TOKENS)[:, None]
    )


def built_mlp(out, spread=3, **options):
    def sample(denoiser, generators):
        return denoiser(torch.stack([tokens(random, spread) for random in generators])).sigmoid()[:, None]

    with stages_in_process(real_plans=False):
        return open_bundle(
            trtcmp.build(trtcmp.Model(Mlp().eval(), sample), out, calibration_size=4, **options)
        )


def sqnr_db(bundle, variant, x):
    """Return each token's signal-to-noise ratio against PyTorch."""
    engine = open_engine(bundle, bundle.manifest.variants[variant].components["denoiser"], "onnxruntime")
    (actual,), expected = engine.run({"x": x[None]}).values(), Mlp()(x).detach()
    assert actual.isfinite().all()
    return 20 * (expected.norm(dim=-1) / (actual[0] - expected).norm(dim=-1)).log10()


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    return built_mlp(tmp_path_factory.mktemp("tokens") / "bundle", recipe="dynamic")


@pytest.mark.parametrize(("precision", "least_db"), [("int8", 36), ("fp8", 21)])
def test_every_token_keeps_the_formats_precision_beyond_what_was_calibrated(dynamic, precision, least_db):
    x = tokens(torch.Generator().manual_seed(7), 6)
    x[3], x[-1] = 0, x[-1] / x[-1].abs().max() * 60_000  # padding, and the end of FP16's range
    actual = sqnr_db(dynamic, precision, x)
    assert actual[torch.arange(TOKENS) != 3].min() > least_db


def test_the_default_takes_them_where_they_win_and_stock_never(tmp_path):
    x = tokens(torch.Generator().manual_seed(7), 3)
    built_mlp(tmp_path / "bundle", precision="int8", recipe="stock", name="stock")
    bundle = built_mlp(tmp_path / "bundle", precision="int8")
    assert bundle.manifest.variants["int8"].components["denoiser"].corrections["tokens"].kept
    assert sqnr_db(bundle, "int8", x).min() > 35 and sqnr_db(bundle, "stock", x).min() < 5
    assert "first.input_scale" in load_file(bundle.root / "stock/denoiser.scales.safetensors")


def test_the_default_leaves_fp8_static_where_they_gain_nothing(tmp_path):
    bundle = built_mlp(tmp_path / "bundle", spread=0, precision="fp8")
    assert not bundle.manifest.variants["fp8"].components["denoiser"].corrections["tokens"].kept
    assert "ReduceMin" not in {node.op_type for node in load_graph(bundle.root / "fp8/denoiser.onnx").graph}


@pytest.fixture(scope="module")
def flux(built):
    options = {"precision": "int8", "recipe": "dynamic", "width_range": "8:32", "num_inference_steps": 2}
    return built(image_transformers.flux_schnell, **options, **image_transformers.SIZE)


def test_they_serve_other_sizes_with_padded_text_and_each_layer_is_diagnosed(flux, tmp_path):
    with stages_in_process():
        report = trtcmp.compare(flux, tmp_path, runtime="onnxruntime", samples=1, width=32, layers=True)
    candidate = report.candidates["int8"]
    assert candidate.samples[0].metrics["psnr_db"] > 35
    own_db = [row.own_sqnr_db for row in candidate.layers if row.precision == "int8"]
    assert own_db and min(own_db) > 30


def test_tune_keeps_them(flux, tmp_path):
    bundle = shutil.copytree(flux, tmp_path / "bundle")
    few = {"groups": 3, "rank_samples": 1, "confirm_samples": 1, "runtime": "onnxruntime"}
    with stages_in_process(real_plans=False):
        tuning = trtcmp.tune(bundle, "int8", min_quantized=0.1, out=tmp_path / "out", **few)
    scales = load_file(bundle / tuning.variant / "transformer.scales.safetensors")
    assert tuning.returned and {key.rpartition(".")[2] for key in scales} == {"token_scale", "weight_scale"}


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": {"base": "max", "corrections": ["smoothing"]}},
        {"recipe": "dynamic", "precision": "nvfp4", "target": "sm120"},
        {"recipe": {"fp8_layers": {"unet": ["conv_in"]}}},
    ],
    ids=str,
)
def test_a_field_with_no_effect_is_refused(saved, tmp_path, options):
    with pytest.raises(InputError, match="no effect"):
        build(saved(unets.ddpm), tmp_path / "bundle", **options)
