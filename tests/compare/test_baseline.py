import json
import shlex
import shutil

import numpy as np
import pytest

import trtcmp
from harness.reports import judge, on_gpu, picture, report_of, save
from tests.support.scaling import smallest
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._compare.regression import Baseline, regression_gate
from trtcmp._compare.run_folder import read_report

OPTIONS = {"samples": 4, "gate": "none"}


def status(losses, tolerance_db=0.5):
    before = dict(enumerate(np.random.default_rng(0).uniform(15, 35, len(losses)).tolist()))
    now = {index: value - losses[index] for index, value in before.items()}
    return regression_gate(before, now, tolerance_db).status


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([0] * 16, "pass"),
        ([1] * 16, "fail"),
        ([1] * 2, "fail"),
        ([1], "fail"),
        ([-1] * 16, "pass"),
        ([0.4] * 5000, "pass"),  # certain, but small
        ([0.5] * 16, "pass"),
        ([6, -4] * 8, "pass"),  # large, but within noise
        ([6, -4] * 200, "fail"),
        ([1] * 7 + [70], "fail"),  # the t interval alone includes zero
    ],
)
def test_a_regression_is_beyond_both_noise_and_the_tolerance(losses, expected):
    assert status(losses) == expected


def test_noise_seldom_fails_even_with_no_tolerance():
    noise = np.random.default_rng(1).normal(0, 2, (1000, 16))
    assert 10 < sum(status(row.tolist(), 0) == "fail" for row in noise) < 50


def test_a_few_collapsed_samples_are_not_noise():
    before = dict.fromkeys(range(50), 44.0)
    gate = regression_gate(before, before | {3: 7, 20: 7, 41: 7}, 0.5)
    assert gate.status == "fail" and "3 collapsed: sample 3 from 44.0 to 7.0 dB" in gate.detail
    assert regression_gate(before | {3: 100}, before, 5).status == "pass"  # still the same picture


@pytest.mark.parametrize(
    ("now", "statuses", "words"),
    [
        (on_gpu([50, 51, 49]), ["pass", "pass"], "2.00x against the baseline's 2.00x"),
        (on_gpu([80, 81, 79]), ["fail", "pass"], "1.25x against the baseline's 2.00x (-37.5%)"),
        (on_gpu([30, 80, 70]), ["pass", "pass"], "within noise"),
        (on_gpu([50, 51, 49], 3 * 2**29), ["pass", "fail"], "1,536 MiB against the baseline's 1,024 MiB"),
        (on_gpu([80, 81, 79], 3 * 2**29, gpu="Other"), ["not measured"] * 2, "and this on Other"),
    ],
)
def test_a_lost_speed_up_and_more_memory_fail(tmp_path, now, statuses, words):
    def judged(performance):
        reference = on_gpu([100, 101, 99], 2**31, gpu=performance.gpu)
        return judge(tmp_path, outputs, outputs, before=reference, after=performance)

    outputs = save(tmp_path, "reference", [picture()])
    quality, *costs = Baseline({"fp8": judged(on_gpu([50, 51, 49]))}, 0.5).gates("fp8", judged(now))
    assert [gate.status for gate in (quality, *costs)] == ["pass", *statuses]
    assert words in " ".join(gate.detail for gate in costs)


def test_a_baseline_can_be_required(tmp_path):
    outputs = save(tmp_path, "reference", [picture()])
    candidate = judge(tmp_path, outputs, outputs)
    baseline = Baseline({"fp8": candidate}, 0.5)
    for name, expected in (("fp8", "pass"), ("new", "fail")):
        held = candidate.with_(gates=(*candidate.gates, *baseline.gates(name, candidate)))
        assert report_of({name: held}, require=["baseline"]).verdict == expected
        assert report_of({name: held}).verdict == "pass"


def test_nothing_to_pair_is_never_a_pass():
    assert regression_gate({}, {0: 20}, 0.5).status == "not measured"
    assert regression_gate({1: 20}, {0: 20}, 0.5).status == "not measured"


