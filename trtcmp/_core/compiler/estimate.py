"""Estimates a call's time on a named card, from a plan's kernels and the card's peak rates.

Each kernel takes as long as its arithmetic or its memory traffic, whichever is longer, plus a launch.
The result is never a measurement.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod, sqrt
from statistics import geometric_mean
from typing import NamedTuple

from pydantic import Field

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Component, ComponentInfo, Layer, Manifest, Plan, Variant
from trtcmp._config.precisions import BF16, FORMATS, FP8, FP16, PRECISIONS, Format
from trtcmp._config.sampling import Sampling
from trtcmp._core.compiler.kernels import Kernel, LayerId, Listing, stored_listing, why_no_listing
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

    @property
    def target(self) -> str:
        return f"sm{self.capability}"


# The first card of each compute capability stands for that target in `tune` and `compare`.
CARDS = (
    Card("T4", 75, 65, 320, Link("PCIe 3 x16", 16)),
    Card("A100", 80, 312, 2000, Link("NVLink 3", 300)),
    Card("A10", 86, 125, 600, _PCIE_4),
    Card("L40S", 89, 366, 864, _PCIE_4),
    Card("L4", 89, 121, 300, _PCIE_4),  # its data sheet gives 242 TFLOPS, which is with sparsity
    Card("RTX 6000 Ada", 89, 364, 960, _PCIE_4),
    Card("RTX 4090", 89, 330, 1008, _PCIE_4, geforce=True),
    Card("H100", 90, 989, 3350, Link("NVLink 4", 450)),
    Card("H200", 90, 989, 4800, Link("NVLink 4", 450)),
    Card("B200", 100, 2250, 8000, Link("NVLink 5", 900)),
    Card("RTX 5090", 120, 419, 1792, _PCIE_5, geforce=True),
)
_STAGES = {"text_encoder": "text_encoding", "denoiser": "loop", "vae_decoder": "decoding"}  # by role
_LEAST_TRACED_SHARE = 0.95  # of the multiply-adds. Any that are not traced would seem to take no time.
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
    speedup: float  # over the same kernels with all the tokens and weights, on one card
    memory_bytes: tuple[int, ...] = ()  # of each rank's denoisers: their plans, swappable weights and scratch


class Estimate(Record):
    """The time of a denoiser's call. With several denoisers, it is the mean over a sample's calls."""

    gpu: str
    call_ms: float  # the geometric mean of the next two
    low_ms: float
    high_ms: float
    speedup: float | None  # over the reference
    basis: str
    scaling: Scaling | None = None  # of a split variant
    # These two are of a whole request, and are known only if the text encoders and the decoder are engines.
    stages_ms: dict[str, float] = Field(default_factory=dict)  # text_encoding, loop and decoding
    request_speedup: float | None = None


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


def find_card(name: str) -> Card:
    """Look up a card by name, whatever the case, punctuation or brand words."""
    cards = {_plain_name(card.name): card for card in CARDS}
    if card := cards.get(_plain_name(name)):
        return card
    raise InputError(
        f"--gpu is {name!r}, whose peaks are not known. Give one of {', '.join(c.name for c in CARDS)}."
    )


def card_for(bundle: Bundle, name: str | None = None) -> Card:
    """Return the card that --gpu names, or else one that the bundle's plans are for."""
    if name is not None:
        return find_card(name)
    variants = bundle.manifest.variants.values()
    return card_for_plans(graph.current_plan for variant in variants for graph in variant.components.values())


def card_for_plans(plans: Iterable[Plan | None]) -> Card:
    """Return one card for all the plans, so that they can be compared: one of their newest target.

    It is the card that a plan was compiled on, if that one's peak rates are known.
    """
    compiled_on = {(plan.target, _plain_name(plan.card or "")) for plan in plans if plan}
    if not (targets := {target for target, _ in compiled_on}):
        raise NoEstimate(why_no_listing(None))
    if not (cards := [card for card in CARDS if card.target in targets]):
        raise NoEstimate(f"the peak rates of no {' or '.join(sorted(targets))} card are known")
    return max(
        cards, key=lambda card: (card.capability, (card.target, _plain_name(card.name)) in compiled_on)
    )


