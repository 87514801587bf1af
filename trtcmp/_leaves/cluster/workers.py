"""Spreading batches over Ray's workers. Only the driver writes the run, so no batch lands twice."""

import os
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from trtcmp._compare.outputs import Batch, Outputs, make_batch, refused_batch
from trtcmp._compare.provenance import provenance
from trtcmp._compare.request import Comparison
from trtcmp._compare.sample_files import Encoded
from trtcmp._core.device import cuda
from trtcmp._leaves.cluster.connection import connected
from trtcmp._runtime.backends import TENSORRT
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import Pipelines
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._util.console import progress, quiet_libraries, say, warn
from trtcmp._util.errors import InputError, StageError, TrtcmpError

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

MAX_DEATHS = 3  # on one batch, or in a row while starting
_PATIENCE_S = 120

Origins = Mapping[str, Mapping[str, object]]  # each variant's provenance, by label


@dataclass(frozen=True)
class _Job:
    label: str
    batch: Batch

    def __str__(self) -> str:
        return f"sample {self.batch[0].index} of {self.label}"


class SampleWorker:
    """A Ray actor that makes samples.

    It holds one variant's engines at a time. Jobs come in the order of the variants, so it opens each once.
    """

    def prepare(self, comparison: Comparison, threads: int, omp_threads: str | None) -> Origins:
        """Take on a comparison, and return each variant's provenance here, for the driver to check."""
        quiet_libraries()
        if comparison.runtime != TENSORRT:  # sums on a CPU are split by thread, which moves their last bits
            torch.set_num_threads(threads)
            os.environ["OMP_NUM_THREADS"] = omp_threads or ""
        self._comparison, self._pipelines = comparison, Pipelines(comparison.variants)
        self._open: dict[str, Runner] = {}
        self._closing = ExitStack()
        try:
            return {variant.label: provenance(comparison, variant) for variant, _ in comparison.sampled}
        except (InputError, OSError) as error:
            raise InputError(
                f"A worker lacks something: {error} Each machine needs the bundle, the model and any input "
                "files, at the same paths as this one."
            ) from None

    def make(self, label: str, batch: Batch) -> list[Encoded]:
        """Make one batch. A variant that refuses an adapter of --lora-dir fails those samples."""
        variant = next(variant for variant, _ in self._comparison.sampled if variant.label == label)
        try:
            if label not in self._open:
                self._open.clear()
                self._closing.close()
                runner = open_runner(variant, self._pipelines.of(variant))
                self._open[label] = self._closing.enter_context(runner)
            return make_batch(self._comparison, self._open[label], batch)()
        except InputError as error:
            if variant.loras == self._comparison.variants[0].loras:
                raise
            return refused_batch(batch, error)


