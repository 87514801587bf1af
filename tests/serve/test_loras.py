"""LoRAs for each request."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import save_file

from harness.serving import serving
from miniatures import unets
from miniatures.adapters import random_lora
from tests.support.stock import PROMPT, picture, same, stock_image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stock, folder = unets.sd15(), tmp_path_factory.mktemp("serve") / "loras"
    (folder / "oil").mkdir(parents=True)
    (folder / "empty").mkdir()
    random_lora(stock, ["unet", "text_encoder"], folder / "ink.safetensors")
    random_lora(stock, ["unet"], folder / "oil/pytorch_lora_weights.safetensors", seed=1)
    outside = random_lora(stock, ["unet"], folder.parent / "outside.safetensors", seed=2)
    (folder / "broken.safetensors").write_bytes(outside.read_bytes()[:-9])
    foreign = {f"transformer.blocks.0.to_q.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    save_file(foreign, folder / "foreign.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(built, folder):
    bundle = built(unets.sd15, swap_lora=True, precision="none", batch_range="1:4")
    with serving(bundle, folder.parent / "log", "--lora-dir", folder) as started:
        yield started


def by_diffusers(folder, seed, **scales):
    pipeline = unets.sd15()
    for name in scales:
        pipeline.load_lora_weights(next(folder.glob(f"{name}*")), adapter_name=name)
    if scales:
        pipeline.set_adapters(list(scales), list(scales.values()))
    return stock_image(pipeline, seed)


def test_requests_that_wait_together_each_get_the_adapters_that_they_name(server, folder):
    mixes = [{}, {"ink": 1}, {"oil": 1}, {"ink": 1, "oil": 1}, {"ink": 0.5, "oil": -1}] * 2

    def served(seed):
        mix = mixes[seed]
        return server.images(PROMPT, seed=seed, lora=list(mix), lora_scale=list(mix.values()))[0]

    with ThreadPoolExecutor(len(mixes)) as pool:
        for seed, actual in enumerate(pool.map(served, range(len(mixes)))):
            assert same(actual, by_diffusers(folder, seed, **mixes[seed]))


def test_every_way_to_write_several_adapters_gives_one_image(server, tmp_path):
    picture(tmp_path / "image.png").save(upload := io.BytesIO(), "PNG")
    spellings = [
        {"lora": ["ink", "oil.safetensors"], "lora_scale": [0.5, 0.5]},
        {"lora": ["ink", "oil"], "lora_scale": 0.5},
        {"lora": [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": 0.5}]},
    ]
    in_a_form = [*spellings, {"lora": '["ink", "oil"]', "lora_scale": "[0.5, 0.5]"}]
    for image, forms in ((None, spellings), (("image.png", upload.getvalue()), in_a_form)):
        first, *others = (server.images(PROMPT, image=image, seed=0, **fields) for fields in forms)
        assert all(np.array_equal(first, other) for other in others)
        assert not np.array_equal(
            first, server.images(PROMPT, image=image, seed=0, lora="oil", lora_scale=0.5)
        )
    for fields, cause in (({"lora": ["ink", "ink"]}, "twice"), (spellings[1] | {"lora_scale": [1]}, "each")):
        with pytest.raises(openai.BadRequestError, match=cause):
            server.images(PROMPT, **fields)


def test_a_name_is_never_a_path(server, folder):
    server.client.models.list()  # which waits until every adapter has been checked
    outside = str(folder.parent / "outside.safetensors")
    for name in ("../outside", outside, "oil/pytorch_lora_weights", "ink:0.5", "a/b", "", ".", "\0"):
        with pytest.raises(openai.BadRequestError, match="one of: ink, oil"):
            server.images(PROMPT, lora=name)


def test_only_adapters_that_can_be_served_are_listed_as_the_folder_changes(server, folder):
    assert server.client.models.list().data[0].loras == ["ink", "oil"]
    with pytest.raises(openai.BadRequestError, match="broken") as refused:
        server.images(PROMPT, lora=["ink", "broken"])
    assert refused.value.param == "lora" and str(folder) not in str(refused.value)
    assert f"{folder}/broken.safetensors" in server.log.read_text()
    assert same(server.images(PROMPT, seed=0)[0], by_diffusers(folder, 0))

    for seed in (3, 4):
        random_lora(unets.sd15(), ["unet"], folder / "broken.safetensors", seed=seed)
        assert server.client.models.retrieve("reference").loras == ["broken", "ink", "oil"]
        (actual,) = server.images(PROMPT, seed=0, lora="broken", lora_scale=0.5)
        assert same(actual, by_diffusers(folder, 0, broken=0.5))
    (folder / "broken.safetensors").write_bytes(b"")
    assert server.client.models.list().data[0].loras == ["ink", "oil"]


def test_an_adapter_that_int8_would_clip_is_not_listed_and_works_when_weakened(built, tmp_path):
    stock, bundle = unets.sd15(), built(unets.sd15, swap_lora=True, precision="int8", recipe="stock")
    layers = [layer for name, layer in stock.unet.named_modules() if name.endswith(("net.0.proj", "to_v"))]
    for name, size in (("mild", 0.05), ("strong", 3)):
        random_lora(stock, ["unet"], tmp_path / f"{name}.safetensors", size=size, chosen=layers.__contains__)
    with serving(bundle, tmp_path / "log", "--lora-dir", tmp_path) as server:
        assert server.client.models.list().data[0].loras == ["mild"]
        with pytest.raises(openai.BadRequestError, match="too strong") as refused:
            server.images(PROMPT, lora="strong")
        assert refused.value.param == "lora"
        weakened, plain = (server.images(PROMPT, seed=0, lora="strong", lora_scale=s) for s in (0.02, 0))
        assert np.array_equal(plain, server.images(PROMPT, seed=0)) and not np.array_equal(weakened, plain)
