"""Merging LoRAs into the weights of a variant that is open, and taking them out again."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load_file

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Component
from trtcmp._bundle.model_ref import Lora
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.graph.weight_inputs import FACTORS, PACKED, ROW_SUMS
from trtcmp._core.loaders.lora import Change, match_lora
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Engine, Engines
from trtcmp._runtime.engine_weights import stored_weights
from trtcmp._util.errors import InputError, some

# The weights as they were before any adapter. They are kept by module, since the variants of a comparison
# share one pipeline.
_originals: "WeakKeyDictionary[torch.nn.Module, dict[str, torch.Tensor]]" = WeakKeyDictionary()

Weighted = tuple[Change, float]  # one layer of an adapter, and its strength
_WeightName = tuple[str, str]  # a component, and a name in its state dict


class Weights(Protocol):
    """One component's weights, by their names in its state dict."""

    def reads(self, name: str) -> bool:
        """Tell whether any output depends on this weight."""

    def can_change(self, name: str) -> bool: ...

    def base(self, name: str) -> torch.Tensor:
        """Return the weight with no adapter, in FP32, on the device where the merging is best done."""

    def write(self, name: str, value: torch.Tensor) -> None:
        """Change the weight in place, so that a captured CUDA graph reads the new value."""

    def restore(self, name: str) -> None:
        """Put back the very bytes that the weight had."""


class ModuleWeights:
    """The `Weights` of a component that runs in PyTorch."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._state, self._originals = module.state_dict(keep_vars=True), _originals.setdefault(module, {})

    def reads(self, name: str) -> bool:
        return True

    can_change = reads

    def base(self, name: str) -> torch.Tensor:
        weight = self._state[name].detach()
        return self._originals.get(name, weight).to(weight.device, torch.float32)

    def write(self, name: str, value: torch.Tensor) -> None:
        weight = self._state[name].data
        if name not in self._originals:
            self._originals[name] = weight.to("cpu", copy=True)
        weight.copy_(_narrowed(name, value, weight.dtype))

    def restore(self, name: str) -> None:
        if name in self._originals:
            self._state[name].data.copy_(self._originals[name])
            del self._originals[name]


class EngineWeights:
    """The `Weights` of an engine. The base weights stay on disk, in the reference's graph.

    Every file is opened now, so that a later build which replaces it changes nothing in this process.
    """

    def __init__(self, bundle: Bundle, name: str, component: Component, engine: Engine) -> None:
        self.component, self._engine = component, engine
        reference = bundle.manifest.variants[REFERENCE].components[name]
        self._stored = stored_weights(bundle, whole := component.with_all_weights)
        self._reference = self._stored if whole.onnx == reference.onnx else stored_weights(bundle, reference)
        self.scales = load_file(bundle.file(component.scales)) if component.scales else {}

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
        derived = {f"{layer}.{suffix}" for suffix in (PACKED, FACTORS, ROW_SUMS)}
        for key in {name, *derived} & self._engine.weights.keys():
            self._engine.weights[key].copy_(self._stored[key])

    def _quantized(self, layer: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Quantize a weight, and return it with the buffers that are derived from it.

        Q/DQ's scale is a constant of the plan. Where the layer has per-channel factors, which are applied
        after the product, those take up any growth. Otherwise a weight that outgrows the scale is refused.
        """
        precision = PRECISIONS[self.component.quantized[layer]]
        constant = self._stored[f"{layer}.weight_scale"]
        if (smoothing := self.scales.get(f"{layer}.smoothing")) is not None:
            weight = weight / smoothing.to(weight.device)
        scale, rows, changed = constant.to(weight.device).float(), weight.flatten(1), {}
        scaled, peaks = rows / scale, rows.abs().amax(1, keepdim=True) / scale / precision.largest
        if (key := f"{layer}.{FACTORS}") in self._engine.weights:
            # Rounded upwards, whatever the graph's type.
            factors = torch.where(peaks > 0, peaks * (1 + torch.finfo(constant.dtype).eps), 1)
            factors = _narrowed(layer, factors.clamp(min=torch.finfo(constant.dtype).tiny), constant.dtype)
            scaled, scale = scaled / factors, scale * factors.float()
            changed[key] = factors.reshape(self._engine.weights[key].shape)
        elif (peak := float(peaks.max())) > 1:
            raise InputError(
                f"{layer} grows to {peak:.3g} times what its {precision.name.upper()} scale can hold. "
                "Lower the adapter's scale, or fuse it with `trtcmp build --lora`.",
                option="lora",
                reason=f"It is too strong for the engines' {precision.name.upper()} scales. Lower its scale.",
            )
        codes = (scaled.round() if precision.integer else scaled).to(getattr(torch, precision.dtype))
        if (key := f"{layer}.{ROW_SUMS}") in self._engine.weights:
            changed[key] = _narrowed(layer, (codes.float() * scale).sum(1), constant.dtype)
        return changed | {f"{layer}.{PACKED}": codes.view(weight.shape)}


def _packed(name: str) -> str:
    return f"{name.removesuffix('.weight')}.{PACKED}"


