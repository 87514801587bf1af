"""`trtcmp inspect` as text. The overview comes last, where a long listing leaves the eye."""

from collections.abc import Iterator, Sequence

from trtcmp._bundle.manifest import TensorSpec
from trtcmp._diagnose.anatomy import Scale
from trtcmp._diagnose.causes import graph_causes, kernel_causes
from trtcmp._diagnose.inspection import InspectedComponent, Inspection
from trtcmp._precisions import PRECISIONS
from trtcmp._report.wording import duration, number, plain, size


def render(inspection: Inspection) -> str:
    graphs = {c.onnx: c for variant in inspection.variants.values() for c in variant.components.values()}
    lines = [line for component in graphs.values() for line in (*_component(component), "")]
    rows = [["variant", "component", "precision", "multiply-adds", "weights", "attention", "plan"]]
    for name, variant in inspection.variants.items():
        for part, component in variant.components.items():
            shares = component.shares
            quantized = (shares.quantized_macs, shares.quantized_weights, shares.quantized_attention_macs)
            precision = component.precision or component.dtype
            rows.append(
                [name, part, precision, *(number(s, ".1%") for s in quantized), size(component.plan_bytes)]
            )
    lines += ["The share that is quantized:", *_columns(rows), inspection.counting]
    for onnx, component in graphs.items():
        causes = (*graph_causes(component), *kernel_causes(component))
        lines += [f"{onnx} may be slow: {cause}." for cause in causes]
    for reason in dict.fromkeys(c.profile_reason for c in graphs.values() if c.profile_reason):
        lines.append(f"Not measured: precision as run, fusion and time per layer ({reason.rstrip('.')}).")
    if any(component.profile for component in graphs.values()):
        lines.append(f"Times are of one call on {inspection.gpu}, with the kernels timed one by one.")
    return "\n".join(map(plain, lines))


def _component(component: InspectedComponent) -> Iterator[str]:
    plan, profile = component.plan, component.profile
    compiled = f"{plan.target}, {plan.compiler} {plan.compiler_version}" if plan else "no plan"
    yield f"{component.onnx} ({compiled})"
    for side, specs in (("input ", component.inputs), ("output", component.outputs)):
        yield from (f"  {side} {_tensor(spec)}" for spec in specs)
    if component.shares.attention_macs:
        yield f"  Attention's two products are {component.shares.attention_macs:.1%} of all multiply-adds."
    if profile:
        yield (
            f"  {len(profile.layers)} kernels take {duration(profile.total_ms)}, of which reformatting "
            f"{duration(profile.reformat_ms)}. Attention: {profile.attention}."
        )
    rows = [["layer", "precision", "scales", *(["ran in", "time"] if profile else [])]]
    for layer in component.layers:
        if layer.precision in PRECISIONS or profile:
            scales = ", ".join(f"{f.removesuffix('_scale')} {_scale(s)}" for f, s in layer.scales.items())
            ran = [layer.ran.precision, duration(layer.ran.time_ms)] if layer.ran else ["unknown", "-"]
            rows.append([layer.name, layer.precision, scales or "-", *(ran if profile else [])])
    if len(rows) > 1:
        yield from _columns(rows)


def _tensor(spec: TensorSpec) -> str:
    served = f", from {list(spec.min_shape)} to {list(spec.max_shape or ())}" if spec.min_shape else ""
    return f"{spec.name}: {spec.dtype} {list(spec.shape)}{served}"


def _scale(scale: Scale) -> str:
    return f"{scale.max:.3g}" if scale.count == 1 else f"{scale.min:.3g} to {scale.max:.3g} ({scale.count})"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
