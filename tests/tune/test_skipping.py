"""Variants that skip steps, from the search to the files that are shipped."""

import json
import shlex
import shutil
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from harness.building import build, stages_in_process
from harness.calling import image
from miniatures import unets, video_transformers
from tests.deploy.test_triton import compile_classic
from tests.support.deploying import flip_a_byte
from tests.support.stock import command
from tests.tasks.test_images import controlnet
from trtcmp._bundle.bundle import open_bundle
from trtcmp._compare.run_folder import read_report
from trtcmp._core.inputs.media import read_image
from trtcmp._leaves.tuning import step_fitting, step_search
from trtcmp._runtime.runner import Runner
from trtcmp._util.errors import InputError

FEW = {"fit_samples": 2, "search_samples": 1, "confirm_samples": 2}
# With strong guidance, FP8's own error would hide what the fit gains.
SAMPLING = {"scheduler": "ddim", "num_inference_steps": 8, "height": 8, "width": 8, "guidance_scale": 1.5}
NAME = "fp8-4calls"


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stages_in_process(real_plans=False):
        yield


@pytest.fixture(scope="module")
def plain(built):
    return built(unets.sd21, precision="fp8", recipe="stock", **SAMPLING)


@pytest.fixture(scope="module")
def tuned(plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skipping")
    shutil.copytree(plain, folder / "bundle")
    return trtcmp.tune(folder / "bundle", "fp8", computed_steps=4, out=folder / "out", **FEW)


@pytest.fixture
def bundle(tuned, tmp_path):
    return shutil.copytree(tuned.bundle, tmp_path / "bundle")


@pytest.fixture(scope="module")
def judged(tuned, tmp_path_factory):
    run, seeds = tmp_path_factory.mktemp("run"), tuned.result.psnr_db_by_seed
    prompts = [sample.prompt for sample in read_report(tuned.out).candidates[NAME].samples]
    return run, trtcmp.compare(tuned.bundle, run, prompt=prompts[:2], seed=min(seeds), gate="none")


def test_the_variant_adds_one_file_and_shares_the_plans(tuned, plain):
    before, after = open_bundle(plain).manifest, open_bundle(tuned.bundle).manifest
    assert after.files.keys() - before.files.keys() == {f"{NAME}/schedule.json"}
    assert after.variants[NAME].components == before.variants["fp8"].components
    assert (tuned.verdict, tuned.result.engine_calls, tuned.control.engine_calls) == ("pass", 4, 4)
    assert after.default_variant is None


def test_compare_counts_the_calls_and_has_the_control(tuned, judged):
    run, report = judged
    stored = json.loads((run / "report.json").read_text())
    assert [stored["candidates"][name]["engine_calls"] for name in ("fp8", NAME)] == [8, 4]
    skipping = report.candidates[NAME]
    assert skipping.metrics["psnr_db"].mean == pytest.approx(tuned.result.psnr_db.mean)
    assert skipping.control.beaten and skipping.control.psnr_db.mean == pytest.approx(
        tuned.control.psnr_db.mean
    )
    assert "control: 4 plain steps" in (run / "report.html").read_text()


def test_the_schedule_alone_lets_a_client_of_stock_diffusers_make_the_image(bundle):
    """As a Triton client would, here with the reference's own schedule and PyTorch."""
    trtcmp.tune(bundle, "reference", computed_steps=4, **FEW)
    steps = json.loads((bundle / "reference-4calls/schedule.json").read_text())["steps"]
    stock = unets.sd21()
    scheduler = diffusers.DDIMScheduler.from_config(stock.scheduler.config)
    scheduler.set_timesteps(8)
    with torch.no_grad():
        text = torch.cat(stock.encode_prompt("a cat", "cpu", 1, True)[::-1])
        side, held = 8 // stock.vae_scale_factor, {}
        x = torch.randn(1, 4, side, side, generator=torch.Generator().manual_seed(0))
        for at, (step, timestep) in enumerate(zip(steps, scheduler.timesteps, strict=True)):
            held["latents", at] = x
            if step["computed"]:
                bare, prompted = stock.unet(torch.cat([x, x]), timestep, text).sample.chunk(2)
                held["output", at] = bare + SAMPLING["guidance_scale"] * (prompted - bare)
            output = sum(term["weight"] * held[term["kind"], term["step"]] for term in step["terms"])
            x = scheduler.step(output, timestep, x).prev_sample
        expected = (stock.vae.decode(x / stock.vae.config.scaling_factor).sample / 2 + 0.5).clamp(0, 1)
    actual = image(trtcmp.load(bundle, "reference-4calls"), "a cat")
    np.testing.assert_allclose(actual, 255 * expected[0].movedim(0, -1), atol=3)


def test_load_and_generate_make_the_image_that_was_judged(bundle, judged):
    run, report = judged
    sample = report.candidates[NAME].samples[0]
    expected = read_image(run / sample.file)
    for loop in ("fused", "pipeline"):
        loaded = trtcmp.load(bundle, NAME, loop=loop)
        assert np.array_equal(image(loaded, sample.prompt, seed=sample.seed), expected)
    made = trtcmp.generate(bundle, "out", variant=NAME, prompt=sample.prompt, seed=sample.seed)
    assert np.array_equal(read_image(f"out/{made.samples[0].file}"), expected)


@pytest.mark.parametrize(
    "other", [{"num_inference_steps": 6}, {"scheduler": "euler"}, {"pipeline_args": {"eta": 0.5}}], ids=str
)
@pytest.mark.slow
def test_other_steps_are_refused_with_a_command_that_fits_them(bundle, other):
    with pytest.raises(InputError, match="hold only for what they were fitted to") as refusal:
        trtcmp.compare(bundle, "run", candidate=NAME, samples=1, **other)
    words = shlex.split(str(refusal.value).rpartition(": trtcmp ")[2])
    assert command(*words, "--fit-samples", 1, "--search-samples", 1, "--confirm-samples", 1) == 0
    report = trtcmp.compare(bundle, "run", candidate=words[words.index("--name") + 1], samples=1, **other)
    assert [candidate.engine_calls for candidate in report.candidates.values()] == [
        int(words[words.index("--computed-steps") + 1])
    ]


def test_a_loaded_pipeline_refuses_other_steps_but_not_other_guidance(bundle):
    loaded = trtcmp.load(bundle, NAME)
    assert not np.array_equal(image(loaded, "a", guidance_scale=3.0), image(loaded, "a"))
    with pytest.raises(InputError, match="num_inference_steps 8, not 5"):
        image(loaded, "a", num_inference_steps=5)
    loaded.scheduler = diffusers.DDIMScheduler.from_config(
        loaded.scheduler.config, timestep_spacing="trailing"
    )
    with pytest.raises(InputError, match="timestep_spacing"):
        image(loaded, "a")


def test_compare_at_other_steps_fails_until_it_is_left_out(bundle):
    report = trtcmp.compare(bundle, "run", samples=1, num_inference_steps=3, gate="none")
    assert list(report.candidates) == ["fp8"] and report.notes[0].startswith(f"{NAME} was not scored")
    assert report.verdict == "fail" and list(report.unscored) == [NAME]
    assert "--candidate fp8 " in report.next_step.command


@pytest.mark.slow
def test_drift_follows_the_skipped_steps(bundle):
    report = trtcmp.compare(bundle, "run", candidate=f"fp8,{NAME}", samples=1, layers=True)
    plain, skipping = report.candidates["fp8"], report.candidates[NAME]
    assert (skipping.engine_calls, len(skipping.drift)) == (4, 8)
    with_skips, without = ({row.name: row.own_sqnr_db for row in side.layers} for side in (skipping, plain))
    assert with_skips == without
    assert [row.denoiser_error for row in skipping.drift] == [row.denoiser_error for row in plain.drift]
    assert all(row.latent_drift for row in skipping.drift[1:])
    assert skipping.drift[-1].latent_drift != plain.drift[-1].latent_drift


def test_verify_and_pack_cover_the_schedule(bundle, judged):
    run, _ = judged
    assert command("pack", bundle, "--variant", NAME, "--out", "packed") == 0
    assert command("verify", "packed", "--report", run, "--graphs") == 0
    trtcmp.compare(bundle, "without", candidate="fp8", samples=1, gate="none")
    assert command("verify", bundle, "--report", "without", "--graphs", "--variant", "fp8") == 0
    assert command("verify", bundle, "--report", "without", "--graphs", "--variant", NAME) == 1
    trtcmp.tune(bundle, "fp8", computed_steps=3, name=NAME, **FEW)
    assert command("verify", bundle, "--report", run, "--graphs", "--variant", NAME) == 1
    flip_a_byte(bundle / NAME / "schedule.json")
    with pytest.raises(InputError, match=r"schedule\.json"):
        trtcmp.load(bundle, NAME)


def test_triton_gets_the_schedule_and_a_word_on_the_client(bundle, tmp_path, capsys):
    compile_classic(bundle)
    assert command("export-triton", bundle, "--variant", NAME, "--out", "repository") == 0
    assert "the client must do the skipping" in " ".join(capsys.readouterr().err.split())
    written = tmp_path / f"repository/{NAME}_unet/schedule.json"
    assert written.read_bytes() == (bundle / NAME / "schedule.json").read_bytes()


def test_it_follows_its_source_through_a_rebuild(bundle, saved, capsys):
    build(saved(unets.sd21), bundle, precision="fp8", recipe="mse", **SAMPLING)
    variants = open_bundle(bundle).manifest.variants
    assert variants[NAME].skipping and variants[NAME].components == variants["fp8"].components
    assert f"Fitting the skipped steps of {NAME} again" in capsys.readouterr().err
    assert not variants[NAME].has_stale_schedule


@pytest.mark.slow
def test_a_target_gets_the_fewest_steps_and_an_unreachable_one_the_best(bundle, tuned):
    reached = trtcmp.tune(bundle, "fp8", skip_steps=True, min_psnr=tuned.result.psnr_db.mean - 3, **FEW)
    assert reached.verdict == "pass" and reached.result.engine_calls < 7
    fewer = [t for t in reached.trials if t.engine_calls == reached.result.engine_calls - 1 and t.computed]
    assert fewer and fewer[-1].psnr_db.mean < reached.min_psnr_db
    flags = [word for name, value in FEW.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert command("tune", bundle, "--variant", "fp8", "--skip-steps", "--min-psnr", 150, *flags) == 1
    assert open_bundle(bundle).manifest.variants["fp8-skip-closest"].skipping


def test_a_variant_that_does_not_beat_plain_sampling_is_not_added(bundle, monkeypatch):
    fit = step_fitting.fit

    def useless(runs, computed):
        steps, cost = fit(runs, computed)
        return tuple(step.with_(terms=(step.terms[0].with_(weight=-100.0),)) for step in steps), cost

    monkeypatch.setattr(step_fitting, "fit", useless)
    tuning = trtcmp.tune(bundle, "fp8", computed_steps=5, **FEW | {"confirm_samples": 6})
    assert (tuning.verdict, tuning.added) == ("fail", False)
    assert tuning.variant not in open_bundle(bundle).manifest.variants


@pytest.mark.slow
def test_an_interrupted_search_resumes(bundle):
    options, run = {"computed_steps": 4, "guidance_scale": 2.0, **FEW}, step_search.record_batch
    with (
        mock.patch.object(
            step_search, "record_batch", side_effect=[mock.DEFAULT, KeyboardInterrupt], wraps=run
        ),
        pytest.raises(KeyboardInterrupt),
    ):
        trtcmp.tune(bundle, "fp8", **options)
    with mock.patch.object(step_search, "record_batch", wraps=run) as recorded:
        first = trtcmp.tune(bundle, "fp8", **options)
    assert (
        sum(len(call.args) == 2 for call in recorded.call_args_list) == 1
    )  # of the reference, with no schedule
    with mock.patch.object(Runner, "generate", side_effect=AssertionError):
        assert trtcmp.tune(bundle, "fp8", **options).result == first.result


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("fp8", {"computed_steps": 8}, "must be from 1 to 7"),
        ("fp8", {"skip_steps": True}, "needs a target"),
        ("fp8", {"computed_steps": 4, "min_quantized": 0.5}, "is for layers alone"),
        ("fp8", {"min_psnr": 30, "scheduler": "euler"}, "is for skipped steps"),
        ("fp8", {"computed_steps": 4, "name": "fp8"}, "would replace"),
    ],
)
def test_bad_requests(bundle, variant, options, message):
    with pytest.raises(InputError, match=message):
        trtcmp.tune(bundle, variant, **FEW | options)


