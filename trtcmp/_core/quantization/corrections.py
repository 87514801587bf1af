"""Corrections that cost nothing at run time. Each must clearly help on held-out trajectories."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trtcmp._bundle.calls import Tensors
from trtcmp._bundle.manifest import Trial
from trtcmp._core.device import cuda
from trtcmp._core.graph.epilogue import Offsets
from trtcmp._core.graph.layers import Shapes
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._core.quantization.rounding import gather_moments, round_weight
from trtcmp._core.quantization.simulation import Attentions, QuantizedLayer, simulated
from trtcmp._core.quantization.statistics import CalibrationInput, is_held_out, spread
from trtcmp._util.console import progress

Layers = dict[str, QuantizedLayer]
Drifts = dict[tuple[int, int, str], torch.Tensor]  # by trajectory, branch of guidance and output

_MOMENT_CALLS = 48
_OFFSET_CALLS = 256
_HELD_OUT_CALLS = 128
_SPEEDUP_CALLS = 32
# Two standard deviations of a trial on one trajectory, from rounding alone (benchmarks/trial_noise.py).
_NOISE_DB = 0.6
_OFFSET_NOISE_DB = 0.01  # offsets come after the last layer, so they round nothing anew


@dataclass(frozen=True)
class Denoiser:
    """The source module, and the means to run it again on the calls that calibration kept."""

    root: torch.nn.Module
    run: Callable[[Tensors], Tensors]
    calls: Sequence[CalibrationInput]
    guided: Callable[[torch.Tensor], torch.Tensor] = lambda output: output  # what the sampler takes from one
    shapes: Shapes = field(default_factory=dict)  # at the bundle's own size, whatever the size of those calls

    def module(self, name: str) -> Any:
        return self.root.get_submodule(name)

    @property
    def speedup_calls(self) -> list[CalibrationInput]:
        """The held-out calls that a speed-up is tried on. They are few, since simulated attention is slow."""
        return spread([call for call in self.calls if is_held_out(call.trajectory)], _SPEEDUP_CALLS)


def trial(
    before: float,
    after: float,
    calls: Sequence[CalibrationInput],
    allowed_loss_db: float = 0.0,
    noise_db: float = _NOISE_DB,
) -> Trial:
    """Keep a change only if it beats its bar by more than the noise of a trial on these calls.

    Any change to a quantized model rounds all its later layers anew, as another CPU or GPU does too.
    """
    margin_db = noise_db / len({call.trajectory for call in calls}) ** 0.5
    kept = after < before * 10 ** ((allowed_loss_db - margin_db) / 20)
    return Trial(kept=kept, error_before=before, error_after=after)


@dataclass(frozen=True)
class Candidates:
    """One layer's scales by the recipe, and those that the "ranges" correction would put in their place."""

    own: Scales
    ranges: Scales | None = None
    on_trial: Scales | None = None  # the same from the fitting trajectories alone, so that clipping shows

    def with_weight_scale(self, weight: torch.Tensor) -> "Candidates":
        ranges, on_trial = (each and replace(each, weight=weight) for each in (self.ranges, self.on_trial))
        return Candidates(replace(self.own, weight=weight), ranges, on_trial)


@dataclass(frozen=True)
class Corrected:
    layers: Layers
    offsets: Offsets | None = None
    trials: dict[str, Trial] = field(default_factory=dict)


