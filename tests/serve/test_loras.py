"""A LoRA for each request."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.serving import serving
from miniatures import unets
from miniatures.adapters import random_lora
from tests.support.stock import PROMPT, same, stock_image


@pytest.mark.slow
def test_each_request_gets_the_adapter_that_it_names_and_only_from_the_folder(built, tmp_path):
    stock, folder = unets.sd15(), tmp_path / "loras"
    (folder / "oil").mkdir(parents=True)
    random_lora(stock, ["unet", "text_encoder"], folder / "ink.safetensors")
    random_lora(stock, ["unet"], folder / "oil/pytorch_lora_weights.safetensors", seed=1)
    outside = random_lora(stock, ["unet"], tmp_path / "outside.safetensors", seed=2)
    (folder / "broken.safetensors").write_bytes(outside.read_bytes()[:-9])

    def by_diffusers(path, seed, scale=1.0):
        pipeline = unets.sd15()
        if path:
            pipeline.load_lora_weights(path, adapter_name="a")
            pipeline.set_adapters("a", scale)
        return stock_image(pipeline, seed)

    bundle = built(unets.sd15, swap_lora=True, precision="none", batch_range="1:4")
    with serving(bundle, tmp_path / "log", "--lora-dir", folder) as server, ThreadPoolExecutor(9) as pool:
        assert server.client.models.list().data[0].loras == ["broken", "ink", "oil"]
        names = [None, "ink", "oil"] * 3
        images = pool.map(lambda seed: server.images(PROMPT, seed=seed, lora=names[seed])[0], range(9))
        paths = {None: None, "ink": folder / "ink.safetensors", "oil": folder / "oil"}
        assert all(same(actual, by_diffusers(paths[names[seed]], seed)) for seed, actual in enumerate(images))

        for name in ("../outside", str(outside), "oil/pytorch_lora_weights", "ink:0.5", "a/b", "", ".", "\0"):
            with pytest.raises(openai.BadRequestError, match="one of: broken, ink, oil"):
                server.images(PROMPT, lora=name)
        with pytest.raises(openai.BadRequestError, match="broken") as refused:
            server.images(PROMPT, lora="broken")
        assert refused.value.param == "lora" and str(folder) not in str(refused.value)
        assert f"{folder}/broken.safetensors" in server.log.read_text()

        outside.replace(paths["ink"])
        (actual,) = server.images(PROMPT, seed=0, lora="ink", lora_scale=0.5)
        assert same(actual, by_diffusers(paths["ink"], 0, 0.5))