@pytest.mark.slow
def test_a_video_with_two_denoisers_predicts_nothing_across_the_change(saved, tmp_path):
    options = {"precision": "fp8", "recipe": "stock", "num_inference_steps": 8, "num_frames": 3}
    bundle = build(saved(video_transformers.wan22), tmp_path / "bundle", **video_transformers.SIZE | options)
    tuning = trtcmp.tune(bundle, "fp8", computed_steps=5, **FEW)
    change = open_bundle(bundle).manifest.recorded["transformer"].calls_per_sample // 2
    steps = json.loads((bundle / "fp8-5calls/schedule.json").read_text())["steps"]
    assert 0 < change < 8 and steps[change]["computed"] and tuning.result.engine_calls == 2 * 5
    assert min(term["step"] for step in steps[change:] for term in step["terms"]) == change


@pytest.mark.slow
def test_a_controlnet_is_skipped_too_and_strength_is_fitted(saved, tmp_path):
    Image.radial_gradient("L").resize((16, 16)).convert("RGB").save(picture := tmp_path / "in.png")
    options = {"controlnet": saved(controlnet), "control_image": picture, "image": picture}
    options |= {"precision": "fp8", "recipe": "stock", "pipeline_args": {"strength": 0.75}}
    bundle = build(saved(unets.sd15), tmp_path / "bundle", scheduler="ddim", num_inference_steps=8, **options)
    tuning = trtcmp.tune(bundle, "fp8", computed_steps=3, **FEW)
    assert (tuning.steps, tuning.result.engine_calls, tuning.control.engine_calls) == (6, 2 * 3, 2 * 3)
    with pytest.raises(InputError, match=r"strength 0\.75, not 0\.5"):
        trtcmp.generate(bundle, "out", variant=tuning.variant, pipeline_args={"strength": 0.5})


def test_a_fit_recovers_a_run_that_few_calls_determine():
    """Euler steps with outputs that are a line in time: two calls hold all that there is to know."""
    random, count = np.random.default_rng(0), 6
    start, level, trend = random.normal(size=(3, 500))
    outputs = np.array([level + at * trend for at in range(count)])
    latents = start + np.cumsum([0 * start, *outputs[:-1]], axis=0)
    values = np.concatenate([latents, outputs] * 2)
    runs = step_fitting.RecordedRuns(values @ values.T / 500, np.tril(np.ones((count, count))), (0,), 0)
    steps, cost = step_fitting.fit(runs, [0, 1])
    held = {
        (kind, at): values[at]
        for kind, values in (("latents", latents), ("output", outputs))
        for at in range(count)
    }
    for step, expected in zip(steps, outputs, strict=True):
        np.testing.assert_allclose(
            sum(t.weight * held[t.kind, t.step] for t in step.terms), expected, atol=1e-3
        )
    assert cost < 1e-6 < step_fitting.fit(runs, [0])[1]