def _plain_name(name: str) -> str:
    return _FILLER.sub("", name.lower())


def module_times_ms(
    listing: Listing, layers: Mapping[str, Layer], card: Card, case: Efficiency
) -> dict[str, float]:
    """Estimate each module's time. Layers that share a kernel split its time by their multiply-adds."""
    runs = Counter(name for kernel in listing.kernels for name in kernel.multiplies)
    times_ms: dict[str, float] = defaultdict(float)
    for kernel in listing.kernels:
        if kernel.activation_bytes is None:
            raise NoEstimate("the plan's listing has no sizes; `trtcmp compile --force` lists it again")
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
    if component.foreign and component.foreign.traced_share < _LEAST_TRACED_SHARE:
        raise NoEstimate("the kernels of another tool's file could not be traced to the model's layers")
    for_card = (plan for plan in component.plans if plan.target == card.target and plan.listing)
    plan = next(for_card, component.current_plan)
    if plan is None or (listing := stored_listing(bundle, plan)) is None:
        raise NoEstimate(why_no_listing(plan))
    portable = plan.oldest_gpu and plan.compiler == RTX
    return listing, "the newest GPU that the plan serves" if portable else plan.target


@dataclass(frozen=True)
class _Call:
    """One call of a plan, which can be timed in either case. A split plan's figures are one rank's."""

    listing: Listing
    target: str  # of the listing
    card: Card
    component: Component
    recorded: ComponentInfo
    batch_ratio: float  # the batch, over the bundle's own
    pixel_ratio: float  # the same for the pixels of all frames

    @classmethod
    def of(
        cls,
        bundle: Bundle,
        variant: str,
        name: str,
        card: Card,
        sampling: Sampling | None,
        part: Component | None = None,
    ) -> "_Call":
        manifest = bundle.manifest
        component, recorded = part or manifest.variants[variant].components[name], manifest.recorded[name]
        pixel_sizes = () if recorded.role == "text_encoder" else ("height", "width", "num_frames")
        ratios = (size_ratio(manifest, sampling, sizes) for sizes in (("batch_size",), pixel_sizes))
        return cls(*listing_for(bundle, component, card), card, component, recorded, *ratios)

    def total_ms(self, case: Efficiency) -> float:
        times_ms = self._times_ms(self.listing.kernels, self.recorded.layers_of(self.component), 1, case)
        return sum(times_ms.values()) + self.exchange_ms(case)

    def exchange_ms(self, case: Efficiency) -> float:
        """Time the collectives, and rank 0's sending of inputs to the others. Neither overlaps any work."""
        if not (split := self.component.split):
            return 0.0
        sent_bytes = split.exchanged_bytes / split.ranks + split.input_bytes * (split.ranks - 1)
        return (
            sent_bytes * self.batch_ratio * self.pixel_ratio / (self.card.link.gb_per_s * 1e6 * case.memory)
        )

    def unsharded_ms(self, case: Efficiency) -> float:
        return sum(self.unsharded_by_module_ms(case).values())

    def unsharded_by_module_ms(self, case: Efficiency) -> dict[str, float]:
        """Time the kernels as if one card ran them on all the tokens and weights, with no collectives."""
        kernels = [kernel for kernel in self.listing.kernels if OPERATOR not in kernel.name]
        if (ranks := self.component.tensor_ranks) > 1:  # only the products are taken to grow
            kernels = [_enlarged(kernel, ranks) if kernel.multiplies else kernel for kernel in kernels]
        layers = self.recorded.layers if self.component.split else self.recorded.layers_of(self.component)
        return self._times_ms(kernels, layers, self.component.ranks // ranks, case)

    def _times_ms(
        self, kernels: Iterable[Kernel], layers: Mapping[str, Layer], shards: int, case: Efficiency
    ) -> dict[str, float]:
        """Time the kernels at this call's size. Attention's work grows with the square of the pixels."""
        if (ratio := self.batch_ratio * self.pixel_ratio) * shards != 1:
            kernels = (
                kernel.with_(activation_bytes=size and round(size * ratio * shards))
                for kernel in kernels
                for size in [kernel.activation_bytes]
            )
        if (self.batch_ratio, self.pixel_ratio) != (1, 1):
            layers = {
                name: layer.with_(
                    macs=round(layer.macs * ratio * self.pixel_ratio ** (layer.kind == "attention"))
                )
                for name, layer in layers.items()
            }
        return module_times_ms(Listing(kernels=tuple(kernels), scratch_bytes=None), layers, self.card, case)


def _enlarged(kernel: Kernel, factor: int) -> Kernel:
    activations, weights = (size and size * factor for size in (kernel.activation_bytes, kernel.weight_bytes))
    return kernel.with_(activation_bytes=activations, weight_bytes=weights)


def _memory_of_rank(bundle: Bundle, variant: Variant, rank: int, card: Card) -> int:
    total = 0
    for graph in (component.on_rank(rank) for component in variant.components.values() if component.split):
        total += sum(bundle.manifest.files[plan.path].bytes for plan in filter(None, [graph.current_plan]))
        total += graph.signature.swappable_bytes + (listing_for(bundle, graph, card)[0].scratch_bytes or 0)
    return total


def size_ratio(manifest: Manifest, sampling: Sampling | None, sizes: Iterable[str]) -> float:
    """Return the product of these sizes of a sampling, over that of the bundle's own."""
    pairs = ((getattr(sampling, size, None), getattr(manifest.sampling, size)) for size in sizes)
    return prod(served / built for served, built in pairs if served and built)


def estimate(bundle: Bundle, variant: str, card: Card, sampling: Sampling | None = None) -> Estimate:
    """Estimate a variant's denoiser call on a card, or raise NoEstimate with the reason.

    With `sampling`, the kernels are scaled from the bundle's own size to that one.
    """
    variants = bundle.manifest.variants
    denoisers = {name: info for name, info in bundle.manifest.recorded.items() if info.role == "denoiser"}
    calls = sum(info.calls_per_sample for info in denoisers.values())

    def bounds(variant_name: str, time_ms: Callable[[_Call, Efficiency], float] = _Call.total_ms) -> _Bounds:
        low_ms = high_ms = 0.0
        for name, info in reversed(denoisers.items()):  # so that the target is the first denoiser's
            call = _Call.of(bundle, variant_name, name, card, sampling)
            low_ms += time_ms(call, BEST) * info.calls_per_sample / calls
            high_ms += time_ms(call, WORST) * info.calls_per_sample / calls
        return _Bounds(low_ms, high_ms, call.target)

    call, scaling = bounds(variant), None
    if variants[variant].ranks > 1:
        scaling = Scaling(
            ranks=variants[variant].ranks,
            link=card.link.name,
            link_gb_per_s=card.link.gb_per_s,
            exchange_ms=bounds(variant, _Call.exchange_ms).middle_ms,
            speedup=bounds(variant, _Call.unsharded_ms).middle_ms / call.middle_ms,
            memory_bytes=tuple(
                _memory_of_rank(bundle, variants[variant], rank, card)
                for rank in range(variants[variant].ranks)
            ),
        )
    try:
        speedup = bounds(REFERENCE).middle_ms / (call.middle_ms * computed_share(variants[variant]))
    except NoEstimate:
        speedup = None
    stages, request_speedup = {}, None
    if _is_all_engines(bundle.manifest):
        with suppress(NoEstimate):
            stages = stages_ms(bundle, variant, card, sampling)
            request_speedup = sum(stages_ms(bundle, REFERENCE, card, sampling).values()) / sum(
                stages.values()
            )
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
        stages_ms=stages,
        request_speedup=request_speedup,
    )


