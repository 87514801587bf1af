"""Reading inpainting masks as image editors and segmenters save them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtcmp._core.inputs.media import open_still, to_rgb
from trtcmp._util.errors import InputError

_HALF = 128  # pipelines repaint where the mask is at least this bright
_MOST_LABELS = 32  # a mask with more levels than this has soft edges, and is not a map of labels


def read_mask(path: Path) -> Image.Image:
    """Read an inpainting mask as a grey image that is white where the image is to be repainted.

    A mask that selects nothing is refused, and so is one whose meaning is unclear.
    """
    with open_still(path) as file:
        image = ImageOps.exif_transpose(file)
        image.info.pop("icc_profile", None)  # a mask's values are not colours
        rgba = np.asarray(image.convert("RGBA")) if image.has_transparency_data else None
        if rgba is not None and rgba[..., 3].min() < _HALF:
            mask = _from_transparency(rgba, path)
        else:
            mask = _from_levels(_levels(image, path), path)
    if mask.max() < _HALF:
        raise _refusal(path, "selects nothing")
    return Image.fromarray(mask)


def _from_transparency(rgba: np.ndarray, path: Path) -> np.ndarray:
    """Select the hole in an image that has a region erased, or else white strokes on an empty layer."""
    alpha = rgba[..., 3]
    painted = rgba[alpha >= _HALF][:, :3]
    if len(painted) and painted.min() >= 250:
        return alpha
    if 0 < len(painted) < alpha.size / 2 and np.ptp(painted, axis=0).max() <= 5:
        raise _refusal(path, "has strokes of one colour on an empty layer, so either part may be meant")
    return 255 - alpha


def _levels(image: Image.Image, path: Path) -> np.ndarray:
    """Return each pixel's brightness from 0 to 255. Beside pure black, any full colour counts as white."""
    if image.mode.startswith("I") and 0 <= (labels := np.asarray(image)).min() <= labels.max() <= 255:
        return labels.astype(np.uint8)  # scaling from 16 bits would round them all to 0
    rgb = to_rgb(image, path)
    brightest = rgb.max(axis=-1)
    return brightest if brightest.min() == 0 else np.array(Image.fromarray(rgb).convert("L"))


def _from_levels(levels: np.ndarray, path: Path) -> np.ndarray:
    """Select a segmenter's one label, such as the 1 in a mask of 0 and 1. Other masks stay as they are."""
    values, areas = np.unique(levels, return_counts=True)
    if values.tolist() == [1] or (len(values) == 2 and values[0] == 0):
        return (levels > 0).astype(np.uint8) * np.uint8(255)
    # Label maps often mark their unlabelled edges with 255, and then only those would be repainted.
    dark_areas = areas[(values > 0) & (values < _MOST_LABELS)]
    is_label_map = values[0] == 0 and len(values) <= _MOST_LABELS
    if is_label_map and dark_areas.max(initial=0) > areas[values >= _HALF].sum():
        raise _refusal(path, f"holds several labels ({', '.join(map(str, values))})")
    return levels


def _refusal(path: Path, problem: str) -> InputError:
    rest = f"{problem}. Save it with the part to repaint in white, and the rest in black."
    return InputError(f"The mask {path} {rest}", option="mask_image", reason=f"The mask {rest}")
