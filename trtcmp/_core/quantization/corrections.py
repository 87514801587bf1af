"""Corrections that cost nothing at run time: "ranges", "rounding", "bias" and "output".

Each is fitted on most of the calibration's trajectories, and kept only if it clearly lowers the denoiser's
error on the others, which are held out. That test is called a trial.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from trtcmp._bundle.calls import Tensors
from trtcmp._bundle.manifest import Trial
from trtcmp._core.device import cuda
from trtcmp._core.graph.epilogue import Offsets
from trtcmp._core.graph.layers import Shapes
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._core.quantization.modules import LayerModule, layer_module
from trtcmp._core.quantization.moments import Moments, gather_moments
from trtcmp._core.quantization.quantizers import Scales
from trtcmp._core.quantization.rounding import round_weight
from trtcmp._core.quantization.simulation import AttentionScales, QuantizedLayer, simulated
from trtcmp._core.quantization.statistics import CalibrationInput, is_held_out, spread
from trtcmp._core.quantization.workload import HELD_OUT_CALLS, MOMENT_CALLS, SPEEDUP_CALLS, KeptCalls
from trtcmp._util.console import progress

Layers = dict[str, QuantizedLayer]
_Calls = Sequence[CalibrationInput]
# A drift is the sum of the errors along a trajectory. The key is the trajectory, guidance branch and output.
_Drifts = dict[tuple[int, int, str], torch.Tensor]

# Two standard deviations of a trial on one trajectory, from rounding alone (benchmarks/trial_noise.py).
_NOISE_DB = 0.6
_OFFSET_NOISE_DB = 0.01  # offsets come after the last layer, so they change no rounding


@dataclass(frozen=True)
class Denoiser:
    """A component's source module, and the means to run it again on the calls that calibration kept."""

    root: torch.nn.Module
    run: Callable[[Tensors], Tensors]
    calls: Sequence[CalibrationInput]
    guided: Callable[[torch.Tensor], torch.Tensor] = lambda output: output  # applies guidance to a batch
    shapes: Shapes = field(default_factory=dict)  # at the bundle's size, whatever the size of those calls
    moments: dict[str, Moments] = field(default_factory=dict)  # by layer, as far as they have been gathered

    def module(self, name: str) -> LayerModule:
        return layer_module(self.root, name)

    @property
    def fitting_calls(self) -> list[CalibrationInput]:
        return [call for call in self.calls if not is_held_out(call.trajectory)]

    @property
    def held_out_calls(self) -> list[CalibrationInput]:
        return [call for call in self.calls if is_held_out(call.trajectory)]

    @property
    def kept(self) -> KeptCalls:
        return KeptCalls(len(self.fitting_calls), len(self.held_out_calls))

    @property
    def speedup_calls(self) -> list[CalibrationInput]:
        """The held-out calls that a speed-up is tried on. They are few, since simulated attention is slow."""
        return spread(self.held_out_calls, SPEEDUP_CALLS)

    def replay(self, calls: _Calls) -> None:
        """Run these calls for the sake of the hooks that watch the module."""
        for call in calls:
            self.run(call.load()[0])


@dataclass(frozen=True)
class Candidates:
    """One layer's scales by the recipe, and those that the "ranges" correction would put in their place."""

    base: Scales
    tighter: Scales | None = None  # from the fitting trajectories alone, so that a trial shows any clipping

    def map(self, change: Callable[[Scales], Scales]) -> "Candidates":
        """Make the same change to both."""
        return Candidates(change(self.base), self.tighter and change(self.tighter))


@dataclass(frozen=True)
class Corrected:
    """The layers and output offsets with the corrections that were kept, and the result of every trial."""

    layers: Layers
    offsets: Offsets | None = None
    trials: dict[str, Trial] = field(default_factory=dict)


def uncorrected(candidates: Mapping[str, Candidates]) -> Layers:
    return {name: QuantizedLayer(layer.base) for name, layer in candidates.items()}


def trial(
    before: float, after: float, calls: _Calls, allowed_loss_db: float = 0.0, noise_db: float = _NOISE_DB
) -> Trial:
    """Judge a change by its errors on these calls. It must clear its bar by more than the trial's noise.

    The noise arises because any change to a quantized model makes all later layers round differently, as
    another CPU or GPU does too.
    """
    margin_db = noise_db / len({call.trajectory for call in calls}) ** 0.5
    kept = after < before * 10 ** ((allowed_loss_db - margin_db) / 20)
    return Trial(kept=kept, error_before=before, error_after=after)


def correct(
    denoiser: Denoiser, candidates: Mapping[str, Candidates], corrections: Sequence[str], scratch: Path
) -> Corrected:
    """Try these corrections, each on top of those kept before it. Rounded weights are stored in `scratch`."""
    layers = uncorrected(candidates)
    fitting, held_out = denoiser.fitting_calls, denoiser.held_out_calls[:HELD_OUT_CALLS]
    to_try = {"ranges", "rounding", "bias", "output"} & set(corrections)
    if not any(layer.tighter for layer in candidates.values()):
        to_try.discard("ranges")
    if not (to_try and fitting and held_out):
        return Corrected(layers)
    trials: dict[str, Trial] = {}
    drifts = _drifts(denoiser, layers, held_out)  # always those of `layers`

    def judged(other: _Drifts, noise_db: float = _NOISE_DB) -> Trial:
        before, after = (_drift_rms(denoiser, side, held_out) for side in (drifts, other))
        return trial(before, after, held_out, noise_db=noise_db)

    def adopt_if_better(names: Sequence[str], other: Layers) -> bool:
        nonlocal layers, drifts
        result = judged(other_drifts := _drifts(denoiser, other, held_out))
        trials.update(dict.fromkeys(names, result))
        if result.kept:
            layers, drifts = other, other_drifts
        return result.kept

    if "ranges" in to_try:
        adopt_if_better(
            ["ranges"], {name: QuantizedLayer(c.tighter or c.base) for name, c in candidates.items()}
        )
    if by_layer := [name for name in ("rounding", "bias") if name in to_try]:
        layers_with = _fit_rounding_and_bias(
            denoiser, layers, by_layer, spread(fitting, MOMENT_CALLS), scratch
        )
        # Rounding leaves the mean error to the bias, so each is tried alone only if they lose together.
        alone = [[name] for name in by_layer] if len(by_layer) > 1 else []
        for chosen in (by_layer, *alone):
            if adopt_if_better(chosen, layers_with(chosen)):
                break
    if "output" in to_try:
        offsets = _fit_offsets(denoiser, layers, spread(fitting, denoiser.kept.for_offsets))
        trials["output"] = judged(_after_offsets(drifts, offsets, held_out), _OFFSET_NOISE_DB)
        if trials["output"].kept:
            return Corrected(layers, offsets, trials)
    return Corrected(layers, None, trials)


