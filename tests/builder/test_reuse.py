"""Each stage runs again exactly when something that it depends on has changed."""

import os
import re
import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from harness.building import build, stages_in_process
from miniatures import unets
from trtcmp import InputError
from trtcmp._build import source_model
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.plans import compile_bundle
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._util import files, hardware

BASE = {"precision": "int8", "recipe": "stock", "target": "sm89"}
REFERENCE = {"Exporting reference", "Checking reference", "Compiling reference"}
INT8 = {"Exporting int8", "Checking int8", "Compiling int8"}
CALIBRATION = {"Calibrating"}
PLANS = {"Compiling reference", "Compiling int8"}


@pytest.fixture(scope="module")
def original(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    model = shutil.copytree(saved(unets.ddpm), folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTCMP_CACHE", str(folder / "cache"))
        build(model, folder / "bundle", **BASE)
    return folder


@pytest.fixture
def home(original, tmp_path, monkeypatch):
    folder = shutil.copytree(original, tmp_path / "déjà built")
    monkeypatch.setenv("TRTCMP_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture
def rebuild(home, capsys):
    def stages_that_ran(**options):
        capsys.readouterr()
        build(home / "model", home / "bundle", **BASE | options)
        return set(
            re.findall(
                r"^(Calibrating|(?:Export|Check|Compil)ing [\w-]+).* \.\.\.$", capsys.readouterr().err, re.M
            )
        )

    return stages_that_ran


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"precision": "INT8"}, set()),
        ({"recipe": "max"}, set()),  # picks the same layers and ranges here
        ({"recipe": "percentile"}, INT8),
        ({"ignored_layers": "mid_block"}, INT8),
        ({"calibration_size": 3}, CALIBRATION | INT8),
        ({"calibration_seed": 7}, CALIBRATION | INT8),
        ({"num_inference_steps": 2}, CALIBRATION | INT8),
        ({"scheduler": "ddim"}, CALIBRATION | INT8),
        ({"batch_size": 2}, CALIBRATION | REFERENCE | INT8),
        ({"height": 16}, CALIBRATION | REFERENCE | INT8),
        ({"dtype": "fp32"}, REFERENCE | INT8),
        ({"target": "sm120"}, PLANS),
        ({"optimization_level": 1}, PLANS),
        ({"force": True}, CALIBRATION | REFERENCE | INT8),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_changed_option(rebuild, change, expected):
    assert rebuild(**change) == expected
    assert rebuild(**change | {"force": False}) == set()


def test_weights_edited_in_place_with_the_same_size_and_time(rebuild, home):
    path = home / "model/unet/diffusion_pytorch_model.safetensors"
    assert rebuild() == set()
    before, weights = path.stat(), load_file(path)
    weights["conv_in.bias"] += 0.01
    save_file(weights, home / "edited", metadata={"format": "pt"})
    with path.open("r+b") as file:
        file.write((home / "edited").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert rebuild() == CALIBRATION | REFERENCE | INT8


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        ("nvidia-modelopt", CALIBRATION | INT8),
        ("onnx", REFERENCE | INT8),
        ("torch", CALIBRATION | REFERENCE | INT8),
    ],
)
def test_another_version_of_a_library(rebuild, monkeypatch, package, expected):
    version = files.metadata.version
    monkeypatch.setattr(files.metadata, "version", lambda name: "99.0" if name == package else version(name))
    assert rebuild() == expected


def test_another_version_of_the_compiler(rebuild, monkeypatch):
    monkeypatch.setattr(hardware, "installed_compilers", lambda: {hardware.RTX: "9.9"})
    assert rebuild() == PLANS


@pytest.mark.parametrize(
    ("damaged", "expected"), [("int8/unet.plan", {"Compiling int8"}), ("int8/unet.onnx.data", INT8)]
)
def test_a_damaged_file_is_made_again(rebuild, home, damaged, expected):
    (home / "bundle" / damaged).write_bytes(b"cut")
    assert rebuild() == expected


def test_a_small_builds_needs_are_given_in_mib(home, capsys):
    build(home / "model", home / "bundle", force=True, **BASE)
    assert re.search(
        r"needs roughly \d+ s, and about [1-9]\d* MiB of disk and [1-9]\d* MiB of memory",
        capsys.readouterr().err,
    )


def test_a_bundle_outlives_the_cache(rebuild, home):
    shutil.rmtree(home / "cache")
    assert rebuild() == set()
    assert rebuild(recipe="mse") == CALIBRATION | INT8


def test_adding_a_variant_keeps_the_others_and_the_stored_sampling(rebuild, home):
    before = open_bundle(home / "bundle").manifest
    ran = rebuild(precision="fp8", name="Mine", num_inference_steps=None)
    assert ran == {"Exporting mine", "Checking mine", "Compiling mine"}
    after = open_bundle(home / "bundle").manifest
    assert list(after.variants) == ["reference", "int8", "mine"]
    assert after.variants["int8"] == before.variants["int8"]
    assert after.sampling.num_inference_steps == 3


