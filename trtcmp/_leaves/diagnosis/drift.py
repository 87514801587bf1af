"""Step by step through one sample: what the denoiser adds, and how far the latents have gone."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from trtcmp._bundle.calls import load_group, save_groups
from trtcmp._config.sampling import Sample
from trtcmp._core.metrics.schema import DriftStep
from trtcmp._core.pipelines.calls import TIMESTEP, noisy_input
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.generation import generate
from trtcmp._runtime.engine import Tensors, relative_l2
from trtcmp._runtime.patch_forward import patch_forward
from trtcmp._runtime.runner import Runner


@dataclass(frozen=True)
class Traced:
    """One call of one component."""

    component: str
    index: int  # among that component's calls
    step: int | None  # from 1; None but for a denoiser
    timestep: float | None
    file: Path  # with the groups "input" and "output"


def trace(runner: Runner, sample: Sample, folder: Path) -> list[Traced]:
    """Run the pipeline's own loop, and keep every call that an engine answers."""
    folder.mkdir()
    calls: list[Traced] = []
    counts: Counter[str] = Counter()
    timesteps: list[float | None] = []

    def keep(component: str, inputs: Tensors, outputs: Tensors) -> None:
        step = timestep = None
        if PipelineComponent(component).role == "denoiser":
            timestep = float(inputs[TIMESTEP].amax()) if TIMESTEP in inputs else None
            if timestep is None or timesteps[-1:] != [timestep]:  # guidance may take two calls
                timesteps.append(timestep)
            step = len(timesteps)
        specs = runner.engines[component].signature.inputs
        taken = {spec.name: inputs[spec.name].to(getattr(torch, spec.dtype)) for spec in specs}
        file = save_groups(folder / f"{len(calls)}.safetensors", {"input": taken, "output": outputs})
        calls.append(Traced(component, counts[component], step, timestep, file))
        counts[component] += 1

    with patch_forward(runner.pipeline, runner.engines, keep):
        generate(runner.pipeline, runner.sampling, [sample])
    return calls


def answer(
    run: Mapping[str, Callable[[Tensors], Tensors]], calls: Iterable[Traced], folder: Path
) -> dict[Traced, Path]:
    """The outputs of each component's function on another variant's inputs."""
    folder.mkdir()
    return {
        call: save_groups(
            folder / call.file.name, {"output": run[call.component](load_group(call.file, "input"))}
        )
        for call in calls
    }


def answer_error(call: Traced, answered: Path) -> float:
    return relative_l2(load_group(answered, "output"), load_group(call.file, "output"))


def spread(calls: Sequence[Traced], count: int) -> list[Traced]:
    """The first, the last, and others evenly between them."""
    return list(dict.fromkeys(calls[round(i * (len(calls) - 1) / (count - 1))] for i in range(count)))


def drift_steps(
    reference: Collection[Traced],
    own: Iterable[Traced],
    errors: Mapping[Traced, float],
    plan_vs_onnx: Mapping[Traced, float],
) -> tuple[DriftStep, ...]:
    """A step with several calls has the figure of its worst."""
    twins = {(call.component, call.index): call for call in own}

    def moved(call: Traced) -> float:
        if (twin := twins.get((call.component, call.index))) is None:
            return math.nan
        wanted, found = load_group(call.file, "input"), load_group(twin.file, "input")
        name = noisy_input(list(wanted))
        return relative_l2(found, {name: wanted[name]})

    steps: dict[int, list[Traced]] = {}
    for call in reference:
        if call.step is not None:
            steps.setdefault(call.step, []).append(call)
    return tuple(
        DriftStep(
            step=step,
            timestep=calls[0].timestep,
            denoiser_error=_worst([errors[call] for call in calls]),
            latent_drift=_worst([moved(calls[0])]),
            plan_vs_onnx=_worst([plan_vs_onnx[call] for call in calls if call in plan_vs_onnx]),
        )
        for step, calls in steps.items()
    )


def _worst(errors: Sequence[float]) -> float | None:
    return max(errors) if errors and all(map(math.isfinite, errors)) else None
