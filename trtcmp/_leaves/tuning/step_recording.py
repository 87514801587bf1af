"""Full runs of the reference and of the variant, reduced to inner products, one batch at a time."""

import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS, REFERENCE
from trtcmp._bundle.schedule import MAX_STEPS
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.device.memory import release_memory
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import STEP_ARGUMENTS
from trtcmp._leaves.fused_loop.steps import copy_of
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.step_fitting import Runs
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.skipping import before_steps
from trtcmp._runtime.steps import around_loops
from trtcmp._util.console import progress, say
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import digest
from trtcmp._util.records import Record
from trtcmp._util.store import Stage, Store

_MOST_VALUES = 1 << 16  # of each tensor, at the same places in all
_NUDGE = 1e-4  # too small for a scheduler to clip


class _Recording(Record):
    products: list[list[float]]
    response: list[list[float]]
    starts: tuple[int, ...]


_RECORDING: Stage[str, _Recording] = Stage("step-recordings", _Recording)
# One batch's latents and outputs, which stay in the bundle's store until the search has ended.
_BATCH: Stage[str, str] = Stage("recorded-batch", str, max_bytes=math.inf)


def record(asked: TuneRequest, pipeline: Pipeline, scratch: Store, setting: str) -> Runs:
    """Run the reference and the variant with every step, unless the cache has such runs."""
    samples = asked.samples("ranking")

    def record_runs(folder: Path) -> _Recording:
        every = list(batches(samples, asked.sampling.batch_size))
        files = [
            _record_batches(replace(asked.spec(name), loop="pipeline"), pipeline, every, scratch, setting)
            for name in (REFERENCE, asked.source_name)
        ]
        stacked = (
            np.concatenate([np.load(f)["values"] for f in pair], dtype=np.float64)
            for pair in zip(*files, strict=True)
        )
        products = sum(values @ values.T / (values.shape[1] * len(every)) for values in stacked)
        with np.load(files[0][0]) as first:
            return _Recording(
                products=np.asarray(products).tolist(),
                response=first["response"].tolist(),
                starts=first["starts"].tolist(),
            )

    if Store().find(_RECORDING, key := digest(setting, samples)):
        say("Reusing the recorded runs")
    runs = Store().run(_RECORDING, key, record_runs).result
    dtypes = (c.dtype for name, c in asked.variant.components.items() if name in MAIN_DENOISERS)
    epsilon = max(torch.finfo(getattr(torch, dtype)).eps for dtype in dtypes)
    return Runs(np.array(runs.products), np.array(runs.response), runs.starts, epsilon)


def _record_batches(
    run_config: RunConfig, pipeline: Pipeline, every: Sequence[Sequence[Sample]], scratch: Store, setting: str
) -> list[Path]:
    """Return a file of arrays for each batch. Those that an interrupted search finished are reused."""

    def record_batch(batch: Sequence[Sample], folder: Path) -> str:
        np.savez(folder / "run.npz", **_one_run(runner, batch))
        advance(len(batch))
        return "run.npz"

    keys = {digest(setting, run_config.name, batch): batch for batch in every}
    missing = [sample for key, batch in keys.items() if not scratch.find(_BATCH, key) for sample in batch]
    with (
        open_runner(run_config, pipeline, missing) as runner,
        progress(f"Recording {run_config.name}", len(missing)) as advance,
    ):
        entries = [scratch.run(_BATCH, key, partial(record_batch, batch)) for key, batch in keys.items()]
    release_memory()
    return [entry.folder / entry.result for entry in entries]


def _one_run(runner: Runner, batch: Sequence[Sample]) -> dict[str, Any]:
    pipeline = runner.pipeline
    seen: list[torch.Tensor] = []
    steps: list[tuple[Any, dict[str, Any]]] = []
    called: list[set[str]] = [set()]
    scheduler = places = None

    def begin(count: int) -> None:
        nonlocal scheduler
        own: Any = getattr(pipeline, "scheduler", None)
        if not steps and hasattr(own, "step"):
            if list(signature(own.step).parameters)[:3] != STEP_ARGUMENTS:
                raise _cannot(f"{type(own).__name__}.step takes unusual arguments")
            scheduler = copy_of(own)
            hooks.enter_context(before_steps(own, note))

    def note(model_output: torch.Tensor, timestep: Any, sample: torch.Tensor, **options: Any) -> torch.Tensor:
        nonlocal places
        output = model_output[:, : sample.shape[1]]
        if output.shape != sample.shape or any(isinstance(each, torch.Tensor) for each in options.values()):
            raise _cannot("the pipeline gives its scheduler more than latents and an output of their shape")
        if len(steps) == MAX_STEPS:
            raise _cannot(f"its loop has over {MAX_STEPS} steps. Give --num-inference-steps fewer")
        if places is None:
            places = torch.randperm(sample.numel(), generator=torch.Generator().manual_seed(0))[:_MOST_VALUES]
        seen.append(torch.stack([each.flatten()[places].float().cpu() for each in (sample, output)]))
        steps.append((timestep, options))
        called.append(set())
        return model_output

    def run(name: str, original: Any, inputs: Any) -> Any:
        called[-1].add(name)
        return original(inputs)

    with ExitStack() as hooks, around_loops(pipeline, begin, lambda: None):
        for name in runner.engines.keys() & MAIN_DENOISERS:
            hooks.enter_context(wrapped(runner.engines[name], "run", partial(run, name)))
        failures = [output.failure for output in runner.generate(batch)]
    if failure := next(filter(None, failures), None):
        raise StageError(f"A run gave {failure}, so nothing can be fitted to it. See `trtcmp compare`.")
    if not steps or not all(called[:-1]):
        raise _cannot("the pipeline has a sampler of its own")
    return {
        "values": torch.stack(seen, 1).flatten(0, 1).numpy(),
        "response": _response(scheduler, steps),
        "starts": [at for at in range(len(steps)) if not at or called[at] != called[at - 1]],
    }


def _response(scheduler: Any, steps: Sequence[tuple[Any, dict[str, Any]]]) -> np.ndarray:
    """From the scheduler itself, which treats each value apart: value k is nudged at step k."""
    module, device = sys.modules[type(scheduler).step.__module__], torch.as_tensor(steps[0][0]).device
    latents, rows = torch.zeros(1, 1, 1, len(steps), device=device), []
    learned = "learned" in str(scheduler.config.get("variance_type"))

    def silence(shape: Any, generator: Any = None, device: Any = None, dtype: Any = None) -> torch.Tensor:
        return latents.new_zeros(shape)

    with ExitStack() as stack:
        if hasattr(module, "randn_tensor"):
            stack.enter_context(replaced(module, "randn_tensor", silence))
        for at, (timestep, options) in enumerate(steps):
            output = latents.new_zeros(1, 1 + learned, 1, len(steps))
            output[0, 0, 0, at] = _NUDGE
            if hasattr(scheduler, "scale_model_input"):  # some warn unless it is called
                scheduler.scale_model_input(latents, timestep)
            result = scheduler.step(output, timestep, latents, **options | _no_generator(options))
            latents = next(iter(split_result(result)[0].values()))
            rows.append(latents.flatten().double().cpu().numpy() / _NUDGE)
    if np.triu(rows, 1).any():
        raise _cannot(f"{type(scheduler).__name__} draws noise in a way of its own")
    return np.array(rows)


def _no_generator(options: dict[str, Any]) -> dict[str, None]:
    return dict.fromkeys(options.keys() & {"generator"})


def _cannot(reason: str) -> InputError:
    return InputError(f"Steps cannot be skipped here: {reason}.")
