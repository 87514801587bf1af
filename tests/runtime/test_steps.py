"""The steps that hooks are handed."""

from types import SimpleNamespace

import pytest
import torch

from miniatures import image_transformers, unets
from tests.support.fake_cuda import fake_cuda
from tests.support.fusing import frames, runners
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device import cuda
from trtcmp._runtime.fault_watch import FaultWatch
from trtcmp._runtime.steps import EngineCall, Hook, hooked
from trtcmp._util.errors import InputError

CAT = Sample(0, 0, "a cat")
STEPS = Sampling(num_inference_steps=2, height=16, width=16)


class Log(Hook):
    def __init__(self):
        self.events = []

    def loop_started(self, steps):
        self.events.append(f"start {steps}")

    def loop_ended(self):
        self.events.append("end")

    def around_call(self, step, call, proceed):
        self.events.append(f"call in {step.index}")
        return proceed(call)

    def around_step(self, step, proceed):
        assert step.latents.shape == step.model_output.shape
        self.events.append(f"step {step.index} of {len(step.calls)} calls")
        return proceed()


def test_two_guidance_calls_are_one_step_and_each_batch_starts_at_zero():
    sampling = STEPS.with_(negative_prompt="fog", pipeline_args={"true_cfg_scale": 2.5})
    _, runner = runners(image_transformers.flux(), sampling)
    with hooked(runner.pipeline, log := Log()):
        frames(runner, CAT)
        frames(runner, CAT)
    steps = [event for n in (0, 1) for event in (f"call in {n}", f"call in {n}", f"step {n} of 2 calls")]
    assert log.events == ["start 2", *steps, "end"] * 2


def test_the_fused_loop_refuses_a_hook_that_it_cannot_capture():
    fused, _ = runners(unets.sd21(), STEPS)
    with hooked(fused.pipeline, Log()), pytest.raises(InputError, match="Log needs Python between steps"):
        frames(fused, CAT)
    frames(fused, CAT)


def test_an_error_in_a_step_leaves_the_pipeline_unpatched():
    _, runner = runners(unets.sd21(), STEPS)
    runner.engines["unet"].tamper = lambda inputs, prediction: 1 / 0
    with pytest.raises(ZeroDivisionError):
        frames(runner, CAT)
    assert "step" not in vars(runner.pipeline.scheduler) and "progress_bar" not in vars(runner.pipeline)


def test_an_own_samplers_steps_are_told_by_the_timestep_without_waiting_for_the_gpu():
    with fake_cuda() as gpu, hooked(SimpleNamespace(), watch := FaultWatch()) as loop:
        timesteps = torch.tensor([9.0, 9.0, 5.0, 5.0, 0.0]).to(cuda.device()).split(1)
        waits = gpu.synchronizations
        for timestep in timesteps:
            inputs = {"timestep": timestep}
            loop.call(EngineCall("denoiser", None, inputs, torch.float32, lambda x: {"y": 1 / x["timestep"]}))
        assert gpu.synchronizations == waits
        assert watch.fault() == "infinity in denoiser's output at step 3 (timestep 0)"
