"""Finding the files of a model that ModelOpt has quantized. Imports no torch."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from trtcmp._bundle.model_ref import ModelRef
from trtcmp._core.loaders.model_files import INDEX
from trtcmp._util.errors import InputError, suggest
from trtcmp._util.files import digest, sha256

STATE_FILE = "modelopt_state.pth"  # ModelOpt's Hugging Face checkpointing puts it beside the weights
_BACKBONE = "backbone"  # what ModelOpt's diffusers example calls the denoiser
_SUFFIXES = (".pt", ".pth")
_DENOISER_STEMS = ("unet", "transformer", "transformer_2", "controlnet")

PrecisionsByComponent = dict[str, dict[str, str]]  # component -> module -> precision
UNCALIBRATED = "uncalibrated"  # in place of a precision
T = TypeVar("T")


def may_be_quantized(model: object, checkpoint: str | Path | None) -> bool:
    """Tell cheaply, before any file is hashed, whether ModelOpt may have quantized the model."""
    if checkpoint is not None or not isinstance(model, str | Path):
        return True
    return bool(glob.glob(f"*/{STATE_FILE}", root_dir=os.path.expanduser(str(model).removesuffix(INDEX))))  # noqa: PTH111, PTH207 (pathlib raises on some names)


def with_checkpoint(source: ModelRef, checkpoint: str | Path | None) -> ModelRef:
    """Add --modelopt-checkpoint to `source`, and extend its digest to the files that ModelOpt saved."""
    if checkpoint is not None:
        if source.kind == "object":
            raise InputError(
                "--modelopt-checkpoint is for a model that trtcmp loads. Call mto.restore on your own."
            )
        if saved_files(source):
            raise InputError(f"{source.model} is quantized already. Leave out --modelopt-checkpoint.")
        path = Path(checkpoint).expanduser()
        source = source.with_(modelopt_checkpoint=str(path.parent.resolve() / path.name))
    if not (files := saved_files(source)):
        return source
    if source.loras:
        raise InputError(
            "--lora would change weights that ModelOpt has calibrated. Fuse the LoRA before quantizing."
        )
    return source.with_(digest=digest(source.digest, {name: sha256(path) for name, path in files.items()}))


def saved_files(source: ModelRef) -> dict[str, Path]:
    """Return each quantized component's file: one that mto.save wrote, or the state beside its weights."""
    if source.modelopt_checkpoint is None:
        states = Path(source.model or "").glob(f"*/{STATE_FILE}") if source.kind == "folder" else ()
        return {state.parent.name: state for state in sorted(states)}
    path = Path(source.modelopt_checkpoint)
    if path.is_file():
        return {path.stem if path.stem in _DENOISER_STEMS else _BACKBONE: path}
    if not path.is_dir():
        raise InputError(f"The --modelopt-checkpoint {path} does not exist. Check the path.")
    files = {file.stem: file for file in sorted(path.iterdir()) if file.suffix in _SUFFIXES}
    if not (files := {name: file for name, file in files.items() if name in (_BACKBONE, *_DENOISER_STEMS)}):
        raise InputError(
            f"The --modelopt-checkpoint {path} holds no {_BACKBONE}.pt, and no file named after a denoiser "
            f"(transformer.pt). Name the file itself. Give a pipeline with a {STATE_FILE} as MODEL."
        )
    return files


def by_denoiser(by_name: Mapping[str, T], denoisers: list[str]) -> dict[str, T]:
    """Rename the backbone in `by_name` to the first of the model's `denoisers`, and refuse other names."""
    named = {denoisers[0] if name == _BACKBONE else name: value for name, value in by_name.items()}
    if len(named) < len(by_name):
        raise InputError(f"--modelopt-checkpoint has two files for {denoisers[0]}. Name one of them.")
    for name in sorted(named.keys() - set(denoisers)):
        raise InputError(
            f"ModelOpt quantized {name}, but only a denoiser's quantizers can be taken over. "
            f"{suggest(name, denoisers)}"
        )
    return named
