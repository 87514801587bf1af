"""Real plans of layers at real widths: each rewrite and speed-up still gets the kernels that it is for.

The ceilings are what the TensorRT-RTX in constraints.txt lists. Without any one rewrite, one is exceeded.
"""

import pytest

from tests.support import real_widths
from trtcmp._bundle.store import open_bundle
from trtcmp._diagnose.inspection import inspect_component

# With one sample there is nothing to hold out, so no correction or trial takes time.
QUICK = {"real_plans": True, "target": "sm89", "num_inference_steps": 1, "calibration_size": 1}
SIZES = {
    real_widths.flux_like: {"height": 388, "width": 388, "precision": "fp8"},
    real_widths.two_widths: {"height": 88, "width": 88},
}


@pytest.mark.parametrize(
    ("make", "variant", "most_kernels", "most_mb", "attention"),
    [
        (real_widths.flux_like, "reference", 45, 143, ["bf16", "bf16"]),
        (real_widths.flux_like, "fp8", 48, 120, ["fp8", "fp8"]),
        (real_widths.two_widths, "reference", 99, 414, ["fp16"] * 4),
        (real_widths.two_widths, "fp8", 107, 358, ["fp8", "fp16", "fp16", "fp16"]),
        (real_widths.two_widths, "int8", 121, 432, ["fp16"] * 4),
    ],
)
def test_the_kernels_stay_fused(built, make, variant, most_kernels, most_mb, attention):
    bundle = open_bundle(built(make, **QUICK, **SIZES[make]))
    kernels = inspect_component(bundle, variant, *bundle.manifest.recorded, on_gpu=False).kernels
    assert [(run.fused, run.precision) for run in kernels.attention.values()] == [
        (True, a) for a in attention
    ]
    assert not kernels.fallbacks
    found = kernels.count, kernels.activation_bytes / 1e6
    assert found[0] <= most_kernels and found[1] <= most_mb, found


@pytest.mark.parametrize(
    ("make", "most_kernels"),
    [(real_widths.flux_like, {"reference": 45, "fp8": 48}), (real_widths.two_widths, {"fp8": 111})],
)
def test_weights_that_are_inputs_are_never_rearranged(built, make, most_kernels):
    """The transformer's ceilings are those above. The UNet's has its attentions' projections apart."""
    bundle = open_bundle(built(make, swap_lora=True, **QUICK, **SIZES[make] | {"precision": "fp8"}))
    for variant, most in most_kernels.items():
        kernels = inspect_component(bundle, variant, *bundle.manifest.recorded, on_gpu=False).kernels
        assert kernels.count <= most and all(run.fused for run in kernels.attention.values())
    assert not kernels.fallbacks and kernels.quantized_share > 0.95
