"""Matching a LoRA's layers to a pipeline's weights, and fusing it into them."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import diffusers
import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._bundle.model_ref import Lora, LoraMatch
from trtcmp._core.loaders import scaled_fp8
from trtcmp._core.loaders.key_maps import KeyTarget, Tensors, key_maps_of
from trtcmp._core.loaders.lora_files import verified_file
from trtcmp._core.loaders.lora_layers import (
    REPLACING_ROLES,
    Layer,
    configured_scaling,
    group_layers,
    read_config,
    refuse_other_kinds,
)
from trtcmp._core.loaders.single_file import vae_or_encoder
from trtcmp._core.loaders.tensor_files import read_shapes, read_tensors
from trtcmp._core.loaders.weight_matching import source_keys, track_keys
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError, some

# What trainers put before a layer's name. Every piece is optional, so this matches any name.
_PREFIX = re.compile(
    r"(?:base_model\.model\.)?(?:lora_te(?P<encoder>\d?)_|(?P<denoiser>transformer(?:_2)?|unet)\."
    r"|lora_(?:unet|transformer)_+|lycoris_|(?:model\.)?diffusion_model\.|net\.|(?:pipe\.)?dit\.)?"
)
# From the layer names in the LoRAs of early diffusers releases to today's.
_OLD_DIFFUSERS_NAMES = {
    r"_processor_": "_",
    r"self_attn_to_([a-z]+)$": r"self_attn_\1_proj",
    r"(?<=\d_to_out)$": "_0",
}
# What may follow a layer's name in the key of each tensor that a LoRA can change.
_TARGET_SUFFIXES = {
    "weight": ("_weight", "_scale", ""),
    "bias": ("_bias",),
    "modulation": ("_modulation", "_scale_shift_table", ""),
}
# The keys that say which of Wan 2.2's two denoisers they belong to, or that they belong to neither.
_NAMES_ITS_COMPONENT = re.compile(r"(?:base_model\.model\.)?(?:transformer(?:_2)?\.|text_encoder|lora_te)")
_BUNDLED_EMBEDDING = "bundle_emb."  # where Kohya's trainer stores a trigger word's textual inversion
_MISMATCH_ERRORS = (ValueError, RuntimeError, IndexError, TypeError, re.error)


@dataclass(frozen=True)
class Change:
    """One layer of a LoRA, paired with a tensor of the model that it changes."""

    layer: Layer
    target: str  # one of `layer.targets()`
    component: str
    slot: KeyTarget
    lora: Lora  # the one that it is a part of


@dataclass(frozen=True)
class Adapter:
    """A LoRA whose layers have been matched to a model."""

    lora: Lora
    changes: list[Change]
    left_out: list[str]  # the layers and keys that match nothing, which only earlier releases let pass

    @property
    def summary(self) -> LoraMatch:
        """What the manifest records of the match."""
        components = tuple(sorted({change.component for change in self.changes}))
        fused = len({change.layer.name for change in self.changes})
        return LoraMatch(components=components, fused=fused, left_out=tuple(self.left_out))

    def fuse(self, pipeline: Pipeline, weightless: Collection[str]) -> None:
        """Add the LoRA to the weights. The `weightless` components' engines have it fused already."""
        for component in set(self.summary.components) - set(weightless):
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


def match_lora(
    lora: Lora, modules: Mapping[str, torch.nn.Module], pipeline_class: type, engines: Collection[str] = ()
) -> Adapter:
    """Read a LoRA and match its layers to the pipeline's `modules`, which need no weights.

    A LoRA that would be fused wrongly or in part is refused. If there are `engines`, a build has accepted it
    already, so it is matched as it was then.
    """
    path = verified_file(lora)
    refuse_other_kinds(path, read_shapes(path))
    tensors = _read_dequantized(path)
    matcher = _Matcher(lora, modules, read_config(path), engines)
    layers, unknown_keys = group_layers(tensors, path)
    changes, unmatched = matcher.match(layers)
    if not any(change.component in MAIN_DENOISERS for change in changes):  # diffusers may know the names
        keys = [*unknown_keys, *(key for layer in unmatched for key in layer.keys.values())]
        converted = _convert_with_diffusers({key: tensors[key] for key in keys}, pipeline_class, path)
        recovered, _ = matcher.match(group_layers(converted, path)[0])
        used_keys = source_keys(tensor for change in recovered for tensor in change.layer.tensors.values())
        for layer in (change.layer for change in recovered):  # their keys need no more tracking
            layer.tensors = {role: tensor.as_subclass(torch.Tensor) for role, tensor in layer.tensors.items()}
        changes += recovered
        unmatched = [layer for layer in unmatched if used_keys.isdisjoint(layer.keys.values())]
        unknown_keys = [key for key in unknown_keys if key not in used_keys]
    if all(change.layer.tensors.keys() <= REPLACING_ROLES for change in changes):
        raise InputError(
            f"The LoRA {path} matches no layer of this {pipeline_class.__name__}: it has "
            f"{some(sorted(tensors)) or 'no tensors'}. Is it for another model?"
        )
    _check_changes([change for change in changes if change.component not in engines], unknown_keys, path)
    adapter = Adapter(lora, changes, sorted({*unknown_keys, *(layer.name for layer in unmatched)}))
    if not engines:
        _require_whole(adapter)
        if {"transformer", "transformer_2"} <= modules.keys():
            _require_denoiser_named(lora, tensors)
    return adapter


