"""Formats `trtcmp inspect` as text: a summary first, and a row for each layer only of a single variant."""

from collections.abc import Iterator, Mapping, Sequence

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._bundle.signature import TensorSpec
from trtcmp._config.commands import InspectConfig
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.compiler.kernels import INPUTS
from trtcmp._leaves.inspection.causes import graph_causes, kernel_causes
from trtcmp._leaves.inspection.inspection import InspectedComponent, Inspection, Scale
from trtcmp._leaves.report.tables import without_empty_columns
from trtcmp._leaves.report.wording import MISSING, attention_runs, counted, duration, number, plain, size
from trtcmp._util.console import table

Graphs = Mapping[str, InspectedComponent]  # by path, since variants share the graphs that they leave alone


def render(inspection: Inspection) -> str:
    components = (c for variant in inspection.variants.values() for c in variant.components.values())
    graphs = {graph.onnx: graph for c in components for graph in (c, *c.parts.values())}
    sections = [
        _variants(inspection),
        _estimates(inspection),
        _kernels(graphs),
        _slow_causes(inspection, graphs),
        *map(_graph, graphs.values()),
        _origins(inspection),
        _layers(inspection, graphs),
    ]
    return "\n\n".join(filter(None, ("\n".join(map(plain, lines)) for lines in sections)))


def _variants(inspection: Inspection) -> Iterator[str]:
    rows = [["variant", "precision", "quantized share", "plan size"]]
    for name, variant in inspection.variants.items():
        plan_bytes = sum(
            g.plan_bytes or 0 for c in variant.components.values() for g in (c, *c.parts.values())
        )
        rows.append(
            [name, variant.precision, number(variant.quantized_share, ".1%"), size(plan_bytes or None)]
        )
    yield f"{inspection.bundle} ({inspection.model}):" if inspection.model else f"{inspection.bundle}:"
    yield from _columns(rows)
    yield "The quantized share is of the multiply-adds in Conv and Linear layers, and in quantized attention."
    for name, variant in inspection.variants.items():
        if skipping := variant.skipping:
            yield (
                f"{name} runs {variant.parent}'s engines at {skipping.computed_steps} of {skipping.steps} "
                "steps. An estimated speed-up includes that."
            )


def _estimates(inspection: Inspection) -> Iterator[str]:
    estimates = {name: variant.estimate for name, variant in inspection.variants.items() if variant.estimate}
    rows = [["variant", "estimated call", "range", "estimated speed-up"]]
    for name, estimate in estimates.items():
        ends = f"{estimate.low_ms:.3g} to {estimate.high_ms:.3g} ms"
        speedup = f"{estimate.speedup:.2f}x" if estimate.speedup else MISSING
        rows.append([name, f"{estimate.call_ms:.3g} ms", ends, speedup])
    if first := next(iter(estimates.values()), None):
        yield from [f"On one {first.gpu}:", *_columns(rows), first.basis]
    if whole := {name: estimate for name, estimate in estimates.items() if estimate.stages_ms}:
        rows = [["variant", "text encoding", "loop", "decoding", "estimated speed-up"]]
        for name, estimate in whole.items():
            speedup = f"{estimate.request_speedup:.2f}x" if estimate.request_speedup else MISSING
            rows.append([name, *map(duration, estimate.stages_ms.values()), speedup])
        yield from ["A whole request, estimated in the same way:", *_columns(rows)]
    for name, variant in inspection.variants.items():
        if scaling := variant.estimate and variant.estimate.scaling:
            yield (
                f"{name} is on {scaling.ranks} of them: an estimated {scaling.speedup:.2f}x its speed on "
                f"one, with {scaling.exchange_ms:.3g} ms of exchanges in a call. That assumes "
                f"{scaling.link}, at {scaling.link_gb_per_s:g} GB/s each way. Its ranks' denoisers need "
                f"{', '.join(map(size, scaling.memory_bytes))} of GPU memory."
            )
        if variant.estimate_reason:
            yield f"{name} has no estimate: {variant.estimate_reason}."


def _kernels(graphs: Graphs) -> Iterator[str]:
    rows = [["graph", "kernels", "activations", "scratch", "kernel coverage", "fallbacks"]]
    for onnx, graph in graphs.items():
        if kernels := graph.kernels:
            sizes = [size(kernels.activation_bytes), size(kernels.scratch_bytes)]
            coverage = number(kernels.quantized_share, ".1%")
            rows.append([onnx, str(kernels.count), *sizes, coverage, str(len(kernels.fallbacks))])
    if len(rows) > 1:
        yield from ["The compiler's kernels, for one call:", *_columns(rows)]
        yield "Kernel coverage is how much of all arithmetic, attention included, runs in 8 bits or fewer."
        yield "Fallbacks are quantized layers that the compiler runs in 16 or 32 bits."
    for onnx, graph in graphs.items():
        if graph.kernels_reason:
            yield f"{onnx} has no kernel listing: {graph.kernels_reason}."