def _is_all_engines(manifest: Manifest) -> bool:
    """Return whether the model has a decoder, and that and all of its text encoders are engines."""
    encoders = {name for name in manifest.source.files if name.startswith("text_encoder")}
    known = bool(manifest.source.files) or "all" in manifest.layout.components
    return known and {"vae_decoder", *encoders} <= manifest.recorded.keys()


def stages_ms(
    bundle: Bundle,
    variant: str,
    card: Card,
    sampling: Sampling | None = None,
    step_share: float | None = None,
) -> dict[str, float]:
    """Estimate the time of the engine calls in each stage of one batch. No embedding is taken as cached.

    `step_share` is the share of the steps that are computed, by default the variant's own.
    """
    manifest, times_ms = bundle.manifest, dict.fromkeys(_STAGES.values(), 0.0)
    for name, info in manifest.recorded.items():
        for graph in manifest.variants[variant].components[name].graphs_of_one_rank:
            call = _Call.of(bundle, variant, name, card, sampling, graph)
            calls = _calls_per_batch(manifest, info) * (graph.pieces.calls if graph.pieces else 1)
            times_ms[_STAGES[info.role]] += geometric_mean(map(call.total_ms, (BEST, WORST))) * calls
    times_ms["loop"] *= computed_share(manifest.variants[variant]) if step_share is None else step_share
    return times_ms


