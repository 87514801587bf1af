"""Reading FP8 checkpoints in each of ComfyUI's formats, where a weight is its FP8 value times a scale."""

import json
import re
from pathlib import Path

import torch

from trtcmp._core.loaders.key_maps import Tensors
from trtcmp._core.loaders.model_files import PLAIN_REMEDY, is_pickle, read_header, read_metadata
from trtcmp._util.errors import InputError, some

_WEIGHT_SCALE = re.compile(r"(.+)\.(weight_scale|scale_weight)")
# The reference does not round activations, so it needs neither their scales nor a layer's format note.
_LAYER_EXTRA = re.compile(r"(.+)\.(?:input_scale|scale_input|comfy_quant)")
_FORMAT_MARKER = re.compile(r"(.+\.)?scaled_fp8")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_MAX_NOTE_BYTES = 1 << 16
# Scaling brings a weight's largest FP8 value to 448, or to at least 224 if the scale is a power of two.
_SCALED_PEAK = 200
_SAMPLED_WEIGHTS = 16


def is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def dequantize(weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Multiply an FP8 weight by its one scale, or by its scale for each row."""
    return (weight.float() * scale.float().reshape(-1, *[1] * (weight.ndim - 1))).to(dtype)


def split_scales(tensors: Tensors, path: Path) -> tuple[Tensors, dict[str, str]]:
    """Return a component's tensors without those that the format adds, and the key of each weight's scale."""
    plain, scale_keys = {}, {}
    for key, tensor in tensors.items():
        match = _WEIGHT_SCALE.fullmatch(key) or _LAYER_EXTRA.fullmatch(key)
        if not match or (weight := f"{match[1]}.weight") not in tensors:
            if not _FORMAT_MARKER.fullmatch(key):
                plain[key] = tensor
        elif match.re is _WEIGHT_SCALE:
            per_row = tensor.shape[:1] == tensors[weight].shape[:1] == (tensor.numel(),)
            if weight in scale_keys or not tensor.is_floating_point() or not (tensor.numel() == 1 or per_row):
                raise InputError(
                    f"{path}: {key} has the shape {list(tensor.shape)}, but a weight must have one "
                    f"floating-point scale, or one for each row. {PLAIN_REMEDY}"
                )
            scale_keys[weight] = key
    if len(plain) < len(tensors):  # the file is in a scaled format, so no FP8 weight may lack its scale
        ndims = {2, *(plain[weight].ndim for weight in scale_keys)}
        if unscaled := [
            key
            for key, tensor in plain.items()
            if key.endswith(".weight") and is_fp8(tensor) and tensor.ndim in ndims and key not in scale_keys
        ]:
            raise InputError(
                f"{path} has scaled FP8 weights, but no weight_scale or scale_weight for {some(unscaled)}. "
                "Download or convert it again."
            )
    return plain, scale_keys


def refuse_other_formats(path: Path) -> None:
    """Refuse a file that has a layer in one of ComfyUI's other formats, such as NVFP4.

    ComfyUI names a layer's format in the file's metadata, or as JSON in a small tensor beside the layer.
    """
    if is_pickle(path):
        return
    try:
        notes = json.loads(read_metadata(path).get("_quantization_metadata", "{}")).get("layers", {})
        with path.open("rb") as file:
            for key, entry in read_header(path).items():
                if key.endswith(".comfy_quant"):
                    file.seek(entry["offset_bytes"])
                    start, end = entry["data_offsets"]
                    text = file.read(min(end - start, _MAX_NOTE_BYTES))
                    notes[key.removesuffix(".comfy_quant")] = json.loads(text)
        formats = {layer: note if isinstance(note, str) else note["format"] for layer, note in notes.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged: its comfy_quant notes name no format. Copy it again.") from None
    for layer, name in formats.items():
        if name not in _FORMATS:
            raise InputError(f"{path} has {layer} in the format {name}, which is not read. {PLAIN_REMEDY}")


def refuse_missing_scales(tensors: Tensors, path: Path) -> None:
    """Refuse FP8 weights that were scaled, in a file that has no scales.

    Some files keep their scales in another file, or have lost them. Only the size of the values shows that.
    """
    keys = [key for key, tensor in tensors.items() if is_fp8(tensor) and tensor.ndim == 2]
    sampled = keys[:: len(keys) // _SAMPLED_WEIGHTS + 1]
    scaled = [key for key in sampled if tensors[key].float().abs().max() > _SCALED_PEAK]
    if 2 * len(scaled) > len(sampled):
        raise InputError(
            f"{path} has FP8 weights that fill FP8's range, such as {scaled[0]}, but no weight_scale or "
            "scale_weight for them. Use a file that has its scales inside, or 16-bit weights."
        )
