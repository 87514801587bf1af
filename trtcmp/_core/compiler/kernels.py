"""The kernels that the compiler chose for a plan, as stored beside it, and what they add up to."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Layer, Manifest, Plan, Variant
from trtcmp._config.precisions import FLOAT_DTYPES, PRECISIONS, UNKNOWN
from trtcmp._util.records import Record

LayerId = tuple[str, str]  # a component, and a module in it

INPUTS = "(inputs)"  # stands for a module, for the work that comes before any layer


class Kernel(Record):
    """One GPU kernel of a plan."""

    name: str
    precision: str  # of its operands
    activation_bytes: int | None  # of its inputs and outputs, at the bundle's own shapes; None if unknown
    weight_bytes: int | None
    multiplies: tuple[str, ...]  # the layers and attentions whose products it computes
    fused_attention: bool
    # The modules that its cost is charged to: those in `multiplies`, or else those whose results it works on
    # or whose inputs it quantizes.
    modules: tuple[str, ...]
    time_ms: float | None = None  # from a profile on a GPU


class Listing(Record):
    """All the kernels of one call of a plan."""

    kernels: tuple[Kernel, ...]  # in the order in which they run
    scratch_bytes: int | None


class AttentionRun(Record):
    """How a plan computes one attention."""

    fused: bool
    precision: str


class KernelSummary(Record):
    """What the compiler's listing adds up to, for one call. It holds counts, and no times."""

    count: int
    activation_bytes: int | None
    scratch_bytes: int | None
    # Shown as the "kernel coverage": the share of all multiply-adds that 8-bit or 4-bit kernels do. Unlike a
    # variant's quantized share, it counts fallbacks and unquantized attention against the graph.
    quantized_share: float | None
    attention: dict[str, AttentionRun]
    fallbacks: tuple[str, ...]  # quantized in the graph, but not in the plan


class ModuleKernels(Record):
    """One module's kernels. A kernel that several modules share counts for each, and they split its bytes."""

    precision: str  # that it multiplies in
    count: int
    activation_bytes: int | None


def macs_shares(manifest: Manifest, variant: Variant) -> dict[LayerId, float]:
    """Return each quantized layer's part of the variant's quantized share, in the order in which they run.

    The keys are (component, layer). The shares are of a sample's multiply-adds in every Conv and Linear layer
    of the quantized components, and in the attentions that are quantized.
    """
    macs = {
        (component_name, name): layer.macs * manifest.recorded[component_name].calls_per_sample
        for component_name, component in variant.components.items()
        for name, layer in manifest.recorded[component_name].layers.items()
        if component.precision and (layer.kind != "attention" or name in component.quantized)
    }
    total = sum(macs.values())
    return {
        (component_name, name): count / total
        for (component_name, name), count in macs.items()
        if name in variant.components[component_name].quantized
    }


def quantized_share(manifest: Manifest, variant: Variant) -> float:
    """Return the share of a variant's multiply-adds that is quantized, as every command shows it."""
    return round(sum(macs_shares(manifest, variant).values()), 9)


def stored_listing(bundle: Bundle, plan: Plan | None) -> Listing | None:
    if plan is None or plan.listing is None:
        return None
    return Listing.model_validate_json(bundle.file(plan.listing).read_bytes())


def why_no_listing(plan: Plan | None) -> str:
    if plan is None:
        return "there is no plan; `trtcmp compile` makes one"
    return "the plan was compiled without a kernel listing; `trtcmp compile` makes it again, with one"


def precisions(listing: Listing) -> dict[str, str]:
    """Return the precision that each module multiplies in. One unquantized kernel makes it unquantized."""
    ran: dict[str, str] = {}
    for kernel in listing.kernels:
        ran |= {name: kernel.precision for name in kernel.multiplies if ran.get(name) not in FLOAT_DTYPES}
    return ran


def fallbacks(listing: Listing, quantized: Iterable[str]) -> tuple[str, ...]:
    """Return the layers that are quantized in the graph, but that the plan runs in 16 or 32 bits."""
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
        activation_bytes=_total([kernel.activation_bytes for kernel in listing.kernels]),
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
    """Summarize each component whose plan is among `plans` and has a listing."""
    return {
        name: summarize(listing, bundle.manifest.recorded[name].layers_of(component), component.quantized)
        for name, component in variant.components.items()
        for plan in component.plans
        if plan.path in plans and (listing := stored_listing(bundle, plan))
    }


def module_kernels(listing: Listing) -> dict[str, ModuleKernels]:
    bytes_by_module: dict[str, list[int | None]] = defaultdict(list)
    for kernel in listing.kernels:
        for name in kernel.modules:
            bytes_by_module[name].append(
                kernel.activation_bytes and kernel.activation_bytes // len(kernel.modules)
            )
    ran = precisions(listing)
    return {
        name: ModuleKernels(
            precision=ran.get(name, UNKNOWN), count=len(sizes), activation_bytes=_total(sizes)
        )
        for name, sizes in bytes_by_module.items()
    }


def _total(sizes: list[int | None]) -> int | None:
    """Add up sizes, unless one of them is unknown."""
    return None if None in sizes else sum(filter(None, sizes))
