"""The toy: a small trained text-to-image transformer, as a stock Stable Diffusion 3 pipeline.

It draws the 32x32 scenes of scenes.py from captions such as "a red circle above a blue square".
benchmarks/train_toy.py trained it. It has none of a large model's outliers or fine texture.
"""

from pathlib import Path

import diffusers
import torch

WEIGHTS = Path(__file__).with_name("toy_weights")
FOLDER = WEIGHTS / "pipeline"  # `trtcmp build` takes it as it is
PALE_LORA = WEIGHTS / "pale.safetensors"  # turns the dark backgrounds pale
# The T5 tokens carry nothing, so 8 of them give as good a picture as SD3's 256, several times as fast.
SAMPLING = {"num_inference_steps": 20, "guidance_scale": 3.0, "pipeline_args": {"max_sequence_length": 8}}


def toy(dtype=torch.float32):
    pipeline = diffusers.StableDiffusion3Pipeline.from_pretrained(FOLDER, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, captions, seed=0, **arguments):
    """One picture for each caption, as uint8 (captions, 32, 32, 3). `arguments` go to the pipeline."""
    call = {name: value for name, value in SAMPLING.items() if name != "pipeline_args"}
    call |= SAMPLING["pipeline_args"] | {"generator": torch.Generator().manual_seed(seed)} | arguments
    return (pipeline(list(captions), output_type="np", **call).images * 255).round().astype("uint8")
