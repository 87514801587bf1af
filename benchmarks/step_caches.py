"""Skipped steps beside diffusers' own caches, on the toy, at equal work.

    python -m benchmarks.step_caches FOLDER [--calls 5,6,7,8,10,12] [--samples 48]

Nothing is quantized. Each method is scored against its own full run of 20 steps: the caches in PyTorch, and
the schedule on ONNX Runtime. Work is the multiply-adds of the transformer's Linear layers, in whole calls.

Each cache is tuned over a grid of its settings, on as many samples as the skip schedule is fitted on. It gets
the best setting that does at most half a call more work than the schedule. All are then scored on the same
prompts and seeds, which no tuning saw.
"""

import argparse
import contextlib
import copy
import io
from itertools import product
from pathlib import Path
from statistics import mean
from unittest import mock

import numpy as np
import torch
from diffusers.hooks import (
    FirstBlockCacheConfig,
    HookRegistry,
    MagCacheConfig,
    TaylorSeerCacheConfig,
    apply_first_block_cache,
    apply_mag_cache,
    apply_taylorseer_cache,
)
from diffusers.hooks.hooks import CacheContext, _set_cache_context

import trtcmp
from harness.building import stages_in_process
from miniatures import scenes, toy
from trtcmp._core.metrics.pixels import measure
from trtcmp._core.metrics.stats import summarize
from trtcmp._util.console import quiet_libraries

STEPS, TUNING_SAMPLES, SLACK_CALLS, FIRST_SEED = 20, 8, 0.5, 5000
CAPTIONS = [scene.caption for scene in scenes.UNSEEN_SCENES]
TUNING_CAPTIONS, TEST_CAPTIONS = CAPTIONS[:24], CAPTIONS[24:]


class Cached:
    """Runs the toy in PyTorch, with or without a cache, and counts the transformer's work."""

    def __init__(self):
        self.pipeline = toy.toy()
        self.transformer = self.pipeline.transformer

    def run(self, captions, first_seed, apply=None, batch_size=1):
        """Return the pictures, and the mean multiply-adds for one."""
        transformer, macs, pictures = copy.deepcopy(self.transformer), [0], []
        weights, linear = {id(weight) for weight in transformer.parameters()}, torch.nn.functional.linear

        def counted(inputs, weight, bias=None):
            macs[0] += inputs.numel() * len(weight) * (id(weight) in weights)
            return linear(inputs, weight, bias)

        last = transformer.transformer_blocks[-1]
        forward = last.forward  # which returns None for the text, and the caches take only tensors
        last.forward = lambda hidden_states, encoder_hidden_states, **others: (
            encoder_hidden_states,
            forward(hidden_states, encoder_hidden_states, **others)[1],
        )
        if apply:
            apply(transformer)
        self.pipeline.transformer, registry = (
            transformer,
            HookRegistry.check_if_exists_or_initialize(transformer),
        )
        for start in range(0, len(captions), batch_size):
            batch = captions[start : start + batch_size]
            generators = [torch.Generator().manual_seed(first_seed + start + n) for n in range(len(batch))]
            registry.reset_stateful_hooks()
            _set_cache_context(transformer, CacheContext(name="inference"))  # SD3's pipeline sets none
            with mock.patch.object(torch.nn.functional, "linear", counted):
                pictures += list(toy.generate(self.pipeline, batch, generator=generators))
        return pictures, macs[0] / len(captions)

    def magnitude_ratios(self, captions):
        """Calibrate MagCache as its documentation says. It prints the ratios."""
        config = MagCacheConfig(calibrate=True, num_inference_steps=STEPS)
        with contextlib.redirect_stdout(printed := io.StringIO()):
            self.run(captions, 0, lambda module: apply_mag_cache(module, config), len(captions))
        return np.fromstring(printed.getvalue().rpartition("[")[2].partition("]")[0], sep=",").tolist()


def settings(ratios):
    """Return each cache's function, its grid of configs, and whether a batch's samples decide apart."""
    taylor = [
        TaylorSeerCacheConfig(interval, warmup, cooldown, order, torch.float32, use_lite_mode=True)
        for interval, warmup, cooldown, order in product(
            (2, 3, 4, 5, 7), (1, 2, 3, 4), (None, STEPS - 1), (1, 2)
        )
    ]
    # Without its lite mode it predicts only the attentions, and still runs the rest of each block.
    taylor += [TaylorSeerCacheConfig(interval, 2, None, 1, torch.float32) for interval in (3, 5, 9)]
    magnitude = [
        MagCacheConfig(threshold, most, retention, STEPS, ratios)
        for threshold, most, retention in product(
            (0.03, 0.06, 0.12, 0.25, 0.5, 2), (1, 2, 3, 5), (0.05, 0.1, 0.2)
        )
    ]
    first_block = [FirstBlockCacheConfig(threshold) for threshold in np.geomspace(0.04, 1.5, 16)]
    return {
        "TaylorSeer": (apply_taylorseer_cache, taylor, False),
        "MagCache": (apply_mag_cache, magnitude, False),
        "First block": (apply_first_block_cache, first_block, True),
    }


