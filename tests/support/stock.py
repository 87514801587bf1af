"""Holding a bundle's reference to what diffusers itself makes, called as its own users call it."""

import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from harness import building
from trtcmp._cli.main import main
from trtcmp._core.compiler.compiler import compile_plan
from trtcmp._core.compiler.targets import choose_toolchain

PROMPT = "a red boat"
STEPS = building.QUICK["num_inference_steps"]
QUICK_FLAGS = ("--num-inference-steps", STEPS, "--calibration-size", 1, "--precision", "none")


def build_reference(model, out, **options):
    return building.build(model, out, **{"precision": "none", "calibration_size": 1} | options)


def real_plan(bundle, component, path):
    toolchain = choose_toolchain("sm89", "tensorrt-rtx", 0, False)
    compile_plan(bundle / component.onnx, path, component.signature, toolchain, None)
    return path


def reference_image(bundle, run, **options):
    """The first sample of the reference, through `compare`."""
    defaults = {"prompt": PROMPT, "candidate": "reference", "gate": "none"}
    trtcmp.compare(bundle, run, **defaults | options)
    return saved_image(run)


def saved_image(run, index=0, side="reference"):
    return np.asarray(Image.open(run / side / f"{index:04}.png"), dtype=float)


def stock_image(pipeline, seed=0, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    arguments = {"prompt": PROMPT, "num_inference_steps": STEPS} | arguments
    arguments = {name: value for name, value in arguments.items() if value is not None}
    result = pipeline(generator=torch.Generator().manual_seed(seed), output_type="np", **arguments)
    return np.rint(result.images[0] * 255)


def same(actual, wanted):
    """As near as FP16 weights allow. Another seed, picture or weight is several levels away."""
    return actual.shape == wanted.shape and np.abs(actual - wanted).mean() < 0.3


def picture(path, seed=0, size=(16, 16)):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))
    image.save(path)
    return image


def command(*words):
    """The exit status of `trtcmp WORDS`."""
    with (
        mock.patch.object(sys, "argv", ["trtcmp", *map(str, words)]),
        building.stages_in_process(real_plans=False),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return stopped.value.code


def run_and_list_imports(*words):
    """Run a command in a process of its own. Return its exit status, and the modules that it imported."""
    line = [sys.executable, "-X", "importtime", "-m", "trtcmp", *map(str, words)]
    done = subprocess.run(line, capture_output=True, encoding="utf-8")
    return done.returncode, set(re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.MULTILINE))
