"""trtcmp's command line, on engines that fail when a request's prompt says so."""

import torch

from trtcmp._cli.main import main
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._runtime.runner import Runner

generate = Runner.generate


def stuck(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def faulty(runner, samples, sampling, **options):
    if samples[0].prompt == "run out of memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if samples[0].prompt == "break the GPU":
        OnnxEngine.run = stuck
    return generate(runner, samples, sampling, **options)


if __name__ == "__main__":
    Runner.generate = faulty
    main()
