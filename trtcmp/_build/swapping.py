"""What --swap-lora changes in a build."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trtcmp._build.request import VariantConfig
from trtcmp._build.stages import CalibrationConfig
from trtcmp._bundle.manifest import Component, Manifest
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.weight_inputs import weight_inputs
from trtcmp._util.console import say
from trtcmp._util.errors import InputError

_NEVER_ADAPTED = ("controlnet", "vae_decoder")
_OF_ONE_ROUNDING = "bias"  # a constant of the plan, which would be wrong once the weight is rounded anew


def swappable(job: CalibrationConfig, part: str) -> bool:
    return job.layout.swap_lora and part not in _NEVER_ADAPTED


def refuse_fixed_weights(
    job: CalibrationConfig, wanted: Mapping[str, VariantConfig], previous: Manifest | None
) -> None:
    if not job.layout.swap_lora:
        return
    if job.prequantized:
        raise InputError(
            "--swap-lora needs room in the scales, which ModelOpt has set. Build the original model."
        )
    precisions = {name: each.precision for name, each in (previous.variants if previous else {}).items()}
    precisions |= {name: each.precision for name, each in wanted.items()}
    own = (each for part, each in job.layout.precisions.items() if swappable(job, part))
    for name in (*precisions.values(), *own):
        if name in PRECISIONS and PRECISIONS[name].block:
            raise InputError(f"--swap-lora cannot change weights in {name}. Give that a bundle of its own.")


def adjust_recipe(job: CalibrationConfig, name: str, wanted: VariantConfig) -> VariantConfig:
    corrections = wanted.recipe.corrections
    if not job.layout.swap_lora or _OF_ONE_ROUNDING not in corrections:
        return wanted
    say(f"Leaving the correction {_OF_ONE_ROUNDING!r} out of {name}, since it holds for one set of weights")
    kept = tuple(each for each in corrections if each != _OF_ONE_ROUNDING)
    return replace(wanted, recipe=wanted.recipe.with_(corrections=kept))


def with_weight_inputs(component: Component, onnx: Path) -> Component:
    return component.with_(signature=component.signature.with_(weights=weight_inputs(load_graph(onnx).graph)))
