"""The fused loop as a graph. The stand-in replays it with Python frozen, as a GPU does."""

import diffusers
import numpy as np
import pytest
import torch

from harness.loops import AroundLoops
from miniatures import image_transformers as transformers
from miniatures import unets
from tests.support.fusing import frames, on_stand_in, runners
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.generation import generate
from trtcmp._leaves.fused_loop import loop as fused_loop
from trtcmp._leaves.fused_loop import serving
from trtcmp._leaves.fused_loop import steps as fused_steps
from trtcmp._runtime.steps import hooked
from trtcmp._util.errors import InputError

FIRST, SECOND = Sample(0, 0, "a cat"), Sample(1, 7, "two dogs in the snow")
STEPS = Sampling(num_inference_steps=4, height=16, width=16)
V = {"prediction_type": "v_prediction"}

CASES = {
    **{
        f"{name} {kind}": (unets.sd15, {"scheduler": name, "scheduler_args": arguments})
        for name in ("ddim", "ddpm", "euler", "euler-a", "dpm++", "unipc", "pndm", "lcm")
        for kind, arguments in (("epsilon", {}), ("v", V))
    },
    "ddim with eta": (unets.sd21, {"pipeline_args": {"eta": 0.5}}),
    "dpm++ sde": (
        unets.sd15,
        {"scheduler": "dpm++", "scheduler_args": {"algorithm_type": "sde-dpmsolver++"}},
    ),
    "unipc third order": (
        unets.sd15,
        {"scheduler": "unipc", "scheduler_args": {"solver_order": 3}, "num_inference_steps": 6},
    ),
    "pndm with runge-kutta": (unets.sd15, {"scheduler_args": {"skip_prk_steps": False}}),
    "heun": (unets.sd15, {"scheduler": "heun"}),
    "no guidance": (unets.sd15, {"guidance_scale": 1.0}),
    "sdxl ended early": (unets.sdxl, {"pipeline_args": {"denoising_end": 0.6}}),
    "sd3 flow euler": (transformers.sd3, {}),
    "sd3 flow unipc": (transformers.sd3, {"scheduler": "unipc"}),
    "sd3 flow dpm++": (transformers.sd3, {"scheduler": "dpm++"}),
    "flux embedded guidance": (transformers.flux, {}),
    "flux two calls": (
        transformers.flux,
        {"negative_prompt": "fog", "pipeline_args": {"true_cfg_scale": 2.5}},
    ),
    "pixart learned sigma": (transformers.pixart, {}),
    "qwen rescaled guidance": (transformers.qwen_image, {}),
}


def assert_replays_new_samples(pipeline, gpu, sampling, prompt="a"):
    fused, stock = runners(pipeline, sampling, prompt=prompt, device=cuda.device())
    (engine,) = fused.engines.values()
    first, second = (s if prompt else Sample(s.index, s.seed) for s in (FIRST, SECOND))
    before = frames(fused, first)
    calls, replays = engine.calls, gpu.replays
    replayed = frames(fused, second)
    assert (gpu.captures, gpu.replays - replays, engine.calls - calls) == (1, 1, 0)
    assert np.array_equal(replayed, frames(stock, second))
    assert np.abs(replayed - before).max() > 0.01


@pytest.mark.parametrize("case", CASES)
def test_a_replay_on_a_new_prompt_and_seed_gives_the_pipelines_result(case):
    make, options = CASES[case]
    with on_stand_in(make) as (pipeline, gpu):
        assert_replays_new_samples(pipeline, gpu, STEPS.with_(**options))


