"""Which files `trtcmp weights` reads, and which models it refuses."""

import json

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from trtcmp._leaves.weights.measure import measure_weights
from trtcmp._util.errors import InputError

STEM = "diffusion_pytorch_model"
UNET = {
    "_class_name": "Pipeline",
    "unet": ["diffusers", "UNet2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}
WAN = {
    "_class_name": "WanPipeline",
    "transformer": ["diffusers", "WanTransformer3DModel"],
    "transformer_2": ["diffusers", "WanTransformer3DModel"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
}


def write(folder, files):
    """A dict becomes JSON, a string a checkpoint with that one layer, and bytes stay."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            save_file({f"{content}.weight": np.ones((2, 2), np.float32)}, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def shards(folder, variant=""):
    files = {f"{STEM}{variant}-0000{n}-of-00002.safetensors": f"part{n}{variant}" for n in (1, 2)}
    index = {"weight_map": {f"{layer}.weight": name for name, layer in files.items()}}
    files[f"{STEM}.safetensors.index{variant}.json"] = index
    return {folder + name: content for name, content in files.items()}


def measured_layers(model, **options):
    rows = measure_weights(str(model), ["int8"], **options)["formats"]["int8"]["layers"]
    return sorted(f"{row['component']}:{row['name']}".removeprefix("None:") for row in rows)


PIPELINE = {
    "model_index.json": UNET,
    f"unet/{STEM}.safetensors": "full",
    f"unet/{STEM}.fp16.safetensors": "half",
    f"unet/{STEM}.non_ema.safetensors": "raw",
    f"unet/{STEM}.bin": b"",
    f"vae/{STEM}.safetensors": "vae",
    "everything.safetensors": "single",
}
TWO = {"model_index.json": WAN} | shards("transformer/") | {f"transformer_2/{STEM}.safetensors": "part1"}


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        (PIPELINE, {}, ["unet:full"]),
        (PIPELINE, {"weight_variant": "FP16"}, ["unet:half"]),
        ({"model_index.json": UNET, f"unet/{STEM}.fp16.safetensors": "half"}, {}, ["unet:half"]),
        ({"model_index.json": UNET, f"{STEM}.safetensors": "flat", "x.safetensors": "x"}, {}, ["unet:flat"]),
        (TWO, {}, ["transformer:part1", "transformer:part2", "transformer_2:part1"]),
        (TWO, {"include": ["transformer_2"]}, ["transformer_2:part1"]),
        (
            TWO | {"model_index.json": WAN | {"transformer_2": [None, None]}},
            {},
            ["transformer:part1", "transformer:part2"],
        ),
        (shards("") | shards("", ".fp16"), {}, ["part1", "part2"]),
        (shards("") | shards("", ".fp16"), {"weight_variant": "fp16"}, ["part1.fp16", "part2.fp16"]),
        ({"m.part1.safetensors": "a", "m.part2.safetensors": "b", "._m.safetensors": b""}, {}, ["a", "b"]),
        ({"model.safetensors": "a", "model.fp16.safetensors": "a"}, {}, ["a"]),
        ({"m.safetensors": "mid_block.attentions.0.proj_attn"}, {}, ["mid_block.attentions.0.to_out.0"]),
    ],
)
def test_each_weight_is_found_once(tmp_path, files, options, expected):
    assert measured_layers(write(tmp_path, files), **options) == expected


def test_an_index_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write(tmp_path, shards("é b/") | shards("é b/", ".fp16"))))
    assert measured_layers(f"~/é b/{STEM}.safetensors.index.fp16.json") == ["part1.fp16", "part2.fp16"]


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({}, "absent", "does not exist"),
        ({}, "", "holds no safetensors file"),
        ({"model_index.json": UNET, "everything.safetensors": "x"}, "", "unet holds no safetensors"),
        ({"m.ckpt": b""}, "m.ckpt", "pickled"),
        ({"model_index.json": UNET, f"unet/{STEM}.bin": b""}, "", "unet holds only pickled"),
        ({"model_index.json": WAN} | shards("transformer/"), "", "transformer_2 holds no safetensors"),
        ({"model_index.json": {"_class_name": "Pipeline"}}, "", "no UNet or transformer"),
        (PIPELINE | {"unet/config.json": {"quantization_config": {"bits": 4}}}, "", "already quantized"),
        ({"a.safetensors": "x", "b.safetensors": "x"}, "", "x.weight is in both"),
        ({"m-00001-of-00003.safetensors": "x"}, "", "holds 1 of 3 shards"),
        ({"i.json": {"weight_map": {"x": "gone.safetensors"}}}, "i.json", "not in its folder: gone"),
        (
            {"m/i.json": {"weight_map": {"x": "../x.safetensors"}}, "x.safetensors": "x"},
            "m/i.json",
            "not in its",
        ),
        ({"config.json": {}}, "config.json", "not a shard index"),
        ({"m.safetensors": b"version https://git-lfs"}, "", "not a whole safetensors file"),
    ],
)
def test_what_cannot_be_measured_is_refused(tmp_path, files, name, message):
    with pytest.raises(InputError, match=message):
        measured_layers(write(tmp_path, files) / name)


def test_a_truncated_file_is_named(tmp_path):
    path = write(tmp_path, {"m.safetensors": "x"}) / "m.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"m\.safetensors is not a whole"):
        measured_layers(path)


def test_only_the_denoiser_is_downloaded(tmp_path, monkeypatch):
    write(tmp_path, PIPELINE)
    downloads = []

    def download(repo, name, revision):
        downloads.append((name, revision))
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: [*PIPELINE])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert measured_layers("some/model", revision="v2") == ["unet:full"]
    assert downloads == [("model_index.json", "v2"), (f"unet/{STEM}.safetensors", "v2")]


def test_offline_the_cache_is_used(tmp_path, monkeypatch):
    commit = "a" * 40
    cached = write(tmp_path / "models--some--model", {"refs/main": commit.encode()})
    write(cached / "snapshots" / commit, PIPELINE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert measured_layers("some/model") == ["unet:full"]
    with pytest.raises(InputError, match="offline"):
        measured_layers("some/other")


@pytest.mark.trained
def test_names_are_the_modules_of_the_loaded_model():
    import torch
    from diffusers import UNet2DModel

    modules = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").named_modules()
    expected = [f"unet:{name}" for name, m in modules if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)]
    assert measured_layers("google/ddpm-cifar10-32") == sorted(expected)
