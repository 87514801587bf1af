"""Follows the advice of `compare --layers`, and holds it against random layers of the same share.

    python benchmarks/blame.py toy OUT
    python benchmarks/blame.py cifar OUT

It builds `stock` FP8, diagnoses it, and runs the printed command. Every row is a real build, which ONNX
Runtime runs on seeds, and for the toy on prompts, that neither calibration nor the diagnosis saw.
"""

import argparse
import random
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy import stats

import trtcmp
from miniatures import scenes, toy
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.kernels import macs_shares

MODELS = {
    "toy": (toy.FOLDER, toy.SAMPLING),
    "cifar": ("google/ddpm-cifar10-32", {"scheduler": "ddim", "num_inference_steps": 20}),
}
DIAGNOSED_SAMPLES, UNSEEN_SEED = 8, 500_000


def prompts(name, path, chosen_scenes):
    """Write the toy's captions to a file and return it. CIFAR takes no prompts."""
    if name == "toy":
        path.write_text("".join(f"{scene.caption}\n" for scene in chosen_scenes))
        return path
    return None


def random_layers(shares, share, seed):
    """Take layers in a random order, passing over any that is too large for what is left of `share`."""
    taken = []
    for layer in random.Random(seed).sample(list(shares), len(shares)):
        if shares[layer] <= share + 1e-9:
            taken.append(layer[1])
            share -= shares[layer]
    return taken


def print_gains(report):
    psnrs_db = {
        name: np.array([sample.metrics["psnr_db"] for sample in candidate.samples])
        for name, candidate in report.candidates.items()
    }
    print("| Variant | Quantized share | Mean PSNR, dB | Worst | Gain, with its 95% interval |")
    print("|---|--:|--:|--:|--:|")
    for name, values in psnrs_db.items():
        gains_db, share = values - psnrs_db["fp8"], report.candidates[name].build.quantized_share
        margin_db = stats.t.ppf(0.975, len(values) - 1) * stats.sem(gains_db)
        gain = f"{gains_db.mean():.1f} ± {margin_db:.1f}"
        print(f"| {name} | {share:.1%} | {values.mean():.1f} | {values.min():.1f} | {gain} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--samples", type=int, default=48, help="how many unseen samples judge each row")
    parser.add_argument("--random", type=int, default=3, help="how many random choices to build")
    options = parser.parse_args()
    name, out, bundle = options.model, options.out, options.out / "bundle"
    out.mkdir(parents=True)
    model, sampling = MODELS[name]
    on_cpu = {"runtime": "onnxruntime", "gate": "none"}

    calibration = prompts(name, out / "calibration.txt", scenes.TRAINING_SCENES[:32])
    trtcmp.build(model, bundle, precision="fp8", recipe="stock", calibration_prompts=calibration, **sampling)
    seen, started = prompts(name, out / "seen.txt", scenes.TRAINING_SCENES[32:40]), time.process_time()
    report = trtcmp.compare(
        bundle, out / "diagnosis", prompts=seen, samples=DIAGNOSED_SAMPLES, layers=True, **on_cpu
    )
    summary = report.candidates["fp8"].layer_summary
    print(f"`compare --layers` took {time.process_time() - started:.0f} s of CPU, without its worker")
    if not summary.commands:
        sys.exit("No layer stands out.")
    print(f"Expected gain: {summary.expected_gain_db:.1f} dB, from {summary.commands[0]}", flush=True)
    subprocess.run([sys.executable, "-m", *shlex.split(summary.commands[0])], check=True)

    manifest = open_bundle(bundle).manifest
    shares, left = (macs_shares(manifest, manifest.variants[variant]) for variant in ("fp8", "fp8-mixed"))
    for seed in range(options.random):
        layers = random_layers(shares, sum(shares.values()) - sum(left.values()), seed)
        trtcmp.build(model, bundle, parent="fp8", name=f"random-{seed}", ignored_layers=layers)

    unseen = prompts(name, out / "unseen.txt", scenes.UNSEEN_SCENES[: options.samples])
    report = trtcmp.compare(
        bundle, out / "run", prompts=unseen, samples=options.samples, seed=UNSEEN_SEED, **on_cpu
    )
    print_gains(report)


if __name__ == "__main__":
    main()
