"""Applies --swap-lora to a build."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trtcmp._build.request import VariantConfig
from trtcmp._build.stages import CalibrationConfig
from trtcmp._bundle.manifest import Component, Manifest
from trtcmp._config.precisions import PRECISIONS
from trtcmp._util.console import say
from trtcmp._util.errors import InputError

_IN_THE_BIAS = ("centring", "bias")
_NEVER_ADAPTED = ("controlnet", "vae_decoder")


def swappable(config: CalibrationConfig, component: str) -> bool:
    """Return whether a component's graph takes its weights as inputs, so that a LoRA can change them."""
    return config.layout.swap_lora and component not in _NEVER_ADAPTED


def refuse_fixed_weights(
    config: CalibrationConfig, requested: Mapping[str, VariantConfig], previous: Manifest | None
) -> None:
    """Refuse --swap-lora if any variant, new or kept, has weights that cannot be quantized anew."""
    if not config.layout.swap_lora:
        return
    if config.prequantized:
        raise InputError(
            "--swap-lora needs room in the scales, which ModelOpt has set. Build the original model."
        )
    kept = previous.variants if previous else {}
    precisions = [
        *(variant.precision for name, variant in kept.items() if name not in requested),
        *(variant.precision for variant in requested.values()),
        *(precision for name, precision in config.layout.precisions.items() if swappable(config, name)),
    ]
    for name in precisions:
        if name in PRECISIONS and PRECISIONS[name].block:
            raise InputError(f"--swap-lora cannot change weights in {name}. Give that a bundle of its own.")


def adjust_recipe(config: CalibrationConfig, name: str, variant: VariantConfig) -> VariantConfig:
    """Leave the corrections that change a bias out of a variant whose weights can be swapped.

    A bias is a constant of the plan. What they add to it suits one set of weights, and is wrong for another.
    """
    left_out = [correction for correction in variant.recipe.corrections if correction in _IN_THE_BIAS]
    if not (config.layout.swap_lora and left_out):
        return variant
    say(f"Leaving {' and '.join(map(repr, left_out))} out of {name}'s corrections, since its weights change")
    corrections = tuple(correction for correction in variant.recipe.corrections if correction not in left_out)
    return replace(variant, recipe=variant.recipe.with_(corrections=corrections))


def with_weight_inputs(component: Component, onnx: Path) -> Component:
    """Add the weights that the graph takes as inputs to the component's signature."""
    from trtcmp._core.graph.files import load_graph
    from trtcmp._core.graph.weight_inputs import weight_inputs

    return component.with_(signature=component.signature.with_(weights=weight_inputs(load_graph(onnx).graph)))
