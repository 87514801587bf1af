"""Working out which files fill each of a pipeline's components, from configs and headers alone."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import diffusers
from diffusers.utils import get_class_from_dynamic_module

from trtcmp._bundle.model_ref import ModelLocation, ModelRef
from trtcmp._core.loaders import model_files, single_file
from trtcmp._core.loaders.hub import hub_errors, hub_folder
from trtcmp._core.loaders.lora import match_lora
from trtcmp._core.loaders.model_files import CONFIG, DIFFUSERS_STEM, PLAIN_REMEDY, require_present
from trtcmp._core.loaders.modelopt_files import STATE_FILE
from trtcmp._core.loaders.modelopt_state import QUANTIZER_KEY, refuse_unreadable
from trtcmp._core.loaders.weight_matching import Weights, empty_module, match_weights, shapes_in
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.records import read_json


class Inventory:
    """A model's components, each matched to its weight files, and its LoRAs, matched to their layers.

    Making one downloads the files that are needed, and refuses any that do not match. It loads no weights.
    `engines` names the components that engines replace, whose weights are not needed.
    """

    def __init__(self, source: ModelRef, engines: Collection[str] = ()) -> None:
        self._source = source
        self._strict = not engines  # a build is strict, but a bundle that was built must keep opening
        self.folder = config_folder(source)
        self.classes = model_files.component_classes(self.folder)
        self.pipeline_class = _pipeline_class(self.folder, source.trust_remote_code)
        folders = model_files.component_folders(self.folder)
        self.modules = {  # on the meta device
            name: module
            for name, (library, class_name) in self.classes.items()
            if (module := empty_module(library, class_name, folders[name], source.trust_remote_code))
            is not None
        }
        self.weightless = {  # a component with remote code always loads its weights, in its own way
            name
            for name in self.modules
            if name in engines and self.classes[name][0] in ("diffusers", "transformers")
        }
        self.weights: dict[str, Weights] = {}
        self.single_file_keys: Collection[str] = ()
        if source.kind == "file":
            self._add_single_file(require_present(source))
        self.adapters = [
            match_lora(lora, self.modules, self.pipeline_class, self.weightless) for lora in source.loras
        ]
        covered = {*self.weightless, *self.weights}
        if source.kind == "file":  # only now is it known which components the file lacks
            self.folder = _download_pipeline(source, self.pipeline_class, without=covered)
        remaining = {name: folders[name] for name in self.modules if name not in covered}
        refuse_unreadable(source, {name: folder for name, folder in remaining.items() if name in DENOISERS})
        for name, folder in remaining.items():
            self._add_folder(name, folder)
        for name, location in source.controlnets.items():
            self._add_controlnet(name, location, is_engine="controlnet" in engines)

    def _add_single_file(self, path: Path) -> None:
        self.single_file_keys = shapes = shapes_in([path])
        classes = {name: type(module).__name__ for name, module in self.modules.items()}
        for name, keys in single_file.by_component(shapes, classes, self._source.denoiser).items():
            if name not in self.weightless:
                weights = match_weights(
                    name,
                    self.modules[name],
                    [path],
                    {key: shapes[key] for key in keys},
                    prefix=single_file.commonest_prefix(keys),
                    ignored=[single_file.MARKER_KEYS],
                    strict=self._strict,
                    remedy="Check --pipeline-config, and that the file is complete.",
                )
                self.weights[name] = replace(weights, native=False)

    def _add_folder(self, name: str, folder: Path) -> None:
        """Match a component's folder. One that has no weights is left for diffusers to refuse."""
        if quantization := read_json(folder / CONFIG).get("quantization_config"):
            if not self._strict:
                return
            method = str(quantization.get("quant_method", "bitsandbytes")).replace("gguf", "GGUF")
            raise InputError(f"{folder} is in the format {method}, which is not read. {PLAIN_REMEDY}")
        if not (files := model_files.weight_files(folder, self._source.weight_variant)):
            return
        for file in files:
            model_files.check_file(file, self._source.allow_pickle)
        custom = model_files.custom_named_weights(folder)
        if custom and custom != files:
            warn(f"{folder} also holds {some([file.name for file in custom])}, but {files[0].name} is read.")
        shapes = shapes_in(files)
        weights = match_weights(
            name,
            self.modules[name],
            files,
            shapes,
            prefix=single_file.commonest_prefix(shapes),
            ignored=[QUANTIZER_KEY] if (folder / STATE_FILE).is_file() else [],
            strict=self._strict,
            remedy="Download or save it again.",
        )
        # The pipeline's from_pretrained looks neither for files of other names nor for added ControlNets.
        overlooked = custom == files or name in self._source.controlnets
        self.weights[name] = replace(weights, native=False) if overlooked else weights

    def _add_controlnet(self, name: str, location: ModelLocation, *, is_engine: bool) -> None:
        folder = controlnet_folder(location)
        module = empty_module("diffusers", read_json(folder / CONFIG)["_class_name"], folder)
        assert module is not None
        self.modules[name] = module
        if is_engine:
            self.weightless.add(name)
            return
        if location.kind == "hub":
            self._download_controlnet(location, folder)
        self._add_folder(name, folder)
        if name not in self.weights:
            raise InputError(
                f"--controlnet: {location.model} has no weights. Those named like *.fp16.* need "
                "--weight-variant, and pickled ones (.bin) --allow-pickle."
            )

    def _download_controlnet(self, location: ModelLocation, folder: Path) -> None:
        """Fetch the best weights that the repository has. Few have the weight variant of their base model."""
        variant = self._source.weight_variant
        for suffix in (".safetensors", ".bin") if self._source.allow_pickle else (".safetensors",):
            for tag in (f".{variant}", "") if variant else ("",):
                if not model_files.weight_files(folder, variant):
                    ends = (f"{tag}{suffix}", f"{tag}-*-of-?????{suffix}", f"{suffix}.index{tag}.json")
                    hub_folder(
                        str(location.model), location.revision, *(DIFFUSERS_STEM + end for end in ends)
                    )


