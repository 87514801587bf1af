import json

import pytest

import trtcmp
from miniatures import unets
from tests.support.stock import real_plan
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler import compiler
from trtcmp._core.compiler.plans import timing_cache_for
from trtcmp._core.compiler.targets import choose_toolchain, gpu_needs_classic
from trtcmp._util import hardware
from trtcmp._util.hardware import CLASSIC, RTX, Gpu

ONLY_RTX, BOTH = {RTX: "1.7.1.116"}, {RTX: "1.7.1.116", CLASSIC: "10.16.1.11"}


@pytest.fixture
def machine(monkeypatch):
    def set_up(target, compilers):
        monkeypatch.setattr(hardware, "find_gpu", lambda: target and Gpu("a GPU", target, 1 << 30, "610"))
        monkeypatch.setattr(hardware, "installed_compilers", lambda: compilers)

    return set_up


@pytest.mark.parametrize(
    ("gpu", "compilers", "asked", "expected"),
    [
        (None, ONLY_RTX, None, ("sm89", RTX)),
        (None, BOTH, "SM_120", ("sm120", RTX)),
        ("sm86", ONLY_RTX, None, ("sm86", RTX)),
        ("sm90", BOTH, None, ("sm90", CLASSIC)),
        ("sm90", BOTH, "8.9", ("sm89", RTX)),
    ],
)
def test_choice(machine, gpu, compilers, asked, expected):
    machine(gpu, compilers)
    toolchain = choose_toolchain(asked)
    assert (toolchain.target, toolchain.compiler) == expected


@pytest.mark.parametrize(
    ("gpu", "compilers", "options", "remedy"),
    [
        (None, ONLY_RTX, {"target": "sm86", "precision": "FP8"}, "Use int8"),
        ("sm90", ONLY_RTX, {}, r"pip install .*tensorrt"),
        (None, BOTH, {"target": "sm90"}, "on a machine with that GPU"),
        (None, BOTH, {"compiler": "tensorrt"}, "only for the GPU present"),
        ("sm90", {CLASSIC: "10.9.0.34"}, {}, "needs 10.16 or later"),
        (None, {}, {}, "pip install tensorrt-rtx"),
        (None, ONLY_RTX, {"target": "sm899"}, "Did you mean 'sm89'"),
        (None, ONLY_RTX, {"optimization_level": 6}, "0 to 5"),
        (None, ONLY_RTX, {"timing_cache": "cache"}, "no effect"),
    ],
)
def test_an_impossible_pair_is_refused_before_the_model_is_looked_for(
    machine, tmp_path, gpu, compilers, options, remedy
):
    machine(gpu, compilers)
    with pytest.raises(InputError, match=remedy):
        trtcmp.build(tmp_path / "no model", tmp_path / "bundle", **options)
    assert not (tmp_path / "bundle").exists()


def test_classic_tensorrt_has_a_timing_cache_for_each_gpu_and_version(machine):
    machine("sm90", BOTH)
    assert timing_cache_for(choose_toolchain(), None).name == "a-gpu-10.16.1.11.cache"


@pytest.mark.parametrize(("gpu", "needed"), [(None, False), ("sm89", False), ("sm90", True)])
def test_which_gpus_need_the_tensorrt_extra(machine, gpu, needed):
    machine(gpu, ONLY_RTX)
    assert gpu_needs_classic() is needed


def test_a_plan_survives_a_listing_that_cannot_be_read(built, tmp_path, monkeypatch, capsys):
    bundle = open_bundle(built(unets.ddpm, precision="none"))
    monkeypatch.setattr(compiler, "read_log", lambda log: json.loads("{"))
    plan = real_plan(bundle.root, bundle.manifest.variants["reference"].components["unet"], tmp_path / "plan")
    assert plan.stat().st_size > 10_000 and "its kernels cannot be listed" in capsys.readouterr().err


def test_with_cfg_parallel_a_variants_kernels_are_chosen_for_one_branch(built, tmp_path):
    bundle = open_bundle(built(unets.sd15, precision="fp8", recipe="stock", cfg_parallel=True))
    reference, fp8 = (variant.components["unet"] for variant in bundle.manifest.variants.values())
    tuned = {spec.name: spec.opt_shape for spec in fp8.signature.inputs}
    assert tuned == {"sample": (1, 4, 8, 8), "timestep": None, "encoder_hidden_states": (1, 77, 32)}
    assert not any(spec.opt_shape for spec in reference.signature.inputs)  # which runs on one GPU
    assert real_plan(bundle.root, fp8, tmp_path / "plan").stat().st_size > 10_000
