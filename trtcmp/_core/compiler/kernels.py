"""The kernels that the compiler chose for a plan, as stored beside it, and what they add up to."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Layer, Plan, Variant
from trtcmp._config.precisions import FLOAT_DTYPES, PRECISIONS, UNKNOWN
from trtcmp._util.records import Record

INPUTS = "(inputs)"  # stands for a module, for the work that comes before any layer


class Kernel(Record):
    name: str
    precision: str  # of its operands
    activation_bytes: int | None  # of its inputs and outputs; None in a plan with shape ranges
    weight_bytes: int | None
    multiplies: tuple[str, ...]  # the layers and attentions whose products it computes
    fused_attention: bool
    # Whose cost it is: those that it multiplies, or else those whose results it works on or inputs it rounds.
    modules: tuple[str, ...]
    time_ms: float | None = None  # from a profile on a GPU


class Listing(Record):
    kernels: tuple[Kernel, ...]  # in the order in which they run
    scratch_bytes: int | None


class AttentionRun(Record):
    fused: bool
    precision: str


class KernelSummary(Record):
    """Counted by the compiler, for one call. Nothing in it is a time."""

    count: int
    activation_bytes: int | None
    scratch_bytes: int | None
    quantized_share: float | None  # of all multiply-adds, attention's included
    attention: dict[str, AttentionRun]
    fallbacks: tuple[str, ...]  # quantized in the graph, but not in the plan


class ModuleKernels(Record):
    """A kernel that several modules share counts for each, and they split its bytes."""

    precision: str  # that it multiplies in
    count: int
    activation_bytes: int | None


def stored_listing(bundle: Bundle, plan: Plan | None) -> Listing | None:
    if plan is None or plan.listing is None:
        return None
    return Listing.model_validate_json(bundle.file(plan.listing).read_bytes())


def why_no_listing(plan: Plan | None) -> str:
    if plan is None:
        return "there is no plan; `trtcmp compile` makes one"
    return "the plan was compiled without a kernel listing; `trtcmp compile` makes it again, with one"


def precisions(listing: Listing) -> dict[str, str]:
    """What each module multiplies in. Of several kernels, one that is not quantized has the last word."""
    found: dict[str, str] = {}
    for kernel in listing.kernels:
        found |= {name: kernel.precision for name in kernel.multiplies if found.get(name) not in FLOAT_DTYPES}
    return found


def fallbacks(listing: Listing, quantized: Iterable[str]) -> tuple[str, ...]:
    ran = precisions(listing)
    return tuple(name for name in quantized if ran.get(name) in FLOAT_DTYPES)


def summarize(listing: Listing, layers: Mapping[str, Layer], quantized: Mapping[str, str]) -> KernelSummary:
    ran = precisions(listing)
    fused = {name for kernel in listing.kernels if kernel.fused_attention for name in kernel.multiplies}
    all_macs = sum(layer.macs for layer in layers.values())
    narrow_macs = sum(layer.macs for name, layer in layers.items() if ran.get(name) in PRECISIONS)
    known = all(ran.get(name, UNKNOWN) != UNKNOWN for name in quantized)
    return KernelSummary(
        count=len(listing.kernels),
        activation_bytes=_total(kernel.activation_bytes for kernel in listing.kernels),
        scratch_bytes=listing.scratch_bytes,
        quantized_share=narrow_macs / all_macs if known and all_macs else None,
        attention={
            name: AttentionRun(fused=name in fused, precision=ran[name])
            for name, layer in layers.items()
            if layer.kind == "attention" and name in ran
        },
        fallbacks=fallbacks(listing, quantized),
    )


def summaries(bundle: Bundle, variant: Variant, plans: Container[str]) -> dict[str, KernelSummary]:
    """By component, of those among `plans` that have a listing."""
    return {
        part: summarize(listing, bundle.manifest.recorded[part].layers_of(component), component.quantized)
        for part, component in variant.components.items()
        for plan in component.plans
        if plan.path in plans and (listing := stored_listing(bundle, plan))
    }


def module_kernels(listing: Listing) -> dict[str, ModuleKernels]:
    shares: dict[str, list[int | None]] = defaultdict(list)
    for kernel in listing.kernels:
        for name in kernel.modules:
            shares[name].append(kernel.activation_bytes and kernel.activation_bytes // len(kernel.modules))
    ran = precisions(listing)
    return {
        name: ModuleKernels(precision=ran.get(name, UNKNOWN), count=len(own), activation_bytes=_total(own))
        for name, own in shares.items()
    }


def _total(sizes: Iterable[int | None]) -> int | None:
    given = list(sizes)
    return None if None in given else sum(filter(None, given))
