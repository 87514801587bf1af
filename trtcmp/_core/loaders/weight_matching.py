"""Matching a checkpoint's tensors to a component's parameters, and loading them.

A checkpoint is used in full or refused: each of its tensors must be used or be known to be irrelevant, and
each of the component's tensors must get a value. Matching looks only at names, shapes and types, so it
needs no more than the files' headers.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates
from torch.utils._pytree import tree_leaves

from trtcmp._core.loaders import scaled_fp8
from trtcmp._core.loaders.key_maps import KeyMap, Tensors, key_maps_of
from trtcmp._core.loaders.original_names import ORIGINAL_NAMES
from trtcmp._core.loaders.tensor_files import read_shapes, read_tensors
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, some

# Keys that checkpoints often hold, and that have no effect on a component's output.
_IRRELEVANT_KEYS = (
    r"^(first_stage_model\.)?(model_ema|loss)\.",  # training's averaged copy and discriminator
    r"(^|\.)(logvar|accum_\w+|_extra_state)(\.|$)",  # training's own state
    r"^(betas|alphas_cumprod(_prev)?|(sqrt|log|posterior)_\w+|denoiser\.sigmas|model_sampling\.\w*sigmas)$",
    r"(^|\.)(position_ids|attn_mask|pos_embedder\.(seq|dim_\w+_range))$",  # tables that the model computes
    r"(^|\.)(logit_scale|y_embedding|spiece_model)$",  # CLIP's temperature, a dropped caption, a tokenizer
    r"(^|\.)(lm_head|visual_projection)\.weight$",  # the head of a model that serves only as an encoder
)
# Those of one class. A name in braces is filled in from the component's config.
_IRRELEVANT_KEYS_BY_CLASS = {
    # This class has no projection, and SD 2 stops one layer short of OpenCLIP's last.
    "CLIPTextModel": r"text_projection|\.resblocks\.{config.num_hidden_layers}\.",
    "PixArtTransformer2DModel": r"(^|\.)pos_embed$",
    # Their authors' code has this norm, and never calls it.
    "Lumina2Transformer2DModel": r"norm_final\.weight$",
    "ZImageTransformer2DModel": r"norm_final\.weight$",
}


@dataclass(frozen=True)
class WeightMatch:
    """How well a file's tensors match a module under one naming scheme."""

    convert: Callable[[Tensors], Tensors]  # turns the file's tensors into the module's state dict
    native: bool = False  # whether diffusers or transformers loads the file as it is
    missing: Sequence[str] = ()
    misshapen: Sequence[str] = ()
    unused: Sequence[str] = ()

    @property
    def fault_count(self) -> int:
        return len(self.missing) + len(self.misshapen) + len(self.unused)

    def __str__(self) -> str:
        faults = {"missing": self.missing, "of another shape or type": self.misshapen, "unused": self.unused}
        return "; ".join(f"{fault}: {some(keys, 5)}" for fault, keys in faults.items() if keys)


@dataclass(frozen=True)
class Weights:
    """Files whose tensors are known to match a component."""

    module: diffusers.ModelMixin | transformers.PreTrainedModel  # on the meta device
    files: Sequence[Path]
    keys: Collection[str]  # of the component's tensors
    scale_keys: dict[str, str]  # by the key of the FP8 weight that each one scales
    implied: Tensors  # tensors that the files' format implies and does not store
    match: WeightMatch
    native: bool  # whether diffusers or transformers would load them correctly. If not, call `load`.

    def load(self, dtype: torch.dtype) -> torch.nn.Module:
        """Read the files, decode any FP8 weights, and return a new module that holds the result."""
        stored = {key: tensor for path in self.files for key, tensor in read_tensors(path).items()}
        tensors = {key: self.implied[key] if key in self.implied else stored[key] for key in self.keys}
        if not self.scale_keys:
            scaled_fp8.refuse_missing_scales(tensors, self.files[0])
        for key, tensor in tensors.items():
            if key in self.scale_keys:
                tensors[key] = scaled_fp8.dequantize(tensor, stored[self.scale_keys[key]], dtype)
            elif scaled_fp8.is_fp8(tensor):
                tensors[key] = tensor.to(dtype)
        state, module_class, config = self.match.convert(tensors), type(self.module), self.module.config
        if isinstance(self.module, transformers.PreTrainedModel):
            return module_class.from_pretrained(None, config=config, state_dict=state, dtype=dtype)
        with init_empty_weights():  # unlike the meta device, this computes the buffers that no file holds
            module = module_class.from_config(config)
        fp32_names = set(module_class._keep_in_fp32_modules or ())
        for name, tensor in state.items():
            if tensor.is_floating_point():
                state[name] = tensor.to(torch.float32 if fp32_names.intersection(name.split(".")) else dtype)
        module.load_state_dict(state, assign=True)
        return (module if fp32_names else module.to(dtype)).eval()


