"""The memory of the default recipe's statistics, on a full-size SDXL UNet with random weights, on a CPU.

    python -m benchmarks.statistics_memory

It needs 18 GiB. Every Conv and Linear layer is watched. What is kept depends on the layers' widths, and not
on the image's size or the number of calls, so one call on a small latent shows it.
"""

import resource

import psutil
import torch

from benchmarks.full_size_sdxl import make_pipeline
from trtcmp._core.pipelines.probing import LAYER_TYPES
from trtcmp._core.quantization.moments import gather_moments
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._core.quantization.statistics import Statistics

GIB = 2**30


@torch.no_grad()
def main():
    pipeline = make_pipeline(torch.float32)  # kept whole, so that nothing reuses memory that it freed
    unet, calls = pipeline.unet, 0
    added = {"text_embeds": torch.randn(1, 1280), "time_ids": torch.zeros(1, 6)}

    def call():
        nonlocal calls
        calls += 1
        unet(torch.randn(1, 4, 32, 32), 500, torch.randn(1, 77, 2048), added_cond_kwargs=added)

    before_bytes = psutil.Process().memory_info().rss
    with Statistics("unet").watching(unet):
        call()
    one = Scales("int8", torch.tensor(0.1), torch.tensor(0.1), None)
    names = [name for name, module in unet.named_modules() if isinstance(module, LAYER_TYPES)]
    all_bytes = sum(
        covariance.nbytes
        for _, moments in gather_moments(unet, names, call, {})
        for covariance in moments.channels(one)
    )
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{len(names)} layers, with {all_bytes / GIB:.2f} GiB of covariances in {calls - 1} passes")
    print(f"Peak over the loaded model: {(peak_bytes - before_bytes) / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
