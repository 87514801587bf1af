"""Loading a pipeline and its adapters, with or without the weights that engines replace."""

import errno
import inspect
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from trtcmp._bundle.model_ref import LoraMatch, ModelRef
from trtcmp._core.loaders import model_files
from trtcmp._core.loaders.inventory import Inventory, config_folder, weight_options
from trtcmp._core.loaders.model_files import INDEX, read_header, require_present
from trtcmp._core.loaders.modelopt_state import restore_weights
from trtcmp._core.loaders.source import TRUST_REMEDY
from trtcmp._core.loaders.weightless import drop_weights
from trtcmp._core.pipelines.components import DENOISERS, PipelineComponent, find_components
from trtcmp._core.pipelines.family import family_with
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import ZERO_SNR, make_scheduler
from trtcmp._core.pipelines.tasks import with_controlnet
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.records import read_json

_16_BIT_DTYPES = {"F16": "float16", "BF16": "bfloat16"}
_IP_ADAPTER_MIXINS = {"IPAdapterMixin", "FluxIPAdapterMixin"}
_LIBRARY_ERRORS = (OSError, ValueError, TypeError, KeyError, AttributeError, ImportError, RuntimeError)

# Where a checkpoint's metadata says what its denoiser predicts, and diffusers' name for each answer.
_PREDICTION_FIELDS = ("modelspec.prediction_type", "modelspec.predict_key")
_PREDICTION_TYPES = {
    "v": "v_prediction",
    "v_prediction": "v_prediction",
    "epsilon": "epsilon",
    "eps": "epsilon",
}


def load_pipeline(
    source: ModelRef, dtype: torch.dtype, without: Sequence[PipelineComponent] = ()
) -> Pipeline:
    """Load the pipeline on the CPU, with its LoRAs fused and its IP-Adapter and ControlNets added.

    The components in `without` are left weightless, since engines replace them.
    """
    # An engine that replaces only the VAE's decoder leaves its weights in use for encoding.
    engines = {component.name for component in without if component.method == "forward"}
    with _explained_errors(source), no_progress_bars():
        inventory = Inventory(source, engines)
        modules = {name: drop_weights(inventory.modules[name], dtype) for name in inventory.weightless}
        modules |= {name: files.load(dtype) for name, files in inventory.weights.items() if not files.native}
        controlnets = [modules.pop(name) for name in source.controlnets]
        if source.kind == "file":
            lacking = ", ".join(sorted(inventory.classes.keys() - modules.keys()))
            say(f"Taking {lacking} from {(source.config or source).model}")
        # Not by DiffusionPipeline.from_pretrained, which loads an optional component even if it is given one.
        pipeline = inventory.pipeline_class.from_pretrained(
            inventory.folder, dtype=dtype, **weight_options(source), **modules
        )
        if source.kind == "file":
            _configure_scheduler(pipeline, require_present(source), inventory.single_file_keys)
        for adapter in inventory.adapters:
            if not without:
                say(f"Fusing {adapter.lora.path} into {', '.join(adapter.summary.components)}")
            adapter.fuse(pipeline, inventory.weightless)
        if source.ip_adapter:
            _add_ip_adapter(pipeline, source, require_present(source.ip_adapter, "--ip-adapter"), dtype)
        if len(controlnets) > 1:
            joined = _join_controlnets(controlnets)
            controlnets = [drop_weights(joined, dtype) if "controlnet" in engines else joined]
        if controlnets:
            pipeline = with_controlnet(pipeline, *controlnets)
        restore_weights(pipeline, source, engines)
    return pipeline


def check_files(source: ModelRef) -> tuple[LoraMatch, ...]:
    """Refuse from headers alone the files that `load_pipeline` would. Return what each LoRA matches."""
    with _explained_errors(source), no_progress_bars():
        return tuple(adapter.summary for adapter in Inventory(source).adapters)


