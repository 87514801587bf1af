"""Each command's peak of GPU memory for FLUX.1-dev at 1024 px, as counted by the tests' stand-in GPU.

    python -m tests.runtime.gpu_memory [GIB ...]

It needs no GPU and measures none. The commands run on a miniature whose tensors count at FLUX's sizes.
"""

import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import diffusers

import trtcmp
from harness.building import stages_in_process
from tests.support.flux_sizes import CONTEXT_BYTES, GIB, build_flux, flux_on_a_gpu, miniature, sizes

QUICK = {"samples": 2, "warmup_runs": 1, "measure_runs": 1, "gate": "none"}


def tune(bundle, out, offload):
    """Without TensorRT's profile, which the stand-in does not have for these layers."""
    with (
        stages_in_process(real_plans=False),
        mock.patch("trtcmp._leaves.ranking.savings._profiled_ms", lambda *_: {}),
    ):
        trtcmp.tune(bundle, "fp8", min_quantized=0.5, groups=4, confirm_samples=1, out=out, offload=offload)


def load(bundle, offload):
    pipeline = trtcmp.load(bundle, offload=offload)
    try:
        pipeline("a red boat")
    finally:
        pipeline.trtcmp.close()


def peaks(model, folder, memory_gib, small):
    """By command. `small` is for --offload, with plans that can stream."""
    bundle = folder / "bundle"
    commands = {
        "build": lambda: build_flux(model, bundle, offload=small, weight_streaming=small),
        "compare": lambda: trtcmp.compare(bundle, folder / "run", offload=small, **QUICK),
        "generate": lambda: trtcmp.generate(bundle, folder / "images", samples=2, offload=small),
        "load": lambda: load(bundle, small),
        "tune": lambda: tune(bundle, folder / "tuned", small),
    }
    usage = {}
    for name, command in commands.items():
        if name != "build" and not (bundle / "manifest.json").exists():
            with flux_on_a_gpu(memory_gib):
                build_flux(model, bundle, offload=True)
        gc.collect()
        with flux_on_a_gpu(memory_gib) as gpu:
            try:
                command()
                usage[name] = f"{gpu.peak_bytes / GIB:.1f}"
            except trtcmp.InputError:
                if gpu.peak_bytes > CONTEXT_BYTES:  # it came after work on the GPU
                    raise
                usage[name] = "refused"
    return usage


def main():
    diffusers.logging.set_verbosity_error()
    weights, activations, covariance_bytes = sizes()
    lines = [
        f"{name}: {size / GIB:.2f} GiB of weights, {activations[name] / GIB:.2f} of activations"
        for name, size in weights.items()
    ]
    lines += [f"covariances: {covariance_bytes / GIB:.2f} GiB", "Peaks in GiB, counted by a stand-in:"]
    with tempfile.TemporaryDirectory() as scratch:
        miniature().save_pretrained(model := Path(scratch, "model"))
        for memory_gib in map(int, sys.argv[1:] or (24, 48, 80)):
            for small in (False, True):
                folder = Path(scratch, f"{memory_gib}-{small}")
                os.environ["TRTCMP_CACHE"] = str(folder / "cache")
                usage = ", ".join(map(" ".join, peaks(model, folder, memory_gib, small).items()))
                lines.append(f"{memory_gib} GiB{', --offload --weight-streaming' * small}: {usage}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
