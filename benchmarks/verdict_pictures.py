"""The pools of pictures that verdict_study.py draws from. The two splits share no photograph and no seed.

A pool maps a name to NxFxHxWx3 uint8. Each has "reference" and "diverged".
"""

from functools import partial

import numpy as np
import skimage.data
from PIL import Image

from harness.alterations import altered, moved

SIZES = {"tuning": 96, "held-out": 128}
_SEEDS = {"tuning": 1, "held-out": 2}
# They come with scikit-image, whose documentation credits each.
_PHOTOGRAPHS = {
    "tuning": ("astronaut", "coffee", "immunohistochemistry", "brick", "camera", "hubble_deep_field"),
    "held-out": ("chelsea", "rocket", "stereo_motorcycle", "retina", "coins", "grass"),
}
_PERTURBATION = 0.25  # the share, in standard deviations, of the starting noise that is drawn anew


def _photograph(name):
    pixels = getattr(skimage.data, name)()
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")


def _crop(photograph, side, frames, random):
    """A random part that shows something. In a video, the camera pans across it."""
    while True:
        span = random.uniform(0.35, 0.7) * min(photograph.size)
        pan = random.uniform(-0.02, 0.02, 2) * span
        start = random.uniform(0.12 * span, np.subtract(photograph.size, 1.12 * span))
        corners = [start + frame * pan for frame in range(frames)]
        clip = np.array(
            [photograph.resize((side, side), Image.Resampling.LANCZOS, (*at, *at + span)) for at in corners]
        )
        if clip.std((1, 2)).mean() > 15:
            return clip


def _photographs(side, frames, split):
    """Photographs cannot diverge as samples do, so a move stands in for that."""
    random, photographs = np.random.default_rng(_SEEDS[split]), list(map(_photograph, _PHOTOGRAPHS[split]))
    crops = [_crop(photographs[at % len(photographs)], side, frames, random) for at in range(SIZES[split])]
    diverged = [altered(moved, crop, seed) for seed, crop in enumerate(crops)]
    return {"reference": np.array(crops), "diverged": np.array(diverged)}


def _starting_noise(shape, split):
    """Noise, and the same slightly perturbed. Both are standard normal, so their samples are equally good."""
    import torch

    noise, other = torch.randn((2, SIZES[split], *shape), generator=torch.manual_seed(_SEEDS[split]))
    return {"reference": noise, "diverged": (1 - _PERTURBATION**2) ** 0.5 * noise + _PERTURBATION * other}


def _cifar(split):
    """google/ddpm-cifar10-32 in FP32, at 10 DDIM steps."""
    import diffusers
    import torch

    unet = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    scheduler = diffusers.DDIMScheduler.from_pretrained("google/ddpm-cifar10-32")
    scheduler.set_timesteps(10)

    @torch.inference_mode()
    def sample(latents):
        for timestep in scheduler.timesteps:
            latents = scheduler.step(unet(latents, timestep).sample, timestep, latents).prev_sample
        return ((latents.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1)[:, None]

    starts = _starting_noise((3, 32, 32), split)
    return {name: torch.cat(list(map(sample, noise.split(8)))).numpy() for name, noise in starts.items()}


def toy_captions(split):
    from miniatures import scenes

    listed = scenes.TRAINING_SCENES if split == "tuning" else scenes.UNSEEN_SCENES
    return [scene.caption for scene in listed[: SIZES[split]]]


def _toy(split):
    """Also a variant that stops following its prompts: its text encoder has lost the words for colours."""
    import torch

    from miniatures import scenes, toy

    pipeline, captions, starts = toy.toy(), toy_captions(split), _starting_noise((4, 16, 16), split)
    pool = {name: toy.generate(pipeline, captions, latents=noise) for name, noise in starts.items()}
    colours = pipeline.tokenizer.convert_tokens_to_ids(list(scenes.COLOURS))
    for encoder in (pipeline.text_encoder, pipeline.text_encoder_2):
        with torch.no_grad():
            embeddings = encoder.get_input_embeddings().weight
            embeddings[colours] = embeddings[colours].mean(0)
    pool["deaf to colours"] = toy.generate(pipeline, captions, latents=starts["reference"])
    pool["other prompts"] = toy.generate(
        toy.toy(), np.roll(captions, 1).tolist(), latents=starts["reference"]
    )
    return {name: pictures[:, None] for name, pictures in pool.items()}


SOURCES = {
    "photographs": partial(_photographs, 128, 1),
    "thumbnails": partial(_photographs, 24, 1),
    "videos": partial(_photographs, 48, 5),
    "cifar": _cifar,
    "toy": _toy,
}


def load_pool(folder, source, split):
    """Made once, and then read from the folder."""
    path = folder / f"{source}-{split}.npz"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path, **SOURCES[source](split))
    return dict(np.load(path))
