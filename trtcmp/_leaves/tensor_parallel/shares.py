"""Which part of an axis each rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from math import gcd

_ALIGNMENT = 16  # 8-bit kernels need a multiple of this many features


class Unsplittable(Exception):
    """Raised where a node cannot work on a rank's share of its input."""


class Features:
    """Some outputs of a layer, in equal units, of which each rank holds a run.

    Features that meet, as an attention's query and key do, are joined, so that they are divided alike. A
    unit grows until it fits every size that they are seen in. For an attention's that makes it one head.
    """

    def __init__(self, layer: str, outputs: int, start: Fraction, end: Fraction) -> None:
        """They lie from `start` to `end`, as shares of the layer's `outputs`."""
        self.layer, self.start, self.end = layer, start, end
        self.layers, self.units, self.are_heads = {layer}, int(outputs * (end - start)), False
        self._joined_to: Features | None = None

    @property
    def root(self) -> "Features":
        """The one that holds the facts for all that have been joined."""
        return self._joined_to.root if self._joined_to else self

    def join(self, other: "Features") -> None:
        if (mine := self.root) is not (theirs := other.root):
            mine.layers |= theirs.layers
            mine.units, mine.are_heads = gcd(mine.units, theirs.units), mine.are_heads or theirs.are_heads
            theirs._joined_to = mine

    def run_of(self, rank: int, ranks: int) -> tuple[Fraction, Fraction]:
        """Return where a rank's units start and end. If `ranks` does not divide them, some get one more."""
        units = self.root.units
        if not self.root.are_heads and units % _ALIGNMENT == 0 and units >= _ALIGNMENT * ranks:
            units //= _ALIGNMENT
        return Fraction(-(-rank * units // ranks), units), Fraction(-(-(rank + 1) * units // ranks), units)


Sections = tuple[tuple[Fraction, Features], ...]


@dataclass(frozen=True)
class Sharding:
    """How a tensor is divided among the ranks."""

    axis: int  # counted from the end, so it is negative
    # The axis is made of these, each with its share of the length. Every rank holds a part of each.
    sections: Sections
    repeats: int = (
        1  # how often they follow each other, as they do where the batch and the heads share an axis
    )

    def along(self, axis: int) -> "Sharding":
        return replace(self, axis=axis)

    def seen_at(self, size: int) -> None:
        """Note that the axis has this length in some tensor, which no unit may then straddle."""
        for share, features in self.sections:
            if (length := share * size / self.repeats).denominator != 1:
                raise Unsplittable
            features.root.units = gcd(features.root.units, int(length))

    def join(self, other: "Sharding") -> None:
        """Divide another tensor as this one is divided."""
        if (self.axis, [s for s, _ in self.sections]) != (other.axis, [s for s, _ in other.sections]):
            raise Unsplittable
        for (_, mine), (_, theirs) in zip(self.sections, other.sections, strict=True):
            mine.join(theirs)

    def spans(self) -> Iterator[tuple[Fraction, Fraction, Features]]:
        """Yield where each section starts and ends, as shares of the axis."""
        start = Fraction()
        for share, features in self.sections:
            yield start, (start := start + share), features

    def between(self, start: Fraction, end: Fraction) -> "Sharding":
        """Return the sharding of a slice, whose bounds must be those of sections."""
        inside = [(b - a, features) for a, b, features in self.spans() if start <= a and b <= end]
        if not inside or sum(share for share, _ in inside) != end - start:
            raise Unsplittable
        return Sharding(self.axis, tuple((share / (end - start), features) for share, features in inside))

    def ranges(self, size: int, rank: int, ranks: int) -> tuple[tuple[int, int], ...]:
        """Return the ranges of indices that a rank holds, of an axis of this length."""
        return tuple(
            (int(size * (start + (end - start) * first)), int(size * (start + (end - start) * last)))
            for start, end, features in self.spans()
            for first, last in [features.run_of(rank, ranks)]
        )