def natural_dtype(source: ModelRef) -> str:
    """Return the 16-bit type that the denoiser is stored in, or else the one that its family runs in."""
    with _explained_errors(source):
        root = config_folder(source)
    if source.kind == "file":
        files = [] if model_files.is_pickle(path := require_present(source)) else [path]
    else:
        files = [
            path
            for name, folder in model_files.component_folders(root).items()
            if name in DENOISERS
            for path in model_files.safetensors_files(folder, source.weight_variant)
        ]
    value_counts: Counter[str] = Counter()
    for entry in (entry for path in files for entry in read_header(path).values()):
        value_counts[entry["dtype"]] += prod(entry["shape"])
    commonest = max(value_counts, key=value_counts.__getitem__, default="")
    class_names = [class_name for _, class_name in model_files.component_classes(root).values()]
    return _16_BIT_DTYPES.get(commonest) or family_with(*class_names).dtype


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bar that diffusers and transformers draw for each component that they load."""
    with (
        replaced(diffusers.utils.logging, "_tqdm_active", False),
        replaced(transformers.utils.logging, "_tqdm_active", False),
    ):
        yield


def _configure_scheduler(pipeline: Pipeline, path: Path, keys: Collection[str]) -> None:
    """Set the prediction type and zero terminal SNR that a single-file checkpoint asks for.

    A file says so by marker tensors or in its metadata. Where the two disagree, the markers win.
    """
    scheduler, metadata = pipeline.scheduler, model_files.read_metadata(path)
    is_edm = "EDM" in type(scheduler).__name__
    configurable = not is_edm and scheduler.config.get("prediction_type") in _PREDICTION_TYPES.values()
    for marker, supported in {"edm_mean": is_edm, "v_pred": configurable, "ztsnr": configurable}.items():
        if marker in keys and not supported:
            raise InputError(
                f"{path} has the marker {marker}, which {type(scheduler).__name__} cannot follow. "
                "Check --pipeline-config."
            )
    if not configurable:
        return  # trainers write "epsilon" into the metadata of flow models too
    stated = next((metadata[name] for name in _PREDICTION_FIELDS if name in metadata), "").lower()
    prediction = "v" if "v_pred" in keys else stated.removesuffix("-zsnr").replace("-", "_")
    prediction = prediction or ("v" if metadata.get("ss_v_parameterization") == "True" else "")
    if prediction and prediction not in _PREDICTION_TYPES:
        raise InputError(f"{path} says in its header that it predicts {stated!r}. Expected epsilon or v.")
    settings: dict[str, Any] = {"prediction_type": _PREDICTION_TYPES[prediction]} if prediction else {}
    if "ztsnr" in keys or stated.endswith("-zsnr") or metadata.get("ss_zero_terminal_snr") == "True":
        settings |= {ZERO_SNR: True, "timestep_spacing": "trailing"}
    accepted = inspect.signature(type(scheduler).__init__).parameters
    replacement = "euler" if settings.keys() - accepted.keys() else None
    if replacement or any(scheduler.config.get(key) != value for key, value in settings.items()):
        pipeline.register_modules(scheduler=make_scheduler(pipeline, replacement, settings))
        listed = ", ".join(f"{key}={value}" for key, value in settings.items())
        say(f"As {path.name} asks, {type(pipeline.scheduler).__name__} samples with {listed}")


def _add_ip_adapter(pipeline: Pipeline, source: ModelRef, path: Path, dtype: torch.dtype) -> None:
    """Load an IP-Adapter and its image encoder, and check that every value in its file was used.

    A weightless denoiser gets the adapter's modules too, since its pipeline reads them.
    """
    denoiser = find_components(pipeline)[0].module(pipeline)
    if _IP_ADAPTER_MIXINS.isdisjoint(base.__name__ for base in type(pipeline).__mro__):
        raise InputError(f"--ip-adapter is for UNets and FLUX.1, and not for a {type(pipeline).__name__}.")
    if source.image_encoder:
        encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(
            require_present(source.image_encoder, "--image-encoder"), dtype=dtype, use_safetensors=True
        )
        # If a safety checker has brought an image processor, that one stays.
        processor = pipeline.feature_extractor or transformers.CLIPImageProcessorPil(
            size=encoder.config.image_size, crop_size=encoder.config.image_size
        )
        pipeline.register_modules(image_encoder=encoder, feature_extractor=processor)
    was_weightless, count_before = next(denoiser.parameters()).is_meta, _parameter_count(denoiser)
    header, mismatch = read_header(path), f"{path} is not an IP-Adapter for this model"
    if any("lora" in key for key in header):
        raise InputError(f"{path} is a FaceID adapter, which needs a face's embedding and not an image.")
    try:
        pipeline.load_ip_adapter(str(path.parent), subfolder="", weight_name=path.name)
    except Exception as error:  # each kind's converter fails in its own way
        raise InputError(f"{mismatch}: {type(error).__name__}: {error!s:.200}") from None
    stored = sum(prod(entry["shape"]) for entry in header.values())
    if stored != (added := _parameter_count(denoiser) - count_before):
        raise InputError(f"{mismatch}: it has {stored:,} values, and the model takes {added:,}.")
    denoiser.eval()
    if was_weightless:
        torch.nn.Module.to(denoiser, "meta")


def _parameter_count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _join_controlnets(controlnets: Sequence[torch.nn.Module]) -> torch.nn.Module:
    """Wrap several ControlNets in diffusers' module that adds up their outputs."""
    name, *other_names = sorted({type(controlnet).__name__ for controlnet in controlnets})
    wrapper = getattr(diffusers, name.replace("ControlNet", "MultiControlNet"), None)
    if other_names or wrapper is None:
        raise InputError(
            f"--controlnet: diffusers cannot run a {name} beside a {(other_names or [name])[0]}."
        )
    return wrapper(controlnets).eval()


@contextmanager
def _explained_errors(source: ModelRef) -> Iterator[None]:
    """Turn the libraries' loading errors into an InputError that names the option which may help.

    Within the block diffusers also reads configs as trtcmp does, with a byte-order mark or in UTF-16.
    """
    read_config = staticmethod(lambda file: read_json(Path(file)))
    try:
        with replaced(diffusers.ConfigMixin, "_dict_from_json_file", read_config):
            yield
    except (*_LIBRARY_ERRORS, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        text = re.sub(r"hf_[A-Za-z0-9]{16,}", "hf_...", str(error))[:1000]  # hides a Hub token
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