def test_an_unconditional_pipeline_with_clipping_and_noise():
    with on_stand_in(unets.ddpm) as (pipeline, gpu):
        assert_replays_new_samples(pipeline, gpu, STEPS, prompt=None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_guidance_is_the_pipelines_to_the_bit(dtype):
    with on_stand_in(lambda: unets.sd15().to(dtype=dtype)) as (pipeline, gpu):
        assert_replays_new_samples(pipeline, gpu, STEPS.with_(scheduler="euler-a", guidance_scale=7.3))


@pytest.mark.parametrize("make", [unets.sdxl, transformers.flux, transformers.qwen_image])
def test_a_new_guidance_scale_is_only_a_replay(make):
    with on_stand_in(make) as (pipeline, gpu):
        fused, stock = runners(pipeline, STEPS.with_(guidance_scale=3.0), device=cuda.device())
        before, other = frames(fused, FIRST), STEPS.with_(guidance_scale=6.0)
        replayed, wanted = (frames(runner, FIRST, sampling=other) for runner in (fused, stock))
    assert gpu.captures == 1
    assert np.array_equal(replayed, wanted) and not np.array_equal(replayed, before)


@pytest.mark.parametrize("scheduler", ["euler-a", "unipc", "ddpm"])
def test_the_host_waits_only_to_read_the_schedule_before_the_loop(scheduler, monkeypatch):
    waits = {}
    read = fused_steps.scheduler_key

    def reading(scheduler):
        key = read(scheduler)
        waits["read"] = gpu.synchronizations
        return key

    monkeypatch.setattr(fused_steps, "scheduler_key", reading)
    with on_stand_in(unets.sd15) as (pipeline, gpu):
        fused, stock = runners(pipeline, STEPS.with_(scheduler=scheduler), device=cuda.device())
        frames(fused, FIRST)
        counter = AroundLoops(
            lambda steps: waits.update(begin=gpu.synchronizations),
            lambda: waits.update(end=gpu.synchronizations),
        )
        with hooked(pipeline, counter):
            frames(fused, SECOND)
            assert waits["end"] == waits["read"] == waits["begin"] + 1
            frames(stock, SECOND)
            assert waits["end"] > waits["begin"] + 1  # the count does see a loop that waits


def test_the_cache_keeps_the_loops_that_were_used_last(monkeypatch):
    monkeypatch.setattr(serving, "MAX_LOOPS", 2)
    with on_stand_in(unets.ddpm) as (pipeline, gpu):
        fused, _ = runners(pipeline, STEPS, prompt=None, device=cuda.device())
        captures = []
        for steps in (2, 3, 2, 4, 2, 3):
            with fused.serving():
                generate(pipeline, STEPS.with_(num_inference_steps=steps), [Sample(0, 0)])
            captures.append(gpu.captures)
    assert captures == [1, 2, 2, 3, 3, 4]


# Faults that are planted, to show that the tests above can fail.


def planted(change):
    """A pipeline whose scheduler passes each result through `change`."""

    class Planted(diffusers.DDIMScheduler):
        def step(self, model_output, timestep, sample, return_dict=True):
            return (change(super().step(model_output, timestep, sample).prev_sample),)

    pipeline = unets.sd15()
    pipeline.scheduler = Planted.from_config(pipeline.scheduler.config)
    return pipeline


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x / x.abs().max().item(), r"reads the latents on the host \(item\)"),
        (lambda x: x if x.sum() > 0 else -x, r"reads the latents on the host \(__bool__\)"),
        (lambda x: x + torch.randn_like(x), r"draws noise in a way of its own"),
        (lambda x: torch.zeros(x.shape, device=x.device).add_(x), "into a tensor of its own"),
        (lambda x: x + torch.ones(8).to(x), "host-to-device copy"),
        (lambda x: x.cpu().to(x.device), "host read"),
    ],
)
def test_a_scheduler_that_a_graph_cannot_hold_is_refused(change, reason):
    with on_stand_in(lambda: planted(change)) as (pipeline, gpu), pytest.raises(InputError, match=reason):
        assert_replays_new_samples(pipeline, gpu, STEPS)


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda inputs, x: x * float(inputs["timestep"]), "host read"),
        (lambda inputs, x: x + torch.ones(8).to(x.device), "host-to-device copy"),
    ],
)
def test_the_harness_fails_on_a_transfer_planted_in_an_engine(tamper, reason):
    with on_stand_in(unets.sd15) as (pipeline, _):
        fused, _ = runners(pipeline, STEPS, device=cuda.device())
        fused.engines["unet"].tamper = tamper
        with pytest.raises(InputError, match=f"capture failed.*{reason}"):
            frames(fused, FIRST)


def test_the_harness_fails_on_a_reallocated_buffer(monkeypatch):
    fill = fused_loop.FusedLoop.fill

    def reallocating(self, *arguments):
        self.buffers["latents"] = self.buffers["latents"].clone()
        fill(self, *arguments)

    monkeypatch.setattr(fused_loop.FusedLoop, "fill", reallocating)
    with (
        on_stand_in(unets.sd15) as (pipeline, gpu),
        pytest.raises(AssertionError, match="use after free"),
    ):
        assert_replays_new_samples(pipeline, gpu, STEPS)


def test_a_frozen_step_index_fails_the_check_and_the_harness(monkeypatch):
    copy_of = fused_loop.copy_of

    def frozen(scheduler):
        copy = copy_of(scheduler)
        copy.__class__ = type("Frozen", (type(copy),), {"step_index": 0})
        copy._step_index = 0
        return copy

    monkeypatch.setattr(fused_loop, "copy_of", frozen)
    euler = STEPS.with_(scheduler="euler")
    with on_stand_in(unets.sd15) as (pipeline, gpu):
        with pytest.raises(InputError, match="differs from the pipeline's own loop after step 1"):
            assert_replays_new_samples(pipeline, gpu, euler)
        monkeypatch.setattr(fused_loop, "_check_against", lambda *_: None)
        with pytest.raises(AssertionError, match="array_equal"):
            assert_replays_new_samples(pipeline, gpu, euler)


def test_work_that_the_graph_left_out_is_found_by_its_first_replay():
    with on_stand_in(unets.sd15) as (pipeline, _):
        fused, _ = runners(pipeline, STEPS, device=cuda.device())
        fused.engines["unet"].tamper = lambda inputs, x: x * 0 if cuda.capturing() else x
        with pytest.raises(InputError, match="replay differs from plain execution"):
            frames(fused, FIRST)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if "qwen" not in case])  # its module reads the host
def test_on_a_real_gpu_with_the_torch_engine(case):
    make, options = CASES[case]
    fused, stock = runners(make().to("cuda"), STEPS.with_(**options), toy=False)
    frames(fused, FIRST)
    assert np.abs(frames(fused, SECOND) - frames(stock, SECOND)).max() < 2e-3
