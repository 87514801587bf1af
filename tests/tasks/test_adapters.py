"""An IP-Adapter, and several ControlNets, held to stock diffusers."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import trtcmp
from harness import building
from harness.calling import image
from miniatures import image_transformers, unets
from miniatures.adapters import random_lora
from miniatures.unets import TEXT_WIDTH
from tests.support.stock import (
    PROMPT,
    QUICK_FLAGS,
    build_reference,
    command,
    picture,
    real_plan,
    reference_image,
    same,
    saved_image,
    stock_image,
)
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle


def write_ip_adapter(folder, pipeline):
    """As its authors ship it: a projection to four tokens, keys and values, and the encoder beside it."""
    torch.manual_seed(5)
    unets.clip_vision().save_pretrained(folder / "image_encoder")
    if unet := getattr(pipeline, "unet", None):
        width, rows, ends = unet.config.cross_attention_dim, 32, ["weight"]
        places = range(1, len(unet.attn_processors), 2)
    else:
        width, rows, ends = TEXT_WIDTH, pipeline.transformer.inner_dim, ["weight", "bias"]
        places = range(pipeline.transformer.config.num_layers)
    shapes = {"proj.weight": (4 * width, TEXT_WIDTH), "proj.bias": (4 * width,)}
    shapes |= {"norm.weight": (width,), "norm.bias": (width,)}
    shapes = {f"image_proj.{name}": shape for name, shape in shapes.items()}
    for place in places:
        for end, shape in zip(ends, [(rows, width), (rows,)], strict=False):
            shapes |= {f"ip_adapter.{place}.to_{role}_ip.{end}": shape for role in "kv"}
    save_file({name: torch.randn(shape) / 2 for name, shape in shapes.items()}, folder / "ip.safetensors")
    return folder / "ip.safetensors"


def adapted(make, folder):
    stock = make()
    encoder = type(unets.clip_vision()).from_pretrained(folder / "image_encoder")
    stock.register_modules(image_encoder=encoder, feature_extractor=unets.clip_processor())
    stock.load_ip_adapter(str(folder), subfolder="", weight_name="ip.safetensors")
    return stock


def controlnet(seed):
    torch.manual_seed(seed)
    net = diffusers.ControlNetModel.from_config(
        unets.conditional_unet().config, conditioning_embedding_out_channels=(16, 16)
    )
    for weight in (weight for weight in net.parameters() if not weight.any()):  # as they start
        torch.nn.init.normal_(weight, std=0.1)
    return net.eval()


@pytest.mark.parametrize(
    ("make", "size"), [(unets.sdxl, {}), (image_transformers.flux, {"height": 16, "width": 16})]
)
@pytest.mark.slow
def test_an_ip_adapters_picture_and_scale_change_without_a_rebuild(saved, tmp_path, make, size):
    adapter, run = write_ip_adapter(tmp_path / "ip", make()), tmp_path / "run"
    stock = adapted(make, tmp_path / "ip")
    first, other = picture(tmp_path / "a.png", size=(40, 24)), picture(tmp_path / "b.png", seed=1)
    options = {"ip_adapter": adapter, "ip_adapter_image": tmp_path / "a.png", "ip_adapter_scale": 0.0}
    bundle = build_reference(saved(make), tmp_path / "b", **options, **size)
    actual = reference_image(bundle, run, ip_adapter_scale=0.7)
    assert not same(actual, stock_image(stock, ip_adapter_image=first, **size))
    stock.set_ip_adapter_scale(0.7)
    assert same(actual, stock_image(stock, ip_adapter_image=first, **size))

    pack = trtcmp.pack(bundle, tmp_path / "pack")
    shutil.rmtree(tmp_path / "ip")
    pipeline, by_block = trtcmp.load(pack, loop="fused"), {"up": {"block_0": [1.0, 0.0]}}
    for scale in (1.5, 0.0, *[by_block] * hasattr(stock, "unet")):
        pipeline.set_ip_adapter_scale(scale), stock.set_ip_adapter_scale(scale)
        wanted = stock_image(stock, ip_adapter_image=other, **size)
        assert same(image(pipeline, PROMPT, ip_adapter_image=other), wanted)
        assert pipeline.trtcmp.loop_reason is None


def test_a_lora_swaps_in_beside_an_ip_adapter(saved, tmp_path):
    """Its keys and values come from a tensor of four axes, and its query is another attention's too."""
    adapter, style = write_ip_adapter(tmp_path, unets.sd15()), picture(tmp_path / "a.png")
    stock, lora = adapted(unets.sd15, tmp_path), random_lora(unets.sd15(), ["unet"])
    options = {"ip_adapter": adapter, "ip_adapter_image": tmp_path / "a.png", "swap_lora": True}
    pipeline = trtcmp.load(build_reference(saved(unets.sd15), tmp_path / "b", **options))
    before = image(pipeline, PROMPT, ip_adapter_image=style)
    for either in (pipeline, stock):
        either.load_lora_weights(dict(lora))
    wanted = stock_image(stock, ip_adapter_image=style)
    assert same(image(pipeline, PROMPT, ip_adapter_image=style), wanted) and not same(before, wanted)


