"""A denoiser that ModelOpt quantizes and PyTorch exports, as in ModelOpt's diffusers example, with no trtcmp.

python -m harness.modelopt_alone MODEL OUT.onnx [--format fp8] [--steps 20] [--calib-size 4]
"""

import argparse
import copy
import inspect
import re
from importlib import resources
from pathlib import Path
from unittest import mock

import diffusers
import modelopt.torch.quantization as mtq
import torch
from modelopt.recipe import load_config

# The layers that NVIDIA leaves in 16 bits.
_SKIPPED = re.compile(
    r"time_emb|conv_in|conv_out|conv_shortcut|add_embedding|time_text_embed|embedder|norm_out"
)


def export(pipeline, path, precision="fp8", *, steps=3, samples=2, algorithm="max", names=None, free=True):
    """Write the denoiser at `path`, with a free batch unless `free` is false. `names` renames its inputs.

    A `precision` of None leaves it unquantized.
    """
    denoiser, calls = getattr(pipeline, "unet", None) or pipeline.transformer, []
    signature = inspect.signature(denoiser.forward)
    hook = denoiser.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(signature.bind(*args, **kwargs).arguments), with_kwargs=True
    )

    def calibrate(_):
        prompt = {"prompt": "a red kite"} if hasattr(pipeline, "tokenizer") else {}
        for seed in range(samples):
            pipeline(**prompt, num_inference_steps=steps, generator=torch.Generator().manual_seed(100 + seed))

    pipeline.set_progress_bar_config(disable=True)
    if precision:
        preset = resources.files("modelopt_recipes") / f"configs/ptq/presets/diffusers/{precision}.yaml"
        mtq.quantize(denoiser, copy.deepcopy(dict(load_config(preset))) | {"algorithm": algorithm}, calibrate)
        mtq.disable_quantizer(denoiser, lambda name: _SKIPPED.search(name) is not None)
        for quantizer in (
            module for module in denoiser.modules() if isinstance(module, mtq.nn.TensorQuantizer)
        ):
            quantizer.trt_high_precision_dtype = "Half" if denoiser.dtype == torch.float16 else "Float"
    else:
        calibrate(denoiser)
    hook.remove()
    tensors = {name: value for name, value in calls[0].items() if torch.is_tensor(value)}
    tensors["timestep"] = tensors["timestep"].float().reshape(-1)

    class Denoiser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = denoiser

        def forward(self, *values):
            return self.backbone(**calls[0] | dict(zip(tensors, values, strict=True)))[0]

    theirs = {name: (names or {}).get(name, name) for name in tensors}
    axes = {theirs[name]: {0: "steps" if name == "timestep" else "batch"} for name in tensors}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), mock.patch.object(torch.nn.functional, "rms_norm", _rms_norm):
        torch.onnx.export(
            Denoiser().eval(),
            tuple(tensors.values()),
            str(path),
            input_names=list(theirs.values()),
            output_names=["latent"],
            dynamic_axes=axes if free else None,
            opset_version=20,
            dynamo=False,
        )
    return path


def _rms_norm(x, shape, weight, eps):
    """This exporter lacks PyTorch's own."""
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--format", default="fp8", choices=["fp8", "int8"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--calib-size", type=int, default=4)
    asked = parser.parse_args()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(asked.model)
    export(pipeline, asked.out, asked.format, steps=asked.steps, samples=asked.calib_size)


if __name__ == "__main__":
    main()
