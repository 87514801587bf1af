"""A stock pipeline whose components' calls are answered by engines."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS, Signature, TensorSpec
from trtcmp._core.pipelines.calls import TIMESTEP, Call, first_difference, join_result, noisy_input
from trtcmp._core.pipelines.components import PipelineComponent, all_intercepted
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.ranks.guidance import Branches, Outputs, TwoTeams
from trtcmp._runtime.engine import Engines, Tensors, unserved
from trtcmp._util.errors import InputError

Observer = Callable[[str, Tensors, Tensors], None]  # the component, its inputs, its outputs

_GUIDANCE = " Turning guidance on or off, with a --guidance-scale either side of 1, changes the batch."
_REBUILD = "Build a bundle with the same options, or leave them as they were built."


def dtype_of(pipeline: Pipeline, component: str) -> torch.dtype:
    """The type in which the pipeline expects that component's outputs."""
    return getattr(pipeline, PipelineComponent(component).attribute).dtype


def patch_forward(
    pipeline: Pipeline,
    engines: Engines,
    observe: Observer | None = None,
    skips: Callable[[], bool] | None = None,
    branches: Branches | None = None,
) -> AbstractContextManager[None]:
    """While `skips()`, a denoiser's answer is not used, so its last one of that shape will do."""
    last: dict[tuple[str, str], Tensors] = {}

    def answer(name: str, call: Call, proceed: Any) -> Any:
        signature = engines[name].signature
        check_call(name, call, signature)
        kind = (name, str(call.shapes())) if skips and PipelineComponent(name).role == "denoiser" else None
        if skips and skips() and kind in last:
            return join_result(last[kind], signature.result)
        dtype, device = dtype_of(pipeline, name), next(iter(call.tensors.values())).device

        def copied(outputs: Tensors) -> Outputs:  # or guidance in two calls would overwrite its first result
            return {
                key: t.to(device, dtype if t.is_floating_point() else t.dtype, copy=True)
                for key, t in outputs.items()
            }

        def taken(outputs: Tensors) -> Outputs:
            copies = copied(outputs)
            if observe:
                observe(name, call.tensors, copies)
            return copies

        if branches and name in MAIN_DENOISERS:
            outputs = branches.answer(name, cast(TwoTeams, engines[name]), call.tensors, taken, copied)
        else:
            outputs = taken(engines[name].run(call.tensors))
        if kind:
            last[kind] = outputs
        return join_result(outputs, signature.result)

    return all_intercepted(pipeline, engines, answer)


def prediction_shape(signature: Signature, output: TensorSpec, inputs: Tensors) -> list[int]:
    """An axis that the output shares with the latents at the built size, it shares at every size."""
    noisy = noisy_input([spec.name for spec in signature.inputs])
    built = next(spec.shape for spec in signature.inputs if spec.name == noisy)
    axes = zip(output.shape, built, inputs[noisy].shape, strict=False)
    return [now if size == then else size for size, then, now in axes]


def check_call(component: str, call: Call, signature: Signature) -> None:
    """Refuse a call that is not of the kind that was exported."""
    specs = signature.arguments
    names = {spec.name for spec in specs}
    if odd := sorted(names ^ call.tensors.keys()):
        change = "needs" if odd[0] in names else "does not take"
        raise InputError(f"The {component} engine {change} {odd[0]}. {_REBUILD}")
    for spec in specs:
        shape = tuple(call.tensors[spec.name].shape)
        if served := unserved(spec, shape):
            halved = shape[1:] == spec.shape[1:] and spec.shape[0] in (2 * shape[0], shape[0] / 2)
            raise InputError(
                f"The {component} engine takes {spec.name} as {served}, not {shape}."
                f"{_GUIDANCE * halved} {_REBUILD}"
            )
    constants = call.frozen()
    if name := first_difference(constants, signature.constants):
        raise InputError(
            f"The {component} engine has {name} fixed at {signature.constants.get(name)}, "
            f"not {constants.get(name)}. {_REBUILD}"
        )


class FaultWatch:
    """An Observer that finds the first NaN or infinity, and makes the host wait only when asked."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, Sequence[torch.Tensor | None], torch.Tensor]] = []

    def __call__(self, component: str, inputs: Tensors, outputs: Tensors) -> None:
        # NaN and infinity both survive a maximum of magnitudes.
        peak = torch.stack([t.abs().amax().float() for t in outputs.values() if t.is_floating_point()]).amax()
        self.add(component, [inputs.get(TIMESTEP)], peak.reshape(1))

    def add(self, component: str, timesteps: Sequence[torch.Tensor | None], peaks: torch.Tensor) -> None:
        """Several calls at once: the timestep of each, and the largest magnitude in its output."""
        self._calls.append((component, timesteps, peaks))

    @property
    def denoiser_calls(self) -> int:
        return sum(
            len(peaks)
            for component, _, peaks in self._calls
            if PipelineComponent(component).role == "denoiser"
        )

    def fault(self) -> str | None:
        if not self._calls or torch.cat([peaks for *_, peaks in self._calls]).isfinite().all():
            return None
        timesteps: list[float] = []
        calls = [(name, *one) for name, times, peaks in self._calls for one in zip(times, peaks, strict=True)]
        for component, timestep, peak in calls:
            if timestep is not None and timesteps[-1:] != [now := float(timestep.amax())]:
                timesteps.append(now)
            if not peak.isfinite():
                step = "" if timestep is None else f" at step {len(timesteps)} (timestep {timesteps[-1]:g})"
                return f"{'NaN' if peak.isnan() else 'infinity'} in {component}'s output{step}"
        return None
