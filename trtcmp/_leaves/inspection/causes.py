"""Finds the likely reasons that a variant is not faster than its reference."""

from collections.abc import Iterator

from trtcmp._config.precisions import INT8
from trtcmp._core.metrics.schema import Candidate, VariantRun
from trtcmp._leaves.inspection.inspection import InspectedComponent, inspect_component
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import TrtcmpError, some
from trtcmp._util.hardware import RTX

_LOW_SHARE = 0.8
_NOTABLE_SHARE = 0.1
_LAUNCH_BOUND_MS = 0.02  # a kernel this short is mostly its launch


def slow_causes(run_config: RunConfig, candidate: Candidate, reference: VariantRun) -> tuple[str, ...]:
    """Return the likely causes if a GPU measured the candidate as slower than the reference, or else none."""
    if candidate.ratios.latency is None or candidate.ratios.latency <= 1:
        return ()
    causes = []
    if (reference.loop, candidate.loop) == ("fused", "pipeline"):
        causes.append(f"the reference ran the fused loop, and it could not: {candidate.loop_reason}")
    if candidate.performance.streamed_bytes:
        causes.append("it streamed weights from the host, and so ran without a CUDA graph")
    for name, component in run_config.variant.components.items():
        if component.precision or run_config.bundle.manifest.recorded[name].role == "denoiser":
            try:
                inspected = inspect_component(run_config.bundle, run_config.name, name, on_gpu=True)
            except TrtcmpError as error:  # a file that the run did not need must not cost it its report
                causes.append(f"{name} could not be inspected: {error}")
                continue
            causes += [f"{name}: {cause}" for cause in (*graph_causes(inspected), *kernel_causes(inspected))]
            if inspected.profile_reason:
                causes.append(f"{name} could not be profiled: {inspected.profile_reason}")
    return tuple(causes) or (
        "no known cause applies; `trtcmp inspect --variant NAME` gives the time of each layer",
    )


def graph_causes(component: InspectedComponent) -> Iterator[str]:
    """Yield the causes of slowness that need no GPU to see."""
    for slow in component.slow:
        yield f"{slow.reason}: {some(slow.layers)}, {slow.macs_share:.1%} of the multiply-adds"
    shares, plan = component.shares, component.plan
    if (kernels := component.kernels) and not component.profile:  # a profile says the same, with times
        if kernels.fallbacks:
            yield f"the compiler left quantized layers in 16 or 32 bits: {some(kernels.fallbacks)}"
        if unfused := [name for name, run in kernels.attention.items() if not run.fused]:
            yield f"attention is not fused: {some(unfused)}"
    if not component.precision:
        return
    if shares.quantized_macs is not None and shares.quantized_macs < _LOW_SHARE:
        yield f"only {shares.quantized_macs:.0%} of the Conv and Linear multiply-adds are quantized"
    unquantized_attention = (shares.attention_macs or 0) * (1 - (shares.quantized_attention_macs or 0))
    if unquantized_attention > 1 - _LOW_SHARE:
        yield f"attention that is not quantized makes {unquantized_attention:.0%} of all multiply-adds"
    if component.precision == INT8.name and plan and plan.compiler == RTX:
        yield "TensorRT-RTX documents fast INT8 only for weights; try FP8, or classic TensorRT"


def kernel_causes(component: InspectedComponent) -> Iterator[str]:
    """Yield the causes of slowness that a profile on the GPU shows."""
    if (profile := component.profile) is None:
        return
    if fell_back := component.kernels and component.kernels.fallbacks:
        times_ms = {layer.name: layer.ran.time_ms or 0 for layer in component.layers if layer.ran}
        names = sorted(fell_back, key=lambda name: -times_ms.get(name, 0))
        yield (
            f"quantized layers ran in 16 or 32 bits: {some(names)}, "
            f"{sum(times_ms.get(name, 0) for name in names):.3g} of {profile.total_ms:.3g} ms"
        )
    if profile.attention in ("not fused", "partly fused"):
        yield f"attention is {profile.attention}: {some(profile.unfused_softmaxes)} ran alone"
    if profile.reformat_ms > _NOTABLE_SHARE * profile.total_ms:
        yield f"reformatting takes {profile.reformat_ms:.3g} of {profile.total_ms:.3g} ms"
    if timed := sum(kernel.time_ms is not None for kernel in profile.layers):
        mean_ms = profile.total_ms / timed
        if mean_ms < _LAUNCH_BOUND_MS:
            yield f"its {timed} kernels average {1000 * mean_ms:.2g} us, too little work for 8 bits to pay"
