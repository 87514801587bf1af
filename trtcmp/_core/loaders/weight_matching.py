"""Matching the tensors in a checkpoint to a component's parameters, wherever they are stored.

Each tensor of its files is used or is known to mean nothing, and each of its own tensors gets a value.
Only names, shapes and types are looked at.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates
from torch.utils._pytree import tree_leaves

from trtcmp._core.loaders import scaled_fp8
from trtcmp._core.loaders.key_maps import KeyMap, Tensors, layouts
from trtcmp._core.loaders.original_names import ORIGINAL
from trtcmp._core.loaders.tensor_files import read_shapes, read_tensors
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, some

_MEANINGLESS = (
    r"^(first_stage_model\.)?(model_ema|loss)\.",  # training's copy and discriminator
    r"(^|\.)(logvar|accum_\w+|_extra_state)(\.|$)",  # training's own state
    r"^(betas|alphas_cumprod(_prev)?|(sqrt|log|posterior)_\w+|denoiser\.sigmas|model_sampling\.\w*sigmas)$",
    r"(^|\.)(position_ids|attn_mask|pos_embedder\.(seq|dim_\w+_range))$",  # tables that the model computes
    r"(^|\.)(logit_scale|y_embedding|spiece_model)$",  # CLIP's temperature, a dropped caption, a tokenizer
    r"(^|\.)(lm_head|visual_projection)\.weight$",  # the head of a model that serves only as an encoder
)
_MEANINGLESS_TO: dict[str, Callable[[Any], str]] = {
    # It has no projection, and SD 2 stops one layer short of OpenCLIP's last.
    "CLIPTextModel": lambda config: rf"text_projection|\.resblocks\.{config.num_hidden_layers}\.",
    "PixArtTransformer2DModel": lambda _: r"(^|\.)pos_embed$",
    # Their authors' code has this norm, and never calls it.
    **dict.fromkeys(
        ("Lumina2Transformer2DModel", "ZImageTransformer2DModel"), lambda _: r"norm_final\.weight$"
    ),
}


class _Followed(torch.Tensor):
    keys: frozenset[str] = frozenset()  # of the file's tensors that it was made from

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keys = keys_behind(tree_leaves((args, kwargs)))
        result = super().__torch_function__(func, types, args, kwargs)
        for each in tree_leaves(result):
            if isinstance(each, cls):
                each.keys = keys
        return result


def followed(tensors: Tensors) -> Tensors:
    marked: Tensors = {}
    for key, tensor in tensors.items():
        marked[key] = own = tensor.as_subclass(_Followed)
        own.keys = frozenset([key])
    return marked


def keys_behind(tensors: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(each.keys for each in tensors if isinstance(each, _Followed)))


@dataclass(frozen=True)
class WeightMatch:
    convert: Callable[[Tensors], Tensors]  # the file's tensors, to the module's
    native: bool = False  # whether the module's own library loads the file as it is
    missing: Sequence[str] = ()
    misshapen: Sequence[str] = ()
    unused: Sequence[str] = ()

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen) + len(self.unused)

    def __str__(self) -> str:
        found = {"missing": self.missing, "of another shape or type": self.misshapen, "unused": self.unused}
        return "; ".join(f"{what}: {some(keys, 5)}" for what, keys in found.items() if keys)


def fit(module: Any, tensors: Tensors, prefix: str, ignored: Sequence[str] = ()) -> WeightMatch:
    """The layout that suits `tensors` best. Its keys may start with `prefix`, and `ignored` are patterns."""
    patterns = [*_MEANINGLESS, *ignored, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    if own := _MEANINGLESS_TO.get(type(module).__name__):
        patterns.append(own(module.config))
    meaningless, found = re.compile("|".join(patterns)), []
    for each in _fits(module, tensors, prefix):
        found.append(replace(each, unused=[key for key in each.unused if not meaningless.search(key)]))
        if not found[-1].faults:
            break
    return min(found, key=lambda each: each.faults)


def _fits(module: Any, tensors: Tensors, prefix: str) -> Iterator[WeightMatch]:
    for layout in layouts(module):
        yield _by_layout(module, layout, tensors, prefix)
    kind = type(module).__name__
    if isinstance(module, transformers.PreTrainedModel):
        yield _by_transformers(module, tensors, prefix)
    elif kind in SINGLE_FILE_LOADABLE_CLASSES and kind not in ORIGINAL:
        converter = partial(SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"], config=module.config)
        for each in dict.fromkeys(["", prefix]):  # some want their prefix, and some do not know it
            yield from _by_converter(module, converter, tensors, each)


def _by_layout(module: Any, layout: KeyMap, tensors: Tensors, prefix: str) -> WeightMatch:
    slots, state = {prefix + name: slot for name, slot in layout.slots.items()}, module.state_dict()
    present = {key: slot for key, slot in slots.items() if key in tensors}
    ties = getattr(module, "all_tied_weights_keys", None) or {}
    filled = {ties.get(name, name) for slot in present.values() for name in slot.parts}
    misshapen = []
    for key, slot in present.items():
        tensor, own = tensors[key], state[next(iter(slot.parts))]
        if not slot.takes(tensor):
            misshapen.append(f"{key} ({list(tensor.shape)}, not {list(slot.shape)})")
        elif own.is_floating_point() and not tensor.is_floating_point():
            misshapen.append(f"{key} (not floating-point)")
    exact = all(tensors[key].shape == slot.shape for key, slot in present.items())
    return WeightMatch(
        lambda given: {n: t for key, slot in present.items() for n, t in slot.split(given[key]).items()},
        native=layout.native and exact and not prefix,
        missing=[key for key, slot in slots.items() if {ties.get(n, n) for n in slot.parts} - filled],
        misshapen=misshapen,
        unused=[key for key in tensors if key not in slots],
    )


def _by_transformers(module: Any, tensors: Tensors, prefix: str) -> WeightMatch:
    """It renames much as it loads, and can say what it would do without any data."""

    def convert(given: Tensors) -> Tensors:
        return {key.removeprefix(prefix): tensor for key, tensor in given.items()}

    options = {"device_map": "meta", "use_kernels": False, "ignore_mismatched_sizes": True}
    _, found = type(module).from_pretrained(
        None, config=module.config, state_dict=convert(tensors), output_loading_info=True, **options
    )
    floats = all(tensor.is_floating_point() for tensor in module.state_dict().values())
    whole = [k for k, t in tensors.items() if floats and not t.is_floating_point() and k.endswith(".weight")]
    return WeightMatch(
        convert,
        native=not prefix,
        missing=sorted(found["missing_keys"]),
        misshapen=[f"{key} ({list(its)}, not {list(own)})" for key, its, own in found["mismatched_keys"]]
        + [f"{key} (not floating-point)" for key in whole],
        unused=sorted(prefix + key for key in found["unexpected_keys"]),
    )


def _by_converter(
    module: Any, converter: Callable[..., Tensors], tensors: Tensors, prefix: str
) -> Iterator[WeightMatch]:
    """What a converter takes out of its input and does not hand on, it knows to mean nothing."""

    def stripped(given: Tensors) -> Tensors:
        return {key.removeprefix(prefix): tensor for key, tensor in given.items()}

    rest = stripped(followed(tensors))
    try:
        converted = {key: each for key, each in converter(checkpoint=rest).items() if each is not None}
    except Exception as error:  # each fails in its own way
        if isinstance(error, KeyError) and len(rest) < len(tensors):
            yield WeightMatch(stripped, missing=[str(error.args[0])])
        return
    own = _by_layout(module, next(layouts(module)), converted, "")
    passed_over = keys_behind(rest.values()) - keys_behind(converted.values())
    unused = sorted(passed_over | keys_behind(converted[key] for key in own.unused))
    yield replace(
        own,
        convert=lambda given: own.convert(converter(checkpoint=stripped(given))),
        native=False,
        unused=unused,
    )


class WeightMismatch(InputError):
    """Its remedy depends on where the weights were found."""


def empty_module(library: str, name: str, folder: Path, trust_remote_code: bool = False) -> Any:
    """On the meta device, from the config in `folder`. None for a component that has no weights."""
    pipelines, place = diffusers.pipelines, (folder.name, folder.parent, trust_remote_code)
    kind, _ = get_class_obj_and_candidates(library, name, {}, pipelines, hasattr(pipelines, library), *place)
    with torch.device("meta"):
        if issubclass(kind, transformers.PreTrainedModel):
            return kind(kind.config_class.from_pretrained(folder)).eval()
        if issubclass(kind, diffusers.ModelMixin):
            return kind.from_config(kind.load_config(folder)).eval()
    return None


def shapes_in(files: Sequence[Path]) -> Tensors:
    found: Tensors = {}
    for path in files:
        scaled_fp8.refuse_other_formats(path)
        own = read_shapes(path)
        if twice := sorted(own.keys() & found.keys()):
            raise InputError(f"{path} holds {some(twice)}, and so does another shard. Copy them again.")
        found |= own
    return found


@dataclass(frozen=True)
class Weights:
    """Files that are known to fit a component."""

    module: Any  # empty
    files: Sequence[Path]
    keys: Collection[str]
    scales: dict[str, str]
    implied: Tensors  # by the layout, and not stored
    fit: WeightMatch
    native: bool  # whether the module's own library reads these tensors rightly

    def by_us(self) -> "Weights":
        """For files that the library would not look for."""
        return replace(self, native=False)

    def load(self, dtype: torch.dtype) -> Any:
        stored = {key: tensor for path in self.files for key, tensor in read_tensors(path).items()}
        tensors = {key: self.implied[key] if key in self.implied else stored[key] for key in self.keys}
        if not self.scales:
            scaled_fp8.refuse_bare_codes(tensors, self.files[0])
        for key, tensor in tensors.items():
            if key in self.scales:
                tensors[key] = scaled_fp8.decoded(tensor, stored[self.scales[key]], dtype)
            elif scaled_fp8.is_fp8(tensor):
                tensors[key] = tensor.to(dtype)
        state, kind, config = self.fit.convert(tensors), type(self.module), self.module.config
        if isinstance(self.module, transformers.PreTrainedModel):
            return kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype)
        with init_empty_weights():  # which computes the buffers that no file holds
            module = kind.from_config(config)
        wide = set(kind._keep_in_fp32_modules or ())
        for name, tensor in state.items():
            if tensor.is_floating_point():
                state[name] = tensor.to(torch.float32 if wide.intersection(name.split(".")) else dtype)
        module.load_state_dict(state, assign=True)
        return (module if wide else module.to(dtype)).eval()


def fitted(
    name: str,
    module: Any,
    files: Sequence[Path],
    shapes: Tensors,
    prefix: str,
    ignored: Sequence[str],
    strict: bool,
) -> Weights:
    """Unless `strict`, unused tensors are only warned of, so that a bundle that was built keeps opening."""
    plain, scales = scaled_fp8.separated(shapes, files)
    implied, projection = {}, f"{prefix}text_projection.weight"
    if ".clip_l." in prefix and hasattr(module, "text_projection") and projection not in plain:
        implied[projection] = torch.eye(*module.text_projection.weight.shape)  # SD3 does not project this one
    plain |= {key: tensor.to("meta") for key, tensor in implied.items()}
    found = min(
        (fit(module, plain, each, ignored) for each in dict.fromkeys([prefix, ""])), key=lambda f: f.faults
    )
    if found.faults:
        where = files[0] if len(files) == 1 else files[0].parent
        message = f"{where} does not hold the {name} that its config describes. Tensors that are {found}."
        if strict or found.missing or found.misshapen:
            raise WeightMismatch(message)
        warn(message)
    native = found.native and len(plain) == len(shapes) and not any(map(scaled_fp8.is_fp8, plain.values()))
    return Weights(module, files, list(plain), scales, implied, found, native)
