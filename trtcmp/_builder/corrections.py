"""Corrections that cost nothing at run time. Each is kept only if it helps on held-out trajectories."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trtcmp._builder.kept_calls import KeptCall, Tensors, is_held_out, spread
from trtcmp._builder.moments import gather_moments
from trtcmp._builder.quantizers import Scales
from trtcmp._builder.rounding import round_weight
from trtcmp._builder.simulation import QuantizedLayer, simulated
from trtcmp._bundle.manifest import Trial
from trtcmp._console import progress
from trtcmp._graph.epilogue import Offsets
from trtcmp._models.calls import TIMESTEP

Layers = dict[str, QuantizedLayer]

_MOMENT_CALLS = 48
_OFFSET_CALLS = 256
_HELD_OUT_CALLS = 128


@dataclass(frozen=True)
class Denoiser:
    """The source module, and the means to run it again on the calls that calibration kept."""

    root: torch.nn.Module
    run: Callable[[Tensors], Tensors]
    calls: Sequence[KeptCall]


@dataclass(frozen=True)
class Corrected:
    layers: Layers
    offsets: Offsets | None = None
    trials: dict[str, Trial] = field(default_factory=dict)


def correct(
    denoiser: Denoiser, scales: Mapping[str, Sequence[Scales]], asked: Sequence[str], scratch: Path
) -> Corrected:
    """`scales` has each layer's own scales and then, if "ranges" is asked for, those of least error."""
    plain = {name: QuantizedLayer(candidates[0]) for name, candidates in scales.items()}
    fitting = [call for call in denoiser.calls if not is_held_out(call.trajectory)]
    held_out = [call for call in denoiser.calls if is_held_out(call.trajectory)][:_HELD_OUT_CALLS]
    if not (asked and fitting and held_out):
        return Corrected(plain)
    with progress("Testing corrections", len(asked) + 2) as advance:
        layers_with = _prepare(denoiser, scales, asked, spread(fitting, _MOMENT_CALLS), scratch)
        advance(1)
        kept: set[str] = set()
        best = _drifts(denoiser, plain, held_out)
        advance(1)
        trials, offsets = {}, None
        for name in sorted(asked, key=("bias", "rounding", "ranges", "output").index):
            if name != "output":
                tried = _drifts(denoiser, layers_with(kept | {name}), held_out)
            elif offsets := _fit_offsets(denoiser, layers_with(kept), spread(fitting, _OFFSET_CALLS)):
                tried = _with_offsets(best, offsets, held_out)
            else:
                tried = best
            before, after = _size(best, held_out), _size(tried, held_out)
            trials[name] = Trial(kept=after < before, error_before=before, error_after=after)
            if after < before:
                kept, best = kept | {name}, tried
            advance(1)
    return Corrected(layers_with(kept), offsets if "output" in kept else None, trials)


def _prepare(
    denoiser: Denoiser,
    scales: Mapping[str, Sequence[Scales]],
    asked: Sequence[str],
    calls: Sequence[KeptCall],
    scratch: Path,
) -> Callable[[set[str]], Layers]:
    """Work out every combination of the corrections to layers, and return a way to pick one."""
    versions: dict[str, dict[tuple[bool, bool], QuantizedLayer]] = defaultdict(dict)  # by ranges and rounding

    def replay() -> None:
        for call in calls:
            denoiser.run(call.load()[0])

    for position, (name, moments) in enumerate(gather_moments(denoiser.root, scales, replay)):
        module: Any = denoiser.root.get_submodule(name)
        own = scales[name][0]
        weight, rounded = own.smoothed(module.weight.detach().float().cpu()), None
        if "rounding" in asked and moments.seen and getattr(module, "groups", 1) == 1:
            rounded = scratch / f"{position}.safetensors"
            save_file({"weight": round_weight(weight, own, moments.channels(), moments.taps)}, rounded)
        for rounding, path in ((False, None), (True, rounded)):
            quantized = QuantizedLayer(own, path).weight(module)
            for ranges, candidate in enumerate(scales[name]):
                change = None
                if moments.seen:
                    change = moments.mean_output(weight, None) - moments.mean_output(quantized, ranges)
                versions[name][bool(ranges), rounding] = QuantizedLayer(candidate, path, change)

    def layers_with(chosen: set[str]) -> Layers:
        layers = {name: each["ranges" in chosen, "rounding" in chosen] for name, each in versions.items()}
        if "bias" in chosen:
            return layers
        return {name: QuantizedLayer(layer.scales, layer.rounded) for name, layer in layers.items()}

    return layers_with


def _errors(
    denoiser: Denoiser, layers: Layers, calls: Sequence[KeptCall]
) -> Iterator[tuple[KeptCall, Tensors, Tensors]]:
    """Each call, its inputs, and what the quantized module's outputs lack."""
    with simulated(denoiser.root, layers):
        for call in calls:
            inputs, outputs = call.load()
            found = denoiser.run(inputs)
            yield call, inputs, {name: t.float() - found[name].float().cpu() for name, t in outputs.items()}


Drifts = dict[tuple[int, str], torch.Tensor]  # by trajectory and output


def _drifts(denoiser: Denoiser, layers: Layers, calls: Sequence[KeptCall]) -> Drifts:
    """Errors summed along each trajectory, as a sampler sums them: noise cancels, and what repeats grows."""
    drifts: Drifts = {}
    for call, _, errors in _errors(denoiser, layers, calls):
        for name, error in errors.items():
            drifts[call.trajectory, name] = drifts.get((call.trajectory, name), 0) + error
    return drifts


def _size(drifts: Drifts, calls: Sequence[KeptCall]) -> float:
    """Root mean square, for each call."""
    total = sum(float(drift.double().square().sum()) for drift in drifts.values())
    trajectories = len({call.trajectory for call in calls})
    return (total / sum(drift.numel() for drift in drifts.values())) ** 0.5 * trajectories / len(calls)


def _fit_offsets(denoiser: Denoiser, layers: Layers, calls: Sequence[KeptCall]) -> Offsets | None:
    """The mean error by timestep and channel, for a denoiser with one output and one timestep a call."""
    by_timestep = defaultdict(list)
    for _, inputs, errors in _errors(denoiser, layers, calls):
        timestep, (error, *others) = inputs.get(TIMESTEP), errors.values()
        if (
            others
            or timestep is None
            or timestep.ndim > 1
            or timestep.min() != timestep.max()
            or error.ndim < 2
        ):
            return None
        axis = 1 if error.ndim > 3 else error.ndim - 1  # tokens have their channels last
        by_timestep[float(timestep[0])].append(error.movedim(axis, 0).flatten(1).mean(1))
    timesteps = sorted(by_timestep)
    table = torch.stack([torch.stack(by_timestep[timestep]).mean(0) for timestep in timesteps])
    return Offsets(torch.tensor(timesteps).numpy(), table.numpy(), axis, error.ndim)


def _with_offsets(drifts: Drifts, offsets: Offsets, calls: Sequence[KeptCall]) -> Drifts:
    drifts = dict(drifts)
    for call in calls:
        inputs, outputs = call.load()
        key = (call.trajectory, *outputs)
        drifts[key] = drifts[key] - torch.from_numpy(offsets.at(float(inputs[TIMESTEP][0])))  # type: ignore[index]
    return drifts