def _slow_causes(inspection: Inspection, graphs: Graphs) -> Iterator[str]:
    for onnx, graph in graphs.items():
        yield from (
            f"{onnx} may be slow: {cause}." for cause in (*graph_causes(graph), *kernel_causes(graph))
        )
    for reason in dict.fromkeys(graph.profile_reason for graph in graphs.values() if graph.profile_reason):
        yield f"Not measured: time per layer ({reason.rstrip('.')})."
    if any(graph.profile for graph in graphs.values()):
        yield f"Times are of one call on {inspection.gpu}, with the kernels timed one by one."


def _graph(graph: InspectedComponent) -> Iterator[str]:
    plan, profile, shares = graph.plan, graph.profile, graph.shares
    compiled = f"{plan.target}, {plan.compiler} {plan.compiler_version}" if plan else "no plan"
    yield f"{graph.onnx} ({graph.precision or graph.dtype}, {compiled})"
    if graph.ranks > 1:
        yield f"  It is split over {graph.ranks} ranks. These figures are one rank's."
    if graph.attention_exchange:
        yield f"  For each attention, the ranks exchange {graph.attention_exchange}."
    for direction, tensors in (("input ", graph.inputs), ("output", graph.outputs)):
        yield from (f"  {direction} {_tensor(tensor)}" for tensor in tensors)
    if graph.precision:
        work = "" if shares.quantized_macs is None else f", and do {shares.quantized_macs:.1%} of their work"
        yield (
            f"  Its quantized Conv and Linear layers hold {number(shares.quantized_weights, '.1%')} of such "
            f"layers' weights{work}."
        )
    if shares.attention_macs:
        quantized = shares.quantized_attention_macs
        yield (
            f"  Attention's two products, counted apart, are {shares.attention_macs:.1%} of all "
            f"multiply-adds. {f'Of that, {quantized:.1%} is' if quantized else 'They are not'} quantized."
        )
    if graph.kernels and graph.kernels.attention:
        yield f"  {attention_runs(graph.kernels)}."
    if profile:
        yield (
            f"  {counted(len(profile.layers), 'kernel')} take {duration(profile.total_ms)}, of which "
            f"reformatting takes {duration(profile.reformat_ms)}. Attention: {profile.attention}."
        )


def _origins(inspection: Inspection) -> Iterator[str]:
    if files := [[name, file] for name, files in inspection.origins.items() for file in files]:
        yield from ["Weights came from:", *_columns([["component", "file"], *files]), *inspection.notes]


def _layers(inspection: Inspection, graphs: Graphs) -> Iterator[str]:
    """List the layers of a single variant. Those of several would push the summary off the screen."""
    if len(inspection.variants) > 1:
        example = next(name for name in inspection.variants if name != REFERENCE)
        command = InspectConfig.command_line(inspection.bundle, values={"variant": example})
        yield f"For a row on each layer, name one variant: {command}"
        return
    for onnx, graph in graphs.items():
        if rows := without_empty_columns(_layer_rows(graph)):
            yield from [f"The layers of {onnx}:", *_columns(rows)]


def _layer_rows(graph: InspectedComponent) -> list[list[str]]:
    listed = graph.kernels_by_module
    rows = [["layer", "precision", "ran in", "kernels", "activations", "time", "scales"]]
    if inputs := listed.get(INPUTS):
        rows.append(
            [INPUTS, MISSING, MISSING, str(inputs.count), size(inputs.activation_bytes), MISSING, MISSING]
        )
    for layer in graph.layers:
        if layer.precision in PRECISIONS or listed:
            scales = ", ".join(
                f"{name.removesuffix('_scale')} {_scale(s)}" for name, s in layer.scales.items()
            )
            ran = [MISSING] * 3
            if kernels := listed.get(layer.name):
                ran = [kernels.precision, str(kernels.count), size(kernels.activation_bytes)]
            time = duration(layer.ran.time_ms if layer.ran else None)
            rows.append([layer.name, layer.precision, *ran, time, scales or MISSING])
    return rows


def _tensor(tensor: TensorSpec) -> str:
    shape_range = (
        f", from {list(tensor.min_shape)} to {list(tensor.max_shape or ())}" if tensor.min_shape else ""
    )
    return f"{tensor.name}: {tensor.dtype} {list(tensor.shape)}{shape_range}"


def _scale(scale: Scale) -> str:
    return f"{scale.max:.3g}" if scale.count == 1 else f"{scale.min:.3g} to {scale.max:.3g} ({scale.count})"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out an indented table whose columns all align left."""
    return [f"  {line}" for line in table([list(map(plain, row)) for row in rows], len(rows[0])).split("\n")]
