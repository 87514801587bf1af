"""Matching an adapter's layers to a pipeline's weights, and fusing them so that no trace of it is left."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._bundle.model_ref import Lora, LoraMatch
from trtcmp._core.loaders import scaled_fp8
from trtcmp._core.loaders.key_maps import KeyTarget, Tensors, layouts
from trtcmp._core.loaders.lora_files import unchanged_file
from trtcmp._core.loaders.lora_layers import OTHER_KINDS, WHOLE, Layer, parse, read_config, scaling
from trtcmp._core.loaders.single_file import other_component
from trtcmp._core.loaders.tensor_files import read_shapes, read_tensors
from trtcmp._core.loaders.weight_matching import followed, keys_behind
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError, some

# Kohya spells dots as underscores, so names are compared that way.
_PREFIX = re.compile(
    r"(?:base_model\.model\.)?(?:lora_te(?P<encoder>\d?)_|(?P<own>transformer(?:_2)?|unet)\."
    r"|lora_(?:unet|transformer)_+|lycoris_|(?:model\.)?diffusion_model\.|net\.|(?:pipe\.)?dit\.)?"
)
_OLD_DIFFUSERS = {
    r"_processor_": "_",
    r"self_attn_to_([a-z]+)$": r"self_attn_\1_proj",
    r"(?<=\d_to_out)$": "_0",
}
_ENDINGS = {
    "weight": ("_weight", "_scale", ""),
    "bias": ("_bias",),
    "modulation": ("_modulation", "_scale_shift_table", ""),
}
_MISFITS = (ValueError, RuntimeError, IndexError, TypeError, re.error)


@dataclass(frozen=True)
class Change:
    layer: Layer
    target: str
    component: str
    slot: KeyTarget


@dataclass(frozen=True)
class Adapter:
    """One whose layers are known to fit."""

    lora: Lora
    changes: list[Change]
    left_out: list[str]

    @property
    def fit(self) -> LoraMatch:
        components = tuple(sorted({change.component for change in self.changes}))
        fused = len({change.layer.name for change in self.changes})
        return LoraMatch(components=components, fused=fused, left_out=tuple(self.left_out))

    def fuse(self, pipeline: Pipeline, weightless: Collection[str]) -> None:
        """The `weightless` components are passed over: their engines have it fused already."""
        for component in set(self.fit.components) - set(weightless):
            state = getattr(pipeline, component).state_dict(keep_vars=True)
            for change in (change for change in self.changes if change.component == component):
                old = change.slot.join(state).detach().float()
                new = change.layer.applied(change.target, old, self.lora.scale)
                for name, value in change.slot.split(new).items():
                    state[name].data = value.to(state[name].dtype)
                    if not state[name].isfinite().all():
                        raise InputError(
                            f"The LoRA {self.lora.path} makes {component}'s {name} NaN or infinite. "
                            "Check the file and its scale."
                        )


def matched(
    lora: Lora, modules: Mapping[str, Any], pipeline_class: Any, engines: Collection[str] = ()
) -> Adapter:
    """`modules` are the pipeline's, and need no weights. What `engines` have fused is not judged again."""
    path = unchanged_file(lora)
    for kind, mark in OTHER_KINDS.items():
        if key := next(filter(re.compile(mark).search, read_shapes(path)), None):
            raise InputError(
                f"{path} is an adapter of the kind {kind} ({key}). Expected LoRA, DoRA, LoHa or LoKr."
            )
    tensors, matcher = _plain_tensors(path), _Matcher(lora, modules, read_config(path), engines)
    layers, unknown = _layers(tensors, path)
    changes, left_out = matcher.match(layers)
    if not any(change.component in MAIN_DENOISERS for change in changes):
        rest = {key: tensors[key] for key in (*unknown, *(key for each in left_out for key in each.keys))}
        if more := matcher.match(_layers(converted := _by_diffusers(rest, pipeline_class), path)[0])[0]:
            used = keys_behind(converted[key] for change in more for key in change.layer.keys)
            left_out = [each for each in left_out if used.isdisjoint(each.keys)]
            for change in more:
                change.layer.tensors = {
                    r: t.as_subclass(torch.Tensor) for r, t in change.layer.tensors.items()
                }
            changes, unknown = changes + more, [key for key in unknown if key not in used]
    if all(change.layer.tensors.keys() <= WHOLE for change in changes):
        raise InputError(
            f"The LoRA {path} matches no layer of this {pipeline_class.__name__}: it has "
            f"{some(sorted(tensors)) or 'no tensors'}. Is it for another model?"
        )
    pending = [change for change in changes if change.component not in engines]
    fused = tuple({f"{change.layer.name}." for change in pending})
    if odd := [key for key in unknown if key.startswith(fused)]:
        raise InputError(f"The LoRA {path} has {some(odd)}, of unknown meaning for a layer that it changes.")
    for change in pending:
        try:
            change.layer.applied(change.target, torch.empty(change.slot.shape, device="meta"), lora.scale)
        except _MISFITS as error:
            raise InputError(
                f"The LoRA {path} is damaged, or matches no layer of this model in {change.layer.name}: "
                f"{error!s:.200}. Is it for another model?"
            ) from None
    return Adapter(lora, changes, sorted({*unknown, *(each.name for each in left_out)}))


