"""Variants that are derived from others stack, and follow their parents through a rebuild."""

import shlex
import shutil
from unittest import mock

import pytest

import trtcmp
from harness.building import build, stages_in_process
from miniatures import image_transformers
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._leaves.tuning import start

MODEL = image_transformers.flux
BASE = {"precision": "fp8", "recipe": "stock", "num_inference_steps": 8, **image_transformers.SIZE}
FEW = {"fit_samples": 2, "search_samples": 1, "confirm_samples": 2}


def variants(bundle):
    return open_bundle(bundle).manifest.variants


def quantized(variant):
    return set(variant.components["transformer"].quantized)


@pytest.fixture(scope="module")
def stacked(built, saved, tmp_path_factory):
    """fp8, then a child that tuning made, and two children of that: one skips steps, and one is split."""
    folder = tmp_path_factory.mktemp("parents")
    bundle = shutil.copytree(built(MODEL, **BASE), folder / "bundle")
    with stages_in_process(real_plans=False):
        layers = {"min_quantized": 0.3, "groups": 4, "rank_samples": 1, "confirm_samples": 1}
        trtcmp.tune(bundle, "fp8", name="careful", out=folder / "layers", **layers)
        trtcmp.tune(bundle, "careful", name="quick", computed_steps=4, out=folder / "steps", **FEW)
        trtcmp.build(saved(MODEL), bundle, parent="careful", name="wide", context_parallel=2)
    return bundle


@pytest.fixture
def bundle(stacked, tmp_path):
    return shutil.copytree(stacked, tmp_path / "bundle")


def test_layers_skipped_steps_and_splits_stack(stacked):
    stack = variants(stacked)
    parents = {"reference": None, "fp8": "reference", "careful": "fp8", "quick": "careful", "wide": "careful"}
    assert {name: variant.parent for name, variant in stack.items()} == parents
    assert (
        quantized(stack["wide"])
        == quantized(stack["quick"])
        == quantized(stack["careful"])
        < quantized(stack["fp8"])
    )
    assert (stack["wide"].ranks, stack["quick"].skipping.computed_steps) == (2, 4)


def test_a_child_runs_no_calibration_but_its_parents(stacked, built):
    assert open_bundle(stacked).manifest.recorded == open_bundle(built(MODEL, **BASE)).manifest.recorded


def test_nothing_is_derived_again_while_the_parent_stays(bundle, saved):
    before = open_bundle(bundle).manifest
    build(saved(MODEL), bundle, **BASE)
    assert open_bundle(bundle).manifest.files == before.files and variants(bundle) == before.variants


def test_every_descendant_follows_a_changed_parent(bundle, saved):
    before = variants(bundle)
    dropped = min(quantized(before["careful"]))
    build(saved(MODEL), bundle, **BASE, ignored_layers=dropped)
    after = variants(bundle)
    for name in ("fp8", "careful", "quick", "wide"):
        assert quantized(after[name]) == quantized(before[name]) - {dropped}, name
    assert after["wide"].ranks == 2 and after["quick"].components == after["careful"].components
    assert not after["quick"].has_stale_schedule
    assert after["quick"].skipping.engines_key != before["quick"].skipping.engines_key


def test_a_schedule_that_could_not_be_fitted_again_is_refused_with_the_command_that_fits_it(
    bundle, saved, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(start, "start_tuning", side_effect=InputError("No room.")):
        build(saved(MODEL), bundle, **BASE | {"recipe": "mse"})
    assert "quick could not be fitted as it was. No room." in capsys.readouterr().err
    with pytest.raises(InputError, match="fitted to earlier engines") as refusal:
        trtcmp.load(bundle, "quick")
    assert command(*shlex.split(str(refusal.value).partition(": trtcmp ")[2])) == 0
    assert not variants(bundle)["quick"].has_stale_schedule


def packed(bundle, out, variant):
    return trtcmp.pack(bundle, out, variant=variant, self_contained=False, with_build_inputs=True)


def test_a_parent_that_a_pack_left_out_is_restored_for_its_skip_schedule(stacked, saved, tmp_path):
    pack = packed(stacked, tmp_path / "pack", "quick")
    build(saved(MODEL), pack, **BASE | {"precision": "none", "recipe": None, "batch_size": 2}, force=True)
    after = variants(pack)
    assert quantized(after["quick"]) == quantized(variants(stacked)["quick"])
    assert after["quick"].components == after["careful"].components and not after["quick"].has_stale_schedule


def test_a_child_in_a_pack_follows_its_parent_as_soon_as_that_is_built(stacked, saved, tmp_path):
    pack, layers = packed(stacked, tmp_path / "pack", "careful"), quantized(variants(stacked)["careful"])
    build(saved(MODEL), pack, **BASE, ignored_layers=min(layers), force=True)
    assert quantized(variants(pack)["careful"]) == layers - {min(layers)}


def test_a_child_cannot_take_the_name_of_an_ancestor_that_a_pack_left_out(stacked, saved, tmp_path):
    pack = packed(stacked, tmp_path / "pack", "careful")
    with pytest.raises(InputError, match="derived from itself"):
        trtcmp.build(saved(MODEL), pack, parent="careful", name="fp8", force=True)
    with pytest.raises(InputError, match="Give --name another name"):
        trtcmp.tune(pack, "careful", name="fp8", computed_steps=4, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parent": "careful"}, "needs .* --name"),
        ({"parent": "careful", "name": "fp8"}, "derived from itself"),
        ({"parent": "carefull", "name": "x"}, "careful"),
        ({"parent": "quick", "name": "x"}, "Give --parent careful"),
        ({"parent": "reference", "name": "x"}, "not a variant that trtcmp quantized"),
        ({"parent": "fp8", "name": "x", "recipe": "mse"}, "--recipe cannot be given"),
    ],
)
def test_a_parent_that_cannot_be_used_is_refused(stacked, saved, options, message):
    with pytest.raises(InputError, match=message):
        trtcmp.build(saved(MODEL), stacked, **options)