def _require_whole(adapter: Adapter) -> None:
    """Refuse an adapter that holds anything which the model has no place for."""
    path, left_out, fused = adapter.lora.path, adapter.left_out, adapter.summary.fused
    if words := sorted({key.split(".")[1] for key in left_out if key.startswith(_BUNDLED_EMBEDDING)}):
        raise InputError(
            f"The LoRA {path} also holds a textual inversion embedding for {some(words)}, which cannot be "
            f"loaded as a part of it. Save the LoRA without its {_BUNDLED_EMBEDDING}* tensors, and give the "
            "embedding to the pipeline's load_textual_inversion.",
            option="lora",
            reason="It holds a textual inversion embedding, which cannot be loaded.",
        )
    if left_out:
        raise InputError(
            f"The LoRA {path} has {some(left_out)}, which this model lacks. Only {fused} of its "
            f"{fused + len(left_out)} layers match. Use it with the model that it was trained on, or save "
            "it without those tensors.",
            option="lora",
            reason="It has layers that this model lacks.",
        )


def _require_denoiser_named(lora: Lora, keys: Collection[str]) -> None:
    """Refuse a LoRA that could be for either of two denoisers, since both have the same layers."""
    if not lora.into and not all(map(_NAMES_ITS_COMPONENT.match, keys)):
        raise InputError(
            f"The LoRA {lora.path} does not say which of this model's two denoisers it is for. Put "
            "high_noise or low_noise in the file's name, or end --lora with @transformer (high noise), "
            "@transformer_2 (low noise) or @transformer,transformer_2 (both). load_lora_weights takes "
            "load_into_transformer_2=True or False.",
            option="lora",
            reason="It does not say which of the model's two denoisers it is for.",
        )


def _read_dequantized(path: Path) -> Tensors:
    """Read a LoRA's tensors, with any FP8 scales multiplied in."""
    scaled_fp8.refuse_other_formats(path)
    stored = read_tensors(path)
    plain, scale_keys = scaled_fp8.split_scales(stored, path)
    return plain | {
        key: scaled_fp8.dequantize(plain[key], stored[scale_key], torch.float32)
        for key, scale_key in scale_keys.items()
    }


def _convert_with_diffusers(
    tensors: Tensors, pipeline_class: type[diffusers.DiffusionPipeline], path: Path
) -> Tensors:
    """Rename the tensors with diffusers' converters, tracking the keys from which each result comes.

    The converters may lose what is not a plain LoRA's factor. So each alpha is multiplied in beforehand,
    and layers that have other tensors are withheld.
    """
    plain = dict(tensors)
    for layer in group_layers(tensors, path)[0]:
        if layer.keys.keys() == {"down", "up", "alpha"} and layer.tensors["alpha"].numel() == 1:
            plain[layer.keys["up"]] = layer.tensors["up"].float() * layer.factor_scale
            plain[layer.keys["alpha"]] = torch.tensor(float(layer.lora_rank or 1))
        elif not layer.keys.keys() <= {"down", "up", *REPLACING_ROLES}:
            plain = {key: tensor for key, tensor in plain.items() if key not in layer.keys.values()}
    try:
        converted = pipeline_class.lora_state_dict(track_keys(plain))
    except Exception:  # each converter fails in its own way, and a pipeline may have none
        return {}
    return converted[0] if isinstance(converted, tuple) else converted