def held_out_error(
    denoiser: Denoiser,
    layers: Layers,
    attentions: AttentionScales | None = None,
    offsets: Offsets | None = None,
) -> float:
    """Measure the quantized denoiser's error on its `speedup_calls`, of which there must be some."""
    calls = denoiser.speedup_calls
    drifts = _drifts(denoiser, layers, calls, attentions)
    return _drift_rms(denoiser, _after_offsets(drifts, offsets, calls), calls)


def _fit_rounding_and_bias(
    denoiser: Denoiser, layers: Layers, corrections: Sequence[str], calls: _Calls, scratch: Path
) -> Callable[[Sequence[str]], Layers]:
    """Fit "rounding" and "bias", and return a function that gives the layers with any subset of the two."""
    to_nearest: Layers = {}  # both have the bias correction that suits their rounding
    with_gptq: Layers = {}
    replay, stream = partial(denoiser.replay, calls), cache(cuda.new_stream)
    all_moments = gather_moments(denoiser.root, list(layers), replay, denoiser.moments)
    with progress("Rounding the weights", len(layers), only_if_slow=True) as advance:
        for position, (name, moments) in enumerate(all_moments):
            module, scales = denoiser.module(name), layers[name].scales
            weight, packed_file = layers[name].unrounded(module), None
            if "rounding" in corrections and moments.seen and getattr(module, "groups", 1) == 1:
                packed_file = scratch / f"{position}.safetensors"
                save_file(
                    round_weight(weight, scales, moments.channels(scales), moments.taps, stream), packed_file
                )
            for version, path in ((to_nearest, None), (with_gptq, packed_file)):
                version[name] = QuantizedLayer(scales, path)
                if moments.seen:
                    lost = weight - version[name].weight(module).cpu()
                    version[name] = QuantizedLayer(scales, path, moments.mean_output(lost, scales))
            advance(1)

    def layers_with(chosen: Sequence[str]) -> Layers:
        version = with_gptq if "rounding" in chosen else to_nearest
        return {n: version[n] if "bias" in chosen else replace(version[n], bias_change=None) for n in layers}

    return layers_with


def _errors(
    denoiser: Denoiser, layers: Layers, calls: _Calls, attentions: AttentionScales | None = None
) -> Iterator[tuple[CalibrationInput, Tensors, Tensors]]:
    """Yield each call, its inputs, and its stored outputs minus those of the quantized module."""
    with simulated(denoiser.root, layers, attentions):
        for call in calls:
            inputs, expected = call.load()
            actual = denoiser.run(inputs)
            yield call, inputs, {name: t.float() - actual[name].float().cpu() for name, t in expected.items()}


def _drifts(
    denoiser: Denoiser, layers: Layers, calls: _Calls, attentions: AttentionScales | None = None
) -> _Drifts:
    """Sum the errors along each trajectory, as a scheduler does: noise cancels, and what repeats grows."""
    drifts: _Drifts = {}
    for call, _, errors in _errors(denoiser, layers, calls, attentions):
        for name, error in errors.items():
            key = call.trajectory, call.branch, name
            drifts[key] = drifts.get(key, 0) + error
    return drifts


def _drift_rms(denoiser: Denoiser, drifts: _Drifts, calls: _Calls) -> float:
    """Return the drifts' RMS per call after guidance, which amplifies what its two branches do not share."""
    branches = defaultdict(list)
    for trajectory, branch, name in sorted(drifts, reverse=True):  # the conditional one last, as in a batch
        branches[trajectory, name].append(drifts[trajectory, branch, name])
    guided = [denoiser.guided(torch.cat(tensors)) for tensors in branches.values()]
    total = sum(float(drift.double().square().sum()) for drift in guided)
    sums = len({(call.trajectory, call.branch) for call in calls})
    return (total / sum(drift.numel() for drift in guided)) ** 0.5 * sums / len(calls)


def _fit_offsets(denoiser: Denoiser, layers: Layers, calls: _Calls) -> Offsets | None:
    """Average the error by timestep and channel. Return None unless calls have one output and timestep."""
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


def _after_offsets(drifts: _Drifts, offsets: Offsets | None, calls: _Calls) -> _Drifts:
    """Return the drifts that remain if each call's output gets its offset."""
    if offsets is None:
        return drifts
    remaining = dict(drifts)
    for call in calls:
        inputs, (output_name,) = call.load()
        key = call.trajectory, call.branch, output_name
        remaining[key] = remaining[key] - torch.from_numpy(offsets.at(float(inputs[TIMESTEP][0])))
    return remaining
