"""Three models of GPU with one compute capability."""

import json

import pytest

import trtcmp
from tests.support.deploying import gpu_for, unet
from tests.support.fake_tensorrt import fake_tensorrt
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._core.compiler.compatibility import fitting_plan
from trtcmp._core.compiler.plans import timing_cache_for
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._util.files import digest

L40S, L4, RTX_4090 = "NVIDIA L40S", "NVIDIA L4", "NVIDIA GeForce RTX 4090"
CLASSIC = {"compiler": "tensorrt", "version": "11.4.0.106"}
RTX_PLAN, L40S_PLAN, L4_PLAN = "fp8/unet.plan", "fp8/unet.sm89.plan", "fp8/unet.sm89.l4.plan"


def compile_on(card, bundle, *options):
    with fake_tensorrt({}, name=card, **CLASSIC):
        return command("compile", bundle, *options)


def plan_that_runs(card, bundle, installed=CLASSIC):
    with gpu_for(bundle, name=card, **installed):
        [path] = trtcmp.load(bundle).trtcmp.files
        assert fitting_plan(unet(bundle)).path == path
    return path


def cards(bundle):
    return {plan.path: plan.card for plan in unet(bundle).plans}


@pytest.fixture
def two_cards(bundle):
    assert compile_on(L40S, bundle) == compile_on(L4, bundle) == 0
    return bundle


def test_each_card_compiles_reuses_and_runs_its_own_plan(two_cards, capsys):
    assert cards(two_cards) == {RTX_PLAN: None, L40S_PLAN: L40S, L4_PLAN: L4}
    assert [plan_that_runs(card, two_cards) for card in (L40S, L4)] == [L40S_PLAN, L4_PLAN]
    with pytest.raises(InputError, match=f"for the {L4} alone, and this is the {RTX_4090}. Run `trtcmp comp"):
        plan_that_runs(RTX_4090, two_cards)
    capsys.readouterr()
    assert compile_on(L40S, two_cards) == 0
    said = capsys.readouterr().err
    assert f"Reusing {L40S_PLAN}" in said and "Compiling" not in said


def test_an_rtx_plan_runs_on_any_card(bundle):
    with fake_tensorrt({}, name=L40S):
        assert command("compile", bundle, "--force") == 0
    assert plan_that_runs(RTX_4090, bundle, {}) == RTX_PLAN


@pytest.mark.parametrize("level", ["same", "ampere-plus"])
def test_a_hardware_compatible_plan_takes_the_place_of_each_cards(two_cards, level, capsys):
    assert compile_on(L4, two_cards, "--hardware-compatible", level) == 0
    assert cards(two_cards) == {RTX_PLAN: None, L40S_PLAN: None} and not (two_cards / L4_PLAN).exists()
    assert plan_that_runs(RTX_4090, two_cards) == L40S_PLAN
    capsys.readouterr()
    assert compile_on(L40S, two_cards, "--hardware-compatible", level) == 0
    assert "Compiling" not in capsys.readouterr().err


def test_a_stored_plan_that_names_no_card_runs_until_it_is_compiled_again(bundle):
    compile_on(L40S, bundle)
    manifest = json.loads((bundle / "manifest.json").read_text())
    for variant in manifest["variants"].values():
        for plan in variant["components"]["unet"]["plans"]:
            del plan["card"]
            settings = {name: value for name, value in plan.items() if name not in ("path", "key")}
            plan["key"] = digest("plan", variant["components"]["unet"]["key"], settings)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert plan_that_runs(L4, bundle) == L40S_PLAN
    stored = unet(bundle).plans[0]
    assert command("compile", bundle) == 0 and stored.key not in {
        plan.key for plan in unet(bundle).plans
    }  # it had no listing
    compile_on(L4, bundle)
    assert cards(bundle) == {RTX_PLAN: None, L40S_PLAN: L4}


def test_each_card_has_its_own_timing_cache(tmp_path):
    def cache(card, chosen_path=None):
        with fake_tensorrt({}, name=card, **CLASSIC):
            return timing_cache_for(choose_toolchain().portable(False, "same"), chosen_path)

    assert cache(L4) == cache(L4) != cache(L40S)
    chosen_path = tmp_path / "new/timings"
    assert cache(L4, chosen_path) == cache(L40S, chosen_path) == chosen_path  # nothing has been timed yet
    chosen_path.write_bytes(b"timings")
    assert cache(L40S, chosen_path) == chosen_path
    with pytest.raises(InputError, match=f"timed on the {L40S}, and this is the {L4}"):
        cache(L4, chosen_path)


@pytest.mark.parametrize(
    ("target", "kept"),
    [("sm89", {L40S_PLAN, L4_PLAN}), ("L4", {L4_PLAN}), ("nvidia l40s", {L40S_PLAN})],
)
def test_pack_takes_a_card_or_a_capability(two_cards, tmp_path, target, kept):
    packed = trtcmp.pack(two_cards, tmp_path / "packed", target=target, slim=True, self_contained=False)
    assert cards(packed).keys() == {RTX_PLAN, *kept}


def test_triton_cannot_tell_two_cards_apart_so_one_must_be_named(two_cards, tmp_path, capsys):
    export = ("export-triton", two_cards, "--out", tmp_path / "models")
    assert command(*export) == command(*export, "--target", "l40") == 2
    said = capsys.readouterr().err
    assert "Give --target l4 or l40s" in said and "a card that has plans: l40s, l4" in said
    assert command(*export, "--target", "l40s") == 0
    assert (tmp_path / "models/fp8_unet/1/model.plan").read_bytes() == (two_cards / L40S_PLAN).read_bytes()
