"""The rule for every component's weights, wherever they are stored.

Each tensor of its files is used or is known to mean nothing, and each of its own tensors gets a value.
Only names, shapes and types are looked at.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from trtcmp._core.errors import some
from trtcmp._sources.following import followed, keys_behind
from trtcmp._sources.layouts import Layout, Tensors, layouts
from trtcmp._sources.original_names import ORIGINAL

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


@dataclass(frozen=True)
class Fit:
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


def fit(module: Any, tensors: Tensors, prefix: str, ignored: Sequence[str] = ()) -> Fit:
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


def _fits(module: Any, tensors: Tensors, prefix: str) -> Iterator[Fit]:
    for layout in layouts(module):
        yield _by_layout(module, layout, tensors, prefix)
    kind = type(module).__name__
    if isinstance(module, transformers.PreTrainedModel):
        yield _by_transformers(module, tensors, prefix)
    elif kind in SINGLE_FILE_LOADABLE_CLASSES and kind not in ORIGINAL:
        converter = partial(SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"], config=module.config)
        for each in dict.fromkeys(["", prefix]):  # some want their prefix, and some do not know it
            yield from _by_converter(module, converter, tensors, each)


def _by_layout(module: Any, layout: Layout, tensors: Tensors, prefix: str) -> Fit:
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
    return Fit(
        lambda given: {n: t for key, slot in present.items() for n, t in slot.split(given[key]).items()},
        native=layout.native and exact and not prefix,
        missing=[key for key, slot in slots.items() if {ties.get(n, n) for n in slot.parts} - filled],
        misshapen=misshapen,
        unused=[key for key in tensors if key not in slots],
    )


def _by_transformers(module: Any, tensors: Tensors, prefix: str) -> Fit:
    """It renames much as it loads, and can say what it would do without any data."""

    def convert(given: Tensors) -> Tensors:
        return {key.removeprefix(prefix): tensor for key, tensor in given.items()}

    options = {"device_map": "meta", "use_kernels": False, "ignore_mismatched_sizes": True}
    _, found = type(module).from_pretrained(
        None, config=module.config, state_dict=convert(tensors), output_loading_info=True, **options
    )
    floats = all(tensor.is_floating_point() for tensor in module.state_dict().values())
    whole = [k for k, t in tensors.items() if floats and not t.is_floating_point() and k.endswith(".weight")]
    return Fit(
        convert,
        native=not prefix,
        missing=sorted(found["missing_keys"]),
        misshapen=[f"{key} ({list(its)}, not {list(own)})" for key, its, own in found["mismatched_keys"]]
        + [f"{key} (not floating-point)" for key in whole],
        unused=sorted(prefix + key for key in found["unexpected_keys"]),
    )


def _by_converter(
    module: Any, converter: Callable[..., Tensors], tensors: Tensors, prefix: str
) -> Iterator[Fit]:
    """What a converter takes out of its input and does not hand on, it knows to mean nothing."""

    def stripped(given: Tensors) -> Tensors:
        return {key.removeprefix(prefix): tensor for key, tensor in given.items()}

    rest = stripped(followed(tensors))
    try:
        converted = {key: each for key, each in converter(checkpoint=rest).items() if each is not None}
    except Exception as error:  # each fails in its own way
        if isinstance(error, KeyError) and len(rest) < len(tensors):
            yield Fit(stripped, missing=[str(error.args[0])])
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