def _plain_tensors(path: Path) -> Tensors:
    scaled_fp8.refuse_other_formats(path)
    plain, scales = scaled_fp8.separated(stored := read_tensors(path), [path])
    return plain | {
        key: scaled_fp8.decoded(plain[key], stored[s], torch.float32) for key, s in scales.items()
    }


def _layers(tensors: Tensors, path: Path) -> tuple[list[Layer], list[str]]:
    """And the keys that have no known role."""
    layers: dict[str, Layer] = {}
    unknown = []
    for key, tensor in tensors.items():
        name, role = parse(key)
        if role is None:
            unknown.append(key)
            continue
        layer = layers.setdefault(name, Layer(name))
        if role in layer.tensors:
            raise InputError(
                f"The LoRA {path} has two {role} tensors for {name}. Save one adapter in a file."
            )
        layer.tensors[role] = tensor
        layer.keys.append(key)
    return list(layers.values()), unknown


def _by_diffusers(tensors: Tensors, pipeline_class: Any) -> Tensors:
    """For the names that only its converters know. They get plain LoRAs, with each alpha applied already."""
    given = dict(tensors)
    for layer in _layers(tensors, Path())[0]:
        keys = dict(zip(layer.tensors, layer.keys, strict=True))
        if keys.keys() == {"down", "up", "alpha"} and layer.tensors["alpha"].numel() == 1:
            given[keys["up"]] = layer.tensors["up"].float() * layer.factor_scale
            given[keys["alpha"]] = torch.tensor(float(layer.rank or 1))
        elif not keys.keys() <= {"down", "up", *WHOLE}:
            given = {key: tensor for key, tensor in given.items() if key not in layer.keys}
    try:
        converted = pipeline_class.lora_state_dict(followed(given))
    except Exception:  # each fails in its own way, and a pipeline may have none
        return {}
    return converted[0] if isinstance(converted, tuple) else converted


class _Matcher:
    def __init__(
        self, lora: Lora, modules: Mapping[str, Any], config: dict[str, Any], engines: Collection[str]
    ) -> None:
        self._lora, self._config, self._engines = lora, config, engines
        self._classes = {name: type(module).__name__ for name, module in modules.items()}
        self._slots = {
            name: {
                key.replace(".", "_"): slot
                for layout in reversed(list(layouts(module)))
                for key, slot in layout.slots.items()
            }
            for name, module in modules.items()
            if name in MAIN_DENOISERS or name.startswith("text_encoder")
        }

    def match(self, layers: list[Layer]) -> tuple[list[Change], list[Layer]]:
        changes, left_out = [], []
        for layer in layers:
            found = next(filter(None, (self._changes(layer, *each) for each in self._places(layer.name))), [])
            changes += found
            left_out += [layer] * (not found)
        return changes, left_out

    def _places(self, name: str) -> Iterator[tuple[list[str], str]]:
        """The components that the layer may be of, the likeliest first, each with its name in them."""
        denoisers = [each for each in self._slots if each in MAIN_DENOISERS]
        encoders = sorted(self._slots.keys() - set(denoisers))
        chosen, found = [each for each in self._lora.into if each in self._slots], _PREFIX.match(name)
        assert found
        encoder, prefix = other_component(name, self._classes)
        rest = name[found.end() :]
        if prefix:
            yield [encoder] if encoder in encoders else [], name.removeprefix(prefix)
        elif (number := found["encoder"]) is not None:  # Kohya's third is T5, wherever the pipeline has it
            own = [each for each in encoders if ("T5" in self._classes[each]) == (number == "3")]
            place = 1 if number == "2" and "text_encoder" in encoders else 0
            yield own[place : place + 1] or (encoders[:1] if number in ("", "1") else []), rest
        elif found["own"] and (found["own"] == "transformer_2" or not chosen):
            yield [each for each in denoisers if each == found["own"]], rest
        else:
            yield chosen or denoisers, rest
            if not chosen and found[0] in ("", "base_model.model."):  # PEFT does not say which it adapted
                yield encoders[:1], rest

    def _changes(self, layer: Layer, components: list[str], name: str) -> list[Change]:
        spelled = name.replace(".", "_")
        for old, new in _OLD_DIFFUSERS.items():
            spelled = re.sub(old, new, spelled)
        changes = []
        for component in components:
            slots, stems = self._slots[component], (spelled, name.replace(".", "_"), f"text_model_{spelled}")
            found = {
                target: next((slots[s + e] for s in stems for e in _ENDINGS[target] if s + e in slots), None)
                for target in layer.targets()
            }
            changes += [Change(layer, target, component, slot) for target, slot in found.items() if slot]
            absent = [target for target, slot in found.items() if not slot]
            if absent and any(found.values()) and component not in self._engines:
                raise InputError(
                    f"The LoRA {self._lora.path} changes the {absent[0]} of {layer.name}, which has none in "
                    "this model. Is it for another one?"
                )
        if changes:
            try:
                layer.scaling = scaling(self._config, changes[0].component, name, layer.rank)
            except (*_MISFITS, AttributeError) as error:
                raise InputError(f"The LoRA {self._lora.path} has a damaged config: {error}") from None
        return changes
