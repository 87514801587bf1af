import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import trtcmp
from miniatures import unets
from tests.support.scaling import images, smallest
from tests.support.stock import command, run_and_list_imports
from trtcmp import InputError
from trtcmp._compare import provenance
from trtcmp._compare.run_folder import Slot, claim_extras, clear_other_slots, read_report, writing_run
from trtcmp._compare.sample_files import Encoded, Outcome, ReferenceSamples, encode
from trtcmp._config.sampling import CALIBRATION_SEED
from trtcmp._core.pipelines.generation import Generated
from trtcmp._runtime.runner import Runner

VIDEO = Encoded(
    Outcome(endings=(".mp4", "/0000.png", "/0001.png")), {".mp4": b"m", "/0000.png": b"a", "/0001.png": b"b"}
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/references"


@pytest.fixture
def compare(built, tmp_path, monkeypatch):
    """Returns the report without its date, and the index of each of its samples that was really made."""
    generated, generate = [], Runner.generate

    def counted(runner, batch, **options):
        generated.extend(sample.index for sample in batch if sample.seed < CALIBRATION_SEED)
        return generate(runner, batch, **options)

    def run(out="run", bundle=None, **options):
        generated.clear()
        report = trtcmp.compare(bundle or smallest(built), tmp_path / out, **{"samples": 3} | options)
        return report.with_(created=None), list(generated)

    monkeypatch.setattr(Runner, "generate", counted)
    return run


@pytest.mark.slow
def test_a_killed_compare_is_finished_by_a_rerun(compare, built, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    run = tmp_path / "run"
    words = [sys.executable, "-m", "trtcmp", "compare", smallest(built), "--out", run, "--samples", "60"]
    with subprocess.Popen(words) as process:
        while not (run / "reference/0004.png").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (run / "report.json").exists()
    finished = len(images(run))
    resumed, generated = compare(samples=60)
    assert len(generated) == 120 - finished
    whole, _ = compare("whole", samples=60)
    assert resumed.candidates == whole.candidates
    assert images(run) == images(tmp_path / "whole")


def test_a_rerun_makes_nothing_and_reports_the_same(compare):
    first, generated = compare(loop="pipeline")
    assert generated == [0, 1, 2] * 2
    assert compare(loop="pipeline") == (first, [])
    assert first.reference.loop == "pipeline"
    assert compare(loop="pipeline", samples=4, gate="strict")[1] == [3, 3]


def test_another_gate_is_judged_without_a_model(compare, built, tmp_path):
    first, _ = compare(gate="none")
    mean_db = first.candidates["int8"].metrics["psnr_db"].mean
    words = ["compare", smallest(built), "--out", tmp_path / "run", "--samples", 3, "--gate", "none"]
    for limit_db, expected in ((mean_db + 5, 1), (mean_db - 5, 0)):
        status, imported = run_and_list_imports(*words, "--min-psnr", limit_db)
        assert status == expected and "numpy" in imported and not imported & {"torch", "onnxruntime"}
    assert read_report(tmp_path / "run").candidates["int8"].metrics == first.candidates["int8"].metrics


def test_damaged_files_are_made_again(compare, tmp_path):
    run = tmp_path / "run"
    first, _ = compare(samples=5)
    before = images(run)
    (run / "int8/0000.png").write_bytes(before["int8/0000.png"][:-20])
    (run / "int8/0001.png").write_bytes(before["reference/0001.png"])
    (run / "int8/0002.png").unlink()
    (run / ".trtcmp-run/samples/int8/0003.json").write_text("")
    assert compare(samples=5) == (first, [0, 1, 2, 3])
    assert images(run) == before


def test_reference_outputs_are_shared_unless_they_are_damaged(compare, built, cache, tmp_path):
    compare()
    moved = shutil.copytree(smallest(built), tmp_path / "moved")
    assert compare("second", bundle=moved)[1] == [0, 1, 2]
    cut, swapped, intact = sorted(cache.iterdir())
    (cut / "sample.png").write_bytes((cut / "sample.png").read_bytes()[:-30])
    shutil.copytree(intact, swapped, dirs_exist_ok=True)
    assert len(compare("third")[1]) == 2 + 3
    assert images(tmp_path / "run") == images(tmp_path / "second") == images(tmp_path / "third")


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"num_inference_steps": 2}, {"batch_size": 2}, {"loop": "fused"}], ids=str
)
def test_nothing_is_reused_under_other_options(compare, change):
    compare()
    assert compare(**change)[1] == [0, 1, 2] * 2


