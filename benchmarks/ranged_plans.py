"""The kernels of plans with shape ranges, beside those of the static plan at the same nominal size.

    python -m benchmarks.ranged_plans FOLDER [--models sdxl-like,flux-like,wan-like]

`wan-like` is one block of Wan 2.1 at 480p and 81 frames, which is 32,760 tokens, and takes about 15 minutes.
FOLDER keeps the bundles, so a second call does only what is new. It needs no GPU: nothing is timed.
"""

import argparse
import json
from pathlib import Path

from benchmarks.kernel_counts import BUILD, SAVE, python
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.estimate import estimate, find_card
from trtcmp._leaves.inspection.inspection import inspect_component
from trtcmp._leaves.report.wording import attention_runs

# One sample leaves nothing to hold out, so no correction or trial is run.
QUICK = {
    "real_plans": True,
    "target": "sm89",
    "precision": "fp8",
    "num_inference_steps": 1,
    "calibration_size": 1,
}
IMAGE = {"height": 512, "width": 512}
IMAGE_RANGES = {
    "batch": {"batch_range": "1:4"},
    "size": {"height_range": "384:640", "width_range": "384:640"},
}
VIDEO = {"height": 480, "width": 832, "num_frames": 81, "guidance_scale": 1.0}
VIDEO |= {"calibration_height": 64, "calibration_width": 64}
MODELS = {
    "sdxl-like": ("sdxl_like", IMAGE, IMAGE_RANGES),
    "flux-like": ("flux_like", IMAGE, IMAGE_RANGES),
    "wan-like": ("wan_like", VIDEO, {"frames": {"frames_range": "17:81"}}),
}


def rows(name, folder):
    make, size, ranges = MODELS[name]
    if not (folder / "model/model_index.json").exists():
        python(SAVE, f"miniatures.real_widths:{make}", folder / "model")
    static_ms = {}
    for label, options in ({"none": {}} | ranges).items():
        python(BUILD, folder / "model", folder / label, json.dumps(QUICK | size | options))
        bundle = open_bundle(folder / label)
        for variant in bundle.manifest.variants:
            kernels = inspect_component(bundle, variant, *bundle.manifest.recorded, on_gpu=False).kernels
            call_ms = estimate(bundle, variant, find_card("L40S")).call_ms
            cells = [name, label, variant, kernels.count, f"{kernels.activation_bytes / 1e6:,.0f}"]
            cells += [f"{call_ms / static_ms.setdefault(variant, call_ms):.2f}", len(kernels.fallbacks)]
            yield [*cells, attention_runs(kernels)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--models", default=",".join(MODELS))
    asked = parser.parse_args()
    print("| Model | Range | Variant | Kernels | MB | Estimated time, over static | Fallbacks | Attention |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    for name in asked.models.split(","):
        for row in rows(name, asked.folder / name):
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
