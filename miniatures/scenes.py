"""Drawn scenes of two coloured shapes, their captions, and a check that a picture shows its caption."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

SIDE = 32
COLOURS = {
    "red": (225, 45, 45),
    "green": (50, 195, 70),
    "blue": (55, 90, 235),
    "yellow": (240, 215, 50),
    "cyan": (50, 210, 220),
    "purple": (195, 60, 215),
}
SHAPES = ("circle", "square", "triangle")
RELATIONS = ("beside", "above")  # the first shape is on the left, or on top
_SUBPIXELS = 4  # along each side of a pixel, for smooth edges
_COLOUR_REACH = 70  # a pixel this close to a colour, in RGB, belongs to the shape of that colour


class Scene(NamedTuple):
    first_colour: str
    first_shape: str
    relation: str
    second_colour: str
    second_shape: str

    @property
    def caption(self):
        return "a {} {} {} a {} {}".format(*self)

    @classmethod
    def from_caption(cls, caption):
        return cls(*(word for word in caption.split() if word != "a"))


def _all_scenes():
    combinations = itertools.product(COLOURS, SHAPES, RELATIONS, COLOURS, SHAPES)
    scenes = [scene for scene in map(Scene._make, combinations) if scene.first_colour != scene.second_colour]
    return [scenes[index] for index in np.random.default_rng(0).permutation(len(scenes))]


UNSEEN_SCENES, TRAINING_SCENES = _all_scenes()[:128], _all_scenes()[128:]


def _coverage(shape, row, column, radius):
    """The share of each pixel that a shape with this centre of mass covers."""
    fine = (np.arange(SIDE * _SUBPIXELS) + 0.5) / _SUBPIXELS
    down, right = (fine[:, None] - row) / radius, (fine[None] - column) / radius
    if shape == "circle":
        inside = down**2 + right**2 < 1
    elif shape == "square":
        inside = np.maximum(abs(down), abs(right)) < 0.9
    else:
        inside = (down < 2 / 3) & (abs(right) < (down + 4 / 3) * 0.55)
    return inside.reshape(SIDE, _SUBPIXELS, SIDE, _SUBPIXELS).mean((1, 3))


def draw(scene, random, pale=False):
    """The scene as uint8 (SIDE, SIDE, 3). Sizes, places and the background's shade are left to chance."""
    corners = random.uniform(*((195, 235) if pale else (15, 75)), (2, 2, 1)) + random.uniform(-10, 10, 3)
    pixels = ndimage.zoom(corners, (SIDE / 2, SIDE / 2, 1), order=1)
    for colour, shape, along in ((*scene[:2], 8.5), (*scene[3:], 23.5)):
        place = along + random.uniform(-1.5, 1.5), random.uniform(9, 23)
        row, column = place if scene.relation == "above" else place[::-1]
        covered = _coverage(shape, row, column, random.uniform(4.5, 6.5))[..., None]
        pixels += covered * (np.add(COLOURS[colour], random.uniform(-12, 12, 3)) - pixels)
    return pixels.round().clip(0, 255).astype(np.uint8)


def _find(pixels, colour):
    """The shape of this colour and its centre, or None if there is no such shape."""
    mask = np.linalg.norm(pixels.astype(float) - COLOURS[colour], axis=-1) < _COLOUR_REACH
    if mask.sum() < 15:
        return None
    centre = np.add(ndimage.center_of_mass(mask), 0.5)
    misfits = {
        shape: min(abs(_coverage(shape, *centre, radius) - mask).sum() for radius in np.arange(3, 8, 0.25))
        for shape in SHAPES
    }
    return min(misfits, key=misfits.get), centre


def shows(pixels, caption):
    """Whether a picture has both of the caption's shapes, in their colours and in their places."""
    scene, pixels = Scene.from_caption(caption), np.asarray(pixels)
    first, second = _find(pixels, scene.first_colour), _find(pixels, scene.second_colour)
    if not first or not second or (first[0], second[0]) != (scene.first_shape, scene.second_shape):
        return False
    axis = 0 if scene.relation == "above" else 1
    return bool(first[1][axis] < SIDE * 0.4 and second[1][axis] > SIDE * 0.6)