@pytest.fixture(scope="module")
def first(built, tmp_path_factory):
    run = tmp_path_factory.mktemp("first")
    trtcmp.compare(smallest(built), run, **OPTIONS)
    return run


def edited(first, folder, change):
    report = json.loads((first / "report.json").read_text())
    change(report)
    (folder / "old.json").write_text(json.dumps(report))
    return folder / "old.json"


def gate(report):
    return next(gate for gate in report.candidates["int8"].gates if gate.name == "baseline")


def test_an_identical_run_passes_even_from_a_moved_bundle(built, first, tmp_path):
    moved = shutil.copytree(smallest(built), tmp_path / "moved")
    report = trtcmp.compare(moved, tmp_path / "run", baseline=first, **OPTIONS)
    assert (report.verdict, gate(report).status, gate(report).value) == ("pass", "pass", 0)
    assert "mean PSNR is 0.00 dB above the baseline's" in (tmp_path / "run/summary.md").read_text()
    assert "ruin" in [gate.name for gate in report.candidates["int8"].gates]  # though the gate is none


def test_a_loss_of_1_db_on_every_sample_fails(built, first, tmp_path):
    def better(report):
        for sample in report["candidates"]["int8"]["samples"]:
            sample["metrics"]["psnr_db"] += 1

    options = OPTIONS | {"baseline": edited(first, tmp_path, better)}
    report = trtcmp.compare(smallest(built), tmp_path / "run", **options)
    assert report.verdict == "fail"
    assert "1.00 dB below the baseline's" in report.reason
    assert '<failure message="mean PSNR is 1.00 dB below' in (tmp_path / "run/junit.xml").read_text()
    assert trtcmp.compare(smallest(built), tmp_path / "run", tolerance=1.5, **options).verdict == "pass"


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"seed": 1}, {}, "sample 0's seed was 0 there, and is 1 here"),
        ({"samples": 5}, {}, "number of samples was 4"),
        ({"num_inference_steps": 2}, {}, "--num-inference-steps was 1"),
        ({"pipeline_args": {"eta": 1}}, {}, "--pipeline-arg was"),
        ({"candidate": "reference"}, {}, "it has no scores of"),
        ({"reference": "int8", "candidate": "int8"}, {}, "the reference was 'reference'"),
        ({}, {"runtime": "tensorrt"}, "the runtime was 'tensorrt'"),
        ({}, {"inputs": {"model": "another"}}, "the hash of the model was 'another'"),
        ({}, {"format_version": None}, "damaged"),
        ({"require": "baseline", "baseline": None}, {}, "--require baseline needs an earlier run"),
        ({"tolerance": -1}, {}, "--tolerance is -1"),
        ({"tolerance": 1, "baseline": None}, {}, "no effect without --baseline"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused_before_any_work(
    built, first, tmp_path, options, change, message
):
    baseline = edited(first, tmp_path, lambda report: report.update(change))
    with pytest.raises(InputError, match=message):
        trtcmp.compare(smallest(built), tmp_path / "run", **OPTIONS | {"baseline": baseline} | options)
    assert not (tmp_path / "run").exists()


def test_a_failed_run_gives_commands_that_run(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = shutil.copytree(smallest(built), tmp_path / "it's $HOME")
    report = trtcmp.compare(bundle, "my run", samples=1, gate="none", min_psnr=100)
    assert report.folder == "my run"
    assert command(*shlex.split(report.next_step.command)[1:]) == 1
    again = read_report("my run")
    assert again.candidates["int8"].layers
    tune = ["trtcmp", "tune", str(bundle), "--min-psnr", "100.0", "--variant", "int8"]
    assert shlex.split(again.next_step.command) == tune


def test_a_run_never_replaces_its_own_baseline(built, first):
    with pytest.raises(InputError, match="would replace its baseline"):
        trtcmp.compare(smallest(built), first, baseline=first, **OPTIONS)
    assert (first / "report.json").exists()
