"""One sample on several ranks, beside the same variant in one process.

    python -m benchmarks.ranks FOLDER kernels
    python -m benchmarks.ranks FOLDER weights
    python -m benchmarks.ranks FOLDER cores
    python -m benchmarks.ranks FOLDER gpus --model black-forest-labs/FLUX.1-dev [--ranks 2 4] [-- BUILD FLAGS]

`kernels` lists FP8 plans at real widths that split the tokens, `weights` those that split the weights, and
`cores` times the denoising loop on two cores with one thread each. None of those needs a GPU.
`gpus` times FP8 plans, whose targets are 1.7x on two and 3x on four.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from harness import torchrun
from harness.building import build
from miniatures import real_widths, split_models
from trtcmp._bundle.bundle import open_bundle
from trtcmp._leaves.inspection.inspection import inspect_bundle, inspect_component
from trtcmp._util.console import quiet_libraries

ROUNDS = 5
QUICKLY = {"num_inference_steps": 2, "calibration_size": 1, "target": "sm89"}


def saved(folder, make):
    if not (model := folder / make.__name__).exists():
        make().save_pretrained(model)
    return model


def kernels(folder):
    print("| Model | Ranks | Multiply-adds | Kernels | In 8 bits | Self-attention | Exchanged, MiB |")
    for make, sampling in split_models.WIDE.items():
        for ranks in (1, 2, 4):
            options = (
                QUICKLY | sampling | {"precision": "fp8", "name": f"on{ranks}", "context_parallel": ranks}
            )
            bundle = open_bundle(
                build(saved(folder, make), folder / f"{make.__name__}.fp8", real_plans=True, **options)
            )
            one = inspect_component(bundle, f"on{ranks}", "transformer", on_gpu=False)
            whole = bundle.manifest.recorded["transformer"].layers.values()
            share = sum(layer.macs for layer in one.layers) / sum(layer.macs for layer in whole)
            runs = {
                (run.fused, run.precision)
                for name, run in one.kernels.attention.items()
                if "attn2" not in name
            }
            attention = ", ".join(f"{'' if fused else 'not '}fused in {kind}" for fused, kind in runs)
            split = bundle.manifest.variants[f"on{ranks}"].components["transformer"].split
            figures = f"{share:.3f} | {one.kernels.count} | {one.kernels.quantized_share:.1%} | {attention}"
            sent_mib = split.exchanged_bytes / 2**20 if split else 0
            print(f"| {make.__name__} | {ranks} | {figures} | {sent_mib:.1f} |")


def weights(folder):
    columns = "Most weights | Largest plan | Kernels | Fallbacks | Attention | Sent, MiB | H100, estimated"
    print(f"| Model | Ranks | {columns} |")
    for make, sampling in split_models.WIDE.items():
        for ranks in (1, 2, 4):
            options = (
                QUICKLY | sampling | {"precision": "fp8", "name": f"on{ranks}", "tensor_parallel": ranks}
            )
            out = folder / f"{make.__name__}.weights"
            bundle = open_bundle(build(saved(folder, make), out, real_plans=True, **options))
            files, variants = bundle.manifest.files, bundle.manifest.variants
            whole, split = (variants[name].components["transformer"] for name in ("on1", f"on{ranks}"))
            shares = (
                max(files[getattr(graph, file)].bytes for graph in split.graphs)
                / files[getattr(whole, file)].bytes
                for file in ("data", "plan")
            )
            described = inspect_bundle(bundle, [f"on{ranks}"], "H100").variants[f"on{ranks}"]
            first = described.components["transformer"]
            listings = [graph.kernels for graph in (first, *first.parts.values())]
            runs = {(run.fused, run.precision) for one in listings for run in one.attention.values()}
            cells = [
                *(f"{share:.3f}" for share in shares),
                max(one.count for one in listings),
                sum(len(one.fallbacks) for one in listings),
                ", ".join(f"{'' if fused else 'not '}fused in {kind}" for fused, kind in runs),
                f"{split.split.exchanged_bytes / 2**20 if split.split else 0:.1f}",
                f"{described.estimate.scaling.speedup if split.split else 1:.2f}x",
            ]
            print("|", " | ".join(map(str, [make.__name__, ranks, *cells])), "|", flush=True)


def loop_ms(bundle, ranks, *flags, out="out"):
    """The median of three batches after the first, and the device."""
    out = bundle.with_suffix(f".{out}")
    launcher = [*torchrun.launcher(ranks), "-m", "trtcmp"]
    words = [*launcher, "generate", bundle, "--out", out, "--force", "--samples", 4, *flags]
    threads = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([*map(str, words)], env=threads, check=True, stdout=subprocess.DEVNULL)
    made = json.loads((out / "generation.json").read_text())
    return median(stages["loop"] for stages in made["stages_ms"][1:]), made["device"]


def side_by_side(label, bundle, alone, ranks, *flags):
    """On a CPU, the ceiling is what two separate processes get from the same cores at the same time."""
    one, times_ms, speedups, ceilings = partial(loop_ms, bundle, 1, "--variant", alone), [], [], []
    for _ in range(ROUNDS):
        alone_ms, device = one()
        times_ms.append(alone_ms)
        speedups.append(alone_ms / loop_ms(bundle, ranks, *flags)[0])
        if device == "CPU":
            with ThreadPoolExecutor() as pool:
                ceilings.append(2 * alone_ms / max(pool.map(lambda out: one(out=out)[0], "ab")))
    spreads = (
        f"{median(column):.2f} ({min(column):.2f} to {max(column):.2f})" if column else ""
        for column in (speedups, ceilings)
    )
    print(f"| {label} | {ranks} | {device} | {median(times_ms):.0f} | {' | '.join(spreads)} |", flush=True)


def cores(folder):
    options = QUICKLY | {"precision": "none", "num_inference_steps": 4}
    unet = build(
        saved(folder, real_widths.sdxl_like),
        folder / "unet",
        cfg_parallel=True,
        height=256,
        width=256,
        **options,
    )
    sizes = {"height": 64, "width": 64, "num_frames": 5}
    video = build(
        saved(folder, split_models.wide_wan), folder / "video", context_parallel=2, **options | sizes
    )
    guidance = ("--variant", "reference", "--cfg-parallel")
    side_by_side("SDXL-like, guidance in one batch", unet, "reference", 2, *guidance)
    side_by_side("Wan-like, guidance in two calls", video, "reference", 2, *guidance)
    side_by_side("Wan-like, tokens", video, "reference", 2, "--variant", "split")


def gpus(folder, model, counts, flags):
    for ranks in (1, *counts):
        words = ["build", model, "--out", folder / "bundle", "--precision", "fp8", "--name", f"on{ranks}"]
        words += ["--context-parallel", ranks, *flags]
        subprocess.run(
            [sys.executable, "-m", "trtcmp", *map(str, words)], check=True, stdout=subprocess.DEVNULL
        )
    for ranks in counts:
        side_by_side(model, folder / "bundle", "on1", ranks, "--variant", f"on{ranks}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("what", choices=["kernels", "weights", "cores", "gpus"])
    parser.add_argument("--model", default="black-forest-labs/FLUX.1-dev")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    asked = parser.parse_args(sys.argv[1:cut])
    quiet_libraries()
    asked.folder.mkdir(exist_ok=True)
    os.environ["TRTCMP_CACHE"] = str(asked.folder / "cache")
    if asked.what in ("kernels", "weights"):
        return (kernels if asked.what == "kernels" else weights)(asked.folder)
    print("| Model | Ranks | Device | Loop in one process, ms | Speed-up | Ceiling |")
    if asked.what == "cores":
        return cores(asked.folder)
    return gpus(asked.folder, asked.model, asked.ranks, sys.argv[cut + 1 :])


if __name__ == "__main__":
    main()