def test_a_kept_variant_follows_its_reference_with_its_own_recipe(rebuild, home):
    assert rebuild(precision="none", recipe=None, batch_size=2) == CALIBRATION | REFERENCE | INT8
    variant = open_bundle(home / "bundle").manifest.variants["int8"]
    assert variant.components["unet"].signature.inputs[0].shape[0] == 2
    assert variant.recipe["corrections"] == []


@pytest.mark.slow
def test_a_kept_variant_is_rebuilt_on_its_own_prompts_and_with_its_own_toolchain(saved, tmp_path):
    model, prompts = saved(unets.sd15), tmp_path / "mine.txt"
    prompts.write_text("a cat\na dog\n")
    options = BASE | {"calibration_steps": 2, "hardware_compatible": "ampere-plus", "optimization_level": 1}
    build(model, tmp_path / "bundle", calibration_prompts=prompts, **options)
    direct = open_bundle(
        build(model, tmp_path / "direct", calibration_prompts=prompts, batch_size=2, **options)
    )
    prompts.unlink()
    shutil.rmtree(files.cache_dir("calibration"))
    after = open_bundle(build(model, tmp_path / "bundle", **BASE | {"precision": "fp8", "batch_size": 2}))
    int8, fp8 = after.manifest.variants["int8"], after.manifest.variants["fp8"]
    assert int8 == direct.manifest.variants["int8"]
    assert [sample.prompt for sample in int8.calibration.samples] == ["a cat", "a dog"]
    scales = int8.components["unet"].scales
    assert after.manifest.files[scales] == direct.manifest.files[scales]
    assert fp8.calibration.prompts == "built-in"
    assert fp8.components["unet"].plans[0].hardware_compatible == "ampere-plus"  # as the bundle has it


def test_a_rebuild_names_the_plans_that_it_drops(home, capsys):
    build(home / "model", home / "bundle", precision="none", target="sm120", batch_size=2)
    assert "int8 loses its other plans, for sm89" in capsys.readouterr().err
    (plan,) = open_bundle(home / "bundle").manifest.variants["int8"].components["unet"].plans
    assert plan.target == "sm120"


@pytest.mark.parametrize("streaming", [False, True])
def test_weight_streaming_is_advised_only_if_it_was_not_given(home, monkeypatch, capsys, streaming):
    full = mock.Mock(available=lambda: False, on_gpu=lambda device: True, free_bytes=lambda: 0)
    monkeypatch.setattr(source_model, "cuda", full)
    monkeypatch.setattr(source_model.memory, "check_room", mock.Mock())
    monkeypatch.setattr(source_model, "place", mock.Mock(side_effect=InputError("far enough")))
    with pytest.raises(InputError, match="far enough"):
        build(home / "model", home / "bundle", force=True, weight_streaming=streaming, **BASE)
    assert ("needs --weight-streaming" in capsys.readouterr().err) != streaming


def test_compile_needs_only_the_bundle_and_keeps_other_targets(home):
    shutil.rmtree(home / "model")
    shutil.rmtree(home / "cache")
    moved = shutil.move(home / "bundle", home / "moved")
    with stages_in_process():
        bundle = compile_bundle(moved, choose_toolchain("sm120"), None, [], force=False)
    component = bundle.manifest.variants["int8"].components["unet"]
    assert [(plan.target, plan.path) for plan in component.plans] == [
        ("sm89", "int8/unet.plan"),
        ("sm120", "int8/unet.sm120.plan"),
    ]
    assert bundle.file(component.plan).stat().st_size > 100_000


def test_compile_refuses_fp8_for_an_old_gpu_unless_it_is_left_out(rebuild, home):
    rebuild(precision="fp8")
    with pytest.raises(InputError, match="--variant"):
        compile_bundle(home / "bundle", choose_toolchain("sm86"), None, [], force=False)
    with stages_in_process(real_plans=False):
        variants = compile_bundle(
            home / "bundle", choose_toolchain("sm86"), None, ["int8"], force=False
        ).manifest.variants
    assert [len(variant.components["unet"].plans) for variant in variants.values()] == [2, 2, 1]


def test_a_build_says_that_it_reuses_the_calibration_only_if_it_does_not_calibrate(home, capsys):
    def said(**options):
        capsys.readouterr()
        build(home / "model", home / "bundle", **BASE | options)
        log = capsys.readouterr().err
        return "Reusing the calibration" in log, "Calibrating" in log

    assert said(name="clipped", recipe="percentile") == (True, False)
    assert said(name="more", calibration_size=3) == (False, True)
