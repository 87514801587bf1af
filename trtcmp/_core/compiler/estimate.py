"""A call's time on a named card, worked out from a plan's kernels and the card's peaks. Never a measurement.

Each kernel takes as long as its arithmetic or its memory traffic, whichever is longer, plus a launch.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod, sqrt
from typing import NamedTuple

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Component, ComponentInfo, Layer
from trtcmp._config.precisions import BF16, FORMATS, FP8, FP16, PRECISIONS, Format
from trtcmp._core.compiler.kernels import Listing, stored_listing, why_no_listing
from trtcmp._core.graph.collectives import OPERATOR
from trtcmp._util.errors import InputError
from trtcmp._util.hardware import RTX
from trtcmp._util.records import Record


class Link(NamedTuple):
    name: str
    gb_per_s: float  # each way


_PCIE_4, _PCIE_5 = Link("PCIe 4 x16", 32), Link("PCIe 5 x16", 64)


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    fp16_tflops: float  # dense
    memory_gb_per_s: float
    link: Link  # to another card
    geforce: bool = False  # whose floating-point rates halve when products accumulate in FP32


# The first of each compute capability stands for it in `tune`.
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
class Case:
    """The shares of the peaks that kernels reach."""

    arithmetic: float
    memory: float
    launch_ms: float
    halved_on_geforce: tuple[Format, ...]


# The best is what a lone large product reaches. The worst is half of that: small tiles, softmax, throttling.
BEST = Case(0.8, 0.9, 0.001, (BF16, FP8))
WORST = Case(0.4, 0.45, 0.004, (BF16, FP8, FP16))


class Scaling(Record):
    ranks: int
    link: str  # which is assumed
    link_gb_per_s: float
    exchange_ms: float  # of `call_ms`
    speedup: float  # over the same kernels with all the tokens, on one card


class Estimate(Record):
    """Of the denoiser's call; where there are several, of the mean call in a sample."""

    gpu: str
    call_ms: float  # the geometric mean of the ends
    low_ms: float
    high_ms: float
    speedup: float | None  # over the reference
    basis: str
    scaling: Scaling | None = None  # of a split variant


class NoEstimate(Exception):
    pass


def find_card(name: str) -> Card:
    cards = {_FILLER.sub("", card.name.lower()): card for card in CARDS}
    if card := cards.get(_FILLER.sub("", name.lower())):
        return card
    raise InputError(
        f"--gpu is {name!r}, whose peaks are not known. Give one of {', '.join(c.name for c in CARDS)}."
    )


def module_times_ms(
    listing: Listing, layers: Mapping[str, Layer], card: Card, case: Case
) -> dict[str, float]:
    """Layers that share a product split its time by their multiply-adds."""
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
    """That of the card's own target if there is one, and the target that it is of."""
    if component.precision and card.capability < PRECISIONS[component.precision].oldest_gpu:
        raise NoEstimate(f"the {card.name} has no {component.precision.upper()}")
    own = (plan for plan in component.plans if plan.target == f"sm{card.capability}" and plan.listing)
    plan = next(own, component.current_plan)
    if plan is None or (listing := stored_listing(bundle, plan)) is None:
        raise NoEstimate(why_no_listing(plan))
    portable = plan.oldest_gpu and plan.compiler == RTX
    return listing, "the newest GPU that the plan serves" if portable else plan.target


def _call_ms(listing: Listing, part: ComponentInfo, component: Component, card: Card, case: Case) -> float:
    computing_ms = sum(module_times_ms(listing, part.layers_of(component), card, case).values())
    return computing_ms + _exchange_ms(listing, part, component, card, case)


def _exchange_ms(
    listing: Listing, part: ComponentInfo, component: Component, card: Card, case: Case
) -> float:
    """The collectives, and rank 0's inputs to each other rank. Neither overlaps any work."""
    if not (split := component.split):
        return 0.0
    sent_bytes = split.exchanged_bytes / split.ranks + split.input_bytes * (split.ranks - 1)
    return sent_bytes / (card.link.gb_per_s * 1e6 * case.memory)


def _unsplit_ms(listing: Listing, part: ComponentInfo, component: Component, card: Card, case: Case) -> float:
    kernels = tuple(
        kernel.with_(activation_bytes=(kernel.activation_bytes or 0) * component.ranks)
        for kernel in listing.kernels
        if OPERATOR not in kernel.name
    )
    return sum(module_times_ms(listing.with_(kernels=kernels), part.layers, card, case).values())


def estimate(bundle: Bundle, variant: str, card: Card) -> Estimate:
    denoisers = {part: each for part, each in bundle.manifest.recorded.items() if each.role == "denoiser"}
    calls = sum(each.calls_per_sample for each in denoisers.values())

    def ends_ms(name: str, time_ms: Callable[..., float] = _call_ms) -> tuple[float, float, str]:
        low = high = 0.0
        for part, each in reversed(denoisers.items()):
            component = bundle.manifest.variants[name].components[part]
            listing, target = listing_for(bundle, component, card)
            low += time_ms(listing, each, component, card, BEST) * each.calls_per_sample / calls
            high += time_ms(listing, each, component, card, WORST) * each.calls_per_sample / calls
        return low, high, target

    low_ms, high_ms, target = ends_ms(variant)
    scaling = None
    if (ranks := bundle.manifest.variants[variant].ranks) > 1:
        exchange_ms, whole_ms = (
            sqrt(prod(ends_ms(variant, each)[:2])) for each in (_exchange_ms, _unsplit_ms)
        )
        (link, rate), gain = card.link, whole_ms / sqrt(low_ms * high_ms)
        scaling = Scaling(ranks=ranks, link=link, link_gb_per_s=rate, exchange_ms=exchange_ms, speedup=gain)
    try:
        theirs = ends_ms(REFERENCE)
        speedup = sqrt(theirs[0] * theirs[1] / (low_ms * high_ms))
    except NoEstimate:
        speedup = None
    if speedup and (skipping := bundle.manifest.variants[variant].skipping):
        speedup *= skipping.steps / skipping.computed_steps
    basis = f"An estimate, not a measurement: from the card's peaks and the kernels listed for {target}."
    times = {"call_ms": sqrt(low_ms * high_ms), "low_ms": low_ms, "high_ms": high_ms}
    return Estimate(gpu=card.name, **times, speedup=speedup, basis=basis, scaling=scaling)
