"""An adapter that is swapped in, beside one that is fused at build. It needs no GPU.

    python -m benchmarks.swap_lora FOLDER quality [--samples 24]
    python -m benchmarks.swap_lora FOLDER kernels [--models flux-like,sdxl-like] [--batch-range 1:4]

`quality` takes google/ddpm-cifar10-32 in FP8, and also times a swap and a rebuild. `kernels` counts them at
real widths. `--models sdxl` is the full-size UNet at 1024 px, which takes 50 GiB of disk and 16 of memory.
FOLDER keeps the bundles and the runs: give an empty one for a rebuild's true time.
"""

import argparse
import json
import os
import time
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import trtcmp
from benchmarks.kernel_counts import BUILD, MODELS, SAVE, python
from harness.building import build
from miniatures.adapters import random_lora, swappable
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.inspection.inspection import inspect_component
from trtcmp._leaves.report.wording import size
from trtcmp._util.console import quiet_libraries

MODEL = "google/ddpm-cifar10-32"
CIFAR = {"scheduler": "ddim", "num_inference_steps": 20, "calibration_size": 8, "precision": "fp8"}
RECIPES = ("stock", "default")
# The layers that each changes, and by what share of their weights' norms.
ADAPTERS = {
    "linear": (lambda module: isinstance(module, torch.nn.Linear), 0.6),
    "all": (swappable, 0.15),
}


def cpu_s(work, *args, **kwargs):
    start = time.process_time()
    work(*args, **kwargs)
    return time.process_time() - start


def psnr_db(bundle, run, samples, **options):
    report = trtcmp.compare(
        bundle, run, samples=samples, seed=5000, runtime="onnxruntime", gate="none", **options
    )
    return {
        name: {s.seed: s.metrics["psnr_db"] for s in candidate.samples}
        for name, candidate in report.candidates.items()
    }


def quality(folder, samples):
    stock, swapping = diffusers.DDPMPipeline.from_pretrained(MODEL), folder / "swapping"
    for recipe in RECIPES:
        build(MODEL, swapping, swap_lora=True, recipe=recipe, name=recipe, **CIFAR)
    psnr_db(swapping, folder / "base", 4, candidate="stock")
    print("| Adapter | Recipe | Swapped, dB | Fused, dB | Gap (95%) |")
    for name, (chosen, share) in ADAPTERS.items():
        lora = random_lora(stock, ["unet"], folder / f"{name}.safetensors", rank=8, size=share, chosen=chosen)
        options = CIFAR | {"lora": lora, "target": "sm89"}
        rebuild_s = cpu_s(
            build, MODEL, folder / name, recipe="stock", name="stock", real_plans=True, **options
        )
        build(MODEL, folder / name, name="default", **options)
        fused = psnr_db(folder / name, folder / f"{name}-fused", samples)
        swapped = psnr_db(swapping, folder / f"{name}-swapped", samples, lora=lora)
        for recipe in RECIPES:
            ours, theirs = (np.mean(list(psnrs[recipe].values())) for psnrs in (swapped, fused))
            gap = summarize(
                "gain_db", {seed: db - fused[recipe][seed] for seed, db in swapped[recipe].items()}
            )
            lead = "{:+.2f} ({:+.2f} to {:+.2f})".format(gap.mean, *gap.ci95)
            print(f"| {name} | {recipe} | {ours:.2f} | {theirs:.2f} | {lead} |", flush=True)
        swap_s = cpu_s(trtcmp.load(swapping, "stock").load_lora_weights, lora)
        print(f"CPU time to read and swap it: {swap_s:.2f} s. To rebuild with `stock`: {rebuild_s:.0f} s.")
        base, adapted = (
            np.stack([Image.open(folder / run / f"reference/{i:04}.png") for i in range(4)])
            for run in ("base", f"{name}-swapped")
        )
        print(f"{name} moves the reference to {peak_signal_noise_ratio(base, adapted):.1f} dB of itself.")


def kernels(folder, names, batch_range):
    print(
        "| Model | Variant | Kernels; bytes | With --swap-lora | In 8 bits | With --swap-lora | Fallbacks |"
    )
    options = {"real_plans": True, "target": "sm89", "num_inference_steps": 1, "calibration_size": 1}
    options |= {"calibration_height": 128, "calibration_width": 128, "batch_range": batch_range}
    for name in names:
        (make, side), both = MODELS[name], []
        if not (model := folder / name).exists():
            python(SAVE, make, model)
        for swap in (False, True):
            build_options = options | {"height": side, "width": side, "swap_lora": swap}
            python(BUILD, model, folder / f"{name}-{swap}", json.dumps(build_options))
            both.append(open_bundle(folder / f"{name}-{swap}"))
        for variant in both[0].manifest.variants:
            plain, swapping = (
                inspect_component(built, variant, *built.manifest.recorded, on_gpu=False).kernels
                for built in both
            )
            shares = f"{plain.quantized_share:.1%} | {swapping.quantized_share:.1%}"
            counts = " | ".join(
                f"{kernels.count}; {size(kernels.activation_bytes)}" for kernels in (plain, swapping)
            )
            print(
                f"| {name} | {variant} | {counts} | {shares} | {len(swapping.fallbacks)} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("what", choices=["quality", "kernels"])
    parser.add_argument("--samples", type=int, default=24)
    parser.add_argument("--models", default="flux-like,sdxl-like")
    parser.add_argument("--batch-range")
    asked = parser.parse_args()
    quiet_libraries()
    asked.folder.mkdir(exist_ok=True)
    os.environ["TRTCMP_CACHE"] = str(asked.folder / "cache")
    if asked.what == "quality":
        quality(asked.folder, asked.samples)
    else:
        kernels(asked.folder, asked.models.split(","), asked.batch_range)


if __name__ == "__main__":
    main()
