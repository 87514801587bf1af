"""LoRAs without a rebuild, held to stock diffusers and PEFT."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

import trtcmp
from harness import building
from harness.calling import image
from miniatures import image_transformers, unets
from miniatures.adapters import random_lora
from tests.support import hub
from tests.support.deploying import flip_a_byte, gpu_for, unet
from tests.support.stock import PROMPT, STEPS, command, saved_image, stock_image
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._util.files import sha256

BOTH = ("unet", "text_encoder")


def psnr_db(actual, wanted):
    return (
        np.inf if np.array_equal(actual, wanted) else peak_signal_noise_ratio(wanted, actual, data_range=255)
    )


@pytest.fixture(scope="module")
def bundle(built):
    return built(unets.sd15, swap_lora=True, scheduler="pndm", precision="fp8,int8", recipe="dynamic")


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return random_lora(unets.sd15(), BOTH, tmp_path_factory.mktemp("lora") / "style.safetensors")


@pytest.mark.parametrize(
    ("make", "denoiser", "options"),
    [
        (unets.sd15, "unet", {"components": "text_encoder"}),
        (image_transformers.flux, "transformer", {"height": 16, "width": 16}),
    ],
)
def test_the_reference_follows_diffusers_through_each_method(built, tmp_path, make, denoiser, options):
    folder, stock = built(make, swap_lora=True, precision="none", **options), make()
    hashes = {path: sha256(path) for path in folder.rglob("*") if path.is_file()}
    ours, size = trtcmp.load(folder), {name: n for name, n in options.items() if name != "components"}
    random_lora(stock, [denoiser, "text_encoder"], tmp_path / "a.safetensors")
    second = random_lora(stock, [denoiser], rank=7, seed=1)
    steps = [
        lambda p: p.load_lora_weights(tmp_path, weight_name="a.safetensors", adapter_name="a"),
        lambda p: p.set_adapters("a", {denoiser: 0.4, "text_encoder": -1.0}),
        lambda p: p.set_adapters("a"),
        lambda p: p.load_lora_weights(dict(second), adapter_name="b"),
        lambda p: p.set_adapters(["a", "b"], [0.5, 1.2]),
        lambda p: p.disable_lora(),
        lambda p: p.enable_lora(),
        lambda p: p.delete_adapters("a"),
        lambda p: p.unload_lora_weights(),
    ]
    first = before = image(ours, PROMPT)
    for place, step in enumerate(steps):
        step(ours), step(stock)
        actual, wanted = image(ours, PROMPT), stock_image(stock, **size)
        assert psnr_db(actual, wanted) > max(50, psnr_db(before, wanted) + 6), place
        assert ours.get_list_adapters() == {
            n: names for n, names in stock.get_list_adapters().items() if names
        }
        before = actual
    assert np.array_equal(actual, first)
    assert hashes == {path: sha256(path) for path in hashes}


@pytest.mark.slow
def test_an_adapter_from_the_hub_is_hot_swapped_as_in_diffusers(bundle, tmp_path, monkeypatch):
    ours, stock = trtcmp.load(bundle, "reference"), unets.sd15()
    (repo := tmp_path / "repo").mkdir()
    for seed, name in enumerate(("ink", "oil")):
        random_lora(stock, ["unet"], repo / f"{name}.safetensors", seed=seed)
    with hub.serving(monkeypatch, tmp_path / "hub") as server:
        server.repos["acme/styles"] = {"main": repo}
        for pipeline, source in ((ours, "acme/styles"), (stock, repo)):
            pipeline.enable_lora_hotswap(target_rank=4)
            pipeline.load_lora_weights(source, weight_name="ink.safetensors", adapter_name="a")
            pipeline.set_adapters("a", 0.6)
        before = image(ours, PROMPT)
        for pipeline, source in ((ours, "acme/styles"), (stock, repo)):
            pipeline.load_lora_weights(source, weight_name="oil.safetensors", adapter_name="a", hotswap=True)
    wanted = stock_image(stock)
    assert psnr_db(image(ours, PROMPT), wanted) > max(50, psnr_db(before, wanted) + 6)


@pytest.mark.parametrize("variant", ["fp8", "int8"])
@pytest.mark.slow
def test_a_swapped_variant_is_about_as_good_as_one_with_it_fused(bundle, built, lora, variant):
    fused = built(unets.sd15, lora=lora, precision="fp8,int8", recipe="dynamic")
    stock, swapped = unets.sd15(), trtcmp.load(bundle, variant)
    first = image(swapped, PROMPT)
    for pipeline in (stock, swapped):
        pipeline.load_lora_weights(lora)
    wanted = [stock_image(stock, seed) for seed in range(4)]
    swapped_db, fused_db = (
        np.mean([psnr_db(image(caller, PROMPT, seed=seed), wanted[seed]) for seed in range(4)])
        for caller in (swapped, trtcmp.load(fused, variant))
    )
    assert swapped_db > fused_db - 2 > psnr_db(first, wanted[0])
    swapped.unload_lora_weights()
    assert np.array_equal(image(swapped, PROMPT), first)


def test_what_cannot_be_swapped_is_refused_by_name_and_changes_nothing(bundle, lora):
    stock, pipeline = unets.sd15(), trtcmp.load(bundle, "fp8")
    pipeline.load_lora_weights(lora, adapter_name="kept")
    kept, usual = image(pipeline, PROMPT), random_lora(stock, BOTH, seed=1)
    last = "unet.mid_block.attentions.0.proj_out"
    refused = {
        "unet.conv_in.weight, which cannot be swapped": random_lora(
            stock, ["unet"], chosen=lambda module: module is stock.unet.conv_in
        ),
        f"{last}.bias, which cannot": {f"{last}.diff_b": torch.ones(32)},
        "unet.nowhere, which this model lacks": {"unet.nowhere.diff": torch.ones(2)},
        "proj_out grows to .* times what its FP8 scale": {f"{last}.diff": torch.ones(32, 32) * 9},
        "proj_out.weight becomes NaN": {f"{last}.diff": torch.full((32, 32), torch.nan)},
    }
    for message, more in refused.items():
        with pytest.raises(InputError, match=message):
            pipeline.load_lora_weights(usual | more)
    for arguments in (["gone"], ["kept", [1, 2]], ["kept", float("nan")], ["kept", {"unet": {"down": 1}}]):
        with pytest.raises(InputError, match="adapter"):
            pipeline.set_adapters(*arguments)
    assert pipeline.get_active_adapters() == ["kept"] and np.array_equal(image(pipeline, PROMPT), kept)


def test_an_adapter_whose_activations_are_clipped_is_refused_until_it_is_weakened(built, tmp_path):
    static = built(unets.sd15, swap_lora=True, precision="int8", recipe="stock")
    stock, pipeline = unets.sd15(), trtcmp.load(static)
    layers = [layer for name, layer in stock.unet.named_modules() if name.endswith(("net.0.proj", "to_v"))]
    strong = random_lora(stock, ["unet"], tmp_path / "a.safetensors", size=3, chosen=layers.__contains__)
    plain_db = psnr_db(image(pipeline, PROMPT), stock_image(stock))
    for target in (stock, pipeline):
        target.load_lora_weights(strong, adapter_name="a")
    for caller in (pipeline, diffusers.AutoPipelineForText2Image.from_pipe(pipeline)):
        with pytest.raises(InputError, match=r"too strong .* INT8 range, and would be clipped") as refusal:
            image(caller, PROMPT, num_inference_steps=STEPS)
        assert refusal.value.option == "lora"
    trtcmp.compare(static, tmp_path / "run", lora=strong, prompt=PROMPT, gate="none")  # it shows the damage
    assert psnr_db(saved_image(tmp_path / "run", side="int8"), stock_image(stock)) < plain_db - 6
    for target in (stock, pipeline):
        target.set_adapters("a", 0.1)
    assert psnr_db(image(pipeline, PROMPT), stock_image(stock)) > plain_db - 6


@pytest.mark.parametrize("make", [image_transformers.sd3, image_transformers.qwen_image])
@pytest.mark.slow
def test_clipping_is_found_in_modules_with_tables_that_no_weight_file_holds(built, make):
    pipeline = trtcmp.load(built(make, swap_lora=True, precision="int8", recipe="stock", height=16, width=16))
    linear = {"chosen": lambda module: isinstance(module, torch.nn.Linear)}
    pipeline.load_lora_weights(random_lora(make(), ["transformer"], size=1.5, **linear), adapter_name="a")
    with pytest.raises(InputError, match="would be clipped"):
        image(pipeline, PROMPT)
    pipeline.set_adapters("a", 0.02)
    assert image(pipeline, PROMPT).std() > 0


def test_an_adapter_goes_into_a_text_encoder_that_has_been_replaced(bundle, lora):
    pipeline = trtcmp.load(bundle, "reference")
    pipeline.load_lora_weights(lora)
    expected = image(pipeline, PROMPT)
    pipeline.unload_lora_weights()
    pipeline.text_encoder = unets.sd15().text_encoder
    pipeline.load_lora_weights(lora)
    assert np.array_equal(image(pipeline, PROMPT), expected)


def test_int8_takes_weights_far_beyond_its_scales(bundle):
    stock, pipeline = unets.sd15(), trtcmp.load(bundle, "int8")
    layer = stock.unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_out[0]
    strong = random_lora(stock, ["unet"], size=6, chosen=lambda module: module is layer)
    plain_db = psnr_db(image(pipeline, PROMPT), stock_image(stock))
    for caller in (stock, pipeline):
        caller.load_lora_weights(dict(strong))
    assert psnr_db(image(pipeline, PROMPT), stock_image(stock)) > plain_db - 6


@pytest.mark.slow
def test_generate_and_compare_take_an_adapter(bundle, built, lora, tmp_path, capsys):
    stock, run = unets.sd15(), tmp_path / "run"
    options = {"prompt": PROMPT, "candidate": "fp8", "gate": "none"}
    trtcmp.compare(bundle, run, **options)
    report = trtcmp.compare(bundle, run, lora=f"{lora}:0.7", noise_floor=True, **options)
    assert report.verdict == "pass" and any("style.safetensors:0.7" in note for note in report.notes)
    assert report.reference.noise_floor["psnr_db"].mean > 50
    stock.load_lora_weights(lora, adapter_name="a")
    stock.set_adapters("a", 0.7)
    assert psnr_db(saved_image(run), stock_image(stock)) > 50
    flags = ("--prompt", PROMPT, "--lora", f"{lora}:0.7", "--out", tmp_path / "out")
    assert command("generate", bundle, *flags) == 0
    assert np.array_equal(saved_image(tmp_path, side="out"), saved_image(run, side="fp8"))

    assert command("generate", built(unets.sd15, precision="none"), *flags) == 2
    assert command("export-triton", bundle, "--out", tmp_path / "models") == 2
    errors = capsys.readouterr().err
    assert "with --swap-lora" in errors and "lack their weights" in errors
    with pytest.raises(InputError, match="the hash of --lora"):
        trtcmp.compare(bundle, tmp_path / "later", baseline=run, **options)


def test_a_loaded_model_is_left_as_it_was(bundle, lora):
    stock = unets.sd15()
    first = stock_image(stock)
    trtcmp.load(bundle, model=stock).load_lora_weights(lora)
    stock.trtcmp.close()
    assert np.array_equal(stock_image(stock), first)


def test_a_slim_pack_swaps_under_its_captured_loop(bundle, lora, tmp_path):
    on_cpu = trtcmp.load(bundle, model=unets.sd15().to(torch.float16))  # the type that it has on a GPU
    on_cpu.load_lora_weights(lora)
    slim = trtcmp.pack(bundle, tmp_path / "slim", variant="fp8", slim=True)
    with gpu_for(slim) as gpu:
        pipeline = trtcmp.load(slim, loop="fused")
        first, addresses = image(pipeline, PROMPT), gpu.tensorrt.calls["set_tensor_address"]
        enqueued = gpu.tensorrt.calls["execute_async_v3"]
        pipeline.load_lora_weights(lora)
        swapped = image(pipeline, PROMPT)
        pipeline.unload_lora_weights()
        assert np.array_equal(image(pipeline, PROMPT), first) and pipeline.trtcmp.loop_reason is None
        calls = gpu.tensorrt.calls
        assert (calls["set_tensor_address"], calls["execute_async_v3"]) == (addresses, enqueued)
        assert unet(slim).data in pipeline.trtcmp.files
        pipeline.trtcmp.close()
    assert psnr_db(swapped, image(on_cpu, PROMPT)) > psnr_db(swapped, first) + 20
    flip_a_byte(slim / unet(slim, "reference").data)
    assert command("verify", slim) == 1


def test_the_option_stays_with_a_bundle_until_it_is_turned_off(bundle, saved, tmp_path):
    model, copy = saved(unets.sd15), shutil.copytree(bundle, tmp_path / "copy")
    with pytest.raises(InputError, match="cannot change weights in nvfp4"):
        building.build(model, copy, precision="nvfp4")
    building.build(model, copy, precision="none", swap_lora=False, num_inference_steps=STEPS)
    variants = open_bundle(copy).manifest.variants
    assert len(variants) == 3 and not any(unet(copy, name).signature.weights for name in variants)
