"""`tune` with no --variant, on the toy. Its plans are placeholders, so time is counted in multiply-adds."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

import trtcmp
from harness.building import build, stages_in_process
from miniatures import scenes, toy
from tests.support.stock import command
from trtcmp._bundle.bundle import open_bundle
from trtcmp._compare.run_folder import read_report
from trtcmp._leaves.tuning import step_recording, step_search, trials
from trtcmp._leaves.tuning.report import summary

pytestmark = pytest.mark.slow

STEPS, TARGET_DB = 10, 30
BUILD = toy.SAMPLING | {"num_inference_steps": STEPS, "precision": "fp8", "recipe": "stock", "target": "sm89"}
FEW = {"fit_samples": 3, "search_samples": 3, "confirm_samples": 4, "rank_samples": 1, "groups": 4}


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stages_in_process(real_plans=False):
        yield


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    prompts = tmp_path_factory.mktemp("prompts") / "captions.txt"
    prompts.write_text("".join(f"{scene.caption}\n" for scene in scenes.UNSEEN_SCENES[:9]))
    return FEW | {"prompts": prompts}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return build(toy.FOLDER, tmp_path_factory.mktemp("toy") / "bundle", **BUILD)


@pytest.fixture(scope="module")
def tuned(original, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    with stages_in_process(real_plans=False):
        bundle = shutil.copytree(original, folder / "bundle")
        return trtcmp.tune(bundle, min_psnr=TARGET_DB, out=folder / "out", **options)


@pytest.fixture
def bundle(tuned, tmp_path):
    return shutil.copytree(tuned.bundle, tmp_path / "bundle")


def manifest_of(bundle):
    return open_bundle(bundle).manifest


def test_it_tries_every_precision_and_adds_only_the_fastest_point_that_passed(tuned, original):
    before, after = manifest_of(original), manifest_of(tuned.bundle)
    assert {trial.base for trial in tuned.trials} >= {"fp8", "int8"}
    assert list(after.variants) == [*before.variants, "best"] and after.default_variant == "best"
    assert before.files.items() <= after.files.items()
    root = Path(tuned.bundle)
    on_disk = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    assert {path for path in on_disk if not path.endswith("lock")} == {*after.files, "manifest.json"}
    confirmed = [trial for trial in tuned.trials if trial.purpose == "confirmation" and trial.passed]
    assert tuned.verdict == "pass" and tuned.result.speedup == max(trial.speedup for trial in confirmed) > 1
    assert "counted in multiply-adds" in summary(tuned)


def test_the_confirmation_is_a_run_of_unseen_samples_that_verify_accepts(tuned):
    samples = read_report(tuned.out).candidates["best"].samples
    assert {sample.seed: sample.metrics["psnr_db"] for sample in samples} == tuned.result.psnr_db_by_seed
    searched = [trial for trial in tuned.trials if trial.purpose == "search"]
    assert not any(trial.psnr_db_by_seed.keys() & tuned.result.psnr_db_by_seed.keys() for trial in searched)
    assert not {trial.pictures[0].prompt for trial in searched} & {sample.prompt for sample in samples}
    assert command(*shlex.split(summary(tuned).split("Verify:")[1].splitlines()[0])[1:]) == 0


def test_generate_and_pack_take_it_unasked(tuned, bundle):
    sample = read_report(tuned.out).candidates["best"].samples[0]
    trtcmp.pack(bundle, "release")
    assert command("verify", "release", "--report", tuned.out, "--graphs") == 0
    made = trtcmp.generate("release", "pictures", prompt=sample.prompt, seed=sample.seed)
    assert Path("pictures", made.samples[0].file).read_bytes() == Path(tuned.out, sample.file).read_bytes()


def test_the_page_shows_every_point_and_its_commands_add_those_points(tuned, bundle):
    page, shown = (
        Path(tuned.out, "tune.html").read_text(),
        [t for t in tuned.trials if t.purpose != "control"],
    )
    assert page.count("<circle") == len(tuned.trials) and page.count("<img") == 4 * len(shown)
    commands = [html.unescape(text) for text in re.findall("<pre>(.*?)</pre>", page)]
    assert commands[:-1] == [trial.command for trial in shown if trial.command]
    takeable = [trial for trial in shown if trial.command]
    for trial in (takeable[0], max(takeable, key=lambda trial: (trial.returned_layers, trial.speedup))):
        assert command("tune", bundle, *shlex.split(trial.command)[3:]) == 0
        manifest = manifest_of(bundle)
        taken = manifest.variants[manifest.default_variant]
        assert manifest.default_variant != "best" and taken.precision == trial.base
        assert (taken.recipe["corrections"], taken.recipe["ranges"]) == ([], "max")  # stock, as in the search
        assert (taken.skipping and taken.skipping.computed_steps) == (trial.computed and len(trial.computed))


def test_a_second_search_runs_no_trial_again(tuned, bundle, options):
    with mock.patch.object(trials, "compare_variants", wraps=trials.compare_variants) as compared:
        again = trtcmp.tune(bundle, min_psnr=TARGET_DB, **options)
    assert not any(call.kwargs["trial"] for call in compared.call_args_list)
    assert again.result.psnr_db == tuned.result.psnr_db


def test_if_nothing_beats_the_reference_the_bundle_stays_as_it_is(bundle, options):
    before = (bundle / "manifest.json").read_bytes()
    tuning = trtcmp.tune(bundle, min_psnr=95, precision="fp8", name="exact", **options)
    assert (tuning.verdict, tuning.added) == ("fail", False)
    assert "Nothing beats the reference" in summary(tuning)
    assert (bundle / "manifest.json").read_bytes() == before and not list(bundle.glob(".trtcmp/staging/*"))


def test_a_new_precision_with_kept_layers_and_skipped_steps_follows_a_rebuild(bundle, options):
    trtcmp.tune(bundle, point="int8:1:7", name="mixed", gate="none", **options)
    before = manifest_of(bundle).variants["mixed"]
    assert (before.parent, before.precision, before.skipping.computed_steps) == ("reference", "int8", 7)
    assert before.recipe["unquantized_layers"]["transformer"] and "int8" not in manifest_of(bundle).variants
    build(toy.FOLDER, bundle, **BUILD, batch_range="1:2", batch_size=1)
    after = manifest_of(bundle).variants["mixed"]
    assert after.key != before.key and not after.has_stale_schedule
    assert after.components["transformer"].quantized == before.components["transformer"].quantized


def test_the_layers_of_a_variant_that_skips_steps_are_tuned_and_its_steps_too(bundle, options):
    trtcmp.tune(bundle, "fp8", computed_steps=7, name="quick", **options)
    layers = trtcmp.tune(bundle, "quick", min_quantized=0.3, name="careful", **options)
    steps = trtcmp.tune(bundle, "careful", computed_steps=5, **options)
    variants = manifest_of(bundle).variants
    assert layers.result.returned_layers and variants["careful"].skipping.computed_steps == 7
    assert variants[steps.variant].components == variants["careful"].components
    assert steps.result.engine_calls == 5 and manifest_of(bundle).default_variant == "best"


def test_steps_that_cannot_be_skipped_leave_the_other_choices(bundle, options):
    refusal = step_recording.CannotSkipError("Steps cannot be skipped here.")
    with mock.patch.object(step_search, "record_batch", side_effect=refusal):
        tuning = trtcmp.tune(bundle, min_psnr=20, gate="none", precision="fp8", guidance_scale=2.0, **options)
    assert (tuning.verdict, tuning.result.point) == ("pass", "fp8:0:all")


def test_a_project_file_sets_the_target_for_every_size_and_adapter(options):
    Path("loras").mkdir()
    shutil.copy(toy.PALE_LORA, "loras")
    ranges = {"height": 32, "width": 32, "width_range": "24:32"}
    build(toy.FOLDER, "bundle", **BUILD | ranges | {"swap_lora": True})
    counts = "".join(f"{name} = {count}\n" for name, count in FEW.items())
    Path("trtcmp.toml").write_text(
        f'bundle = "bundle"\nname = "fp8"\nprompts = "{options["prompts"]}"\nsizes = "32x32,24x32"\n'
        f'lora_dir = "loras"\n[gates]\ngate = "none"\nmin_psnr = 27\n'
        f'[tune]\nprecision = "fp8"\nout = "out"\n{counts}'
    )
    assert command("tune", "--config", "trtcmp.toml") == 0
    rows = read_report("out").candidates["best"].rows
    assert {(row.size, row.lora) for row in rows} == {("24x32", None), ("32x32", "pale"), ("24x32", "pale")}
    assert min(row.metrics["psnr_db"].mean for row in rows) >= 27
    assert json.loads(Path("out/tune.json").read_text())["min_psnr_db"] == 27


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"gpu": "L41"}, "Give one of"),
        ({"precision": "nvfp4"}, "sm89 has no NVFP4"),
        ({"precision": "fp8", "variant": "fp8", "min_psnr": 30}, "would have no effect"),
        ({"point": "fp8"}, "as tune.html gives it"),
        ({"point": "fp16:0:all"}, "neither has nor can build"),
        ({"point": "reference:0:all"}, "is the reference itself"),
        ({"gate": "stict"}, "Did you mean 'strict'"),
        ({"sizes": "64x64"}, "serve only 32"),
        ({"name": "fp8"}, "would replace"),
        ({"min_quantized": 1}, "No variant or precision is left"),
    ],
)
def test_bad_input_is_refused(original, bad, message):
    with pytest.raises(trtcmp.InputError, match=message):
        trtcmp.tune(original, **FEW | bad)
