"""Finding from their headers which files fill a pipeline's modules, and what its denoiser predicts."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
from diffusers.utils import get_class_from_dynamic_module

from trtcmp._bundle.model_ref import ModelLocation, ModelRef
from trtcmp._core.loaders import model_files, single_file
from trtcmp._core.loaders.hub import hub_errors, hub_folder
from trtcmp._core.loaders.lora import matched
from trtcmp._core.loaders.model_files import CONFIG, PLAIN_REMEDY, present, read_metadata
from trtcmp._core.loaders.modelopt_files import STATE
from trtcmp._core.loaders.modelopt_state import QUANTIZER, refuse_unreadable
from trtcmp._core.loaders.weight_matching import WeightMismatch, Weights, empty_module, fitted, shapes_in
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import ZERO_SNR, make_scheduler
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.records import read_json

# Empty tensors, but for Playground's statistics of its latents, which its VAE's config has too.
MARKERS = r"^(v_pred|ztsnr|edm_mean|edm_std)$"
_NOTES = ("modelspec.prediction_type", "modelspec.predict_key")
_TYPES = {"v": "v_prediction", "v_prediction": "v_prediction", "epsilon": "epsilon", "eps": "epsilon"}

CONTROLNET = "controlnet"


def follow_markers(pipeline: Pipeline, path: Path, keys: Collection[str]) -> None:
    """Marker tensors count before the header."""
    own, notes = pipeline.scheduler, read_metadata(path)
    is_edm = "EDM" in type(own).__name__
    if "edm_mean" in keys and not is_edm:
        raise _unfit(path, "edm_mean", own)
    if is_edm or own.config.get("prediction_type") not in _TYPES.values():
        for marker in {"v_pred", "ztsnr"}.intersection(keys):
            raise _unfit(path, marker, own)
        return  # trainers write "epsilon" into the headers of flow models too
    stated = next((notes[name] for name in _NOTES if name in notes), "").lower()
    kind = "v" if "v_pred" in keys else stated.removesuffix("-zsnr").replace("-", "_")
    kind = kind or ("v" if notes.get("ss_v_parameterization") == "True" else "")
    if kind and kind not in _TYPES:
        raise InputError(f"{path} says in its header that it predicts {stated!r}. Expected epsilon or v.")
    wanted: dict[str, Any] = {"prediction_type": _TYPES[kind]} if kind else {}
    if "ztsnr" in keys or stated.endswith("-zsnr") or notes.get("ss_zero_terminal_snr") == "True":
        wanted |= {ZERO_SNR: True, "timestep_spacing": "trailing"}
    name = "euler" if wanted.keys() - inspect.signature(type(own).__init__).parameters.keys() else None
    if name or any(own.config.get(key) != value for key, value in wanted.items()):
        pipeline.register_modules(scheduler=make_scheduler(pipeline, name, wanted))
        settings = ", ".join(f"{key}={value}" for key, value in wanted.items())
        say(f"As {path.name} asks, {type(pipeline.scheduler).__name__} samples with {settings}")


def _unfit(path: Path, marker: str, scheduler: Any) -> InputError:
    return InputError(
        f"{path} has the marker {marker}, which does not fit {type(scheduler).__name__}. "
        "Check --pipeline-config."
    )


class Inventory:
    def __init__(self, source: ModelRef, engines: Collection[str] = ()) -> None:
        """The weights of `engines` are not needed."""
        self._source, self._strict = source, not engines
        self.folder = config_folder(source)
        self.classes = model_files.component_classes(self.folder)
        self.pipeline_class = _pipeline_class(self.folder, source)
        folders = model_files.component_folders(self.folder)
        trusted = source.trust_remote_code
        modules = {name: empty_module(*kind, folders[name], trusted) for name, kind in self.classes.items()}
        self.modules = {name: module for name, module in modules.items() if module is not None}
        # Remote code loads in its own way.
        stock = {name for name in self.modules if self.classes[name][0] in ("diffusers", "transformers")}
        self.weightless = stock & set(engines)
        self.weights: dict[str, Weights] = {}
        self.file_keys: Collection[str] = ()
        if source.kind == "file":
            self._add_file(present(source))
        self.adapters = [
            matched(lora, self.modules, self.pipeline_class, self.weightless) for lora in source.loras
        ]
        if source.kind == "file":
            self.folder = _downloaded(source, self.pipeline_class, [*self.weightless, *self.weights])
        rest = {n: folders[n] for n in self.modules if n not in self.weightless and n not in self.weights}
        refuse_unreadable(source, {name: folder for name, folder in rest.items() if name in DENOISERS})
        for name, folder in rest.items():
            self._add_folder(name, folder, by_library=True)
        for name, stored in source.controlnets.items():
            self._add_controlnet(name, stored, CONTROLNET in engines)

    def _add_file(self, path: Path) -> None:
        self.file_keys = shapes = shapes_in([path])
        classes = {name: type(module).__name__ for name, module in self.modules.items()}
        for name, keys in single_file.by_component(shapes, classes, self._source.denoiser).items():
            if name not in self.weightless:
                own, prefix = {key: shapes[key] for key in keys}, single_file.prefix_of(keys, classes)
                with _remedy("Check --pipeline-config, and that the file is whole."):
                    found = fitted(name, self.modules[name], [path], own, prefix, [MARKERS], self._strict)
                self.weights[name] = found.by_us()

    def _add_folder(self, name: str, folder: Path, *, by_library: bool) -> None:
        """A folder with no weights is left for the library to refuse."""
        if packing := read_json(folder / CONFIG).get("quantization_config"):
            if not self._strict:
                return
            method = str(packing.get("quant_method", "bitsandbytes")).replace("gguf", "GGUF")
            raise InputError(f"{folder} is in the format {method}, which is not read. {PLAIN_REMEDY}")
        if not (files := model_files.weight_files(folder, self._source.weight_variant)):
            return
        for file in files:
            model_files.check_file(file, self._source.allow_pickle)
        others = model_files.other_weight_files(folder)
        if others and others != files:
            warn(f"{folder} also holds {some([file.name for file in others])}, but {files[0].name} is read.")
        shapes, ignored = shapes_in(files), [QUANTIZER] * (folder / STATE).is_file()
        with _remedy("Download or save it again."):
            prefix = single_file.prefix_of(shapes, {})
            found = fitted(name, self.modules[name], files, shapes, prefix, ignored, self._strict)
        self.weights[name] = found if by_library and others != files else found.by_us()

    def _add_controlnet(self, name: str, stored: ModelLocation, is_engine: bool) -> None:
        assert stored.model is not None
        variant, on_hub, folder = self._source.weight_variant, stored.kind == "hub", controlnet_folder(stored)
        self.modules[name] = empty_module("diffusers", read_json(folder / CONFIG)["_class_name"], folder)
        if is_engine:
            self.weightless.add(name)
            return
        # Few ControlNets have the variants that their base model has.
        for suffix in (".safetensors", *[".bin"] * self._source.allow_pickle) if on_hub else ():
            for tag in dict.fromkeys([f".{variant}" if variant else "", ""]):
                if not model_files.weight_files(folder, variant):
                    ends = (f"{tag}{suffix}", f"{tag}-*-of-?????{suffix}", f"{suffix}.index{tag}.json")
                    hub_folder(
                        stored.model, stored.revision, *(f"diffusion_pytorch_model{end}" for end in ends)
                    )
        self._add_folder(name, folder, by_library=False)
        if name not in self.weights:
            raise InputError(
                f"--controlnet: {stored.model} has no weights. Those named like *.fp16.* need "
                "--weight-variant, and pickled ones (.bin) --allow-pickle."
            )


def controlnet_folder(stored: ModelLocation) -> Path:
    """With at least its config."""
    if stored.kind == "hub" and stored.model:
        return hub_folder(stored.model, stored.revision, CONFIG)
    return present(stored, "--controlnet")


def config_folder(source: ModelRef) -> Path:
    """A folder with every component's config. For a single file, no weights are fetched yet."""
    if (stored := source.config) and stored.kind == "hub" and stored.model:
        return hub_folder(stored.model, stored.revision, "*.json", *["*.py"] * source.trust_remote_code)
    return _downloaded(source, diffusers.DiffusionPipeline, ())


def weight_options(source: ModelRef) -> dict[str, Any]:
    return {
        "variant": source.weight_variant,
        "use_safetensors": None if source.allow_pickle else True,
        "trust_remote_code": source.trust_remote_code,
    }


def _downloaded(source: ModelRef, pipeline_class: Any, without: Collection[str]) -> Path:
    stored = source.config or source
    assert stored.model is not None
    if stored.kind != "hub":
        return present(stored, "--pipeline-config" if source.config else None)
    with hub_errors(stored.model):
        options = {"revision": stored.revision, **weight_options(source), **dict.fromkeys(without)}
        return Path(pipeline_class.download(stored.model, **options))


def _pipeline_class(folder: Path, source: ModelRef) -> Any:
    if isinstance(name := model_files.read_index(folder)["_class_name"], str):
        return getattr(diffusers, name.removeprefix("Flax"))
    file, trusted = f"{name[0]}.py", source.trust_remote_code
    return get_class_from_dynamic_module(str(folder), file, class_name=name[1], trust_remote_code=trusted)


@contextmanager
def _remedy(remedy: str) -> Iterator[None]:
    try:
        yield
    except WeightMismatch as error:
        raise InputError(f"{error} {remedy}") from None
