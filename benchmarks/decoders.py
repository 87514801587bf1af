"""The kernels of the real SDXL, FLUX.1 and Wan 2.1 decoders' architectures, beside those of a plain export.

    python -m benchmarks.decoders FOLDER [--models sdxl,flux,wan]

Weights are random. Images are 1024 px, and the video is 81 frames of 480p. The plain export is the same trace
without the rewrites for decoders. Wan's is exported for 17 frames too, to show that the graphs are the same.
It needs no GPU, and takes about ten minutes: times are estimated from the kernels, and nothing is timed.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace
from unittest import mock

import diffusers
import torch
from torch._subclasses import FakeTensorMode

from benchmarks.full_size_sdxl import VAE
from trtcmp._build.export import Export
from trtcmp._core.compiler.estimate import BEST, WORST, find_card, module_times_ms
from trtcmp._core.compiler.plans import compile_in_worker
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._core.pipelines.calls import Call, split_result
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.probing import Probe, counted_layers
from trtcmp._util.files import sha256

CARDS = ("L40S", "H100")
_FLUX = VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
# How each is made, the shape of its latents, and the type that it is built in.
DECODERS = {
    "sdxl": (lambda: diffusers.AutoencoderKL(**VAE), (1, 4, 128, 128), "float16"),
    "flux": (lambda: diffusers.AutoencoderKL(**_FLUX), (1, 16, 128, 128), "bfloat16"),
    "wan": (diffusers.AutoencoderKLWan, (1, 16, 21, 60, 104), "bfloat16"),
}
WAN_17_FRAMES = (1, 16, 5, 60, 104)


def export(name, folder, *, plain=False, latents=None):
    """Export a decoder as `build` does, but with no sample made. Return its layers and its graphs."""
    make, own_latents, dtype = DECODERS[name]
    torch.manual_seed(0)
    vae, call = make().eval(), Call.of({"z": torch.zeros(latents or own_latents), "return_dict": False})
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), counted_layers(vae) as (layers, shapes):
        outputs, nesting = split_result(vae.decode(torch.zeros(call.tensors["z"].shape), return_dict=False))
    blanks = {field: torch.zeros(()).expand(tensor.shape) for field, tensor in outputs.items()}
    pipeline, probe = SimpleNamespace(vae=vae, components={}), Probe(call, blanks, nesting, layers, shapes)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if plain:
            stack.enter_context(mock.patch("trtcmp._build.export.rewrite_decoder", return_value={}))
            stack.enter_context(mock.patch("trtcmp._core.graph.tidy._separate_rms_statistics"))
        info = Export(pipeline, PipelineComponent("vae_decoder"), dtype, probe, {}, {}, folder).unsharded()
    parts = {folder / f"vae_decoder.{part}.onnx": graph for part, graph in info.parts.items()}
    return layers, {folder / "vae_decoder.onnx": info} | parts


def totals(layers, graphs):
    """Compile the graphs, and add up their figures over one whole decode."""
    figures = dict.fromkeys(("kernels", "bytes", "macs", "scratch", "caches", *CARDS), 0)
    for onnx, graph in graphs.items():
        toolchain, calls = choose_toolchain("sm89", "tensorrt_rtx"), graph.pieces.calls if graph.pieces else 1
        listing = compile_in_worker(
            "Compiling", onnx, onnx.with_suffix(".plan"), graph.signature, toolchain, None
        )
        own_layers = {name: layers[name].with_(macs=macs) for name, macs in graph.macs.items()}
        figures["kernels"] += calls * len(listing.kernels)
        figures["bytes"] += calls * sum(kernel.activation_bytes for kernel in listing.kernels)
        figures["macs"] += calls * sum(graph.macs.values())
        figures["scratch"] += listing.scratch_bytes
        tensors = (*graph.signature.inputs, *graph.signature.outputs)
        figures["caches"] += sum(
            2 * torch.Size(spec.shape).numel() for spec in tensors if "cache" in spec.name
        )
        for card in CARDS:
            cases = (module_times_ms(listing, own_layers, find_card(card), case) for case in (BEST, WORST))
            figures[card] += calls * geometric_mean(sum(times.values()) for times in cases)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default=",".join(DECODERS))
    asked = parser.parse_args()
    print("| Decoder | Graph | Kernels | MB | G multiply-adds | Scratch, GiB | L40S, ms | H100, ms |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in asked.models.split(","):
        plain = totals(*export(name, asked.folder / name / "plain", plain=True))
        layers, graphs = export(name, asked.folder / name / "ours")
        for label, figures in (("plain", plain), ("trtcmp", ours := totals(layers, graphs))):
            cells = [
                f"{figures[key] / unit:,.0f}" for key, unit in (("kernels", 1), ("bytes", 1e6), ("macs", 1e9))
            ]
            cells += [f"{figures['scratch'] / 2**30:.2f}"]
            cells += [f"{figures[card]:,.1f} ({figures[card] / plain[card] - 1:+.1%})" for card in CARDS]
            print("|", " | ".join([name, label, *cells]), "|", flush=True)
        if name == "wan":
            _, short = export(name, asked.folder / name / "short", latents=WAN_17_FRAMES)
            same = [sha256(path) for path in graphs] == [sha256(path) for path in short]
            print(f"\nWan's graphs for 17 frames are {'' if same else 'NOT '}those for 81.")
            print(f"The buffers of their caches take {ours['caches'] / 2**30:.2f} GiB.")
    print("\nThe targets are 15% less estimated time than the plain export, and Wan's scratch under 8 GiB.")


if __name__ == "__main__":
    main()