def test_a_sample_is_reused_only_with_its_batch(compare):
    compare(batch_size=2)
    assert compare(batch_size=2, samples=4)[1] == [2, 3] * 2


def test_other_engines_redo_only_their_side(compare):
    compare(reference="reference", candidate="int8")
    assert compare(reference="int8", candidate="int8")[1] == [0, 1, 2]


def test_nothing_is_reused_on_another_device_or_version(compare, monkeypatch):
    compare()
    monkeypatch.setattr(provenance, "_cpu_kind", lambda: "another processor")
    assert len(compare()[1]) == 6
    monkeypatch.setattr(provenance, "versions", lambda *names: dict.fromkeys(names, "99"))
    assert len(compare()[1]) == 6


def test_files_count_by_their_contents(compare, saved, tmp_path):
    model = shutil.copytree(saved(unets.ddpm), tmp_path / "model")
    options = {"model": model, "latents": tmp_path / "start.npy"}
    for seed, count in ((0, 6), (0, 0), (1, 6)):
        np.save(options["latents"], np.random.default_rng(seed).normal(size=(3, 3, 8, 8)).astype("float32"))
        assert len(compare(**options)[1]) == count
    config = model / "scheduler/scheduler_config.json"
    config.write_text(config.read_text().replace('"beta_end": 0.02', '"beta_end": 0.01'))
    assert len(compare(**options)[1]) == 6


def test_a_failed_sample_is_tried_again(compare, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "generate", lambda *_, **__: [Generated(np.full((8, 8, 3), np.nan), False)])
        assert compare(gate="none")[0].verdict == "fail"
    report, generated = compare(gate="none")
    assert (report.verdict, len(generated)) == ("pass", 6)


def test_a_rerun_removes_its_stale_images_and_nothing_else(compare, tmp_path):
    run = tmp_path / "run"
    compare(noise_floor=True)
    theirs = [run / name for name in ("notes.txt", "int8/0002.mp4", "int8/0007.png", "int8/best.png")]
    for path in theirs:
        path.write_text("mine")
    compare(samples=1)
    assert sorted(images(run)) == ["int8/0000.png", "int8/0007.png", "int8/best.png", "reference/0000.png"]
    assert not (run / "pytorch").exists()
    theirs[1].rename(run / "kept.mp4")
    with pytest.raises(InputError, match=r"int8/0007\.png is not this run's file"):
        compare(samples=8)
    assert (run / "report.json").exists()
    assert theirs[0].read_text() == theirs[2].read_text() == "mine"


def kept_files(run):
    return {name: (run / name).read_bytes() for name in ("report.json", "report.html")} | images(run)


def assert_no_verdict(run):
    assert ElementTree.parse(run / "junit.xml").getroot().get("failures") == "1"
    assert "pass" not in (run / "summary.md").read_text().lower()


