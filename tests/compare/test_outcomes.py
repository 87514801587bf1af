"""A variant that failed its last comparison is never used unasked."""

import shutil

import pytest
from filelock import FileLock

import trtcmp
from miniatures import unets
from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._leaves.deployment.choices import choose_variant

FAILING, PASSING = {"min_psnr": 99}, {"min_psnr": 1}


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built(unets.ddpm, precision="int8", recipe="stock"), tmp_path / "bundle")


def default_after(bundle, **limits):
    trtcmp.compare(bundle, bundle.parent / "run", samples=1, gate="none", **limits)
    return choose_variant(open_bundle(bundle), None)


def test_a_failure_lasts_until_a_comparison_with_limits_passes(bundle, capsys):
    manifest = (bundle / "manifest.json").read_bytes()
    assert default_after(bundle, **FAILING) == "reference"
    assert "Using the unquantized reference, and not int8" in capsys.readouterr().err
    assert trtcmp.load(bundle).trtcmp.variant == "reference"
    assert trtcmp.load(bundle, "int8").trtcmp.variant == "int8"
    assert default_after(bundle) == default_after(bundle, max_latency_ratio=9) == "reference"
    assert "Sampling" not in capsys.readouterr().err  # the record has not invalidated any sample
    assert default_after(bundle, **PASSING) == "int8"
    assert (bundle / "manifest.json").read_bytes() == manifest


def test_a_failure_leaves_the_files_verified_and_inspectable(bundle):
    earlier = trtcmp.compare(bundle, bundle.parent / "earlier", samples=1, gate="none", **PASSING)
    inspection = trtcmp.inspect(bundle, variant="int8")
    default_after(bundle, **FAILING)
    verification = trtcmp.verify(bundle, report=earlier.folder, graphs=True)
    assert verification.verdict == "pass" and "marks int8 as failed" in verification.notes[-1]
    assert list(inspection.variants) == ["int8"] and trtcmp.inspect(bundle, variant="int8") == inspection


def test_a_pass_does_not_clear_a_missed_tuning(bundle):
    missed = open_bundle(bundle).manifest.with_outcome("int8", "It missed its target.")
    (bundle / "manifest.json").write_text(missed.model_dump_json())
    assert default_after(bundle, **FAILING) == default_after(bundle, **PASSING) == "reference"


def test_a_bundle_that_is_busy_or_read_only_is_judged_and_left_alone(bundle, capsys):
    with FileLock(bundle / ".trtcmp/lock"):
        assert default_after(bundle, **FAILING) == "int8"
    assert "another trtcmp is changing it" in capsys.readouterr().err
    (bundle / "manifest.json").chmod(0o444)
    assert default_after(bundle, **FAILING) == "int8"
    assert "read-only" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("default", "failed", "expected"),
    [
        (None, [], "fp8"),
        (None, ["fp8", "best"], "int8"),
        ("best", [], "best"),
        ("best", ["best"], "fp8"),
        ("left-out-of-the-pack", [], "fp8"),
        ("best", ["best", "fp8", "int8"], "reference"),
    ],
)
def test_the_order_of_preference(bundle, default, failed, expected):
    manifest = open_bundle(bundle).manifest
    variants = manifest.variants | dict.fromkeys(["fp8", "best"], manifest.variants["int8"])
    manifest = manifest.with_(variants=variants, default_variant=default)
    for name in failed:
        manifest = manifest.with_outcome(name, "It failed.")
    assert choose_variant(Bundle(bundle, manifest), None) == expected
