"""Recipes beside `stock`, from the exported ONNX, paired on the same seeds.

    python -m benchmarks.quality FOLDER [--recipes default,mse,smoothquant] [--ablation] [--steps 20]
    python -m benchmarks.quality FOLDER --model toy
    python -m benchmarks.quality FOLDER --model miniatures

The default model is google/ddpm-cifar10-32. It and the toy are calibrated at 20 steps, whatever --steps they
are then run at. The toy is calibrated on captions that it was trained on, and judged on others.
FOLDER keeps the bundles and the runs, so a second call does only what is new. The miniatures have
random weights: they show that a recipe does a family no harm, and nothing more.
"""

import argparse
from pathlib import Path

import numpy as np

import trtcmp
from harness.building import stages_in_process
from miniatures import scenes, toy
from miniatures.families import MINIATURES
from miniatures.video_transformers import stand_in_guardrail
from trtcmp._core.metrics.stats import summarize
from trtcmp._core.quantization.recipes import load_recipe
from trtcmp._util.console import quiet_libraries


def variants_of(options):
    """Each variant's precision and recipe, by name."""
    variants = {}
    for precision in options.precisions.split(","):
        recipes = {name: name for name in ("stock", *options.recipes.split(","))}
        if precision != "int8":
            recipes.pop("smoothquant", None)
        if options.ablation:
            corrections = load_recipe("default").corrections
            recipes |= {f"only-{name}": {"corrections": [name]} for name in corrections}
        variants |= {f"{precision}-{name}": (precision, recipe) for name, recipe in recipes.items()}
    return variants


def measure(label, model, building, running, options):
    bundle, variants = options.folder / label / "bundle", variants_of(options)
    with stages_in_process(real_plans=False):
        for name, (precision, recipe) in variants.items():
            variant = {"precision": precision, "recipe": recipe, "calibration_seed": options.calibration_seed}
            trtcmp.build(model, bundle, name=name, target="sm89", **variant | building)
    report = trtcmp.compare(
        bundle,
        options.folder / label / f"run-{options.steps}",
        candidate=list(variants),
        samples=options.samples,
        seed=options.seed,
        runtime="onnxruntime",
        gate="none",
        **running,
    )
    psnr_db = {
        name: {sample.seed: sample.metrics["psnr_db"] for sample in candidate.samples}
        for name, candidate in report.candidates.items()
    }
    for name, (precision, _) in variants.items():
        by_seed, stock = psnr_db[name], psnr_db[f"{precision}-stock"]
        gain = summarize("gain_db", {seed: by_seed[seed] - stock[seed] for seed in stock})
        ordered = np.sort(list(by_seed.values()))
        worst_db = ordered[: max(1, len(ordered) // 10)].mean()
        lead = "{:+.2f} ({:+.2f} to {:+.2f})".format(gain.mean, *gain.ci95)
        print(f"| {label} | {name} | {ordered.mean():.2f} | {lead} | {worst_db:.2f} |", flush=True)


def captions_file(path, drawn):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{scene.caption}\n" for scene in drawn))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", default="default", help="to set beside stock")
    parser.add_argument("--precisions", default="int8,fp8")
    parser.add_argument("--ablation", action="store_true", help="also each correction alone")
    parser.add_argument("--model", choices=("cifar", "toy", "miniatures"), default="cifar")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seed", type=int, default=5000)
    parser.add_argument("--calibration-seed", type=int)
    options = parser.parse_args()
    quiet_libraries()

    print("| Model | Variant | PSNR dB | Over stock (95%) | Worst tenth |\n|---|---|---|---|---|")
    steps = {"num_inference_steps": options.steps}
    if options.model == "toy":
        seen = captions_file(options.folder / "training.txt", scenes.TRAINING_SCENES[:32])
        unseen = captions_file(options.folder / "unseen.txt", scenes.UNSEEN_SCENES)
        building = toy.SAMPLING | {"calibration_prompts": seen}
        return measure("toy", toy.FOLDER, building, steps | {"prompts": unseen}, options)
    if options.model == "cifar":
        building = {"scheduler": "ddim", "num_inference_steps": 20}
        return measure("cifar", "google/ddpm-cifar10-32", building, steps, options)
    for family, (make, sampling) in MINIATURES.items():
        model = options.folder / family / "model"
        if not model.exists():
            make().save_pretrained(model)
        with stand_in_guardrail():
            measure(family, model, sampling | steps | {"calibration_size": 8}, {}, options)


if __name__ == "__main__":
    main()
