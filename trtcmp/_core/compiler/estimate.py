"""Estimates a call's time on a named card, from a plan's kernels and the card's peak rates.

Each kernel takes as long as its arithmetic or its memory traffic, whichever is longer, plus a launch.
The result is never a measurement.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Component, ComponentInfo, Layer, Variant
from trtcmp._config.precisions import BF16, FORMATS, FP8, FP16, PRECISIONS, Format
from trtcmp._core.compiler.kernels import Listing, stored_listing, why_no_listing
from trtcmp._core.graph.collectives import OPERATOR
from trtcmp._util.errors import InputError
from trtcmp._util.hardware import RTX
from trtcmp._util.records import Record


class Link(NamedTuple):
    """A connection between two cards."""

    name: str
    gb_per_s: float  # each way


_PCIE_4, _PCIE_5 = Link("PCIe 4 x16", 32), Link("PCIe 5 x16", 64)


@dataclass(frozen=True)
class Card:
    """A GPU model and its published peak rates."""

    name: str
    capability: int
    fp16_tflops: float  # dense
    memory_gb_per_s: float
    link: Link  # to another card
    geforce: bool = False  # whose floating-point rates halve when products accumulate in FP32


# The first card of each compute capability stands for that target in `tune` and `compare`.
CARDS = (
    Card("A100", 80, 312, 2000, Link("NVLink 3", 300)),
    Card("A10", 86, 125, 600, _PCIE_4),
    Card("L40S", 89, 366, 864, _PCIE_4),
    Card("RTX 6000 Ada", 89, 364, 960, _PCIE_4),
    Card("RTX 4090", 89, 330, 1008, _PCIE_4, geforce=True),
    Card("H100", 90, 989, 3350, Link("NVLink 4", 450)),
    Card("H200", 90, 989, 4800, Link("NVLink 4", 450)),
    Card("B200", 100, 2250, 8000, Link("NVLink 5", 900)),
    Card("RTX 5090", 120, 419, 1792, _PCIE_5, geforce=True),
)
_FILLER = re.compile(r"nvidia|geforce|rtx|generation|[\W_]")


@dataclass(frozen=True)
class Efficiency:
    """How much of a card's peak rates the kernels are assumed to reach."""

    arithmetic: float
    memory: float
    launch_ms: float
    halved_on_geforce: tuple[Format, ...]


# The best is what a lone large product reaches. The worst is half of that: small tiles, softmax, throttling.
BEST = Efficiency(0.8, 0.9, 0.001, (BF16, FP8))
WORST = Efficiency(0.4, 0.45, 0.004, (BF16, FP8, FP16))


class Scaling(Record):
    """What a split variant gains from its ranks."""

    ranks: int
    link: str  # which is assumed
    link_gb_per_s: float
    exchange_ms: float  # of `call_ms`
    speedup: float  # over the same kernels with all the tokens, on one card


class Estimate(Record):
    """The time of a denoiser's call. With several denoisers, it is the mean over a sample's calls."""

    gpu: str
    call_ms: float  # the geometric mean of the next two
    low_ms: float
    high_ms: float
    speedup: float | None  # over the reference
    basis: str
    scaling: Scaling | None = None  # of a split variant


class NoEstimate(Exception):
    """Raised with the reason that a variant's time cannot be estimated."""


class _Bounds(NamedTuple):
    """A time in the best and the worst case, and the target of the listing that it was worked out from."""

    low_ms: float
    high_ms: float
    target: str

    @property
    def middle_ms(self) -> float:
        return sqrt(self.low_ms * self.high_ms)


_Timer = Callable[[Listing, ComponentInfo, Component, Card, Efficiency], float]


def find_card(name: str) -> Card:
    """Look up a card by name, whatever the case, punctuation or brand words."""
    cards = {_FILLER.sub("", card.name.lower()): card for card in CARDS}
    if card := cards.get(_FILLER.sub("", name.lower())):
        return card
    raise InputError(
        f"--gpu is {name!r}, whose peaks are not known. Give one of {', '.join(c.name for c in CARDS)}."
    )


def module_times_ms(
    listing: Listing, layers: Mapping[str, Layer], card: Card, case: Efficiency
) -> dict[str, float]:
    """Estimate each module's time. Layers that share a kernel split its time by their multiply-adds."""
    runs = Counter(name for kernel in listing.kernels for name in kernel.multiplies)
    times_ms: dict[str, float] = defaultdict(float)
    for kernel in listing.kernels:
        if kernel.activation_bytes is None:
            raise NoEstimate("the plan has shape ranges, so its listing has no sizes")
        macs = {name: layers[name].macs / runs[name] for name in kernel.multiplies if name in layers}
        number = FORMATS.get(kernel.precision, FP16)
        rate = number.rate / (2 if card.geforce and number in case.halved_on_geforce else 1)
        arithmetic_ms = 2 * sum(macs.values()) / (card.fp16_tflops * 1e9 * rate * case.arithmetic)
        moved_bytes = kernel.activation_bytes + (kernel.weight_bytes or 0)
        memory_ms = moved_bytes / (card.memory_gb_per_s * 1e6 * case.memory)
        time_ms = max(arithmetic_ms, memory_ms) + case.launch_ms
        weights = {name: macs.get(name) or 1 for name in kernel.modules}
        for name, weight in weights.items():
            times_ms[name] += time_ms * weight / sum(weights.values())
    return times_ms


