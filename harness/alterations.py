"""Harmless changes, shared damage and ruin, to plant in pictures. Each takes FxHxWx3 and a generator."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage


def altered(alteration, frames, seed=0):
    result = alteration(frames.astype(np.float32), np.random.default_rng(seed))
    return np.rint(result).clip(0, 255).astype(np.uint8)


def noise(levels):
    return lambda frames, random: frames + random.normal(0, levels, frames.shape)


def moved(frames, random, mode="reflect"):
    """By 2 pixels, or 1 in a picture under 32."""
    step = 2 if min(frames.shape[1:3]) >= 32 else 1
    down, right = random.permutation([random.choice([-step, step]), random.integers(-step, step + 1)])
    return ndimage.shift(frames, (0, down, right, 0), order=0, mode=mode)


def _through_pillow(change):
    def alteration(frames, random):
        return np.array([change(Image.fromarray(frame.astype(np.uint8))) for frame in frames])

    return alteration


def _zoomed(image):
    box = np.multiply(image.size * 2, (0.02, 0.02, 0.98, 0.98))
    return image.resize(image.size, Image.Resampling.LANCZOS, tuple(box))


def _as_jpeg(image):
    image.save(data := io.BytesIO(), "JPEG", quality=15)
    return Image.open(data)


def _blurred(frames, pixels):
    return ndimage.gaussian_filter(frames, (0, pixels, pixels, 0))


def _checkerboard(frames, random):
    rows, columns = np.indices(frames.shape[1:3])
    return frames + np.where((rows + columns) % 2, 4, -4)[..., None]


def _grid(frames, random):
    rows, columns = np.indices(frames.shape[1:3]) + random.integers(8)
    return frames + 14 * ((rows % 8 == 0) | (columns % 8 == 0))[..., None] - 3


def _stripes(frames, random):
    return (
        frames + 6 * np.sin(np.arange(frames.shape[1]) * 2 * np.pi / 5 + random.uniform(0, 6))[:, None, None]
    )


def _towards_mean(axes, kept):
    return lambda frames, random: kept * frames + (1 - kept) * frames.mean(axes, keepdims=True)


def _region(fill):
    """A square with a third of the picture's side, anywhere."""

    def alteration(frames, random):
        side = min(frames.shape[1:3]) // 3 + 1
        top, left = (random.integers(length - side + 1) for length in frames.shape[1:3])
        region = frames[:, top : top + side, left : left + side]
        region[:] = fill(region, random)
        return frames

    return alteration


def _one_frame(ruin):
    def alteration(frames, random):
        at = random.integers(len(frames))
        frames[at] = ruin(frames[at : at + 1], random)[0]
        return frames

    return alteration


def _static(frames, random):
    return random.uniform(0, 255, frames.shape)


def _latent_noise(frames, random):
    """What a VAE makes of latents that were never denoised: blobs of colour."""
    blobs = _blurred(random.normal(size=frames.shape), 1 + min(frames.shape[1:3]) / 64)
    return 128 + 50 * blobs / blobs.std()


def _far_flat_colour(region, random):
    """Black, or white where the region is dark."""
    return 0 if region.mean() > 100 else 255


HARMLESS = {
    "noise of 1 level": noise(1),
    "moved": moved,
    "rolled, with noise of 1 level": lambda frames, random: noise(1)(
        moved(frames, random, "grid-wrap"), random
    ),
    "zoomed by 4%": _through_pillow(_zoomed),
}
DAMAGE = {
    "blur": lambda frames, random: _blurred(frames, 0.8),
    "sharpening": lambda frames, random: 2 * frames - _blurred(frames, 1),
    "grain": noise(6),
    "grey grain": lambda frames, random: frames + random.normal(0, 7, (*frames.shape[:3], 1)),
    "checkerboard": _checkerboard,
    "grid": _grid,
    "stripes": _stripes,
    "JPEG blocks": _through_pillow(_as_jpeg),
    "banding": lambda frames, random: frames // 16 * 16 + 8,
    "warm cast": lambda frames, random: frames + np.array([6, 0, -6]),
    "green cast": lambda frames, random: frames * np.array([0.96, 1.06, 0.96]),
    "lost contrast": _towards_mean((0, 1, 2), 0.8),
    "washed-out colour": _towards_mean(3, 0.65),
    "darker": lambda frames, random: frames * 0.88,
}
VIDEO_DAMAGE = {
    "flicker": lambda frames, random: frames + random.normal(0, 5, (len(frames), 1, 1, 1)),
    "frozen": lambda frames, random: frames[[len(frames) // 2] * len(frames)],
}
RUIN = {
    "noise": _static,
    "undenoised latents": _latent_noise,
    "near-black": lambda frames, random: frames * 0.05 + random.uniform(0, 3, frames.shape),
    "inverted": lambda frames, random: 255 - frames,
    "a region of noise": _region(_static),
    "a blank region": _region(_far_flat_colour),
    "a grey region": _region(lambda region, random: 128),
    "a region of garbage": _region(_latent_noise),
    "an inverted region": _region(lambda region, random: 255 - region),
}
VIDEO_RUIN = {
    "a frame of noise": _one_frame(_static),
    "a dark frame": _one_frame(RUIN["near-black"]),
    "an inverted frame": _one_frame(RUIN["inverted"]),
}
