"""Cached embeddings, 8-bit pictures and background encoding, none of which may change an output."""

import threading

import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor

import trtcmp
from miniatures import unets
from tests.support.stock import PROMPT
from trtcmp._core.pipelines import eight_bit
from trtcmp._core.pipelines.embeddings import EmbeddingCache
from trtcmp._util.background import in_background


@pytest.fixture(scope="module")
def bundle(built):
    return built(unets.sd15, precision="fp8", recipe="stock", scheduler="ddim")


@pytest.fixture
def encodings(monkeypatch):
    """Counts the prompts that any CLIP encoder really computes."""
    calls, embedding = [], torch.nn.functional.embedding

    def counted(tokens, weight, *args):
        calls.extend([tokens] * (len(weight) != tokens.shape[-1]))  # not the positions' embedding
        return embedding(tokens, weight, *args)

    monkeypatch.setattr(torch.nn.functional, "embedding", counted)
    return calls


def image(pipeline, prompt=PROMPT, **options):
    generator = torch.Generator().manual_seed(0)
    return np.asarray(pipeline(prompt, generator=generator, **options).images[0])


def test_a_prompt_and_the_negative_prompt_are_encoded_once(bundle, encodings):
    pipeline = trtcmp.load(bundle)
    first = image(pipeline)
    assert len(encodings) == 2
    assert np.array_equal(image(pipeline), first) and len(encodings) == 2
    assert not np.array_equal(image(pipeline, "another"), first) and len(encodings) == 3


def scale_weights(encoder):
    encoder.final_layer_norm.weight.data.mul_(3)


def add_hook(encoder):
    encoder.final_layer_norm.register_forward_hook(lambda module, inputs, output: output * 3)


@pytest.mark.parametrize("change", [scale_weights, add_hook])
def test_a_changed_encoder_is_run_again(change, bundle):
    used, fresh = trtcmp.load(bundle), trtcmp.load(bundle)
    before = image(used)
    for pipeline in (used, fresh):
        change(pipeline.text_encoder)
    assert np.array_equal(image(used), image(fresh)) and not np.array_equal(image(used), before)


def test_a_hook_whose_state_changes_is_never_cached(bundle):
    pipeline, factor = trtcmp.load(bundle), [1]
    pipeline.text_encoder.final_layer_norm.register_forward_hook(lambda *call: call[2] * factor[0])
    before, factor[0] = image(pipeline), 3
    assert not np.array_equal(image(pipeline), before)


@torch.no_grad()
def test_the_cache_keeps_the_latest_within_its_bound(encodings):
    pipeline = unets.sd15()
    tokens = [torch.full((1, 8), index) for index in range(3)]
    result_bytes = sum(tensor.nbytes for tensor in pipeline.text_encoder(tokens[0]).values())
    cache = EmbeddingCache(2 * result_bytes)
    with cache.answering(pipeline):
        pipeline.text_encoder(tokens[0])[0].zero_()  # which must not reach the cache
        encodings.clear()
        for index in (1, 0, 2, 0, 1):
            assert pipeline.text_encoder(tokens[index]).last_hidden_state.any()
    assert [int(call[0, 0]) for call in encodings if call.unique().numel() == 1] == [1, 2, 1]
    assert cache.bytes == 2 * result_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 3])
def test_pictures_that_are_rounded_on_the_device_have_diffusers_bytes(dtype, channels):
    decoded = torch.randn(3, channels, 64, 48, generator=torch.Generator().manual_seed(0)).to(dtype)
    pipeline = type("Pipeline", (), {"image_processor": VaeImageProcessor()})
    expected = pipeline.image_processor.postprocess(decoded)
    decoded[2, 0, 5, 5] = torch.nan
    with eight_bit.rounding_on_device(pipeline):
        pictures = pipeline.image_processor.postprocess(decoded)
    assert [(p.mode, p.tobytes()) for p in pictures[:2]] == [(p.mode, p.tobytes()) for p in expected[:2]]
    assert [np.isnan(eight_bit.frames_of(picture)).any() for picture in pictures] == [False, False, True]


def test_a_batch_is_made_while_the_last_is_written_and_no_error_is_lost():
    next_is_made, written = threading.Event(), []
    with pytest.raises(ZeroDivisionError), in_background() as start:
        start(lambda: written.append(next_is_made.wait(60)))
        next_is_made.set()
        start(lambda: 1 / 0)
    assert written == [True]
