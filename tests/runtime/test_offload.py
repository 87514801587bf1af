from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

from miniatures import unets
from miniatures.families import MINIATURES
from miniatures.video_transformers import stand_in_guardrail
from tests.support.fake_cuda import fake_cuda
from tests.support.fake_tensorrt import fake_tensorrt
from tests.support.stock import build_reference
from trtcmp._bundle.bundle import open_bundle
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device import cuda
from trtcmp._core.pipelines import offload
from trtcmp._core.pipelines.generation import generate
from trtcmp._core.pipelines.offload import enable_offload, encoded_first
from trtcmp._core.pipelines.protocol import modules_of

ALL = 1 << 40  # as the room to leave free, it makes every layer stream that can
SAMPLES = [Sample(index, index, prompt, None) for index, prompt in enumerate(["a cat", "a dog", "a cat"])]
TWO_STEPS = Sampling(num_inference_steps=2)


def resident(pipeline):
    return {name for name, one in modules_of(pipeline).items() if cuda.on_gpu(next(one.parameters()).device)}


@pytest.mark.parametrize("family", ["SDXL", "SD3", "PixArt", "Qwen-Image", "Wan 2.2 A14B"])
def test_streamed_layers_and_remembered_prompts_change_no_pixel(family):
    make, options = MINIATURES[family]
    sampling, pipeline = Sampling.parse({"num_inference_steps": 3} | options, "test"), make()
    wanted = generate(pipeline, sampling, SAMPLES[1:2])[0].frames
    with stand_in_guardrail(), fake_cuda():
        enable_offload(pipeline, ALL)
        with encoded_first(pipeline, sampling, SAMPLES[:2], ()):
            with mock.patch.object(pipeline.text_encoder, "_old_forward", side_effect=AssertionError):
                actual = generate(pipeline, sampling, SAMPLES[1:2])[0].frames
            assert not resident(pipeline)
    assert np.array_equal(actual, wanted)


def test_prompts_beyond_the_hosts_budget_are_encoded_in_their_turn(monkeypatch):
    monkeypatch.setattr(offload, "_ENCODINGS_BYTES", 1)
    pipeline, calls = unets.sd21(), []
    next(
        one for one in pipeline.text_encoder.modules() if isinstance(one, torch.nn.Linear)
    ).register_forward_hook(lambda *_: calls.append(1))
    with fake_cuda():
        enable_offload(pipeline, 0)
        with encoded_first(pipeline, TWO_STEPS, SAMPLES, ()):
            counts = [len(calls)]
            for sample in SAMPLES:
                generate(pipeline, TWO_STEPS, [sample])
                counts.append(len(calls))
    assert counts == [2, 2, 3, 3]  # the first prompt and the empty negative one, and then the dog


def test_a_controlnet_stays_beside_its_denoiser():
    stock = unets.sd21()
    controlnet = diffusers.ControlNetModel.from_unet(stock.unet, conditioning_embedding_out_channels=(8, 8))
    pipeline, seen = diffusers.StableDiffusionControlNetPipeline.from_pipe(stock, controlnet=controlnet), []

    def note(owner, step, timestep, tensors):
        seen.append(resident(pipeline))
        return tensors

    with fake_cuda():
        enable_offload(pipeline, 0)
        pipeline("a cat", torch.zeros(1, 3, 16, 16), num_inference_steps=2, callback_on_step_end=note)
    assert seen[-1] == {"unet", "controlnet"}


def test_a_component_that_ran_out_of_memory_comes_whole_the_next_time():
    pipeline = unets.sd21()
    with fake_cuda(memory_bytes=20_000) as gpu:
        enable_offload(pipeline, 0)
        with pytest.raises(torch.OutOfMemoryError):
            offload.spare_bytes(pipeline.unet)
        assert not resident(pipeline)
        gpu.memory_bytes = 1 << 30
        offload.spare_bytes(pipeline.unet)
        assert all(cuda.on_gpu(weight.device) for weight in pipeline.unet.parameters())


def test_every_component_is_exported_from_an_offloaded_pipeline(saved, tmp_path):
    with fake_tensorrt({}):
        bundle = build_reference(saved(unets.sd21), tmp_path / "b", components="all", offload=True)
    components = open_bundle(bundle).manifest.variants["reference"].components
    assert [name for name, one in components.items() if one.checks] == ["unet", "text_encoder", "vae_decoder"]
