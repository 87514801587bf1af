"""Records what a release offers and what it stores, for test_release.py.

Run it in a checkout of that release: python -c "$(cat record.py)" OUT.tar.xz
"""

import inspect
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import typer

import trtcmp
from trtcmp._cli.main import app


def interface():
    def parameters(function):
        declared = inspect.signature(function).parameters.values()
        return {
            parameter.name: [
                parameter.kind.name,
                None if parameter.default is parameter.empty else repr(parameter.default),
            ]
            for parameter in declared
        }

    def flags(command):
        options = [option for option in command.params if option.param_type_name == "option"]
        by_flag = {
            word: "switch" if option.is_flag else "value"
            for option in options
            for word in option.opts + option.secondary_opts
        }
        return by_flag | {"arguments": len(command.params) - len(options)}

    public = {name: getattr(trtcmp, name) for name in trtcmp.__all__}
    return {
        "names": sorted(public),
        "functions": {
            name: parameters(member)
            for name, member in public.items()
            if inspect.isfunction(member) or name == "Model"
        },
        "commands": {
            name: flags(subcommand) for name, subcommand in typer.main.get_command(app).commands.items()
        },
    }


def record(archive):
    _record_a_unet()
    _record_a_transformer()
    Path("interface.json").write_text(json.dumps(interface()))
    with tarfile.open(archive, "w:xz") as files:
        for path in sorted(Path().iterdir()):
            files.add(path)


def _record_a_unet():
    """An INT8 bundle, a slim pack of it, and a run with layer diffs."""
    import diffusers
    import torch

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    unet = diffusers.UNet2DModel(8, block_out_channels=[16], norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("model")
    options = {"scheduler": "ddim", "num_inference_steps": 3, "batch_size": 2, "calibration_size": 4}
    trtcmp.build("model", "bundle", precision="int8", target="sm89", **options)
    trtcmp.pack("bundle", "packed", variant="int8", slim=True)
    trtcmp.compare("bundle", "run", samples=4, layers=True)


def _record_a_transformer():
    """A swappable variant, one that skips steps and one that is split in two, each with a run."""
    from harness import torchrun
    from miniatures.adapters import random_lora
    from miniatures.image_transformers import SIZE, flux

    (pipeline := flux()).save_pretrained("flux")
    random_lora(pipeline, ["transformer"], "lora.safetensors")
    options = SIZE | {"num_inference_steps": 6, "calibration_size": 2, "precision": "fp8", "recipe": "stock"}
    options |= {"target": "sm89", "pipeline_args": {"max_sequence_length": 16}}
    trtcmp.build("flux", "swappable", swap_lora=True, **options)
    trtcmp.compare("swappable", "swappable-run", samples=2, lora=["lora.safetensors"])
    trtcmp.pack("swappable", "swappable-packed", variant="fp8")

    trtcmp.build("flux", "skipping", **options)
    few = {"fit_samples": 2, "search_samples": 2, "confirm_samples": 2}
    with tempfile.TemporaryDirectory() as tuning:
        trtcmp.tune("skipping", "fp8", computed_steps=4, name="fast", out=tuning, **few)
    trtcmp.compare("skipping", "skipping-run", samples=2, candidate="fast")

    trtcmp.build("flux", "split", context_parallel=2, **options)
    compare = ["-m", "trtcmp", "compare", "split", "--out", "split-run", "--samples", "2"]
    subprocess.run([*torchrun.launcher(2), *compare], check=True)


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    sys.path[0] = os.environ["PYTHONPATH"] = str(Path.cwd())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        record(out)