def make_on_workers(comparison: Comparison, outputs: Mapping[str, Outputs], pipelines: Pipelines) -> None:
    """Make every missing sample. The workers are gone on return, so that timing has its device to itself."""
    jobs = deque(
        _Job(variant.label, batch)
        for variant, _ in comparison.sampled
        for batch in outputs[variant.label].missing()
    )
    if not jobs:
        return
    gpus = int(comparison.runtime == TENSORRT)
    if gpus:  # one worker may be given this process's GPU
        pipelines.release()
        cuda.release()
    portable = replace(
        comparison, variants=list(map(_portable, comparison.variants)), samples=[], baseline=None
    )
    prepare_args = (portable, torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS"))
    with (
        connected(comparison.config.ray_address, comparison.config.workers or 1) as ray,
        ExitStack() as stack,
    ):
        nodes = sum(node["Alive"] for node in ray.nodes())
        count = min(worker_count(comparison.config.workers, ray.cluster_resources(), nodes, gpus), len(jobs))
        actor_class = ray.remote(num_cpus=1, num_gpus=gpus)(SampleWorker)

        def start() -> "tuple[ActorHandle, ObjectRef]":
            worker = actor_class.remote()
            stack.callback(ray.kill, worker)
            return worker, worker.prepare.remote(*prepare_args)

        with progress(f"Sampling on {count} workers", sum(len(job.batch) for job in jobs)) as advance:
            _spread(ray, start, count, jobs, outputs, advance)


def worker_count(requested: int | None, resources: Mapping[str, float], nodes: int, gpus_each: int) -> int:
    """Return the number of workers: by default one for each GPU, or on the CPU one for each machine."""
    cpus, gpus = (int(resources.get(name, 0)) for name in ("CPU", "GPU"))
    most = min(cpus, gpus) if gpus_each else cpus
    count = requested or max(1, most if gpus_each else min(nodes, most))
    if count > most:
        raise InputError(
            f"{count} workers need a CPU{' and a GPU' if gpus_each else ''} each, but Ray has {cpus} CPUs "
            f"and {gpus} GPUs. Lower --workers, or add machines with --ray-address."
        )
    return count


def check_alike(driver: Mapping[str, object], worker: Mapping[str, object]) -> None:
    """Refuse a worker whose provenance differs from the driver's, since its images would differ too."""
    for name, value in driver.items():
        if worker.get(name) != value:
            remedy = (
                "Mixed devices give different images. Keep to one type, with CUDA_VISIBLE_DEVICES if need be."
                if name == "device"
                else "Every machine needs the same versions and files."
            )
            raise InputError(
                f"A worker's {name} is {worker.get(name)}, but this process has {value}. {remedy}"
            )


def _spread(
    ray: ModuleType,
    start: Callable[[], "tuple[ActorHandle, ObjectRef]"],
    count: int,
    jobs: deque[_Job],
    outputs: Mapping[str, Outputs],
    advance: Callable[[int], None],
) -> None:
    """Run all the jobs on `count` workers, and replace any worker that dies.

    A worker gets its next job when it answers, so one that is slow or has no GPU yet holds up no other.
    """
    waiting: dict[ObjectRef, tuple[ActorHandle, _Job | None]] = {}  # a worker that is preparing has no job
    idle: list[ActorHandle] = []
    deaths: Counter[str] = Counter()
    remaining = len(jobs)
    while remaining:
        while len(waiting) + len(idle) < count:
            worker, answer = start()
            waiting[answer] = worker, None
        while jobs and idle:
            worker, next_job = idle.pop(), jobs.popleft()
            waiting[worker.make.remote(next_job.label, next_job.batch)] = worker, next_job
        ready, _ = ray.wait(list(waiting), timeout=_PATIENCE_S)
        if not ready:
            if not any(job for _, job in waiting.values()):
                say("No worker has started yet. Other jobs may hold the cluster's resources.")
            continue
        worker, job = waiting.pop(ready[0])
        activity = f"making {job}" if job else "starting"
        try:
            result = ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, TrtcmpError):
                raise error.cause from None
            raise StageError(f"A worker failed while {activity}: {error.cause!r:.2000}") from error
        except ray.exceptions.RayError as error:  # its process or its machine is gone
            ray.kill(worker)
            deaths[activity] += 1
            if deaths[activity] >= MAX_DEATHS + (0 if job else count - 1):
                raise StageError(
                    f"{deaths[activity]} workers died while {activity}. Finished samples are kept, so "
                    f"running the command again continues from here. Ray says: {error!s:.2000}"
                ) from error
            warn(f"A worker died while {activity}. Another takes its place.")
            jobs.extendleft([job] if job else [])
            continue
        idle.append(worker)
        if job is None:
            del deaths[activity]
            for label, origin in result.items():
                check_alike(outputs[label].origin, origin)
        else:
            outputs[job.label].add(job.batch, result)
            advance(len(job.batch))
            remaining -= 1


def _portable(variant: RunConfig) -> RunConfig:
    """Return the RunConfig with absolute paths, which hold in any working folder."""
    if variant.model is not None and (path := Path(variant.model).expanduser()).exists():
        variant = replace(variant, model=path.absolute())
    return replace(variant, bundle=replace(variant.bundle, root=variant.bundle.root.resolve()))
