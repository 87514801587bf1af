"""The VAEs of SDXL, FLUX.1 and Wan 2.1 at full size, with random weights, and their decoders' graphs."""

from types import SimpleNamespace

import diffusers
import torch
from torch._subclasses import FakeTensorMode

from benchmarks.full_size_sdxl import VAE
from trtcmp._build.export import Export
from trtcmp._core.pipelines.calls import Call, split_result
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.probing import Probe, counted_layers

_FLUX = VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
# How each is made, its latents for 1024 px or for 81 frames of 480p, and the type that it is built in.
DECODERS = {
    "sdxl": (lambda: diffusers.AutoencoderKL(**VAE), (1, 4, 128, 128), "float16"),
    "flux": (lambda: diffusers.AutoencoderKL(**_FLUX), (1, 16, 128, 128), "bfloat16"),
    "wan": (diffusers.AutoencoderKLWan, (1, 16, 21, 60, 104), "bfloat16"),
}


def export(name, folder, latents=None):
    """Export a decoder as `build` does, but with no sample made. Return its GraphInfo and its layers."""
    make, own_latents, dtype = DECODERS[name]
    vae, call = make().eval(), Call.of({"z": torch.zeros(latents or own_latents), "return_dict": False})
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), counted_layers(vae) as (layers, shapes):
        outputs, nesting = split_result(vae.decode(torch.zeros(call.tensors["z"].shape), return_dict=False))
    blanks = {field: torch.zeros(()).expand(tensor.shape) for field, tensor in outputs.items()}
    probe = Probe(call, blanks, nesting, layers, shapes)
    folder.mkdir(parents=True, exist_ok=True)
    pipeline = SimpleNamespace(vae=vae, components={"vae": vae})
    return Export(
        pipeline, PipelineComponent("vae_decoder"), dtype, probe, {}, {}, folder
    ).unsharded(), layers
