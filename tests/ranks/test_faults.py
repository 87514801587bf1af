"""A rank that dies, fails or hangs ends them all, in time and by its number."""

import json
import re
import time

import pytest

from harness import torchrun
from miniatures import split_models
from tests.support import on_ranks
from trtcmp._util import torchrun as launch
from trtcmp._util.errors import InputError

LIMIT_S = 15
KILLED_AFTER_S = 30  # by torchrun, which is how a frozen process ends


@pytest.mark.parametrize(
    ("rank", "fault", "message", "within_s"),
    [
        (1, "die", "Rank 1 died", 0),
        (0, "die", "Rank 0 died", 0),
        (1, "raise", "Rank 1 failed: division by zero", 0),
        (1, "hang", "Rank 1 hung", 0),
        (1, "freeze", f"Rank 1 gave no sign of life for {LIMIT_S} s", KILLED_AFTER_S),
    ],
)
@pytest.mark.slow
def test_every_rank_ends_and_the_run_resumes(built, tmp_path, rank, fault, message, within_s):
    bundle = built(split_models.flux, precision="none", context_parallel=2, height=16, width=16)
    options = {"bundle": bundle, "out": tmp_path / "run", "samples": 4}
    planted = options | {"plant": ["in_call", rank, 2 * 3 + 2, fault]}  # in the third sample
    limit = {"TRTCMP_RANK_TIMEOUT": str(LIMIT_S if fault in ("hang", "freeze") else 600)}
    done = on_ranks.started(2, tmp_path, {"run": ("compare", planted)}, **limit)
    took_s = time.time() - float(re.search(r"planted at (\S+)", done.stderr)[1])
    assert done.returncode and done.stderr.count(f"error: {message}") == 1, done.stderr
    assert took_s < 120 + within_s  # and not for ever, or for the 600 s
    assert len(list((tmp_path / "run/split").glob("*.png"))) == 2
    if (rank, fault) == (1, "die"):
        again = torchrun.run(2, "-m", "trtcmp", "compare", bundle, "--out", tmp_path / "run", "--samples", 4)
        assert again.returncode == 0 and "Reusing 2 of 4 samples of split" in again.stderr
        assert again.stdout.count("2 ranks, with tokens split in 2") == 1


@pytest.mark.parametrize("timeout", ["soon", "-1", "2", "nan", "1e9"])
def test_a_bad_limit_is_refused(timeout, monkeypatch):
    monkeypatch.setenv("TRTCMP_RANK_TIMEOUT", timeout)
    with pytest.raises(InputError, match="must be 5 or more seconds"):
        launch.timeout_s()


@pytest.mark.parametrize(
    ("visible", "expected_gpu"), [(None, "2"), ("4,5,7", "7"), ("4,5", ""), ("3", "3"), ("", "")]
)
def test_each_rank_sees_its_own_gpu(visible, expected_gpu, monkeypatch):
    monkeypatch.setattr(launch.os, "environ", {"LOCAL_RANK": "2"})
    if visible is not None:
        launch.os.environ["CUDA_VISIBLE_DEVICES"] = visible
    launch.take_own_gpu()
    assert launch.os.environ["CUDA_VISIBLE_DEVICES"] == expected_gpu


CORRUPTING = """
from tests.support.on_ranks import swapped_blocks
from trtcmp._cli.main import main
with swapped_blocks():
    main()
"""


@pytest.mark.slow
def test_the_doctor_checks_each_collective(tmp_path):
    (tmp_path / "corrupting.py").write_text(CORRUPTING)
    done = torchrun.run(2, tmp_path / "corrupting.py", "doctor", "--json", PYTHONPATH=str(torchrun.ROOT))
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    statuses = [
        checks[name]["status"] for name in ("gloo all_to_all", "gloo all_gather", "TensorRT all_to_all")
    ]
    assert statuses == ["problem", "ok", "not checked"]
    assert "on rank 1" in checks["gloo all_to_all"]["detail"] and done.returncode
