import os
from unittest import mock

import pytest

from trtcmp._util import cgroup, process


@pytest.mark.parametrize(
    ("quota", "environment", "threads"),
    [
        ("150000 100000", {}, "2"),
        ("150000 100000", {"OMP_NUM_THREADS": "5"}, "5"),
        ("max 100000", {}, None),
        ("6400000 100000", {}, None),
    ],
)
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, quota, environment, threads):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(cgroup, "FOLDER", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(process, "gc", mock.Mock())
    with mock.patch.dict(os.environ, environment, clear=True):
        process.tune_process()
        assert os.environ.get("OMP_NUM_THREADS") == threads