def psnrs_db(expected, actual):
    return [measure(a[None], b[None])[0]["psnr_db"] for a, b in zip(expected, actual, strict=True)]


def tuned_caches(budgets, count):
    """Return, for each cache and budget, its calls and each test sample's PSNR."""
    cached, tuning, test = Cached(), TUNING_CAPTIONS[:TUNING_SAMPLES], TEST_CAPTIONS[:count]
    expected, full_macs = cached.run(tuning, 0, batch_size=len(tuning))
    test_expected, _ = cached.run(test, FIRST_SEED, batch_size=len(test))
    results = {}
    for name, (apply, grid, is_adaptive) in settings(cached.magnitude_ratios(tuning)).items():

        def score(config, captions, seed, reference, apply=apply, is_adaptive=is_adaptive):
            batch_size = 1 if is_adaptive else len(captions)
            pictures, macs = cached.run(captions, seed, lambda module: apply(module, config), batch_size)
            return STEPS * macs / full_macs, psnrs_db(reference, pictures)

        tried = [(config, *score(config, tuning, 0, expected)) for config in grid]
        for budget in budgets:
            allowed = [
                (mean(psnrs), place)
                for place, (_, calls, psnrs) in enumerate(tried)
                if calls <= budget + SLACK_CALLS
            ]
            if allowed:
                results[name, budget] = score(tried[max(allowed)[1]][0], test, FIRST_SEED, test_expected)
    return results


def skip_schedules(folder, budgets, count):
    """Return, for each number of computed steps, each test sample's PSNR."""
    folder.mkdir(parents=True, exist_ok=True)
    (prompts := folder / "tuning.txt").write_text("\n".join(TUNING_CAPTIONS))
    with stages_in_process(real_plans=False):
        bundle = trtcmp.build(
            toy.FOLDER, folder / "bundle", precision="none", target="sm89", calibration_size=2, **toy.SAMPLING
        )
    options = {
        "prompts": prompts,
        "fit_samples": TUNING_SAMPLES,
        "confirm_samples": 2,
        "out": folder / "tuning",
    }
    names = {
        calls: trtcmp.tune(bundle, "reference", computed_steps=calls, **options).variant for calls in budgets
    }
    report = trtcmp.compare(
        bundle,
        folder / "run",
        candidate=[*names.values()],
        prompt=TEST_CAPTIONS[:count],
        seed=FIRST_SEED,
        gate="none",
    )
    return {
        calls: [sample.metrics["psnr_db"] for sample in report.candidates[name].samples]
        for calls, name in names.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", default="5,6,7,8,10,12")
    parser.add_argument("--samples", type=int, default=48)
    arguments = parser.parse_args()
    quiet_libraries()
    budgets, names = (
        [int(calls) for calls in arguments.calls.split(",")],
        ("TaylorSeer", "MagCache", "First block"),
    )
    with torch.no_grad():
        theirs = tuned_caches(budgets, arguments.samples)
    ours = skip_schedules(arguments.folder, budgets, arguments.samples)
    print(f"| Calls of {STEPS} | Skip schedule | {' | '.join(names)} | Least lead (95%) |")
    print("|---|--:|--:|--:|--:|--:|")
    for budget in budgets:
        rivals = [theirs.get((name, budget)) for name in names]
        cells = [f"{mean(rival[1]):.2f} ({rival[0]:.1f})" if rival else "cannot" for rival in rivals]
        leads = (dict(enumerate(np.subtract(ours[budget], rival[1]).tolist())) for rival in rivals if rival)
        lead = min((summarize("gain_db", by_sample) for by_sample in leads), key=lambda lead: lead.mean)
        least = "{:+.2f} ({:+.2f} to {:+.2f})".format(lead.mean, *lead.ci95)
        print(f"| {budget} | {mean(ours[budget]):.2f} | {' | '.join(cells)} | {least} |")


if __name__ == "__main__":
    main()
