"""`trtcmp inspect` as text. The overview comes last, where a long listing leaves the eye."""

from collections.abc import Iterator, Mapping, Sequence

from trtcmp._bundle.manifest import TensorSpec
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.compiler.kernels import INPUTS
from trtcmp._leaves.inspection.causes import graph_causes, kernel_causes
from trtcmp._leaves.inspection.inspection import InspectedComponent, Inspection, Scale
from trtcmp._leaves.report.wording import attention_runs, duration, number, plain, size
from trtcmp._util.console import table


def render(inspection: Inspection) -> str:
    graphs = {c.onnx: c for variant in inspection.variants.values() for c in variant.components.values()}
    lines = [line for component in graphs.values() for line in (*_component(component), "")]
    if inspection.origins:
        files = [[name, file] for name, files in inspection.origins.items() for file in files]
        lines += ["Weights came from:", *_columns([["component", "file"], *files]), *inspection.notes, ""]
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
    lines += [*_kernels(graphs), *_estimates(inspection)]
    for name, variant in inspection.variants.items():
        if own := variant.skipping:
            lines.append(
                f"{name} runs {variant.parent}'s engines at {own.computed_steps} of {own.steps} steps. "
                "An estimated speed-up includes that."
            )
    for onnx, component in graphs.items():
        causes = (*graph_causes(component), *kernel_causes(component))
        lines += [f"{onnx} may be slow: {cause}." for cause in causes]
    for reason in dict.fromkeys(c.profile_reason for c in graphs.values() if c.profile_reason):
        lines.append(f"Not measured: time per layer ({reason.rstrip('.')}).")
    if any(component.profile for component in graphs.values()):
        lines.append(f"Times are of one call on {inspection.gpu}, with the kernels timed one by one.")
    return "\n".join(map(plain, lines))


def _kernels(graphs: Mapping[str, InspectedComponent]) -> Iterator[str]:
    rows = [["graph", "kernels", "activations", "scratch", "in 8 bits", "fallbacks", "attention"]]
    for onnx, component in graphs.items():
        if found := component.kernels:
            sizes = [str(found.count), size(found.activation_bytes), size(found.scratch_bytes)]
            share = number(found.quantized_share, ".1%")
            rows.append([onnx, *sizes, share, str(len(found.fallbacks)), attention_runs(found) or "-"])
    if len(rows) > 1:
        yield from ["", "The compiler's kernels, for one call:", *_columns(rows)]
    for onnx, component in graphs.items():
        if component.kernels_reason:
            yield f"{onnx} has no kernel listing: {component.kernels_reason}."


def _estimates(inspection: Inspection) -> Iterator[str]:
    found = {name: each.estimate for name, each in inspection.variants.items() if each.estimate}
    rows = [["variant", "estimated call", "range", "estimated speed-up"]]
    for name, each in found.items():
        ends = f"{each.low_ms:.3g} to {each.high_ms:.3g} ms"
        rows.append([name, f"{each.call_ms:.3g} ms", ends, f"{each.speedup:.2f}x" if each.speedup else "-"])
    if first := next(iter(found.values()), None):
        yield from ["", f"On one {first.gpu}:", *_columns(rows), first.basis]
    for name, each in found.items():
        if own := each.scaling:
            yield (
                f"{name} is on {own.ranks} of them: an estimated {own.speedup:.2f}x its speed on one, with "
                f"{own.exchange_ms:.3g} ms of exchanges in a call. That assumes {own.link}, at "
                f"{own.link_gb_per_s:g} GB/s each way."
            )
    for name, variant in inspection.variants.items():
        if variant.estimate_reason:
            yield f"{name} has no estimate: {variant.estimate_reason}."


def _component(component: InspectedComponent) -> Iterator[str]:
    plan, profile = component.plan, component.profile
    compiled = f"{plan.target}, {plan.compiler} {plan.compiler_version}" if plan else "no plan"
    yield f"{component.onnx} ({compiled})"
    if component.ranks > 1:
        yield f"  It is split over {component.ranks} ranks. These figures are one rank's."
    for side, specs in (("input ", component.inputs), ("output", component.outputs)):
        yield from (f"  {side} {_tensor(spec)}" for spec in specs)
    if component.shares.attention_macs:
        yield f"  Attention's two products are {component.shares.attention_macs:.1%} of all multiply-adds."
    if profile:
        yield (
            f"  {len(profile.layers)} kernels take {duration(profile.total_ms)}, of which reformatting "
            f"{duration(profile.reformat_ms)}. Attention: {profile.attention}."
        )
    listed = component.kernels_by_module
    rows = [["layer", "precision", "ran in", "kernels", "activations", "time", "scales"]]
    if before := listed.get(INPUTS):
        rows.append([INPUTS, "-", "-", str(before.count), size(before.activation_bytes), "-", "-"])
    for layer in component.layers:
        if layer.precision in PRECISIONS or listed:
            scales = ", ".join(f"{f.removesuffix('_scale')} {_scale(s)}" for f, s in layer.scales.items())
            own = listed.get(layer.name)
            ran = [own.precision, str(own.count), size(own.activation_bytes)] if own else ["-"] * 3
            time = duration(layer.ran.time_ms if layer.ran else None)
            rows.append([layer.name, layer.precision, *ran, time, scales or "-"])
    if len(rows) > 1:
        filled = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
        yield from _columns(list(zip(*filled, strict=True)))


def _tensor(spec: TensorSpec) -> str:
    served = f", from {list(spec.min_shape)} to {list(spec.max_shape or ())}" if spec.min_shape else ""
    return f"{spec.name}: {spec.dtype} {list(spec.shape)}{served}"


def _scale(scale: Scale) -> str:
    return f"{scale.max:.3g}" if scale.count == 1 else f"{scale.min:.3g} to {scale.max:.3g} ({scale.count})"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in table([list(map(plain, row)) for row in rows], len(rows[0])).split("\n")]
