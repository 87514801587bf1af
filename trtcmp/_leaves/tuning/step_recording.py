"""Full runs of the reference and of the variant, reduced to inner products, one batch at a time."""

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
from trtcmp._leaves.tuning.saved import recall, remember
from trtcmp._leaves.tuning.step_fitting import Runs
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.runner import Runner, open_runner
from trtcmp._runtime.skipping import before_steps
from trtcmp._runtime.steps import around_loops
from trtcmp._util.console import progress, say
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import atomic, digest

_MOST_VALUES = 1 << 16  # of each tensor, at the same places in all
_NUDGE = 1e-4  # too small for a scheduler to clip


def record(asked: TuneRequest, pipeline: Pipeline, work: Path, setting: str) -> Runs:
    samples = asked.samples("ranking")
    if (found := recall(key := digest("runs", setting, samples))) is None:
        every = list(batches(samples, asked.sampling.batch_size))
        sides = (REFERENCE, asked.source_name)
        paths = {side: [work / f"{digest(setting, side, batch)}.npz" for batch in every] for side in sides}
        for side, own in paths.items():
            due = {path: batch for path, batch in zip(own, every, strict=True) if not path.exists()}
            _record_batches(replace(asked.spec(side), loop="pipeline"), pipeline, due)
        products: Any = 0
        for pair in zip(*(paths[side] for side in sides), strict=True):
            values = np.concatenate([np.load(path)["values"] for path in pair], dtype=np.float64)
            products += values @ values.T / (values.shape[1] * len(every))
        with np.load(paths[REFERENCE][0]) as first:
            found = {"products": products.tolist(), **{n: first[n].tolist() for n in ("response", "starts")}}
        remember(key, found)
    else:
        say("Reusing the recorded runs")
    dtypes = (c.dtype for name, c in asked.variant.components.items() if name in MAIN_DENOISERS)
    epsilon = max(torch.finfo(getattr(torch, dtype)).eps for dtype in dtypes)
    return Runs(np.array(found["products"]), np.array(found["response"]), tuple(found["starts"]), epsilon)


def _record_batches(spec: RunConfig, pipeline: Pipeline, due: dict[Path, Sequence[Sample]]) -> None:
    if not due:
        return
    samples = [sample for batch in due.values() for sample in batch]
    with (
        open_runner(spec, pipeline, samples) as runner,
        progress(f"Recording {spec.name}", len(samples)) as advance,
    ):
        for path, batch in due.items():
            arrays = _one_run(runner, batch)
            with atomic(path) as unfinished:
                np.savez(unfinished, **arrays)
            advance(len(batch))
    del runner
    release_memory()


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
