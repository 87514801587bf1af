"""A call's time on a named card, worked out from a plan's kernels and the card's peaks. Never a measurement.

Each kernel takes as long as its arithmetic or its memory traffic, whichever is longer, plus a launch.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt

from trtcmp._bundle.manifest import REFERENCE, Component, Layer
from trtcmp._bundle.store import Bundle
from trtcmp._compiler.kernels import Listing, stored_listing, why_no_listing
from trtcmp._core.errors import InputError
from trtcmp._core.hardware import RTX
from trtcmp._core.records import Record
from trtcmp._formats.precisions import BF16, FORMATS, FP8, FP16, PRECISIONS, Format


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    fp16_tflops: float  # dense
    memory_gb_per_s: float
    geforce: bool = False  # whose floating-point rates halve when products accumulate in FP32


# The first of each compute capability stands for it in `tune`.
CARDS = (
    Card("A100", 80, 312, 2000),
    Card("A10", 86, 125, 600),
    Card("L40S", 89, 366, 864),
    Card("RTX 6000 Ada", 89, 364, 960),
    Card("RTX 4090", 89, 330, 1008, geforce=True),
    Card("H100", 90, 989, 3350),
    Card("H200", 90, 989, 4800),
    Card("B200", 100, 2250, 8000),
    Card("RTX 5090", 120, 419, 1792, geforce=True),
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


class Estimate(Record):
    """Of the denoiser's call; where there are several, of the mean call in a sample."""

    gpu: str
    call_ms: float  # the geometric mean of the ends
    low_ms: float
    high_ms: float
    speedup: float | None  # over the reference
    basis: str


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


def estimate(bundle: Bundle, variant: str, card: Card) -> Estimate:
    denoisers = {part: each for part, each in bundle.manifest.recorded.items() if each.role == "denoiser"}
    calls = sum(each.calls_per_sample for each in denoisers.values())

    def ends_ms(name: str) -> tuple[float, float, str]:
        low = high = 0.0
        for part, each in reversed(denoisers.items()):
            listing, target = listing_for(bundle, bundle.manifest.variants[name].components[part], card)
            best, worst = (module_times_ms(listing, each.layers, card, case) for case in (BEST, WORST))
            low += sum(best.values()) * each.calls_per_sample / calls
            high += sum(worst.values()) * each.calls_per_sample / calls
        return low, high, target

    low_ms, high_ms, target = ends_ms(variant)
    try:
        theirs = ends_ms(REFERENCE)
        speedup = sqrt(theirs[0] * theirs[1] / (low_ms * high_ms))
    except NoEstimate:
        speedup = None
    if speedup and (skipping := bundle.manifest.variants[variant].skipping):
        speedup *= skipping.steps / skipping.computed_steps
    basis = f"An estimate, not a measurement: from the card's peaks and the kernels listed for {target}."
    times = {"call_ms": sqrt(low_ms * high_ms), "low_ms": low_ms, "high_ms": high_ms}
    return Estimate(gpu=card.name, **times, speedup=speedup, basis=basis)
