"""Whatever stops a build, the old bundle or the new one is whole, and a rerun finishes the job."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

import trtcmp
from harness.building import QUICK, build, stages_in_process
from miniatures import unets
from trtcmp import InputError, StageError
from trtcmp._build import calibration, checks, export
from trtcmp._bundle import update
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler import compiler
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._core.quantization import quantize
from trtcmp._util.worker import Worker

STOCK = {"precision": "int8", "recipe": "stock"}
CHANGED = STOCK | {"batch_size": 2}


@pytest.fixture
def model(saved):
    return saved(unets.ddpm)


@pytest.fixture
def bundle(built, tmp_path, monkeypatch):
    copy = shutil.copytree(built(unets.ddpm, **STOCK), tmp_path / "bundle")
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
    return copy


def whole_at_batch(folder):
    opened = open_bundle(folder)
    assert not any(map(opened.fault, opened.manifest.paths()))
    return opened.manifest.sampling.batch_size


def disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("owner", "name", "not_again"),
    [
        (calibration, "save_file", []),
        (export, "save_groups", ["Calibrating"]),
        (quantize, "save_groups", ["Calibrating", "Exporting reference"]),
        (checks, "check_quantized", ["Calibrating", "Exporting", "Checking reference"]),
        (compiler, "compile_plan", ["Calibrating", "Exporting", "Checking"]),
    ],
    ids=["calibrate", "export", "quantize", "check", "compile"],
)
@pytest.mark.slow
def test_a_full_disk_at_each_stage(model, bundle, capsys, owner, name, not_again):
    with stages_in_process(real_plans=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, disk_full)
        with pytest.raises(StageError, match="No space left"):
            trtcmp.build(model, bundle, **QUICK | CHANGED)
    assert whole_at_batch(bundle) == 1
    capsys.readouterr()
    build(model, bundle, **CHANGED)
    assert whole_at_batch(bundle) == 2
    log = capsys.readouterr().err
    assert "Compiling int8" in log
    assert not [stage for stage in not_again if stage in log]
    assert not list(bundle.rglob("staging"))


def test_a_commit_that_is_cut_short_is_never_taken_for_whole(model, bundle, capsys):
    write_text = update.write_text
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            update,
            "write_text",
            lambda p, text: (disk_full if p.name == "manifest.json" else write_text)(p, text),
        )
        with pytest.raises(OSError, match="No space left"):
            build(model, bundle, **CHANGED)
    with pytest.raises(InputError, match="has not finished"):
        open_bundle(bundle)
    capsys.readouterr()
    build(model, bundle, **CHANGED)
    assert whole_at_batch(bundle) == 2
    assert "..." not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGSEGV, "SIGSEGV"), (signal.SIGKILL, "want of memory")]
)
def test_a_child_that_dies_is_a_failed_stage(number, cause):
    with (
        pytest.raises(StageError, match=f"Compiling failed: .*{cause}"),
        Worker() as worker,
    ):
        worker.call("Compiling", signal.raise_signal, number)


@contextmanager
def compiling(bundle, target):
    """`trtcmp compile` in a process of its own, once its compiler has started."""
    command = [sys.executable, "-m", "trtcmp", "compile", bundle, "--target", target]
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as process:
        while not process.children():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        yield process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_no_child_outlives_the_command(bundle, number):
    before = (bundle / "manifest.json").read_bytes()
    with compiling(bundle, "sm120") as process:
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=120)[1]  # until the child's stderr closes too
    assert process.returncode != 0
    assert not list(
        bundle.glob(".trtcmp/staging/compile/**/plan")
    )  # which a child that lived on would have written
    assert (bundle / "manifest.json").read_bytes() == before
    assert whole_at_batch(bundle) == 1


@pytest.mark.slow
def test_two_builds_into_one_folder_take_turns(model, bundle, capsys):
    with compiling(bundle, "sm120") as first:
        build(model, bundle, precision="fp8", recipe="stock", target="sm89")
        assert first.wait() == 0
    assert "Waiting for another trtcmp" in capsys.readouterr().err
    variants = open_bundle(bundle).manifest.variants
    targets = {
        name: [plan.target for plan in variant.components["unet"].plans] for name, variant in variants.items()
    }
    assert "sm120" in targets["int8"] and targets["fp8"] == ["sm89"]
    assert whole_at_batch(bundle) == 1


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_someone_elses_folder_is_left_alone(model, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError):
        build(model, tmp_path, force=True, **STOCK)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_users_files_inside_a_bundle_survive(model, bundle):
    for name in ("int8/notes.txt", "fp8/unet.onnx"):
        (bundle / name).parent.mkdir(exist_ok=True)
        (bundle / name).write_text("mine")
    build(model, bundle, force=True, **STOCK)
    with pytest.raises(InputError, match="in the way"):
        build(model, bundle, precision="fp8", recipe="stock")
    assert Path(bundle, "int8/notes.txt").read_text() == Path(bundle, "fp8/unet.onnx").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignored_layers": "mid_blok"}, "Did you mean 'mid_block'"),
        ({"ignored_layers": "*"}, "Nothing in unet"),
        ({"height": 9}, "must be a multiple of 2"),
        ({"calibration_size": 0}, "--calibration-size is 0"),
        ({"precision": "fp8,int8", "name": "both"}, "names one variant"),
        ({"name": "../up"}, "cannot name a variant"),
        ({"negative_prompt": "blurry"}, "no effect"),
        ({"height": 10**9}, "height is 1000000000"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_calibrating(model, tmp_path, capsys, options, message):
    with pytest.raises(InputError, match=message):
        build(model, tmp_path / "bundle", **STOCK | options)
    assert "Calibrating" not in capsys.readouterr().err
    assert not (tmp_path / "bundle").exists()


def test_a_disk_that_fills_while_the_compiler_writes(bundle):
    unet = open_bundle(bundle).manifest.variants["reference"].components["unet"]
    with pytest.raises(OSError, match="No space left"):
        compiler.compile_plan(
            bundle / unet.onnx, Path("/dev/full"), unet.signature, choose_toolchain("sm120"), None
        )