def correct(
    denoiser: Denoiser, candidates: Mapping[str, Candidates], asked: Sequence[str], scratch: Path
) -> Corrected:
    layers = {name: QuantizedLayer(each.own) for name, each in candidates.items()}
    fitting = [call for call in denoiser.calls if not is_held_out(call.trajectory)]
    held_out = [call for call in denoiser.calls if is_held_out(call.trajectory)][:_HELD_OUT_CALLS]
    tried_here = ["rounding", "bias", "output", *{"ranges" for each in candidates.values() if each.ranges}]
    asked = [name for name in asked if name in tried_here]
    if not (asked and fitting and held_out):
        return Corrected(layers)
    trials: dict[str, Trial] = {}
    with progress("Testing corrections", len(asked)) as advance:

        def tried_out(without: Drifts, with_it: Drifts, noise_db: float = _NOISE_DB) -> Trial:
            before, after = (_size(denoiser, drifts, held_out) for drifts in (without, with_it))
            return trial(before, after, held_out, noise_db=noise_db)

        def helps(name: str, without: Drifts, with_it: Drifts, noise_db: float = _NOISE_DB) -> bool:
            trials[name] = tried_out(without, with_it, noise_db)
            advance(1)
            return trials[name].kept

        if "ranges" in asked:
            tried = {name: QuantizedLayer(each.on_trial or each.own) for name, each in candidates.items()}
            if helps("ranges", _drifts(denoiser, layers, held_out), _drifts(denoiser, tried, held_out)):
                layers = {name: QuantizedLayer(each.ranges or each.own) for name, each in candidates.items()}

        best = None
        if by_layer := [name for name in ("rounding", "bias") if name in asked]:
            # Rounding leaves the mean to the bias, so they start together, and each is taken away in turn.
            layers_with = _prepare(denoiser, layers, by_layer, spread(fitting, _MOMENT_CALLS), scratch)
            kept = by_layer
            best = together = _drifts(denoiser, layers_with(kept), held_out)
            for name in by_layer:
                rest = [other for other in kept if other != name]
                if not helps(name, without := _drifts(denoiser, layers_with(rest), held_out), best):
                    kept, best = rest, without
            # Two gains that are each within the noise may be a clear one together.
            if not kept and (joint := tried_out(best, together)).kept:
                kept, best = by_layer, together
                trials.update(dict.fromkeys(by_layer, joint))
            layers = layers_with(kept)

        if "output" in asked:
            best = best or _drifts(denoiser, layers, held_out)
            # A mean by channel settles quickly, so of a small calibration set half will do.
            offset_calls = min(max(len(fitting) // 2, _MOMENT_CALLS), _OFFSET_CALLS)
            offsets = _fit_offsets(denoiser, layers, spread(fitting, offset_calls))
            if helps(
                "output", best, _with_offsets(best, offsets, held_out) if offsets else best, _OFFSET_NOISE_DB
            ):
                return Corrected(layers, offsets, trials)
    return Corrected(layers, None, trials)


def held_out_error(
    denoiser: Denoiser, layers: Layers, attentions: Attentions, offsets: Offsets | None
) -> float | None:
    """None if calibration held no call out."""
    if not (calls := denoiser.speedup_calls):
        return None
    drifts = _drifts(denoiser, layers, calls, attentions)
    return _size(denoiser, _with_offsets(drifts, offsets, calls) if offsets else drifts, calls)


def _prepare(
    denoiser: Denoiser, plain: Layers, asked: Sequence[str], calls: Sequence[CalibrationInput], scratch: Path
) -> Callable[[Sequence[str]], Layers]:
    """Work out "rounding" and "bias", alone and together, and return a way to pick among them."""
    versions: dict[str, dict[bool, QuantizedLayer]] = defaultdict(dict)  # without and with rounding
    scales, stream = {name: layer.scales for name, layer in plain.items()}, cache(cuda.new_stream)

    def replay() -> None:
        for call in calls:
            denoiser.run(call.load()[0])

    for position, (name, moments) in enumerate(gather_moments(denoiser.root, scales, replay)):
        module, own = denoiser.module(name), scales[name]
        weight, rounded = own.smoothed(module.weight.detach().float().cpu()), None
        if "rounding" in asked and moments.seen and getattr(module, "groups", 1) == 1:
            rounded = scratch / f"{position}.safetensors"
            save_file(round_weight(weight, own, moments.channels(), moments.taps, stream), rounded)
        for rounding, path in ((False, None), (True, rounded)):
            change = None
            if moments.seen:
                quantized = QuantizedLayer(own, path).weight(module).cpu()
                change = moments.mean_output(weight) - moments.mean_output(quantized, rounded=True)
            versions[name][rounding] = QuantizedLayer(own, path, change)

    def layers_with(chosen: Sequence[str]) -> Layers:
        layers = {name: each["rounding" in chosen] for name, each in versions.items()}
        return layers if "bias" in chosen else {n: replace(q, bias_change=None) for n, q in layers.items()}

    return layers_with


def _errors(
    denoiser: Denoiser,
    layers: Layers,
    calls: Sequence[CalibrationInput],
    attentions: Attentions | None = None,
) -> Iterator[tuple[CalibrationInput, Tensors, Tensors]]:
    """Each call, its inputs, and what the quantized module's outputs lack."""
    with simulated(denoiser.root, layers, attentions):
        for call in calls:
            inputs, outputs = call.load()
            found = denoiser.run(inputs)
            yield call, inputs, {name: t.float() - found[name].float().cpu() for name, t in outputs.items()}


def _drifts(
    denoiser: Denoiser,
    layers: Layers,
    calls: Sequence[CalibrationInput],
    attentions: Attentions | None = None,
) -> Drifts:
    """Errors summed along each trajectory, as a sampler sums them: noise cancels, and what repeats grows."""
    drifts: Drifts = {}
    for call, _, errors in _errors(denoiser, layers, calls, attentions):
        for name, error in errors.items():
            key = call.trajectory, call.branch, name
            drifts[key] = drifts.get(key, 0) + error
    return drifts


def _size(denoiser: Denoiser, drifts: Drifts, calls: Sequence[CalibrationInput]) -> float:
    """Root mean square for each call, after guidance, which multiplies what its two sides do not share."""
    sides = defaultdict(list)
    for trajectory, branch, name in sorted(drifts, reverse=True):  # as in a batch: the conditional one last
        sides[trajectory, name].append(drifts[trajectory, branch, name])
    guided = [denoiser.guided(torch.cat(each)) for each in sides.values()]
    total = sum(float(drift.double().square().sum()) for drift in guided)
    trajectories = len({(call.trajectory, call.branch) for call in calls})
    return (total / sum(drift.numel() for drift in guided)) ** 0.5 * trajectories / len(calls)


def _fit_offsets(denoiser: Denoiser, layers: Layers, calls: Sequence[CalibrationInput]) -> Offsets | None:
    """The mean error by timestep and channel, for a denoiser with one output and one timestep a call."""
    by_timestep = defaultdict(list)
    for _, inputs, errors in _errors(denoiser, layers, calls):
        timestep, (error, *others) = inputs.get(TIMESTEP), errors.values()
        if others or error.ndim < 2 or timestep is None or timestep.ndim > 1 or len(timestep.unique()) > 1:
            return None
        axis = 1 if error.ndim > 3 else error.ndim - 1  # tokens have their channels last
        by_timestep[float(timestep[0])].append(error.movedim(axis, 0).flatten(1).mean(1))
    timesteps = sorted(by_timestep)
    table = torch.stack([torch.stack(by_timestep[timestep]).mean(0) for timestep in timesteps])
    return Offsets(torch.tensor(timesteps).numpy(), table.numpy(), axis, error.ndim)


def _with_offsets(drifts: Drifts, offsets: Offsets, calls: Sequence[CalibrationInput]) -> Drifts:
    drifts = dict(drifts)
    for call in calls:
        inputs, outputs = call.load()
        key = (call.trajectory, call.branch, *outputs)
        drifts[key] = drifts[key] - torch.from_numpy(offsets.at(float(inputs[TIMESTEP][0])))  # type: ignore[index]
    return drifts
