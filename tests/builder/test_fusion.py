"""Real plans of layers at real widths: each rewrite and speed-up still gets the kernels that it is for.

The ceilings are what the TensorRT-RTX in constraints.txt lists. Without any one rewrite, one is exceeded.
"""

import pytest

from miniatures import real_widths
from trtcmp._bundle.bundle import open_bundle
from trtcmp._leaves.inspection.inspection import inspect_component

pytestmark = pytest.mark.slow

# With one sample there is nothing to hold out, so no correction or trial takes time.
QUICK = {"real_plans": True, "target": "sm89", "num_inference_steps": 1, "calibration_size": 1}
SIZES = {
    real_widths.flux_like: {"height": 384, "width": 384, "precision": "fp8"},
    real_widths.two_widths: {"height": 88, "width": 88},
    real_widths.sd15_like: {"height": 88, "width": 88, "precision": "fp8"},
}
BOTH = ({}, {"swap_lora": True})
CEILINGS = [
    (real_widths.flux_like, "reference", 45, 143, ["bf16", "bf16"]),
    (real_widths.flux_like, "fp8", 48, 120, ["fp8", "fp8"]),
    (real_widths.two_widths, "reference", 99, 414, ["fp16"] * 4),
    (real_widths.two_widths, "fp8", 107, 358, ["fp8", "fp16", "fp16", "fp16"]),
    (real_widths.two_widths, "int8", 121, 432, ["fp16"] * 4),
]


def kernels_of(built, make, variant, **options):
    bundle = open_bundle(built(make, **QUICK, **SIZES[make], **options))
    return inspect_component(bundle, variant, *bundle.manifest.recorded, on_gpu=False).kernels


@pytest.mark.parametrize(("make", "variant", "most_kernels", "most_mb", "attention"), CEILINGS)
def test_the_kernels_stay_fused(built, make, variant, most_kernels, most_mb, attention):
    kernels = kernels_of(built, make, variant)
    assert [(run.fused, run.precision) for run in kernels.attention.values()] == [
        (True, a) for a in attention
    ]
    assert not kernels.fallbacks
    actual = kernels.count, kernels.activation_bytes / 1e6
    assert actual[0] <= most_kernels and actual[1] <= most_mb, actual


@pytest.mark.parametrize(
    ("make", "variant", "options"),
    [
        *((make, variant, {}) for make, variant, *_ in CEILINGS),
        (real_widths.sd15_like, "fp8", {}),
        (real_widths.two_widths, "reference", {"guidance_scale": 1.0, "precision": "none"}),
    ],
)
def test_weights_that_are_inputs_cost_no_kernel_and_no_precision(built, make, variant, options):
    plain, swapping = (kernels_of(built, make, variant, **options, **more) for more in BOTH)
    assert swapping.count <= plain.count and not swapping.fallbacks
    assert (swapping.attention, swapping.quantized_share) == (plain.attention, plain.quantized_share)
    assert all(run.fused for run in swapping.attention.values())


@pytest.mark.parametrize("make", [real_widths.flux_like, real_widths.two_widths])
def test_weights_that_are_inputs_are_multiplied_in_fp8(built, make):
    assert kernels_of(built, make, "fp8", swap_lora=True).quantized_share > 0.95


def test_weights_that_are_inputs_do_not_count_as_activations(built):
    plain, swapping = (kernels_of(built, real_widths.two_widths, "fp8", **more) for more in BOTH)
    assert swapping.activation_bytes == pytest.approx(plain.activation_bytes, rel=0.05)


@pytest.mark.parametrize("ranges", [{"batch_range": "1:2"}, {"height_range": "64:96"}])
def test_a_ranged_plan_has_the_static_plans_kernels_and_nearly_its_bytes(built, ranges):
    static = kernels_of(built, real_widths.two_widths, "reference")
    ranged = kernels_of(built, real_widths.two_widths, "reference", precision="none", **ranges)
    assert ranged.count <= 1.05 * static.count
    assert ranged.activation_bytes == pytest.approx(static.activation_bytes, rel=0.08)
