"""Checking that a pipeline which is passed as `model=` has the denoisers that the engines were built from."""

from typing import Any

import torch

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._core.pipelines.components import DENOISERS, PipelineComponent
from trtcmp._core.pipelines.modifications import refuse_modifications
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._runtime.engine_weights import stored_weights
from trtcmp._util.errors import InputError

_TOLERANCE = 2**-7  # of a weight's norm. Rounding it to BF16 moves it by less than 2**-8.
_TINY = 2**-24  # the step between the smallest numbers in FP16


def check_passed_model(pipeline: Pipeline, bundle: Bundle) -> None:
    """Refuse a pipeline that would make other outputs in PyTorch than it will on the bundle's engines."""
    for name in bundle.manifest.recorded:
        refuse_modifications(pipeline, PipelineComponent(name))
    _check_weights(pipeline, bundle)


@torch.no_grad()
def _check_weights(pipeline: Pipeline, bundle: Bundle) -> None:
    """Refuse a denoiser whose weights, with any active LoRAs, differ from those in the reference's graph.

    A slim pack has no graph to compare with.
    """
    manifest = bundle.manifest
    for name, component in manifest.variants[REFERENCE].components.items():
        module = getattr(pipeline, name, None) if name in DENOISERS else None
        if module is None or component.data not in manifest.files:
            continue
        stored = stored_weights(bundle, component)
        for path, layer in module.named_modules():
            if (key := f"{path}.weight") in stored and (weight := _weight_of(layer)) is not None:
                built = stored[key].to(weight.device).float()
                limit = _TOLERANCE * built.norm() + _TINY * built.numel() ** 0.5
                if weight.shape != built.shape or (weight - built).norm() > limit:
                    raise InputError(
                        f"The {name} of the model that was passed differs from the one in the engines of "
                        f"{bundle.root}, starting with {key}. Pass the model that was built, with the same "
                        "LoRAs, or give this one to trtcmp.build."
                    )


def _weight_of(layer: Any) -> torch.Tensor | None:
    """Return the weight that a layer computes with, or None if it is dropped, or ModelOpt has rescaled it."""
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, torch.Tensor) or weight.is_meta or hasattr(layer, "weight_quantizer"):
        return None
    weight = weight.float()
    if hasattr(layer, "lora_A") and not (layer.merged or layer.disable_adapters):  # one of PEFT's layers
        for adapter in set(layer.active_adapters) & set(layer.lora_A):
            weight = weight + layer.get_delta_weight(adapter).float()
    return weight
