"""Recipes beside `stock`, from the exported ONNX, paired on the same seeds.

    python -m benchmarks.quality FOLDER [--recipes default,mse,smoothquant] [--ablation] [--steps 20]
    python -m benchmarks.quality FOLDER --miniatures

The model is google/ddpm-cifar10-32, calibrated at 20 DDIM steps whatever --steps it is then run at.
FOLDER keeps the bundles and the runs, so a second call does only what is new. The miniatures have
random weights: they show that a recipe does a family no harm, and nothing more.
"""

import argparse
from pathlib import Path

import numpy as np

import trtcmp
from harness.building import stages_in_process
from miniatures.families import MINIATURES
from miniatures.video_transformers import stand_in_guardrail
from trtcmp._core.metrics.stats import summarize
from trtcmp._core.quantization.recipes import load_recipe
from trtcmp._util.console import quiet_libraries


def variants_of(asked):
    """Each variant's precision and recipe, by name."""
    variants = {}
    for precision in asked.precisions.split(","):
        recipes = {name: name for name in ("stock", *asked.recipes.split(","))}
        if precision != "int8":
            recipes.pop("smoothquant", None)
        if asked.ablation:
            corrections = load_recipe("default").corrections
            recipes |= {f"only-{name}": {"corrections": [name]} for name in corrections}
        variants |= {f"{precision}-{name}": (precision, recipe) for name, recipe in recipes.items()}
    return variants


def measure(label, model, building, running, asked):
    bundle, variants = asked.folder / label / "bundle", variants_of(asked)
    with stages_in_process(real_plans=not asked.miniatures):
        for name, (precision, recipe) in variants.items():
            options = {"precision": precision, "recipe": recipe, "calibration_seed": asked.calibration_seed}
            trtcmp.build(model, bundle, name=name, target="sm89", **options | building)
    report = trtcmp.compare(
        bundle,
        asked.folder / label / f"run-{asked.steps}",
        candidate=list(variants),
        samples=asked.samples,
        seed=asked.seed,
        runtime="onnxruntime",
        gate="none",
        **running,
    )
    psnr_db = {
        name: {sample.seed: sample.metrics["psnr_db"] for sample in candidate.samples}
        for name, candidate in report.candidates.items()
    }
    for name, (precision, _) in variants.items():
        own, stock = psnr_db[name], psnr_db[f"{precision}-stock"]
        gain = summarize("gain_db", {seed: own[seed] - stock[seed] for seed in own})
        ordered = np.sort(list(own.values()))
        worst_db = ordered[: max(1, len(ordered) // 10)].mean()
        lead = "{:+.2f} ({:+.2f} to {:+.2f})".format(gain.mean, *gain.ci95)
        print(f"| {label} | {name} | {ordered.mean():.2f} | {lead} | {worst_db:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", default="default", help="to set beside stock")
    parser.add_argument("--precisions", default="int8,fp8")
    parser.add_argument("--ablation", action="store_true", help="also each correction alone")
    parser.add_argument(
        "--miniatures", action="store_true", help="every family, in place of the trained model"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seed", type=int, default=5000)
    parser.add_argument("--calibration-seed", type=int)
    asked = parser.parse_args()
    quiet_libraries()

    print("| Model | Variant | PSNR dB | Over stock (95%) | Worst tenth |\n|---|---|---|---|---|")
    steps = {"num_inference_steps": asked.steps}
    if not asked.miniatures:
        building = {"scheduler": "ddim", "num_inference_steps": 20}
        return measure("cifar", "google/ddpm-cifar10-32", building, steps, asked)
    for family, (make, sampling) in MINIATURES.items():
        model = asked.folder / family / "model"
        if not model.exists():
            make().save_pretrained(model)
        with stand_in_guardrail():
            measure(family, model, sampling | steps | {"calibration_size": 8}, {}, asked)


if __name__ == "__main__":
    main()
