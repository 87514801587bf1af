"""Requests that share a batch."""

import io
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType, SimpleNamespace

import diffusers
import numpy as np
import openai
import pytest

from harness.serving import serving, until
from miniatures import unets
from tests.support.stock import PROMPT, picture, same, stock_image
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.generation import Generated
from trtcmp._leaves.fused_loop.serving import MAX_LOOPS
from trtcmp._leaves.server.queue import LoraCheck, RequestQueue, SampleRequest, batch_sizes
from trtcmp._leaves.server.refusals import Notice
from trtcmp._leaves.server.requests import Settings
from trtcmp._leaves.server.worker import BatchWorker
from trtcmp._util.errors import InputError


def image_request(seed, loras=(), **sampling):
    return SampleRequest(Settings(Sampling(**sampling), None, False, loras), Sample(0, seed))


class Unprompted:
    """A pipeline with no tokenizer, for a runner that never calls it."""

    components = MappingProxyType({})

    def __call__(self):
        raise NotImplementedError


def worker_of(generate):
    runner = SimpleNamespace(
        generate=generate, sampling=Sampling(), batch_range=(1, 8), pipeline=Unprompted()
    )
    bundle = SimpleNamespace(manifest=SimpleNamespace(served={}))
    return BatchWorker(
        runner, SimpleNamespace(sampling=Sampling(), on_gpu=False, bundle=bundle), Sample(0, 0)
    )


@pytest.mark.slow
def test_waiting_requests_share_batches_and_each_gets_what_diffusers_makes_alone(built, tmp_path):
    ranges = {"batch_range": "1:4", "width_range": "16:24", "width": 16, "height": 16}
    stock = unets.sdxl()  # to which no negative prompt is not an empty one
    requests = [{"prompt": f"{PROMPT} {seed}", "seed": seed} for seed in range(9)]
    for place, fields in enumerate(
        ({"negative_prompt": "blur"}, {"negative_prompt": ""}, {"guidance_scale": 2})
    ):
        requests[2 * place] |= fields
    with (
        serving(built(unets.sdxl, precision="none", **ranges), tmp_path / "log") as server,
        ThreadPoolExecutor(16) as pool,
    ):
        slow = pool.submit(server.images, PROMPT, num_inference_steps=100)
        until(lambda: server.metric("trtcmp_batch_images_count"))
        answers = [pool.submit(server.images, **request) for request in requests]
        images = [answer.result()[0] for answer in answers]
        assert slow.result()
        assert server.metric("trtcmp_batch_images_count") < server.metric("trtcmp_batch_images_sum") == 10
        assert same(server.images(PROMPT, seed=0, size="24x16")[0], stock_image(stock, width=24, height=16))
        for size, allowed in (("32x16", "16x16 to 24x16"), ("20x16", "divisible by 8")):
            with pytest.raises(openai.BadRequestError, match=allowed):
                server.images(PROMPT, size=size)
        (wide := picture(tmp_path / "wide.png", size=(24, 16))).save(upload := io.BytesIO(), "PNG")
        edited = stock_image(diffusers.AutoPipelineForImage2Image.from_pipe(stock), image=wide, strength=1.0)
        for size in ({}, {"size": "auto"}):
            (actual,) = server.images(
                PROMPT, image=("wide.png", upload.getvalue()), seed=0, strength=1, **size
            )
            assert same(actual, edited)
    for request, image in zip(requests, images, strict=True):
        assert same(image, stock_image(stock, **request))


def test_the_oldest_image_goes_first_in_a_batch_whose_loop_is_kept():
    assert all(len(batch_sizes(least, 64)) <= MAX_LOOPS for least in range(1, 65))
    queue = RequestQueue(batch_sizes(1, 8))
    images = [image_request(seed, num_inference_steps=1 + (seed == 1)) for seed in range(8)]
    queue.add(images)
    images[2].pixels.cancel()
    assert [[image.sample.seed for image in queue.take()] for _ in range(3)] == [[0, 3, 4, 5], [1], [6, 7]]


def test_the_adapter_that_is_in_place_goes_first_but_not_for_ever():
    queue = RequestQueue([1])
    queue.add([image_request(seed, "ink" if seed in (1, 8) else "oil") for seed in range(9)])
    assert [queue.take()[0].sample.seed for _ in range(9)] == [0, 2, 3, 4, 5, 1, 8, 6, 7]


def test_checks_of_adapters_take_turns_with_batches():
    queue, images = RequestQueue([1]), [image_request(seed) for seed in range(2)]
    queue.add(images)
    for check in (checks := [LoraCheck(name, None) for name in "abcd"]):
        queue.add_check(check)
    assert [queue.take() for _ in range(6)] == [checks[0], images[:1], checks[1], images[1:], *checks[2:]]


def test_an_image_that_fails_harms_no_other_in_its_batch(capsys):
    def generate(samples, sampling, eight_bit):
        seeds = [sample.seed for sample in samples]
        if 1 in seeds:
            raise RuntimeError("out of memory in /private")
        fault = "NaN in unet's output" if 2 in seeds else None  # a runner cannot tell whose it is
        return [Generated(np.full((2, 2, 3), seed / 255), seed == 3, fault) for seed in seeds]

    batch = [image_request(seed) for seed in range(5)]
    worker_of(generate).answer(batch)
    assert [batch[seed].pixels.result().mean() for seed in (0, 4)] == [0, 4]
    crashed, broken, blanked = (image.pixels.exception() for image in batch[1:4])
    assert (crashed.status, broken.status, blanked.code) == (500, 500, "content_policy_violation")
    assert "/private" in capsys.readouterr().err and "/private" not in str(crashed)


def test_a_client_is_told_that_no_step_was_skipped():
    output = Generated(np.zeros((2, 2, 3)), False, unskipped_reason="They were fitted to 20 steps.")
    worker_of(lambda *_, **__: [output]).answer([request := image_request(0)])
    assert request.notices == [Notice("all_steps_computed", "They were fitted to 20 steps.")]


TWO_FIELDS = {"guidance_scale": 1, "num_inference_steps": 4}


@pytest.mark.parametrize(
    ("error", "sampling", "param", "named"),
    [
        (
            InputError("--guidance-scale, /private", option="guidance_scale"),
            TWO_FIELDS,
            "guidance_scale",
            "this guidance_scale.",
        ),
        (
            InputError("--mask-image /private", option="mask_image", reason="It selects nothing."),
            TWO_FIELDS,
            "mask",
            "this mask. It selects nothing.",
        ),
        (InputError("--width, /private", option="width"), TWO_FIELDS, "size", "this size."),
        (
            InputError("--latents, /private", option="latents"),
            {"guidance_scale": 1},
            "guidance_scale",
            "this guidance_scale.",
        ),
        (ValueError("/private"), TWO_FIELDS, None, "this num_inference_steps or guidance_scale."),
        (InputError("/private"), {}, "prompt", "this prompt."),
    ],
)
def test_a_client_learns_which_field_was_rejected_and_only_the_log_has_the_error(
    capsys, error, sampling, param, named
):
    def generate(*_, eight_bit):
        raise error

    worker_of(generate).answer([request := image_request(0, **sampling)])
    refusal = request.pixels.exception()
    assert (refusal.status, refusal.param) == (400, param) and named in str(refusal)
    assert "/private" not in str(refusal) and "--" not in str(refusal)
    assert str(error) in capsys.readouterr().err
