"""Taking a denoiser that ModelOpt quantized apart, into plain weights and its quantizers' settings."""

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
from trtcmp._core.loaders.modelopt_files import STATE_FILE, by_denoiser, saved_files
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError
from trtcmp._util.records import read_json

QUANTIZER_KEY = "_quantizer."  # in the name of each of a quantizer's tensors


@dataclass(frozen=True)
class Checkpoint:
    """What ModelOpt left in one quantized component, whether it was read from a file or from a module."""

    quantizers: Mapping[str, Mapping[str, Any]]  # by name, each as its get_modelopt_state() gives it
    tensors: Mapping[str, torch.Tensor]  # the state dict: at least the quantizers' own and their weights

    def smoothing(self, quantizer: str) -> torch.Tensor | None:
        """Return a quantizer's SmoothQuant factor for each channel. It applies them even when disabled."""
        factors = self.tensors.get(f"{quantizer}._pre_quant_scale")
        applied = self.quantizers.get(quantizer, {}).get("_enable_pre_quant_scale", True)
        return factors.detach().float().cpu().flatten() if factors is not None and applied else None

    def weight(self, layer: str) -> torch.Tensor:
        """Return the FP32 weight that the quantizer rounds, which has the inverse smoothing in it."""
        weight = self.tensors[f"{layer}.weight"].detach().float().cpu()
        factors = self.smoothing(f"{layer}.weight_quantizer")
        return weight if factors is None else weight * factors

    def unsmooth(self, module: torch.nn.Module) -> None:
        """Fold each input's smoothing back into the weights of `module`, so that it needs no quantizers."""
        for name in self.quantizers:
            if name.endswith(".input_quantizer") and (factors := self.smoothing(name)) is not None:
                path = name.rpartition(".")[0]
                layer = module.get_submodule(path)
                layer.weight = torch.nn.Parameter(
                    (self.weight(path) * factors).to(layer.get_parameter("weight"))
                )


def checkpoints(source: ModelRef, model: object = None) -> dict[str, Checkpoint]:
    """Return the checkpoint of each quantized component: from a loaded `model`, or else from its files."""
    if model is not None:
        return {name: _checkpoint_of(module) for name, module in _quantized_components(model).items()}
    return {name: _read_checkpoint(path, source) for name, path in saved_files(source).items()}


def without_quantizers(model: Pipeline | Model) -> Pipeline | Model:
    """Return a copy that computes as `model` did before it was quantized, and shares its weights."""
    plain = {}
    for name, module in _quantized_components(model).items():
        if any(hasattr(child, "_hf_hook") for child in module.modules()):
            raise InputError(f"The quantized {name} is offloaded. Call remove_all_hooks() on its pipeline.")
        plain[name] = _plain_copy(module)
        _checkpoint_of(module).unsmooth(plain[name])
    if not plain:
        return model
    if isinstance(model, Model):
        return Model(plain["denoiser"], model.sample)
    pipeline = copy.copy(model)
    vars(pipeline).update(plain)
    return pipeline


def restore_weights(pipeline: Pipeline, source: ModelRef, weightless: Collection[str]) -> None:
    """Load ModelOpt's weights, without quantizers, into a pipeline that was just loaded from `source`."""
    denoisers = [name for name in DENOISERS if getattr(pipeline, name, None) is not None]
    if all(name in weightless for name in denoisers):
        return  # engines replace them all, so the checkpoint need not exist any more
    for name, path in by_denoiser(saved_files(source), denoisers).items():
        if name in weightless:
            continue
        checkpoint, module = _read_checkpoint(path, source), getattr(pipeline, name)
        if _quantizers(module):  # this process has turned ModelOpt's Hugging Face checkpointing on
            module = vars(pipeline)[name] = _plain_copy(module)
        if source.modelopt_checkpoint:
            weights = {key: tensor for key, tensor in checkpoint.tensors.items() if QUANTIZER_KEY not in key}
            expected = module.state_dict()
            for key in sorted(expected.keys() | weights.keys()):
                if key not in expected or key not in weights or expected[key].shape != weights[key].shape:
                    raise InputError(
                        f"{path} is not of the {name} in {source.model}: they differ in {key}. "
                        "Give the model that was quantized."
                    )
            module.load_state_dict(weights)
        checkpoint.unsmooth(module)


