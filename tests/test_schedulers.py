"""Schedulers on pipelines that give every `step` the same keywords."""

import diffusers
import numpy as np
import pytest
import torch

from miniatures import unets
from trtcmp import InputError
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.generation import generate


@pytest.mark.parametrize(
    ("name", "kind"),
    [("unipc", "UniPCMultistepScheduler"), ("deis", "DEISMultistepScheduler"), ("pndm", "PNDMScheduler")],
)
@torch.no_grad()
def test_ddpm_takes_a_scheduler_that_draws_no_noise(name, kind):
    pipeline = unets.ddpm()
    (made,) = generate(pipeline, Sampling(scheduler=name, num_inference_steps=5), [Sample(0, 3)])
    scheduler = getattr(diffusers, kind).from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(5)
    image = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(3))
    for timestep in scheduler.timesteps:
        image = scheduler.step(pipeline.unet(image, timestep).sample, timestep, image).prev_sample
    np.testing.assert_allclose(made.frames, (image[0] / 2 + 0.5).clamp(0, 1).permute(1, 2, 0), atol=1e-4)


def test_a_keyword_that_has_a_meaning_is_not_dropped():
    pipeline = diffusers.DDIMPipeline(**unets.ddpm().components)
    with pytest.raises(InputError, match="UniPCMultistepScheduler does not take eta"):
        generate(pipeline, Sampling(scheduler="unipc"), [Sample(0, 0)])
