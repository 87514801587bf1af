"""Loading a pipeline, with or without the weights that engines replace."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError, safe_open

from trtcmp._bundle.manifest import Source
from trtcmp._errors import InputError
from trtcmp._models.family import family_with
from trtcmp._models.parts import DENOISERS, Part
from trtcmp._models.patching import replaced
from trtcmp._models.source import component_classes, component_folder, hub_errors, read_index

_STORED_16_BIT = {"F16": "float16", "BF16": "bfloat16"}


def local_folder(source: Source) -> Path:
    """The pipeline's files, downloaded if need be."""
    assert source.model is not None
    if source.kind == "folder":
        if not Path(source.model).is_dir():
            raise InputError(f"The source model {source.model} is gone. Give its new place with --model.")
        return Path(source.model)
    with hub_errors(source.model):
        options = {"revision": source.revision, **_weight_options(source)}
        return Path(diffusers.DiffusionPipeline.download(source.model, **options))


def natural_dtype(source: Source) -> str:
    """The 16-bit type that the denoiser is stored in, or else the one that its family runs in."""
    folder = local_folder(source)
    classes = component_classes(read_index(folder))
    counts: Counter[str] = Counter()
    for name in classes.keys() & DENOISERS:
        for path in component_folder(folder, name).glob("*.safetensors"):
            variant = path.name.split(".")[1].split("-")[0] if path.name.count(".") > 1 else None
            if variant == source.weight_variant:
                counts += _stored_dtypes(path)
    stored = counts.most_common(1)[0][0] if counts else ""
    return _STORED_16_BIT.get(stored) or family_with(*(kind for _, kind in classes.values())).dtype


def load_pipeline(source: Source, dtype: torch.dtype, without: Sequence[Part] = ()) -> Any:
    """The pipeline on the CPU. The parts in `without` are weightless."""
    folder = local_folder(source)
    classes = component_classes(read_index(folder))
    try:
        shells = {
            part.name: _from_config(*classes[part.name], component_folder(folder, part.name), dtype)
            for part in without
            if part.method == "forward"  # a VAE keeps its weights, to encode with
        }
        with _no_progress_bars():
            return diffusers.DiffusionPipeline.from_pretrained(
                folder, dtype=dtype, **_weight_options(source), **shells
            )
    except (OSError, ValueError, AttributeError, ImportError, SafetensorError) as error:
        hint = "" if source.allow_pickle else " Pickled weights (.bin) load only with --allow-pickle."
        hint = hint if "safetensors" in str(error) and any(folder.rglob("*.bin")) else ""
        raise InputError(f"Cannot load {source.model}: {error}{hint}") from error


def weightless(module: Any, dtype: torch.dtype) -> Any:
    """Drop the module's weights. It keeps its class and config, and reports where it was last sent."""

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._placed = self._placed.to(*args, **kwargs)
        return self

    torch.nn.Module.to(module, "meta")
    module._placed = torch.empty(0, dtype=dtype)
    members = {
        "to": to,
        "dtype": property(lambda self: self._placed.dtype),
        "device": property(lambda self: self._placed.device),
        "__module__": type(module).__module__,  # diffusers finds a component's library by it
    }
    module.__class__ = type(type(module).__name__, (type(module),), members)
    return module


def _from_config(library: str, name: str, folder: Path, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        if library == "transformers":
            kind = getattr(transformers, name)
            module = kind(kind.config_class.from_pretrained(folder))
        else:
            kind = getattr(diffusers, name)
            module = kind.from_config(kind.load_config(folder))
    return weightless(module.eval(), dtype)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """The libraries draw one for each component that they load."""
    with ExitStack() as stack:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            stack.enter_context(replaced(logging, "_tqdm_active", False))
        yield


def _weight_options(source: Source) -> dict[str, Any]:
    return {"variant": source.weight_variant, "use_safetensors": None if source.allow_pickle else True}


def _stored_dtypes(path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                counts[file.get_slice(key).get_dtype()] += prod(file.get_slice(key).get_shape())
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    return counts
