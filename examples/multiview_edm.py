"""Your own model and sampler: a multi-camera video denoiser under an EDM sampler.

    python examples/multiview_edm.py [FOLDER]

The weights are random, so the videos are noise around the guide. Put a trained module and your
own loop in their place, and the last lines stay as they are.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import trtcmp

VIEWS = 3
PROMPT_BYTES = 32
SIGMA_DATA, SIGMA_MIN, SIGMA_MAX, RHO = 0.5, 0.002, 80.0, 7


class Block(nn.Module):
    """Mixes neighbouring pixels within a frame, and then each pixel across all views and frames."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(4, width), nn.Conv2d(width, width, 3, padding=1)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):  # [B, F, width, H, W]
        x = x + self.conv(functional.silu(self.norm(x.flatten(0, 1)))).reshape(x.shape)
        tokens = x.flatten(3).permute(0, 3, 1, 2)  # [B, H*W, F, width]
        mixed = self.out(functional.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, dim=-1)))
        return x + mixed.permute(0, 2, 3, 1).reshape(x.shape)


class Denoiser(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.conv_in = nn.Conv2d(3 + 4, width, 3, padding=1)
        self.time_embed = nn.Linear(1, width)
        self.view_embed = nn.Embedding(VIEWS, width)
        self.text_embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.conv_out = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, video, timestep, guide, views, text):
        """video [B, F, 3, H, W], timestep [B], guide [B, F, 4, H, W], views [F], text [B, bytes]."""
        x = self.conv_in(torch.cat([video, guide], dim=2).flatten(0, 1)).unflatten(0, video.shape[:2])
        # The timestep arrives in FP32, whatever type the weights are exported in.
        context = self.time_embed(timestep[:, None].to(x.dtype)) + self.text_embed(text).mean(1)
        x = x + (context[:, None] + self.view_embed(views))[..., None, None]
        for block in self.blocks:
            x = block(x)
        return self.conv_out(x.flatten(0, 1)).reshape(video.shape)


def sample(
    denoiser,
    generators,
    *,
    prompt,
    image,
    mask_image,
    height=32,
    width=32,
    num_frames=4 * VIEWS,
    num_inference_steps=8,
    guidance_scale=2.0,
    guide_scale=1.5,
):
    """Euler steps down EDM's noise levels. The views are joined along time, one after another."""
    device = next(denoiser.parameters()).device
    shape = (num_frames, 3, height, width)
    noise = torch.stack([torch.randn(shape, generator=generator) for generator in generators]).to(device)
    views = torch.arange(num_frames, device=device) * VIEWS // num_frames
    encoded = [list(text.encode()[:PROMPT_BYTES].ljust(PROMPT_BYTES, b"\0")) for text in prompt]
    text = torch.tensor(encoded, device=device)
    known = 1 - pixels(mask_image).to(device)  # white is left to the model
    guide = torch.cat([(2 * pixels(image).to(device) - 1) * known, known], dim=1)
    guide = guide[:, None].expand(-1, num_frames, -1, -1, -1)

    def denoised(x, sigma):
        total = (sigma**2 + SIGMA_DATA**2) ** 0.5
        level = torch.full((len(x),), np.log(sigma) / 4, device=device)
        plain = denoiser(x / total, level, torch.zeros_like(guide), views, torch.zeros_like(text))
        guided = denoiser(x / total, level, guide, views, torch.zeros_like(text))
        prompted = denoiser(x / total, level, guide, views, text)
        predicted = plain + guide_scale * (guided - plain) + guidance_scale * (prompted - guided)
        clean = (SIGMA_DATA / total) ** 2 * x + sigma * SIGMA_DATA / total * predicted
        return torch.where(known[:, None] > 0.5, guide[:, :, :3], clean)

    sigmas = np.linspace(SIGMA_MAX ** (1 / RHO), SIGMA_MIN ** (1 / RHO), num_inference_steps) ** RHO
    x = noise * SIGMA_MAX
    for sigma, following in itertools.pairwise([*sigmas.tolist(), 0.0]):
        x = x + (following - sigma) / sigma * (x - denoised(x, sigma))
    return (x / 2 + 0.5).clamp(0, 1)


def pixels(images):
    """Pillow images as [B, C, H, W], from 0 to 1."""
    return torch.from_numpy(np.stack([np.atleast_3d(image) for image in images])).permute(0, 3, 1, 2) / 255


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    Image.radial_gradient("L").save(folder / "guide.png")
    Image.linear_gradient("L").point(lambda level: 255 * (level >= 64)).save(folder / "mask.png")
    torch.manual_seed(0)
    model = trtcmp.Model(Denoiser().eval(), sample)

    bundle = trtcmp.build(
        model,
        folder / "bundle",
        precision="fp8",
        calibration_size=4,
        height=16,
        width=16,
        image=folder / "guide.png",
        mask_image=folder / "mask.png",
        pipeline_args={"guide_scale": 1.2},
    )
    report = trtcmp.compare(bundle, folder / "run", model=model, prompt="a wet road", samples=2, views=VIEWS)
    for view in range(VIEWS):
        print(f"view {view}: {report.candidates['fp8'].metrics[f'view_{view}.psnr_db'].mean:.1f} dB")
    print(f"{report.verdict}: {folder / 'run' / 'report.html'}")
    return report


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/multiview"))
