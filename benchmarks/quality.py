"""Recipes side by side on google/ddpm-cifar10-32, from the exported ONNX, on the same seeds.

    python benchmarks/quality.py FOLDER [--recipes default,mse,smoothquant] [--ablation] [--steps 20]

Every variant is calibrated at 20 DDIM steps, whatever --steps it is then run at. FOLDER keeps the
bundle and the runs, so that a second call only does what is new.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

import trtcmp

CORRECTIONS = ("bias", "rounding", "ranges", "output")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", default="default,mse,smoothquant", help="to set beside stock")
    parser.add_argument("--precisions", default="int8,fp8")
    parser.add_argument("--ablation", action="store_true", help="also each correction alone")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seed", type=int, default=5000)
    asked = parser.parse_args()

    recipes = {name: name for name in ("stock", *asked.recipes.split(","))}
    recipes |= {f"only-{name}": {"corrections": [name]} for name in CORRECTIONS if asked.ablation}
    variants = {
        f"{precision}-{name}": (precision, recipe)
        for precision in asked.precisions.split(",")
        for name, recipe in recipes.items()
        if (precision, name) != ("fp8", "smoothquant")
    }
    bundle = asked.folder / "bundle"
    for name, (precision, recipe) in variants.items():
        options = {"precision": precision, "recipe": recipe, "scheduler": "ddim", "num_inference_steps": 20}
        trtcmp.build("google/ddpm-cifar10-32", bundle, name=name, **options)
    report = trtcmp.compare(
        bundle,
        asked.folder / f"run-{asked.steps}",
        candidate=list(variants),
        samples=asked.samples,
        seed=asked.seed,
        num_inference_steps=asked.steps,
        runtime="onnxruntime",
        gate="none",
    )
    psnr_db = {
        name: np.array([sample.metrics["psnr_db"] for sample in candidate.samples])
        for name, candidate in report.candidates.items()
    }
    print(f"{'variant':20} {'PSNR dB':>8} {'over stock, 95%':>18} {'worst tenth':>12}")
    for name, (precision, _) in variants.items():
        gain = psnr_db[name] - psnr_db[f"{precision}-stock"]
        margin = stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain)
        worst = np.sort(psnr_db[name])[: max(1, len(gain) // 10)].mean()
        print(f"{name:20} {psnr_db[name].mean():8.2f} {gain.mean():+10.2f} ± {margin:5.2f} {worst:12.2f}")


if __name__ == "__main__":
    main()