@pytest.mark.parametrize(
    "stage", ["measuring._sample", "measuring.end_to_end", "compare._judge_run", "compare.write_reports"]
)
def test_a_finished_run_outlives_a_rerun_that_fails_but_its_verdict_does_not(compare, tmp_path, stage):
    run = tmp_path / "run"
    assert compare()[0].verdict == "pass"
    before = kept_files(run)
    with (
        mock.patch(f"trtcmp._compare.{stage}", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        compare(seed=100, samples=2)
    assert kept_files(run) == before
    assert_no_verdict(run)
    report, generated = compare(seed=100, samples=2)
    assert len(generated) == (4 if stage == "measuring._sample" else 0)  # the draft's samples were kept too
    assert read_report(run).with_(created=None) == report and len(images(run)) == 4
    assert ElementTree.parse(run / "junit.xml").getroot().get("failures") == "0"


@pytest.mark.parametrize(
    "mistake",
    [
        ["--samples", "many"],
        ["--smaples", "2"],
        ["--pipeline-arg", "eta"],
        ["--gate", "loose"],
        ["--height", "64"],
    ],
    ids=" ".join,
)
def test_a_refused_rerun_leaves_no_old_verdict(compare, built, tmp_path, mistake):
    compare()
    before = kept_files(run := tmp_path / "run")
    assert command("compare", smallest(built), *mistake, "--out", run) == 2
    assert kept_files(run) == before
    assert_no_verdict(run)


def test_a_run_that_is_killed_while_it_replaces_another_is_made_whole(compare, tmp_path, monkeypatch):
    compare()
    replace, moves = Path.replace, itertools.count()

    def failing(path, target):
        if "draft" in path.parts and "draft" not in Path(target).parts and next(moves) == 6:
            raise KeyboardInterrupt
        return replace(path, target)

    with mock.patch.object(Path, "replace", failing), pytest.raises(KeyboardInterrupt):
        compare(seed=100, samples=2)
    assert compare(seed=100, samples=2)[1] == [] and len(images(tmp_path / "run")) == 4


def test_two_bundles_of_one_name_have_a_default_folder_each(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundles = [shutil.copytree(smallest(built), Path(version, "sd")) for version in ("v1", "v2")]
    for bundle in bundles * 2:
        trtcmp.compare(bundle, samples=1)
    first, second = sorted(Path("runs").iterdir())
    assert first == Path("runs/sd")
    assert [read_report(run).reference.bundle for run in (first, second)] == ["v1/sd", "v2/sd"]


def test_a_write_that_stops_at_any_point_is_never_whole_and_leaves_no_orphan(tmp_path, monkeypatch):
    replace = Path.replace
    for allowed in itertools.count():
        run, calls = tmp_path / str(allowed), itertools.count()

        def failing(path, target, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise OSError("No space left on device")
            return replace(path, target)

        slot = Slot(run, "fp8", 0)
        with writing_run(run), monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            try:
                slot.write("key", VIDEO)
                break
            except OSError:
                assert slot.read("key") is None
        with writing_run(run):
            clear_other_slots(run, {})
        assert list(run.glob("[!.]*/*")) == []
    assert (allowed, slot.read("key"), slot.read("another")) == (3, VIDEO, None)
    (run / "fp8/0000/0002.png").write_bytes(b"a frame that someone added")
    assert slot.read("key") is None
    slot.clear()
    assert [path.name for path in run.glob("fp8/**/*.*")] == ["0002.png"]


def test_a_video_is_stored_as_its_frames(tmp_path):
    generated = encode(Generated(np.random.default_rng(0).random((3, 16, 16, 3)), False), 8)
    slot = Slot(tmp_path, "fp8", 7)
    with writing_run(tmp_path):
        slot.write("key", generated)
    ReferenceSamples().write("key", generated)
    assert slot.read("key") == ReferenceSamples().read("key") == generated
    assert len(list((tmp_path / slot.judged_file(generated.outcome)).iterdir())) == 3


def test_a_run_has_one_writer_and_clears_its_own_extras(tmp_path):
    with writing_run(tmp_path):
        for name in ("layers.json", "theirs.json", ".partial-0123abcd-report.html"):
            (tmp_path / name).touch()
        claim_extras(tmp_path, ["layers.json"])
        with pytest.raises(InputError, match="Another trtcmp"), writing_run(tmp_path):
            pass
    with writing_run(tmp_path):
        assert sorted(path.name for path in tmp_path.iterdir()) == [".trtcmp-run", "theirs.json"]


def test_the_cache_is_bounded_and_keeps_what_is_used(cache, monkeypatch):
    limit = 100_000
    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", str(limit / 2**30))
    shared, generated = ReferenceSamples(), Encoded(Outcome(endings=(".png",)), {".png": bytes(3000)})
    for number in range(100):
        before = set(cache.glob("*"))
        shared.write(str(number), generated)
        os.utime(*set(cache.iterdir()) - before, (number, number))
        assert shared.read("0") == generated
        assert sum(path.stat().st_size for path in cache.rglob("*")) <= limit
    assert (shared.read("1"), shared.read("99")) == (None, generated)
    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", "lots")
    with pytest.raises(InputError, match="must be a number of GiB"):
        ReferenceSamples()
