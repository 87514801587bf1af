import ipaddress
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

import trtcmp
from miniatures import unets
from tests.support.ray_token import TOKEN
from tests.support.scaling import images, smallest
from trtcmp import InputError, StageError
from trtcmp._compare.outputs import Outputs
from trtcmp._config.sampling import Sample
from trtcmp._leaves.cluster import workers

ray = pytest.importorskip("ray")

OPTIONS = {"samples": 21, "batch_size": 2}
HOST_A_CLUSTER = """
import signal, sys
from trtcmp._leaves.cluster.connection import connected
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
with connected(None, 1) as ray:
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)  # or Ray would write one to ~/.ray
    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", "0")


@pytest.fixture
def alone(built, tmp_path):
    report = trtcmp.compare(smallest(built), tmp_path / "alone", **OPTIONS)
    return report.reference, report.candidates, images(tmp_path / "alone")


@pytest.fixture
def spread(built, tmp_path, monkeypatch):
    """As `alone`, on workers. This process is not allowed to make a sample."""

    def run(**options):
        monkeypatch.setattr(
            "trtcmp._compare.outputs.make_batch", lambda *_: pytest.fail("the driver made one")
        )
        report = trtcmp.compare(smallest(built), tmp_path / "spread", **OPTIONS, **options)
        return report.reference, report.candidates, images(tmp_path / "spread")

    return run


def survivors(processes):
    alive = []
    for process in psutil.wait_procs(processes, timeout=10)[1]:
        with suppress(psutil.NoSuchProcess):
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return alive


def hosts(process):
    """Both ends of each of its sockets."""
    ends = [ipaddress.ip_address(end.ip) for one in process.net_connections() for end in one[3:5] if end]
    return {str(getattr(end, "ipv4_mapped", None) or end) for end in ends}


@pytest.mark.slow
def test_workers_match_one_process_though_one_is_killed(alone, spread, monkeypatch, capsys):
    before = set(psutil.Process().children(recursive=True))
    added, cluster, seen, commands, killed, add = [], [], set(), [], [], Outputs.add

    def watched(outputs, batch, made):
        add(outputs, batch, made)
        added.extend((outputs.label, sample.index) for sample in batch)
        if killed or len(added) < 6:
            return
        for process in set(psutil.Process().children(recursive=True)) - before:
            with suppress(psutil.NoSuchProcess):
                cluster.append(process)
                seen.update(hosts(process))
                commands.append(" ".join(process.cmdline()))
                # Not one that is still starting, whose death would test little.
                if commands[-1].strip() in ("ray::SampleWorker", "ray::SampleWorker.make") and not killed:
                    process.kill()
                    killed.append(process)

    monkeypatch.setattr(Outputs, "add", watched)
    assert spread(workers=2) == alone
    assert "A worker died while making sample" in capsys.readouterr().err
    assert sorted(added) == [(label, index) for label in ("int8", "reference") for index in range(21)]
    assert seen == {"127.0.0.1"}
    assert not [command for command in commands if "dashboard/dashboard.py" in command]
    assert survivors(cluster) == []


@pytest.mark.slow
def test_a_cluster_is_joined_and_left_running_and_ctrl_c_ends_its_own(alone, spread):
    command, pipe = [sys.executable, "-c", HOST_A_CLUSTER], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as host:
        address = host.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        assert spread(ray_address=address) == alone
        cluster = psutil.Process(host.pid).children(recursive=True)
        assert "raylet" in [process.name() for process in cluster]
        os.killpg(host.pid, signal.SIGINT)  # as a terminal does
        host.wait(60)
    assert survivors(cluster) == []


def test_mistakes_are_refused_before_ray_starts(built, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for options, message in (
            ({"workers": 0}, "--workers is 0"),
            ({"ray_address": "no port"}, "must be HOST:PORT"),
            ({"ray_address": f"127.0.0.1:{deaf.getsockname()[1]}"}, "nothing answers"),
            ({"workers": 2, "model": unets.ddpm()}, "not an object"),
        ):
            with pytest.raises(InputError, match=message):
                trtcmp.compare(smallest(built), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_each_worker_has_a_gpu_of_its_own():
    cluster = {"CPU": 64.0, "GPU": 8.0}
    assert workers.worker_count(None, cluster, 2, gpus_each=1) == 8
    assert workers.worker_count(None, cluster, 2, gpus_each=0) == 2
    for requested, resources in ((9, cluster), (None, {"CPU": 4.0})):
        with pytest.raises(InputError, match="need a CPU and a GPU each"):
            workers.worker_count(requested, resources, 2, gpus_each=1)


def scripted(devices, make):
    """The driver's loop over two samples, with stand-in workers on `devices`. Returns what it stored."""
    devices, stored = iter(devices), []
    stand_in = SimpleNamespace(
        exceptions=ray.exceptions,
        wait=lambda answers, timeout: (answers[:1], answers[1:]),
        get=lambda answer: answer(),
        kill=lambda worker: None,
    )
    worker = SimpleNamespace(make=SimpleNamespace(remote=lambda label, batch: lambda: make(batch[0].index)))
    side = SimpleNamespace(origin={"device": "H100"}, add=lambda batch, made: stored.append(made))
    jobs = deque(workers._Job("fp8", [Sample(index, index)]) for index in range(2))

    def start():
        return worker, lambda: {"fp8": {"device": next(devices)}}

    workers._spread(stand_in, start, 2, jobs, {"fp8": side}, lambda count: None)
    return stored


def test_mixed_gpu_types_are_refused():
    assert scripted(["H100", "H100"], str) == ["0", "1"]
    with pytest.raises(InputError, match="device is L40S, but this process has H100"):
        scripted(["H100", "L40S"], str)


def test_a_sample_that_kills_every_worker_ends_the_run():
    def make(index):
        if index == 1:
            raise ray.exceptions.WorkerCrashedError

    with pytest.raises(StageError, match="3 workers died while making sample 1 of fp8"):
        scripted(["H100"] * 9, make)
