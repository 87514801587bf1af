"""A denoiser that ModelOpt quantized, taken apart into plain weights and its quantizers' settings."""

import copy
import pickle
import sys
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from trtcmp._bundle.model_ref import ModelRef
from trtcmp._core.loaders.model_files import CONFIG, read_header, safetensors_files
from trtcmp._core.loaders.modelopt_files import STATE, by_denoiser, saved_files
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError
from trtcmp._util.records import read_json

QUANTIZER = "_quantizer."  # in the name of each of a quantizer's tensors


@dataclass(frozen=True)
class Checkpoint:
    quantizers: Mapping[str, Mapping[str, Any]]  # by name, each as its get_modelopt_state() gives it
    tensors: Mapping[str, torch.Tensor]  # the state dict: at least the quantizers' own and their weights

    def smoothing(self, quantizer: str) -> torch.Tensor | None:
        """The factor for each channel, which a quantizer applies even when it is disabled."""
        factors = self.tensors.get(f"{quantizer}._pre_quant_scale")
        applied = self.quantizers.get(quantizer, {}).get("_enable_pre_quant_scale", True)
        return factors.detach().float().cpu().flatten() if factors is not None and applied else None

    def weight(self, layer: str) -> torch.Tensor:
        """In FP32, as its quantizer rounds it: with the inverse of its input's smoothing."""
        weight = self.tensors[f"{layer}.weight"].detach().float().cpu()
        return weight if (own := self.smoothing(f"{layer}.weight_quantizer")) is None else weight * own

    def unsmooth(self, module: torch.nn.Module) -> None:
        """Give `module` new weights wherever these are smoothed, so that it needs no quantizers."""
        for name in self.quantizers:
            if name.endswith(".input_quantizer") and (factors := self.smoothing(name)) is not None:
                path = name.rpartition(".")[0]
                layer: Any = module.get_submodule(path)
                layer.weight = torch.nn.Parameter((self.weight(path) * factors).to(layer.weight))


def checkpoints(source: ModelRef, given: Any = None) -> dict[str, Checkpoint]:
    """Those of the object that was `given`, or else those that `source` has on disk."""
    if given is not None:
        return {name: _of_module(module) for name, module in _quantized_components(given).items()}
    return {name: _read(path, source) for name, path in saved_files(source).items()}


def without_quantizers(given: Any) -> Any:
    """A pipeline or Model that computes as `given` did before it was quantized, and shares its weights."""
    plain = {}
    for name, module in _quantized_components(given).items():
        if any(hasattr(each, "_hf_hook") for each in module.modules()):
            raise InputError(f"The quantized {name} is offloaded. Call remove_all_hooks() on its pipeline.")
        plain[name] = _plain_copy(module)
        _of_module(module).unsmooth(plain[name])
    if not plain:
        return given
    if isinstance(given, Model):
        return Model(plain["denoiser"], given.sample)
    pipeline = copy.copy(given)
    vars(pipeline).update(plain)
    return pipeline


def restore_weights(pipeline: Pipeline, source: ModelRef, weightless: Collection[str]) -> None:
    """Give a pipeline that was just loaded from `source` its checkpoints' weights, with no quantizers."""
    denoisers = [name for name in DENOISERS if getattr(pipeline, name, None) is not None]
    if all(name in weightless for name in denoisers):
        return  # and the checkpoint need not be there any more
    for name, path in by_denoiser(saved_files(source), denoisers).items():
        if name in weightless:
            continue
        checkpoint, module = _read(path, source), getattr(pipeline, name)
        if _quantizers(module):  # this process has turned ModelOpt's Hugging Face checkpointing on
            module = vars(pipeline)[name] = _plain_copy(module)
        if source.modelopt_checkpoint:
            weights = {key: tensor for key, tensor in checkpoint.tensors.items() if QUANTIZER not in key}
            own = module.state_dict()
            for key in sorted(own.keys() | weights.keys()):
                if key not in own or key not in weights or own[key].shape != weights[key].shape:
                    raise InputError(
                        f"{path} is not of the {name} in {source.model}: they differ in {key}. "
                        "Give the model that was quantized."
                    )
            module.load_state_dict(weights)
        checkpoint.unsmooth(module)


