"""The default recipe's time and GPU memory beside stock's, on a full-size SDXL with random weights.

    python -m benchmarks.recipe_cost FOLDER

It needs a GPU and 15 GiB of disk, and no TensorRT: it stops before compiling, which both recipes pay alike.
Memory is the most that PyTorch had allocated in a stage, less the pipeline's weights.
"""

import argparse
import os
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import trtcmp
from benchmarks.full_size_sdxl import make_pipeline
from trtcmp._build import build
from trtcmp._core.quantization import corrections
from trtcmp._util import hardware
from trtcmp._util.worker import Worker

GIB = 2**30
RECIPES = ("stock", "default")
WITHIN = "Statistics and rounding, within the next stage"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="an empty one")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--calibration-size", type=int, default=8)
    parser.add_argument("--num-inference-steps", type=int, default=20)
    options = vars(parser.parse_args())
    folder = options.pop("folder")
    if (gpu := hardware.find_gpu()) is None:
        parser.error("no NVIDIA GPU was found")
    if folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty, and what it holds would be reused")
    os.environ["TRTCMP_CACHE"] = str(folder / "cache")
    with torch.device("cuda"):
        pipeline = make_pipeline()
    weights_bytes, stages = torch.cuda.memory_allocated(), {}
    perform, prepare = Worker._run_here, corrections._fit_rounding_and_bias

    @contextmanager
    def row(label):
        torch.cuda.reset_peak_memory_stats()
        start = time.monotonic()
        yield
        stages[label] = time.monotonic() - start
        over = (torch.cuda.max_memory_allocated() - weights_bytes) / GIB
        print(f"| {label} | {stages[label]:.1f} | {over:.2f} |", flush=True)

    def measured(worker, title, task):
        with row(title):
            return perform(worker, title, task)

    print(f"{gpu.name}, {options}, {weights_bytes / GIB:.2f} GiB of weights\n")
    print("| Stage | Wall, s | GPU memory over the weights, GiB |\n|---|--:|--:|")
    with (
        mock.patch.multiple(Worker, _run_in_child=measured, _run_here=measured),
        mock.patch.object(corrections, "_fit_rounding_and_bias", row(WITHIN)(prepare)),
        mock.patch.object(hardware, "installed_compilers", lambda: {hardware.CLASSIC: "11"}),
        mock.patch.object(build, "with_plans", lambda update, variants, *_: variants),
    ):
        for recipe in RECIPES:  # the second reuses the calibration and the reference
            trtcmp.build(pipeline, folder / "bundle", recipe=recipe, name=recipe, **options)
    del stages[WITHIN]
    stock, default = (
        sum(seconds for title, seconds in stages.items() if f"{other}/" not in title)
        for other in RECIPES[::-1]
    )
    print(f"\nBefore compiling: stock {stock:.0f} s, default {default:.0f} s, {default / stock:.2f}x")


if __name__ == "__main__":
    main()
