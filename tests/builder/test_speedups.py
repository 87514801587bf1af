"""The default recipe's speed-ups, on a miniature that counts as large here."""

import shutil

import numpy as np
import pytest
import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from safetensors.numpy import load_file
from torch.nn import functional

import trtcmp
from harness.building import build, stages_in_process
from miniatures import unets
from tests.support.operators import unchecked_operators
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.quantization import simulation, speedups

pytestmark = pytest.mark.slow

BLOCK = "mid_block.attentions.0.transformer_blocks.0"
PLAIN = {"corrections": []}


@pytest.fixture(autouse=True, scope="module")
def large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speedups, "_SHORT_TOKENS", 15)  # its attentions have 16 queries, and 16 or 77 keys
        patch.setattr(speedups, "_LARGE_OUTPUT", 1)
        yield


@torch.no_grad()
def uneven():
    """One projection has a far wider range than its neighbours, which shows whether scales are shared."""
    pipeline = unets.sd21()
    attention = pipeline.unet.get_submodule(f"{BLOCK}.attn1")
    widest = max(projection.weight.abs().max() for projection in (attention.to_q, attention.to_v))
    attention.to_k.weight *= 3 * widest / attention.to_k.weight.abs().max()
    return pipeline


@torch.no_grad()
def fragile():
    """Its attention is sharp, so FP8's rounding of Q and K shows. One row of V dwarfs the rest."""
    pipeline = unets.sd21()
    for name, module in pipeline.unet.named_modules():
        if name.endswith("attn1"):
            module.to_q.weight *= 20
            module.to_v.weight[0] *= 300
            module.to_out[0].weight[:, 0] = 0
            module.to_out[0].weight *= 4
        elif name.endswith("ff"):  # whose own rounding would hide that of the attention
            module.net[2].weight /= 100
    return pipeline


def unet(folder, variant):
    return open_bundle(folder).manifest.variants[variant].components["unet"]


def scales(folder, variant):
    return load_file(folder / unet(folder, variant).scales)


@pytest.fixture(scope="module")
def bundle(saved, tmp_path_factory):
    folder = build(
        saved(uneven), tmp_path_factory.mktemp("speedups") / "bundle", recipe=PLAIN | {"speedup_limit_db": 20}
    )
    for precision in ("fp8", "int8"):
        build(saved(uneven), folder, precision=precision, recipe="stock", name=f"{precision}-stock")
    return folder


def test_each_that_applies_has_a_trial_and_stock_has_none(bundle):
    tried = {name: unet(bundle, name).speedups for name in ("fp8", "int8", "fp8-stock", "int8-stock")}
    assert {name: {key: trial.kept for key, trial in trials.items()} for name, trials in tried.items()} == {
        "fp8": {"attention": True, "outputs": True},
        "int8": {"scales": True},
        "fp8-stock": {},
        "int8-stock": {},
    }
    assert all(t.error_after != t.error_before for trials in tried.values() for t in trials.values())
    assert (
        f"{BLOCK}.attn1" in unet(bundle, "fp8").quantized.keys() - unet(bundle, "fp8-stock").quantized.keys()
    )
    assert f"{BLOCK}.attn1" not in unet(bundle, "int8").quantized
    assert not unchecked_operators(bundle)


def test_only_the_products_before_an_activation_output_fp8(bundle):
    rounded = {name for name in scales(bundle, "fp8") if name.endswith("output_scale")}
    assert rounded == {
        f"{n}.output_scale" for n in unet(bundle, "fp8").quantized if n.endswith("ff.net.0.proj")
    }
    assert rounded and not any(name.endswith("output_scale") for name in scales(bundle, "int8"))


@pytest.mark.parametrize(("precision", "largest"), [("fp8", 448), ("int8", 127)])
def test_query_key_and_value_share_the_largest_weight_scale(bundle, precision, largest):
    amax = uneven().unet.get_submodule(f"{BLOCK}.attn1.to_k").weight.abs().max().item()
    for name in ("to_q", "to_k", "to_v"):
        actual = scales(bundle, precision)[f"{BLOCK}.attn1.{name}.weight_scale"]
        assert actual.shape == () and actual == pytest.approx(amax / largest, rel=0.01)
    assert scales(bundle, f"{precision}-stock")[f"{BLOCK}.attn1.to_q.weight_scale"].max() < amax / largest / 2


def test_a_merged_product_can_round_query_key_and_value_alike(bundle):
    actual, root = scales(bundle, "fp8"), 16**-0.25
    steps = [actual[f"{BLOCK}.attn1.{role}_scale"] for role in ("query", "key", "value")]
    assert steps[0] / root == steps[1] / root == steps[2]


