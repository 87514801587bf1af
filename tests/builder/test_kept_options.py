"""An option that a rebuild does not name keeps the bundle's value, and --reset clears it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import trtcmp
from harness.building import stages_in_process
from miniatures import unets
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.plans import compile_bundle
from trtcmp._core.compiler.targets import choose_toolchain

PROMPTS = ["a secret cat", "a secret dog", "a secret owl"]


@pytest.fixture(autouse=True)
def _in_process():
    with stages_in_process(real_plans=False):
        yield


@pytest.fixture(scope="module")
def model(saved):
    return saved(unets.sd15)


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    (prompts := folder / "mine.txt").write_text("\n".join(PROMPTS))
    name, layer = next(item for item in unets.sd15().unet.named_modules() if item[0].endswith("attn1.to_v"))
    shapes = {"A": (2, layer.in_features), "B": (layer.out_features, 2)}
    tensors = {f"unet.{name}.lora_{side}.weight": torch.full(shape, 0.1) for side, shape in shapes.items()}
    save_file(tensors, lora := folder / "style.safetensors")
    with stages_in_process(real_plans=False):
        trtcmp.build(
            model,
            folder / "bundle",
            precision="int8",
            recipe="stock",
            ignored_layers="mid_block.*",
            calibration_prompts=prompts,
            calibration_size=2,
            calibration_seed=5,
            calibration_steps=1,
            num_inference_steps=2,
            lora=(lora, 0.5),
            target="sm86",
            optimization_level=1,
        )
    prompts.unlink()
    return folder / "bundle"


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def manifest(bundle):
    return open_bundle(bundle).manifest


def plans(bundle, variant="int8"):
    component = manifest(bundle).variants[variant].components["unet"]
    return {plan.target: plan.optimization_level for plan in component.plans}


def test_a_build_that_names_nothing_changes_nothing(model, bundle, original):
    assert command("build", model, "--out", bundle) == 0
    assert manifest(bundle) == manifest(original)


def test_a_new_size_changes_nothing_else_and_is_compiled_for_every_target(model, bundle, original):
    compile_bundle(bundle, choose_toolchain("sm120"), None, [], force=False)
    trtcmp.build(model, bundle, batch_size=2)
    before, after = manifest(original), manifest(bundle)
    old, new = before.variants["int8"], after.variants["int8"]
    assert list(after.variants) == ["reference", "int8"] and after.served["batch_size"] == (2, 2)
    assert (new.recipe, new.calibration.samples) == (old.recipe, old.calibration.samples)
    assert new.components["unet"].quantized == old.components["unet"].quantized
    assert (after.source.loras, new.calibration.sampling.num_inference_steps) == (before.source.loras, 1)
    assert plans(bundle) == plans(bundle, "reference") == {"sm86": 1, "sm120": 3}


def test_a_flag_at_its_default_value_counts_as_named(model, bundle):
    assert command("build", model, "--out", bundle, "--optimization-level", 3) == 0
    assert plans(bundle) == plans(bundle, "reference") == {"sm86": 3}


def test_each_option_of_a_variant_changes_alone(model, bundle):
    trtcmp.build(model, bundle, calibration_size=3, reset="--ignored-layers")
    variant = manifest(bundle).variants["int8"]
    samples = [(sample.prompt, sample.seed) for sample in variant.calibration.samples]
    assert samples == list(zip(PROMPTS, (5, 6, 7), strict=True))
    assert any(layer.startswith("mid_block") for layer in variant.components["unet"].quantized)
    assert variant.recipe["corrections"] == []  # still the stock recipe


def test_a_new_name_starts_from_the_defaults_and_does_not_stick(model, bundle, original):
    trtcmp.build(model, bundle, name="other", precision="int8", recipe="stock", calibration_size=1)
    before = manifest(bundle)
    other = before.variants["other"]
    assert (other.calibration.prompts, other.recipe["ignored_layers"]) == ("built-in", [])
    assert plans(bundle, "other") == {"sm86": 1}
    trtcmp.build(model, bundle, ignored_layers="up_blocks.*")
    after = manifest(bundle)
    assert after.variants["other"] == other and after.recorded.keys() == before.recorded.keys()
    assert after.variants["int8"].recipe["ignored_layers"] == ["up_blocks.*"]
    assert after.variants["int8"].calibration == manifest(original).variants["int8"].calibration


def test_a_project_file_is_the_whole_truth(model, bundle, tmp_path):
    (project := tmp_path / "trtcmp.toml").write_text(
        f"model = '{model}'\nbundle = 'bundle'\nprecision = 'int8'\nrecipe = 'stock'\n"
        "calibration_size = 1\ncalibration_steps = 1\nscheduler = 'ddim'\n"
    )
    assert command("build", "--config", project, "--reset", "scheduler") == 0
    after = manifest(bundle)
    variant = after.variants["int8"]
    assert (after.source.loras, after.sampling.num_inference_steps, after.sampling.scheduler) == (
        (),
        None,
        None,
    )
    assert (variant.calibration.prompts, variant.recipe["ignored_layers"]) == ("built-in", [])
    assert plans(bundle) == {"sm89": 3}


def test_a_bundle_that_did_not_record_its_options_keeps_what_they_gave(model, bundle, original):
    stored = json.loads((bundle / "manifest.json").read_text())
    int8 = stored["variants"]["int8"]
    del stored["calibration"], int8["recipe_options"], int8["calibration"]["options"]
    (bundle / "manifest.json").write_text(json.dumps(stored))
    trtcmp.build(model, bundle)
    assert manifest(bundle).files == manifest(original).files


@pytest.mark.parametrize(
    ("reset", "message"),
    [("ignored-layer", "Did you mean 'ignored-layers'"), ("force", "never keeps --force")],
)
def test_a_mistaken_reset_is_refused(model, original, reset, message):
    with pytest.raises(InputError, match=message):
        trtcmp.build(model, original, reset=[reset])


@pytest.mark.parametrize("name", ["Manifest.json", "report.html", "SOURCE", "controls", "a."])
def test_a_variant_cannot_take_the_name_of_a_file_of_ours(model, original, name):
    with pytest.raises(InputError, match="cannot name a variant"):
        trtcmp.build(model, original, precision="int8", name=name)


def test_failures_and_the_default_outlive_a_rebuild_and_decide_what_is_packed(model, bundle, tmp_path):
    def record(changed):
        (bundle / "manifest.json").write_text(changed.model_dump_json())

    def packed(folder, **options):
        return manifest(trtcmp.pack(bundle, tmp_path / folder, self_contained=False, **options))

    record(manifest(bundle).with_outcome("int8", "It missed."))
    with pytest.raises(InputError, match=r"It missed\. .*--variant"):
        packed("refused")
    assert packed("named", variant="int8").why_failed("int8") == "It missed."
    trtcmp.build(model, bundle, parent="int8", name="child", ignored_layers="up_blocks.*")
    without = packed("without")
    assert (list(without.variants), without.failures) == (["reference", "child"], {})
    record(manifest(bundle).with_outcome("int8", None).with_(default_variant="child"))
    trtcmp.build(model, bundle, name="child")
    assert manifest(bundle).variants["child"].derivation.ignored_layers == ("up_blocks.*",)
    assert list(packed("default").variants) == ["reference", "child"]
    assert packed("other", variant="int8").default_variant is None


def test_a_pack_is_rebuilt_only_with_force_and_with_what_it_left_out(model, original, tmp_path):
    pack = trtcmp.pack(original, tmp_path / "pack", variant="int8", slim=True)
    before = {path: path.is_file() and path.read_bytes() for path in pack.rglob("*")}
    assert b"a secret" not in before[pack / "manifest.json"]
    with pytest.raises(InputError, match=r"is a pack.*--force"):
        trtcmp.build(model, pack, batch_size=2)
    assert {path: path.is_file() and path.read_bytes() for path in pack.rglob("*")} == before
    with pytest.raises(InputError, match="--reset lora"):
        trtcmp.build(model, pack, force=True)
    with pytest.raises(InputError, match="--reset calibration-prompts"):
        trtcmp.build(model, pack, force=True, reset="lora")
    trtcmp.build(model, pack, force=True, reset=["lora", "calibration_prompts"])
    assert not manifest(pack).is_pack and (pack / "int8/unet.onnx").exists() and plans(pack) == {"sm86": 1}
