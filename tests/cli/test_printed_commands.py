"""Each command that trtcmp prints is provoked, and then run as it was printed."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest

import trtcmp
from harness.building import build, stages_in_process
from miniatures import unets
from tests.support.checkpoints import tuned
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._config.commands import CONFIGS

OPTIONS = {"precision": "int8", "recipe": "stock", "ignored_layers": "mid_block", "target": "sm86"}
BUNDLE = "it's a bundle"  # which a shell needs quoted


@pytest.fixture
def bundle(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(built(unets.ddpm, **OPTIONS), BUNDLE))


@pytest.fixture
def run(capsys):
    """run(status, *words) checks a command's exit status, and returns all that it printed."""

    def checked(status, *words):
        capsys.readouterr()
        actual, printed = command(*words), "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return checked


def advice(printed, name):
    """The words of the last `trtcmp NAME` command, which ends at a backtick or at the end of its line."""
    return [name, *shlex.split(re.findall(rf"trtcmp {name} ([^`\n]+)", printed)[-1])]


def user_choices(bundle):
    variants = open_bundle(bundle).manifest.variants
    return list(variants), variants["int8"].recipe, variants["int8"].calibration.size


def test_the_builds_for_other_sizes_change_nothing_else(bundle, run):
    before = user_choices(bundle)
    words = ("generate", bundle, "--out", "two", "--batch-size", 2)
    run(0, *advice(run(2, *words), "build"))
    run(0, *words)
    run(0, "build", open_bundle(bundle).manifest.source.model, "--out", bundle, "--batch-range", "1:2")
    words = ("generate", bundle, "--out", "three", "--batch-size", 3)
    run(0, *advice(run(2, *words), "build"))
    run(0, *words)
    assert user_choices(bundle) == before and open_bundle(bundle).manifest.served["batch_size"] == (1, 3)


def test_the_build_for_a_changed_source(bundle, saved, run):
    model = shutil.copytree(saved(unets.ddpm), "a model")
    tuned(unets.ddpm().unet).save_pretrained(Path(model, "unet"))
    before, words = user_choices(bundle), ("generate", bundle, "--out", "images", "--model", model)
    run(0, *advice(run(2, *words), "build"))
    run(0, *words)
    assert user_choices(bundle) == before


def test_no_build_is_printed_for_a_pack(bundle, run):
    run(0, "pack", bundle, "--out", "pack")
    printed = run(2, "generate", "pack", "--out", "images", "--batch-size", 2)
    assert "trtcmp build" not in printed and "packed from again with --batch-size 2" in printed


def test_a_bundle_of_an_object_gets_a_call_in_python(tmp_path):
    model = unets.ddpm()
    bundle = build(model, tmp_path / BUNDLE, precision="none")
    with pytest.raises(InputError) as refusal:
        trtcmp.load(bundle, model=model, batch_size=2)
    with stages_in_process(real_plans=False):
        eval(re.search(r"trtcmp\.build\(.*\)", str(refusal.value))[0], {"trtcmp": trtcmp, "model": model})
    assert open_bundle(bundle).manifest.served["batch_size"] == (2, 2)


def test_the_build_that_triton_needs(bundle, saved, run):
    run(0, "build", saved(unets.ddpm), "--out", bundle, "--swap-lora")
    run(0, *advice(run(2, "export-triton", bundle, "--out", "models"), "build"))
    printed = run(2, "export-triton", bundle, "--out", "models")
    assert "only for the GPU present" in run(2, *advice(printed, "compile"), "--target", "sm75")


def test_the_compile_for_a_missing_plan(bundle, run):
    words = ("pack", bundle, "--out", "pack", "--target", "sm120", "--no-self-contained")
    run(0, *advice(run(2, *words), "compile"))
    run(0, *words)


def test_the_inspection_of_one_variant(bundle, run):
    assert "conv" in run(0, *advice(run(0, "inspect", bundle), "inspect"))


@pytest.mark.slow
def test_the_steps_after_a_failed_gate(bundle, run):
    printed = run(1, "compare", bundle, "--samples", 2, "--min-psnr", 90)
    printed = run(1, *advice(printed, "compare"))
    old = open_bundle(bundle).manifest.variants["int8"]
    run(0, *advice(printed, "build"))
    _, kept, new = open_bundle(bundle).manifest.variants.values()
    assert kept == old and set(new.components["unet"].quantized) < set(old.components["unet"].quantized)
    few = ("--groups", 2, "--rank-samples", 1, "--search-samples", 1, "--confirm-samples", 2)
    assert command(*advice(printed, "tune"), *few) in (0, 1)  # 1 if it misses so high a target


@pytest.mark.slow
def test_the_commands_that_repeat_a_tuning(bundle, run):
    few = ("--variant", "int8", "--search-samples", 1, "--confirm-samples", 2)
    layers = run(0, "tune", bundle, *few, "--min-quantized", 0.2, "--groups", 3, "--rank-samples", 1)
    steps = run(0, "tune", bundle, *few, "--computed-steps", 2, "--fit-samples", 2, "--scheduler", "ddim")
    before = {name: variant.key for name, variant in open_bundle(bundle).manifest.variants.items()}
    run(0, *advice(layers, "build"))
    run(0, *advice(steps, "tune"))
    assert {name: variant.key for name, variant in open_bundle(bundle).manifest.variants.items()} == before


def test_every_command_that_a_message_mentions_has_its_flags():
    texts = [
        node.value
        for path in Path(trtcmp.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    mentions = [mention for text in texts for mention in re.findall(r"`trtcmp ([a-z][a-z-]*)([^`]*)", text)]
    assert len(mentions) > 20
    for name, rest in mentions:
        flags = {flag for option in CONFIGS[name].options() for flag in (option.flag, option.negated_flag)}
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags | {"--config"}, (name, rest)
