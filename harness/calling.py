"""Calling a pipeline as its users do."""

import numpy as np
import torch


def image(pipeline, *prompt, seed=0, **arguments):
    """The first image of a call as a user makes it, in levels of 255."""
    pipeline.set_progress_bar_config(disable=True)
    result = pipeline(*prompt, generator=torch.Generator().manual_seed(seed), output_type="np", **arguments)
    return np.rint(result[0][0] * 255)
