import shutil

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import trtcmp
from harness.calling import image
from miniatures import unets
from tests.support.deploying import files_in, flip_a_byte, gpu_for, unet
from tests.support.stock import (
    PROMPT,
    build_reference,
    command,
    picture,
    run_and_list_imports,
    same,
    saved_image,
)
from trtcmp import InputError


def test_a_self_contained_bundle_outlives_every_source(tmp_path):
    """With a LoRA in the text encoder, a ControlNet and its picture, and weights stored in FP16."""
    sources, stock = tmp_path / "sources", unets.sd15()
    net = diffusers.ControlNetModel.from_unet(stock.unet, conditioning_embedding_out_channels=(16, 16))
    net.save_pretrained(sources / "net")
    stock.to(torch.float16).save_pretrained(sources / "model")
    layer = "text_encoder.text_model.encoder.layers.0.self_attn.v_proj"
    lora = {f"{layer}.lora_A.weight": torch.randn(2, 32), f"{layer}.lora_B.weight": torch.randn(32, 2)}
    save_file(lora, sources / "lora.safetensors")
    picture(sources / "edges.png")
    added = {"lora": sources / "lora.safetensors", "controlnet": sources / "net"}
    bundle = build_reference(sources / "model", sources / "b", control_image=sources / "edges.png", **added)
    trtcmp.generate(bundle, tmp_path / "before", prompt=PROMPT)

    assert command("serve", bundle, "--port", 0) == 2  # which would follow the build's picture
    assert command("pack", bundle, "--out", tmp_path / "packed", "--with-build-inputs") == 0
    shutil.rmtree(sources)
    moved = (tmp_path / "packed").rename(tmp_path / "moved")
    trtcmp.generate(moved, tmp_path / "after", prompt=PROMPT)
    assert np.array_equal(saved_image(tmp_path, side="after"), saved_image(tmp_path, side="before"))
    assert files_in(moved / "source/unet") == files_in(moved / "source/controlnet") == ["config.json"]
    stored = load_file(moved / "source/text_encoder/model.safetensors")
    assert [name.split(".")[-2] for name, tensor in stored.items() if tensor.dtype != torch.float16] == [
        "v_proj"
    ]

    assert (
        command("compare", moved, "--out", tmp_path / "run", "--candidate", "reference", "--samples", 1) == 0
    )
    assert command("compile", moved, "--target", "sm120") == 0
    again = trtcmp.pack(moved, tmp_path / "again", with_build_inputs=True)
    assert files_in(again) == [name for name in files_in(moved) if not name.startswith(".trtcmp")]
    flip_a_byte(again / "source/text_encoder/model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is altered.*Copy the bundle again"):
        trtcmp.load(again)


def test_a_pipeline_object_with_every_component_an_engine(tmp_path):
    users_pipeline = unets.sd15()
    bundle = build_reference(users_pipeline, tmp_path / "b", components="all")
    with pytest.raises(InputError, match="built from an object in Python"):
        trtcmp.pack(bundle, tmp_path / "packed")
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
    packed = trtcmp.pack(bundle, tmp_path / "packed", model=users_pipeline)
    assert files_in(packed / "source/text_encoder") == ["config.json"]
    assert same(image(trtcmp.load(packed), PROMPT), image(users_pipeline, PROMPT, num_inference_steps=3))


def test_a_slim_bundle_has_only_the_plans_that_were_asked_for(bundle, tmp_path, capsys):
    assert command("compile", bundle, "--target", "sm120") == 0
    slim = tmp_path / "slim"
    assert command("pack", bundle, "--out", slim, "--slim", "--variant", "fp8", "--target", "8.9") == 0
    assert [name for name in files_in(slim) if not name.startswith(("source/", "controls/"))] == [
        "fp8/unet.plan",
        "manifest.json",
    ]
    assert unet(slim).plan == "fp8/unet.plan" and command("verify", slim) == 0
    again = trtcmp.pack(slim, tmp_path / "again")
    assert (again / "manifest.json").read_text() == (slim / "manifest.json").read_text()
    assert command("verify", again) == 0
    with gpu_for(bundle):
        assert np.array_equal(image(trtcmp.load(slim), PROMPT), image(trtcmp.load(bundle), PROMPT))
    with gpu_for(bundle, capability=(12, 0)), pytest.raises(InputError, match=r"slim.*--target sm120"):
        trtcmp.load(slim)
    for words in (["compile", slim], ["generate", slim, "--out", tmp_path / "out"]):
        capsys.readouterr()
        assert command(*words) == 2 and "is a slim bundle" in capsys.readouterr().err


def test_a_plain_copy_keeps_the_reference_and_fills_an_empty_folder(shared, tmp_path):
    assert command("pack", shared, "--out", tmp_path, "--variant", "int8", "--no-self-contained") == 0
    assert {path.name for path in tmp_path.iterdir()} == {"controls", "int8", "manifest.json", "reference"}
    assert trtcmp.load(tmp_path).trtcmp.variant == "int8"


def test_refusals_leave_nothing_behind(bundle, tmp_path):
    with pytest.raises(InputError, match="not an empty folder"):
        trtcmp.pack(bundle, bundle)
    with pytest.raises(InputError, match=r"has no plan for sm120. Run `trtcmp compile"):
        trtcmp.pack(bundle, tmp_path / "out", target="sm120")
    flip_a_byte(bundle / "int8/unet.plan")
    with pytest.raises(InputError, match=r"int8/unet.plan is altered"):
        trtcmp.pack(bundle, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [bundle]


def test_a_plain_pipeline_is_packed_by_copying_its_files(saved, shared, tmp_path):
    status, imported = run_and_list_imports("pack", shared, "--out", tmp_path / "packed")
    assert status == 0 and not imported & {"torch", "diffusers"}
    source, weights = tmp_path / "packed/source", "text_encoder/model.safetensors"
    assert (source / weights).read_bytes() == (saved(unets.sd15) / weights).read_bytes()
    assert files_in(source / "unet") == ["config.json"]
    assert np.array_equal(image(trtcmp.load(source.parent), PROMPT), image(trtcmp.load(shared), PROMPT))


def test_a_pipeline_with_no_subfolders_is_packed_without_its_denoisers_weights(tmp_path):
    """google/ddpm-cifar10-32 is laid out so."""
    unets.ddpm().save_pretrained(model := tmp_path / "model")
    for file in [*(model / "unet").iterdir(), *(model / "scheduler").iterdir()]:
        file.rename(model / file.name)
    (model / "unet").rmdir()
    (model / "scheduler").rmdir()
    bundle = build_reference(model, tmp_path / "bundle")
    expected = image(trtcmp.load(bundle))
    packed = trtcmp.pack(bundle, tmp_path / "packed")
    shutil.rmtree(model)
    assert not list((packed / "source").rglob("*.safetensors"))
    assert np.array_equal(image(trtcmp.load(packed)), expected)
