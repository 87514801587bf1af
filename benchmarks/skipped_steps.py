"""Skipped steps beside the simpler ways to make as few calls, from the exported ONNX.

    python -m benchmarks.skipped_steps FOLDER [--points 20:6,20:8,20:10,20:14,50:17] [--samples 32]
    python -m benchmarks.skipped_steps FOLDER --varied

The model is google/ddpm-cifar10-32 in FP8. Each PSNR is against the unquantized run with all DDIM steps, on
seeds that no fit saw. --varied runs one schedule at a size and a guidance scale that it was not fitted to.
"""

import argparse
import resource
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import trtcmp
from harness.building import stages_in_process
from miniatures import unets
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.schedule import ScheduledStep, Term
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.inputs.media import to_uint8
from trtcmp._core.metrics.pixels import measure
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.runner import open_runner
from trtcmp._util.console import quiet_libraries

CIFAR = "google/ddpm-cifar10-32"
FIRST_SEED = 5000


def spec_of(bundle, variant, **sampling):
    bundle = open_bundle(bundle)
    return RunConfig(bundle, variant, bundle.sampling.updated(sampling), "onnxruntime")


def pictures(spec, count):
    prompt = "a cat" if spec.bundle.manifest.prompted else None
    samples = [Sample(index, FIRST_SEED + index, prompt) for index in range(count)]
    with open_runner(spec, host_pipeline(spec)) as runner:
        return [to_uint8(one.frames)[None] for batch in batches(samples, 1) for one in runner.generate(batch)]


def psnr_db(wanted, spec):
    pairs = zip(wanted, pictures(spec, len(wanted)), strict=True)
    return mean(measure(*pair)[0]["psnr_db"] for pair in pairs)


def unfitted(spec, *, extrapolate):
    """Evenly spaced calls. A skipped step takes the last output, or the line through the last two."""
    total, count = len(spec.schedule.steps), len(spec.schedule.computed)
    computed, steps = [round(at * total / count) for at in range(count)], []
    for at in range(total):
        known = [earlier for earlier in computed if earlier <= at][-2:]
        weights = {known[-1]: 1.0}
        for before, last in pairwise(known) if extrapolate else ():
            weights = {last: (at - before) / (last - before), before: (last - at) / (last - before)}
        terms = [Term(kind="output", step=step, weight=weight) for step, weight in weights.items()]
        steps.append(ScheduledStep(computed=at in computed, terms=terms))
    return replace(spec, skips=spec.schedule.with_(steps=tuple(steps)))


def fit(bundle, steps, calls, name=None, **options):
    """The variant's name, and the seconds that `tune` took."""
    name, start = name or f"fp8-{calls}of{steps}", time.perf_counter()
    out = bundle.parent / "tunings" / name
    trtcmp.tune(bundle, "fp8", computed_steps=calls, num_inference_steps=steps, name=name, out=out, **options)
    return name, time.perf_counter() - start


def curve(bundle, points, count, fit_samples):
    print("| Calls | Fitted | Reuse | Linear | Plain DDIM | Plain DPM++ | `tune`, s | Peak GiB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    wanted = {}
    for steps, calls in points:
        name, seconds = fit(bundle, steps, calls, fit_samples=fit_samples)
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        if steps not in wanted:
            wanted[steps] = pictures(spec_of(bundle, "reference", num_inference_steps=steps), count)
        fewer_steps = spec_of(bundle, name, num_inference_steps=steps)
        specs = [
            fewer_steps,
            unfitted(fewer_steps, extrapolate=False),
            unfitted(fewer_steps, extrapolate=True),
        ]
        specs += [spec_of(bundle, "fp8", num_inference_steps=calls, scheduler=s) for s in ("ddim", "dpm++")]
        cells = [f"{psnr_db(wanted[steps], spec):.2f}" for spec in specs]
        print(f"| {calls} of {steps} | {' | '.join(cells)} | {seconds:.0f} | {peak_gib:.2f} |", flush=True)


def wall_time(bundle, name):
    """The two take turns."""
    loaded, ratios = [trtcmp.load(bundle, variant, runtime="onnxruntime") for variant in ("fp8", name)], []
    for _ in range(8):
        marks = [time.perf_counter()]
        for pipeline in loaded:
            pipeline.set_progress_bar_config(disable=True)
            pipeline()
            marks.append(time.perf_counter())
        ratios.append((marks[1] - marks[0]) / (marks[2] - marks[1]))
    print(f"\n{name} is {median(ratios[1:]):.2f}x as fast as fp8 on ONNX Runtime, after a run to warm up.")


def varied(folder, count):
    """The miniature has random weights, since the trained model takes no prompt and no guidance."""
    unets.sd21().save_pretrained(folder / "miniature")
    sizes = {"height": 32, "width": 32, "height_range": "32:48", "width_range": "32:48"}
    cases = {
        "cifar": (CIFAR, sizes, {"height": 48, "width": 48}),
        "miniature": (folder / "miniature", {}, {"guidance_scale": 3.0}),
    }
    print("| Model | Run at | Fitted there | Fitted at the bundle's own |\n|---|---|--:|--:|")
    for label, (model, options, other) in cases.items():
        bundle = build(model, folder / f"varied-{label}", recipe="stock", calibration_size=4, **options)
        wanted, few = pictures(spec_of(bundle, "reference", **other), count), {"confirm_samples": 2}
        names = fit(bundle, 20, 10, "there", **other, **few)[0], fit(bundle, 20, 10, **few)[0]
        cells = [f"{psnr_db(wanted, spec_of(bundle, name, **other)):.2f}" for name in names]
        print(f"| {label} | {other} | {' | '.join(cells)} |", flush=True)


def build(model, out, **options):
    with stages_in_process(real_plans=False):
        sampling = {"scheduler": "ddim", "num_inference_steps": 20}
        return trtcmp.build(model, out, precision="fp8", target="sm89", **sampling, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--points", default="20:10,20:6,20:8,20:14,50:17", help="steps:calls")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--fit-samples", type=int, default=8, help="to see that memory stays the same")
    parser.add_argument("--varied", action="store_true")
    asked = parser.parse_args()
    quiet_libraries()
    if asked.varied:
        return varied(asked.folder, asked.samples)
    bundle = build(CIFAR, asked.folder / "bundle")
    points = [tuple(map(int, point.split(":"))) for point in asked.points.split(",")]
    curve(bundle, points, asked.samples, asked.fit_samples)
    if (20, 10) in points:
        wall_time(bundle, "fp8-10of20")


if __name__ == "__main__":
    main()
