"""The estimated time of a whole full-size SDXL request, by stage, in FP8 with 8 calls of 20.

    python -m benchmarks.whole_request FOLDER [--calls 8]

The baseline is ModelOpt's FP16 export of the UNet, a plain export of the decoder, and no cached embedding.
Weights are random, so this says nothing of quality. It needs no GPU, 40 GiB of disk and 16 GiB of memory.
Every time is an estimate from the compiler's kernels and a card's peak rates. Nothing is timed, and the
scheduler's arithmetic and the host's work are left out.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from benchmarks import decoders
from benchmarks.kernel_counts import BUILD, EXPORT, MODELS, SAVE, listed, python
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.estimate import BEST, WORST, find_card, module_times_ms

STEPS, GOAL = 20, 3.5
# One sample leaves no call to hold out, so every speed-up is taken with no trial.
OPTIONS = {
    "height": 1024,
    "width": 1024,
    "calibration_height": 128,
    "calibration_width": 128,
    "target": "sm89",
}
OPTIONS |= {"num_inference_steps": 1, "calibration_size": 1, "precision": "fp8"}


def call_times_ms(folder):
    """Return the time of one call of each graph, by card."""
    model, out = folder / "model", folder / "bundle"
    if not (model / "model_index.json").exists():
        python(SAVE, MODELS["sdxl"][0], model)
    python(BUILD, model, out, json.dumps(OPTIONS | {"components": "text_encoder,text_encoder_2"}))
    manifest, theirs = open_bundle(out).manifest, folder / "modelopt" / "unet.onnx"
    if not theirs.exists():
        theirs.parent.mkdir(exist_ok=True)
        python(EXPORT, model, out, "reference", theirs)
    reference, fp8 = (manifest.variants[name].components for name in ("reference", "fp8"))
    graphs = {name: (name, out / graph.onnx, graph) for name, graph in reference.items()}
    graphs["fp8"] = ("unet", out / fp8["unet"].onnx, fp8["unet"])
    graphs["modelopt"] = ("unet", theirs, reference["unet"])
    times = {card: {} for card in decoders.CARDS}
    for label, (name, onnx, graph) in graphs.items():
        listing, layers = listed(onnx, graph, "sm89", folder), manifest.recorded[name].layers
        # A listing that did not say which layers its kernels multiply would seem far too fast.
        multiplied = {name for kernel in listing.kernels for name in kernel.multiplies}
        assert sum(layers[name].macs for name in multiplied) > 0.95 * sum(one.macs for one in layers.values())
        for card in times:
            cases = (module_times_ms(listing, layers, find_card(card), case) for case in (BEST, WORST))
            times[card][label] = geometric_mean(sum(by_module.values()) for by_module in cases)
    for label in ("plain decoder", "decoder"):
        figures = decoders.totals(*decoders.export("sdxl", folder / label, plain=label != "decoder"))
        for card in times:
            times[card][label] = figures[card]
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--calls", type=int, default=8)
    asked = parser.parse_args()
    print("| Estimated, ms | Engines | Text | Loop | Decoding | Request | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for card, ms in call_times_ms(asked.folder).items():
        text = ms["text_encoder"] + ms["text_encoder_2"]
        baseline = (2 * text, STEPS * ms["modelopt"], ms["plain decoder"])
        rows = {
            f"ModelOpt's FP16, {STEPS} calls": baseline,
            f"trtcmp's FP16, {STEPS} calls": (text, STEPS * ms["unet"], ms["decoder"]),
            f"FP8, {STEPS} calls": (text, STEPS * ms["fp8"], ms["decoder"]),
            f"FP8, {asked.calls} calls": (text, asked.calls * ms["fp8"], ms["decoder"]),
        }
        for label, stages in rows.items():
            cells = [card, label, *(f"{time:,.0f}" for time in (*stages, sum(stages)))]
            print("|", " | ".join(cells), f"| {sum(baseline) / sum(stages):.2f}x |")
    print(f"\nThe goal is {GOAL}x.")


if __name__ == "__main__":
    main()