def test_what_is_wrong_with_an_ip_adapter_is_said(saved, tmp_path):
    model, adapter = saved(unets.sd15), write_ip_adapter(tmp_path, unets.sd15())
    picture(style := tmp_path / "a.png")
    tensors = load_file(adapter)
    save_file(tensors | {"ip_adapter.99.to_k_ip.weight": torch.ones(2)}, tmp_path / "more.safetensors")
    save_file(dict(list(tensors.items())[:-1]), tmp_path / "fewer.safetensors")
    for message, options in {
        "needs --ip-adapter-image": {"ip_adapter_image": None},
        "the model has no IP-Adapter": {"ip_adapter": None},
        "must be a .safetensors file": {"ip_adapter": "h94/IP-Adapter"},
        "Give --image-encoder": {"image_encoder": tmp_path},
        "values, and the model takes": {"ip_adapter": tmp_path / "more.safetensors"},
        "not an IP-Adapter for this model": {"ip_adapter": tmp_path / "fewer.safetensors"},
    }.items():
        with pytest.raises(InputError, match=message):
            build_reference(
                model, tmp_path / "b", **{"ip_adapter": adapter, "ip_adapter_image": style} | options
            )


@pytest.mark.slow
def test_several_controlnets_keep_their_pictures_and_strengths_free(saved, tmp_path):
    flags, bundle = [], tmp_path / "b"
    for seed in (1, 2):
        controlnet(seed).save_pretrained(tmp_path / f"nets/{seed}")
        flags += ["--controlnet", tmp_path / f"nets/{seed}", "--control-image", tmp_path / f"{seed}.png"]
    pictures = [picture(tmp_path / f"{seed}.png", seed) for seed in (1, 2)]
    stock = diffusers.StableDiffusionControlNetPipeline.from_pipe(
        unets.sd15(), controlnet=[controlnet(1), controlnet(2)]
    )
    build = ("build", saved(unets.sd15), "--out", bundle, "--batch-size", 2, *QUICK_FLAGS)
    assert command(*build, *flags[:-2]) == 2
    assert command(*build, *flags) == 0
    strengths = {"controlnet_conditioning_scale": [0.3, 1.5], "control_guidance_end": [1.0, 0.5]}
    actual = reference_image(bundle, tmp_path / "run", pipeline_args=strengths)
    assert same(actual, stock_image(stock, image=pictures, **strengths))
    assert not same(actual, stock_image(stock, image=pictures))

    pack = trtcmp.pack(bundle, tmp_path / "pack", with_build_inputs=True)
    shutil.rmtree(tmp_path / "nets")
    assert command("generate", pack, "--out", tmp_path / "out", "--prompt", PROMPT) == 0
    assert same(saved_image(tmp_path, side="out"), stock_image(stock, image=pictures))
    actual = image(trtcmp.load(pack), PROMPT, image=pictures[::-1], num_images_per_prompt=1)
    assert same(actual, stock_image(stock, image=pictures[::-1]))


@pytest.mark.slow
def test_all_of_them_at_once_quantize_and_compile(saved, tmp_path):
    for seed in (1, 2):
        controlnet(seed).save_pretrained(tmp_path / f"net{seed}")
    picture(both := tmp_path / "a.png")
    added = {"controlnet": [tmp_path / "net1", tmp_path / "net2"], "control_image": [both, both]}
    added |= {"ip_adapter": write_ip_adapter(tmp_path, unets.sd15()), "ip_adapter_image": both}
    bundle = building.build(
        saved(unets.sd15), tmp_path / "b", precision="fp8", recipe="stock", swap_lora=True, **added
    )
    report = trtcmp.compare(bundle, tmp_path / "run", samples=1)
    assert report.reference.end_to_end.psnr_db > 50 and report.candidates["fp8"].metrics["psnr_db"].mean > 30
    components = open_bundle(bundle).manifest.variants["fp8"].components
    assert {name[:6] for name in components["controlnet"].quantized} == {"nets.0", "nets.1"}
    assert any("to_k_ip" in name for name in components["unet"].quantized)
    for component in components.values():
        assert real_plan(bundle, component, tmp_path / "plan").stat().st_size > 50_000
