"""Ranking by estimated time. The listings are made up: each layer's kernel moves a stated number of bytes."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

import trtcmp
from harness.building import stages_in_process
from miniatures import unets
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler import estimate
from trtcmp._core.compiler.kernels import Kernel, Listing

RECIPE = '{"base": "stock", "ignored_layers": ["down_blocks", "up_blocks", "attentions"]}'
SLOWER, BEST = "mid_block.resnets.0.conv2", "mid_block.resnets.1.conv1"
FEW = {"search_samples": 2, "confirm_samples": 2}


@pytest.fixture
def bundle(built, tmp_path):
    original = built(unets.ddpm, precision="int8", recipe=RECIPE, scheduler="ddim", target="sm89")
    return shutil.copytree(original, tmp_path / "bundle")


@contextmanager
def listed(**quantized_mb):
    """The reference's layers move 100 MB each, and the variant's 90 unless they are named."""

    def listing(bundle, plan):
        def kernel(name):
            mb = 100 if plan.path.startswith("reference") else quantized_mb.get(name, 90)
            sizes = {"activation_bytes": mb * 10**6, "weight_bytes": 0, "fused_attention": False}
            return Kernel(name=name, precision="fp16", multiplies=(name,), modules=(name,), **sizes)

        return Listing(kernels=tuple(map(kernel, bundle.manifest.recorded["unet"].layers)), scratch_bytes=0)

    with mock.patch.object(estimate, "stored_listing", listing), stages_in_process(real_plans=False):
        yield


def quantized(bundle, variant):
    return open_bundle(bundle).manifest.variants[variant].components["unet"].quantized.keys()


def test_a_layer_that_is_slower_in_8_bits_is_kept_in_16_though_the_target_is_met(bundle, tmp_path):
    with listed(**{SLOWER: 110, BEST: 20}):
        tuning = trtcmp.tune(bundle, "int8", min_psnr=5, out=tmp_path / "out", **FEW)
    assert quantized(bundle, "int8") - quantized(bundle, tuning.variant) == {SLOWER}
    savings = {group.label: group.saving for group in tuning.ranking}
    assert (savings[SLOWER], savings[BEST]) == (0, pytest.approx(80 / (80 + 10 + 10)))
    assert tuning.trials[0].returned_layers == 0
    assert "weighed by estimated time" in (tmp_path / "out/tune.html").read_text()


@pytest.mark.parametrize(("layers_quantized", "kept"), [(2.5, {SLOWER}), (3.5, set())])
def test_it_is_the_first_call_on_a_budget_and_never_breaks_one(bundle, tmp_path, layers_quantized, kept):
    layers = open_bundle(bundle).manifest.recorded["unet"].layers
    layer_share = layers[SLOWER].macs / sum(
        layer.macs for layer in layers.values() if layer.kind != "attention"
    )
    with listed(**{SLOWER: 110}):
        tuning = trtcmp.tune(
            bundle, "int8", min_quantized=layers_quantized * layer_share, out=tmp_path / "out", **FEW
        )
    assert quantized(bundle, "int8") - quantized(bundle, tuning.variant) == kept


def test_a_variant_that_is_no_faster_is_ranked_by_multiply_adds(bundle, tmp_path, capsys):
    with listed(**{SLOWER: 200}):
        tuning = trtcmp.tune(bundle, "int8", min_psnr=5, out=tmp_path / "out", **FEW)
    assert (tuning.work, tuning.returned) == ("multiply-adds", ())
    assert "no faster in 8 bits" in " ".join(capsys.readouterr().err.split())
