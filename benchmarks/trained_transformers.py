"""Recipes on trained transformers, from the exported ONNX, on inputs that calibration never saw.

    python -m benchmarks.trained_transformers FOLDER [--models t5,dinov2] [--precisions int8,fp8,nvfp4]

These are no diffusion models: each is one call of an encoder, through `trtcmp.Model`. The figure is the
SQNR of its last hidden states against PyTorch in FP32, over all tokens but padding. `distilbert` and `vit`
had no part in the recipe's design. FOLDER keeps the bundles, so a second call builds only what is new.
"""

import argparse
from math import prod
from pathlib import Path

import skimage.data
import torch
import transformers
from torch.nn import functional

import trtcmp
from harness.building import stages_in_process
from trtcmp._bundle.bundle import open_bundle
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.compiler.kernels import precisions, stored_listing, summarize
from trtcmp._core.inputs.prompts import builtin_prompts
from trtcmp._runtime.backends import ONNXRUNTIME, open_engine
from trtcmp._util.console import quiet_libraries

MODELS = {
    "t5": "google/flan-t5-small",
    "dinov2": "facebook/dinov2-small",
    "distilbert": "distilbert/distilbert-base-uncased",
    "vit": "google/vit-base-patch16-224",
}
RECIPES = {
    "stock": "stock",
    "static": {"corrections": ["ranges", "rounding", "bias", "output"]},
    "dynamic": "dynamic",
    "default": "default",
}
TOKENS, SIDE, SAMPLES = 64, 224, 32
# Photographs that come with scikit-image
CALIBRATION_PHOTOS = ("astronaut", "coffee", "immunohistochemistry", "brick", "coins", "moon")
UNSEEN_PHOTOS = ("chelsea", "rocket", "camera", "grass", "hubble_deep_field", "retina", "clock", "page")


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return self.model(x, **({} if mask is None else {"attention_mask": mask}))[0]


def as_image(states):
    return states.float().sigmoid()[:, None]


def text_encoder(repository):
    """The model, and unseen calls of it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)

    def inputs(prompts):
        tokens = tokenizer(
            prompts, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
        )
        return {"x": tokens.input_ids, "mask": tokens.attention_mask}

    def sample(encoder, generators, prompt):
        return as_image(encoder(**inputs(prompt)))

    model = transformers.AutoModelForTextEncoding.from_pretrained(repository, dtype=torch.float32)
    unseen = [inputs([prompt.text]) for prompt in builtin_prompts("evaluation")[:SAMPLES]]
    return trtcmp.Model(Encoder(model).eval(), sample), unseen


def crop(photos, generator):
    def below(count):
        return int(torch.randint(count, (), generator=generator))

    photo = torch.from_numpy(getattr(skimage.data, photos[below(len(photos))])()) / 255
    photo = photo.expand(3, -1, -1) if photo.ndim == 2 else photo.permute(2, 0, 1)
    side = (half := min(photo.shape[1:]) // 2) + below(half)
    top, left = (below(size - side) for size in photo.shape[1:])
    pixels = functional.interpolate(
        photo[None, :, top : top + side, left : left + side], SIDE, mode="bilinear", antialias=True
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (pixels - mean) / deviation


def image_encoder(repository):
    def sample(encoder, generators):
        return as_image(encoder(torch.cat([crop(CALIBRATION_PHOTOS, generator) for generator in generators])))

    model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32)
    unseen = [{"x": crop(UNSEEN_PHOTOS, torch.Generator().manual_seed(seed))} for seed in range(SAMPLES)]
    return trtcmp.Model(Encoder(model).eval(), sample), unseen


def load(name):
    return (text_encoder if name in ("t5", "distilbert") else image_encoder)(MODELS[name])


@torch.no_grad()
def sqnr_db(model, run, calls):
    signal = noise = 0
    for call in calls:
        wanted, counted = model.denoiser(**call), call["mask"].bool() if "mask" in call else ...
        signal += wanted[counted].double().square().sum()
        noise += (run(call).float() - wanted)[counted].double().square().sum()
    return float(10 * torch.log10(signal / noise))


def row(model, calls, bundle, variant):
    component = bundle.manifest.variants[variant].components["denoiser"]
    engine, layers = open_engine(bundle, component, ONNXRUNTIME), bundle.manifest.recorded["denoiser"].layers
    listing = stored_listing(bundle, component.current_plan)
    kernels, ran = summarize(listing, layers, component.quantized), precisions(listing)
    weights = {name: prod(layer.weight_shape) for name, layer in layers.items() if layer.kind == "linear"}
    narrow = sum(count for name, count in weights.items() if ran.get(name) in PRECISIONS)
    return [
        f"{sqnr_db(model, lambda call: next(iter(engine.run(call).values())), calls):.2f}",
        f"{narrow / sum(weights.values()):.0%}",
        f"{kernels.count}; {kernels.activation_bytes / 1e6:.1f}"
        if kernels.activation_bytes
        else str(kernels.count),
        ", ".join(name for name, trial in component.corrections.items() if trial.kept),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="t5,dinov2", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--precisions", default="int8,fp8,nvfp4")
    parser.add_argument("--recipes", default=",".join(RECIPES))
    parser.add_argument("--calibration-size", type=int)
    asked = parser.parse_args()
    quiet_libraries()

    print("| Model | Variant | SQNR dB | Linear weights in 8 or 4 bits | Kernels; MB | Corrections kept |")
    print("|---|---|--:|--:|--:|---|")
    for name in asked.models.split(","):
        model, calls = load(name)
        for precision in asked.precisions.split(","):
            target = "sm120" if precision == "nvfp4" else "sm89"
            for recipe in asked.recipes.split(","):
                if precision == "nvfp4" and recipe in ("static", "dynamic"):
                    continue  # its blocks always find their scales as they run
                options = {"name": f"{precision}-{recipe}", "precision": precision, "recipe": RECIPES[recipe]}
                options |= {"target": target, "calibration_size": asked.calibration_size}
                with stages_in_process():
                    bundle = open_bundle(trtcmp.build(model, asked.folder / f"{name}-{target}", **options))
                cells = [name, options["name"], *row(model, calls, bundle, options["name"])]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
