import json
import shutil

import numpy as np
import pytest

import trtcmp
from tests.support.scaling import smallest
from trtcmp import InputError
from trtcmp._judge.regression import regression_gate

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


def test_a_run_never_replaces_its_own_baseline(built, first):
    with pytest.raises(InputError, match="would replace its baseline"):
        trtcmp.compare(smallest(built), first, baseline=first, **OPTIONS)
    assert (first / "report.json").exists()