def controlnet_folder(location: ModelLocation) -> Path:
    """Return a ControlNet's folder. From the Hub, only its config is fetched."""
    if location.kind == "hub" and location.model:
        return hub_folder(location.model, location.revision, CONFIG)
    return require_present(location, "--controlnet")


def config_folder(source: ModelRef) -> Path:
    """Return a folder that has every component's config. For a single file, no weights are fetched yet."""
    if (location := source.config) and location.kind == "hub" and location.model:
        patterns = ("*.json", "*.py") if source.trust_remote_code else ("*.json",)
        return hub_folder(location.model, location.revision, *patterns)
    return _download_pipeline(source, diffusers.DiffusionPipeline)


def weight_options(source: ModelRef) -> dict[str, str | bool | None]:
    """Return the arguments of diffusers' `download` and `from_pretrained` that choose which files to read."""
    return {
        "variant": source.weight_variant,
        "use_safetensors": None if source.allow_pickle else True,
        "trust_remote_code": source.trust_remote_code,
    }


def _download_pipeline(
    source: ModelRef, pipeline_class: type[diffusers.DiffusionPipeline], without: Collection[str] = ()
) -> Path:
    """Return the pipeline's folder. From the Hub, all components are fetched but those in `without`."""
    location = source.config or source
    if location.kind != "hub":
        return require_present(location, "--pipeline-config" if source.config else None)
    with hub_errors(str(location.model)):
        options = {"revision": location.revision, **weight_options(source), **dict.fromkeys(without)}
        return Path(pipeline_class.download(location.model, **options))


def _pipeline_class(folder: Path, trust_remote_code: bool) -> type[diffusers.DiffusionPipeline]:
    """Return the class that model_index.json names: one of diffusers', or one in the model's own code."""
    if isinstance(name := model_files.read_index(folder)["_class_name"], str):
        return getattr(diffusers, name.removeprefix("Flax"))
    return get_class_from_dynamic_module(
        str(folder), f"{name[0]}.py", class_name=name[1], trust_remote_code=trust_remote_code
    )
