"""How far rounding alone moves the trials that decide on a correction or a speed-up.

    python -m benchmarks.trial_noise [--repeats N] [--models cifar,toy]

Each repeat builds a trained model whose weights were moved by a millionth, as another CPU or GPU would move
its sums. That flips a few roundings to 8 bits, and each flip changes all the later ones. The models count as
large here, so that every speed-up gets a trial.
"""

import argparse
import tempfile
from collections import defaultdict
from math import log10
from pathlib import Path
from statistics import mean, stdev
from unittest import mock

import diffusers
import torch

from harness.building import build
from miniatures import toy
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.quantization import speedups
from trtcmp._util.console import quiet_libraries

JITTER = 1e-6
# CIFAR is calibrated as in the demo, which holds out one trajectory. The toy has the default 32 samples.
MODELS = {
    "cifar": (
        lambda: diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32"),
        {"scheduler": "ddim", "num_inference_steps": 20, "calibration_size": 4},
    ),
    "toy": (toy.toy, toy.SAMPLING | {"calibration_size": 32}),
}


@torch.no_grad()
def jittered(pipeline, seed):
    random = torch.Generator().manual_seed(seed)
    for weight in (getattr(pipeline, "unet", None) or pipeline.transformer).parameters():
        weight *= 1 + JITTER * torch.randn(weight.shape, generator=random)
    return pipeline


def gains_db(model, repeats):
    """By precision and trial: how much each repeat's change lowered the held-out error."""
    make, options = MODELS[model]
    gains = defaultdict(list)
    for seed in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            bundle = open_bundle(build(jittered(make(), seed), Path(folder, "bundle"), **options))
        for precision in ("fp8", "int8"):
            (component,) = bundle.manifest.variants[precision].components.values()
            for name, trial in (component.corrections | component.speedups).items():
                gains[precision, name].append(20 * log10(trial.error_before / trial.error_after))
    return gains


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--models", default=",".join(MODELS))
    options = parser.parse_args()
    quiet_libraries()
    print("| Model | Precision | Trial | Mean gain, dB | SD | Range |\n|---|---|---|--:|--:|--:|")
    with mock.patch.multiple(speedups, _SHORT_TOKENS=15, _LARGE_OUTPUT=1):
        for model in options.models.split(","):
            for (precision, name), gains in gains_db(model, options.repeats).items():
                spread = f"{stdev(gains):.2f}" if len(gains) > 1 else ""
                figures = f"{mean(gains):+.2f} | {spread} | {min(gains):+.2f} to {max(gains):+.2f}"
                print(f"| {model} | {precision} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
