"""What a single file says that its denoiser predicts, and whether its noise schedule ends at zero SNR."""

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trtcmp._core.console import say
from trtcmp._core.errors import InputError
from trtcmp._pipelines.schedulers import ZERO_SNR, make_scheduler
from trtcmp._sources.model_files import read_metadata

# Empty tensors, but for Playground's statistics of its latents, which its VAE's config has too.
MARKERS = r"^(v_pred|ztsnr|edm_mean|edm_std)$"
_NOTES = ("modelspec.prediction_type", "modelspec.predict_key")
_TYPES = {"v": "v_prediction", "v_prediction": "v_prediction", "epsilon": "epsilon", "eps": "epsilon"}


def follow_markers(pipeline: Any, path: Path, keys: Collection[str]) -> None:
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