def _check_changes(changes: list[Change], unknown_keys: list[str], path: Path) -> None:
    """Refuse a layer that has a tensor of unknown meaning, or whose shapes fail on the meta device."""
    layer_prefixes = tuple({f"{change.layer.name}." for change in changes})
    if stray := [key for key in unknown_keys if key.startswith(layer_prefixes)]:
        raise InputError(
            f"The LoRA {path} has {some(stray)}, of unknown meaning for a layer that it changes."
        )
    for change in changes:
        try:
            change.layer.applied(change.target, torch.empty(change.slot.shape, device="meta"), 1.0)
        except _MISMATCH_ERRORS as error:
            raise InputError(
                f"The LoRA {path} is damaged, or matches no layer of this model in {change.layer.name}: "
                f"{error!s:.200}. Is it for another model?"
            ) from None


class _Matcher:
    """Looks up a LoRA's layers under every known name of the denoisers' and text encoders' tensors.

    Kohya's trainer spells the dots in a name as underscores, so all names are compared that way.
    """

    def __init__(
        self,
        lora: Lora,
        modules: Mapping[str, torch.nn.Module],
        config: Mapping[str, object],
        engines: Collection[str],
    ) -> None:
        self._lora, self._config, self._engines = lora, config, engines
        self._classes = {name: type(module).__name__ for name, module in modules.items()}
        self._slots = {
            name: {
                key.replace(".", "_"): slot
                for key_map in reversed(list(key_maps_of(module)))  # so that the module's own names win
                for key, slot in key_map.slots.items()
            }
            for name, module in modules.items()
            if name in MAIN_DENOISERS or name.startswith("text_encoder")
        }

    def match(self, layers: list[Layer]) -> tuple[list[Change], list[Layer]]:
        """Return the changes that the layers make, and the layers that match nothing."""
        changes, unmatched = [], []
        for layer in layers:
            for components, name in self._candidates(layer.name):
                if layer_changes := self._changes(layer, components, name):
                    changes += layer_changes
                    break
            else:
                unmatched.append(layer)
        return changes, unmatched

    def _candidates(self, name: str) -> Iterator[tuple[list[str], str]]:
        """Yield the components that a layer may belong to, likeliest first, and its name within them."""
        denoisers = [component for component in self._slots if component in MAIN_DENOISERS]
        encoders = sorted(self._slots.keys() - set(denoisers))
        chosen = [component for component in self._lora.into if component in self._slots]
        encoder, checkpoint_prefix = vae_or_encoder(name, self._classes)
        prefix = _PREFIX.match(name)
        assert prefix
        inner_name = name[prefix.end() :]
        if checkpoint_prefix:
            yield [encoder] if encoder in encoders else [], name.removeprefix(checkpoint_prefix)
        elif (number := prefix["encoder"]) is not None:  # Kohya's third is T5, wherever the pipeline has it
            same_kind = [other for other in encoders if ("T5" in self._classes[other]) == (number == "3")]
            index = 1 if number == "2" and "text_encoder" in encoders else 0
            yield same_kind[index : index + 1] or (encoders[:1] if number in ("", "1") else []), inner_name
        elif (denoiser := prefix["denoiser"]) and (denoiser == "transformer_2" or not chosen):
            yield [denoiser] if denoiser in denoisers else [], inner_name
        else:
            yield chosen or denoisers, inner_name
            if not chosen and prefix[0] in ("", "base_model.model."):  # PEFT does not say what it adapted
                yield encoders[:1], inner_name

    def _changes(self, layer: Layer, components: list[str], name: str) -> list[Change]:
        """Pair a layer with its tensors in each of `components`, and set its scaling from the config."""
        underscored = modernized = name.replace(".", "_")
        for pattern, replacement in _OLD_DIFFUSERS_NAMES.items():
            modernized = re.sub(pattern, replacement, modernized)
        stems = (modernized, underscored, f"text_model_{modernized}")
        changes = []
        for component in components:
            slots, absent = self._slots[component], []
            for target in layer.targets():
                keys = (stem + suffix for stem in stems for suffix in _TARGET_SUFFIXES[target])
                if slot := next(filter(None, map(slots.get, keys)), None):
                    changes.append(Change(layer, target, component, slot, self._lora))
                else:
                    absent.append(target)
            if absent and absent != layer.targets() and component not in self._engines:
                raise InputError(
                    f"The LoRA {self._lora.path} changes the {absent[0]} of {layer.name}, which has none in "
                    "this model. Is it for another one?"
                )
        if changes:
            try:
                layer.scaling = configured_scaling(self._config, changes[0].component, name, layer.lora_rank)
            except (*_MISMATCH_ERRORS, AttributeError) as error:
                raise InputError(f"The LoRA {self._lora.path} has a damaged config: {error}") from None
        return changes
