"""The time and memory that `trtcmp build` takes to refuse a 10 GB checkpoint that lacks one tensor.

    python -m benchmarks.refusal_cost

The checkpoint is a full-size SDXL UNet in FP32 under its original names. Its data is a hole in the file, so
it takes no disk, and reading it would cost less here than from a real one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.full_size_sdxl import make_pipeline
from trtcmp._core.loaders.key_maps import key_maps_of

IMPORTS = "import trtcmp._core.loaders.loading; from diffusers import StableDiffusionXLPipeline"
# Linux counts a parent's memory in a new process's peak, so a small process starts the measured one.
LAUNCHER = """import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_inputs(folder):
    with torch.device("meta"):
        pipeline = make_pipeline(torch.float32)
    pipeline.save_config(folder)
    for name, component in pipeline.components.items():
        if hasattr(component, "save_config"):
            component.save_config(folder / name)
        elif component is not None:
            getattr(component, "config", component).save_pretrained(folder / name)
    header, end = {}, 0
    for key, slot in list(list(key_maps_of(pipeline.unet))[1].slots.items())[:-1]:
        start, end = end, end + 4 * torch.Size(slot.shape).numel()
        entry = {"dtype": "F32", "shape": slot.shape, "data_offsets": [start, end]}
        header[f"model.diffusion_model.{key}"] = entry
    text = json.dumps(header).encode()
    (path := folder / "tuned.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return path


def measure(name, folder, *words):
    start, environment = time.monotonic(), os.environ | {"TRTCMP_CACHE": str(folder / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", LAUNCHER, *words], env=environment, text=True)
    status, peak_kib = printed.split()[-2:]
    print(f"{name}: exit {status}, {time.monotonic() - start:.1f} s, peak {int(peak_kib) / 2**20:.2f} GiB")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        path = write_inputs(folder := Path(scratch))
        measure("Imports", folder, sys.executable, "-c", IMPORTS)
        command = (Path(sys.executable).with_name("trtcmp"), "build", path, "--pipeline-config", folder)
        measure(f"Refusing {path.stat().st_size / 1e9:.1f} GB", folder, *command, "--out", folder / "out")


if __name__ == "__main__":
    main()