def _calls_per_batch(manifest: Manifest, info: ComponentInfo) -> float:
    """Count a component's calls with every step computed. Calibration may have recorded fewer steps."""
    steps = manifest.sampling.num_inference_steps
    recorded_steps = manifest.calibration and manifest.calibration.sampling.num_inference_steps
    more_steps = steps / recorded_steps if steps and recorded_steps and info.role == "denoiser" else 1
    return info.calls_per_sample * more_steps


def saved_ms(
    bundle: Bundle, variant: str, card: Card, sampling: Sampling | None = None, case: Efficiency | None = None
) -> dict[LayerId, float]:
    """Estimate the time that quantizing each layer saves in one batch, with every step computed.

    That is its time in the reference's plan less its time in the variant's, and may be negative. Without a
    `case`, each time is the geometric mean of the best and the worst. A split layer saves one rank's share.
    """
    saved, cases = {}, [case] if case else [BEST, WORST]
    for name, component in bundle.manifest.variants[variant].components.items():
        if not component.precision:
            continue
        before, after = (
            list(map(_Call.of(bundle, plan_of, name, card, sampling).unsharded_by_module_ms, cases))
            for plan_of in (REFERENCE, variant)
        )
        calls = _calls_per_batch(bundle.manifest, bundle.manifest.recorded[name])
        for layer in component.quantized:
            if layer in before[0] and layer in after[0]:
                reference_ms, quantized_ms = (
                    geometric_mean(times_ms[layer] for times_ms in plan) for plan in (before, after)
                )
                saved[name, layer] = (reference_ms - quantized_ms) * calls / component.ranks
    return saved


def sample_ms(
    bundle: Bundle,
    variant: str,
    card: Card,
    *,
    kept: Iterable[LayerId] = (),
    step_share: float | None = None,
    sampling: Sampling | None = None,
) -> float:
    """Estimate the time of all the engine calls for one batch, without compiling anything.

    The layers in `kept` are priced as they run in the reference. `step_share` is the share of the steps that
    are computed, by default the variant's own.
    """
    manifest, kept = bundle.manifest, set(kept)
    share = computed_share(manifest.variants[variant]) if step_share is None else step_share
    saved = saved_ms(bundle, variant, card, sampling) if kept else {}
    return sum(stages_ms(bundle, variant, card, sampling, share).values()) + sum(
        saved.get(layer, 0) * (share if manifest.recorded[layer[0]].role == "denoiser" else 1)
        for layer in kept
    )


def computed_share(variant: Variant) -> float:
    """Return the share of the denoising steps at which a variant calls its denoiser."""
    return variant.skipping.computed_steps / variant.skipping.steps if variant.skipping else 1.0
