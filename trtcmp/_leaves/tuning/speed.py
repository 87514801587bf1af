"""Tells how long a point takes beside the reference: as measured, as estimated, or by its multiply-adds."""

from collections.abc import Sequence
from functools import cache

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._config.precisions import FORMATS
from trtcmp._core.compiler.estimate import Card, NoEstimate, card_for, sample_ms
from trtcmp._leaves.tuning.bases import Base
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.search import Point
from trtcmp._util import hardware


class Speed:
    """The time of each point, as a share of the reference's. `basis` says where the figures come from."""

    def __init__(self, request: TuneRequest, bases: Sequence[Base], steps: int) -> None:
        self._reference, self._steps = request.reference, steps
        self._bases = {base.label: base for base in bases}
        self.measured: dict[Point, float] = {}
        self.card: Card | None = None  # the one that time is estimated for
        self._estimated = cache(self._estimate)
        if self._reference.on_gpu:
            gpu = hardware.find_gpu()
            self.basis = f"Speed-ups were measured on one {gpu.name if gpu else 'GPU'}."
            return
        try:
            self.card = card_for(request.bundle, request.config.gpu)
            for base in bases:
                self._estimated(base.label, 0)
            self.basis = f"Speed-ups are estimated for one {self.card.name}, not measured."
        except NoEstimate as reason:
            self.card = None
            self.basis = f"Speed-ups are counted in multiply-adds, not measured or estimated: {reason}."

    def time(self, point: Point) -> float:
        """Return a point's time. On a GPU, one that has not run yet is predicted from its base's."""
        if point in self.measured:
            return self.measured[point]
        if self.card and not (point.kept and self._bases[point.base].bits == 4):
            every_step, no_step = self._estimated(point.base, point.kept)
            return no_step + (every_step - no_step) * self._share(point)
        base = self._bases[point.base]
        if self.card or Point(point.base) in self.measured:  # no plan tells the time of NVFP4's layers in FP8
            return self._between(self.time(Point(point.base)), point)
        counted = 1 - base.quantized_share() * (1 - 1 / FORMATS[base.variant.precision].rate)
        return self._between(counted / base.variant.ranks, point)

    def work(self, point: Point) -> float:
        """Return a cost that rises with each layer that is kept, even if the base is no faster for them."""
        return self._between(0.5 / self._bases[point.base].variant.ranks, point)

    def _between(self, base_time: float, point: Point) -> float:
        """Move a base's time towards the reference's, by the saving that the point's kept layers give up."""
        base = self._bases[point.base]
        lost = sum(group.saving for group in base.kept_groups(point.kept))
        return (base_time + lost * max(1 / base.variant.ranks - base_time, 0)) * self._share(point)

    def _share(self, point: Point) -> float:
        return point.steps / self._steps if point.steps else 1

    def _estimate(self, label: str, kept: int) -> tuple[float, float]:
        """Estimate the time with every step computed, and with none."""
        assert self.card is not None
        base, card, sampling = self._bases[label], self.card, self._reference.sampling
        bundle, name = base.run_config.bundle, base.run_config.name
        layers = [layer for group in base.kept_groups(kept) for layer in group.ids]
        reference_ms = sample_ms(bundle, REFERENCE, card, sampling=sampling)
        every_ms, none_ms = (
            sample_ms(bundle, name, card, kept=layers, step_share=share, sampling=sampling)
            for share in (1, 0)
        )
        return every_ms / reference_ms, none_ms / reference_ms
