"""Works out what quantizing each layer saves: profiled time, estimated time, or else multiply-adds."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._core.compiler.estimate import BEST, WORST, Card, NoEstimate, card_for, saved_ms
from trtcmp._core.compiler.kernels import LayerId
from trtcmp._leaves.inspection.profiling import profile_component
from trtcmp._leaves.ranking.groups import Work
from trtcmp._runtime.backends import TENSORRT, files_to_run
from trtcmp._runtime.config import RunConfig
from trtcmp._util import hardware
from trtcmp._util.console import say
from trtcmp._util.files import digest
from trtcmp._util.store import Stage, Store

_TIMES: Stage[str, dict[str, float | None]] = Stage("layer-times", dict[str, float | None])

# A profile that finds less of the work than this has kernels that do not name their layers.
_LEAST_PROFILED_SHARE = 0.8
# A layer that is no faster in 8 bits is credited with this share of what its multiply-adds promise.
_LEAST_SAVING = 0.02


class Savings(NamedTuple):
    """What each quantized layer saves. It is 0 for one that is estimated to be slower in 8 bits."""

    by_layer: Mapping[LayerId, float]
    work: Work  # the unit


def layer_savings(run_config: RunConfig, shares: Mapping[LayerId, float], card: Card | None) -> Savings:
    """Return the best measure of savings that can be had. `shares` are the layers' multiply-adds."""
    if run_config.on_gpu and run_config.variant.ranks == 1:  # a split plan cannot be timed in one process
        if profiled := timed_savings(shares, _profiled_savings(run_config)):
            return Savings(profiled, "profiled time")
        say("Weighing layers by their multiply-adds: TensorRT's profile shows no saving by layer")
        return Savings(shares, "multiply-adds")
    try:
        card = card or card_for(run_config.bundle)
        estimated = _estimated_savings(run_config, shares, card)
    except NoEstimate as reason:
        say(f"Weighing layers by their multiply-adds: {reason}")
        return Savings(shares, "multiply-adds")
    say(f"Weighing layers by their estimated time on one {card.name}")
    return Savings(estimated, "estimated time")


def timed_savings(
    shares: Mapping[LayerId, float], times_ms: Mapping[LayerId, float]
) -> dict[LayerId, float] | None:
    """Return each layer's saved time, or None if too few layers have one in `times_ms`.

    A layer without a time gets the one that its multiply-adds suggest.
    """
    timed = [layer for layer in shares if layer in times_ms]
    covered = sum(shares[layer] for layer in timed)
    gained_ms = sum(max(times_ms[layer], 0) for layer in timed)
    if covered < _LEAST_PROFILED_SHARE * sum(shares.values()) or not gained_ms:
        return None
    promised = {layer: share * gained_ms / covered for layer, share in shares.items()}
    return {layer: max(times_ms.get(layer, ms), _LEAST_SAVING * ms) for layer, ms in promised.items()}


def _estimated_savings(
    run_config: RunConfig, shares: Mapping[LayerId, float], card: Card
) -> dict[LayerId, float]:
    """Estimate the time that each layer saves on this card, or raise NoEstimate."""
    best, worst = (
        saved_ms(run_config.bundle, run_config.name, card, run_config.sampling, case)
        for case in (BEST, WORST)
    )
    middle = {layer: (best[layer] + worst[layer]) / 2 for layer in best}
    for component in dict.fromkeys(component for component, _ in shares):
        if sum(ms for (owner, _), ms in middle.items() if owner == component) <= 0:
            raise NoEstimate(
                f"{component} as a whole is estimated to be no faster in 8 bits on one {card.name}"
            )
    if (savings := timed_savings(shares, middle)) is None:
        raise NoEstimate("too few of the kernels name their layers")
    return savings | {layer: 0 for layer in middle if max(best[layer], worst[layer]) < 0}


def _profiled_savings(run_config: RunConfig) -> dict[LayerId, float]:
    """Return each layer's time for one batch in the reference's plan, less its time in the variant's."""
    saved = {}
    for name, component in run_config.variant.components.items():
        if component.precision:
            before, after = (_profiled_ms(run_config, plan, name) for plan in (REFERENCE, run_config.name))
            calls = run_config.bundle.manifest.recorded[name].calls_per_sample
            for layer, reference_ms in before.items():
                if reference_ms and (quantized_ms := after.get(layer)):
                    saved[name, layer] = (reference_ms - quantized_ms) * calls
    return saved


def _profiled_ms(run_config: RunConfig, variant: str, component: str) -> dict[str, float | None]:
    """Return each layer's time in one call of a plan, from TensorRT's profiler."""
    bundle, gpu = run_config.bundle, hardware.find_gpu()

    def profile(folder: Path) -> dict[str, float | None]:
        return {name: ran.time_ms for name, ran in profile_component(bundle, variant, component)[1].items()}

    key = digest(gpu and (gpu.name, gpu.driver), files_to_run(bundle, variant, TENSORRT), variant, component)
    return Store().run(_TIMES, key, profile).result
