"""Loading a pipeline and its adapters, with or without the weights that engines replace."""

import errno
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from trtcmp._bundle.model_ref import LoraMatch, ModelRef
from trtcmp._core.loaders import model_files
from trtcmp._core.loaders.inventory import (
    CONTROLNET,
    Inventory,
    config_folder,
    follow_markers,
    weight_options,
)
from trtcmp._core.loaders.model_files import INDEX, PICKLES, present, read_header
from trtcmp._core.loaders.modelopt_state import restore_weights
from trtcmp._core.loaders.source import TRUST_REMEDY
from trtcmp._core.pipelines.components import DENOISERS, PipelineComponent, find_components
from trtcmp._core.pipelines.family import family_with
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.tasks import with_controlnet
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.records import read_json

_LOADERS = {"IPAdapterMixin", "FluxIPAdapterMixin"}

_STORED_16_BIT = {"F16": "float16", "BF16": "bfloat16"}
_LOADERS_ERRORS = (OSError, ValueError, TypeError, KeyError, AttributeError, ImportError, RuntimeError)


def add_ip_adapter(pipeline: Pipeline, source: ModelRef, dtype: torch.dtype) -> None:
    """A weightless denoiser gets the adapter's modules too, since its pipeline reads them."""
    assert source.ip_adapter is not None
    path, denoiser = present(source.ip_adapter, "--ip-adapter"), find_components(pipeline)[0].module(pipeline)
    if _LOADERS.isdisjoint(kind.__name__ for kind in type(pipeline).__mro__):
        raise InputError(f"--ip-adapter is for UNets and FLUX.1, and not for a {type(pipeline).__name__}.")
    if source.image_encoder:
        encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(
            present(source.image_encoder, "--image-encoder"), dtype=dtype, use_safetensors=True
        )
        side = encoder.config.image_size  # a safety checker's processor, if there is one, stays
        processor = pipeline.feature_extractor or transformers.CLIPImageProcessorPil(
            size=side, crop_size=side
        )
        pipeline.register_modules(image_encoder=encoder, feature_extractor=processor)
    weightless, before = next(denoiser.parameters()).is_meta, _values(denoiser)
    header, misfit = read_header(path), f"{path} is not an IP-Adapter for this model"
    if any("lora" in key for key in header):
        raise InputError(f"{path} is a FaceID adapter, which needs a face's embedding and not a picture.")
    try:
        pipeline.load_ip_adapter(str(path.parent), subfolder="", weight_name=path.name)
    except Exception as error:  # each kind's converter fails in its own way
        raise InputError(f"{misfit}: {type(error).__name__}: {error!s:.200}") from None
    stored, added = sum(prod(entry["shape"]) for entry in header.values()), _values(denoiser) - before
    if stored != added:
        raise InputError(f"{misfit}: it has {stored:,} values, and the model takes {added:,}.")
    denoiser.eval()
    if weightless:
        torch.nn.Module.to(denoiser, "meta")