def refuse_unreadable(source: ModelRef, folders: Mapping[str, Path]) -> None:
    """Loading these as plain weights would give a wrong model, often without a word."""
    for name, folder in folders.items():
        config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        if (config.get("quantization_config") or {}).get("quant_method") == "modelopt":
            raise InputError(
                f"{source.model}'s {name} has packed weights, as export_hf_checkpoint writes them, and a "
                "reference cannot be made of those. Save the quantized model with mto.save, and give the "
                "original model with --modelopt-checkpoint."
            )
        if source.kind == "folder" and (folder / STATE).is_file():
            continue
        files = safetensors_files(folder, source.weight_variant)
        if any(QUANTIZER in key for path in files for key in read_header(path)):
            remedy = (
                "Fetch all of it with `hf download`, and give that folder."
                if source.kind == "hub"
                else "Call mto.enable_huggingface_checkpointing() before save_pretrained."
            )
            raise InputError(
                f"{source.model}'s {name} was quantized by ModelOpt, and needs its {STATE}. {remedy}"
            )


def _quantizers(module: torch.nn.Module) -> dict[str, Any]:
    nn = sys.modules.get("modelopt.torch.quantization.nn")  # slow to import, and loaded if it was used
    kinds = (nn.TensorQuantizer, nn.SequentialQuantizer) if nn else ()
    return {name: each for name, each in module.named_modules() if isinstance(each, kinds)}


def _quantized_components(given: Any) -> dict[str, torch.nn.Module]:
    components = getattr(as_pipeline(given), "components", {}).items()
    return {
        name: each for name, each in components if isinstance(each, torch.nn.Module) and _quantizers(each)
    }


def _of_module(module: torch.nn.Module) -> Checkpoint:
    states = {name: quantizer.get_modelopt_state() for name, quantizer in _quantizers(module).items()}
    return Checkpoint(states, module.state_dict())


def _plain_copy(module: torch.nn.Module) -> Any:
    """The same tree in the classes that ModelOpt replaced. It holds the same tensors."""
    converted = hasattr(module, "get_original_cls_by_level")
    plain = object.__new__(module.get_original_cls_by_level(0) if converted else type(module))  # type: ignore[operator]
    tables = vars(torch.nn.Module())  # of parameters, children and hooks
    for key, value in vars(module).items():
        if not key.startswith(("_modelopt", "_dm_")):
            vars(plain)[key] = copy.copy(value) if key in tables else value
    quantizers = _quantizers(module)
    plain._modules = {
        name: child if child is None else _plain_copy(child)
        for name, child in module._modules.items()
        if name not in quantizers
    }
    return plain


def _read(path: Path, source: ModelRef) -> Checkpoint:
    saved = _unpickle(path, source.allow_pickle)
    try:
        state = saved["modelopt_state"] if source.modelopt_checkpoint else saved
        metadata = [mode["metadata"] for _, mode in state["modelopt_state_dict"]]
        quantizers = [each["quantizer_state"] for each in metadata if "quantizer_state" in each][-1]
        if source.modelopt_checkpoint:
            return Checkpoint(quantizers, saved["model_state_dict"])
    except (KeyError, TypeError, IndexError, ValueError):
        raise InputError(
            f"{path} holds no model that ModelOpt quantized. Write one with mto.save(model, path)."
        ) from None
    tensors: dict[str, torch.Tensor] = {}
    for file in safetensors_files(path.parent, source.weight_variant):
        tensors |= load_file(file)  # mapped, so only what is used is read
    if not tensors:
        raise InputError(f"{path} has no .safetensors weights beside it. Check --weight-variant.")
    return Checkpoint(quantizers, tensors)


def _unpickle(path: Path, allow_pickle: bool) -> Any:
    import modelopt.torch.quantization  # noqa: F401 (tells torch which of its classes are safe to load)

    try:
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            if not allow_pickle:
                needed = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)[:5])
                raise InputError(
                    f"{path} holds more than tensors and settings ({needed}), and loading such a pickle can "
                    "run code. Pass --allow-pickle if you trust it."
                ) from None
        vars(lenient := types.ModuleType("pickle"))["Unpickler"] = _LenientUnpickler
        return torch.load(path, "cpu", lenient, weights_only=False, mmap=True)
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} is damaged, or is not a file that ModelOpt saved: {str(error)[:200]}"
        ) from None


class _LenientUnpickler(pickle.Unpickler):
    """ModelOpt's example pickles a calibrator from its own script, of which only the result matters."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type(name, (), {})
