"""Where an adapter's changes are written: an engine's buffers, or a module that runs in PyTorch."""

from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load_file

from trtcmp._bundle.manifest import REFERENCE, Component
from trtcmp._bundle.store import Bundle
from trtcmp._core.errors import InputError
from trtcmp._engines.engine import Engine
from trtcmp._engines.weights import stored_weights
from trtcmp._formats.precisions import PRECISIONS
from trtcmp._graph.weight_inputs import FACTORS, PACKED, ROW_SUMS

# By module, since the variants of a comparison share one pipeline.
_originals: "WeakKeyDictionary[torch.nn.Module, dict[str, torch.Tensor]]" = WeakKeyDictionary()


class Weights(Protocol):
    """One component's, by the names of its state dict."""

    def reads(self, name: str) -> bool:
        """Whether any output depends on it."""

    def can_change(self, name: str) -> bool: ...

    def base(self, name: str) -> torch.Tensor:
        """With no adapter, in FP32, and where the merging is best done."""

    def write(self, name: str, value: torch.Tensor) -> None:
        """In place, so that a captured graph reads it."""

    def restore(self, name: str) -> None:
        """To the very bytes that it had."""


class ModuleWeights:
    def __init__(self, module: torch.nn.Module) -> None:
        self._state, self._kept = module.state_dict(keep_vars=True), _originals.setdefault(module, {})

    def reads(self, name: str) -> bool:
        return True

    can_change = reads

    def base(self, name: str) -> torch.Tensor:
        own = self._state[name].detach()
        return self._kept.get(name, own).to(own.device, torch.float32)

    def write(self, name: str, value: torch.Tensor) -> None:
        own = self._state[name].data
        if name not in self._kept:
            self._kept[name] = own.to("cpu", copy=True)
        own.copy_(_narrowed(name, value, own.dtype))

    def restore(self, name: str) -> None:
        if name in self._kept:
            self._state[name].data.copy_(self._kept[name])
            del self._kept[name]


class EngineWeights:
    """The base weights stay on disk, in the reference's graph.

    Every file is opened now, so that a later build which replaces it changes nothing in this process.
    """

    def __init__(self, bundle: Bundle, part: str, component: Component, engine: Engine) -> None:
        self._component, self._engine = component, engine
        reference = bundle.manifest.variants[REFERENCE].components[part]
        self._own = stored_weights(bundle, component)
        self._reference = self._own if component == reference else stored_weights(bundle, reference)
        self._scales = load_file(bundle.file(component.scales)) if component.scales else {}

    def reads(self, name: str) -> bool:
        return name in self._reference

    def can_change(self, name: str) -> bool:
        return name in self._engine.weights or _packed(name) in self._engine.weights

    def base(self, name: str) -> torch.Tensor:
        return self._reference[name].to(self._engine.device).float()

    def write(self, name: str, value: torch.Tensor) -> None:
        value = _narrowed(name, value, self._reference.dtype(name))
        layer = name.removesuffix(".weight")
        changed = {name: value} if name in self._engine.weights else self._quantized(layer, value.float())
        for key, tensor in changed.items():
            self._engine.weights[key].copy_(tensor)

    def restore(self, name: str) -> None:
        layer = name.removesuffix(".weight")
        for key in {
            name,
            _packed(name),
            f"{layer}.{FACTORS}",
            f"{layer}.{ROW_SUMS}",
        } & self._engine.weights.keys():
            self._engine.weights[key].copy_(self._own[key])

    def _quantized(self, layer: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Q/DQ's scale is a constant of the plan. Factors by channel follow the product, and may change."""
        number, constant = PRECISIONS[self._component.quantized[layer]], self._own[f"{layer}.weight_scale"]
        if (smoothing := self._scales.get(f"{layer}.smoothing")) is not None:
            weight = weight / smoothing.to(weight.device)
        scale, rows, changed = constant.to(weight.device).float(), weight.flatten(1), {}
        steps, peaks = rows / scale, rows.abs().amax(1, keepdim=True) / scale / number.largest
        if (key := f"{layer}.{FACTORS}") in self._engine.weights:
            # Rounded upwards, whatever the graph's type.
            factors = torch.where(peaks > 0, peaks * (1 + torch.finfo(constant.dtype).eps), 1)
            factors = _narrowed(layer, factors.clamp(min=torch.finfo(constant.dtype).tiny), constant.dtype)
            steps, scale = steps / factors, scale * factors.float()
            changed[key] = factors.reshape(self._engine.weights[key].shape)
        elif (peak := float(peaks.max())) > 1:
            raise InputError(
                f"{layer} grows to {peak:.3g} times what its {number.name.upper()} scale can hold. Lower the "
                "adapter's scale, or fuse it with `trtcmp build --lora`."
            )
        codes = (steps.round() if number.integer else steps).to(getattr(torch, number.dtype))
        if (key := f"{layer}.{ROW_SUMS}") in self._engine.weights:
            changed[key] = _narrowed(layer, (codes.float() * scale).sum(1), constant.dtype)
        return changed | {f"{layer}.{PACKED}": codes.view(weight.shape)}


def _packed(name: str) -> str:
    return f"{name.removesuffix('.weight')}.{PACKED}"


def _narrowed(name: str, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not (value := value.to(dtype)).isfinite().all():
        raise InputError(f"{name} becomes NaN or infinite. Check the adapter and its scale.")
    return value