def _narrowed(name: str, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a value to a narrower dtype, and refuse it if it is not finite there."""
    if not (value := value.to(dtype)).isfinite().all():
        raise InputError(
            f"{name} becomes NaN or infinite. Check the adapter and its scale.",
            option="lora",
            reason="It makes a weight NaN or infinite.",
        )
    return value


class Adapters:
    """The LoRAs that are merged into one open variant, in its engines and in its PyTorch modules."""

    def __init__(self, run_config: RunConfig, pipeline: Pipeline) -> None:
        self._bundle, self._pipeline = run_config.bundle, pipeline
        self._compiled = {} if run_config.eager else run_config.variant.components
        self._weights: dict[str, Weights] = {}
        self._merged: Sequence[Weighted] = ()
        self.key: Hashable = None  # equal whenever the same files are merged at the same strengths
        self._written: set[_WeightName] = set()  # the weights that may differ from the base
        self._torn = False  # whether they hold part of one set of adapters and part of another
        self.on_change: Callable[[str], None] = lambda component: None  # before its weights are written

    def read(self, loras: Iterable[Lora]) -> list[Weighted]:
        """Read the layers of these LoRAs into memory, and refuse one that does not match the model."""
        layers = []
        for lora in loras:
            adapter = match_lora(lora, modules_of(self._pipeline), type(self._pipeline))
            for change in adapter.changes:  # the file is mapped, and may be replaced
                change.layer.tensors = {role: t.clone() for role, t in change.layer.tensors.items()}
            layers += [(change, lora.scale) for change in adapter.changes]
        return layers

    def check(self, layers: Sequence[Weighted]) -> None:
        """Refuse layers that could not be merged at any strength. This changes no weight."""
        self._changing(layers)
        for change, _ in layers:
            for tensor in change.layer.tensors.values():
                _narrowed(change.layer.name, tensor, torch.float32)

    def attach(self, engines: Engines) -> None:
        """Merge the adapters into engines that have just been opened. Until then only modules have them."""
        for component, engine in engines.items():
            self._weights[component] = EngineWeights(
                self._bundle, component, self._compiled[component], engine
            )
        self._write(self._merged)

    def merge(self, layers: Sequence[Weighted]) -> None:
        """Replace the merged layers with these. If they are refused, the earlier ones stay."""
        try:
            self._write(layers)
        except BaseException:
            with suppress(Exception):  # the next call tries again, and does not run unless it succeeds
                self.repair()
            raise
        self._merged = layers
        sources = Counter((c.lora.sha256, c.lora.config_sha256, c.component, scale) for c, scale in layers)
        self.key = frozenset(sources.items())

    def changes(self, component: str) -> bool:
        """Tell whether the merged adapters change any of this component's weights."""
        return any(name == component for name, _ in self._written)

    def engine_weights(self, component: str) -> EngineWeights:
        weights = self._weights[component]
        assert isinstance(weights, EngineWeights)
        return weights

    def adapted_weights(self, component: str) -> Callable[[str], torch.Tensor]:
        """Return a function that computes a component's weight with the merged adapters, before rounding."""
        changing, difference = self._changing(self._merged), _differences(self._merged, self._weights)
        base = self._weights[component].base
        return lambda name: sum(
            (difference(i)[name] for i in changing.get((component, name), ())), base(name)
        )

    def repair(self) -> None:
        """Put back the adapters that were merged last, if a swap has stopped halfway."""
        if self._torn:
            self._write(self._merged)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Take the adapters out for one block."""
        merged = self._merged
        self.merge(())
        try:
            yield
        finally:
            self.merge(merged)

    def close(self) -> None:
        """Leave the pipeline as it was. The engines are closed already."""
        self._written = {
            (component, name) for component, name in self._written if component not in self._compiled
        }
        self.merge(())

    @torch.no_grad()
    def _write(self, layers: Sequence[Weighted]) -> None:
        self._forget_replaced_modules()
        changing = self._changing(layers)
        self._torn = True
        for component in {component for component, _ in (*self._written, *changing)}:
            self.on_change(component)
        for component, name in self._written - changing.keys():
            self._weights[component].restore(name)
        self._written = set(changing)
        difference = _differences(layers, self._weights)
        for (component, name), indices in changing.items():
            weights = self._weights[component]
            weights.write(name, sum((difference(index)[name] for index in indices), weights.base(name)))
        self._torn = False

    def _forget_replaced_modules(self) -> None:
        """Take the adapters out of any module that has been replaced, so that they go into the new one."""
        for component, weights in list(self._weights.items()):
            if isinstance(weights, ModuleWeights) and weights.module is not getattr(
                self._pipeline, component
            ):
                for key in [key for key in self._written if key[0] == component]:
                    weights.restore(key[1])
                    self._written.remove(key)
                del self._weights[component]

    def _changing(self, layers: Sequence[Weighted]) -> dict[_WeightName, list[int]]:
        """Map each weight to the indices of the layers that change it. Refuse one that cannot be swapped."""
        changing, fixed = defaultdict(list), []
        for index, (change, strength) in enumerate(layers):
            if (component := change.component) not in self._weights and component not in self._compiled:
                self._weights[component] = ModuleWeights(getattr(self._pipeline, component))
            if (weights := self._weights.get(component)) and any(map(weights.reads, change.slot.parts)):
                fixed += [f"{component}.{name}" for name in change.slot.parts if not weights.can_change(name)]
                for name in change.slot.parts if strength else ():
                    changing[component, name].append(index)
        if fixed:
            raise InputError(
                f"The adapter changes {some(fixed)}, which cannot be swapped: only the weights of Linear "
                "layers, and of 2-D convolutions over a multiple of 16 channels, can. "
                "Fuse it with `trtcmp build --lora`.",
                option="lora",
                reason="It changes layers that cannot be swapped.",
            )
        return changing


def _differences(
    layers: Sequence[Weighted], weights: dict[str, Weights]
) -> Callable[[int], dict[str, torch.Tensor]]:
    """Return a function that computes what a layer adds to the base weights, as PEFT would.

    A layer may span several weights. Those are written one after another, so a small cache is enough.
    """

    @lru_cache(maxsize=4)
    def difference(index: int) -> dict[str, torch.Tensor]:
        change, strength = layers[index]
        old = change.slot.join({name: weights[change.component].base(name) for name in change.slot.parts})
        return change.slot.split(change.layer.applied(change.target, old, strength) - old)

    return difference
