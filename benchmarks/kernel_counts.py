"""The kernels that TensorRT-RTX chooses for trtcmp's graphs, beside those of ModelOpt's own export.

    python -m benchmarks.kernel_counts FOLDER [--models flux-like,sdxl-like] [--targets sm89,sm120]
    python -m benchmarks.kernel_counts FOLDER --models sdxl --targets sm89

`sdxl` is the full-size UNet at 1024 px, which takes 60 GiB of disk and 16 GiB of memory. It is built with no
corrections and no trials, and its estimates are set beside the published times. FOLDER keeps the bundles and
the listings, so a second call does only what is new. It needs no GPU: nothing is timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from math import sqrt
from pathlib import Path

from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.estimate import BEST, WORST, find_card, module_times_ms
from trtcmp._core.compiler.kernels import Listing, summarize
from trtcmp._core.compiler.plans import compile_in_worker
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._leaves.report.wording import attention_runs, number

CHECKOUT = Path(__file__).parents[1]
PRECISIONS = ("fp8", "int8")
MODELS = {
    "flux-like": ("miniatures.real_widths:flux_like", 512),
    "sdxl-like": ("miniatures.real_widths:sdxl_like", 512),
    "sdxl": ("benchmarks.full_size_sdxl:make_pipeline", 1024),
}
OTHER_RECIPES = {"flux-like": ("max", "dynamic")}  # one graph, with static scales and with one for each token
# SDXL at 1024 px with guidance, on TensorRT 9. The UNet's call, from Stability AI's model card:
PUBLISHED_MS = {"A100": 84, "H100": 44}
# A whole image's time over its 30 steps, and its speed-up over FP16, from ModelOpt's examples/benchmark.md:
PUBLISHED_STEPS = {
    "RTX 6000 Ada": {"int8": (83, 1.43), "fp8": (81, 1.45)},
    "RTX 4090": {"int8": (69, 1.20), "fp8": (72, 1.14)},
    "L40S": {"int8": (78, 1.25), "fp8": (72, 1.35)},
}

# Each runs in a process of its own, which gives its memory back. Plans are compiled later, for each target.
SAVE = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])().save_pretrained(sys.argv[2])"
EXPORT = "import sys; from benchmarks.modelopt_export import export; export(*sys.argv[1:])"
BUILD = """
import json, sys
from harness.building import build
build(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
"""


def python(code, *arguments):
    subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], cwd=CHECKOUT, check=True, stdout=sys.stderr
    )


def bundle_of(name, folder):
    make, size = MODELS[name]
    model, out = folder / name / "model", folder / name / "bundle"
    if not (model / "model_index.json").exists():
        python(SAVE, make, model)
    options = {"height": size, "width": size, "calibration_height": 128, "calibration_width": 128}
    options |= {"num_inference_steps": 2, "target": "sm89"}
    if name == "sdxl":
        options |= {"num_inference_steps": 1, "calibration_size": 1}  # which leaves no call to hold out
    python(BUILD, model, out, json.dumps(options))
    for precision, recipe in product(PRECISIONS, ("stock", *OTHER_RECIPES.get(name, ()))):
        named = {"precision": precision, "recipe": recipe, "name": f"{precision}-{recipe}"}
        python(BUILD, model, out, json.dumps(options | named))
    return open_bundle(out)


def listed(onnx, component, target, folder):
    stored = folder / f"{onnx.parent.name}-{component.key}-{target}.json"
    if not stored.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            arguments = (
                onnx,
                Path(scratch) / "plan",
                component.signature,
                choose_toolchain(target, "tensorrt_rtx"),
                None,
            )
            stored.write_text(compile_in_worker(f"Compiling {onnx}", *arguments).model_dump_json())
    return Listing.model_validate_json(stored.read_text())


def graphs(name, folder):
    """The recorded layers, and each row's precision, source, graph and component."""
    bundle = bundle_of(name, folder)
    ((part, recorded),) = bundle.manifest.recorded.items()

    def row(precision, source, variant):
        component = bundle.manifest.variants[variant].components[part]
        return precision, source, bundle.root / component.onnx, component

    def modelopt_row(precision, variant):
        onnx = folder / name / f"modelopt-{variant}" / f"{part}.onnx"
        if not onnx.exists():
            onnx.parent.mkdir(exist_ok=True)
            python(EXPORT, folder / name / "model", bundle.root, variant, onnx)
        return precision, "ModelOpt", onnx, bundle.manifest.variants[variant].components[part]

    rows = [modelopt_row("16 bits", "reference"), row("16 bits", "reference", "reference")]
    for precision in PRECISIONS:
        stock = f"{precision}-stock"
        rows += [
            modelopt_row(precision, stock),
            row(precision, "stock", stock),
            row(precision, "default", precision),
        ]
        rows += [row(precision, recipe, f"{precision}-{recipe}") for recipe in OTHER_RECIPES.get(name, ())]
    return recorded.layers, rows


def against_published(layers, listings):
    def estimated(card, label):
        low, high = (
            sum(module_times_ms(listings[label], layers, find_card(card), c).values()) for c in (BEST, WORST)
        )
        return sqrt(low * high), f"{sqrt(low * high):.0f} ({low:.0f} to {high:.0f})"

    print("\n| Card | Graph | Published, ms | Estimated, ms | Ratio | Published speed-up | Estimated |")
    print("|---|---|--:|---|--:|--:|--:|")
    for card, published_ms in PUBLISHED_MS.items():
        call_ms, shown = estimated(card, ("16 bits", "reference"))
        print(f"| {card} | FP16 | {published_ms} | {shown} | {call_ms / published_ms:.2f} | | |")
    for card, by_precision in PUBLISHED_STEPS.items():
        for precision, (step_ms, speedup) in by_precision.items():
            call_ms, shown = estimated(card, (precision, "stock"))
            ours = estimated(card, ("16 bits", "reference"))[0] / call_ms
            print(
                f"| {card} | {precision.upper()} | at most {step_ms} | {shown} | "
                f"{call_ms / step_ms:.2f} | {speedup:.2f} | {ours:.2f} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--models", default="flux-like,sdxl-like")
    parser.add_argument("--targets", default="sm89,sm120")
    asked = parser.parse_args()
    for name in asked.models.split(","):
        layers, rows = graphs(name, asked.folder)
        for target in asked.targets.split(","):
            print(
                f"\n| {name}, {target} | Graph | Kernels | MB | Over ModelOpt "
                "| In 8 bits | Fallbacks | Attention |"
            )
            print("|---|---|--:|--:|--:|--:|--:|---|")
            listings = {}
            for precision, source, onnx, component in rows:
                listings[precision, source] = listed(onnx, component, target, asked.folder / name)
                kernels, baseline = (
                    summarize(listings[precision, origin], layers, component.quantized)
                    for origin in (source, "ModelOpt")
                )
                cells = [precision, source, kernels.count, f"{kernels.activation_bytes / 1e6:.0f}"]
                cells += [f"{kernels.activation_bytes / baseline.activation_bytes:.2f}"]
                if source != "ModelOpt":  # whose graph does not name its modules
                    cells += [
                        number(kernels.quantized_share, ".0%"),
                        len(kernels.fallbacks),
                        attention_runs(kernels),
                    ]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
            if name == "sdxl":
                against_published(layers, listings)


if __name__ == "__main__":
    main()
