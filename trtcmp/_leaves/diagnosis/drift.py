"""Step by step through one sample: the error that the denoiser adds, and how far the latents have drifted."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from trtcmp._bundle.calls import load_group, save_groups
from trtcmp._bundle.signature import noisy_input
from trtcmp._config.sampling import Sample
from trtcmp._core.metrics.schema import DriftStep
from trtcmp._runtime.engine import Tensors, relative_l2
from trtcmp._runtime.runner import Runner
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step, hooked


@dataclass(frozen=True)
class Traced:
    """One call that an engine answered."""

    component: str
    index: int  # among that component's calls
    step: int | None  # from 1; None except for a denoiser
    timestep: float | None
    file: Path  # with the groups "input" and "output"


class Trace(Hook):
    """Saves every call that an engine answers, and the denoisers' inputs at skipped steps too."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._files = (folder / f"{number}.safetensors" for number in count())
        self.calls: list[Traced] = []
        self.step_inputs: dict[tuple[str, int | None], Path] = {}  # of each denoiser's first call in a step

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        outputs = proceed(call)
        index = sum(traced.component == call.component for traced in self.calls)
        number = step.index + 1 if call.is_denoiser else None
        timestep = None if call.timestep is None else float(call.timestep.amax())
        file = self._save(call, outputs)
        self.calls.append(Traced(call.component, index, number, timestep, file))
        self.step_inputs.setdefault((call.component, number), file)
        return outputs

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        for call in step.calls:
            if (key := (call.component, step.index + 1)) not in self.step_inputs:
                self.step_inputs[key] = self._save(call, {})
        return proceed()

    def _save(self, call: EngineCall, outputs: Tensors) -> Path:
        specs = call.engine.signature.arguments
        inputs = {spec.name: call.inputs[spec.name].to(getattr(torch, spec.dtype)) for spec in specs}
        return save_groups(next(self._files), {"input": inputs, "output": outputs})


def trace(runner: Runner, sample: Sample, folder: Path) -> Trace:
    """Generate one sample, and save its calls in a new folder."""
    hook = Trace(folder)
    with hooked(runner.pipeline, hook):
        runner.generate([sample])
    return hook


def answer(
    run: Mapping[str, Callable[[Tensors], Tensors]], calls: Iterable[Traced], folder: Path
) -> dict[Traced, Path]:
    """Give each call's inputs to its component's function in `run`, and save the outputs in a new folder."""
    folder.mkdir()
    return {
        call: save_groups(
            folder / call.file.name, {"output": run[call.component](load_group(call.file, "input"))}
        )
        for call in calls
    }


def answer_error(call: Traced, answered: Path) -> float:
    return relative_l2(load_group(answered, "output"), load_group(call.file, "output"))


def spread(calls: Sequence[Traced], most: int) -> list[Traced]:
    """Choose the first call, the last, and others evenly between them."""
    return list(dict.fromkeys(calls[round(i * (len(calls) - 1) / (most - 1))] for i in range(most)))


def drift_steps(
    reference: Iterable[Traced],
    candidate: Trace,
    errors: Mapping[Traced, float],
    plan_vs_onnx: Mapping[Traced, float],
) -> tuple[DriftStep, ...]:
    """Make a row for each step that the reference computed. A step with several calls shows its worst."""

    def latent_drift(call: Traced) -> float:
        if (file := candidate.step_inputs.get((call.component, call.step))) is None:
            return math.nan
        expected = load_group(call.file, "input")
        name = noisy_input(list(expected))
        return relative_l2(load_group(file, "input"), {name: expected[name]})

    steps = defaultdict(list)
    for call in reference:
        if call.step is not None:
            steps[call.step].append(call)
    return tuple(
        DriftStep(
            step=step,
            timestep=calls[0].timestep,
            denoiser_error=_worst([errors[call] for call in calls]),
            latent_drift=_worst([latent_drift(calls[0])]),
            plan_vs_onnx=_worst([plan_vs_onnx[call] for call in calls if call in plan_vs_onnx]),
        )
        for step, calls in steps.items()
    )


def _worst(errors: Sequence[float]) -> float | None:
    return max(errors) if errors and all(map(math.isfinite, errors)) else None