def empty_module(
    library: str, class_name: str, folder: Path, trust_remote_code: bool = False
) -> torch.nn.Module | None:
    """Build a component on the meta device from its config. Return None if it is not a network."""
    pipelines, location = diffusers.pipelines, (folder.name, folder.parent, trust_remote_code)
    module_class, _ = get_class_obj_and_candidates(
        library, class_name, {}, pipelines, hasattr(pipelines, library), *location
    )
    with torch.device("meta"):
        if issubclass(module_class, transformers.PreTrainedModel):
            return module_class(module_class.config_class.from_pretrained(folder)).eval()
        if issubclass(module_class, diffusers.ModelMixin):
            return module_class.from_config(module_class.load_config(folder)).eval()
    return None


def shapes_in(files: Sequence[Path]) -> Tensors:
    """Return the tensors of a checkpoint's shards on the meta device, or refuse its format."""
    shapes: Tensors = {}
    for path in files:
        scaled_fp8.refuse_other_formats(path)
        shard = read_shapes(path)
        if repeated := sorted(shard.keys() & shapes.keys()):
            raise InputError(f"{path} holds {some(repeated)}, and so does another shard. Copy them again.")
        shapes |= shard
    return shapes


def match_weights(
    component: str,
    module: torch.nn.Module,
    files: Sequence[Path],
    shapes: Tensors,
    *,
    prefix: str,
    ignored: Sequence[str],
    strict: bool,
    remedy: str,
) -> Weights:
    """Match the tensors in `shapes` to `module`, or refuse them with a message that ends in `remedy`.

    The keys may start with `prefix`. Those that match a pattern in `ignored` need not be used. Unless
    `strict`, other unused tensors get only a warning, so that a bundle which was built keeps opening.
    """
    plain, scale_keys = scaled_fp8.split_scales(shapes, files[0])
    implied, projection = {}, f"{prefix}text_projection.weight"
    if ".clip_l." in prefix and hasattr(module, "text_projection") and projection not in plain:
        # SD3 does not project CLIP-L's output, so its files have no such weight.
        implied[projection] = torch.eye(*module.get_parameter("text_projection.weight").shape)
    plain |= {key: tensor.to("meta") for key, tensor in implied.items()}
    match = _best_match(module, plain, prefix, ignored)
    if match.fault_count:
        where = files[0] if len(files) == 1 else files[0].parent
        message = (
            f"{where} does not hold the {component} that its config describes. Tensors that are {match}."
        )
        if strict or match.missing or match.misshapen:
            raise InputError(f"{message} {remedy}")
        warn(message)
    native = match.native and len(plain) == len(shapes) and not any(map(scaled_fp8.is_fp8, plain.values()))
    return Weights(module, files, list(plain), scale_keys, implied, match, native)


def _best_match(
    module: torch.nn.Module, tensors: Tensors, prefix: str, ignored: Sequence[str]
) -> WeightMatch:
    """Return the first match that has no faults, or else the one with the fewest."""
    patterns = [
        *_IRRELEVANT_KEYS,
        *ignored,
        *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()),
    ]
    if pattern := _IRRELEVANT_KEYS_BY_CLASS.get(type(module).__name__):
        patterns.append(pattern.format(config=module.config))
    irrelevant, matches = re.compile("|".join(patterns)), []
    for tried_prefix in dict.fromkeys([prefix, ""]):
        for match in _candidate_matches(module, tensors, tried_prefix):
            matches.append(replace(match, unused=[key for key in match.unused if not irrelevant.search(key)]))
            if not matches[-1].fault_count:
                return matches[-1]
    return min(matches, key=lambda match: match.fault_count)


def _candidate_matches(module: torch.nn.Module, tensors: Tensors, prefix: str) -> Iterator[WeightMatch]:
    """Try trtcmp's key maps first, and then the renaming of the module's own library."""
    for key_map in key_maps_of(module):
        yield _match_by_key_map(module, key_map, tensors, prefix)
    class_name = type(module).__name__
    if isinstance(module, transformers.PreTrainedModel):
        yield _match_by_transformers(module, tensors, prefix)
    elif class_name in SINGLE_FILE_LOADABLE_CLASSES and class_name not in ORIGINAL_NAMES:
        for removed in dict.fromkeys(["", prefix]):  # some converters need the prefix, and some fail on it
            yield from _match_by_diffusers(module, tensors, removed)


