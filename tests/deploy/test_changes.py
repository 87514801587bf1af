"""A change to a loaded pipeline gives what it gives in diffusers, or is refused by name."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from PIL import Image

import trtcmp
from harness.calling import image
from miniatures import image_transformers, unets
from miniatures.adapters import random_lora
from tests.support.stock import PROMPT, STEPS, same
from trtcmp import InputError

CALL = {"height": 8, "width": 8, "num_inference_steps": STEPS}
FREEU = {"s1": 0.9, "s2": 0.2, "b1": 1.5, "b2": 1.6}


@pytest.fixture(scope="module")
def whole(built):
    return built(unets.sd15, precision="none", components="all", height=8, width=8)


class Halving(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) / 2


def add_through_data(weight):
    weight.data += 1


def assign_to_data(weight):
    weight.data = weight.data * 2


REFUSED = {
    r"conv_in\.weight": lambda p: add_through_data(p.unet.conv_in.weight),
    r"conv_out\.weight": lambda p: assign_to_data(p.unet.conv_out.weight),
    r"vae .* decoder\.conv_in\.bias": lambda p: p.vae.decoder.conv_in.bias.data.mul_(2),
    r"vae .* decoder\.conv_out\.bias": lambda p: assign_to_data(p.vae.decoder.conv_out.bias),
    "unet .* weights were changed": lambda p: p.unet.load_state_dict(unets.sd15().unet.state_dict()),
    "text_encoder .* weight": lambda p: p.text_encoder.load_state_dict(
        unets.sd15().text_encoder.state_dict(), assign=True
    ),
    "attention processor": lambda p: p.unet.set_attn_processor(Halving()),
    "hook <lambda> on mid_block": lambda p: p.unet.mid_block.register_forward_hook(lambda *_: None),
    r"method mid_block\.forward": lambda p: setattr(p.unet.mid_block, "forward", lambda x, *_, **__: x),
    "FreeU": lambda p: p.unet.enable_freeu(**FREEU),
    "textual inversion": lambda p: p.tokenizer.add_tokens(["<owl>"]),
    "tiling": lambda p: p.vae.enable_tiling(),
}


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("message", REFUSED)
def test_a_change_that_an_engine_cannot_follow_is_refused_by_name(whole, message):
    pipeline = trtcmp.load(whole)
    sibling = diffusers.AutoPipelineForText2Image.from_pipe(pipeline)
    image(pipeline, PROMPT)
    REFUSED[message](sibling)
    for caller in (pipeline, sibling):
        with pytest.raises(InputError, match=message):
            image(caller, PROMPT, **CALL)


def test_a_forward_method_that_is_replaced_on_the_class_is_refused(whole, monkeypatch):
    """TeaCache is applied in this way."""
    pipeline = trtcmp.load(whole)
    monkeypatch.setattr(diffusers.UNet2DConditionModel, "forward", lambda self, sample: sample)
    with pytest.raises(InputError, match="the layer unet was changed"):
        image(pipeline, PROMPT)


def test_a_replaced_component_is_refused_until_it_is_put_back(whole):
    pipeline, other = trtcmp.load(whole), unets.sd15()
    before = image(pipeline, PROMPT)
    for name in ("unet", "text_encoder", "vae"):
        original = getattr(pipeline, name)
        setattr(pipeline, name, getattr(other, name))
        with pytest.raises(InputError, match=f"pipeline.{name} has been replaced"):
            image(pipeline, PROMPT)
        setattr(pipeline, name, original)
    assert np.array_equal(image(pipeline, PROMPT), before)


def test_a_change_between_two_steps_is_refused(whole):
    def enable_freeu(pipeline, step, timestep, tensors):
        pipeline.unet.enable_freeu(**FREEU)
        return tensors

    pipeline = trtcmp.load(whole)
    before = image(pipeline, PROMPT)
    with pytest.raises(InputError, match=r"Call disable_freeu\(\)"):
        image(pipeline, PROMPT, callback_on_step_end=enable_freeu)
    pipeline.disable_freeu()
    assert np.array_equal(image(pipeline, PROMPT), before)


@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_a_lora_on_a_sibling_is_refused_until_it_is_unloaded(shared):
    sibling = diffusers.AutoPipelineForText2Image.from_pipe(trtcmp.load(shared))
    before = image(sibling, PROMPT, **CALL)
    sibling.load_lora_weights(random_lora(unets.sd15(), ["unet"]))
    with pytest.raises(InputError, match=r"LoRA adapter .* Call unload_lora_weights\(\)"):
        image(sibling, PROMPT, **CALL)
    sibling.unload_lora_weights()
    assert np.array_equal(image(sibling, PROMPT, **CALL), before)


def test_a_step_cache_is_refused_until_it_is_disabled(built):
    pipeline = trtcmp.load(built(image_transformers.flux, precision="none", **image_transformers.SIZE))
    before = image(pipeline, PROMPT)
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1000))
    with pytest.raises(InputError, match=r"step cache .* pipeline\.transformer\.disable_cache\(\)"):
        image(pipeline, PROMPT)
    pipeline.transformer.disable_cache()
    assert np.array_equal(image(pipeline, PROMPT), before)


def test_what_changes_no_result_is_allowed(whole):
    pipeline = trtcmp.load(whole)
    before = image(pipeline, PROMPT)
    for module in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        module.to(memory_format=torch.channels_last).double().float().cpu().eval().requires_grad_(False)
    pipeline.enable_attention_slicing()
    pipeline.vae.enable_slicing()
    assert same(image(pipeline, PROMPT), before)
    pipeline.disable_attention_slicing()
    pipeline.fuse_qkv_projections()
    assert same(image(pipeline, PROMPT), before)


def test_what_runs_in_pytorch_follows_a_change_as_in_diffusers(shared):
    ours, stock = trtcmp.load(shared, "reference"), unets.sd15()
    stock.scheduler = ours.scheduler
    options = CALL | {"guidance_scale": 4.0, "negative_prompt": "blur"}
    before = image(ours, "a <owl>")
    for pipeline in (ours, stock):
        pipeline.load_textual_inversion({"<owl>": torch.ones(pipeline.text_encoder.config.hidden_size)})
        pipeline.unet.register_forward_hook(lambda module, inputs, output: (output[0] / 2,))
    expected = image(stock, "a <owl>", **options)
    assert same(image(ours, "a <owl>"), expected) and not same(before, expected)


def test_from_pipe_by_class_shares_the_engines(shared):
    ours, stock = trtcmp.load(shared, "reference"), unets.sd15()
    stock.scheduler = ours.scheduler
    start = {"image": Image.new("RGB", (8, 8), "red"), "num_inference_steps": STEPS}
    actual, expected = (
        image(diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipeline), PROMPT, **start)
        for pipeline in (ours, stock)
    )
    assert same(actual, expected)


def test_a_passed_pipeline_must_have_the_denoiser_that_was_built(shared, tmp_path):
    pipeline = unets.sd15()
    pipeline.load_lora_weights(random_lora(pipeline, ["unet"], size=0.05))
    with pytest.raises(InputError, match="unet of the model that was passed differs"):
        trtcmp.load(shared, model=pipeline)
    pipeline.disable_lora()
    trtcmp.load(shared, model=pipeline.to(torch.bfloat16)).trtcmp.close()
    pipeline.unload_lora_weights()
    pipeline.enable_freeu(**FREEU)
    with pytest.raises(InputError, match="FreeU"):
        trtcmp.load(shared, model=pipeline)
    pipeline.disable_freeu()
    pipeline.unet.conv_out.weight.data *= 1.05
    with pytest.raises(InputError, match=r"starting with conv_out\.weight"):
        trtcmp.generate(shared, tmp_path, model=pipeline)


def test_a_users_weights_are_watched_and_given_back_as_plain_parameters(shared):
    pipeline = trtcmp.load(shared, model=unets.sd15())
    add_through_data(pipeline.unet.conv_in.weight)
    with pytest.raises(InputError, match="weights were changed"):
        image(pipeline, PROMPT)
    pipeline.trtcmp.close()
    assert {type(weight) for weight in pipeline.unet.parameters()} == {torch.nn.Parameter}
