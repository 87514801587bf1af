"""Gathers what a bundle says about each variant's precision and speed. Without a GPU it imports no torch."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from pydantic import Field
from safetensors import safe_open

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component, Layer, Plan, Skipping
from trtcmp._bundle.signature import TensorSpec
from trtcmp._config.precisions import NAMES
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.compiler.estimate import Estimate, NoEstimate, estimate, find_card
from trtcmp._core.compiler.kernels import (
    KernelSummary,
    ModuleKernels,
    module_kernels,
    quantized_share,
    stored_listing,
    summarize,
    why_no_listing,
)
from trtcmp._core.compiler.tensorrt_layers import EngineProfile
from trtcmp._core.loaders.identity import weight_origins
from trtcmp._core.quantization.slow_layers import why_slow
from trtcmp._leaves.inspection.profiling import Ran, profile_component
from trtcmp._util import hardware
from trtcmp._util.console import say
from trtcmp._util.errors import TrtcmpError
from trtcmp._util.records import Record

COUNTING = (
    "Quantized shares are of Conv and Linear layers, attention's projections included. Attention's own two "
    "products (QK^T, and its softmax times V) have no weights and are counted apart."
)


class Shares(Record):
    """How one call's work and weights divide. A share is None where there is nothing to take a share of."""

    quantized_macs: float | None  # of the Conv and Linear multiply-adds
    quantized_weights: float | None  # of the Conv and Linear weights
    attention_macs: float | None  # attention's two products, over those and all Conv and Linear
    quantized_attention_macs: float | None  # of those two products


class Scale(Record):
    """The smallest and largest value of a quantization scale."""

    min: float
    max: float
    count: int  # 1, or one for each channel


class SlowLayers(Record):
    """Quantized layers that have no fast kernel, all for one reason."""

    reason: str
    layers: tuple[str, ...]
    macs_share: float  # of all multiply-adds, attention's included


def shares(layers: Mapping[str, Layer], quantized: Mapping[str, str]) -> Shares:
    def share(sizes: Mapping[str, int], chosen: Iterable[str]) -> float | None:
        total = sum(sizes.values())
        return sum(sizes.get(name, 0) for name in chosen) / total if total else None

    attention = {name: layer.macs for name, layer in layers.items() if layer.kind == "attention"}
    others = {name: layer.macs for name, layer in layers.items() if name not in attention}
    return Shares(
        quantized_macs=share(others, quantized),
        quantized_weights=share({name: prod(layers[name].weight_shape) for name in others}, quantized),
        attention_macs=share(attention | others, attention),
        quantized_attention_macs=share(attention, quantized),
    )


def slow_layers(layers: Mapping[str, Layer], quantized: Mapping[str, str]) -> tuple[SlowLayers, ...]:
    """Group the quantized layers that have no fast kernel by reason, with the largest share first."""
    by_reason: dict[str, list[str]] = {}
    for name, precision in quantized.items():
        if name in layers and (reason := why_slow(layers[name], precision)):
            by_reason.setdefault(reason, []).append(name)
    total = sum(layer.macs for layer in layers.values()) or 1
    groups = [
        SlowLayers(reason=why, layers=tuple(names), macs_share=sum(layers[n].macs for n in names) / total)
        for why, names in by_reason.items()
    ]
    return tuple(sorted(groups, key=lambda slow: -slow.macs_share))


def read_scales(bundle: Bundle, component: Component) -> dict[str, dict[str, Scale]]:
    """Read each layer's "input_scale", "weight_scale" and so on. A slim pack has none."""
    scales: dict[str, dict[str, Scale]] = {}
    if component.scales and not bundle.manifest.packed.slim:
        with safe_open(bundle.file(component.scales), framework="numpy") as stored:
            for key in stored.keys():  # noqa: SIM118 (it is no dict)
                layer, _, field = key.rpartition(".")
                if field.endswith(("scale", "smoothing")) and stored.get_slice(key).get_dtype() == "F32":
                    array = stored.get_tensor(key)
                    scale = Scale(min=float(array.min()), max=float(array.max()), count=array.size)
                    scales.setdefault(layer, {})[field] = scale
    return scales


class InspectedLayer(Layer):
    name: str
    precision: str  # in the graph
    scales: dict[str, Scale]
    ran: Ran | None  # how it ran on the GPU, if there is one


class InspectedComponent(Record):
    """One graph and its plan."""

    onnx: str
    dtype: str
    precision: str | None
    ranks: int  # that run it together. Multiply-adds and kernels are one rank's.
    attention_exchange: str | None = None  # if the tokens are split
    plan: Plan | None
    plan_bytes: int | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    shares: Shares
    slow: tuple[SlowLayers, ...]
    layers: tuple[InspectedLayer, ...]
    profile: EngineProfile | None
    profile_reason: str | None  # why there is no profile
    kernels: KernelSummary | None
    kernels_reason: str | None
    kernels_by_module: dict[str, ModuleKernels]
    parts: dict[str, "InspectedComponent"] = Field(default_factory=dict)  # the component's other graphs