def _match_by_key_map(module: torch.nn.Module, key_map: KeyMap, tensors: Tensors, prefix: str) -> WeightMatch:
    slots, state = {prefix + key: slot for key, slot in key_map.slots.items()}, module.state_dict()
    present = {key: slot for key, slot in slots.items() if key in tensors}
    ties = getattr(module, "all_tied_weights_keys", None) or {}  # a file need hold only one of a tied pair
    filled = {ties.get(name, name) for slot in present.values() for name in slot.parts}
    misshapen = []
    for key, slot in present.items():
        if not slot.accepts(tensors[key]):
            misshapen.append(f"{key} ({list(tensors[key].shape)}, not {list(slot.shape)})")
        elif state[next(iter(slot.parts))].is_floating_point() and not tensors[key].is_floating_point():
            misshapen.append(f"{key} (not floating-point)")
    same_shapes = all(tensors[key].shape == slot.shape for key, slot in present.items())
    return WeightMatch(
        lambda stored: {
            name: tensor for key, slot in present.items() for name, tensor in slot.split(stored[key]).items()
        },
        native=key_map.native and same_shapes and not prefix,
        missing=[key for key, slot in slots.items() if {ties.get(n, n) for n in slot.parts} - filled],
        misshapen=misshapen,
        unused=[key for key in tensors if key not in slots],
    )


def _match_by_transformers(
    module: transformers.PreTrainedModel, tensors: Tensors, prefix: str
) -> WeightMatch:
    """Let transformers load the tensors on the meta device, because it renames many keys as it loads."""
    _, report = type(module).from_pretrained(
        None,
        config=module.config,
        state_dict=_without_prefix(prefix, tensors),
        output_loading_info=True,
        device_map="meta",
        use_kernels=False,
        ignore_mismatched_sizes=True,
    )
    misshapen = [
        f"{key} ({list(actual)}, not {list(expected)})" for key, actual, expected in report["mismatched_keys"]
    ]
    if all(tensor.is_floating_point() for tensor in module.state_dict().values()):
        misshapen += [
            f"{key} (not floating-point)"
            for key, tensor in tensors.items()
            if key.endswith(".weight") and not tensor.is_floating_point()
        ]
    return WeightMatch(
        partial(_without_prefix, prefix),
        native=not prefix,
        missing=sorted(report["missing_keys"]),
        misshapen=misshapen,
        unused=sorted(prefix + key for key in report["unexpected_keys"]),
    )


def _match_by_diffusers(module: diffusers.ModelMixin, tensors: Tensors, prefix: str) -> Iterator[WeightMatch]:
    """Run diffusers' single-file converter, and yield nothing if it does not recognize the tensors.

    A key that the converter pops from its input and discards is taken to be safe to ignore. A key that it
    leaves in its input and does not convert counts as unused.
    """
    entry = SINGLE_FILE_LOADABLE_CLASSES[type(module).__name__]
    converter = partial(entry["checkpoint_mapping_fn"], config=module.config)
    remaining = _without_prefix(prefix, track_keys(tensors))
    try:
        converted = {
            key: tensor for key, tensor in converter(checkpoint=remaining).items() if tensor is not None
        }
    except Exception as error:  # each converter fails in its own way
        if isinstance(error, KeyError) and len(remaining) < len(tensors):
            yield WeightMatch(partial(_without_prefix, prefix), missing=[str(error.args[0])])
        return
    match = _match_by_key_map(module, next(key_maps_of(module)), converted, "")
    skipped = source_keys(remaining.values()) - source_keys(converted.values())
    yield replace(
        match,
        convert=lambda stored: match.convert(converter(checkpoint=_without_prefix(prefix, stored))),
        native=False,
        unused=sorted(skipped | source_keys(converted[key] for key in match.unused)),
    )


def _without_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


class _TrackedTensor(torch.Tensor):
    """A tensor that remembers, through any torch operation, which of a file's tensors it was made from."""

    keys: frozenset[str] = frozenset()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Iterable[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        keys = source_keys(tree_leaves((args, kwargs)))
        result = super().__torch_function__(func, types, args, kwargs)
        for output in tree_leaves(result):
            if isinstance(output, cls):
                output.keys = keys
        return result


def track_keys(tensors: Tensors) -> Tensors:
    """Mark each tensor with its key, so that `source_keys` can tell which ones a converter has used."""
    tracked: Tensors = {}
    for key, tensor in tensors.items():
        tracked[key] = marked = tensor.as_subclass(_TrackedTensor)
        marked.keys = frozenset([key])
    return tracked


def source_keys(values: Iterable[object]) -> frozenset[str]:
    """Return the keys of the tracked tensors from which any of these values was computed."""
    return frozenset().union(*(value.keys for value in values if isinstance(value, _TrackedTensor)))
