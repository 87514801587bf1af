"""The sizes that the engines serve, and the one among them that suits an edit's picture."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trtcmp._leaves.server.refusals import Refusal

Size = tuple[int, int]  # width and height

_MAX_STRETCH = 1.05  # how far a picture's proportions may change on their way into the shape range


def spelt(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def same_proportions(one: Size, other: Size) -> bool:
    """Tell whether scaling a picture from one size to the other would hardly stretch it."""
    return 1 / _MAX_STRETCH <= one[0] * other[1] / (one[1] * other[0]) <= _MAX_STRETCH


@dataclass(frozen=True)
class ServedSizes:
    """The engines' shape ranges. The model takes sides that are multiples of `step`.

    A video's length is one frame and then any number of `frame_step`.
    """

    widths: tuple[int, int]
    heights: tuple[int, int]
    step: int = 1
    frames: tuple[int, int] | None = None  # None for images
    frame_step: int = 1

    def __str__(self) -> str:
        least, most = (spelt((self.widths[end], self.heights[end])) for end in (0, 1))
        return least if least == most else f"{least} to {most}"

    def parse(self, text: str) -> Size:
        """Read WIDTHxHEIGHT, and refuse a size outside the shape ranges."""
        if match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", text):
            width, height = map(int, match.groups())
            if self.widths[0] <= width <= self.widths[1] and self.heights[0] <= height <= self.heights[1]:
                return width, height
        raise Refusal(400, f"size is {text!r:.80}, but the engines serve {self}.", "size")

    def lengths(self) -> Sequence[int]:
        """Return the numbers of frames that a video can have."""
        assert self.frames is not None
        least, most = self.frames
        return range(least + (1 - least) % self.frame_step, most + 1, self.frame_step) or [least]

    def nearest(self, picture: Size) -> Size | None:
        """Return the served size that is nearest to a picture's, or None if all would stretch it."""
        sides = list(zip(picture, (self.widths, self.heights), strict=True))
        least_scale = max(least / side for side, (least, _) in sides)
        most_scale = min(most / side for side, (_, most) in sides)
        if least_scale > most_scale * _MAX_STRETCH:
            return None
        scale = min(max(least_scale, 1), most_scale)
        width, height = (
            min(max(math.floor(side * scale / self.step + 0.5) * self.step, least), most)
            for side, (least, most) in sides
        )
        return width, height