class InspectedVariant(Record):
    precision: str
    quantized_share: float | None = Field(exclude=True)  # the JSON has each component's `shares`
    components: dict[str, InspectedComponent]
    parent: str | None = None
    skipping: Skipping | None = None
    estimate: Estimate | None = None  # for the card that was named
    estimate_reason: str | None = None


class Inspection(Record):
    """The result of `inspect`, as --json prints it."""

    format_version: int = 1
    bundle: str
    model: str | None
    gpu: str | None
    origins: dict[str, tuple[str, ...]]  # the files that each component's weights came from
    notes: tuple[str, ...]
    counting: str = COUNTING
    variants: dict[str, InspectedVariant]


def inspect_bundle(bundle: Bundle, names: Sequence[str] = (), card_name: str | None = None) -> Inspection:
    """Inspect the named variants, or all. With `card_name`, estimate their speed on that card too."""
    gpu, card = hardware.find_gpu(), None if card_name is None else find_card(card_name)
    seen: dict[str, InspectedComponent] = {}  # variants share the graphs that they leave alone
    variants = {}
    for name, variant in [bundle.variant(name) for name in names or bundle.manifest.variants]:
        for component_name, component in variant.components.items():
            if component.onnx not in seen:
                seen[component.onnx] = inspect_component(bundle, name, component_name, on_gpu=gpu is not None)
        components = {
            component_name: seen[component.onnx] for component_name, component in variant.components.items()
        }
        variants[name] = InspectedVariant(
            precision=variant.precision,
            quantized_share=quantized_share(bundle.manifest, variant),
            components=components,
            parent=variant.parent,
            skipping=variant.skipping,
        )
        try:
            variants[name] = variants[name].with_(estimate=card and estimate(bundle, name, card))
        except NoEstimate as reason:
            variants[name] = variants[name].with_(estimate_reason=str(reason))
    return Inspection(
        bundle=str(bundle.root),
        model=bundle.manifest.source.model,
        gpu=gpu.name if gpu else None,
        origins=weight_origins(bundle.manifest),
        notes=tuple(bundle.manifest.source.lora_warnings()),
        variants=variants,
    )


def inspect_component(
    bundle: Bundle, variant: str, component_name: str, *, on_gpu: bool, part: Component | None = None
) -> InspectedComponent:
    """Describe a variant's component, or one `part` of it. With `on_gpu`, profile its plan too."""
    manifest = bundle.manifest
    component = part or manifest.variants[variant].components[component_name]
    layers = manifest.recorded[component_name].layers_of(component)
    scales = read_scales(bundle, component)
    profile, reason = None, None if on_gpu else "there is no GPU"
    ran: dict[str, Ran] = {}
    plan, listing = component.current_plan, None
    if on_gpu:
        say(f"Profiling the plan of {component.onnx}")
        try:
            plan = plan_for_this_machine(bundle, component)
            profile, ran, listing = profile_component(bundle, variant, component_name, part)
        except TrtcmpError as error:  # a plan for another GPU can still be described
            reason = str(error)
    if listing is None or manifest.packed.slim:  # a slim pack has no graph to name the modules
        listing = stored_listing(bundle, plan) or listing
    unquantized = NAMES[component.dtype]
    return InspectedComponent(
        onnx=component.onnx,
        dtype=component.dtype,
        precision=component.precision,
        ranks=component.ranks,
        attention_exchange=component.split.attention_exchange if component.split else None,
        plan=plan,
        plan_bytes=manifest.files[plan.path].bytes if plan else None,
        inputs=component.signature.inputs,
        outputs=component.signature.outputs,
        shares=shares(layers, component.quantized),
        slow=slow_layers(layers, component.quantized),
        layers=tuple(
            InspectedLayer(
                **dict(layer),
                name=name,
                precision=component.quantized.get(name, unquantized),
                scales=scales.get(name, {}),
                ran=ran.get(name),
            )
            for name, layer in layers.items()
        ),
        profile=profile,
        profile_reason=reason,
        kernels=summarize(listing, layers, component.quantized) if listing else None,
        kernels_reason=None if listing else why_no_listing(plan),
        kernels_by_module=module_kernels(listing) if listing else {},
        parts={
            name: inspect_component(bundle, variant, component_name, on_gpu=on_gpu, part=part)
            for name, part in component.parts.items()
        },
    )