def refuse_unreadable(source: ModelRef, folders: Mapping[str, Path]) -> None:
    """Refuse denoisers that ModelOpt saved with packed weights, or without their state file.

    Loading those as plain weights would give a wrong model, often with no error.
    """
    for name, folder in folders.items():
        config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        if (config.get("quantization_config") or {}).get("quant_method") == "modelopt":
            raise InputError(
                f"{source.model}'s {name} has packed weights, as export_hf_checkpoint writes them, and a "
                "reference cannot be made of those. Save the quantized model with mto.save, and give the "
                "original model with --modelopt-checkpoint."
            )
        if source.kind == "folder" and (folder / STATE_FILE).is_file():
            continue
        files = safetensors_files(folder, source.weight_variant)
        if any(QUANTIZER_KEY in key for path in files for key in read_header(path)):
            remedy = (
                "Fetch all of it with `hf download`, and give that folder."
                if source.kind == "hub"
                else "Call mto.enable_huggingface_checkpointing() before save_pretrained."
            )
            raise InputError(
                f"{source.model}'s {name} was quantized by ModelOpt, and needs its {STATE_FILE}. {remedy}"
            )


def _quantizers(module: torch.nn.Module) -> dict[str, Any]:
    """Return ModelOpt's quantizers in `module`, by name."""
    nn = sys.modules.get("modelopt.torch.quantization.nn")  # slow to import, and loaded if it was used
    classes = (nn.TensorQuantizer, nn.SequentialQuantizer) if nn else ()
    return {name: child for name, child in module.named_modules() if isinstance(child, classes)}


def _quantized_components(model: object) -> dict[str, torch.nn.Module]:
    return {
        name: component
        for name, component in getattr(as_pipeline(model), "components", {}).items()
        if isinstance(component, torch.nn.Module) and _quantizers(component)
    }


def _checkpoint_of(module: torch.nn.Module) -> Checkpoint:
    states = {name: quantizer.get_modelopt_state() for name, quantizer in _quantizers(module).items()}
    return Checkpoint(states, module.state_dict())


def _plain_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Copy a module tree into the classes that ModelOpt replaced, without quantizers. Tensors are shared."""
    original_class = getattr(module, "get_original_cls_by_level", None)
    plain = object.__new__(original_class(0) if original_class else type(module))
    tables = vars(torch.nn.Module())  # its dicts of parameters, children and hooks, which must not be shared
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


def _read_checkpoint(path: Path, source: ModelRef) -> Checkpoint:
    """Read a file that mto.save wrote, or a state file together with the weights beside it."""
    saved = _unpickle(path, source.allow_pickle)
    try:
        state = saved["modelopt_state"] if source.modelopt_checkpoint else saved
        metadata = [mode["metadata"] for _, mode in state["modelopt_state_dict"]]
        quantizers = [entry["quantizer_state"] for entry in metadata if "quantizer_state" in entry][-1]
        if source.modelopt_checkpoint:
            return Checkpoint(quantizers, saved["model_state_dict"])
    except (KeyError, TypeError, IndexError, ValueError):
        raise InputError(
            f"{path} holds no model that ModelOpt quantized. Write one with mto.save(model, path)."
        ) from None
    files = safetensors_files(path.parent, source.weight_variant)
    tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}  # mapped, not read
    if not tensors:
        raise InputError(f"{path} has no .safetensors weights beside it. Check --weight-variant.")
    return Checkpoint(quantizers, tensors)


def _unpickle(path: Path, allow_pickle: bool) -> Any:
    """Load a pickle with torch's safe loader. Fall back on the unsafe one only if that is allowed."""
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
    """Puts an empty class in place of one that cannot be imported.

    ModelOpt's example pickles a calibrator from its own script, and only the calibrator's results matter.
    """

    def find_class(self, module: str, name: str) -> object:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type(name, (), {})