def _values(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def natural_dtype(source: ModelRef) -> str:
    """The 16-bit type that the denoiser is stored in, or else the one that its family runs in."""
    with _refusals(source):
        folder = config_folder(source)
    classes = model_files.component_classes(folder)
    if source.kind == "file":
        files = [] if (path := present(source)).suffix.lower() in PICKLES else [path]
    else:
        folders = (each for name, each in model_files.component_folders(folder).items() if name in DENOISERS)
        files = [
            path for each in folders for path in model_files.safetensors_files(each, source.weight_variant)
        ]
    counts: Counter[str] = Counter()
    for tensor in (tensor for path in files for tensor in model_files.read_header(path).values()):
        counts[tensor["dtype"]] += prod(tensor["shape"])
    stored = counts.most_common(1)[0][0] if counts else ""
    return _STORED_16_BIT.get(stored) or family_with(*(kind for _, kind in classes.values())).dtype


def check_files(source: ModelRef) -> tuple[LoraMatch, ...]:
    """Refuse what `load_pipeline` would, from headers alone. Returns what each LoRA matches."""
    with _refusals(source), no_progress_bars():
        return tuple(adapter.fit for adapter in Inventory(source).adapters)


def load_pipeline(source: ModelRef, dtype: torch.dtype, without: Sequence[PipelineComponent] = ()) -> Any:
    """The pipeline on the CPU, with its LoRAs and ControlNet. The parts in `without` are weightless."""
    engines = {part.name for part in without if part.method == "forward"}  # a VAE must still encode
    with _refusals(source), no_progress_bars():
        found = Inventory(source, engines)
        given = {name: weightless(found.modules[name], dtype) for name in found.weightless}
        given |= {name: weights.load(dtype) for name, weights in found.weights.items() if not weights.native}
        nets = [given.pop(name) for name in source.controlnets]
        if source.kind == "file":
            rest = ", ".join(sorted(found.classes.keys() - given.keys()))
            say(f"Taking {rest} from {(source.config or source).model}")
        # By its own class, since DiffusionPipeline's loads an optional component even if it is given one.
        pipeline = found.pipeline_class.from_pretrained(
            found.folder, dtype=dtype, **weight_options(source), **given
        )
        if source.kind == "file":
            follow_markers(pipeline, present(source), found.file_keys)
        for adapter in found.adapters:
            if not without:
                say(f"Fusing {adapter.lora.path} into {', '.join(adapter.fit.components)}")
            adapter.fuse(pipeline, found.weightless)
        if source.ip_adapter:
            add_ip_adapter(pipeline, source, dtype)
        if len(nets) > 1:
            nets = [weightless(_joined(nets), dtype) if CONTROLNET in engines else _joined(nets)]
        if nets:
            pipeline = with_controlnet(pipeline, *nets)
        restore_weights(pipeline, source, engines)
    return pipeline


def _joined(nets: Sequence[Any]) -> Any:
    """Several ControlNets as the one module that adds up their outputs."""
    kind, *others = sorted({type(net).__name__ for net in nets})
    joining = getattr(diffusers, kind.replace("ControlNet", "MultiControlNet"), None)
    if others or joining is None:
        raise InputError(f"--controlnet: diffusers cannot run a {kind} beside a {(others or [kind])[0]}.")
    return joining(nets).eval()


def weightless(module: Any, dtype: torch.dtype) -> Any:
    """Drop the module's weights. It keeps its class and config, and reports where it was last sent."""

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._placed = self._placed.to(*args, **kwargs)
        return self

    torch.nn.Module.to(module, "meta", dtype)
    module._placed = torch.empty(0, dtype=dtype)
    members = {
        "to": to,
        "dtype": property(lambda self: self._placed.dtype),
        "device": property(lambda self: self._placed.device),
        "__module__": type(module).__module__,  # diffusers finds a component's library by it
    }
    module.__class__ = type(type(module).__name__, (type(module),), members)
    return module


def _configs_as_saved() -> AbstractContextManager[None]:
    """Let diffusers read a config that was saved with a byte-order mark or in UTF-16, as trtcmp does."""
    reader = staticmethod(lambda file: read_json(Path(file)))
    return replaced(diffusers.ConfigMixin, "_dict_from_json_file", reader)


@contextmanager
def _refusals(source: ModelRef) -> Iterator[None]:
    """What goes wrong while loading is the files' fault, and the remedy is often one of our options."""
    try:
        with _configs_as_saved():
            yield
    except (*_LOADERS_ERRORS, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        text = re.sub(r"hf_[A-Za-z0-9]{16,}", "hf_...", str(error))[:1000]
        hint = ""
        if "trust_remote_code" in text:
            text, hint = "it brings code of its own.", TRUST_REMEDY
        elif source.config and "no file named" in text:
            hint = (
                f"What the file lacks comes from {source.config.model}: put those weights there, "
                f"or set an optional component to [null, null] in its {INDEX}."
            )
        elif "safetensors" in text and not isinstance(error, SafetensorError):
            hint = (
                "Weights named like *.fp16.* need --weight-variant, and pickled ones (.bin) --allow-pickle."
            )
        elif "variant" in text:
            hint = "Check --weight-variant."
        raise InputError(f"Cannot load {source.model}: {text} {hint}".strip()) from None


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """The libraries draw one for each component that they load."""
    with ExitStack() as stack:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            stack.enter_context(replaced(logging, "_tqdm_active", False))
        yield