def test_the_graph_is_as_near_to_the_reference_as_stocks(bundle, tmp_path):
    with stages_in_process():
        report = trtcmp.compare(
            bundle, tmp_path, samples=2, gate="none", layers=True, candidate="fp8,int8,fp8-stock,int8-stock"
        )
    psnr_db = {name: candidate.metrics["psnr_db"].mean for name, candidate in report.candidates.items()}
    assert all(psnr_db[name] > psnr_db[f"{name}-stock"] - 3 for name in ("fp8", "int8"))
    for name in ("fp8", "int8"):
        assert min(layer.own_sqnr_db for layer in report.candidates[name].layers) > 20


@pytest.fixture(scope="module")
def harmed(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmed") / "bundle"
    others = ["down_blocks", "up_blocks", "resnets", "proj_in", "attentions.0.proj_out", "to_out", "attn2"]
    for precision, ignored in (("fp8", [*others, "to_q", "to_k", "to_v"]), ("int8", others)):
        build(saved(fragile), folder, precision=precision, recipe=PLAIN | {"ignored_layers": ignored})
    return folder


def test_a_speedup_that_harms_is_left_out(harmed):
    for variant, name in (("fp8", "attention"), ("int8", "scales")):
        trial = unet(harmed, variant).speedups[name]
        assert not trial.kept and trial.error_after > 1.5 * trial.error_before  # far beyond the limit of 1 dB
    assert f"{BLOCK}.attn1" not in unet(harmed, "fp8").quantized
    assert scales(harmed, "int8")[f"{BLOCK}.attn1.to_q.weight_scale"].shape == (32,)


@pytest.mark.parametrize("variant", ["fp8", "int8"])
def test_tune_does_not_bring_it_back(harmed, tmp_path, variant):
    copy = shutil.copytree(harmed, tmp_path / "bundle")
    with stages_in_process(real_plans=False):
        tuning = trtcmp.tune(
            copy, variant, min_quantized=0.001, out=tmp_path / "out", confirm_samples=2, groups=2
        )
    kept, before = scales(copy, tuning.variant), scales(copy, variant)
    assert kept and all(np.array_equal(scale, before[name]) for name, scale in kept.items())


def test_short_attention_and_wide_heads_stay_in_16_bits(monkeypatch):
    monkeypatch.setattr(speedups, "_SHORT_TOKENS", 1024)
    sizes = {
        "long": (4096, 4096, 64),
        "short": (1024, 1024, 64),
        "cross": (4096, 77, 64),
        "wide": (4096, 4096, 512),
        "long cross": (4096, 512, 64),
        "long cross after a norm": (4096, 512, 64),
    }
    monkeypatch.setattr(speedups, "direct_projections", lambda last: [] if "norm" in last else [last])
    runs, shapes = {name: [name] for name in sizes}, {name: (1, 8, *size) for name, size in sizes.items()}
    assert speedups.long_attentions(runs, shapes) == ["long", "long cross after a norm"]


@pytest.mark.parametrize("mask", [None, "added", "boolean", "causal"])
def test_simulated_attention_rounds_as_modelopt_does(monkeypatch, mask):
    monkeypatch.setattr(simulation, "_LOGITS_AT_A_TIME", 100)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 2, 9, 16)
    allowed = (
        torch.ones(9, 9).tril().bool() if mask == "causal" else torch.arange(9)[None] < (6 if mask else 9)
    )
    added = torch.zeros(allowed.shape).masked_fill(~allowed, -1e9)
    options = {
        "added": {"attn_mask": added},
        "boolean": {"attn_mask": allowed},
        "causal": {"is_causal": True},
    }
    amax = {"query": 2.0, "key": 2.5, "value": 4.0, "softmax": 1.0}

    def rounded(role, x):
        quantizer = TensorQuantizer(QuantizerAttributeConfig(num_bits=(4, 3), axis=None))
        quantizer.amax = torch.tensor(amax[role])
        return quantizer(x)

    logits = rounded("query", query / 2) @ rounded("key", key / 2).mT + added
    expected = rounded("softmax", logits.softmax(-1)) @ rounded("value", value)
    steps = {role: torch.tensor(largest / 448) for role, largest in amax.items()}
    with simulation.simulated(torch.nn.Module(), {}, {"attention": steps}):
        actual = functional.scaled_dot_product_attention(query, key, value, **options.get(mask, {}))
    assert torch.allclose(actual, expected, atol=1e-5)
