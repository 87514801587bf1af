"""Guesses how long a denoiser's call takes here, from its multiply-adds and one timed matrix product."""

import inspect
import time

import torch

from trtcmp._build.stages import Pace
from trtcmp._config.sampling import Sampling
from trtcmp._core.pipelines.probing import Probe
from trtcmp._core.pipelines.protocol import Pipeline

_CPU_SIDE, _GPU_SIDE = 512, 4096  # of the matrices, which is enough to reach the device's full rate
_EFFICIENCY = 0.5  # of that rate, in a model whose every layer is watched
_LAYER_S = 3e-4  # of Python, for each layer
_USUAL_STEPS = 30


def guess_pace(pipeline: Pipeline, probe: Probe, sampling: Sampling) -> Pace:
    """`probe` is a denoiser's, at `sampling`. Guidance that takes two calls of each step is not counted."""
    default = getattr(
        inspect.signature(pipeline.__call__).parameters.get("num_inference_steps"), "default", None
    )
    steps = sampling.num_inference_steps or (default if isinstance(default, int) else _USUAL_STEPS)
    macs = sum(layer.macs for layer in probe.layers.values())
    rate = _multiply_adds_per_s(pipeline._execution_device)
    return Pace(steps, macs / (_EFFICIENCY * rate) + _LAYER_S * len(probe.layers))


def _multiply_adds_per_s(device: torch.device) -> float:
    side, dtype = (_GPU_SIDE, torch.float16) if device.type == "cuda" else (_CPU_SIDE, torch.float32)
    matrix, times_s = torch.ones(side, side, dtype=dtype).to(device), []
    for _ in range(3):  # the first also loads the kernel
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times_s.append(time.perf_counter() - start)
    return side**3 / min(times_s)
