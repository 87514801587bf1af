"""Diffusers' LoRA methods, for a loaded pipeline whose engines were built with --swap-lora."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from threading import RLock
from typing import Any

from safetensors.torch import save_file

from trtcmp._core.loaders.hub import hub_errors, local_path
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._leaves.lora_swap import Adapters, Weighted
from trtcmp._util.errors import InputError, suggest

METHODS = (
    "load_lora_weights",
    "set_adapters",
    "delete_adapters",
    "unload_lora_weights",
    "disable_lora",
    "enable_lora",
    "get_active_adapters",
    "get_list_adapters",
)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")

Strength = float | Mapping[str, float | None] | None  # for all components, or by component


@dataclass
class LoraMethods:
    """Keeps track of the loaded adapters, and merges the active ones into the weights at each change."""

    _adapters: Adapters
    _components: Sequence[str]
    _turn: RLock  # so that no weight changes under another thread's call
    _loaded: dict[str, list[Weighted]] = field(default_factory=dict)
    _strengths: dict[str, Strength] = field(default_factory=dict)
    _active: dict[str, Sequence[str]] = field(default_factory=dict)  # by component
    _enabled: bool = True

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """As in diffusers, a new adapter becomes the only active one in the components that it changes.

        One that is hot-swapped takes the old one's place, but not its strength.
        """
        with self._turn:
            unused = (f"default_{number}" for number in count(len(self._loaded)))
            name = adapter_name or next(default for default in unused if default not in self._loaded)
            if hotswap != (name in self._loaded):
                state = "is not loaded, so it cannot be hot-swapped" if hotswap else "is loaded already"
                raise InputError(f"The adapter {name!r} {state}. Give another adapter_name.")
            layers = self._read(pretrained_model_name_or_path_or_dict, options)
            activated = {} if hotswap else {change.component: [name] for change, _ in layers}
            self._become(self._loaded | {name: layers}, self._active | activated, {name: 1.0})

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: Strength | Sequence[Strength] = None
    ) -> None:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        weights: Any = adapter_weights
        strengths = weights if isinstance(weights, list | tuple) else [weights] * len(names)
        if len(strengths) != len(names):
            raise InputError(f"There are {len(names)} adapter_names, and {len(strengths)} adapter_weights.")
        for strength in strengths:
            self._check_strength(strength)
        with self._turn:
            active = dict.fromkeys(self._components, self._known(names))
            self._become(self._loaded, active, dict(zip(names, strengths, strict=True)))

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        with self._turn:
            gone = self._known([adapter_names] if isinstance(adapter_names, str) else adapter_names)
            self._become(
                {name: layers for name, layers in self._loaded.items() if name not in gone}, self._active
            )

    def unload_lora_weights(self) -> None:
        with self._turn:
            self._become({}, {}, enabled=True)

    def disable_lora(self) -> None:
        with self._turn:
            self._become(self._loaded, self._active, enabled=False)

    def enable_lora(self) -> None:
        with self._turn:
            self._become(self._loaded, self._active, enabled=True)

    def get_active_adapters(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._active.values() for name in names))

    def get_list_adapters(self) -> dict[str, list[str]]:
        by_component: dict[str, list[str]] = {}
        for name, layers in self._loaded.items():
            for component in dict.fromkeys(change.component for change, _ in layers):
                by_component.setdefault(component, []).append(name)
        return by_component

    def _become(
        self,
        loaded: dict[str, list[Weighted]],
        active: dict[str, Sequence[str]],
        changed: Mapping[str, Strength] | None = None,
        enabled: bool | None = None,
    ) -> None:
        """Merge the adapters of a new state, and then adopt it. Nothing changes if they are refused."""
        enabled = self._enabled if enabled is None else enabled
        active = {part: [name for name in names if name in loaded] for part, names in active.items()}
        strengths = {name: (self._strengths | dict(changed or {}))[name] for name in loaded}
        layers = [
            (change, scale * _of_component(strengths.get(name), change.component))
            for name, adapter in loaded.items()
            for change, scale in adapter
            if name in active.get(change.component, ())
        ]
        self._adapters.merge(layers if enabled else ())
        self._loaded, self._active, self._strengths, self._enabled = loaded, active, strengths, enabled

    def _known(self, names: Sequence[str]) -> Sequence[str]:
        for name in (name for name in names if name not in self._loaded):
            hint = suggest(name, self._loaded) if self._loaded else "None is."
            raise InputError(f"The adapter {name!r} is not loaded. {hint}")
        return names

    def _check_strength(self, strength: Strength) -> None:
        by_component = strength if isinstance(strength, Mapping) else {self._components[0]: strength}
        for component, value in by_component.items():
            if component not in self._components:
                raise InputError(
                    f"adapter_weights names {component!r}. {suggest(component, self._components)}"
                )
            if isinstance(value, Mapping) or not math.isfinite(1 if value is None else value):
                raise InputError(
                    f"adapter_weights has {value!r:.80}. Give a number, or one for each component."
                )

    def _read(self, source: Any, options: dict[str, Any]) -> list[Weighted]:
        hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        inside = "/".join(filter(None, (options.pop(name, None) for name in ("subfolder", "weight_name"))))
        metadata, into_second = options.pop("metadata", None), options.pop("load_into_transformer_2", None)
        allow_pickle = options.pop("use_safetensors", None) is False
        if unknown := options.keys() - {"low_cpu_mem_usage"}:
            raise InputError(f"load_lora_weights does not take {min(unknown)} on engines. Leave it out.")
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(source, Mapping):
                tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in source.items()}
                header = {"lora_adapter_metadata": json.dumps(metadata or {}, default=list)}
                save_file(tensors, source := Path(folder, "dict.safetensors"), header)
            elif (path := local_path(source)) is not None:
                source = path / inside if path.is_dir() else path
            elif inside or hub:
                source = _download(source, inside, hub)
            loras = find_loras([(source, 1.0)], self._components, allow_pickle)
            if into_second is not None and (into_second or "transformer_2" in self._components):
                into = ("transformer_2" if into_second else "transformer",)
                loras = tuple(lora.with_(into=into) for lora in loras)
            return self._adapters.read(loras)


def _download(repo: str, inside: str, options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [inside, f"{inside}/*"] if inside else ["*.safetensors"]
    with hub_errors(repo):
        return Path(snapshot_download(repo, allow_patterns=[*patterns, "*.json"], **options), inside)


def _of_component(strength: Strength, component: str) -> float:
    value = strength.get(component) if isinstance(strength, Mapping) else strength
    return 1.0 if value is None else float(value)
