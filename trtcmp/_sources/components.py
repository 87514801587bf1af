"""A component's module with no weights, the files that are to fill it, and filling it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError, some
from trtcmp._sources import scaled_fp8
from trtcmp._sources.fitting import Fit, fit
from trtcmp._sources.layouts import Tensors
from trtcmp._sources.tensor_files import read_shapes, read_tensors


class Unfit(InputError):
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
    fit: Fit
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
            raise Unfit(message)
        warn(message)
    native = found.native and len(plain) == len(shapes) and not any(map(scaled_fp8.is_fp8, plain.values()))
    return Weights(module, files, list(plain), scales, implied, found, native)