def listing_for(bundle: Bundle, component: Component, card: Card) -> tuple[Listing, str]:
    """Return the listing to estimate from, which is for the card's target if possible, and its target."""
    if component.precision and card.capability < PRECISIONS[component.precision].oldest_gpu:
        raise NoEstimate(f"the {card.name} has no {component.precision.upper()}")
    for_card = (plan for plan in component.plans if plan.target == f"sm{card.capability}" and plan.listing)
    plan = next(for_card, component.current_plan)
    if plan is None or (listing := stored_listing(bundle, plan)) is None:
        raise NoEstimate(why_no_listing(plan))
    portable = plan.oldest_gpu and plan.compiler == RTX
    return listing, "the newest GPU that the plan serves" if portable else plan.target


def _call_ms(
    listing: Listing, info: ComponentInfo, component: Component, card: Card, case: Efficiency
) -> float:
    computing_ms = sum(module_times_ms(listing, info.layers_of(component), card, case).values())
    return computing_ms + _exchange_ms(listing, info, component, card, case)


def _exchange_ms(
    listing: Listing, info: ComponentInfo, component: Component, card: Card, case: Efficiency
) -> float:
    """Time the collectives, and rank 0's sending of inputs to the other ranks. Neither overlaps any work."""
    if not (split := component.split):
        return 0.0
    sent_bytes = split.exchanged_bytes / split.ranks + split.input_bytes * (split.ranks - 1)
    return sent_bytes / (card.link.gb_per_s * 1e6 * case.memory)


def _unsharded_ms(
    listing: Listing, info: ComponentInfo, component: Component, card: Card, case: Efficiency
) -> float:
    """Time a split plan's kernels as if one card ran them on all the tokens, with no collectives."""
    kernels = tuple(
        kernel.with_(activation_bytes=(kernel.activation_bytes or 0) * component.ranks)
        for kernel in listing.kernels
        if OPERATOR not in kernel.name
    )
    return sum(module_times_ms(listing.with_(kernels=kernels), info.layers, card, case).values())


def estimate(bundle: Bundle, variant: str, card: Card) -> Estimate:
    """Estimate a variant's denoiser call on a card, or raise NoEstimate with the reason."""
    variants = bundle.manifest.variants
    denoisers = {name: info for name, info in bundle.manifest.recorded.items() if info.role == "denoiser"}
    calls = sum(info.calls_per_sample for info in denoisers.values())

    def bounds(variant_name: str, time_ms: _Timer = _call_ms) -> _Bounds:
        low_ms = high_ms = 0.0
        for name, info in reversed(denoisers.items()):  # so that the target is the first denoiser's
            component = variants[variant_name].components[name]
            listing, target = listing_for(bundle, component, card)
            low_ms += time_ms(listing, info, component, card, BEST) * info.calls_per_sample / calls
            high_ms += time_ms(listing, info, component, card, WORST) * info.calls_per_sample / calls
        return _Bounds(low_ms, high_ms, target)

    call, scaling = bounds(variant), None
    if variants[variant].ranks > 1:
        scaling = Scaling(
            ranks=variants[variant].ranks,
            link=card.link.name,
            link_gb_per_s=card.link.gb_per_s,
            exchange_ms=bounds(variant, _exchange_ms).middle_ms,
            speedup=bounds(variant, _unsharded_ms).middle_ms / call.middle_ms,
        )
    try:
        speedup = bounds(REFERENCE).middle_ms / (call.middle_ms * computed_share(variants[variant]))
    except NoEstimate:
        speedup = None
    return Estimate(
        gpu=card.name,
        call_ms=call.middle_ms,
        low_ms=call.low_ms,
        high_ms=call.high_ms,
        speedup=speedup,
        basis=(
            f"An estimate, not a measurement: from the card's peaks and the kernels listed for {call.target}."
        ),
        scaling=scaling,
    )


def computed_share(variant: Variant) -> float:
    """Return the share of the denoising steps at which a variant calls its denoiser."""
    return variant.skipping.computed_steps / variant.skipping.steps if variant.skipping else 1.0
